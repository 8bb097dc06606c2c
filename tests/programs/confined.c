/* An ordinary AF_RDS program under limits, in sandboxes and in namespaces. */
#include "ends.h"

#include <grp.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/un.h>

enum { MIB = 1 << 20, NOBODY = 65534, CROWD_USER = 61414 };

static void limit(int resource, rlim_t most)
{
    CHECK(setrlimit(resource, &(struct rlimit){most, most}) == 0);
}

static long status_bytes(const char *key)
{
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, key, strlen(key)))
            kib = atol(line + strlen(key));
    CHECK(fclose(status) == 0 && kib >= 0);
    return kib << 10;
}

static double real_seconds(void)
{
    struct timespec now;
    CHECK(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now) == 0);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void everything(void)
{
    char byte;
    open_both();
    check_delivery(near, far);
    set_timeout(far, SO_RCVTIMEO, 50);
    FAILS(recv(far.fd, &byte, 1, 0), ETIMEDOUT);
    set_timeout(far, SO_RCVTIMEO, 0);
    check_offer(4096);
    check_whole_rings();
    CHECK(close(near.fd) == 0 && close(far.fd) == 0);
}

static void many_sockets(void)
{
    open_both();
    for (int count = 0; count < 100; count++)
        check_delivery(near, bound_to(loopback()));
}

/* The process stays in the group that may use the daemon. */
static void limit_locked_memory(void)
{
    limit(RLIMIT_MEMLOCK, 8 * MIB);
    CHECK(setuid(NOBODY) == 0);
}

static void locked_first(void)
{
    limit_locked_memory();
    CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    long before = status_bytes("VmRSS:");
    errno = 0;
    CHECK(socket(AF_RDS, SOCK_SEQPACKET, 0) >= 0 && errno == 0);
    many_sockets();
    check_offer(4096);
    CHECK(status_bytes("VmRSS:") - before < 100 * 16 * sysconf(_SC_PAGESIZE));
    everything();
}

static void locked_later(void)
{
    limit_locked_memory();
    open_both();
    check_offer(4096);
    CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    check_whole_rings();
    check_offer(100000);
}

static void little_address_space(void)
{
    limit(RLIMIT_AS, (rlim_t)status_bytes("VmSize:") + 40 * MIB);
    many_sockets();
    everything();
}

static void no_address_space(void)
{
    static char message[100000];
    struct rlimit usual;
    open_both();
    CHECK(getrlimit(RLIMIT_AS, &usual) == 0);
    CHECK(sendto(far.fd, message, sizeof message, 0, NAME(near.name)) == sizeof message);
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){(rlim_t)status_bytes("VmSize:"), usual.rlim_max}));
    FAILS(socket(AF_RDS, SOCK_SEQPACKET, 0), ENOMEM);
    FAILS(sendto(near.fd, message, sizeof message, 0, NAME(far.name)), ENOMEM);
    FAILS(recv(near.fd, message, sizeof message, 0), ENOMEM);
    /* Small messages wait for the start of the ring instead. */
    for (int count = 0; count < 5000; count++)
        CHECK(sendto(near.fd, message, 1000, 0, NAME(((struct sockaddr_in){AF_INET, htons(9), far.name.sin_addr, {0}}))) == 1000);
    CHECK(setrlimit(RLIMIT_AS, &usual) == 0);
    CHECK(recv(near.fd, message, sizeof message, 0) == sizeof message);
}

/* A process maps the congestion maps of only a few hosts at first. */
static void congestion_on_many_hosts(void)
{
    static char message[10000];
    near = bound_to(loopback());
    for (int host = 2; host < 80; host++) {
        far = bound_to((struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK + host)}, {0}});
        CHECK(!setsockopt(far.fd, SOL_SOCKET, SO_RCVBUF, &(int){1}, sizeof(int)));
        CHECK(sendto(near.fd, message, sizeof message, 0, NAME(far.name)) == sizeof message);
        CHECK(recv(far.fd, message, 1, MSG_PEEK) == 1);
        FAILS(sendto(near.fd, "x", 1, MSG_DONTWAIT, NAME(far.name)), ENOBUFS);
    }
}

static long sleeps(void)
{
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_nvcsw;
}

static void newer_calls_refused(void)
{
    enum { FUTEX_WAITV = 449 };
    static const long calls[] = {FUTEX_WAITV, SYS_membarrier, SYS_process_vm_readv, SYS_get_robust_list,
                                 SYS_statx, SYS_getrandom, SYS_madvise, SYS_mremap, 0};
    static const int errnos[] = {ENOSYS, EPERM, EACCES, EINVAL, EAGAIN, EINTR, ETIMEDOUT, EFAULT, ENOMEM, 0};
    for (const int *given = errnos; *given; given++) {
        pid_t child = fork();
        if (child == 0) {
            char byte;
            for (const long *call = calls; *call; call++)
                refuse(*call, *given);
            everything();
            open_both();
            set_timeout(far, SO_RCVTIMEO, 100);
            long before = sleeps();
            double began = real_seconds();
            FAILS(recv(far.fd, &byte, 1, 0), ETIMEDOUT);
            CHECK(sleeps() > before && real_seconds() - began >= 0.1);
            _exit(0);
        }
        errno = *given;
        CHECK(reap(child) == 0);
    }
}

static void crowd(void)
{
    int gate[2];
    limit(RLIMIT_NOFILE, 64);
    CHECK(pipe(gate) == 0 && setuid(CROWD_USER) == 0);
    atomic_long *served = mmap(NULL, sizeof *served, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (long count = 0; count < rounds; count++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            CHECK(close(gate[1]) == 0 && read(gate[0], &(char){0}, 1) == 0);
            bound_to(loopback());
            ++*served;
            raise(SIGSTOP);
            _exit(0);
        }
    }
    CHECK(close(gate[1]) == 0);
    pid_t *children = calloc((size_t)rounds, sizeof *children);
    for (long count = 0; count < rounds; count++)
        children[count] = waitpid(-1, NULL, WUNTRACED);
    for (long count = 0; count < rounds; count++)
        if (kill(children[count], SIGKILL) == 0)
            reap(children[count]);
    CHECK(*served == rounds);
}

enum { NEAR = 100, FAR = 101 };

/* Leaves every way to the daemon but the descriptors, and goes on as process 1. */
static void become_a_stranger(void)
{
    CHECK(chroot(getenv("EMPTY_DIRECTORY")) == 0 && chdir("/") == 0);
    CHECK(unshare(CLONE_NEWPID | CLONE_NEWNET) == 0);
    CHECK(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    pid_t child = fork();
    if (child != 0)
        _exit(reap(child) != 0);
}

static void use_handed(int near_fd, int far_fd)
{
    near.fd = near_fd, far.fd = far_fd;
    for (struct end **end = (struct end *[]){&near, &far, NULL}; *end; end++)
        CHECK(!getsockname((*end)->fd, (struct sockaddr *)&(*end)->name, &(socklen_t){sizeof near.name}));
    check_offer(4096);
    check_whole_rings();
}

static void handed_by_exec(void)
{
    open_both();
    CHECK(dup2(near.fd, NEAR) == NEAR && dup2(far.fd, FAR) == FAR);
    CHECK(execl("/proc/self/exe", "confined", getenv("HEIR") ?: "stranger", NULL) == 0);
}

static void stranger(void)
{
    become_a_stranger();
    use_handed(NEAR, FAR);
}

static void relative(void)
{
    use_handed(NEAR, FAR);
}

static void handed_in_a_message(void)
{
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    pid_t child = fork();
    if (child == 0) {
        become_a_stranger();
        _Alignas(struct cmsghdr) char room[CMSG_SPACE(2 * sizeof(int))];
        struct msghdr message = {.msg_control = room, .msg_controllen = sizeof room};
        CHECK(recvmsg(pair[1], &message, 0) == 0);
        memcpy(pair, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof pair);
        use_handed(pair[0], pair[1]);
        _exit(0);
    }
    open_both();
    CHECK(send_control(pair[0], NULL, 0, 0, SOL_SOCKET, SCM_RIGHTS, (int[]){near.fd, far.fd}, 2 * sizeof(int)) == 1);
    CHECK(reap(child) == 0);
    check_delivery(near, far);
}

/* Both are process 1 of a namespace, so each seems to the other to hold its own lock. */
static void shared_by_namesakes(void)
{
    static char message[20000];
    struct sockaddr_in nowhere = {AF_INET, htons(9), loopback().sin_addr, {0}};
    near = bound_to(loopback());
    for (int count = 0; count < 2; count++)
        if (fork() == 0) {
            become_a_stranger();
            for (int sent = 0; sent < 20000; sent++)
                CHECK(sendto(near.fd, message, sizeof message, 0, NAME(nowhere)) == sizeof message);
            _exit(0);
        }
    for (int status, count = 0; count < 2; count++)
        CHECK(wait(&status) > 0 && status == 0);
}

/* Prints whether a socket can bind each address of ADDRESSES after a move to NETWORK. */
static void moved(void)
{
    open_both();
    CHECK(setns(open(getenv("NETWORK"), O_RDONLY), CLONE_NEWNET) == 0);
    check_delivery(near, far);
    /* As a container's program would, which puts the old daemon's path in this network's table. */
    struct sockaddr_un old = {.sun_family = AF_UNIX};
    strncpy(old.sun_path, getenv("RDSD_SOCKET"), sizeof old.sun_path - 1);
    CHECK(connect(socket(AF_UNIX, SOCK_SEQPACKET, 0), NAME(old)) == 0);
    for (char *word = strtok(getenv("ADDRESSES"), " "); word; word = strtok(NULL, " ")) {
        struct sockaddr_in name = {AF_INET, 0, {inet_addr(word)}, {0}};
        int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
        printf("%d ", fd < 0 || bind(fd, NAME(name)) ? errno : 0);
    }
}

static int shared_plainly;

static void *receive_and_look(void *unused)
{
    CHECK(recv(far.fd, &(char){0}, 1, 0) == 1 && shared_plainly == 1);
    check_whole_rings();
    return unused;
}

/* Only the message orders the two threads. */
static void threads_ordered_by_a_message(void)
{
    open_both();
    check_whole_rings();
    pthread_t thread = start(receive_and_look, NULL);
    shared_plainly = 1;
    CHECK(sendto(near.fd, "x", 1, 0, NAME(far.name)) == 1);
    finish(thread);
    everything();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(everything), SCENARIO(locked_first), SCENARIO(locked_later),
        SCENARIO(little_address_space), SCENARIO(no_address_space), SCENARIO(congestion_on_many_hosts),
        SCENARIO(newer_calls_refused), SCENARIO(crowd), SCENARIO(handed_by_exec), SCENARIO(stranger),
        SCENARIO(relative), SCENARIO(handed_in_a_message), SCENARIO(shared_by_namesakes), SCENARIO(moved),
        SCENARIO(threads_ordered_by_a_message), {0}};
    return run_scenario(scenarios, argc, argv);
}
