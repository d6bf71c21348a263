/* SPDX-License-Identifier: Apache-2.0 */
/* Reads, from `post` to `done`: on the polling thread, a worker, or a device's copy engine. */
#include "rail/shm/shm.h"

#define READS_PER_POLL 64
/* Waking a worker takes about as long as copying this much, which is also what one poll copies. */
#define INLINE_BACKLOG (512 * TRL_KIB)
/* A read this small costs less than handing it over, and never waits behind the workers' queue. */
#define INLINE_ALWAYS (256 * TRL_KIB)
/* A backlog this large would only push everything else out of the cache. */
#define STREAM_BACKLOG (16 * TRL_MIB)
/* A destination that comes round again within so many bytes is still in the cache. */
#define CACHED (8 * TRL_MIB)

static inline uint64_t host_bytes(const struct trl_work *work)
{
    return trl_mem_is_host(work->local.mem) ? work->bytes : 0;
}

int trl_shm_post(struct trl_link *base, struct trl_work *const *work, int count)
{
    struct trl_shm_link *link = trl_shm_link(base);
    struct trl_shm_rail *rail = trl_shm_rail_of(link);
    for (int i = 0; i < count; i++) {
        if (trl_unlikely(work[i]->opcode != TRL_WORK_READ))
            return trl_fail(TRL_EINVAL, "the shm rail can only read");
        struct trl_shm_read *read = trl_shm_read_of(work[i]);
        read->link = link;
        read->source.share = NULL;
        rail->backlog += host_bytes(work[i]);
        trl_list_append(&rail->queued, &work[i]->entry);
    }
    return count;
}

static void forget(struct trl_work *work)
{
    struct trl_shm_read *read = trl_shm_read_of(work);
    trl_list_remove(&work->entry);
    trl_shm_rail_of(read->link)->backlog -= host_bytes(work);
    trl_shm_share_release(read->source.share);
}

static void finish(struct trl_work *work, int status)
{
    struct trl_shm_link *link = trl_shm_read_of(work)->link;
    bool host = trl_mem_is_host(work->local.mem);
    forget(work);
    if (link->failed)
        return;
    switch (status) {
    case TRL_OK:
    case TRL_EREVOKED:
    case TRL_EFAULT:
    case TRL_ENOTSUP:
    case TRL_EDEADLINE:
        trl_shm_env(link)->up->done(&link->base, work, status);
        return;
    case TRL_EPEERLOST:
        trl_error_set("the peer closed the link, or died");
        break;
    default:
        if (host) /* perhaps on a worker, whose message stayed there */
            trl_error_set("process_vm_readv failed: %s", trl_status_name(status));
    }
    trl_shm_fail(link);
}

static void finish_host(struct trl_work *work)
{
    struct trl_shm_read *read = trl_shm_read_of(work);
    if (trl_unlikely(read->host.status == TRL_ENOTSUP))
        trl_shm_refuse_ptrace(read->link);
    finish(work, read->host.status);
}

static int start_device(struct trl_shm_rail *rail, struct trl_work *work)
{
    struct trl_shm_read *read = trl_shm_read_of(work);
    read->device.copy = (struct trl_copy){.local = work->local.addr,
                                          .other = read->source.base,
                                          .blocks = work->blocks,
                                          .list = work->list,
                                          .count = work->count,
                                          .to_local = true,
                                          .batched = work->batched,
                                          .until = work->until};
    int status = trl_copy_engines_get(rail->base.env->copy_engines, work->local.mem->device,
                                      &read->device.engine);
    if (!status)
        status = trl_kind_of(work->local.mem)->copy_start(read->device.engine, &read->device.copy);
    if (!status)
        trl_list_append(&rail->copying, &work->entry);
    return status;
}

static int test_device(struct trl_work *work, bool wait)
{
    struct trl_shm_read *read = trl_shm_read_of(work);
    int status =
        trl_kind_of(work->local.mem)->copy_test(read->device.engine, &read->device.copy, wait);
    return status == TRL_EAGAIN ? status : trl_shm_copied(work, status, work->bytes);
}

/* The bytes of the large reads since the last one to the same place, this one included. */
static uint64_t reuse_distance(struct trl_shm_rail *rail, const struct trl_work *work)
{
    const char *addr = work->local.addr + work->blocks->local;
    uint64_t distance = UINT64_MAX, bytes = 0;
    for (unsigned age = 1; age <= TRL_SHM_RECENT && distance == UINT64_MAX; age++) {
        unsigned i = (rail->recent_count - age) % TRL_SHM_RECENT;
        bytes += rail->recent[i].bytes;
        if (rail->recent[i].addr == addr)
            distance = trl_max(bytes, work->bytes);
    }
    unsigned next = rail->recent_count++ % TRL_SHM_RECENT;
    rail->recent[next].addr = addr;
    rail->recent[next].bytes = work->bytes;
    return distance;
}

/* For a large read. Also decides whether it bypasses the cache. */
static bool prefers_a_worker(struct trl_shm_rail *rail, struct trl_work *work)
{
    struct trl_shm_read *read = trl_shm_read_of(work);
    uint64_t distance = reuse_distance(rail, work);
    read->host.stream = rail->backlog >= STREAM_BACKLOG && distance > CACHED;
    /* This thread fills a buffer that is in its own cache sooner than a worker would wake. */
    bool warm = read->source.share && distance <= INLINE_BACKLOG;
    return !warm && rail->backlog > INLINE_BACKLOG;
}

/* Returns the bytes that it copied on this thread. */
static uint64_t start_host(struct trl_shm_rail *rail, struct trl_work *work)
{
    uint64_t bytes = work->bytes;
    trl_shm_read_of(work)->host.stream = false;
    if (bytes > INLINE_ALWAYS && prefers_a_worker(rail, work) &&
        trl_shm_copy_pool_submit(rail, work)) {
        rail->base.offloaded++;
        return 0;
    }
    trl_shm_copy(work);
    finish_host(work);
    return bytes;
}

static uint64_t start(struct trl_shm_rail *rail, struct trl_work *work)
{
    struct trl_shm_read *read = trl_shm_read_of(work);
    struct trl_shm_link *link = read->link;
    trl_list_remove(&work->entry);
    int status = link->failed ? TRL_EPEERLOST : trl_shm_find_source(link, work, &read->source);
    if (trl_unlikely(status == TRL_EAGAIN)) {
        /* The control message is most likely in the socket already, and requeues the read. */
        trl_list_append(&link->imported.waiting, &work->entry);
        if (link->peer)
            trl_shm_ctrl_poll(link);
        return 0;
    }
    if (!status && trl_mem_is_host(work->local.mem))
        return start_host(rail, work);
    if (!status)
        status = start_device(rail, work);
    if (status)
        finish(work, status);
    return 0;
}

static int poll_devices(struct trl_shm_rail *rail)
{
    int events = 0;
    const struct trl_copy_engine *busy = NULL; /* its later copies are not worth asking about */
    trl_list_each (work, &rail->copying, struct trl_work, entry) {
        const struct trl_copy_engine *engine = trl_shm_read_of(work)->device.engine;
        int status = engine == busy ? TRL_EAGAIN : test_device(work, false);
        if (status == TRL_EAGAIN) {
            busy = engine;
        } else {
            finish(work, status);
            events++;
        }
    }
    return events;
}

static int poll_copy_pool(struct trl_shm_rail *rail)
{
    int events = 0;
    struct trl_list done;
    trl_list_init(&done);
    trl_shm_copy_pool_collect(&rail->copy_pool, &done);
    trl_list_each (work, &done, struct trl_work, entry) {
        rail->base.offloaded--;
        finish_host(work);
        events++;
    }
    return events;
}

int trl_shm_reads_poll(struct trl_shm_rail *rail)
{
    int events = 0;
    for (uint64_t copied = 0; !trl_list_empty(&rail->queued) && copied < INLINE_BACKLOG; events++) {
        struct trl_work *work = trl_container(rail->queued.next, struct trl_work, entry);
        /* A device's batch goes to its copy engine whole. */
        if (events >= READS_PER_POLL && (host_bytes(work) || !work->batched))
            break;
        copied += start(rail, work);
    }
    if (atomic_load_explicit(&rail->copy_pool.has_done, memory_order_relaxed))
        events += poll_copy_pool(rail);
    return events + poll_devices(rail);
}

void trl_shm_reads_cancel(struct trl_shm_link *link)
{
    struct trl_shm_rail *rail = trl_shm_rail_of(link);
    struct trl_list reads;
    trl_list_init(&reads);
    trl_shm_reads_move(&reads, &rail->copying, link);
    trl_list_each (work, &reads, struct trl_work, entry)
        TRL_SLOW_UNDER_LOCK(test_device(work, true));
    rail->base.offloaded -= trl_shm_copy_pool_withdraw(&rail->copy_pool, link, &reads);
    trl_shm_reads_move(&reads, &rail->queued, link);
    trl_list_splice(&reads, &link->imported.waiting);
    trl_list_each (work, &reads, struct trl_work, entry)
        forget(work);
}
