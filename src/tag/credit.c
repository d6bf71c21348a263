/* SPDX-License-Identifier: Apache-2.0 */
/* Flow control. A message holds credit from its send until the receiver has taken it. */
#include "tag/channel.h"

#define RETURN_SHARE 4

static TRL_COLD bool fits_reserve(const struct trl_channel *channel, uint64_t cost)
{
    uint64_t used = channel->peer->tag->credit_used + cost;
    if (channel->id >= TRL_CHANNEL_RESERVED)
        return used <= TRL_PEER_CREDIT;
    return used <= TRL_CHANNELS_CREDIT &&
           channel->credit_used + cost <= TRL_EAGER_MAX + TRL_MESSAGE_COST;
}

TRL_HOT bool trl_credit_spend(struct trl_channel *channel, uint64_t size)
{
    struct trl_peer *peer = channel->peer;
    uint64_t cost = size + TRL_MESSAGE_COST;
    if (trl_unlikely(channel->credit_used + cost > TRL_CHANNEL_CREDIT) ||
        (trl_unlikely(peer->tag->credit_used + cost > TRL_SHARED_CREDIT) &&
         !fits_reserve(channel, cost)))
        return false;
    channel->credit_used += cost;
    peer->tag->credit_used += cost;
    return true;
}

void trl_credit_refund(struct trl_channel *channel, uint64_t size)
{
    channel->credit_used -= size + TRL_MESSAGE_COST;
    channel->peer->tag->credit_used -= size + TRL_MESSAGE_COST;
}

static TRL_COLD void flush_all(struct trl_peer *peer)
{
    trl_list_each (channel, &peer->tag->owing, struct trl_channel, owing)
        trl_credit_flush(channel);
}

/* Credit goes back in batches, unless the sender may be short of it. */
static inline void flush_if_short(struct trl_peer *peer)
{
    if (trl_unlikely(peer->tag->credit_held > TRL_SHARED_CREDIT - TRL_SHARED_CREDIT / RETURN_SHARE))
        flush_all(peer);
}

TRL_HOT bool trl_credit_hold(struct trl_peer *peer, uint64_t size)
{
    peer->tag->credit_held += size + TRL_MESSAGE_COST;
    if (trl_unlikely(peer->tag->credit_held > TRL_PEER_CREDIT)) {
        trl_conn_violation(&peer->conn, "sent more messages than it had credit for");
        return false;
    }
    flush_if_short(peer);
    return true;
}

TRL_COLD void trl_credit_flush(struct trl_channel *channel)
{
    struct trl_peer *peer = channel->peer;
    if (!channel->credit_owed)
        return;
    struct trl_wire_credit *credit =
        trl_stream_put(&peer->conn, TRL_RECORD_CREDIT, 0, sizeof(*credit));
    if (credit) {
        credit->channel = channel->id;
        credit->amount = channel->credit_owed;
    }
    peer->tag->credit_held -= channel->credit_owed;
    channel->credit_owed = 0;
    trl_list_remove(&channel->owing);
}

TRL_HOT void trl_credit_return(struct trl_channel *channel, uint64_t size)
{
    struct trl_peer *peer = channel->peer;
    if (trl_unlikely(!channel->credit_owed))
        trl_list_append(&peer->tag->owing, &channel->owing);
    channel->credit_owed += size + TRL_MESSAGE_COST;
    if (trl_unlikely(channel->credit_owed >= TRL_CHANNEL_CREDIT / RETURN_SHARE))
        trl_credit_flush(channel);
    flush_if_short(peer);
}

TRL_HOT void trl_credit_pass(struct trl_channel *channel, uint64_t size)
{
    channel->peer->tag->credit_held += size + TRL_MESSAGE_COST;
    trl_credit_return(channel, size);
}

void trl_on_credit(struct trl_peer *peer, const struct trl_wire_credit *credit)
{
    struct trl_channel *channel = trl_map_get(&peer->tag->channel_ids, credit->channel);
    if (credit->amount > peer->tag->credit_used) {
        trl_conn_violation(&peer->conn, "returned credit that was never spent");
        return;
    }
    peer->tag->credit_used -= credit->amount;
    /* The channel may have been closed and opened again since. */
    if (channel)
        channel->credit_used -= trl_min(credit->amount, channel->credit_used);
    trl_conn_mark_dirty(&peer->conn);
}
