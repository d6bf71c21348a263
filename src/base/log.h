/* SPDX-License-Identifier: Apache-2.0 */
/* Log lines are queued and handed over later, so that a user's sink never runs under a lock. */
#pragma once

#include <stdatomic.h>

#include <tensorrail/tensorrail.h>

#include "base/util.h"

/* Safe on any thread. Never pass payloads, keys or tokens. */
void trl_log(enum trl_log_level level, const char *format, ...) TRL_PRINTF(2);

/* Once, before the library starts a thread. */
void trl_log_watch_forks(void);

extern atomic_bool trl_log_pending;
void trl_log_deliver(void);

/* Above 0 while the thread holds a service's lock, under which it calls the public API. */
extern _Thread_local unsigned trl_log_holds;

static inline bool trl_log_due(void)
{
    return atomic_load_explicit(&trl_log_pending, memory_order_relaxed) && !trl_log_holds;
}

/* Call with the node's lock dropped. */
static inline void trl_log_flush(void)
{
    if (trl_unlikely(trl_log_due()))
        trl_log_deliver();
}
