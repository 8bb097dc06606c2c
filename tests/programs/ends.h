/* Two sockets of an ordinary AF_RDS program, and what its scenarios do with them. */
#include "check.h"

#include <linux/filter.h>
#include <linux/rds.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/prctl.h>

struct end {
    int fd;
    struct sockaddr_in name;
};

static inline struct end bound_to(struct sockaddr_in name)
{
    struct end end = {socket(AF_RDS, SOCK_SEQPACKET, 0), name};
    socklen_t length = sizeof name;
    CHECK(bind(end.fd, NAME(name)) == 0);
    CHECK(getsockname(end.fd, (struct sockaddr *)&end.name, &length) == 0);
    return end;
}

static struct end near, far;

static inline void open_both(void)
{
    near = bound_to(loopback());
    far = bound_to(loopback());
}

static inline void check_delivery(struct end from, struct end to)
{
    char text[16];
    CHECK(sendto(from.fd, "still here", 10, 0, NAME(to.name)) == 10);
    CHECK(recv(to.fd, text, sizeof text, 0) == 10 && !memcmp(text, "still here", 10));
}

static inline pthread_t start(void *(*function)(void *), void *argument)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, function, argument) == 0);
    return thread;
}

static inline void *finish(pthread_t thread)
{
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

static inline int reap(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static inline void refuse(long call, int errno_given)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (unsigned)call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (unsigned)errno_given),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}) == 0);
}

static inline void set_timeout(struct end end, int option, long millis)
{
    struct timeval timeout = {millis / 1000, millis % 1000 * 1000};
    CHECK(setsockopt(end.fd, SOL_SOCKET, option, &timeout, sizeof timeout) == 0);
}

static inline ssize_t send_control(int fd, void *to, socklen_t to_bytes, int flags, int level, int kind,
                                   const void *control, size_t bytes)
{
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(128)] = {0};
    struct msghdr message = {to, to_bytes, &(struct iovec){"x", 1}, 1, room, CMSG_SPACE(bytes), 0};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(bytes), level, kind};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), control, bytes);
    return sendmsg(fd, &message, flags);
}

/* Sends one byte from near to far, with a new offer. */
static inline ssize_t send_offer(void *start, size_t bytes, uint64_t *cookie, int flags)
{
    struct rds_get_mr_args offer = {{(uintptr_t)start, bytes}, (uintptr_t)cookie, 0};
    return send_control(near.fd, NAME(far.name), flags, SOL_RDS, RDS_CMSG_RDMA_MAP, &offer, sizeof offer);
}

/* Sends one byte from far to near, after a READ. */
static inline ssize_t send_read(void *start, size_t bytes, uint64_t cookie, int flags)
{
    struct rds_iovec piece = {(uintptr_t)start, bytes};
    struct rds_rdma_args args = {cookie, {0, bytes}, (uintptr_t)&piece, 1, 0, 0};
    return send_control(far.fd, NAME(near.name), flags, SOL_RDS, RDS_CMSG_RDMA_ARGS, &args, sizeof args);
}

/* Has far read an offer of near's, once the message that brings it has been sent. */
static inline void check_read(const char *offered, size_t bytes, uint64_t cookie)
{
    char byte, *copy = calloc(1, bytes);
    CHECK(recv(far.fd, &byte, 1, 0) == 1 && send_read(copy, bytes, cookie, 0) == 1);
    CHECK(recv(near.fd, &byte, 1, 0) == 1);
    /* The bytes of a READ are in place by the end of the next call. */
    check_delivery(near, far);
    CHECK(!memcmp(copy, offered, bytes));
    free(copy);
}

static inline void check_offer(size_t bytes)
{
    uint64_t cookie;
    char *offered = memset(malloc(bytes), 'o', bytes);
    CHECK(send_offer(offered, bytes, &cookie, 0) == 1);
    check_read(offered, bytes, cookie);
    CHECK(!setsockopt(near.fd, SOL_RDS, RDS_FREE_MR, &(struct rds_free_mr_args){cookie, 0}, 16));
    free(offered);
}

/* Keeps messages unread until both rings have been used from end to end. */
static inline void check_whole_rings(void)
{
    enum { BYTES = 50000, AHEAD = 60, COUNT = 200 };
    static unsigned char message[BYTES];
    CHECK(!setsockopt(far.fd, SOL_SOCKET, SO_RCVBUF, &(int){4 << 20}, sizeof(int)));
    CHECK(!setsockopt(near.fd, SOL_SOCKET, SO_SNDBUF, &(int){4 << 20}, sizeof(int)));
    for (int number = 0; number < COUNT + AHEAD; number++) {
        if (number < COUNT)
            CHECK(sendto(near.fd, memset(message, number, BYTES), BYTES, 0, NAME(far.name)) == BYTES);
        if (number >= AHEAD)
            CHECK(recv(far.fd, message, BYTES, 0) == BYTES && message[0] == number - AHEAD &&
                  !memcmp(message, message + 1, BYTES - 1));
    }
}
