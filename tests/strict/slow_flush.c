/* Keeps flush completions back. Their real event is then spent too early, and only the kernel can
 * raise another. So when the delay is over, a spare queue pair, the bell, flushes one receive into
 * the same queue. Having no record, its completion is purged. */
#include "strict.h"
#include <unistd.h>

enum { FLUSH_DELAY_MS = 300 };

void remove_bell(struct completion_queue *queue)
{
    if (queue->bell)
        REAL(ibv_destroy_qp, "IBVERBS_1.1")(queue->bell);
    queue->bell = NULL;
}

/* The completion that is kept back has left room for the bell's. These calls fail only if the
 * device is gone, and then no event is due. */
static void ring(struct completion_queue *queue, struct ibv_pd *pd)
{
    struct ibv_qp_init_attr shape = {
        .send_cq = queue->cq, .recv_cq = queue->cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    remove_bell(queue);
    if (!(queue->bell = REAL(ibv_create_qp, "IBVERBS_1.1")(pd, &shape)))
        return;
    __auto_type modify = REAL(ibv_modify_qp, "IBVERBS_1.1");
    modify(queue->bell, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1},
           IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    struct ibv_recv_wr receive = {0}, *bad;
    real_ops(pd->context)->post_recv(queue->bell, &receive, &bad);
    modify(queue->bell, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

static struct queue_pair *flushed_pair(const struct completion_queue *queue)
{
    return find(QUEUE_PAIR, queue->cq->context, queue->flush.qp_num);
}

static bool is_early(const struct queue_pair *pair)
{
    return now_ms() < pair->failed_ms + FLUSH_DELAY_MS;
}

static void *ring_when_due(void *cq)
{
    pthread_setname_np(pthread_self(), "strict-flush");
    for (bool waits = true; waits;) {
        usleep(10 * 1000);
        pthread_mutex_lock(&lock);
        struct completion_queue *queue = find(COMPLETION_QUEUE, cq, 0);
        struct queue_pair *pair = queue && queue->holds_flush ? flushed_pair(queue) : NULL;
        waits = pair && is_early(pair);
        if (pair && !waits)
            ring(queue, pair->qp->pd);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static bool must_wait(const struct completion_queue *queue)
{
    struct queue_pair *pair = flushed_pair(queue);
    if (!pair || queue->flush.status == IBV_WC_SUCCESS)
        return false;
    note_failure(pair);
    return queue->flush.status == IBV_WC_WR_FLUSH_ERR && is_early(pair) &&
           injected_lately(SLOW_FLUSH);
}

int poll_with_slow_flush(struct completion_queue *queue, int wanted, struct ibv_wc *batch)
{
    int given = 0;
    while (given < wanted) {
        bool was_held = queue->holds_flush;
        int count =
            was_held ? 1 : real_ops(queue->cq->context)->poll_cq(queue->cq, 1, &queue->flush);
        if (count < 1)
            return given ?: count;
        if ((queue->holds_flush = must_wait(queue))) {
            pthread_t timer;
            if (!was_held &&
                (pthread_create(&timer, NULL, ring_when_due, queue->cq) || pthread_detach(timer)))
                die("cannot start a thread");
            break;
        }
        batch[given++] = queue->flush;
    }
    return given;
}
