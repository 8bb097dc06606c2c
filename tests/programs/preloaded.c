/* An ordinary AF_RDS program that does what preload libraries are known to get wrong. */
#include "ends.h"

#include <setjmp.h>
#include <sys/resource.h>
#include <sys/un.h>

/* One thread waits to read and another to write on one socket. Three messages fill its send
 * buffer. The waits are the kernel's poll and edge-triggered epoll, which nothing but a real
 * wake-up ends, and then blocking calls. */

enum { ROUND_WORDS = 128, ROUNDS_PER_MANNER = 1000 };

static void repeat_rounds(short event)
{
    int epoll = epoll_create1(0);
    struct epoll_event edge = {.events = (unsigned)event | EPOLLET};
    struct pollfd level = {.fd = near.fd, .events = event};
    long message[ROUND_WORDS] = {0};
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, near.fd, &edge) == 0);

    for (long round = 0; round < rounds; round++) {
        enum { POLL, EPOLL, BLOCK } manner = round / ROUNDS_PER_MANNER % 3;
        int flags = manner == BLOCK ? 0 : MSG_DONTWAIT;
        message[0] = event == POLLOUT ? round : -1;
        while ((event == POLLOUT ? sendto(near.fd, message, sizeof message, flags, NAME(far.name))
                                 : recv(near.fd, message, sizeof message, flags)) < 0) {
            CHECK(manner != BLOCK && (errno == EAGAIN || errno == ENOBUFS));
            if (errno == ENOBUFS)
                manner = BLOCK, flags = 0;
            else if (manner == POLL)
                CHECK(poll(&level, 1, PATIENCE_MS) == 1);
            else
                CHECK(epoll_wait(epoll, &edge, 1, PATIENCE_MS) == 1);
        }
        CHECK(message[0] == round);
    }
}

static void *write_rounds(void *unused)
{
    repeat_rounds(POLLOUT);
    return unused;
}

static void *echo_rounds(void *unused)
{
    long message[ROUND_WORDS];
    for (long round = 0; round < rounds; round++) {
        CHECK(recv(far.fd, message, sizeof message, 0) == sizeof message);
        CHECK(sendto(far.fd, message, sizeof(long), 0, NAME(near.name)) == sizeof(long));
    }
    return unused;
}

static void reader_and_writer(void)
{
    int least = 1;
    open_both();
    CHECK(setsockopt(near.fd, SOL_SOCKET, SO_SNDBUF, &least, sizeof least) == 0);
    pthread_t writer = start(write_rounds, NULL), echo = start(echo_rounds, NULL);
    repeat_rounds(POLLIN);
    finish(writer);
    finish(echo);
}

/* A child dies inside a call, on a socket that its parent goes on using. */

enum { LARGE = 60000 };
static char large[LARGE];

/* Takes messages up to a marker, and checks that none of them is torn. */
static void drain_whole_messages(void)
{
    ssize_t length;
    while ((length = recv(far.fd, large, LARGE, 0)) != 0)
        CHECK(length == LARGE && !memcmp(large, large + 1, LARGE - 1));
}

static void *send_marker(void *unused)
{
    CHECK(sendto(near.fd, "", 0, 0, NAME(far.name)) == 0);
    return unused;
}

static void killed_at_random(void)
{
    open_both();
    for (long round = 0; round < rounds; round++) {
        pid_t children[2];
        for (int sends = 0; sends < 2; sends++)
            if ((children[sends] = fork()) == 0)
                for (int fill = 0;; fill++) {
                    if (sends)
                        sendto(near.fd, memset(large, fill, LARGE), LARGE, 0, NAME(far.name));
                    else
                        recv(far.fd, large, LARGE, 0);
                }
        for (int turn = 0; turn < 2; turn++) {
            pid_t victim = children[(round + turn) % 2];
            usleep((useconds_t)(rand() % 3000));
            CHECK(kill(victim, SIGKILL) == 0 && WTERMSIG(reap(victim)) == SIGKILL);
        }
        pthread_t marker = start(send_marker, NULL);
        drain_whole_messages();
        finish(marker);
        check_delivery(far, near);
    }
}

/* A buffer that ends early kills the child in mid-copy, so surely while it holds the lock. */
static void killed_holding_the_lock(void)
{
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(pages + page, page, PROT_NONE) == 0);
    char *volatile short_buffer = pages + page - 100;
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}) == 0);
    open_both();

    /* A socket's first calls go through libc's mutex, and later ones take it briefly. */
    for (int round = 0; round < 3; round++) {
        pid_t child = fork();
        if (child == 0)
            _exit((int)sendto(near.fd, short_buffer, 200, 0, NAME(far.name)));
        CHECK(WTERMSIG(reap(child)) == SIGSEGV);
        check_delivery(near, far);

        CHECK(sendto(near.fd, large, 200, 0, NAME(far.name)) == 200);
        CHECK(recv(far.fd, large, LARGE, MSG_PEEK) == 200);
        if ((child = fork()) == 0)
            _exit((int)recv(far.fd, short_buffer, 200, 0));
        CHECK(WTERMSIG(reap(child)) == SIGSEGV);
        CHECK(recv(far.fd, large, LARGE, MSG_DONTWAIT) == 200);
        check_delivery(near, far);
    }
}

/* Calls that end from outside: by close, by cancellation and by longjmp. */

static atomic_int blocked_thread;

static void *receive_for_ever(void *fd)
{
    char byte;
    blocked_thread = gettid();
    return recv(*(int *)fd, &byte, 1, 0) < 0 ? (void *)(long)errno : NULL;
}

static pthread_t start_blocked(int *fd)
{
    char path[64], state = 'R';
    blocked_thread = 0;
    pthread_t thread = start(receive_for_ever, fd);
    while (state != 'S') {
        usleep(200);
        snprintf(path, sizeof path, "/proc/self/task/%d/stat", blocked_thread);
        FILE *file = fopen(path, "r");
        if (file)
            CHECK(fscanf(file, "%*d %*s %c", &state) == 1 && fclose(file) == 0);
    }
    return thread;
}

static void *send_until_closed(void *fd)
{
    while (sendto(*(int *)fd, "x", 1, MSG_DONTWAIT, NAME(far.name)) == 1 || errno == EAGAIN ||
           errno == ENOBUFS)
        ;
    return NULL;
}

static void closed_during_calls(void)
{
    for (long round = 0; round < rounds; round++) {
        int pair[2];
        char byte;
        CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
        CHECK(write(pair[1], "u", 1) == 1);
        open_both();
        pthread_t reader = start_blocked(&near.fd), writer = start(send_until_closed, &near.fd);
        CHECK(recv(far.fd, &byte, 1, 0) == 1);

        /* The number passes straight to a socket that the old calls must not touch. */
        CHECK(dup2(pair[0], near.fd) == near.fd);
        CHECK(finish(reader) == (void *)EBADF);
        finish(writer);
        CHECK(read(near.fd, &byte, 1) == 1 && byte == 'u');
        FAILS(read(pair[1], &byte, 1), EAGAIN);
        close(bound_to(near.name).fd);
        CHECK(close_range((unsigned)pair[0], ~0U, 0) == 0);
    }
}

static void *use_until_closed(void *fd)
{
    char byte;
    while (send(*(int *)fd, "x", 1, MSG_DONTWAIT) == -1 && errno == ENOTCONN &&
           read(*(int *)fd, &byte, 1) == -1 && errno == EAGAIN)
        ;
    return (void *)(long)errno;
}

static ssize_t call_during_flush(void *result, const char *data, size_t length)
{
    *(void **)result = finish(start(use_until_closed, &near.fd));
    return data ? (ssize_t)length : 0;
}

/* fclose flushes after the library has let go of the descriptor and before the kernel has. A call
 * made then must not reach the daemon's connection, which would cost the copy its socket. */
static void called_during_close(void)
{
    void *result = NULL;
    open_both();
    struct end copy = {dup(near.fd), near.name};
    FILE *stream = fopencookie(&result, "w", (cookie_io_functions_t){.write = call_during_flush});
    stream->_fileno = near.fd;
    CHECK(fputc('x', stream) == 'x' && fclose(stream) == 0 && result == (void *)EBADF);
    check_delivery(copy, far);
}

static void *open_when_cancelled(void *error)
{
    pthread_cancel(pthread_self());
    *(int *)error = socket(AF_RDS, SOCK_SEQPACKET, 0) < 0 ? errno : 0;
    pthread_testcancel();
    return NULL;
}

/* socket is no cancellation point, even while it retries a daemon that hangs up. */
static void cancelled_while_opening(void)
{
    struct sockaddr_un name = {AF_UNIX, ""};
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0), error = 0;
    snprintf(name.sun_path, sizeof name.sun_path, "%s.mock", getenv("RDSD_SOCKET"));
    CHECK(bind(listener, NAME(name)) == 0 && listen(listener, 1) == 0);
    CHECK(setenv("RDSD_SOCKET", name.sun_path, 1) == 0);
    pthread_t thread = start(open_when_cancelled, &error);
    CHECK(close(accept(listener, NULL, NULL)) == 0 && close(listener) == 0);
    CHECK(finish(thread) == PTHREAD_CANCELED && error == EAFNOSUPPORT);
}

static void cancelled(void)
{
    int pair[2];
    open_both();
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    int *both[] = {&near.fd, &pair[0]};
    for (int index = 0; index < 2; index++) {
        pthread_t thread = start_blocked(both[index]);
        CHECK(pthread_cancel(thread) == 0 && finish(thread) == PTHREAD_CANCELED);
    }
    check_delivery(far, near);
    CHECK(close(near.fd) == 0);
    bound_to(near.name);
}

static sigjmp_buf escape;

static void jump_out(int signal)
{
    siglongjmp(escape, signal);
}

static void left_by_longjmp(void)
{
    open_both();
    signal(SIGALRM, jump_out);
    if (!sigsetjmp(escape, 1)) {
        ualarm(100000, 0);
        receive_for_ever(&near.fd);
        CHECK(!"the receive returned");
    }
    check_delivery(far, near);
    CHECK(close(near.fd) == 0);
    check_delivery(far, bound_to(near.name));
}

/* Children that share, or have a copy of, the descriptor table. */

static void vforked(void)
{
    int pipe_ends[2];
    char byte;
    open_both();
    CHECK(pipe(pipe_ends) == 0);
    pid_t child = vfork();
    if (child == 0) {
        dup2(pipe_ends[1], near.fd);
        dup2(far.fd, pipe_ends[0]);
        close(far.fd);
        ssize_t written = write(near.fd, "v", 1);
        close_range(3, ~0U, 0);
        _exit(written != 1);
    }
    CHECK(reap(child) == 0);
    CHECK(read(pipe_ends[0], &byte, 1) == 1 && byte == 'v');
    check_delivery(near, far);
    check_delivery(far, near);
}

static void forked_beside_a_blocked_thread(void)
{
    open_both();
    pthread_t reader = start_blocked(&near.fd);
    pid_t child = fork();
    if (child == 0) {
        check_delivery(near, far);
        _exit(close(near.fd));
    }
    CHECK(reap(child) == 0);
    CHECK(sendto(far.fd, "x", 1, 0, NAME(near.name)) == 1 && finish(reader) == NULL);

    /* No fork handlers run in this child. */
    if ((child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) == 0) {
        CHECK(close(near.fd) == 0);
        check_delivery(bound_to(loopback()), far);
        _exit(0);
    }
    CHECK(reap(child) == 0);
}

/* A handler uses other descriptors while its thread is inside malloc and the table. */

static int handler_pair[2];
static volatile sig_atomic_t handled;

static void use_other_descriptors(int unused)
{
    char byte = (char)unused;
    int saved = errno, copy = dup(handler_pair[0]);
    struct pollfd ready = {.fd = handler_pair[1], .events = POLLIN};
    errno = EDOM;
    CHECK(write(copy, "a", 1) == 1 && send(copy, "b", 1, 0) == 1 && poll(&ready, 1, 0) == 1);
    CHECK(read(ready.fd, &byte, 1) == 1 && recv(ready.fd, &byte, 1, 0) == 1 && byte == 'b');
    CHECK(fcntl(copy, F_GETFD) == 0 && close(copy) == 0 && errno == EDOM);
    handled++;
    errno = saved;
}

static void in_signal_handlers(void)
{
    struct itimerval often = {{0, 200}, {0, 200}};
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, handler_pair) == 0);
    open_both();
    signal(SIGALRM, use_other_descriptors);
    CHECK(setitimer(ITIMER_REAL, &often, NULL) == 0);
    for (long round = 0; handled < rounds; round++) {
        struct end copy = {dup(near.fd), near.name};
        void *volatile block = malloc(5000);
        check_delivery(copy, far);
        free(block);
        CHECK(close(copy.fd) == 0);
        if (round % 16 == 0)
            CHECK(close(bound_to(loopback()).fd) == 0);
    }
}

/* The kernel refuses these, so the conformance cases cannot insist on them. */
static void writes_and_batches(void)
{
    char text[16];
    struct iovec parts[] = {{"ab", 2}, {"cde", 3}};
    struct mmsghdr batch[] = {{{.msg_iov = parts, .msg_iovlen = 1}, 0},
                              {{.msg_iov = parts, .msg_iovlen = 2}, 0},
                              {{.msg_iov = NULL, .msg_iovlen = 1}, 0}};
    open_both();
    FAILS(write(near.fd, "x", 1), ENOTCONN);
    CHECK(connect(near.fd, NAME(far.name)) == 0);
    CHECK(write(near.fd, "ab", 2) == 2 && writev(near.fd, parts, 2) == 5);
    CHECK(sendmmsg(near.fd, batch, 3, 0) == 2 && batch[1].msg_len == 5);
    for (int index = 0; index < 4; index++) {
        ssize_t length = index % 2 ? 5 : 2;
        CHECK(read(far.fd, text, sizeof text) == length && !memcmp(text, "abcde", (size_t)length));
    }
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(reader_and_writer), SCENARIO(killed_at_random), SCENARIO(killed_holding_the_lock),
        SCENARIO(closed_during_calls), SCENARIO(cancelled), SCENARIO(left_by_longjmp),
        SCENARIO(vforked), SCENARIO(forked_beside_a_blocked_thread), SCENARIO(in_signal_handlers),
        SCENARIO(writes_and_batches), SCENARIO(called_during_close),
        SCENARIO(cancelled_while_opening), {0},
    };
    return run_scenario(scenarios, argc, argv);
}
