/* SPDX-License-Identifier: Apache-2.0 */
/* Which rails carried some transfers with one peer, and why better ones did not. */
#pragma once

#include <stdio.h>

#include "session.h"

struct trl_traffic {
    trl_peer *peer;
    trl_node *node; /* if set, the bytes of all its peers count */
    bool reads_only;
    int count;
    struct trl_rail_info rails[TRL_RAILS_MAX]; /* as last seen */
    uint64_t bytes[TRL_RAILS_MAX];             /* since the start */
    uint64_t total, staged;
    char staging[1100]; /* why bytes were staged, where known */
};

void trl_traffic_start(struct trl_traffic *traffic, trl_node *node, trl_peer *peer);
/* The same, but counts from when the peer connected. */
void trl_traffic_total(struct trl_traffic *traffic, trl_node *node, trl_peer *peer);
/* Begins to count only the bytes that arrive, from that peer or from all of the node's. */
void trl_traffic_start_reads(struct trl_traffic *traffic, trl_node *node, trl_peer *peer, bool all);
void trl_traffic_update(struct trl_traffic *traffic);
/* What a peer needs to know of a region to explain staging: "device" and "staging". */
json_t *trl_traffic_describe(trl_region *region);
/* Records why bytes were staged, if any were. `theirs` is the peer's trl_traffic_describe. */
void trl_traffic_explain(struct trl_traffic *traffic, const json_t *theirs);
/* Why some rail cannot reach the region directly, or "". Valid until the next call. */
const char *trl_traffic_obstacle(trl_region *region);

/* Adds "rails", "staged_bytes", "staged_reason" and "fallback". */
void trl_traffic_to_json(const struct trl_traffic *traffic, json_t *object);
/* "shm", or "verbs:a:1 52%, verbs:b:1 48%", with no newline. */
void trl_traffic_print_rails(const struct trl_traffic *traffic, FILE *to);
/* A line for each better rail that was passed over. */
void trl_traffic_print_fallbacks(const struct trl_traffic *traffic);
/* The same, after a line for staging. */
void trl_traffic_print_notes(const struct trl_traffic *traffic);

/* Whether two rails differ only in their device. */
bool trl_rail_same_kind(const char *name, const char *other);
