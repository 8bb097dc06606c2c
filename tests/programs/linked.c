/* A program written for librds.h. */
#include "check.h"

#include <librds.h>

static int near, far;
static struct sockaddr_in near_name, far_name;

static int bound(struct sockaddr_in *name)
{
    socklen_t length = sizeof *name;
    int fd = rds_socket(AF_RDS, SOCK_SEQPACKET, 0);
    CHECK(rds_bind(fd, NAME(*name)) == 0);
    CHECK(rds_getsockname(fd, (struct sockaddr *)name, &length) == 0);
    return fd;
}

static void open_both(void)
{
    near_name = far_name = loopback();
    near = bound(&near_name);
    far = bound(&far_name);
}

static void every_call(void)
{
    char text[8];
    struct sockaddr_in name;
    socklen_t length = sizeof name;
    struct iovec out = {"abc", 3}, in = {text, sizeof text};
    struct mmsghdr sent = {{.msg_iov = &out, .msg_iovlen = 1}, 0};
    struct mmsghdr got = {{.msg_iov = &in, .msg_iovlen = 1}, 0};
    open_both();

    FAILS(rds_socket(AF_RDS, SOCK_DGRAM, 0), ESOCKTNOSUPPORT);
    FAILS(rds_listen(near, 1), EOPNOTSUPP);
    FAILS(rds_accept(near, NULL, NULL), EOPNOTSUPP);
    FAILS(rds_shutdown(near, SHUT_RDWR), EOPNOTSUPP);
    FAILS(rds_send(near, "abc", 3, 0), ENOTCONN);
    CHECK(rds_connect(near, NAME(far_name)) == 0);
    CHECK(rds_getpeername(near, (struct sockaddr *)&name, &length) == 0);
    CHECK(name.sin_port == far_name.sin_port);

    CHECK(rds_send(near, "abc", 3, 0) == 3 && rds_sendto(near, "abc", 3, 0, NAME(far_name)) == 3);
    CHECK(rds_sendmsg(near, &sent.msg_hdr, 0) == 3 && rds_sendmmsg(near, &sent, 1, 0) == 1);
    CHECK(rds_write(near, "abc", 3) == 3 && rds_writev(near, &out, 1) == 3);
    CHECK(rds_flush(near, PATIENCE_MS) == 0);
    CHECK(rds_fcntl(far, F_SETFL, O_NONBLOCK) == 0);
    CHECK(rds_recv(far, text, sizeof text, 0) == 3 && !memcmp(text, "abc", 3));
    CHECK(rds_recvfrom(far, text, sizeof text, 0, (struct sockaddr *)&name, &length) == 3);
    CHECK(name.sin_port == near_name.sin_port);
    CHECK(rds_recvmsg(far, &got.msg_hdr, 0) == 3 && rds_recvmmsg(far, &got, 1, 0, NULL) == 1);
    CHECK(rds_read(far, text, sizeof text) == 3 && rds_readv(far, &in, 1) == 3);
    FAILS(rds_recv(far, text, sizeof text, 0), EAGAIN);

    int value = 1;
    rds_tos_t tos = 9;
    length = sizeof value;
    CHECK(rds_setsockopt(near, SOL_RDS, RDS_RECVERR, &value, sizeof value) == 0);
    CHECK(rds_ioctl(near, SIOCRDSGETTOS, &tos) == 0 && tos == 0);
    int copies[] = {rds_dup(near), rds_dup2(near, 50), rds_dup3(near, 51, O_CLOEXEC),
                    rds_fcntl(near, F_DUPFD, 60), dup(near), near};
    for (size_t index = 0; index < sizeof copies / sizeof *copies; index++) {
        value = 0;
        CHECK(rds_getsockopt(copies[index], SOL_RDS, RDS_RECVERR, &value, &length) == 0 && value);
        CHECK(rds_close(copies[index]) == 0);
    }
    FAILS(rds_send(near, "abc", 3, 0), EBADF);
    bound(&near_name);
}

static void waiting(void)
{
    char byte;
    open_both();
    struct pollfd ready = {.fd = far, .events = POLLIN};
    CHECK(rds_sendto(near, "x", 1, 0, NAME(far_name)) == 1);
    CHECK(poll(&ready, 1, PATIENCE_MS) == 1 && rds_recv(far, &byte, 1, 0) == 1);
    CHECK(poll(&ready, 1, 0) == 0 && rds_poll(&ready, 1, 0) == 0);

    int epoll = epoll_create1(0);
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
    CHECK(rds_epoll_ctl(epoll, EPOLL_CTL_ADD, far, &edge) == 0);
    for (int unread = 0; unread < 3; unread++) {
        CHECK(rds_sendto(near, "x", 1, 0, NAME(far_name)) == 1);
        CHECK(epoll_wait(epoll, &edge, 1, PATIENCE_MS) == 1);
    }
}

static int fill(void *verdict, void *data, size_t length)
{
    memset(data, 'f', length);
    return *(int *)verdict;
}

static void count_fs(void *count, const void *data, size_t length)
{
    for (size_t index = 0; index < length; index++)
        *(size_t *)count += ((const char *)data)[index] == 'f';
}

static void in_place(void)
{
    int send = 0, give_up = ECANCELED;
    size_t count = 0;
    struct sockaddr_in name;
    socklen_t length = sizeof name;
    open_both();
    FAILS(rds_send_in_place(near, 10, 0, NAME(far_name), fill, &give_up), ECANCELED);
    FAILS(rds_send_in_place(near, 2 << 20, 0, NAME(far_name), fill, &send), EMSGSIZE);
    FAILS(rds_send_in_place(near, 10, 0, NAME(far_name), NULL, NULL), EFAULT);
    CHECK(rds_send_in_place(near, 70000, 0, NAME(far_name), fill, &send) == 70000);
    CHECK(rds_recv_in_place(far, MSG_PEEK, NULL, NULL, count_fs, &count) == 70000);
    CHECK(rds_recv_in_place(far, 0, (struct sockaddr *)&name, &length, count_fs, &count) == 70000);
    CHECK(count == 140000 && name.sin_port == near_name.sin_port);
    FAILS(rds_recv_in_place(far, MSG_DONTWAIT, NULL, NULL, count_fs, &count), EAGAIN);
}

static atomic_int step;

static int stall(void *unused, void *data, size_t length)
{
    memset(data, 's', length);
    for (step = 1; step == 1;)
        usleep(1000);
    return unused != NULL;
}

static void *send_slowly(void *unused)
{
    FAILS(rds_send_in_place(near, 1, 0, NAME(far_name), stall, NULL), EBADF);
    return unused;
}

/* A close stops waiting for a callback. The call must then ring no bell on the number. */
static void outlived_by_a_call(void)
{
    int pair[2];
    char byte;
    pthread_t thread;
    open_both();
    CHECK(rds_dup(near) >= 0 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
    CHECK(pthread_create(&thread, NULL, send_slowly, NULL) == 0);
    while (step != 1)
        usleep(1000);
    CHECK(rds_dup2(pair[0], near) == near);
    step = 2;
    CHECK(pthread_join(thread, NULL) == 0);
    FAILS(read(pair[1], &byte, 1), EAGAIN);
}

static int fill_unmasked(void *unused, void *data, size_t length)
{
    sigset_t mask;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0 && !sigismember(&mask, SIGTERM));
    memset(data, 'u', length);
    return unused != NULL;
}

static void read_unmasked(void *unused, const void *data, size_t length)
{
    char byte;
    CHECK(data && length && fill_unmasked(unused, &byte, 1) == 0);
}

enum { MASK_ROUNDS = 2000 };

static void *send_unmasked(void *unused)
{
    for (int round = 0; round < MASK_ROUNDS; round++)
        CHECK(rds_send_in_place(near, 2000, 0, NAME(far_name), fill_unmasked, NULL) == 2000);
    return unused;
}

/* Calls hold signals back while they spin, and a small send buffer makes both ends do so. */
static void callbacks_keep_the_signal_mask(void)
{
    int least = 1;
    pthread_t thread;
    open_both();
    CHECK(rds_setsockopt(near, SOL_SOCKET, SO_SNDBUF, &least, sizeof least) == 0);
    CHECK(pthread_create(&thread, NULL, send_unmasked, NULL) == 0);
    for (int round = 0; round < MASK_ROUNDS; round++)
        CHECK(rds_recv_in_place(far, 0, NULL, NULL, read_unmasked, NULL) == 2000);
    CHECK(pthread_join(thread, NULL) == 0);
}

static void other_descriptors(void)
{
    int pair[2];
    char byte;
    open_both();
    CHECK(close(near) == 0 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0 && pair[0] == near);
    CHECK(rds_write(pair[0], "u", 1) == 1 && rds_recv(pair[1], &byte, 1, 0) == 1 && byte == 'u');
    FAILS(rds_flush(pair[0], 0), ENOTSOCK);
    FAILS(rds_flush(999, 0), EBADF);
    CHECK(rds_close(rds_socket(AF_UNIX, SOCK_STREAM, 0)) == 0);
}

/* Under the preload library, either set of calls works on either's sockets. */
static void mixed_with_preload(void)
{
    char byte;
    open_both();
    for (int round = 0; round < 2; round++) {
        CHECK(sendto(near, "p", 1, 0, NAME(far_name)) == 1 && rds_flush(near, PATIENCE_MS) == 0);
        CHECK(rds_recv(far, &byte, 1, 0) == 1 && byte == 'p');
        CHECK(rds_sendto(far, "l", 1, 0, NAME(near_name)) == 1);
        CHECK(recv(near, &byte, 1, 0) == 1 && byte == 'l');
        CHECK(close(near) == 0 && socket(AF_RDS, SOCK_SEQPACKET, 0) == near);
        CHECK(rds_bind(near, NAME(near_name)) == 0);
    }
}

/* Run where 198.18.0.1 is served and 198.18.0.77 is silent. */
static void flush_to_a_silent_peer(void)
{
    struct sockaddr_in silent = {.sin_family = AF_INET, .sin_port = htons(4000)};
    near_name = loopback();
    near_name.sin_addr.s_addr = inet_addr("198.18.0.1");
    silent.sin_addr.s_addr = inet_addr("198.18.0.77");
    near = bound(&near_name);
    CHECK(rds_sendto(near, "x", 1, 0, NAME(silent)) == 1);
    FAILS(rds_flush(near, 0), ETIMEDOUT);
    FAILS(rds_flush(near, 50), ETIMEDOUT);
    CHECK(rds_setsockopt(near, SOL_RDS, RDS_CANCEL_SENT_TO, &silent, sizeof silent) == 0);
    CHECK(rds_flush(near, -1) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(every_call), SCENARIO(waiting), SCENARIO(in_place), SCENARIO(other_descriptors),
        SCENARIO(mixed_with_preload), SCENARIO(flush_to_a_silent_peer),
        SCENARIO(outlived_by_a_call), SCENARIO(callbacks_keep_the_signal_mask), {0},
    };
    return run_scenario(scenarios, argc, argv);
}
