/* SPDX-License-Identifier: Apache-2.0 */
/* A channel's life, the ops that wait to start on it, and this layer's part of a peer. */
#include "tag/channel.h"

#include <inttypes.h>

#include "base/log.h"

int trl_channel_get(struct trl_peer *peer, uint64_t id, struct trl_channel **out)
{
    *out = trl_map_get(&peer->tag->channel_ids, id);
    if (trl_likely(*out))
        return TRL_OK;
    struct trl_channel *channel = malloc(sizeof(*channel));
    if (!channel)
        return trl_fail_memory();
    int status = trl_map_put(&peer->tag->channel_ids, id, channel);
    if (status) {
        free(channel);
        return status;
    }
    *channel =
        (struct trl_channel){.peer = peer, .id = id, .unmatched_end = peer->tag->unmatched_end};
    struct trl_list *lists[] = {&channel->owing, &channel->stalled,   &channel->service_entry,
                                &channel->sends, &channel->unstarted, &channel->parked,
                                &channel->recvs, &channel->messages,  &channel->rtrs,
                                &channel->lazy,  &channel->lazy_entry};
    for (size_t i = 0; i < TRL_COUNT(lists); i++)
        trl_list_init(lists[i]);
    trl_list_append(&peer->tag->channels, &channel->entry);
    *out = channel;
    return TRL_OK;
}

int trl_channel_claim(struct trl_peer *peer, uint64_t id, struct trl_channel **out)
{
    struct trl_channel *channel = trl_map_get(&peer->tag->channel_ids, id);
    if (channel && channel->open)
        return trl_fail(TRL_EINVAL, "channel %" PRIu64 " is already open; share its handle", id);
    if (peer->tag->open_channels == TRL_CHANNELS_MAX)
        return trl_fail(TRL_ELIMIT, "at most %d channels are open with one peer; close some",
                        TRL_CHANNELS_MAX);
    /* What a peer sent before it left can still be read. */
    int status = channel ? TRL_OK : trl_conn_check(&peer->conn);
    if (!status)
        status = trl_channel_get(peer, id, &channel);
    if (status)
        return status;
    channel->open = true;
    trl_list_remove(&channel->service_entry);
    peer->tag->open_channels++;
    *out = channel;
    return TRL_OK;
}

/* The sender of a large message hears that it was dropped. That of a small one is done with it. */
static void destroy(struct trl_channel *channel)
{
    size_t unread = 0;
    trl_list_each (message, &channel->messages, struct trl_message, entry) {
        unread += !message->send;
        trl_message_drop(message);
    }
    if (unread && channel->id < TRL_CHANNEL_RESERVED)
        trl_log(TRL_LOG_WARN, "%s: channel %" PRIu64 " closed with %zu of its messages unread",
                channel->peer->conn.name, channel->id, unread);
    trl_rtrs_drop(channel);
    channel->peer->tag->unmatched_end =
        trl_max(channel->peer->tag->unmatched_end, channel->unmatched_end);
    trl_tag_index_drop(&channel->recv_index);
    trl_tag_index_drop(&channel->message_index);
    trl_credit_flush(channel);
    trl_map_remove(&channel->peer->tag->channel_ids, channel->id);
    trl_list_remove(&channel->entry);
    trl_list_remove(&channel->stalled);
    trl_list_remove(&channel->service_entry);
    if (channel->peer->tag->recent == channel)
        channel->peer->tag->recent = NULL;
    free(channel);
}

void trl_channel_review(struct trl_channel *channel)
{
    if (!channel->open && trl_list_empty(&channel->messages) && trl_list_empty(&channel->rtrs))
        destroy(channel);
}

void trl_channel_unclaim(struct trl_channel *channel, bool keep)
{
    static const char why[] = "the op was cancelled, since its channel closed";
    trl_recvs_enrol(channel);
    trl_recv_end_store(channel);
    trl_list_each (op, &channel->peer->ops, struct trl_op, peer_entry) {
        if (op->type == TRL_OP_SEND
                ? trl_send_leave_channel(op, channel)
                : op->type == TRL_OP_RECV && trl_recv_of(op)->channel == channel)
            trl_op_fail(op, TRL_ECANCELLED, why);
    }
    channel->peer->tag->open_channels--;
    channel->open = false;
    trl_list_remove(&channel->stalled);
    if (keep)
        trl_channel_review(channel);
    else
        destroy(channel);
}

TRL_HOT int trl_channel_op(struct trl_channel *channel, const struct trl_op_class *class,
                           struct trl_region *region, const void *data, uint64_t size,
                           const struct trl_op_opts *opts, struct trl_op **out)
{
    struct trl_core *core = channel->peer->core;
    struct trl_view view = {core->memory.anywhere, (char *)data, size};
    if (region) {
        int status = trl_region_check(region, &core->memory, class->type == TRL_OP_RECV);
        if (trl_unlikely(status))
            return status;
        uint64_t offset = (uintptr_t)data - (uintptr_t)region->view.addr;
        if (trl_unlikely((size || data) && !trl_within(offset, size, region->view.size)))
            return trl_fail(TRL_ERANGE, "the %" PRIu64 " bytes at %p lie outside the region", size,
                            data);
        view.arena = region->view.arena;
    } else if (trl_unlikely(size && (!data || size > UINTPTR_MAX - (uintptr_t)data))) {
        return trl_fail(TRL_EINVAL, "there is no buffer of %" PRIu64 " bytes at %p", size, data);
    }
    return trl_op_new(core, channel->peer, class, opts, region, &view, out);
}

/* ---- A peer's channels ---------------------------------------------------------------------- */

int trl_tag_peer_open(struct trl_peer *peer, void (*unopened)(struct trl_channel *channel))
{
    struct trl_tag_peer *tag = peer->tag = calloc(1, sizeof(*tag));
    if (!tag)
        return trl_fail_memory();
    struct trl_list *lists[] = {&tag->channels, &tag->stalled, &tag->owing, &tag->confirming,
                                &tag->landing};
    for (size_t i = 0; i < TRL_COUNT(lists); i++)
        trl_list_init(lists[i]);
    tag->unopened = unopened;
    return TRL_OK;
}

static void start_receives(struct trl_channel *channel)
{
    for (struct trl_op *op; (op = trl_list_first(&channel->unstarted, struct trl_op, entry)) &&
                            !op->mark && !channel->storing;)
        trl_recv_start(trl_recv_of(op));
}

static void pump(struct trl_channel *channel)
{
    struct trl_op *op;
    while ((op = trl_list_first(&channel->sends, struct trl_op, entry)) && trl_send_start(op))
        channel->peer->tag->started_at = channel->peer->core->ctx.now;
    start_receives(channel);
    if (!channel->storing && (!channel->advertises || trl_recvs_advertise(channel)) &&
        trl_list_empty(&channel->sends) && trl_list_empty(&channel->unstarted))
        trl_list_remove(&channel->stalled);
}

TRL_HOT void trl_tag_progress(struct trl_peer *peer)
{
    if (!trl_list_empty(&peer->tag->confirming))
        trl_sends_confirm(peer);
    trl_list_each (channel, &peer->tag->stalled, struct trl_channel, stalled)
        pump(channel);
}

bool trl_tag_is_sending(const struct trl_peer *peer)
{
    trl_list_each (channel, &peer->tag->stalled, struct trl_channel, stalled)
        if (!trl_list_empty(&channel->sends))
            return true;
    return false;
}

void trl_tag_peer_deliver(struct trl_peer *peer)
{
    trl_list_each (channel, &peer->tag->channels, struct trl_channel, entry) {
        trl_recvs_enrol(channel);
        trl_recv_end_store(channel);
        start_receives(channel);
    }
}

void trl_tag_peer_end(struct trl_peer *peer)
{
    trl_list_each (channel, &peer->tag->channels, struct trl_channel, entry) {
        trl_rtrs_drop(channel);
        trl_list_each (message, &channel->messages, struct trl_message, entry)
            if (message->send)
                trl_message_drop(message);
    }
}

bool trl_tag_has_unopened(const struct trl_peer *peer)
{
    trl_list_each (channel, &peer->tag->channels, struct trl_channel, entry)
        if (!channel->open && !trl_list_empty(&channel->messages) &&
            (channel->id < TRL_CHANNEL_RESERVED || !trl_list_empty(&channel->service_entry)))
            return true;
    return false;
}

void trl_tag_peer_free(struct trl_peer *peer)
{
    if (!peer->tag)
        return;
    trl_list_each (channel, &peer->tag->channels, struct trl_channel, entry)
        destroy(channel);
    trl_map_free(&peer->tag->channel_ids);
    trl_map_free(&peer->tag->sends);
    trl_map_free(&peer->tag->messages);
    free(peer->tag);
}

bool trl_tag_record(struct trl_peer *peer, const struct trl_record *record)
{
    switch (record->type) {
    case TRL_RECORD_EAGER:
        return trl_record_handle(trl_on_eager, peer, record, struct trl_wire_eager);
    case TRL_RECORD_RTS:
        return trl_record_handle(trl_on_rts, peer, record, struct trl_wire_rts);
    case TRL_RECORD_CTS:
        return trl_record_handle(trl_on_cts, peer, record, struct trl_wire_cts);
    case TRL_RECORD_RTR:
        return trl_record_handle(trl_on_rtr, peer, record, struct trl_wire_rtr);
    case TRL_RECORD_RTR_END:
        return trl_record_handle(trl_on_rtr_end, peer, record, struct trl_wire_rtr_end);
    case TRL_RECORD_RTR_REQUEST:
        return trl_record_handle(trl_on_rtr_request, peer, record, struct trl_wire_rtr_request);
    case TRL_RECORD_SEND_END:
        return trl_record_handle(trl_on_send_end, peer, record, struct trl_wire_end);
    case TRL_RECORD_RECV_END:
        return trl_record_handle(trl_on_recv_end, peer, record, struct trl_wire_end);
    case TRL_RECORD_CREDIT:
        return trl_record_handle(trl_on_credit, peer, record, struct trl_wire_credit);
    default:
        return false;
    }
}
