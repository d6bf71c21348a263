/* SPDX-License-Identifier: Apache-2.0 */
#include <string.h>

#include "core/op.h"

#define FIRST_BUCKET_BITS 7

static void add(struct trl_tally *to, const struct trl_tally *from, bool with_ops)
{
    to->sent += from->sent;
    to->received += from->received;
    to->staged += from->staged;
    to->resets += from->resets;
    to->retries += from->retries;
    to->failovers += from->failovers;
    to->fallbacks += from->fallbacks;
    if (*from->staging && from->staging_at >= to->staging_at) {
        to->staging_at = from->staging_at;
        memcpy(to->staging, from->staging, sizeof(to->staging));
    }
    if (*from->fallback && from->fallback_at >= to->fallback_at) {
        to->fallback_at = from->fallback_at;
        memcpy(to->fallback, from->fallback, sizeof(to->fallback));
    }
    if (!with_ops)
        return;
    to->ops += from->ops;
    to->failed += from->failed;
    to->timed += from->timed;
    to->latency_sum += from->latency_sum;
    for (unsigned i = 0; i < TRL_LATENCY_BUCKETS; i++)
        to->latency[i] += from->latency[i];
}

/* A striped op counts on several rails, so the ops of all rails have a tally of their own. */
static void add_peer(struct trl_tally *to, const struct trl_peer *peer, int rail)
{
    add(to, rail == TRL_ALL_RAILS ? &peer->overall : &peer->tallies[rail], true);
    for (unsigned i = 0; rail == TRL_ALL_RAILS && i < peer->core->port_count; i++)
        add(to, &peer->tallies[i], false);
}

void trl_tally_read(const struct trl_core *core, const struct trl_peer *peer, int rail,
                    struct trl_tally *out)
{
    if (peer) {
        *out = (struct trl_tally){0};
        add_peer(out, peer, rail);
        return;
    }
    *out = rail == TRL_ALL_RAILS ? core->retired : core->ports[rail].retired;
    trl_list_each (each, &core->counted, struct trl_peer, counted)
        add_peer(out, each, rail);
}

void trl_tally_retire(struct trl_peer *peer)
{
    struct trl_core *core = peer->core;
    add_peer(&core->retired, peer, TRL_ALL_RAILS);
    for (unsigned i = 0; i < core->port_count; i++)
        add_peer(&core->ports[i].retired, peer, (int)i);
    trl_list_remove(&peer->counted);
}

void trl_tally_staged(struct trl_core *core, struct trl_tally *tally, uint64_t bytes,
                      const char *reason)
{
    tally->staged += bytes;
    tally->staging_at = core->now;
    memccpy(tally->staging, reason, '\0', sizeof(tally->staging) - 1);
}

void trl_tally_setback(struct trl_core *core, struct trl_tally *tally, uint64_t *counter,
                       const char *reason)
{
    ++*counter;
    tally->fallback_at = core->now;
    trl_text_copy(tally->fallback, sizeof(tally->fallback), reason, TRL_REASON_MAX);
}

static unsigned bucket_of(uint64_t ns)
{
    uint64_t units = ns ? (ns - 1) >> FIRST_BUCKET_BITS : 0;
    return units
               ? (unsigned)trl_min(64U - (unsigned)__builtin_clzll(units), TRL_LATENCY_BUCKETS - 1)
               : 0;
}

static void count(struct trl_tally *tally, const struct trl_op *op)
{
    tally->ops++;
    tally->failed += op->status != TRL_OK;
    if (!op->began)
        return;
    /* A sample stands for the small ops that went untimed before it. */
    bool sample = op->sample && !op->status && op->size <= TRL_SAMPLED_MAX;
    uint64_t weight = sample ? tally->ops - tally->timed : 1;
    uint64_t ns = (uint64_t)(op->core->now - op->began);
    tally->timed += weight;
    tally->latency_sum += weight * ns;
    tally->latency[bucket_of(ns)] += weight;
}

void trl_observe_fully(const struct trl_op *op)
{
    struct trl_core *core = op->core;
    struct trl_peer *peer = op->peer;
    struct trl_trace *trace = core->trace;
    if (op->began || trace)
        trl_core_read_clock(core);
    if (peer)
        count(&peer->overall, op);
    for (uint64_t left = peer ? op->rails : 0; left; left &= left - 1)
        count(&peer->tallies[__builtin_ctzll(left)], op);
    if (trace)
        trace->events[trace->count++ % trace->capacity] = (struct trl_trace_event){
            .began = op->began ? op->began : core->now,
            .ended = core->now,
            .peer = peer ? peer->id : 0,
            .size = op->size,
            .tag = op->tag,
            .rails = op->rails,
            .status = op->status,
            .type = op->type,
            .staged = op->staged,
        };
}
