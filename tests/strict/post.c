/* Checks and records work requests. A chain goes to the real device in one call, with our numbers
 * in place of the caller's ids, and is then put back as it was. */
#include "strict.h"
#include <inttypes.h>

static bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool is_send(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
           opcode == IBV_WR_SEND_WITH_INV;
}

static bool is_write(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static int check_shape(const struct work_queue *queue, const struct ibv_sge *sges, int count)
{
    if ((uint32_t)count > queue->max_sge) {
        BROKEN("sge-count", "%d SGEs, where %u were granted", count, queue->max_sge);
        return EINVAL;
    }
    for (int i = 0; i < count; i++)
        if (!sges[i].length)
            BROKEN("sge-empty", "SGE %d of %d has no bytes, which some HCAs read as 2 GiB", i + 1,
                   count);
    return 0;
}

/* Takes the next slot, and gives its number. */
static uint64_t record(struct work_queue *queue, struct completion_queue *completions,
                       struct request request, const struct ibv_sge *sges)
{
    *request_at(queue, queue->posted) = request;
    for (int i = 0; i < request.sge_count; i++)
        sges_at(queue, queue->posted)[i] = sges[i];
    completions->outstanding_reads += request.reads;
    /* A flush completes unsignalled requests too. */
    if (++completions->outstanding > completions->entries)
        BROKEN("cq-overflow", "%" PRIu64 " requests may complete into %" PRIu64 " entries",
               completions->outstanding, completions->entries);
    return queue->posted++;
}

/* Frees the slots from `first` on, whose requests the real device refused. */
static void take_back(struct work_queue *queue, struct completion_queue *completions,
                      uint64_t first)
{
    while (queue->posted > first) {
        completions->outstanding--;
        completions->outstanding_reads -= request_at(queue, --queue->posted)->reads;
    }
}

/* The error with which the provider refuses the request, or 0. */
static int refusal(const struct queue_pair *pair, const struct ibv_send_wr *wr, bool is_inline)
{
    if (pair->qp->state < IBV_QPS_RTS) {
        BROKEN("send-before-rts", "the queue pair is in state %d", pair->qp->state);
        return EINVAL;
    }
    if (profile->sends_only_in_rts && pair->qp->state != IBV_QPS_RTS)
        return EINVAL;
    if (pair->sends.posted - pair->sends.retired == pair->sends.depth) {
        BROKEN("send-queue-overflow", "no completion has been polled for any of %u slots",
               pair->sends.depth);
        return ENOMEM;
    }
    if (is_atomic(wr->opcode) && profile->lacks_atomics) {
        BROKEN("atomic-unsupported", "%s has no atomics", profile->name);
        return EINVAL;
    }
    uint64_t bytes = 0;
    for (int i = 0; is_inline && i < wr->num_sge; i++)
        bytes += wr->sg_list[i].length;
    if (bytes > pair->inline_bytes) {
        BROKEN("inline-size", "%" PRIu64 " bytes, where %u fit", bytes, pair->inline_bytes);
        return EINVAL;
    }
    return check_shape(&pair->sends, wr->sg_list, wr->num_sge);
}

static int admit_send(struct queue_pair *pair, struct completion_queue *completions,
                      struct ibv_send_wr *wr)
{
    bool carries = is_send(wr->opcode) || is_write(wr->opcode);
    bool reads = wr->opcode == IBV_WR_RDMA_READ || is_atomic(wr->opcode);
    bool is_inline = carries && wr->send_flags & IBV_SEND_INLINE && !profile->ignores_inline_flag;
    int error = refusal(pair, wr, is_inline);
    if (error)
        return error;
    if (is_atomic(wr->opcode) && (wr->num_sge != 1 || wr->sg_list->length != 8))
        BROKEN("atomic-length", "the result needs one SGE of 8 bytes");
    if (is_atomic(wr->opcode) && wr->wr.atomic.remote_addr % 8)
        BROKEN("atomic-alignment", "%#" PRIx64 " is no multiple of 8", wr->wr.atomic.remote_addr);

    if (wr->send_flags & IBV_SEND_FENCE)
        pair->unfenced_until = 0;
    if (carries && pair->sends.retired < pair->unfenced_until)
        BROKEN("fence", "a %s may overtake a READ or atomic",
               is_send(wr->opcode) ? "SEND" : "WRITE");
    if (reads)
        pair->unfenced_until = pair->sends.posted + 1;

    struct request request = {.id = wr->wr_id,
                              .flags = wr->send_flags,
                              .sge_count = is_inline ? 0 : wr->num_sge,
                              .reads = reads};
    check_sges(pair->qp, wr->sg_list, request.sge_count, reads ? IBV_ACCESS_LOCAL_WRITE : 0, reads);
    /* The source of a WRITE is a client's memory, which the client may change. */
    if (is_send(wr->opcode))
        request.hashed =
            hash_source(pair->qp, wr->sg_list, request.sge_count, &request.source_hash);
    wr->wr_id = record(&pair->sends, completions, request, wr->sg_list) * 2;
    if (!is_inline)
        wr->send_flags &= ~IBV_SEND_INLINE;
    return 0;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
    int error = injected_lately(FATAL) ? EIO : 0;
    bool partial = !error && chain && chain->next && take_injection(PARTIAL_POST);
    pthread_mutex_lock(&lock);
    struct queue_pair *pair = known(QUEUE_PAIR, qp->context, qp->qp_num);
    struct completion_queue *completions = known(COMPLETION_QUEUE, qp->send_cq, 0);
    completions->serves_sends = true;
    struct ibv_send_wr *last = NULL, *rest = chain, *refused = NULL;
    for (; rest && !error; last = rest, rest = rest->next)
        if ((error = partial && last ? ENOMEM : admit_send(pair, completions, rest)))
            break;
    if (last) {
        last->next = NULL;
        error = real_ops(qp->context)->post_send(qp, chain, &refused) ?: error;
        last->next = rest;
        if (refused)
            take_back(&pair->sends, completions, refused->wr_id / 2);
    }
    for (struct ibv_send_wr *wr = chain; wr != rest; wr = wr->next) {
        const struct request *request = request_at(&pair->sends, wr->wr_id / 2);
        wr->wr_id = request->id;
        wr->send_flags = request->flags;
    }
    pthread_mutex_unlock(&lock);
    if (error)
        *bad = refused ?: rest;
    return error;
}

static int admit_receive(struct queue_pair *pair, struct completion_queue *completions,
                         struct ibv_recv_wr *wr)
{
    struct work_queue *queue = &pair->receives;
    if (queue->posted - queue->retired == queue->depth) {
        BROKEN("receive-queue-overflow", "no completion has been polled for any of %u slots",
               queue->depth);
        return ENOMEM;
    }
    if (check_shape(queue, wr->sg_list, wr->num_sge))
        return EINVAL;
    check_sges(pair->qp, wr->sg_list, wr->num_sge, IBV_ACCESS_LOCAL_WRITE, false);
    struct request request = {.id = wr->wr_id, .sge_count = wr->num_sge};
    wr->wr_id = record(queue, completions, request, wr->sg_list) * 2 + 1;
    return 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
    int error = injected_lately(FATAL) ? EIO : 0;
    pthread_mutex_lock(&lock);
    struct queue_pair *pair = known(QUEUE_PAIR, qp->context, qp->qp_num);
    struct completion_queue *completions = known(COMPLETION_QUEUE, qp->recv_cq, 0);
    struct ibv_recv_wr *last = NULL, *rest = chain, *refused = NULL;
    for (; rest && !error; last = rest, rest = rest->next)
        if ((error = admit_receive(pair, completions, rest)))
            break;
    if (last) {
        last->next = NULL;
        error = real_ops(qp->context)->post_recv(qp, chain, &refused) ?: error;
        last->next = rest;
        if (refused)
            take_back(&pair->receives, completions, refused->wr_id / 2);
    }
    for (struct ibv_recv_wr *wr = chain; wr != rest; wr = wr->next)
        wr->wr_id = request_at(&pair->receives, wr->wr_id / 2)->id;
    pthread_mutex_unlock(&lock);
    if (error)
        *bad = refused ?: rest;
    return error;
}
