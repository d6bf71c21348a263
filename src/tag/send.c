/* SPDX-License-Identifier: Apache-2.0 */
/* The sending side of a channel. */
#include <inttypes.h>
#include <string.h>

#include "tag/channel.h"

enum send_state {
    QUEUED,
    LOADING,    /* an eager one, first in its channel, is being copied from its device */
    CONFIRMING, /* an eager one waits for its ack */
    ANNOUNCED,  /* a large one has said RTS */
    WRITING,
    WRITTEN, /* and waits to hear that its receive has succeeded */
};

struct send {
    struct trl_xfer xfer; /* only its op, until it is WRITING */
    struct trl_channel *channel;
    struct trl_small_copy *copy; /* while it is LOADING */
    uint64_t id; /* of a large one; while it is CONFIRMING, the end of its record in the stream */
    uint8_t state;
    bool answered, delivered; /* the verdict of its receive */
};

static struct send *send_of(const struct trl_op *op)
{
    return trl_container(op, struct send, xfer.op);
}

static void set_state(struct send *send, enum send_state state)
{
    static const unsigned moves[] = {
        [QUEUED] = TRL_TO(LOADING) | TRL_TO(CONFIRMING) | TRL_TO(ANNOUNCED),
        [LOADING] = TRL_TO(QUEUED),
        [CONFIRMING] = 0,
        [ANNOUNCED] = TRL_TO(WRITING),
        [WRITING] = TRL_TO(WRITTEN),
        [WRITTEN] = 0,
    };
    trl_state_move(send->state, state, moves);
}

/* ---- Eager messages ------------------------------------------------------------------------- */

static inline void fill_eager(struct trl_wire_eager *eager, const struct trl_channel *channel,
                              uint64_t tag)
{
    eager->channel = channel->id;
    eager->tag = tag;
}

/* Its op is about to succeed, with no word from the peer. A service tracks its own messages. */
static inline void promise(const struct trl_channel *channel)
{
    if (trl_likely(channel->id < TRL_CHANNEL_RESERVED))
        trl_stream_promise(&channel->peer->conn);
}

/* `loaded` has its bytes, if they are a device's. */
static bool send_eagerly(struct send *send, const void *loaded)
{
    struct trl_op *op = &send->xfer.op;
    struct trl_conn *conn = &op->peer->conn;
    bool confirm = op->flags & TRL_OP_CONFIRM;
    struct trl_wire_eager *eager = trl_stream_put(
        conn, TRL_RECORD_EAGER, confirm ? TRL_WIRE_ACK_NOW : 0, sizeof(*eager) + op->size);
    if (trl_unlikely(!eager))
        return false;
    fill_eager(eager, send->channel, op->tag);
    int status = TRL_OK;
    if (trl_unlikely(loaded))
        memcpy(eager + 1, loaded, op->size);
    else
        status = trl_view_load(&op->view, 0, eager + 1, op->size);
    if (trl_unlikely(status)) {
        trl_stream_unput(conn);
        trl_credit_refund(send->channel, op->size);
        trl_op_fail(op, status, trl_last_error());
        return true;
    }
    trl_rtrs_cancelled(send->channel);
    op->staged = loaded != NULL;
    op->rails = trl_bit(conn->stream_path->slot->index);
    trl_peer_count(op->peer, conn->stream_path->slot, true, op->size,
                   op->staged ? TRL_STAGED_EAGER : NULL);
    if (!confirm) {
        promise(send->channel);
        trl_op_end(op);
        return true;
    }
    op->touched = 1;
    send->id = trl_stream_await(conn);
    set_state(send, CONFIRMING);
    trl_list_move(&op->peer->tag->confirming, &op->entry);
    return true;
}

void trl_sends_confirm(struct trl_peer *peer)
{
    trl_list_each (op, &peer->tag->confirming, struct trl_op, entry) {
        if (send_of(op)->id > peer->conn.tx.acked)
            return;
        trl_op_end(op);
    }
}

/* ---- Large messages ------------------------------------------------------------------------- */

static bool needs_verdict(const struct trl_op *op)
{
    return (op->flags & (TRL_OP_READY | TRL_OP_CONFIRM)) != TRL_OP_READY;
}

/* False if the send has failed. */
static bool send_rts(struct send *send, uint32_t grant)
{
    struct trl_op *op = &send->xfer.op;
    struct trl_peer *peer = op->peer;
    send->id = needs_verdict(op) ? ++peer->tag->last_send : TRL_SEND_READY | grant;
    int status = trl_map_put(&peer->tag->sends, send->id, send);
    if (status) {
        trl_op_fail(op, status, trl_last_error());
        return false;
    }
    set_state(send, ANNOUNCED);
    trl_list_remove(&op->entry);
    struct trl_wire_rts *rts =
        trl_stream_put(&peer->conn, TRL_RECORD_RTS,
                       op->flags & TRL_OP_CHECKSUM ? TRL_WIRE_CHECKSUM : 0, sizeof(*rts));
    if (rts) {
        rts->channel = send->channel->id;
        rts->tag = op->tag;
        rts->send = send->id;
        rts->size = op->size;
        rts->grant = grant;
    }
    return true;
}

static void send_end(const struct send *send)
{
    const struct trl_op *op = &send->xfer.op;
    unsigned flags = (op->touched ? TRL_WIRE_TOUCHED : 0) | (op->staged ? TRL_WIRE_STAGED : 0);
    struct trl_wire_end *end =
        trl_stream_put(&op->peer->conn, TRL_RECORD_SEND_END, flags, sizeof(*end));
    if (end) {
        end->send = send->id;
        end->paths = send->state == ANNOUNCED ? 0 : send->xfer.paths;
        end->status = op->status;
    }
}

/* Bytes in the receiver's buffer are not yet a delivery: the receive may have ended meanwhile. */
static void written(struct trl_xfer *xfer)
{
    struct send *send = send_of(&xfer->op);
    struct trl_conn *conn = &xfer->op.peer->conn;
    set_state(send, WRITTEN);
    if (!send->delivered)
        send_end(send);
    if (!send->delivered && !needs_verdict(&xfer->op)) {
        /* The receiver needs that record only if a reset has taken an immediate from it. */
        if (trl_xfer_is_counted(xfer))
            trl_stream_delay(conn);
        trl_stream_promise(conn);
    }
    if (send->delivered || !needs_verdict(&xfer->op))
        trl_op_end(&xfer->op);
}

static void start_write(struct send *send, uint32_t grant, unsigned kind, bool unannounced)
{
    set_state(send, WRITING);
    trl_xfer_write_message(&send->xfer, grant, kind, unannounced, written);
}

static void write_to_rtr(struct send *send, struct trl_rtr *rtr)
{
    struct trl_op *op = &send->xfer.op;
    struct trl_peer *peer = op->peer;
    /* An immediate can tell the size, but not the tag. */
    bool unannounced = !needs_verdict(op) && op->size && rtr->tag != TRL_ANY_TAG;
    if (!send_rts(send, rtr->grant))
        return;
    if (unannounced)
        trl_stream_delay(&peer->conn);
    if (!op->size) { /* the RTS is all of it */
        op->rails = trl_bit(peer->conn.stream_path->slot->index);
        op->touched = 1;
    }
    start_write(send, rtr->grant, rtr->kind, unannounced);
    trl_rtr_free(peer, rtr);
}

void trl_on_cts(struct trl_peer *peer, const struct trl_wire_cts *cts)
{
    struct send *send = trl_map_get(&peer->tag->sends, cts->send);
    if (!send)
        return;
    struct trl_op *op = &send->xfer.op;
    if (send->state != ANNOUNCED || cts->grant & TRL_IMM_WHOLE || cts->kind >= TRL_MEM_KINDS ||
        (op->size && trl_map_get(&peer->rma->rkeys, cts->grant))) {
        trl_conn_violation(&peer->conn, "sent a malformed CTS");
    } else if (!cts->grant) {
        trl_op_failf(op, TRL_ECANCELLED, "the send was cancelled, since %s closed the channel",
                     peer->conn.name);
    } else if (!op->size) {
        op->rails = trl_bit(peer->conn.rx.path->slot->index);
        send->answered = true;
        trl_op_end(op);
    } else {
        start_write(send, cts->grant, cts->kind, false);
    }
}

void trl_on_recv_end(struct trl_peer *peer, const struct trl_wire_end *end)
{
    struct send *send = trl_map_get(&peer->tag->sends, end->send);
    if (!send || send->state == ANNOUNCED || send->answered)
        return;
    send->answered = true;
    send->delivered = !end->status;
    if (!send->delivered)
        trl_op_failf(&send->xfer.op, TRL_ECANCELLED, TRL_RECEIVE_ENDED, peer->conn.name);
    else if (send->state == WRITTEN)
        trl_op_end(&send->xfer.op);
    else /* a fragment that has landed may yet be recalled, and must not go again */
        trl_rkey_revoke(peer, send->xfer.rkey);
}

/* ---- The class ------------------------------------------------------------------------------ */

static const char *obstacle(const struct trl_op *op)
{
    if (send_of(op)->state == QUEUED)
        return "the peer has not read what was sent before it";
    return send_of(op)->state == ANNOUNCED ? "no receive matched it" : NULL;
}

static bool progress(const struct trl_op *op, uint64_t *moved, uint64_t *total)
{
    return send_of(op)->state == WRITING && trl_xfer_progress(op, moved, total);
}

static void resume(struct trl_op *op)
{
    trl_conn_mark_dirty(&op->peer->conn);
}

/* One that is written may well have been delivered, and the verdict is on its way. */
static bool withdraw(struct trl_op *op, bool force)
{
    const struct send *send = send_of(op);
    if (send->state == LOADING) {
        trl_conn_mark_dirty(&op->peer->conn);
        trl_small_copy_withdraw(send->copy, force);
        return true;
    }
    if (send->state == WRITTEN)
        return !force && !send->answered;
    return send->state == WRITING && trl_xfer_withdraw(op, force);
}

static void release(struct trl_op *op)
{
    struct send *send = send_of(op);
    if (trl_likely(send->state < ANNOUNCED))
        return;
    trl_map_remove(&op->peer->tag->sends, send->id);
    /* The receiver has the whole message, even if its last fragment's completion was lost. */
    if (send->delivered) {
        trl_op_clear_status(op);
        op->rails |= send->xfer.recalled;
    } else if (send->state != WRITTEN && !send->answered) {
        send_end(send);
    }
    if (send->state != ANNOUNCED)
        trl_xfer_release(op);
}

bool trl_send_leave_channel(struct trl_op *op, const struct trl_channel *channel)
{
    if (send_of(op)->channel != channel)
        return false;
    send_of(op)->channel = NULL;
    return true;
}

/* ---- Posting -------------------------------------------------------------------------------- */

static bool start(struct send *send, const void *loaded);

/* If its credit or its path has gone meanwhile, it loads again later. */
static void on_loaded(struct trl_op *op, int status, const void *bytes)
{
    struct trl_peer *peer = op->peer;
    set_state(send_of(op), QUEUED);
    trl_conn_mark_dirty(&peer->conn);
    if (status || op->status)
        trl_op_fail(op, status, trl_last_error());
    else if (!peer->conn.status && peer->conn.stream_path && start(send_of(op), bytes))
        peer->tag->started_at = peer->core->ctx.now;
}

/* False unless the send has failed. */
static TRL_COLD bool load(struct send *send)
{
    struct trl_op *op = &send->xfer.op;
    trl_credit_refund(send->channel, op->size);
    int status = trl_small_copy_post(op, NULL, op->size, on_loaded, &send->copy);
    if (status)
        trl_op_fail(op, status, trl_last_error());
    else
        set_state(send, LOADING);
    return status;
}

static bool start(struct send *send, const void *loaded)
{
    struct trl_op *op = &send->xfer.op;
    struct trl_channel *channel = send->channel;
    const struct trl_conn *conn = &op->peer->conn;
    /* Even a small one is written, since it has to fail if its receive does. It needs no credit. If
     * the receiver was short of keys when it said RTR, an RTS has it try again. */
    struct trl_rtr *rtr = trl_rtr_match(channel, op->tag);
    if (rtr && (op->flags & TRL_OP_READY ||
                (op->size && op->size <= rtr->capacity && !trl_rkey_has_failed(rtr->rkey)))) {
        write_to_rtr(send, rtr);
        return true;
    }
    bool eager = op->size < conn->eager_below ||
                 (op->size && op->size <= trl_path_caps(conn->stream_path)->plain_eager_max &&
                  trl_view_is_host(&op->view) && !trl_view_is_pooled(&op->view));
    if (!trl_credit_spend(channel, eager ? op->size : 0))
        return false;
    if (eager && trl_unlikely(!trl_view_is_host(&op->view)) && op->size && !loaded)
        return load(send);
    if (eager)
        return send_eagerly(send, loaded);
    if (send_rts(send, 0))
        trl_rtrs_cancelled(channel);
    else
        trl_credit_refund(channel, 0);
    return true;
}

bool trl_send_start(struct trl_op *op)
{
    return !op->mark && send_of(op)->state == QUEUED && trl_stream_has_room(&op->peer->conn) &&
           start(send_of(op), NULL);
}

static int check_ready(struct trl_channel *channel, uint64_t tag, uint64_t size)
{
    bool clear = trl_list_empty(&channel->sends) && trl_stream_has_room(&channel->peer->conn);
    const struct trl_rtr *rtr = clear ? trl_rtr_match(channel, tag) : NULL;
    if (rtr && size > rtr->capacity)
        return trl_fail(TRL_ETOOBIG, "the message has %" PRIu64 " bytes and its receive %" PRIu64,
                        size, rtr->capacity);
    if (rtr)
        return TRL_OK;
    if (clear)
        trl_rtrs_request(channel);
    trl_error_set_plain("no receive has been advertised for the message yet");
    return TRL_EAGAIN;
}

int trl_send_post(struct trl_channel *channel, uint64_t tag, struct trl_region *region,
                  const void *data, uint64_t size, const struct trl_op_opts *opts,
                  struct trl_op **handle)
{
    static const struct trl_op_class class = {
        TRL_OP_SEND, sizeof(struct send), obstacle, progress, resume, withdraw, release};
    if (trl_unlikely(tag == TRL_ANY_TAG))
        return trl_fail(TRL_EINVAL, "TRL_ANY_TAG is for receives; give the send a tag of its own");
    struct trl_op *op;
    int status = trl_conn_check(&channel->peer->conn);
    if (trl_likely(!status))
        status = trl_channel_op(channel, &class, region, data, size, opts, &op);
    if (trl_unlikely(status))
        return status;
    struct send *send = send_of(op);
    send->channel = channel;
    send->state = QUEUED;
    send->answered = send->delivered = false;
    status = op->flags & TRL_OP_READY ? check_ready(channel, tag, size) : TRL_OK;
    if (status) {
        trl_op_scrap(op);
        return status;
    }
    op->tag = tag;
    op->size = size;
    if (!trl_list_empty(&channel->sends) || !trl_send_start(op)) {
        trl_list_append(&channel->sends, &op->entry);
        trl_channel_stall(channel);
    }
    trl_op_launched(op, handle);
    return TRL_OK;
}

TRL_HOT bool trl_send_at_once(struct trl_channel *channel, uint64_t tag, struct trl_region *region,
                              const void *data, uint64_t size, const struct trl_op_opts *opts,
                              bool flush, struct trl_op **handle)
{
    struct trl_peer *peer = channel->peer;
    struct trl_conn *conn = &peer->conn;
    struct trl_wire_eager *eager;
    if (trl_unlikely(tag == TRL_ANY_TAG) || trl_unlikely(size >= conn->eager_below) ||
        !trl_op_is_plain(peer->core, opts) ||
        !trl_buffer_is_plain(peer->core, region, data, size) ||
        trl_unlikely(!trl_list_empty(&channel->sends) || !trl_list_empty(&channel->rtrs)) ||
        !trl_stream_has_room(conn) || trl_unlikely(conn->leaving) ||
        trl_unlikely(!trl_stream_fits(conn, sizeof(*eager) + size)) ||
        !trl_credit_spend(channel, size))
        return false;
    struct trl_op *op = trl_op_alloc_result(peer->core);
    if (trl_unlikely(!op)) {
        trl_credit_refund(channel, size);
        return false;
    }
    eager = trl_stream_append(conn, TRL_RECORD_EAGER, 0, sizeof(*eager) + size);
    channel->unmatched_end = conn->tx.end;
    promise(channel);
    fill_eager(eager, channel, tag);
    trl_copy_small(eager + 1, data, size);
    const struct trl_slot *slot = conn->stream_path->slot;
    /* Without fast ticks, the deferred work has a timer to set. */
    if (!flush || !trl_stream_send_alone(conn, eager) || trl_unlikely(!conn->fast_ticks))
        trl_conn_mark_dirty(conn);
    trl_peer_count(peer, slot, true, size, NULL);
    trl_op_at_once(op, peer, TRL_OP_SEND, opts, slot, tag, size, handle);
    return true;
}
