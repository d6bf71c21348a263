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

/* Copies that share a launch. */
struct trl_copy_batch {
    struct trl_copy *copies; /* a chain, until they are launched */
    uint64_t blocks, bytes;
    int64_t until; /* the earliest of theirs */
    /* The rows that a kernel reads. */
    struct trl_row_table *table;
    struct trl_gather_desc *rows;
    uint64_t row_count;
};

/* memcpy.c */

/* Whether the batch is not worth a kernel. */
bool trl_cuda_memcpy_suits(const struct trl_gpu *gpu, const struct trl_copy_batch *batch);
int trl_cuda_memcpy(const struct trl_gpu *gpu, const struct trl_copy_batch *batch, void *stream);

/* kernel.c */

#define TRL_TABLE_ROWS 65536 /* a longer list needs a new table */
#define TRL_CACHED_LISTS 8

/*
 * The rows of recent block lists stay in the GPU's memory: writing them and fetching them over the
 * bus takes longer than the copy. Only one stream uses them, so they can be overwritten at once.
 */
struct trl_cached_list {
    uint64_t list, used_at, row_count;
    uint32_t count;
    bool to_local;
};

/* The memory for rows. A zeroed one is empty. */
struct trl_row_store {
    struct trl_row_table *tables;
    char *cache_rows; /* of all cached lists; NULL until one is needed */
    uint64_t clock;
    struct trl_cached_list cache[TRL_CACHED_LISTS];
};

/* Allocates what most users need, since allocating later may wait for the GPU. */
int trl_row_store_fill(struct trl_row_store *store);
void trl_row_store_free(struct trl_row_store *store, bool gpu_alive);

/* If so, trl_cuda_kernel does not need the batch's `bytes`, which take a walk over its blocks. */
bool trl_cuda_kernel_is_cached(const struct trl_row_store *store, const struct trl_copy *copies);
int trl_cuda_kernel(struct trl_row_store *store, const struct trl_gpu *gpu,
                    struct trl_copy_batch *batch, void *stream);
/* The kernel's part of a checksum, once it has ended. */
uint64_t trl_cuda_kernel_sum(const struct trl_copy_batch *batch);
void trl_cuda_kernel_release(const struct trl_copy_batch *batch);
