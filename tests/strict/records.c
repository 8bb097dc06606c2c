/* Finds the layer's record of a verbs object, and the library's function behind a wrapper. */
#include "strict.h"
#include <dlfcn.h>
#include <search.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *trees[COMPLETION_QUEUE + 1];

static int compare(const void *left, const void *right)
{
    const struct key *a = left, *b = right;
    if (a->owner != b->owner)
        return (uintptr_t)a->owner < (uintptr_t)b->owner ? -1 : 1;
    return (a->number > b->number) - (a->number < b->number);
}

void *allocate(size_t items, size_t bytes)
{
    void *block = calloc(items, bytes);
    if (!block)
        die("out of memory");
    return block;
}

void *find(enum kind kind, const void *owner, uint32_t number)
{
    void **node = tfind(&(struct key){kind, owner, number}, &trees[kind], compare);
    return node ? *node : NULL;
}

void *known(enum kind kind, const void *owner, uint32_t number)
{
    void *record = find(kind, owner, number);
    if (!record)
        die("an object was destroyed already, or made by a verb that is not imitated");
    return record;
}

void remember(void *record)
{
    pthread_mutex_lock(&lock);
    void **node = tsearch(record, &trees[((struct key *)record)->kind], compare);
    if (!node)
        die("out of memory");
    /* A removed device may have left an object of the same key that could not be destroyed. */
    *node = record;
    pthread_mutex_unlock(&lock);
}

void *forget(enum kind kind, const void *owner, uint32_t number)
{
    pthread_mutex_lock(&lock);
    void *record = known(kind, owner, number);
    tdelete(record, &trees[kind], compare);
    pthread_mutex_unlock(&lock);
    return record;
}

int settle(void *record, int error)
{
    if (error)
        remember(record);
    else
        free(record);
    return error;
}

void *resolve(void *_Atomic *cache, const char *name, const char *version)
{
    if (!*cache && !(*cache = dlvsym(RTLD_NEXT, name, version)))
        die("no library has %s@%s", name, version);
    return *cache;
}
