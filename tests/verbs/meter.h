/* SPDX-License-Identifier: Apache-2.0 */
/* Counts what all threads of this process spend, by standing between the library and the system. */
#pragma once

#include "lab.h"

struct costs {
    uint64_t doorbells; /* calls of ibv_post_send */
    uint64_t allocations;
    uint64_t system_calls;
};

/* Only threads that start later are counted with the caller. */
void meter_open(void);
struct costs meter_read(void);

/*
 * While the clock stands, the library does nothing on account of time: no pings, no naps, no look
 * at its descriptors. The emulator is so slow that these would outnumber the ops. It first jumps
 * ahead by CLOCK_JUMP, so that the kernel does not find every timed sleep already over.
 */
#define CLOCK_JUMP (600 * TRL_SEC)
void stop_clock(void);
void start_clock(void);
