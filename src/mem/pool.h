/* SPDX-License-Identifier: Apache-2.0 */
/* Cuts slabs into extents. Its books are kept outside the memory, which may be a GPU's. */
#pragma once

#include "base/list.h"

#define TRL_POOL_ALIGN 256

struct trl_extent {
    void *slab;
    uint64_t offset, size;
    struct trl_list ring; /* the slab's extents, by address */
    struct trl_list bin;  /* while free */
};

struct trl_pool {
    struct trl_list bins[64]; /* by the size's highest bit */
    uint64_t total, unused;
};

void trl_pool_init(struct trl_pool *pool);
/* The size of slab to add for a request that did not fit. Slabs grow with the pool. */
uint64_t trl_pool_slab_size(const struct trl_pool *pool, uint64_t request);
int trl_pool_add(struct trl_pool *pool, void *slab, uint64_t size);
/* TRL_EAGAIN when it needs another slab. */
int trl_pool_take(struct trl_pool *pool, uint64_t size, struct trl_extent **out);
/* Returns the slab if that is now empty and the pool, having over `keep` unused bytes, let it
 * go. */
void *trl_pool_give(struct trl_pool *pool, struct trl_extent *extent, uint64_t keep);
/* Lets an empty slab go and returns it, or NULL if there is none. */
void *trl_pool_shed(struct trl_pool *pool);
