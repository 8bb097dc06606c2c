/* When completions show, what they settle, and how queues are armed. Soft-RoCE itself gives one
 * event for each arm. */
#include "strict.h"
#include <inttypes.h>
#include <sys/param.h>

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *token,
                             struct ibv_comp_channel *channel, int vector)
{
    forbid_on_worker("ibv_create_cq");
    if (device_failed())
        return NULL;
    struct ibv_cq *cq =
        REAL(ibv_create_cq, "IBVERBS_1.1")(context, entries, token, channel, vector);
    if (!cq)
        return NULL;
    cq->cqe = entries;
    struct completion_queue *queue = allocate(1, sizeof *queue);
    *queue =
        (struct completion_queue){.key = {COMPLETION_QUEUE, cq, 0}, .cq = cq, .entries = entries};
    remember(queue);
    return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct completion_queue *queue = forget(COMPLETION_QUEUE, cq, 0);
    return settle(queue, REAL(ibv_destroy_cq, "IBVERBS_1.1")(cq));
}

static int arm(struct completion_queue *queue, bool solicited_only)
{
    queue->armed = queue->owes_all = true;
    queue->solicited_only = solicited_only;
    return real_ops(queue->cq->context)->req_notify_cq(queue->cq, solicited_only);
}

int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    int error = 0;
    pthread_mutex_lock(&lock);
    struct completion_queue *queue = known(COMPLETION_QUEUE, cq, 0);
    bool widens = queue->solicited_only && !solicited_only;
    if (profile->defers_second_arm && queue->armed && !widens) {
        queue->deferred_solicited_only =
            solicited_only && (!queue->arm_deferred || queue->deferred_solicited_only);
        queue->arm_deferred = true;
    } else {
        error = arm(queue, solicited_only);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **token)
{
    int status = REAL(ibv_get_cq_event, "IBVERBS_1.1")(channel, cq, token);
    if (status)
        return status;
    pthread_mutex_lock(&lock);
    /* Another thread may be destroying the queue. */
    struct completion_queue *queue = find(COMPLETION_QUEUE, *cq, 0);
    if (queue) {
        /* The completion that raised the event must show. A solicited one need not be the first. */
        queue->owes_one = true;
        queue->owes_all |= queue->solicited_only;
        queue->armed = false;
        if (queue->arm_deferred)
            arm(queue, queue->deferred_solicited_only);
        queue->arm_deferred = false;
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

/* How many completions this poll may show. The rest stay in the real queue, as if they had yet to
 * arrive, unless the caller could know better: from an arm or an event, from an error on the pair's
 * other queue, or from the answer to a SEND that was fenced behind a READ. */
static int allowance(struct completion_queue *queue, int wanted)
{
    static const int limits[] = {0, 0, 1, INT32_MAX, 3, INT32_MAX, INT32_MAX};
    if (queue->armed || queue->owes_all || queue->serves_failed_pair || queue->outstanding_reads)
        return wanted;
    int limit = limits[queue->turn++ % (sizeof limits / sizeof *limits)];
    if (!limit && (!queue->serves_sends || queue->owes_one))
        return wanted;
    return MIN(limit, wanted);
}

static void check_finished(const struct ibv_qp *qp, const struct work_queue *queue, uint64_t number)
{
    const struct request *request = request_at(queue, number);
    const struct ibv_sge *sges = sges_at(queue, number);
    uint64_t hash;
    check_still_registered(qp, sges, request->sge_count);
    if (request->hashed && hash_source(qp, sges, request->sge_count, &hash) &&
        hash != request->source_hash)
        BROKEN("source-changed",
               "SEND %" PRIu64 " of queue pair %u changed before its completion%s", number,
               qp->qp_num, request->flags & IBV_SEND_INLINE ? "; its inline flag was ignored" : "");
}

/* Gives a completion in which only the fields that verbs define are meaningful. */
static struct ibv_wc poisoned(const struct ibv_wc *real, const struct request *request,
                              bool is_receive)
{
    struct ibv_wc wc;
    memset(&wc, POISON, sizeof wc);
    wc.wr_id = request->id;
    wc.status = real->status;
    wc.qp_num = real->qp_num;
    wc.vendor_err = real->vendor_err;
    if (real->status != IBV_WC_SUCCESS)
        return wc;
    wc.opcode = real->opcode;
    wc.wc_flags = real->wc_flags;
    if (is_receive || request->reads)
        wc.byte_len = real->byte_len;
    if (is_receive && real->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))
        wc.imm_data = real->imm_data;
    return wc;
}

/* Retires what a completion covers, and makes it the caller's. Fails if its queue pair is gone:
 * providers purge those completions. */
static bool complete(struct completion_queue *completions, struct ibv_wc *wc)
{
    struct queue_pair *pair = find(QUEUE_PAIR, completions->cq->context, wc->qp_num);
    if (!pair)
        return false;
    bool is_receive = wc->wr_id % 2;
    struct work_queue *queue = is_receive ? &pair->receives : &pair->sends;
    uint64_t number = wc->wr_id / 2;
    if (number < queue->retired || number >= queue->posted)
        die("queue pair %u completed request %" PRIu64 ", which is not outstanding", wc->qp_num,
            number);
    const struct request *request = request_at(queue, number);
    if (wc->status == IBV_WC_SUCCESS) {
        for (uint64_t covered = queue->retired; covered <= number; covered++)
            check_finished(pair->qp, queue, covered);
        if (wc->opcode == IBV_WC_RECV)
            poison_past(pair->qp, sges_at(queue, number), request->sge_count, wc->byte_len);
    } else {
        note_failure(pair);
    }
    *wc = poisoned(wc, request, is_receive);
    retire(queue, completions, number + 1);
    return true;
}

int poll_cq(struct ibv_cq *cq, int wanted, struct ibv_wc *batch)
{
    bool slow_flush = injected_lately(SLOW_FLUSH);
    pthread_mutex_lock(&lock);
    struct completion_queue *queue = known(COMPLETION_QUEUE, cq, 0);
    int allowed = allowance(queue, wanted), given = 0, count = 0;
    /* It goes round again only to replace purged completions. */
    while (given < allowed) {
        struct ibv_wc *fresh = batch + given;
        int asked = allowed - given;
        count = slow_flush || queue->holds_flush ? poll_with_slow_flush(queue, asked, fresh)
                                                 : real_ops(cq->context)->poll_cq(cq, asked, fresh);
        for (int i = 0; i < count; i++)
            if (complete(queue, &fresh[i]))
                batch[given++] = fresh[i];
        if (count < asked) {
            queue->owes_all = false;
            break;
        }
    }
    queue->owes_one = false;
    pthread_mutex_unlock(&lock);
    return count < 0 && !given ? count : given;
}
