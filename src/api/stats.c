/* SPDX-License-Identifier: Apache-2.0 */
/* A node's and a peer's counters, as structs. */
#include "api/node.h"

static int read_stats(struct trl_node *node, struct trl_peer *peer, int rail, struct trl_stats *out)
{
    int status = trl_export_check(out, "trl_stats");
    if (!status && rail != TRL_ALL_RAILS)
        status = trl_rails_check_index(node, rail);
    if (!status)
        status = trl_enter(node);
    if (status)
        return status;
    struct trl_tally tally;
    trl_tally_read(&node->core, peer, rail, &tally);
    struct trl_stats stats = {
        .ops = tally.ops,
        .ops_failed = tally.failed,
        .bytes_sent = tally.sent,
        .bytes_received = tally.received,
        .bytes_staged = tally.staged,
        .retries = tally.retries,
        .failovers = tally.failovers,
        .fallbacks = tally.fallbacks,
        .latency_sum_ns = tally.latency_sum,
    };
    memcpy(stats.latency, tally.latency, sizeof(stats.latency));
    memcpy(stats.fallback_reason, tally.fallback, sizeof(stats.fallback_reason));
    memcpy(stats.staging_reason, tally.staging, sizeof(stats.staging_reason));
    trl_export(out, out->struct_size, &stats, sizeof(stats));
    return trl_leave(node, TRL_OK);
}

int trl_node_stats(trl_node *node, int rail, struct trl_stats *stats)
{
    return node ? read_stats(node, NULL, rail, stats) : trl_fail_null("the node");
}

int trl_peer_stats(trl_peer *peer, int rail, struct trl_stats *stats)
{
    return peer ? read_stats(trl_node_of(peer->core), peer, rail, stats)
                : trl_fail_null("the peer");
}

int trl_node_peers(trl_node *node, uint64_t *ids, size_t capacity)
{
    int status = node && (ids || !capacity) ? trl_enter(node) : trl_fail_null("the node and ids");
    if (status)
        return status;
    size_t count = 0;
    trl_list_each (peer, &node->core.peers, struct trl_peer, entry) {
        if (peer->state != TRL_PEER_READY)
            continue;
        if (count < capacity)
            ids[count] = peer->id;
        count++;
    }
    return trl_leave(node, (int)count);
}
