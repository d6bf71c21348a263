/* SPDX-License-Identifier: Apache-2.0 */
/* Block lists, checked and merged. */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

/* Unmapping a longer list takes more than a few hundred microseconds. */
#define FREED_BLOCKS_MAX (1 << 18)

/* Takes the place of the blocks of a plan that is to be freed. */
struct disposal {
    struct trl_control_job job;
    struct trl_runner *runner;
    struct trl_plan *plan;
};

static _Atomic uint64_t next_serial = 1;

static int fail_block(size_t index, const struct trl_block *block)
{
    return trl_fail(TRL_ERANGE,
                    "block %zu (local %" PRIu64 ", remote %" PRIu64 ", size %" PRIu64
                    ") lies outside any region or grant",
                    index, block->local, block->remote, block->size);
}

static int fill(struct trl_plan *plan, const char *blocks, size_t count)
{
    uint64_t bytes = 0, local_end = 0, remote_end = 0, local_next = 0, remote_next = 0;
    size_t kept = 0, local_runs = 0, remote_runs = 0;
    for (size_t i = 0; i < count; i++) {
        struct trl_block block;
        memcpy(&block, blocks + i * sizeof(block), sizeof(block));
        bool local_gap = !kept || block.local != local_next;
        bool remote_gap = !kept || block.remote != remote_next;
        uint64_t local, remote;
        if (trl_unlikely(__builtin_add_overflow(block.local, block.size, &local) ||
                         __builtin_add_overflow(block.remote, block.size, &remote) ||
                         __builtin_add_overflow(bytes, block.size, &bytes)))
            return fail_block(i, &block);
        local_end = trl_max(local_end, local);
        remote_end = trl_max(remote_end, remote);
        if (!block.size)
            continue;
        if (local_gap || remote_gap)
            plan->blocks[kept++] = block;
        else
            plan->blocks[kept - 1].size += block.size;
        local_runs += local_gap;
        remote_runs += remote_gap;
        local_next = local;
        remote_next = remote;
    }
    plan->count = kept;
    plan->runs[0] = remote_runs;
    plan->runs[1] = local_runs;
    plan->bytes = plan->given_bytes = bytes;
    plan->local_end = local_end;
    plan->remote_end = remote_end;
    return TRL_OK;
}

static struct trl_plan *allocate(struct trl_freelist *freelist, size_t count)
{
    size_t size = sizeof(struct trl_plan) + count * sizeof(struct trl_block);
    struct trl_plan *plan = freelist ? trl_freelist_get(freelist, size) : malloc(size);
    if (!plan)
        return NULL;
    atomic_init(&plan->refs, 1);
    atomic_init(&plan->disjoint[0], false);
    atomic_init(&plan->disjoint[1], false);
    plan->recycled = freelist != NULL;
    plan->serial = freelist ? 0 : atomic_fetch_add(&next_serial, count);
    return plan;
}

int trl_plan_make(struct trl_freelist *freelist, const void *blocks, size_t count,
                  struct trl_plan **out)
{
    if (count > TRL_BLOCKS_MAX)
        return trl_fail(TRL_ELIMIT, "a list has at most %u blocks, not %zu; split it",
                        TRL_BLOCKS_MAX, count);
    if (count && !blocks)
        return trl_fail(TRL_EINVAL, "the block list is NULL, but its count is %zu", count);
    if (freelist && count > TRL_LOCKED_BLOCKS_MAX)
        trl_assert_unlocked();
    struct trl_plan *plan = allocate(freelist, count);
    if (!plan)
        return trl_fail_memory();
    int status = fill(plan, blocks, count);
    if (status)
        trl_plan_unref(freelist, plan);
    else
        *out = plan;
    return status;
}

static bool fits(uint64_t first, uint64_t stride, const struct trl_strided_block *block)
{
    uint64_t end;
    return !__builtin_mul_overflow(block->count - 1, stride, &end) &&
           !__builtin_add_overflow(end, first, &end) &&
           !__builtin_add_overflow(end, block->size, &end);
}

/* The same bytes in as few blocks as can be. */
static struct trl_strided_block compact(struct trl_strided_block block)
{
    if (!block.size)
        block.count = 0;
    if (block.count && block.local_stride == block.size && block.remote_stride == block.size) {
        block.size *= block.count;
        block.count = 1;
    }
    return block;
}

int trl_plan_make_strided(const struct trl_strided_block *blocks, size_t count,
                          struct trl_plan **out)
{
    uint64_t total = 0;
    if (count && !blocks)
        return trl_fail(TRL_EINVAL, "the block list is NULL, but its count is %zu", count);
    for (size_t i = 0; i < count; i++) {
        const struct trl_strided_block *block = &blocks[i];
        if (block->count && (!fits(block->local, block->local_stride, block) ||
                             !fits(block->remote, block->remote_stride, block)))
            return trl_fail(TRL_ERANGE, "strided block %zu ends outside any region or grant", i);
        if (!trl_within(total, compact(*block).count, TRL_BLOCKS_MAX))
            return trl_fail(
                TRL_ELIMIT,
                "a list has at most %u blocks, and strided block %zu passes that; split it",
                TRL_BLOCKS_MAX, i);
        total += compact(*block).count;
    }
    struct trl_plan *plan = allocate(NULL, total);
    if (!plan)
        return trl_fail_memory();
    struct trl_block *next = plan->blocks;
    for (size_t i = 0; i < count; i++) {
        struct trl_strided_block block = compact(blocks[i]);
        for (uint64_t n = 0; n < block.count; n++)
            *next++ = (struct trl_block){block.local + n * block.local_stride,
                                         block.remote + n * block.remote_stride, block.size};
    }
    int status = fill(plan, (const char *)plan->blocks, total);
    if (status)
        free(plan);
    else
        *out = plan;
    return status;
}

static uint64_t target_of(const struct trl_block *block, bool local)
{
    return local ? block->local : block->remote;
}

static int by_target(const void *a, const void *b, void *local)
{
    uint64_t x = target_of(a, *(bool *)local), y = target_of(b, *(bool *)local);
    return (x > y) - (x < y);
}

static bool ascends(const struct trl_block *blocks, size_t count, bool local)
{
    for (size_t i = 1; i < count; i++)
        if (target_of(&blocks[i], local) < target_of(&blocks[i - 1], local) + blocks[i - 1].size)
            return false;
    return true;
}

/* Cuts from each block, in the order of their targets, what an earlier one covers. */
static void trim(struct trl_block *blocks, size_t count, bool local)
{
    uint64_t covered = 0;
    for (struct trl_block *block = blocks; block != blocks + count; block++) {
        uint64_t start = target_of(block, local), end = start + block->size;
        uint64_t cut = start < covered ? trl_min(covered - start, block->size) : 0;
        *block = (struct trl_block){block->local + cut, block->remote + cut, block->size - cut};
        covered = trl_max(covered, end);
    }
}

static int make_disjoint(struct trl_plan *plan, bool local, struct trl_plan **out)
{
    size_t size = plan->count * sizeof(struct trl_block);
    if (plan->count > TRL_LOCKED_BLOCKS_MAX)
        trl_assert_unlocked();
    struct trl_block *sorted = malloc(size);
    if (!sorted)
        return trl_fail_memory();
    qsort_r(memcpy(sorted, plan->blocks, size), plan->count, sizeof(*sorted), by_target, &local);
    int status = TRL_OK;
    if (!ascends(sorted, plan->count, local)) {
        trim(sorted, plan->count, local);
        status = trl_plan_make(NULL, sorted, plan->count, out);
    }
    if (*out != plan) {
        (*out)->serial = 0;
        (*out)->given_bytes = plan->given_bytes;
        (*out)->local_end = plan->local_end;
        (*out)->remote_end = plan->remote_end;
    }
    free(sorted);
    return status;
}

/* Which block wins a byte is unspecified, but a checksum has to know. */
int trl_plan_drop_overlap(struct trl_plan *plan, bool local, struct trl_plan **out)
{
    struct trl_plan *result = plan;
    if (!atomic_load(&plan->disjoint[local]) && !ascends(plan->blocks, plan->count, local)) {
        int status = make_disjoint(plan, local, &result);
        if (status)
            return status;
    }
    atomic_store(&result->disjoint[local], true);
    if (result == plan)
        atomic_fetch_add(&plan->refs, 1);
    *out = result;
    return TRL_OK;
}

static void dispose(struct trl_control_job *job)
{
    struct disposal disposal = *trl_container(job, struct disposal, job);
    disposal.runner->unlock(disposal.runner);
    free(disposal.plan);
    disposal.runner->lock(disposal.runner);
}

static TRL_COLD bool free_later(struct trl_memory *memory, struct trl_plan *plan)
{
    struct disposal disposal = {.runner = memory->runner, .plan = plan};
    struct trl_control_job *job = memcpy(plan->blocks, &disposal, sizeof(disposal));
    trl_control_job_init(job, dispose);
    return !memory->closing && !memory->runner->submit(memory->runner, memory, job);
}

void trl_plan_unref(struct trl_freelist *freelist, struct trl_plan *plan)
{
    if (atomic_fetch_sub(&plan->refs, 1) != 1)
        return;
    if (plan->recycled && freelist)
        trl_freelist_put(freelist, plan);
    else if (!freelist || plan->count <= FREED_BLOCKS_MAX ||
             !free_later(&trl_container(freelist, struct trl_core, freelist)->memory, plan))
        free(plan);
}
