/* Two processes send and receive on the same two sockets at once, each with several threads. The
 * child runs under the preload library that OTHER_PRELOAD names. */
#include "check.h"

enum { NEAR = 100, FAR = 101, RESULTS = 102, THREADS = 3, SENDERS = 2 * THREADS };

struct numbered {
    long sender, number;
    char padding[5000];
};

/* How often each message has been read, by anyone. */
static atomic_char *reads;
static struct sockaddr_in far;

static void *send_all(void *sender)
{
    for (struct numbered message = {.sender = (long)sender}; message.number < rounds; message.number++) {
        size_t length = message.number % 50 ? 64 : sizeof message;
        CHECK(sendto(NEAR, &message, length, 0, NAME(far)) == (ssize_t)length);
    }
    return NULL;
}

static void *read_a_share(void *unused)
{
    long next[SENDERS] = {0};
    for (long count = 0; count < rounds; count++) {
        struct numbered message;
        ssize_t length = recv(FAR, &message, sizeof message, 0);
        CHECK(length == (message.number % 50 ? 64 : (ssize_t)sizeof message));
        CHECK(message.number >= next[message.sender]);
        next[message.sender] = message.number + 1;
        reads[message.sender * rounds + message.number]++;
    }
    return unused;
}

static void take_part(long first_sender)
{
    pthread_t threads[THREADS][2];
    CHECK(getsockname(FAR, (struct sockaddr *)&far, &(socklen_t){sizeof far}) == 0);
    reads = mmap(NULL, (size_t)(SENDERS * rounds), PROT_READ | PROT_WRITE, MAP_SHARED, RESULTS, 0);
    CHECK(reads != MAP_FAILED);
    for (long index = 0; index < THREADS; index++) {
        CHECK(pthread_create(&threads[index][0], NULL, send_all, (void *)(first_sender + index)) == 0);
        CHECK(pthread_create(&threads[index][1], NULL, read_a_share, NULL) == 0);
    }
    for (int index = 0; index < THREADS; index++)
        CHECK(!pthread_join(threads[index][0], NULL) && !pthread_join(threads[index][1], NULL));
}

static void child(void)
{
    take_part(THREADS);
}

static void parent(void)
{
    struct sockaddr_in any_port = loopback();
    for (int fd = NEAR; fd <= FAR; fd++)
        CHECK(dup2(socket(AF_RDS, SOCK_SEQPACKET, 0), fd) == fd && bind(fd, NAME(any_port)) == 0);
    CHECK(dup2(memfd_create("reads", 0), RESULTS) == RESULTS && !ftruncate(RESULTS, SENDERS * rounds));
    char count[24];
    snprintf(count, sizeof count, "%ld", rounds);
    pid_t other = fork();
    if (other == 0) {
        setenv("LD_PRELOAD", getenv("OTHER_PRELOAD"), 1);
        CHECK(execl("/proc/self/exe", "shared", "child", count, NULL) == 0);
    }
    take_part(0);
    int status;
    CHECK(waitpid(other, &status, 0) == other && status == 0);
    for (long index = 0; index < SENDERS * rounds; index++)
        CHECK(reads[index] == 1);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {SCENARIO(parent), SCENARIO(child), {0}};
    return run_scenario(scenarios, argc, argv);
}
