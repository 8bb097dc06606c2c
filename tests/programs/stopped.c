/* Calls that may not wait, while another process or the daemon is stopped. Nothing lets that go on
 * before the call has returned, so a call that waits for it never ends. */
#include "ends.h"

static void *trap;

static void stop_here(int signal)
{
    (void)signal;
    raise(SIGSTOP);
    mprotect(trap, 1, PROT_READ | PROT_WRITE);
}

/* A child that stops as it copies a message of one byte, and so with the ring's lock. */
static pid_t stopped_in_call(int sends)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        trap = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        signal(SIGSEGV, stop_here);
        _exit((sends ? sendto(near.fd, trap, 1, 0, NAME(far.name)) : recv(far.fd, trap, 1, 0)) != 1);
    }
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    return child;
}

static void end_stop(pid_t child, int how)
{
    CHECK(kill(child, how) == 0 && reap(child) == (how == SIGKILL ? SIGKILL : 0));
}

static void ignore(int signal)
{
    (void)signal;
}

static void interrupt_every(long micros)
{
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, micros}, {0, micros}}, NULL) == 0);
}

/* An epoll set with no event pending. */
static int watch_edges(struct end end, unsigned events)
{
    int epoll = epoll_create1(0);
    struct epoll_event event = {.events = events | EPOLLET};
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, end.fd, &event) == 0);
    while (epoll_wait(epoll, &event, 1, 20) == 1) {}
    return epoll;
}

static void await_edge(int epoll)
{
    CHECK(epoll_wait(epoll, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
}

static void stopped_sender(void)
{
    char text[4];
    open_both();
    for (int *how = (int[]){SIGCONT, SIGKILL, 0}; *how; how++) {
        pid_t child = stopped_in_call(1);
        int epoll = watch_edges(near, EPOLLOUT);
        FAILS(sendto(near.fd, "no", 2, MSG_DONTWAIT, NAME(far.name)), EAGAIN);
        await_edge(epoll);
        CHECK(fcntl(near.fd, F_SETFL, O_NONBLOCK) == 0);
        FAILS(sendto(near.fd, "no", 2, 0, NAME(far.name)), EAGAIN);
        FAILS(connect(near.fd, NAME(far.name)), EAGAIN);
        CHECK(fcntl(near.fd, F_SETFL, 0) == 0);
        set_timeout(near, SO_SNDTIMEO, 10);
        FAILS(sendto(near.fd, "no", 2, 0, NAME(far.name)), ETIMEDOUT);
        set_timeout(near, SO_SNDTIMEO, 0);
        interrupt_every(20000);
        FAILS(sendto(near.fd, "no", 2, 0, NAME(far.name)), EINTR);
        interrupt_every(0);
        check_delivery(far, near);
        end_stop(child, *how);
        CHECK(*how == SIGKILL || recv(far.fd, text, sizeof text, 0) == 1);
        check_delivery(near, far);
    }
}

static void stopped_reader(void)
{
    char text[4];
    open_both();
    for (int *how = (int[]){SIGCONT, SIGKILL, 0}; *how; how++) {
        CHECK(sendto(near.fd, "1", 1, 0, NAME(far.name)) == 1);
        CHECK(sendto(near.fd, "22", 2, 0, NAME(far.name)) == 2);
        /* A request takes effect after the sends, so no later delivery can make the event below. */
        CHECK(!setsockopt(near.fd, SOL_SOCKET, SO_SNDBUF, &(int){65536}, sizeof(int)));
        pid_t child = stopped_in_call(0);
        int epoll = watch_edges(far, EPOLLIN);
        set_timeout(far, SO_RCVTIMEO, 10);
        FAILS(recv(far.fd, text, sizeof text, 0), ETIMEDOUT);
        set_timeout(far, SO_RCVTIMEO, 0);
        interrupt_every(20000);
        FAILS(recv(far.fd, text, sizeof text, 0), EINTR);
        interrupt_every(0);
        check_delivery(far, near);
        FAILS(recv(far.fd, text, sizeof text, MSG_DONTWAIT), EAGAIN);
        end_stop(child, *how);
        await_edge(epoll);
        CHECK(*how == SIGCONT || recv(far.fd, text, sizeof text, MSG_DONTWAIT) == 1);
        CHECK(recv(far.fd, text, sizeof text, MSG_DONTWAIT) == 2);
    }
}

static pid_t daemon_pid(void)
{
    return atoi(getenv("DAEMON_PID"));
}

/* Returns once every thread has stopped. */
static void pause_daemon(void)
{
    char command[128];
    snprintf(command, sizeof command, "! grep -q '^State:.[^T]' /proc/%d/task/*/status", daemon_pid());
    CHECK(kill(daemon_pid(), SIGSTOP) == 0);
    while (system(command) != 0) {}
}

static void resume_daemon(void)
{
    CHECK(kill(daemon_pid(), SIGCONT) == 0);
}

static char offered[4096] = "offered", other[8192];

/* The first refusal leaves an allocation unanswered, and the second an offer. */
static void offer_made_again(void)
{
    uint64_t cookie;
    open_both();
    int epoll = watch_edges(near, EPOLLOUT);
    for (int round = 0; round < 2; round++) {
        pause_daemon();
        FAILS(send_offer(offered, sizeof offered, &cookie, MSG_DONTWAIT), EAGAIN);
        FAILS(send_offer(offered, sizeof offered, &cookie, MSG_DONTWAIT), EAGAIN);
        resume_daemon();
        do
            await_edge(epoll);
        while (send_offer(offered, sizeof offered, &cookie, MSG_DONTWAIT) != 1);
        check_read(offered, sizeof offered, cookie);
        CHECK(!setsockopt(near.fd, SOL_RDS, RDS_FREE_MR, &(struct rds_free_mr_args){cookie, 0}, 16));
    }
}

/* The test's daemon has room for few regions and offers, so any that were leaked would show. */
static void offers_given_up(void)
{
    uint64_t cookie;
    open_both();
    check_offer(sizeof offered);
    for (int round = 0; round < 6; round++) {
        pause_daemon();
        FAILS(send_offer(other, round % 2 ? sizeof other : sizeof offered, &cookie, MSG_DONTWAIT), EAGAIN);
        resume_daemon();
        CHECK(!setsockopt(near.fd, SOL_SOCKET, SO_SNDBUF, &(int){65536}, sizeof(int)));
    }
    check_offer(sizeof offered);
}

static void *make_offer(void *cookie)
{
    struct rds_get_mr_args offer = {{(uintptr_t)offered, sizeof offered}, (uintptr_t)cookie, 0};
    CHECK(setsockopt(near.fd, SOL_RDS, RDS_GET_MR, &offer, sizeof offer) == 0);
    return NULL;
}

static void beside_a_thread_that_waits(void)
{
    uint64_t cookie, later;
    char byte;
    open_both();
    /* On TCP, a send with an offer first asks whether the peer can take it. */
    struct sockaddr_in peer = {AF_INET, htons(4000), {inet_addr("127.0.0.2")}, {0}};
    make_offer(&cookie);
    check_delivery(near, far);
    CHECK(sendto(far.fd, "x", 1, 0, NAME(near.name)) == 1 && recv(near.fd, &byte, 1, MSG_PEEK) == 1);
    pause_daemon();
    pthread_t waiting = start(make_offer, &later);
    usleep(50000);
    CHECK(send_control(near.fd, NAME(peer), MSG_DONTWAIT, SOL_RDS, RDS_CMSG_RDMA_DEST, &cookie, 8) == 1);
    CHECK(recv(near.fd, &byte, 1, MSG_DONTWAIT) == 1);
    FAILS(send_offer(other, sizeof other, NULL, MSG_DONTWAIT), EAGAIN);
    FAILS(send_read(other, sizeof offered, cookie, MSG_DONTWAIT), EAGAIN);
    set_timeout(far, SO_SNDTIMEO, 10);
    FAILS(send_read(other, sizeof offered, cookie, 0), ETIMEDOUT);
    set_timeout(far, SO_SNDTIMEO, 0);
    resume_daemon();
    finish(waiting);
    CHECK(sendto(near.fd, "x", 1, 0, NAME(far.name)) == 1);
    check_read(offered, sizeof offered, later);
}

/* Without mremap, a process needs the daemon in order to map more of a ring. */
static void in_a_sandbox(void)
{
    static char message[100000];
    refuse(SYS_mremap, EPERM);
    open_both();
    CHECK(sendto(near.fd, message, sizeof message, 0, NAME(far.name)) == sizeof message);
    CHECK(!setsockopt(near.fd, SOL_SOCKET, SO_SNDBUF, &(int){1 << 20}, sizeof(int)));
    int epoll = watch_edges(far, EPOLLIN);
    pause_daemon();
    FAILS(recv(far.fd, message, sizeof message, MSG_DONTWAIT), EAGAIN);
    FAILS(sendto(far.fd, message, sizeof message, MSG_DONTWAIT, NAME(near.name)), EAGAIN);
    resume_daemon();
    await_edge(epoll);
    CHECK(recv(far.fd, message, sizeof message, 0) == sizeof message);
}

enum { INHERITED = 100, INHERITED_EPOLL };

static void inherited(void)
{
    open_both();
    CHECK(dup2(far.fd, INHERITED) == INHERITED && sendto(near.fd, "x", 1, 0, NAME(far.name)) == 1);
    CHECK(!setsockopt(near.fd, SOL_SOCKET, SO_SNDBUF, &(int){65536}, sizeof(int)));
    CHECK(dup2(watch_edges(far, EPOLLIN), INHERITED_EPOLL) == INHERITED_EPOLL);
    pause_daemon();
    CHECK(execl("/proc/self/exe", "stopped", "heir", NULL) == 0);
}

static void heir(void)
{
    char byte;
    struct pollfd entry = {INHERITED, POLLIN, 0};
    CHECK(poll(&entry, 1, 0) == 1);
    FAILS(recv(INHERITED, &byte, 1, MSG_DONTWAIT), EAGAIN);
    interrupt_every(20000);
    FAILS(recv(INHERITED, &byte, 1, 0), EINTR);
    interrupt_every(0);
    resume_daemon();
    await_edge(INHERITED_EPOLL);
    CHECK(recv(INHERITED, &byte, 1, 0) == 1 && poll(&entry, 1, 0) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(stopped_sender),  SCENARIO(stopped_reader), SCENARIO(offer_made_again),
        SCENARIO(offers_given_up), SCENARIO(inherited),      SCENARIO(heir),
        SCENARIO(beside_a_thread_that_waits), SCENARIO(in_a_sandbox), {0}};
    return run_scenario(scenarios, argc, argv);
}
