/* SPDX-License-Identifier: Apache-2.0 */
/* Timers in a binary heap. Zeroed timers are unset, and a zeroed heap is empty. */
#pragma once

#include "base/util.h"

struct trl_timer {
    void (*fire)(struct trl_timer *timer);
    size_t place; /* in the heap, from 1; 0 while unset */
};

struct trl_timers {
    struct trl_timer_slot {
        int64_t when;
        struct trl_timer *timer;
    } * slots;
    size_t count, capacity;
};

/* Moving a timer that is set, or setting one from its own `fire`, cannot fail. */
int trl_timer_set(struct trl_timers *timers, struct trl_timer *timer, int64_t when);
void trl_timer_unset(struct trl_timers *timers, struct trl_timer *timer);

static inline int64_t trl_timers_next(const struct trl_timers *timers)
{
    return timers->count ? timers->slots[1].when : TRL_NEVER;
}

/* Unsets and fires the earliest timer. */
void trl_timers_fire(struct trl_timers *timers);
void trl_timers_free(struct trl_timers *timers);
