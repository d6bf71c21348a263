/* SPDX-License-Identifier: Apache-2.0 */
/* Futexes, and a condition on them. The C library's conditions work only with its own mutex. */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

/* A condition variable, armed and broadcast under one lock. Bit 0 says that a thread waits. A
 * zeroed one is ready for use. */
struct trl_futex_cond {
    atomic_uint seq;
};

void trl_futex_wake(atomic_uint *word, int count);
/* While the word has that value, until a time by trl_now() or TRL_NEVER. May return early. */
void trl_futex_wait(atomic_uint *word, unsigned value, int64_t until);

/* Returns the value to wait on: `seq` keeps it until the next broadcast. */
static inline unsigned trl_futex_cond_arm(struct trl_futex_cond *cond)
{
    return atomic_fetch_or(&cond->seq, 1) | 1;
}

static inline void trl_futex_cond_broadcast(struct trl_futex_cond *cond)
{
    if (atomic_load_explicit(&cond->seq, memory_order_relaxed) & 1) {
        atomic_fetch_add(&cond->seq, 1);
        trl_futex_wake(&cond->seq, INT32_MAX);
    }
}
