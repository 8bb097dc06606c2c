/* What the C test programs share. Each runs the scenario that its first argument names. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE_MS = 60000 };

#define CHECK(condition)                                                                     \
    do {                                                                                     \
        if (!(condition)) {                                                                  \
            fprintf(stderr, "%s:%d: %s (errno: %m)\n", __FILE__, __LINE__, #condition);      \
            _exit(1);                                                                        \
        }                                                                                    \
    } while (0)
#define FAILS(call, code) CHECK((call) == -1 && errno == (code))
#define NAME(name) (struct sockaddr *)&(name), sizeof(name)

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(function) {#function, function}

/* The second argument, for scenarios that repeat. */
static long rounds;

static inline int run_scenario(const struct scenario *scenario, int argc, char **argv)
{
    CHECK(argc > 1);
    rounds = argc > 2 ? atol(argv[2]) : 1;
    while (scenario->name && strcmp(scenario->name, argv[1]))
        scenario++;
    CHECK(scenario->name);
    scenario->run();
    return 0;
}

static inline struct sockaddr_in loopback(void)
{
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
}
