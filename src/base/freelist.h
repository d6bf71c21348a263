/* SPDX-License-Identifier: Apache-2.0 */
/* Recycles blocks by size class, so that steady traffic never reaches malloc. It keeps a bounded
 * number of bytes. A zeroed freelist is empty. Not thread-safe. */
#pragma once

#include <stdlib.h>

#include "base/util.h"

/* The address sanitiser must see each block come and go. */
#if defined(__SANITIZE_ADDRESS__) || defined(TRL_NO_RECYCLING)
#define TRL_FREELIST_KEEP 0
#else
#define TRL_FREELIST_KEEP (64 * TRL_MIB)
#endif

struct trl_free_block {
    struct trl_free_block *next;
    uint64_t order; /* the block has 2^order bytes, these included */
};

struct trl_freelist {
    struct trl_free_block *blocks[64];
    uint64_t kept;
};

static TRL_COLD __attribute__((unused)) void *trl_freelist_allocate(unsigned order, size_t size)
{
    struct trl_free_block *block = malloc(TRL_FREELIST_KEEP ? (size_t)1 << order : size);
    if (!block)
        return NULL;
    block->order = order;
    return block + 1;
}

/* Uninitialised, and aligned as malloc's. NULL when memory has run out. */
static TRL_HOT void *trl_freelist_get(struct trl_freelist *list, size_t size)
{
    size += sizeof(struct trl_free_block);
    unsigned order = 64U - (unsigned)__builtin_clzll((size - 1) | 63);
    struct trl_free_block *block = list->blocks[order];
    if (trl_unlikely(!block))
        return trl_freelist_allocate(order, size);
    list->blocks[order] = block->next;
    list->kept -= UINT64_C(1) << order;
    return block + 1;
}

static TRL_HOT void trl_freelist_put(struct trl_freelist *list, void *memory)
{
    if (!memory)
        return;
    struct trl_free_block *block = (struct trl_free_block *)memory - 1;
    uint64_t kept = list->kept + (UINT64_C(1) << block->order);
    if (trl_unlikely(kept > TRL_FREELIST_KEEP)) {
        free(block);
        return;
    }
    list->kept = kept;
    block->next = list->blocks[block->order];
    list->blocks[block->order] = block;
}

/* Frees a block without its freelist, and so on any thread. */
static inline void trl_freelist_discard(void *memory)
{
    free((struct trl_free_block *)memory - 1);
}

static inline void trl_freelist_empty(struct trl_freelist *list)
{
    for (size_t i = 0; i < TRL_COUNT(list->blocks); i++)
        for (struct trl_free_block *block; (block = list->blocks[i]); free(block))
            list->blocks[i] = block->next;
    list->kept = 0;
}
