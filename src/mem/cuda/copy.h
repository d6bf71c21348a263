/* SPDX-License-Identifier: Apache-2.0 */
/* What the two ways of copying on a GPU share: its DMA engines, and the gather kernel. */
#pragma once

#include "mem/cuda/gather.h"
#include "mem/cuda/gpu.h"

static inline char *trl_copy_target(const struct trl_copy *copy)
{
    return copy->to_local ? copy->local : copy->other;
}

static inline char *trl_copy_source(const struct trl_copy *copy)
{
    return copy->to_local ? copy->other : copy->local;
}

/* `before` is the sum of the sizes of the earlier blocks. */
static inline struct trl_gather_desc trl_copy_desc(const struct trl_copy *copy, uint32_t i,
                                                   uint64_t before)
{
    const struct trl_block *block = &copy->blocks[i];
    uint64_t other = copy->packed ? before : block->remote;
    return copy->to_local ? (struct trl_gather_desc){{block->local}, other, block->size}
                          : (struct trl_gather_desc){{other}, block->local, block->size};
}

/* memcpy.c. Whether a chain of copies, of so many blocks and bytes in all, is not worth a kernel.
 */
bool trl_cuda_memcpy_suits(const struct trl_gpu *gpu, const struct trl_copy *copies,
                           uint64_t blocks, uint64_t bytes);
int trl_cuda_memcpy(const struct trl_gpu *gpu, const struct trl_copy *copies, int64_t until,
                    void *stream);
