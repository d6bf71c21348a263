/* SPDX-License-Identifier: Apache-2.0 */
/* Counts ops as they end, and adds up the counts of peers. */
#include <string.h>

#include "op/op.h"

#define FIRST_BUCKET_BITS 7

static void add_rail(struct trl_totals *to, const struct trl_counters *from,
                     const struct trl_link_counters *links)
{
    to->ops.ops += from->instant;
    to->ops.timed += from->instant;
    to->ops.latency[0] += from->instant;
    to->ops.sent += from->sent;
    to->ops.received += from->received;
    to->ops.staged += from->staged;
    to->ops.retries += from->retries;
    to->links.resets += links->resets;
    to->links.failovers += links->failovers;
    to->links.fallbacks += links->fallbacks;
    if (*from->staging && from->staging_at >= to->ops.staging_at) {
        to->ops.staging_at = from->staging_at;
        memcpy(to->ops.staging, from->staging, sizeof(from->staging));
    }
    if (*links->reason && links->reason_at >= to->links.reason_at) {
        to->links.reason_at = links->reason_at;
        memcpy(to->links.reason, links->reason, sizeof(links->reason));
    }
}

/* A striped op counts on several rails, so the ops of all rails have counters of their own. */
static void add_peer(struct trl_totals *to, const struct trl_peer *peer, int rail)
{
    const struct trl_counters *from =
        rail == TRL_ALL_RAILS ? &peer->overall : &peer->counters[rail];
    to->ops.ops += from->ops;
    to->ops.failed += from->failed;
    to->ops.timed += from->timed;
    to->ops.latency_sum += from->latency_sum;
    for (unsigned i = 0; i < TRL_LATENCY_BUCKETS; i++)
        to->ops.latency[i] += from->latency[i];
    for (int i = 0; i < (int)peer->core->ctx.slot_count; i++)
        if (rail == TRL_ALL_RAILS || rail == i)
            add_rail(to, &peer->counters[i], &peer->conn.counters[i]);
}

void trl_stats_read(const struct trl_core *core, const struct trl_peer *peer, int rail,
                    struct trl_totals *out)
{
    if (peer) {
        *out = (struct trl_totals){0};
        add_peer(out, peer, rail);
        return;
    }
    *out = core->retired[rail == TRL_ALL_RAILS ? TRL_RAILS_MAX : rail];
    trl_list_each (each, &core->counted, struct trl_peer, counted)
        add_peer(out, each, rail);
}

void trl_stats_retire(struct trl_peer *peer)
{
    struct trl_core *core = peer->core;
    add_peer(&core->retired[TRL_RAILS_MAX], peer, TRL_ALL_RAILS);
    for (unsigned i = 0; i < core->ctx.slot_count; i++)
        add_peer(&core->retired[i], peer, (int)i);
    trl_list_remove(&peer->counted);
}

void trl_stats_staged(struct trl_peer *peer, const struct trl_slot *slot, uint64_t bytes,
                      const char *reason)
{
    struct trl_counters *counters = &peer->counters[slot->index];
    counters->staged += bytes;
    counters->staging_at = peer->core->ctx.now;
    memccpy(counters->staging, reason, '\0', sizeof(counters->staging) - 1);
}

TRL_COLD void trl_stats_trace(const struct trl_op *op, const struct trl_peer *peer, int64_t began)
{
    struct trl_core *core = op->core;
    trl_core_read_clock(core);
    core->trace->events[core->trace->count++ % core->trace->capacity] =
        (struct trl_trace_event){.began = began ? began : core->ctx.now,
                                 .ended = core->ctx.now,
                                 .peer = peer ? peer->conn.id : 0,
                                 .size = op->size,
                                 .tag = op->tag,
                                 .rails = op->rails,
                                 .status = op->status,
                                 .type = op->type,
                                 .staged = op->staged};
}

static unsigned bucket_of(uint64_t ns)
{
    uint64_t units = ns ? (ns - 1) >> FIRST_BUCKET_BITS : 0;
    return units
               ? (unsigned)trl_min(64U - (unsigned)__builtin_clzll(units), TRL_LATENCY_BUCKETS - 1)
               : 0;
}

static __attribute__((noinline)) void count_latency(struct trl_counters *counters,
                                                    const struct trl_op *op)
{
    /* A sample also counts for the small ops that went untimed before it. */
    bool sample = op->sample && !op->status && op->size <= TRL_SAMPLED_MAX;
    uint64_t weight = sample ? counters->ops - counters->timed : 1;
    uint64_t ns = (uint64_t)(op->core->ctx.now - op->began);
    counters->timed += weight;
    counters->latency_sum += weight * ns;
    counters->latency[bucket_of(ns)] += weight;
}

static inline void count(struct trl_counters *counters, const struct trl_op *op)
{
    counters->ops++;
    counters->failed += op->status != TRL_OK;
    if (trl_unlikely(op->timed))
        count_latency(counters, op);
}

TRL_HOT void trl_stats_op(const struct trl_op *op)
{
    struct trl_peer *peer = op->peer;
    if (trl_unlikely(op->timed))
        trl_core_read_clock(op->core);
    if (peer)
        count(&peer->overall, op);
    for (uint64_t left = peer ? op->rails : 0; left; left &= left - 1)
        count(&peer->counters[__builtin_ctzll(left)], op);
    if (trl_unlikely(op->core->trace))
        trl_stats_trace(op, peer, op->began);
}

static TRL_COLD void count_in_full(const struct trl_op *op)
{
    trl_stats_op(op);
}

TRL_HOT void trl_stats_success(const struct trl_op *op, const struct trl_slot *slot)
{
    if (trl_unlikely(op->timed || op->core->trace)) {
        count_in_full(op);
        return;
    }
    op->peer->overall.ops++;
    op->peer->counters[slot->index].ops++;
}
