/* Regions, and the bytes that scatter/gather entries (SGEs) name in them. */
#include "strict.h"
#include <inttypes.h>
#include <sys/param.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* mlx4 derives a region's page size, which may be this large, from its real address. */
#define LARGEST_PAGE_BYTES (1ull << 31)
/* An overrun starts right behind the data, and filling a whole wide receive would be slow. */
#define POISONED_BYTES 512u

struct region {
    struct key key;
    char *start;
    uint64_t iova, length_bytes;
    unsigned access;
};

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                                unsigned access)
{
    forbid_on_worker("ibv_reg_mr");
    if ((iova - (uintptr_t)start) % LARGEST_PAGE_BYTES)
        BROKEN("iova", "%p is registered as %#" PRIx64 ", which differs modulo 2^31", start, iova);
    block_while_injected(SLOW_REGISTRATION);
    if (device_failed())
        return NULL;
    if (profile->lacks_atomics && access & IBV_ACCESS_REMOTE_ATOMIC) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    struct ibv_mr *mr = REAL(ibv_reg_mr_iova2, "IBVERBS_1.8")(pd, start, length, iova, access);
    if (mr) {
        struct region *region = allocate(1, sizeof *region);
        *region = (struct region){{REGION, pd, mr->lkey}, start, iova, length, access};
        remember(region);
    }
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, start, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    forbid_on_worker("ibv_dereg_mr");
    block_while_injected(SLOW_REGISTRATION);
    struct region *region = forget(REGION, mr->pd, mr->lkey);
    return settle(region, REAL(ibv_dereg_mr, "IBVERBS_1.1")(mr));
}

static const struct region *region_around(const struct ibv_qp *qp, const struct ibv_sge *sge)
{
    const struct region *region = find(REGION, qp->pd, sge->lkey);
    bool inside = region && sge->length <= region->length_bytes &&
                  sge->addr - region->iova <= region->length_bytes - sge->length;
    return inside ? region : NULL;
}

static char *bytes_of(const struct ibv_qp *qp, const struct ibv_sge *sge)
{
    const struct region *region = region_around(qp, sge);
    return region ? region->start + (sge->addr - region->iova) : NULL;
}

void check_sges(const struct ibv_qp *qp, const struct ibv_sge *sge, int count, unsigned access,
                bool reads)
{
    for (; count--; sge++) {
        const struct region *region = region_around(qp, sge);
        if (!region)
            BROKEN("sge-region", "%u bytes at %#" PRIx64 " lie in no region with key %#x",
                   sge->length, sge->addr, sge->lkey);
        else if (access & ~region->access)
            BROKEN("sge-access", "the region with key %#x does not allow local writes", sge->lkey);
        /* mlx5 may copy a small reply to the SGE's address with the CPU. */
        else if (reads && region->iova != (uintptr_t)region->start)
            BROKEN("iova", "a READ or atomic names %p as %#" PRIx64, (void *)bytes_of(qp, sge),
                   sge->addr);
    }
}

void check_still_registered(const struct ibv_qp *qp, const struct ibv_sge *sge, int count)
{
    for (; count--; sge++)
        if (sge->length && !region_around(qp, sge))
            BROKEN("region-gone", "key %#x was deregistered before its request completed",
                   sge->lkey);
}

static inline uint64_t mix(uint64_t hash, uint64_t word)
{
    return ((hash << 29 | hash >> 35) ^ word) * 0x9e3779b97f4a7c15;
}

/* Fails if some of the source is in no region, and so may not be mapped. */
bool hash_source(const struct ibv_qp *qp, const struct ibv_sge *sge, int count, uint64_t *result)
{
    uint64_t hash = 0, word;
    for (; count--; sge++) {
        const char *next = bytes_of(qp, sge);
        if (!next)
            return false;
        const char *end = next + sge->length;
        for (; end - next >= 8; next += 8) {
            memcpy(&word, next, 8);
            hash = mix(hash, word);
        }
        while (next < end)
            hash = mix(hash, *next++);
    }
    *result = hash;
    return true;
}

void poison_past(const struct ibv_qp *qp, const struct ibv_sge *sge, int count,
                 uint32_t length_bytes)
{
    for (; count--; sge++) {
        uint32_t filled_bytes = MIN(length_bytes, sge->length);
        char *bytes = bytes_of(qp, sge);
        if (bytes)
            memset(bytes + filled_bytes, POISON, MIN(sge->length - filled_bytes, POISONED_BYTES));
        length_bytes -= filled_bytes;
    }
}
