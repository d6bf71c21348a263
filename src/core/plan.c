/* SPDX-License-Identifier: Apache-2.0 */
/* Block lists, checked and merged. */
#include <inttypes.h>
#include <string.h>

#include "core/op.h"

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
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        struct trl_block block;
        memcpy(&block, blocks + i * sizeof(block), sizeof(block));
        bool adjacent = kept && block.local == local_next && block.remote == remote_next;
        uint64_t local, remote;
        if (trl_unlikely(__builtin_add_overflow(block.local, block.size, &local) ||
                         __builtin_add_overflow(block.remote, block.size, &remote) ||
                         __builtin_add_overflow(bytes, block.size, &bytes)))
            return fail_block(i, &block);
        local_end = trl_max(local_end, local);
        remote_end = trl_max(remote_end, remote);
        if (!block.size)
            continue;
        if (adjacent)
            plan->blocks[kept - 1].size += block.size;
        else
            plan->blocks[kept++] = block;
        local_next = local;
        remote_next = remote;
    }
    plan->count = kept;
    plan->bytes = bytes;
    plan->local_end = local_end;
    plan->remote_end = remote_end;
    return TRL_OK;
}

int trl_plan_make(struct trl_freelist *freelist, const void *blocks, size_t count,
                  struct trl_plan **out)
{
    if (count > TRL_BLOCKS_MAX)
        return trl_fail(TRL_ELIMIT, "a list has at most %u blocks, not %zu; split it",
                        TRL_BLOCKS_MAX, count);
    if (count && !blocks)
        return trl_fail(TRL_EINVAL, "the block list is NULL, but its count is %zu", count);
    size_t size = sizeof(struct trl_plan) + count * sizeof(struct trl_block);
    struct trl_plan *plan = freelist ? trl_freelist_get(freelist, size) : malloc(size);
    if (!plan)
        return trl_fail_memory();
    atomic_init(&plan->refs, 1);
    plan->recycled = freelist != NULL;
    plan->serial = freelist ? 0 : atomic_fetch_add(&next_serial, count);
    int status = fill(plan, blocks, count);
    if (status)
        trl_plan_unref(freelist, plan);
    else
        *out = plan;
    return status;
}

void trl_plan_unref(struct trl_freelist *freelist, struct trl_plan *plan)
{
    if (freelist && plan->recycled)
        trl_freelist_put(freelist, plan);
    else if (atomic_fetch_sub(&plan->refs, 1) == 1)
        free(plan);
}
