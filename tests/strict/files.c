/* The files in STRICT_DIR. None is kept open, because tests count the daemon's descriptors. */
#include "strict.h"
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { LOOK_INTERVAL_MS = 50 };

static struct {
    const char *name;
    atomic_bool present;
    atomic_ullong next_look_ms;
} injections[] = {
    [NO_FILES] = {.name = "emfile"},
    [SHORT_LIST] = {.name = "short-list"},
    [NO_GUID] = {.name = "no-guid"},
    [SLOW_ROUTE] = {.name = "slow-route"},
    [SLOW_REGISTRATION] = {.name = "slow-registration"},
    [PARTIAL_POST] = {.name = "partial-post"},
    [SLOW_FLUSH] = {.name = "slow-flush"},
    [FATAL] = {.name = "fatal"},
};

atomic_uint fatal_errors;

/* The coarse clock needs no system call, whatever a guest's clock source. */
uint64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000ull + now.tv_nsec / 1000000;
}

static const char *path_of(const char *file)
{
    static __thread char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, file);
    return path;
}

static bool write_to(const char *file, int flags, const char *text)
{
    int descriptor = open(path_of(file), O_WRONLY | O_APPEND | O_CLOEXEC | flags, 0666);
    if (descriptor < 0)
        return false;
    bool written = write(descriptor, text, strlen(text)) >= 0;
    close(descriptor);
    return written;
}

void append(const char *file, const char *text)
{
    if (!write_to(file, O_CREAT, text))
        fprintf(stderr, "strict device: cannot write to %s: %m\n", path_of(file));
}

void report(const char *format, ...)
{
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    fputs(strcat(line, "\n"), stderr);
    append("broken", line);
}

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("strict device: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

bool injected(enum injection which)
{
    /* Otherwise an older look could overwrite a newer one, and one failure would count as two. */
    static pthread_mutex_t looking = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&looking);
    bool present = access(path_of(injections[which].name), F_OK) == 0;
    if (which == FATAL && present && !injections[which].present)
        fatal_errors++;
    injections[which].present = present;
    injections[which].next_look_ms = now_ms() + LOOK_INTERVAL_MS;
    pthread_mutex_unlock(&looking);
    return present;
}

bool injected_lately(enum injection which)
{
    return now_ms() < injections[which].next_look_ms ? injections[which].present : injected(which);
}

bool count_injection(enum injection which)
{
    bool present = injected(which);
    if (present)
        write_to(injections[which].name, 0, ".");
    return present;
}

bool take_injection(enum injection which)
{
    return injected_lately(which) && unlink(path_of(injections[which].name)) == 0;
}

void block_while_injected(enum injection which)
{
    for (bool present = count_injection(which); present; present = injected(which))
        usleep(LOOK_INTERVAL_MS * 1000);
}
