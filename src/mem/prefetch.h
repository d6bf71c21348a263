/* SPDX-License-Identifier: Apache-2.0 */
/* The CPU cannot foresee where a list's next blocks lie, so a copy asks for them in advance. */
#pragma once

#include "base/util.h"

#define TRL_PREFETCH_BLOCKS 12 /* ahead of the one that is being copied */

/* Only the block's first lines, since the CPU then follows by itself. */
static inline void trl_prefetch_block(const char *addr, uint64_t size)
{
    for (uint64_t at = 0; at < trl_min(size, 512); at += 64)
        __builtin_prefetch(addr + at);
}
