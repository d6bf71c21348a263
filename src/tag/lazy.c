/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Receives in a flood of small messages. Most are ended within microseconds by the next message, so
 * they wait only in their channel's `lazy` list, with no timer, and unknown to their peer and their
 * region. Whatever else could concern them first makes ordinary receives of them, by
 * trl_recvs_enrol: a message out of order, a cancel, a close, a region's release, or a sweep.
 */
#include "tag/recv.h"

TRL_HOT bool trl_recv_post_lazily(struct trl_channel *channel, uint64_t tag,
                                  struct trl_region *region, void *data, uint64_t capacity,
                                  const struct trl_op_opts *opts, struct trl_op **handle)
{
    struct trl_peer *peer = channel->peer;
    struct trl_core *core = peer->core;
    if (trl_unlikely(!trl_list_empty(&channel->messages)) ||
        !trl_op_may_be_lazy(core, opts, capacity) ||
        !trl_recv_is_plain(core, region, data, capacity, opts) ||
        trl_unlikely(peer->conn.status || peer->conn.leaving))
        return false;
    struct trl_view view = {region ? region->view.arena : core->memory.anywhere, data, capacity};
    struct trl_op *op = trl_op_new_lazy(core, peer, &trl_recv_class, opts, region, &view);
    if (trl_unlikely(!op))
        return false;
    op->tag = tag;
    op->holds = handle != NULL;
    if (handle)
        *handle = op;
    trl_list_append(&channel->lazy, &op->entry);
    if (trl_unlikely(trl_list_empty(&channel->lazy_entry)))
        trl_list_append(&core->lazy_channels, &channel->lazy_entry);
    return true;
}

TRL_HOT bool trl_recv_lazily(struct trl_peer *peer, const struct trl_record *record)
{
    const struct trl_wire_eager *eager = (const struct trl_wire_eager *)record;
    struct trl_channel *channel = peer->tag->recent;
    if (trl_unlikely(record->type != TRL_RECORD_EAGER || record->size < sizeof(*eager)))
        return false;
    if (trl_unlikely(!channel || channel->id != eager->channel))
        channel = peer->tag->recent = trl_map_get(&peer->tag->channel_ids, eager->channel);
    if (trl_unlikely(!channel || trl_list_empty(&channel->lazy) ||
                     !trl_list_empty(&channel->recvs) || !trl_list_empty(&channel->unstarted) ||
                     !trl_list_empty(&channel->parked)))
        return false;
    struct trl_op *op = trl_container(channel->lazy.next, struct trl_op, entry);
    uint64_t tag = eager->tag, size = trl_wire_tail_size(eager);
    if (trl_unlikely((op->tag != tag && op->tag != TRL_ANY_TAG) || size > op->view.size))
        return false;
    const struct trl_slot *slot = peer->conn.rx.path->slot;
    trl_copy_small(op->view.addr, trl_wire_tail(eager), size);
    channel->last_served = ++channel->last_recv;
    trl_peer_count(peer, slot, false, size, NULL);
    trl_op_end_lazy(op, slot, tag, size);
    trl_credit_pass(channel, size);
    return true;
}
