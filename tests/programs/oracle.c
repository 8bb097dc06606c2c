/* What Oracle's kernel has and upstream's lacks, with its numbers and layouts. The program runs at
 * 198.18.0.1. There is a peer at .2, and none at .250. */
#include "check.h"
#include <linux/rds.h>
#include <linux/sockios.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

enum { CONN_RESET = 8, TRANSPORT = 9, CONN_RESET6 = 11, INQ = 12, TIMESTAMP = 29, PATHS = 10020 };
enum { CMSG_ASYNC_SEND = 10, CMSG_INQ = 12, SEND_NOTIFY_ME = 0x100 };
enum { OWN = 1, PEER = 2, ABSENT = 250, NOBODY = 65534 };

static struct sockaddr_in address(int host, int port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(0xc6120000 + host)}, {0}};
}

static int bound(int port)
{
    struct sockaddr_in name = address(OWN, port);
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    CHECK(fd >= 0 && bind(fd, NAME(name)) == 0);
    return fd;
}

static int set(int fd, int option, int value)
{
    return setsockopt(fd, SOL_RDS, option, &value, sizeof value);
}

static int get(int fd, int option)
{
    int value;
    CHECK(getsockopt(fd, SOL_RDS, option, &value, &(socklen_t){sizeof value}) == 0);
    return value;
}

/* Receives, and gives the data of the one control message, which must be of that kind. */
static void *receive_control(int fd, int flags, int level, int kind)
{
    static _Alignas(struct cmsghdr) char room[CMSG_SPACE(16)];
    struct msghdr message = {.msg_control = room, .msg_controllen = sizeof room};
    CHECK(poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);
    CHECK(recvmsg(fd, &message, flags) >= 0 && !(message.msg_flags & MSG_CTRUNC));
    struct cmsghdr *only = CMSG_FIRSTHDR(&message);
    CHECK(only && only->cmsg_level == level && only->cmsg_type == kind);
    return CMSG_DATA(only);
}

static void options(void)
{
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    unsigned char tos = 3;
    struct sockaddr_in own = address(OWN, 4000);
    CHECK(ioctl(fd, SIOCRDSSETTOS, &tos) == 0);
    FAILS(ioctl(fd, SIOCRDSSETTOS, &tos), EINVAL);
    CHECK(get(fd, TRANSPORT) == -1 && set(fd, TRANSPORT, RDS_TRANS_TCP) == 0);
    CHECK(get(fd, TRANSPORT) == RDS_TRANS_TCP && get(fd, SO_RDS_TRANSPORT) == RDS_TRANS_TCP);
    FAILS(set(fd, TRANSPORT, RDS_TRANS_TCP), EOPNOTSUPP);
    tos = 0;
    CHECK(bind(fd, NAME(own)) == 0 && ioctl(fd, SIOCRDSGETTOS, &tos) == 0 && tos == 3);

    FAILS(setsockopt(fd, SOL_RDS, TIMESTAMP, &tos, 1), EFAULT);
    CHECK(set(fd, TIMESTAMP, 1) == 0);
    struct msghdr message = {.msg_name = &own, .msg_namelen = sizeof own};
    CHECK(sendto(fd, "", 0, MSG_NOSIGNAL, NAME(own)) == 0);
    CHECK(sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT) == 0);
    for (int i = 0; i < 2; i++)
        CHECK(((struct timeval *)receive_control(fd, 0, SOL_SOCKET, SO_TIMESTAMP))->tv_sec > 0);
}

static void send_asynchronously(int fd, struct sockaddr_in to, uint64_t token, uint64_t flags)
{
    struct {
        struct cmsghdr header;
        uint64_t token, flags;
    } control = {{CMSG_LEN(16), SOL_RDS, CMSG_ASYNC_SEND}, token, flags};
    struct iovec part = {"1234567", 7};
    struct msghdr message = {&to, sizeof to, &part, 1, &control, sizeof control, 0};
    CHECK(sendmsg(fd, &message, 0) == 7);
}

static void expect_status(int fd, uint64_t token, int status)
{
    struct rds_rdma_notify *notice = receive_control(fd, 0, SOL_RDS, RDS_CMSG_RDMA_STATUS);
    CHECK(notice->user_token == token && notice->status == status);
}

static void unread_bytes(void)
{
    int reader = bound(4000), writer = bound(0);
    struct sockaddr_in to = address(OWN, 4000);
    CHECK(get(reader, INQ) == 0 && set(reader, INQ, 5) == 0 && get(reader, INQ) == 1);
    CHECK(sendto(writer, "abc", 3, 0, NAME(to)) == 3 && sendto(writer, "", 0, 0, NAME(to)) == 0);
    send_asynchronously(writer, to, 1, SEND_NOTIFY_ME);
    expect_status(writer, 1, RDS_RDMA_SUCCESS);
    const int flags[] = {MSG_PEEK, 0, 0, 0}, left[] = {10, 7, 7, 0};
    for (int i = 0; i < 4; i++)
        CHECK(*(int *)receive_control(reader, flags[i], SOL_RDS, CMSG_INQ) == left[i]);
}

static void asynchronous_send(void)
{
    int fd = bound(0);
    struct sockaddr_in absent = address(ABSENT, 9);
    /* More than there are tickets. Only the last asks to hear of its success. */
    for (int token = 0; token <= 3000; token++)
        send_asynchronously(fd, address(PEER, 9), token, token == 3000 ? SEND_NOTIFY_ME : 0);
    expect_status(fd, 3000, RDS_RDMA_SUCCESS);

    send_asynchronously(fd, absent, 5, 0);
    CHECK(setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &absent, sizeof absent) == 0);
    expect_status(fd, 5, RDS_RDMA_CANCELED);
    FAILS(recv(fd, NULL, 0, MSG_DONTWAIT), EAGAIN);
}

static struct in6_addr mapped(int host)
{
    return (struct in6_addr){.s6_addr = {[10] = 0xff, 0xff, 198, 18, 0, host}};
}

static void paths(void)
{
    struct __attribute__((packed)) {
        struct in6_addr local, peer;
        char transport[16];
        uint8_t tos, count;
        struct __attribute__((packed)) {
            int64_t times[3];
            uint32_t reason, attempts, index;
            uint8_t flags;
        } paths[8];
    } table[8], *entry;
    int fd = bound(0);
    struct sockaddr_in peer = address(PEER, 0);
    struct in6_addr ends[] = {mapped(OWN), mapped(PEER)};
    CHECK(sendto(fd, "", 0, 0, NAME(peer)) == 0 && recv(fd, NULL, 0, 0) == 0);
    for (int option = PATHS; option <= PATHS + 1; option++) {
        socklen_t length = sizeof table;
        CHECK(getsockopt(fd, SOL_RDS, option, table, &length) == sizeof *table);
        for (entry = table; memcmp(entry, ends, sizeof ends); entry++)
            CHECK((char *)(entry + 1) < (char *)table + length);
        CHECK(!strcmp(entry->transport, "tcp") && entry->count == 1);
        CHECK(entry->paths[0].flags == RDS_INFO_CONNECTION_FLAG_CONNECTED);
    }
}

static int reset(int fd, uint8_t tos, struct in_addr source, struct in_addr destination)
{
    struct {
        uint8_t tos;
        struct in_addr source, destination;
    } value = {tos, source, destination};
    return setsockopt(fd, SOL_RDS, CONN_RESET, &value, sizeof value);
}

#define IP(host) address(host, 0).sin_addr

static void resets_that_do_nothing(void)
{
    int fd = bound(0);
    CHECK(reset(fd, 1, IP(OWN), IP(PEER)) == 0 && reset(fd, 0, IP(PEER), IP(OWN)) == 0);
    FAILS(setsockopt(fd, SOL_RDS, CONN_RESET6, &(char[35]){0}, 35), EINVAL);
    CHECK(chmod(getenv("RDSD_SOCKET"), 0666) == 0 && setuid(NOBODY) == 0);
    FAILS(reset(fd, 0, IP(OWN), IP(PEER)), EACCES);
}

static void reset_one(void)
{
    CHECK(reset(bound(0), 0, IP(OWN), IP(PEER)) == 0);
}

static void reset_all(void)
{
    CHECK(reset(bound(0), 9, IP(OWN), (struct in_addr){0}) == 0);
}

static void reset_by_ipv6_option(void)
{
    struct {
        uint8_t tos;
        struct in6_addr source, destination;
    } value = {0, mapped(OWN), mapped(PEER)};
    CHECK(setsockopt(bound(0), SOL_RDS, CONN_RESET6, &value, sizeof value) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(options),   SCENARIO(unread_bytes), SCENARIO(asynchronous_send),
        SCENARIO(paths),     SCENARIO(reset_one),    SCENARIO(resets_that_do_nothing),
        SCENARIO(reset_all), SCENARIO(reset_by_ipv6_option), {0},
    };
    return run_scenario(scenarios, argc, argv);
}
