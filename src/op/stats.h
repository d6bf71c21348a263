/* SPDX-License-Identifier: Apache-2.0 */
/* What ops count and trace. They count at their peer alone, and a node's totals are sums. */
#pragma once

#include <tensorrail/observe.h>

#include "conn/conn.h"

struct trl_core;
struct trl_op;
struct trl_peer;

/* Of one rail, or of all. */
struct trl_counters {
    uint64_t ops, sent, received, failed, staged, retries;
    uint64_t instant; /* ops that ended in their posts; a sum has them among the others */
    uint64_t timed, latency_sum, latency[TRL_LATENCY_BUCKETS];
    int64_t staging_at; /* so that a sum keeps the latest reason */
    char staging[TRL_REASON_MAX];
};

struct trl_totals {
    struct trl_counters ops;
    struct trl_link_counters links;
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

/* `rail` is a slot's index or TRL_ALL_RAILS. With no peer, the node's. */
void trl_stats_read(const struct trl_core *core, const struct trl_peer *peer, int rail,
                    struct trl_totals *out);
/* The peer is about to be freed, and leaves its counts to the node. */
void trl_stats_retire(struct trl_peer *peer);
void trl_stats_staged(struct trl_peer *peer, const struct trl_slot *slot, uint64_t bytes,
                      const char *reason);
/* For an op that is ending. */
void trl_stats_op(const struct trl_op *op);
/* The same, for one that has succeeded on that rail alone. */
void trl_stats_success(const struct trl_op *op, const struct trl_slot *slot);
/* Needs only the op's result. `began` is 0 for one that has ended in its post. */
void trl_stats_trace(const struct trl_op *op, const struct trl_peer *peer, int64_t began);
