/* A preload library for rdsd. It counts what its workers allocate, in the file that
 * ALLOCATION_COUNT names. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static atomic_ullong *count;

__attribute__((constructor)) static void map_count(void)
{
    int file = open(getenv("ALLOCATION_COUNT"), O_RDWR | O_CLOEXEC);
    count = mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (count == MAP_FAILED)
        abort();
}

static void *counted(void *block)
{
    char thread[16] = "";
    if (count && prctl(PR_GET_NAME, thread) == 0 && !strncmp(thread, "rdsd-worker", 11))
        ++*count;
    return block;
}

void *malloc(size_t bytes) { return counted(__libc_malloc(bytes)); }
void *calloc(size_t items, size_t bytes) { return counted(__libc_calloc(items, bytes)); }
void *realloc(void *block, size_t bytes) { return counted(__libc_realloc(block, bytes)); }

int posix_memalign(void **block, size_t alignment, size_t bytes)
{
    return (*block = counted(__libc_memalign(alignment, bytes))) ? 0 : ENOMEM;
}
