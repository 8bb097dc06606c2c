/* The strict device: a preload library that makes Soft-RoCE as demanding as real HCAs. It acts as
 * the provider that STRICT_PROFILE names, and takes injections and reports in STRICT_DIR. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

/* profile.c */
struct profile {
    const char *name;
    uint32_t max_sge, max_inline_bytes;
    bool rounds_inline_up, echoes_inline, ignores_inline_flag;
    bool defers_second_arm, lacks_atomics, sends_only_in_rts, runs_at_400_gbps;
};
extern const struct profile *profile;
extern const char *directory;

/* files.c */
enum injection {
    NO_FILES,
    SHORT_LIST,
    NO_GUID,
    SLOW_ROUTE,
    SLOW_REGISTRATION,
    PARTIAL_POST,
    SLOW_FLUSH,
    FATAL
};
bool injected(enum injection);
/* For the data path: the answer may be 50 ms old. */
bool injected_lately(enum injection);
/* These three also mark the file, remove it, or wait for its removal. */
bool count_injection(enum injection), take_injection(enum injection);
void block_while_injected(enum injection);
/* How often `fatal` has been seen to appear. */
extern atomic_uint fatal_errors;
void append(const char *file, const char *text);
uint64_t now_ms(void);
__attribute__((format(printf, 1, 2))) void report(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void die(const char *format, ...);

/* Each check speaks only twice, so that a frequent one hides no other. */
#define BROKEN(rule, ...)                  \
    do {                                   \
        static atomic_ullong times;        \
        if (times++ < 2)                   \
            report(rule ": " __VA_ARGS__); \
    } while (0)

/* records.c. Each record starts with its key, and one lock guards them all. It is not held while
 * the caller's objects are made or destroyed, which is slow and may wait for other threads. */
enum kind { DEVICE, REGION, QUEUE_PAIR, COMPLETION_QUEUE };
struct key {
    enum kind kind;
    const void *owner;
    uint32_t number;
};
extern pthread_mutex_t lock;
void *allocate(size_t items, size_t bytes);
/* These need the lock. `find` may give NULL; `known` may not. */
void *find(enum kind, const void *owner, uint32_t number);
void *known(enum kind, const void *owner, uint32_t number);
/* These take it. A record is forgotten before its object is destroyed, since the key can be reused
 * from then on. `settle` frees it if that worked, and otherwise remembers it again. */
void remember(void *record), *forget(enum kind, const void *owner, uint32_t number);
int settle(void *record, int error);

/* The library's own function. It is found late, because launchers have no libibverbs. */
void *resolve(void *_Atomic *cache, const char *name, const char *version);
#define REAL(name, version)                                 \
    ({                                                      \
        static void *_Atomic cache;                         \
        (__typeof__(&name))resolve(&cache, #name, version); \
    })

/* device.c */
struct device {
    struct key key;
    struct ibv_context_ops real;
    unsigned fatal_errors_told;
};
/* Whether `fatal` is injected. If so, errno is EIO. */
bool device_failed(void);
void forbid_on_worker(const char *verb);

/* A work request, from its posting until a completion that covers it is polled. */
struct request {
    uint64_t id, source_hash;
    unsigned flags;
    int sge_count;
    bool hashed, reads;
};

/* The real device knows a request by its number, doubled, plus 1 for a receive. */
struct work_queue {
    uint64_t posted, retired;
    uint32_t depth, max_sge;
    struct request *requests;
    struct ibv_sge *sges;
};

static inline struct request *request_at(const struct work_queue *queue, uint64_t number)
{
    return &queue->requests[number % queue->depth];
}

static inline struct ibv_sge *sges_at(const struct work_queue *queue, uint64_t number)
{
    return &queue->sges[number % queue->depth * queue->max_sge];
}

struct queue_pair {
    struct key key;
    struct ibv_qp *qp;
    struct work_queue sends, receives;
    uint32_t inline_bytes;
    /* Until so many sends are retired, a READ or atomic is outstanding with no fence after it. */
    uint64_t unfenced_until;
    /* When it entered the error state, or 0. */
    uint64_t failed_ms;
};

struct completion_queue {
    struct key key;
    struct ibv_cq *cq;
    uint64_t entries, outstanding, outstanding_reads;
    unsigned turn;
    bool serves_sends, serves_failed_pair;
    bool armed, solicited_only, arm_deferred, deferred_solicited_only;
    /* What the next poll must show: all that has arrived, or at least one completion. */
    bool owes_all, owes_one;
    /* A flush completion that is kept back, and the queue pair that raises its event. */
    bool holds_flush;
    struct ibv_wc flush;
    struct ibv_qp *bell;
};

/* The rest need the lock, except for the four operations of a context. */

/* memory.c */
void check_sges(const struct ibv_qp *, const struct ibv_sge *, int count, unsigned access,
                bool reads);
bool hash_source(const struct ibv_qp *, const struct ibv_sge *, int count, uint64_t *hash);
void check_still_registered(const struct ibv_qp *, const struct ibv_sge *, int count);
void poison_past(const struct ibv_qp *, const struct ibv_sge *, int count, uint32_t length_bytes);
enum { POISON = 0xa5 };

/* queue_pair.c */
void note_failure(struct queue_pair *);
/* Frees the slots of all requests numbered below `end`. */
void retire(struct work_queue *, struct completion_queue *, uint64_t end);

/* post.c */
int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
int post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);

/* completion_queue.c */
int poll_cq(struct ibv_cq *, int, struct ibv_wc *);
int req_notify_cq(struct ibv_cq *, int);

/* slow_flush.c */
int poll_with_slow_flush(struct completion_queue *, int wanted, struct ibv_wc *);
void remove_bell(struct completion_queue *);

static inline const struct ibv_context_ops *real_ops(const struct ibv_context *context)
{
    return &((struct device *)known(DEVICE, context, 0))->real;
}

#pragma GCC visibility pop
