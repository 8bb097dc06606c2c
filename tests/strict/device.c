/* Listing, opening and querying devices, and their failure. */
#include "strict.h"
#include <rdma/rdma_cma.h>
#include <sys/prctl.h>

#undef ibv_query_port

bool device_failed(void)
{
    bool failed = injected(FATAL);
    if (failed)
        errno = EIO;
    return failed;
}

void forbid_on_worker(const char *verb)
{
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    if (!strncmp(thread, "rdsd-worker", strlen("rdsd-worker")))
        BROKEN("worker-registers", "%s on %s", verb, thread);
}

struct ibv_device **ibv_get_device_list(int *count)
{
    bool fails = count_injection(NO_FILES);
    if (!fails && !count_injection(SHORT_LIST))
        return REAL(ibv_get_device_list, "IBVERBS_1.1")(count);
    if (count)
        *count = 0;
    errno = ENOSYS;
    return fails ? NULL : allocate(1, sizeof(struct ibv_device *));
}

__be64 ibv_get_device_guid(struct ibv_device *listed)
{
    return injected(NO_GUID) ? 0 : REAL(ibv_get_device_guid, "IBVERBS_1.1")(listed);
}

struct ibv_context *ibv_open_device(struct ibv_device *listed)
{
    struct ibv_context *context =
        device_failed() ? NULL : REAL(ibv_open_device, "IBVERBS_1.1")(listed);
    if (!context)
        return NULL;
    struct device *device = allocate(1, sizeof *device);
    *device = (struct device){{DEVICE, context, 0}, context->ops, fatal_errors};
    remember(device);
    /* The data path has no symbols: the header's inline functions call these. */
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.poll_cq = poll_cq;
    context->ops.req_notify_cq = req_notify_cq;
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    free(forget(DEVICE, context, 0));
    return REAL(ibv_close_device, "IBVERBS_1.1")(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    int error = device_failed() ? EIO : REAL(ibv_query_device, "IBVERBS_1.1")(context, attr);
    if (error)
        return error;
    attr->max_sge = attr->max_sge_rd = profile->max_sge;
    if (profile->lacks_atomics)
        attr->atomic_cap = IBV_ATOMIC_NONE;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    int error = device_failed() ? EIO : REAL(ibv_query_port, "IBVERBS_1.1")(context, port, attr);
    if (!error && profile->runs_at_400_gbps) {
        /* Four lanes of NDR. */
        ((struct ibv_port_attr *)attr)->active_width = 2;
        ((struct ibv_port_attr *)attr)->active_speed = 128;
    }
    return error;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    return device_failed() ? -1 : REAL(ibv_query_gid, "IBVERBS_1.1")(context, port, index, gid);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return device_failed() ? NULL : REAL(ibv_alloc_pd, "IBVERBS_1.1")(context);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return device_failed() ? NULL : REAL(ibv_create_comp_channel, "IBVERBS_1.0")(context);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    injected(FATAL);
    unsigned errors = fatal_errors;
    pthread_mutex_lock(&lock);
    struct device *device = known(DEVICE, context, 0);
    bool untold = device->fatal_errors_told < errors;
    if (untold)
        device->fatal_errors_told = errors;
    pthread_mutex_unlock(&lock);
    if (!untold)
        return REAL(ibv_get_async_event, "IBVERBS_1.1")(context, event);
    *event = (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL};
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    block_while_injected(SLOW_ROUTE);
    return REAL(rdma_resolve_route, "RDMACM_1.0")(id, timeout_ms);
}
