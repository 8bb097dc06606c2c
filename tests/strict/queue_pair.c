/* The limits that a queue pair is granted, and its states. */
#include "strict.h"
#include <stdio.h>
#include <sys/param.h>

#define SOFT_ROCE_INLINE_BYTES 512u
/* A code stands for 4.096 us times 2 to its power, and 0 for no time-out: 134 ms and 2.1 s. */
enum { LONGEST_TIMEOUT_CODE = 15, EMULATED_TIMEOUT_CODE = 19 };

static uint32_t usable_inline_bytes(uint32_t asked_bytes)
{
    if (profile->echoes_inline)
        return profile->max_inline_bytes;
    /* An mlx5 work request grows by blocks of 64 bytes, and inline data has a header of 4. */
    uint32_t bytes = profile->rounds_inline_up ? roundup(asked_bytes + 4, 64) - 4 : asked_bytes;
    return MIN(bytes, SOFT_ROCE_INLINE_BYTES);
}

static struct work_queue new_queue(uint32_t depth, uint32_t max_sge)
{
    return (struct work_queue){
        .depth = depth,
        .max_sge = max_sge,
        .requests = allocate(depth + 1, sizeof(struct request)),
        .sges = allocate((size_t)depth * max_sge + 1, sizeof(struct ibv_sge)),
    };
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    forbid_on_worker("ibv_create_qp");
    if (device_failed())
        return NULL;
    struct ibv_qp_cap *cap = &attr->cap;
    if (MAX(cap->max_send_sge, cap->max_recv_sge) > profile->max_sge ||
        (cap->max_inline_data > profile->max_inline_bytes && !profile->echoes_inline)) {
        errno = EINVAL;
        return NULL;
    }
    /* Soft-RoCE rounds the limits up. It gets a copy, so that the caller sees none of that. */
    struct ibv_qp_init_attr real = *attr;
    uint32_t inline_bytes = real.cap.max_inline_data = usable_inline_bytes(cap->max_inline_data);
    struct ibv_qp *qp = REAL(ibv_create_qp, "IBVERBS_1.1")(pd, &real);
    if (!qp)
        return NULL;
    if (!profile->echoes_inline)
        cap->max_inline_data = inline_bytes;
    struct queue_pair *pair = allocate(1, sizeof *pair);
    *pair = (struct queue_pair){
        .key = {QUEUE_PAIR, qp->context, qp->qp_num},
        .qp = qp,
        .sends = new_queue(cap->max_send_wr, cap->max_send_sge),
        .receives = new_queue(cap->max_recv_wr, cap->max_recv_sge),
        .inline_bytes = inline_bytes,
    };
    remember(pair);
    return qp;
}

void retire(struct work_queue *queue, struct completion_queue *completions, uint64_t end)
{
    for (; queue->retired < end; queue->retired++) {
        completions->outstanding--;
        completions->outstanding_reads -= request_at(queue, queue->retired)->reads;
    }
}

static void abandon(struct work_queue *queue, struct ibv_cq *cq)
{
    pthread_mutex_lock(&lock);
    struct completion_queue *completions = known(COMPLETION_QUEUE, cq, 0);
    retire(queue, completions, queue->posted);
    remove_bell(completions);
    pthread_mutex_unlock(&lock);
    free(queue->requests);
    free(queue->sges);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    forbid_on_worker("ibv_destroy_qp");
    struct ibv_cq *send_cq = qp->send_cq, *recv_cq = qp->recv_cq;
    struct queue_pair *pair = forget(QUEUE_PAIR, qp->context, qp->qp_num);
    int error = REAL(ibv_destroy_qp, "IBVERBS_1.1")(qp);
    if (!error) {
        abandon(&pair->sends, send_cq);
        abandon(&pair->receives, recv_cq);
    }
    return settle(pair, error);
}

void note_failure(struct queue_pair *pair)
{
    if (pair->failed_ms)
        return;
    pair->failed_ms = now_ms();
    ((struct completion_queue *)known(COMPLETION_QUEUE, pair->qp->send_cq, 0))->serves_failed_pair =
        true;
    ((struct completion_queue *)known(COMPLETION_QUEUE, pair->qp->recv_cq, 0))->serves_failed_pair =
        true;
}

static void note_path(const struct ibv_qp_attr *attr)
{
    char line[80];
    snprintf(line, sizeof line, "level %d, class %d, RNR timer code %d\n", attr->ah_attr.sl,
             attr->ah_attr.grh.traffic_class, attr->min_rnr_timer);
    append("paths", line);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (device_failed())
        return EIO;
    struct ibv_qp_attr real = *attr;
    if (mask & IBV_QP_TIMEOUT) {
        if (attr->timeout == 0 || attr->timeout > LONGEST_TIMEOUT_CODE)
            BROKEN("ack-timeout", "code %d is not from 1 to %d", attr->timeout,
                   LONGEST_TIMEOUT_CODE);
        /* An emulated guest can stall for longer than all the retries of a short time-out. */
        real.timeout = MAX(attr->timeout, EMULATED_TIMEOUT_CODE);
    }
    int error = REAL(ibv_modify_qp, "IBVERBS_1.1")(qp, &real, mask);
    if (error || !(mask & IBV_QP_STATE))
        return error;
    if (attr->qp_state == IBV_QPS_RTR)
        note_path(attr);
    if (attr->qp_state == IBV_QPS_ERR) {
        /* The next poll must not go by an older look. */
        injected(SLOW_FLUSH);
        pthread_mutex_lock(&lock);
        note_failure(known(QUEUE_PAIR, qp->context, qp->qp_num));
        pthread_mutex_unlock(&lock);
    }
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *initial)
{
    return device_failed() ? EIO : REAL(ibv_query_qp, "IBVERBS_1.1")(qp, attr, mask, initial);
}
