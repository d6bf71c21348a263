/* SPDX-License-Identifier: Apache-2.0 */
/* What the core counts and traces. Ops count at their peer alone; a node's totals are sums. */
#pragma once

#include <tensorrail/observe.h>

#include "base/list.h"

#define TRL_REASON_MAX 256

struct trl_core;
struct trl_op;
struct trl_peer;

/* Of one rail, or of all. */
struct trl_tally {
    uint64_t ops, sent, received, failed, staged;
    uint64_t resets, retries, failovers, fallbacks;
    uint64_t timed, latency_sum, latency[TRL_LATENCY_BUCKETS];
    int64_t staging_at, fallback_at; /* so that a sum keeps the latest reasons */
    char staging[TRL_REASON_MAX], fallback[TRL_REASON_MAX];
};

struct trl_trace_event {
    int64_t began, ended;
    uint64_t peer, size, tag, rails;
    int32_t status;
    uint8_t type;
    bool staged;
};

/* A ring of the newest events. */
struct trl_trace {
    uint64_t count;
    uint32_t capacity;
    struct trl_trace_event events[];
};

/* `rail` is a port's index or TRL_ALL_RAILS. With no peer, the node's. */
void trl_tally_read(const struct trl_core *core, const struct trl_peer *peer, int rail,
                    struct trl_tally *out);
/* The peer is about to be freed, and leaves its counts to the node. */
void trl_tally_retire(struct trl_peer *peer);
void trl_tally_staged(struct trl_core *core, struct trl_tally *tally, uint64_t bytes,
                      const char *reason);
/* `counter` is the tally's failovers or fallbacks. */
void trl_tally_setback(struct trl_core *core, struct trl_tally *tally, uint64_t *counter,
                       const char *reason);
/* Counts and traces an op that is ending, in every case; op.c has a short cut for the commonest. */
void trl_observe_fully(const struct trl_op *op);
