/* SPDX-License-Identifier: Apache-2.0 */
/* Receives that say RTR before their message has come. rtr.c is the sender's side of them. */
#include "tag/recv.h"

/* A message that matches no RTR has them all sent again, so a channel has only this many. */
#define ADVERTISED_MAX 64

/* Bytes may land before their RTS comes, so the message that counts them is made now. */
static void advertise(struct trl_recv *recv)
{
    struct trl_op *op = &recv->op;
    struct trl_peer *peer = op->peer;
    struct trl_message *message = trl_freelist_get(&peer->core->freelist, sizeof(*message));
    if (!message) {
        trl_op_fail(op, TRL_ENOMEM, "out of memory");
        return;
    }
    *message = (struct trl_message){.size = op->view.size, .counting = true};
    if (!trl_recv_grant_buffer(recv, message)) {
        trl_freelist_put(&peer->core->freelist, message);
        return;
    }
    trl_list_append(&peer->tag->landing, &message->entry);
    struct trl_wire_rtr *rtr = trl_stream_put(&peer->conn, TRL_RECORD_RTR, 0, sizeof(*rtr));
    if (rtr) {
        rtr->channel = recv->channel->id;
        rtr->tag = op->tag;
        rtr->capacity = op->view.size;
        rtr->received = peer->conn.rx.received;
        rtr->grant = (uint32_t)message->grant->id;
        rtr->kind = message->grant->kind;
        rtr->oldest = op->entry.prev == &recv->channel->recvs;
    }
    trl_grant_push_keys(message->grant);
}

bool trl_recvs_advertise(struct trl_channel *channel)
{
    unsigned count = 0;
    trl_list_each (recv, &channel->recvs, struct trl_recv, op.entry) {
        if (!(recv->op.flags & TRL_OP_ADVERTISE) || ++count > ADVERTISED_MAX ||
            !trl_list_empty(&channel->parked))
            break;
        if (!trl_stream_has_room(&channel->peer->conn))
            return false;
        if (!recv->message)
            advertise(recv);
    }
    return true;
}

/* A message has come that matched no RTR. Its sender has forgotten them, and writes to none. */
void trl_recvs_cancel_rtrs(struct trl_channel *channel)
{
    trl_list_each (recv, &channel->recvs, struct trl_recv, op.entry) {
        if (!recv->message)
            break;
        trl_recv_unmatch(recv, true);
    }
    trl_channel_pump_later(channel);
}

void trl_on_rtr_request(struct trl_peer *peer, const struct trl_wire_rtr_request *request)
{
    struct trl_channel *channel = trl_map_get(&peer->tag->channel_ids, request->channel);
    if (channel && channel->advertises)
        trl_recvs_cancel_rtrs(channel);
}

void trl_recv_retract_rtr(const struct trl_recv *recv)
{
    struct trl_wire_rtr_end *end =
        trl_stream_put(&recv->op.peer->conn, TRL_RECORD_RTR_END, 0, sizeof(*end));
    if (end) {
        end->channel = recv->channel->id;
        end->grant = recv->message->grant->id;
    }
}

static struct trl_recv *find_advertised(struct trl_peer *peer, const struct trl_wire_rts *rts)
{
    struct trl_channel *channel = trl_map_get(&peer->tag->channel_ids, rts->channel);
    if (channel)
        trl_list_each (recv, &channel->recvs, struct trl_recv, op.entry)
            if (!recv->message || recv->message->grant->id == rts->grant)
                return recv->message ? recv : NULL;
    return NULL;
}

/* If its receive has failed the send does too, since later messages may have been written. That of
 * a ready send has mostly succeeded already. */
void trl_on_matched_rts(struct trl_peer *peer, const struct trl_wire_rts *rts)
{
    struct trl_recv *recv = find_advertised(peer, rts);
    struct trl_message *message = recv ? recv->message : NULL;
    if (!recv) {
        if (!(rts->send & TRL_SEND_READY))
            trl_recv_put_verdict(peer, rts->send, TRL_ECANCELLED);
    } else if (rts->size > message->size ||
               (recv->op.tag != rts->tag && recv->op.tag != TRL_ANY_TAG)) {
        trl_conn_violation(&peer->conn, "sent a message that does not match its receive");
    } else if (trl_map_put(&peer->tag->messages, rts->send, message)) {
        trl_conn_fail_memory(&peer->conn);
    } else {
        message->send = rts->send;
        message->tag = rts->tag;
        message->size = rts->size;
        message->landed = trl_min(message->landed, message->size);
        message->counting &= trl_rts_is_counted(peer, rts);
        trl_list_remove(&recv->op.entry);
        trl_list_remove(&recv->tag_entry);
        trl_channel_pump_later(recv->channel);
        if (message->counting && message->landed == message->size)
            trl_op_end(&recv->op);
    }
}
