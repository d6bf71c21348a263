/* SPDX-License-Identifier: Apache-2.0 */
/* Copies on a GPU's DMA engines. Unlike a kernel, they wait for no multiprocessor and take none. */
#include "base/error.h"
#include "mem/cuda/copy.h"

/* With a call for each block, a list this short of blocks this large is not worth a kernel. */
#define CALLS_MAX 4
#define CALL_MIN TRL_MIB
/* In one call for many, a block costs 0.5 to 2.5 microseconds, by the host. Below this size a
 * kernel is quicker even on a busy GPU. */
#define BATCHED_MIN (16 * TRL_KIB)
#define RANGES_MAX 128

/* The arguments of one call. */
struct ranges {
    size_t count;
    char *to[RANGES_MAX], *from[RANGES_MAX];
    size_t size[RANGES_MAX];
};

bool trl_cuda_memcpy_suits(const struct trl_gpu *gpu, const struct trl_copy_batch *batch)
{
    const struct trl_copy *copies = batch->copies;
    if (copies->digest)
        return false;
    if (copies->other_host && gpu->batches_copies && batch->bytes >= batch->blocks * BATCHED_MIN)
        return true;
    return !gpu->gather || batch->blocks == 1 ||
           (!copies->next && batch->blocks <= CALLS_MAX &&
            batch->bytes >= batch->blocks * CALL_MIN);
}

static int submit(struct ranges *ranges, int64_t until, void *stream)
{
    struct cu_copy_attributes attributes = {.source_order = CU_COPY_IN_STREAM_ORDER};
    size_t first = 0, failed = 0, count = ranges->count;
    ranges->count = 0;
    if (trl_has_lapsed(until))
        return trl_fail_lease();
    int result = count == 1
                     ? trl_cu.cuMemcpyAsync(*ranges->to, *ranges->from, *ranges->size, stream)
                     : trl_cu.cuMemcpyBatchAsync(ranges->to, ranges->from, ranges->size, count,
                                                 &attributes, &first, 1, &failed, stream);
    return trl_cuda_check(result, "cannot start a GPU copy");
}

/* Blocks that are shuffled only at the peer follow one another here, and make one range. */
static struct trl_gather_desc next_range(const struct trl_copy *copy, uint32_t *i, uint64_t before)
{
    struct trl_gather_desc range = trl_copy_desc(copy, *i, before);
    while (++*i < copy->count) {
        struct trl_gather_desc next = trl_copy_desc(copy, *i, before + range.size);
        if (next.to != range.to + range.size || next.from != range.from + range.size)
            break;
        range.size += next.size;
    }
    return range;
}

int trl_cuda_memcpy(const struct trl_gpu *gpu, const struct trl_copy_batch *batch, void *stream)
{
    size_t most = batch->copies->other_host && gpu->batches_copies ? RANGES_MAX : 1;
    struct ranges ranges;
    ranges.count = 0;
    int status = TRL_OK;
    for (const struct trl_copy *copy = batch->copies; copy; copy = copy->next) {
        uint64_t before = 0;
        for (uint32_t i = 0; !status && i < copy->count;) {
            struct trl_gather_desc range = next_range(copy, &i, before);
            before += range.size;
            ranges.to[ranges.count] = trl_copy_target(copy) + range.to;
            ranges.from[ranges.count] = trl_copy_source(copy) + range.from;
            ranges.size[ranges.count++] = range.size;
            if (ranges.count == most)
                status = submit(&ranges, batch->until, stream);
        }
    }
    return ranges.count ? submit(&ranges, batch->until, stream) : status;
}
