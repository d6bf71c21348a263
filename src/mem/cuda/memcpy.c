/* SPDX-License-Identifier: Apache-2.0 */
/* Copies on a GPU's DMA engines. Unlike a kernel, they wait for no multiprocessor and take none. */
#include "base/error.h"
#include "mem/cuda/copy.h"

/* With a call for each block, a list this short of blocks this large is not worth a kernel. */
#define CALLS_MAX 4
#define CALL_MIN TRL_MIB
/* In a batch, a block costs over a microsecond. That is what the bus takes for 16 KiB or more. */
#define BATCHED_MIN (16 * TRL_KIB)
#define BATCH_MAX 128

struct batch {
    size_t count;
    char *to[BATCH_MAX], *from[BATCH_MAX];
    size_t size[BATCH_MAX];
};

bool trl_cuda_memcpy_suits(const struct trl_gpu *gpu, const struct trl_copy *copies,
                           uint64_t blocks, uint64_t bytes)
{
    if (copies->digest)
        return false;
    if (copies->other_host && gpu->batches_copies && bytes >= blocks * BATCHED_MIN)
        return true;
    return !gpu->gather || blocks == 1 ||
           (!copies->next && blocks <= CALLS_MAX && bytes >= blocks * CALL_MIN);
}

static int submit(struct batch *batch, int64_t until, void *stream)
{
    struct cu_copy_attributes attributes = {.source_order = CU_COPY_IN_STREAM_ORDER};
    size_t first = 0, failed = 0, count = batch->count;
    batch->count = 0;
    if (trl_has_lapsed(until))
        return trl_fail_lease();
    int result = count == 1 ? trl_cu.cuMemcpyAsync(*batch->to, *batch->from, *batch->size, stream)
                            : trl_cu.cuMemcpyBatchAsync(batch->to, batch->from, batch->size, count,
                                                        &attributes, &first, 1, &failed, stream);
    return trl_cuda_check(result, "cannot start a GPU copy");
}

int trl_cuda_memcpy(const struct trl_gpu *gpu, const struct trl_copy *copies, int64_t until,
                    void *stream)
{
    size_t most = copies->other_host && gpu->batches_copies ? BATCH_MAX : 1;
    struct batch batch;
    batch.count = 0;
    int status = TRL_OK;
    for (const struct trl_copy *copy = copies; copy; copy = copy->next) {
        uint64_t before = 0;
        for (uint32_t i = 0; !status && i < copy->count; before += copy->blocks[i++].size) {
            struct trl_gather_desc desc = trl_copy_desc(copy, i, before);
            batch.to[batch.count] = trl_copy_target(copy) + desc.to;
            batch.from[batch.count] = trl_copy_source(copy) + desc.from;
            batch.size[batch.count++] = desc.size;
            if (batch.count == most)
                status = submit(&batch, until, stream);
        }
    }
    return batch.count ? submit(&batch, until, stream) : status;
}
