/* Remote memory as rds-rdma(7) has it. Built plainly, it runs on the kernel or under the preload
 * library. With -DREGIONS its buffers come from rds_alloc_region.
 *
 *   remote own LOCAL REMOTE   drives the cycle of `rdsctl stress --rdma` against port 4300 there
 *   remote move LOCAL         serves that cycle at port 4300, until a message says "end"
 *   remote SCENARIO           runs within one host
 */
#include "check.h"
#include <linux/rds.h>
#include <stdint.h>

#ifdef REGIONS
#include <librds.h>
#endif

enum { PORT = 4300, MOST = 1 << 20, MARGIN = 8192, UNTOUCHED = 0xa5 };

static struct sockaddr_in address(const char *text, int port)
{
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_port = htons(port)};
    CHECK(inet_pton(AF_INET, text, &name.sin_addr) == 1);
    return name;
}

static int bound(struct sockaddr_in *name)
{
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    struct timeval patience = {.tv_sec = PATIENCE_MS / 1000};
    socklen_t length = sizeof *name;
    CHECK(fd >= 0 && bind(fd, NAME(*name)) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)name, &length) == 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0);
    return fd;
}

static unsigned char *memory(int fd, size_t length)
{
#ifdef REGIONS
    void *bytes = rds_alloc_region(fd, length);
#else
    void *bytes = aligned_alloc(4096, (length + 4095) & ~4095ul);
    (void)fd;
#endif
    CHECK(bytes);
    return memset(bytes, UNTOUCHED, length);
}

static ssize_t send_with(int fd, struct sockaddr_in to, const void *data, size_t length, int kind,
                         const void *control, size_t control_bytes)
{
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(128)] = {0};
    struct iovec part = {(void *)data, length};
    struct msghdr message = {&to, sizeof to, &part, 1, room, CMSG_SPACE(control_bytes), 0};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(control_bytes), SOL_RDS, kind};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), control, control_bytes);
    return sendmsg(fd, &message, 0);
}

static ssize_t transfer(int fd, struct sockaddr_in to, const void *data, size_t length,
                        uint64_t cookie, void *local, size_t bytes, uint64_t flags, uint64_t token)
{
    struct rds_iovec piece = {(uintptr_t)local, bytes};
    struct rds_rdma_args args = {cookie, {0, bytes}, (uintptr_t)&piece, 1, flags, token};
    return send_with(fd, to, data, length, RDS_CMSG_RDMA_ARGS, &args, sizeof args);
}

struct arrival {
    ssize_t length;
    unsigned char data[256];
    struct sockaddr_in from;
    uint64_t cookie;
    int completions;
    struct rds_rdma_notify last;
};

static struct arrival receive(int fd)
{
    struct arrival got = {0};
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(sizeof got.last)];
    struct iovec part = {got.data, sizeof got.data};
    struct msghdr message = {&got.from, sizeof got.from, &part, 1, room, sizeof room, 0};
    CHECK((got.length = recvmsg(fd, &message, 0)) >= 0);
    for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it)) {
        CHECK(it->cmsg_level == SOL_RDS);
        if (it->cmsg_type == RDS_CMSG_RDMA_DEST) {
            memcpy(&got.cookie, CMSG_DATA(it), sizeof got.cookie);
        } else {
            CHECK(it->cmsg_type == RDS_CMSG_RDMA_STATUS);
            memcpy(&got.last, CMSG_DATA(it), sizeof got.last);
            got.completions++;
        }
    }
    return got;
}

static void expect_completion(int fd, uint64_t token, int status)
{
    struct arrival got = receive(fd);
    CHECK(got.completions == 1 && got.length == 0);
    CHECK(got.last.user_token == token && got.last.status == status);
}

static int all(const unsigned char *bytes, size_t length, unsigned char value)
{
    return length == 0 || (bytes[0] == value && !memcmp(bytes, bytes + 1, length - 1));
}

static void own(const char *local, const char *remote)
{
    static const uint32_t lengths[] = {1, 2, 63, 4095, 4096, 4097, 65537, 300001, MOST};
    struct sockaddr_in name = address(local, 0), peer = address(remote, PORT);
    int fd = bound(&name);
    unsigned char *source = memory(fd, MOST + 2 * MARGIN), *sink = memory(fd, MOST + 2 * MARGIN);
    /* The kernel makes offers only once it has a link. */
    CHECK(sendto(fd, "", 0, 0, NAME(peer)) == 0 && receive(fd).length == 0);
    for (size_t round = 0; round < sizeof lengths / sizeof *lengths; round++) {
        /* The kernel registers at most 256 pages. */
        uint32_t length = lengths[round], skew = length == MOST ? 4096 : 4096 + 509 * round + 1;
        for (uint32_t index = 0; index < length; index++)
            source[skew + index] = index * 31 + (index >> 8) + round;
        memset(sink, UNTOUCHED, MOST + 2 * MARGIN);
        for (int writes = 0; writes < 2; writes++) {
            unsigned char request[] = {"RW"[writes], length, length >> 8, length >> 16, 0};
            struct rds_get_mr_args map = {
                {(uintptr_t)((writes ? sink : source) + skew), length}, 0, RDS_RDMA_USE_ONCE};
            CHECK(send_with(fd, peer, request, 5, RDS_CMSG_RDMA_MAP, &map, sizeof map) == 5);
            struct arrival answer = receive(fd);
            CHECK(answer.length == 5 && !memcmp(answer.data, request, 5));
        }
        CHECK(!memcmp(source + skew, sink + skew, length));
        CHECK(all(sink, skew, UNTOUCHED) && all(sink + skew + length, MARGIN / 4, UNTOUCHED));
    }
}

static void move(const char *local)
{
    struct sockaddr_in name = address(local, PORT);
    int fd = bound(&name);
    unsigned char *held = memory(fd, MOST + MARGIN);
    puts("bound");
    fflush(stdout);
    for (uint64_t started = 0, ended = 0;;) {
        struct arrival request = receive(fd);
        uint32_t length;
        if (request.completions) {
            CHECK(request.last.user_token == ++ended && request.last.status == RDS_RDMA_SUCCESS);
            continue;
        }
        if (request.length == 3) {
            CHECK(ended == started);
            return;
        }
        if (request.length == 0) {
            CHECK(sendto(fd, "", 0, 0, NAME(request.from)) == 0);
            continue;
        }
        memcpy(&length, request.data + 1, sizeof length);
        uint64_t flags = request.data[0] == 'W' ? RDS_RDMA_READWRITE : RDS_RDMA_FENCE;
        CHECK(transfer(fd, request.from, request.data, 5, request.cookie,
                       held + (length > MOST - 4096 ? 0 : 77), length, flags | RDS_RDMA_NOTIFY_ME,
                       ++started) == 5);
    }
}

/* Two sockets of this host, each with a buffer. */
static struct sockaddr_in owner_name, mover_name;
static int owner, mover;
static unsigned char *offered, *local;

static void open_pair(void)
{
    owner_name = mover_name = loopback();
    owner = bound(&owner_name), mover = bound(&mover_name);
    offered = memory(owner, 4096), local = memory(mover, 4096);
}

static uint64_t get_mr(void *start, size_t length, uint64_t flags)
{
    uint64_t cookie = 0;
    struct rds_get_mr_args args = {{(uintptr_t)start, length}, (uintptr_t)&cookie, flags};
    CHECK(setsockopt(owner, SOL_RDS, RDS_GET_MR, &args, sizeof args) == 0 && cookie);
    return cookie;
}

static int free_mr(uint64_t cookie)
{
    struct rds_free_mr_args args = {cookie, RDS_RDMA_INVALIDATE};
    return setsockopt(owner, SOL_RDS, RDS_FREE_MR, &args, sizeof args);
}

static void notified(uint64_t cookie, size_t bytes, uint64_t flags, int status)
{
    flags |= RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT;
    CHECK(transfer(mover, owner_name, "", 0, cookie, local, bytes, flags, 42) == 0);
    expect_completion(mover, 42, status);
}

static void standing_offer(void)
{
    open_pair();
    uint64_t cookie = get_mr(offered, 100, 0);
    /* What the owner writes before a send is there to be read. */
    memset(offered, 1, 100);
    CHECK(send_with(owner, mover_name, "", 0, RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie) == 0);
    CHECK(receive(mover).cookie == cookie);
    notified(cookie, 100, 0, RDS_RDMA_SUCCESS);
    CHECK(all(local, 100, 1) && local[100] == UNTOUCHED);

    /* A silent WRITE shows with the next message, and spares the bytes that it did not write. */
    memset(local, 2, 50);
    notified(cookie, 50, RDS_RDMA_READWRITE, RDS_RDMA_SUCCESS);
    memset(offered + 50, 3, 50);
    CHECK(sendto(mover, "look", 4, 0, NAME(owner_name)) == 4 && receive(owner).length == 4);
    CHECK(all(offered, 50, 2) && all(offered + 50, 50, 3));

    /* Or when the offer is freed. */
    memset(local, 4, 100);
    notified(cookie, 100, RDS_RDMA_READWRITE, RDS_RDMA_SUCCESS);
    CHECK(free_mr(cookie) == 0 && all(offered, 100, 4) && offered[100] == UNTOUCHED);
    FAILS(free_mr(cookie), EINVAL);
    CHECK(free_mr(0) == 0);
    notified(cookie, 100, 0, RDS_RDMA_REMOTE_ERROR);
    FAILS(recv(owner, NULL, 0, MSG_DONTWAIT), EAGAIN);
}

static void use_once(void)
{
    open_pair();
    uint64_t cookie = get_mr(offered, 10, RDS_RDMA_USE_ONCE);
    memset(local, 5, 10);
    CHECK(transfer(mover, owner_name, "", 0, cookie, local, 10, RDS_RDMA_READWRITE, 0) == 0);
    CHECK(receive(owner).length == 0 && all(offered, 10, 5));
    notified(cookie, 10, 0, RDS_RDMA_REMOTE_ERROR);
    FAILS(free_mr(cookie), EINVAL);
}

static void scattered_read(void)
{
    open_pair();
    memcpy(offered, "0123456789", 10);
    struct rds_iovec pieces[] = {{(uintptr_t)local + 100, 3}, {(uintptr_t)local + 7, 2}};
    struct rds_rdma_args args = {get_mr(offered, 10, 0), {4, 5}, (uintptr_t)pieces, 2, 0, 0};
    CHECK(send_with(mover, owner_name, "?", 1, RDS_CMSG_RDMA_ARGS, &args, sizeof args) == 1);
    /* With no notice asked for, the bytes are there when the peer's reply is. */
    CHECK(receive(owner).length == 1 && sendto(owner, "!", 1, 0, NAME(mover_name)) == 1);
    CHECK(receive(mover).length == 1);
    CHECK(!memcmp(local + 100, "456", 3) && !memcmp(local + 7, "78", 2) && local[9] == UNTOUCHED);
}

static void errors_are_told_when_asked_for(void)
{
    int on = 1;
    open_pair();
    CHECK(transfer(mover, owner_name, "x", 1, 99, local, 1, 0, 1) == 1);
    CHECK(setsockopt(mover, SOL_RDS, RDS_RECVERR, &on, sizeof on) == 0);
    CHECK(transfer(mover, owner_name, "y", 1, get_mr(offered, 1, 0), local, 1, 0, 2) == 1);
    CHECK(transfer(mover, owner_name, "z", 1, 99, local, 1, 0, 3) == 1);
    CHECK(poll(&(struct pollfd){mover, POLLIN, 0}, 1, PATIENCE_MS) == 1);
    FAILS(recv(mover, NULL, 0, 0), EINVAL);
    CHECK(poll(&(struct pollfd){mover, POLLIN, 0}, 1, 0) == 1);
    expect_completion(mover, 3, RDS_RDMA_REMOTE_ERROR);
    CHECK(receive(owner).data[0] == 'y');
    FAILS(recv(owner, NULL, 0, MSG_DONTWAIT), EAGAIN);
}

static void unreported_transfers_never_run_out(void)
{
    open_pair();
    uint64_t cookie = get_mr(offered, 4096, 0), flags = RDS_RDMA_READWRITE | RDS_RDMA_SILENT;
    for (int round = 0; round < 5000; round++) {
        memset(local, round, 4096);
        CHECK(transfer(mover, owner_name, "", 0, cookie, local, 4096, flags, 0) == 0);
    }
    CHECK(sendto(mover, "", 0, 0, NAME(owner_name)) == 0 && receive(owner).length == 0);
    CHECK(all(offered, 4096, 4999 % 256));
}

/* Together they would pass the user's limit. */
static void forked_children_leave_no_staging(void)
{
    open_pair();
    unsigned char *large = calloc(2, MOST);
    uint64_t cookie = get_mr(large, MOST, 0), flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT;
    for (int round = 0, status; round < 300; round++) {
        if (fork() == 0) {
            CHECK(transfer(mover, owner_name, "", 0, cookie, large + MOST, MOST, flags, 1) == 0);
            expect_completion(mover, 1, RDS_RDMA_SUCCESS);
            _exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
}

static void mistakes(void)
{
    uint64_t cookie = 99;
    struct rds_atomic_args atomic = {0};
    struct rds_get_mr_args map = {{(uintptr_t)&cookie, 8}, 0, 0};
    int unbound = socket(AF_RDS, SOCK_SEQPACKET, 0);
    open_pair();
    FAILS(setsockopt(unbound, SOL_RDS, RDS_GET_MR, &map, sizeof map), ENOTCONN);
    FAILS(setsockopt(owner, SOL_RDS, RDS_GET_MR, &map, sizeof map - 1), EINVAL);
    map.vec.bytes = MOST + 1;
    FAILS(setsockopt(owner, SOL_RDS, RDS_GET_MR, &map, sizeof map), EMSGSIZE);
    map.vec = (struct rds_iovec){(uintptr_t)mmap(NULL, 4096, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1};
    FAILS(setsockopt(owner, SOL_RDS, RDS_GET_MR, &map, sizeof map), EFAULT);
    FAILS(send_with(owner, mover_name, "", 0, RDS_CMSG_RDMA_DEST, &cookie, 8), EINVAL);
    FAILS(transfer(mover, owner_name, "", 0, cookie, local, 0, 0, 0), EINVAL);
    FAILS(transfer(mover, owner_name, "", 0, cookie, local, MOST + 1, 0, 0), EMSGSIZE);

    FAILS(send_with(mover, owner_name, "", 0, RDS_CMSG_ATOMIC_FADD, &atomic, sizeof atomic), EFAULT);
    atomic.local_addr = (uintptr_t)local + 4;
    FAILS(send_with(mover, owner_name, "", 0, RDS_CMSG_ATOMIC_CSWP, &atomic, sizeof atomic), EFAULT);
    FAILS(send_with(mover, owner_name, "", 0, RDS_CMSG_ATOMIC_FADD, &atomic, sizeof atomic - 1), EINVAL);
    /* Oracle's layout, and the masked forms. */
    FAILS(send_with(mover, owner_name, "", 0, RDS_CMSG_ATOMIC_FADD, &atomic, 56), EOPNOTSUPP);
    for (int kind = RDS_CMSG_MASKED_ATOMIC_FADD; kind <= RDS_CMSG_MASKED_ATOMIC_CSWP; kind++)
        FAILS(send_with(mover, owner_name, "", 0, kind, &atomic, sizeof atomic), EOPNOTSUPP);
}

#ifdef REGIONS
static void regions_are_not_copied(void)
{
    open_pair();
    uint64_t cookie = get_mr(offered + 1, 10, RDS_RDMA_WRITE_ONLY);
    memset(local, 6, 10);
    notified(cookie, 10, RDS_RDMA_READWRITE, RDS_RDMA_SUCCESS);
    CHECK(all(offered + 1, 10, 6));
    notified(cookie, 10, 0, RDS_RDMA_REMOTE_ERROR);
    FAILS(rds_free_region(owner, offered), EBUSY);
    FAILS(rds_free_region(mover, offered), EINVAL);
    CHECK(free_mr(cookie) == 0 && rds_free_region(owner, offered) == 0);
    CHECK(!rds_alloc_region(owner, 0) && errno == EINVAL);
    CHECK(!rds_alloc_region(STDERR_FILENO, 1) && errno == ENOTSOCK);
}

static void atomic(int kind, struct rds_atomic_args args, int status)
{
    args.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT, args.user_token = 7;
    CHECK(send_with(mover, owner_name, "", 0, kind, &args, sizeof args) == 0);
    expect_completion(mover, 7, status);
}

static void atomics(void)
{
    open_pair();
    uint64_t *word = (uint64_t *)offered + 1, ordinary = 0, *found[] = {(uint64_t *)local, &ordinary};
    struct rds_get_mr_args staged = {{(uintptr_t)&ordinary, 8}, 0, RDS_RDMA_ATOMIC};
    FAILS(setsockopt(owner, SOL_RDS, RDS_GET_MR, &staged, sizeof staged), EINVAL);
    uint64_t cookie = get_mr(offered, 20, RDS_RDMA_ATOMIC | RDS_RDMA_READ_ONLY | RDS_RDMA_USE_ONCE);
    for (int i = 0; i < 2; i++) {
        struct rds_atomic_args args = {.cookie = cookie, .local_addr = (uintptr_t)found[i], .remote_addr = 8};
        *word = -1, args.fadd.add = 6;
        atomic(RDS_CMSG_ATOMIC_FADD, args, RDS_RDMA_SUCCESS);
        CHECK(*found[i] == UINT64_MAX && *word == 5);
        args.cswp.compare = 4, args.cswp.swap = 9;
        atomic(RDS_CMSG_ATOMIC_CSWP, args, RDS_RDMA_SUCCESS);
        CHECK(*found[i] == 5 && *word == 5);
        args.cswp.compare = 5;
        atomic(RDS_CMSG_ATOMIC_CSWP, args, RDS_RDMA_SUCCESS);
        CHECK(*found[i] == 5 && *word == 9);
        /* Out of line, over the end, and with no permission. */
        for (args.remote_addr = 4; args.remote_addr <= 16; args.remote_addr += 12)
            atomic(RDS_CMSG_ATOMIC_FADD, args, RDS_RDMA_REMOTE_ERROR);
        args.remote_addr = 8, args.cookie = get_mr(offered, 20, 0);
        atomic(RDS_CMSG_ATOMIC_FADD, args, RDS_RDMA_REMOTE_ERROR);
        CHECK(*word == 9 && all(offered, 8, UNTOUCHED) && all(offered + 16, 8, UNTOUCHED));
    }
    /* Its message comes after it, and does not end an offer that is for one use. */
    struct rds_atomic_args args = {.cookie = cookie, .local_addr = (uintptr_t)local, .remote_addr = 8, .fadd.add = 1};
    CHECK(send_with(mover, owner_name, "!", 1, RDS_CMSG_ATOMIC_FADD, &args, sizeof args) == 1);
    CHECK(receive(owner).length == 1 && *word == 10 && free_mr(cookie) == 0);
}
#endif

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(standing_offer),
        SCENARIO(use_once),
        SCENARIO(scattered_read),
        SCENARIO(errors_are_told_when_asked_for),
        SCENARIO(unreported_transfers_never_run_out),
        SCENARIO(forked_children_leave_no_staging),
        SCENARIO(mistakes),
#ifdef REGIONS
        SCENARIO(regions_are_not_copied),
        SCENARIO(atomics),
#endif
        {0},
    };
    if (argc == 4 && !strcmp(argv[1], "own"))
        own(argv[2], argv[3]);
    else if (argc == 3 && !strcmp(argv[1], "move"))
        move(argv[2]);
    else
        return run_scenario(scenarios, argc, argv);
    return 0;
}
