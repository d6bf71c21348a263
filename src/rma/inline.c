/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Ops that go inline in the stream, which delivers them exactly once: small transfers on rails
 * where the peer's CPU would serve them anyway, and the notification that ends a larger one.
 */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

#define IN_FLIGHT_MAX (512 * TRL_KIB)

/* ---- The side that posts -------------------------------------------------------------------- */

static uint32_t payload_of(const struct trl_xfer *xfer)
{
    return xfer->moves_inline ? (uint32_t)xfer->op.size : 0;
}

/* Whether it is a read that has its bytes, and only has to notify. */
static bool is_read_notice(const struct trl_xfer *xfer)
{
    return xfer->op.type == TRL_OP_READ && xfer->op.size && !xfer->moves_inline;
}

TRL_HOT bool trl_inline_suits(const struct trl_xfer *xfer)
{
    const struct trl_op *op = &xfer->op;
    const struct trl_rail_caps *caps = trl_path_caps(op->peer->conn.stream_path);
    /* The owner would hear of such a read before its bytes had arrived. */
    if (trl_unlikely(xfer->notify && op->type == TRL_OP_READ))
        return !op->size;
    uint32_t pooled = op->type == TRL_OP_READ ? caps->pool_read_max : caps->pool_write_max;
    uint32_t limit = xfer->source_pooled ? pooled : caps->inline_max;
    return !op->size ||
           (caps->flags & TRL_RAIL_SOFT && op->size <= limit &&
            xfer->todo.end - xfer->todo.at == 1 && xfer->remote_kind == TRL_MEM_HOST &&
            trl_view_is_host(&op->view) && !xfer->scattered && !(op->flags & TRL_OP_FENCED));
}

static size_t bytes_in_record(uint32_t notify_size)
{
    return notify_size > TRL_INLINE_MAX ? 0 : notify_size;
}

/* Only the first in the queue gets here, so the parts of two never mix. False if some are left. */
static TRL_COLD bool send_parts(struct trl_xfer *xfer)
{
    struct trl_conn *conn = &xfer->op.peer->conn;
    while (xfer->notify_sent < xfer->notify_size && trl_stream_has_room(conn)) {
        uint32_t size = trl_min(xfer->notify_size - xfer->notify_sent, (uint32_t)TRL_INLINE_MAX);
        struct trl_wire_notify_part *part =
            trl_stream_put(conn, TRL_RECORD_NOTIFY_PART, 0, sizeof(*part) + size);
        if (!part)
            return false;
        part->offset = xfer->notify_sent;
        part->total = xfer->notify_size;
        memcpy(part + 1, xfer->notify + xfer->notify_sent, size);
        xfer->notify_sent += size;
    }
    return xfer->notify_sent == xfer->notify_size;
}

/* False if it has to wait. */
static bool send_inline(struct trl_xfer *xfer)
{
    struct trl_op *op = &xfer->op;
    struct trl_peer *peer = op->peer;
    struct trl_rma_peer *rma = peer->rma;
    uint32_t size = payload_of(xfer), written = op->type == TRL_OP_WRITE ? size : 0;
    if (op->mark || !trl_stream_has_room(&peer->conn) || rma->inlined.bytes >= IN_FLIGHT_MAX ||
        (size && trl_xfer_must_wait(xfer)) ||
        (xfer->notify && !trl_notification_fits(peer, xfer->notify_size)))
        return false;
    if (xfer->notify && xfer->notify_size > TRL_INLINE_MAX && !send_parts(xfer))
        return false;

    unsigned flags = op->type == TRL_OP_WRITE ? TRL_WRITE : TRL_READ;
    size_t topic_size = xfer->notify && xfer->topic ? sizeof(xfer->topic) : 0;
    size_t notice_size = topic_size + bytes_in_record(xfer->notify_size);
    if (!xfer->grant || is_read_notice(xfer))
        flags = 0;
    flags |= (xfer->notify ? TRL_WIRE_NOTIFY : 0) | (topic_size ? TRL_WIRE_TOPIC : 0);
    struct trl_wire_inline *request = trl_stream_put(&peer->conn, TRL_RECORD_INLINE, flags,
                                                     sizeof(*request) + notice_size + written);
    if (trl_unlikely(!request))
        return false;
    request->grant = xfer->grant;
    request->offset = size ? xfer->todo.at->remote : 0;
    request->size = size;
    request->notify_size = xfer->notify_size;
    char *tail = (char *)(request + 1);
    int status =
        written ? trl_view_load(&op->view, xfer->todo.at->local, tail + notice_size, size) : TRL_OK;
    if (trl_unlikely(status)) {
        trl_stream_unput(&peer->conn);
        trl_op_fail(op, status, trl_last_error());
        return true;
    }
    if (xfer->notify) {
        memcpy(mempcpy(tail, &xfer->topic, topic_size), xfer->notify, notice_size - topic_size);
        trl_notification_spend(peer, xfer->notify_size);
    }
    if (is_read_notice(xfer))
        trl_stream_promise(&peer->conn); /* it may succeed without its answer */
    op->touched += written != 0;
    trl_xfer_set_state(xfer, TRL_XFER_INLINE);
    xfer->inline_seq = ++rma->inlined.asked;
    rma->inlined.bytes += size;
    trl_list_move(&rma->inlined.sent, &op->entry);
    return true;
}

void trl_inline_start(struct trl_xfer *xfer)
{
    struct trl_list *queue = &xfer->op.peer->rma->inlined.waiting[xfer->notify != NULL];
    xfer->moves_inline = xfer->state == TRL_XFER_NEW && xfer->op.size;
    if (!trl_list_empty(queue) || !send_inline(xfer))
        trl_list_move(queue, &xfer->op.entry);
}

void trl_inline_pump(struct trl_peer *peer)
{
    for (size_t i = 0; i < TRL_COUNT(peer->rma->inlined.waiting); i++)
        trl_list_each (op, &peer->rma->inlined.waiting[i], struct trl_op, entry)
            if (!send_inline(trl_xfer_of(op)))
                break;
}

TRL_HOT void trl_inline_release(struct trl_xfer *xfer)
{
    struct trl_rma_peer *rma = xfer->op.peer->rma;
    if (trl_likely(xfer->inline_seq <= rma->inlined.answered)) {
        rma->inlined.bytes -= payload_of(xfer);
        return;
    }
    /* The owner may act on the notification at any moment, so the read can no longer fail. */
    if (is_read_notice(xfer))
        trl_op_clear_status(&xfer->op);
    /* The peer will answer all the same, so the request's bytes stay in flight. */
    rma->inlined.orphan_bytes += payload_of(xfer);
    rma->inlined.last_orphan = trl_max(rma->inlined.last_orphan, xfer->inline_seq);
    if (xfer->op.type == TRL_OP_WRITE && xfer->moves_inline)
        rma->inlined.abandoned = trl_max(rma->inlined.abandoned, xfer->inline_seq);
}

static inline void finish(struct trl_xfer *xfer, const struct trl_wire_done *done)
{
    struct trl_op *op = &xfer->op;
    struct trl_conn *conn = &op->peer->conn;
    uint32_t size = payload_of(xfer);
    int status = TRL_OK;
    if (trl_unlikely(done->status)) {
        op->touched -= op->type == TRL_OP_WRITE && size && !(done->head.flags & TRL_WIRE_TOUCHED);
        status =
            trl_conn_failure(conn, done->status, trl_wire_tail(done), trl_wire_tail_size(done));
    } else if (op->type == TRL_OP_READ && size) {
        if (trl_unlikely(trl_wire_tail_size(done) != size)) {
            trl_conn_violation(conn, "answered a read with another size");
            return;
        }
        status = trl_view_store(&op->view, xfer->todo.at->local, trl_wire_tail(done), size);
    }
    if (trl_unlikely(status)) {
        trl_op_fail(op, status, trl_last_error());
        return;
    }
    if (size) {
        op->rails |= trl_bit(conn->rx.path->slot->index);
        trl_peer_count(op->peer, conn->rx.path->slot, op->type == TRL_OP_WRITE, size, NULL);
    }
    trl_op_end(op);
}

void trl_on_done(struct trl_peer *peer, const struct trl_wire_done *done)
{
    struct trl_rma_peer *rma = peer->rma;
    if (trl_unlikely(done->count > rma->inlined.asked - rma->inlined.answered)) {
        trl_conn_violation(&peer->conn, "answered a request that was never made");
        return;
    }
    rma->inlined.answered += done->count;
    if (rma->inlined.answered >= rma->inlined.last_orphan) {
        rma->inlined.bytes -= rma->inlined.orphan_bytes;
        rma->inlined.orphan_bytes = 0;
    }
    trl_list_each (op, &rma->inlined.sent, struct trl_op, entry) {
        if (trl_xfer_of(op)->inline_seq > rma->inlined.answered)
            break;
        finish(trl_xfer_of(op), done);
    }
    trl_conn_mark_dirty(&peer->conn);
}

/* ---- The side that serves ------------------------------------------------------------------- */

static int find_range(struct trl_peer *peer, const struct trl_wire_inline *request,
                      struct trl_grant **grant)
{
    int status =
        trl_grant_find(peer, request->grant, request->head.flags & (TRL_READ | TRL_WRITE), grant);
    if (trl_unlikely(status))
        return status;
    if (trl_unlikely(!trl_reaches(trl_grant_set(*grant), (*grant)->view.size, request->offset,
                                  request->size)))
        return trl_fail(TRL_ERANGE, "%u bytes at offset %" PRIu64 " lie outside the grant",
                        request->size, request->offset);
    if (trl_unlikely(request->size && !trl_view_is_host(&(*grant)->view)))
        return trl_fail(TRL_EPROTO, "the ticket names another kind of memory than the grant has");
    return TRL_OK;
}

/* Returns the room for a read's bytes, or NULL. Plain successes in a row share one record. */
static void *answer(struct trl_conn *conn, int status, const char *message, unsigned flags,
                    uint32_t size)
{
    struct trl_wire_done *done = (struct trl_wire_done *)trl_stream_newest(conn);
    if (!status && !size && done && done->head.type == TRL_RECORD_DONE &&
        done->head.size == sizeof(*done) && !done->status && done->count < UINT32_MAX) {
        done->count++;
        return NULL;
    }
    done = trl_stream_put_text(conn, TRL_RECORD_DONE, flags, sizeof(*done) + size, message);
    if (trl_unlikely(!done))
        return NULL;
    done->status = status;
    done->count = 1;
    return done + 1;
}

static int serve_read(struct trl_conn *conn, const struct trl_grant *grant,
                      const struct trl_wire_inline *request)
{
    void *room = answer(conn, TRL_OK, NULL, 0, request->size);
    int status = room ? trl_view_load(&grant->view, request->offset, room, request->size) : TRL_OK;
    if (trl_unlikely(status))
        trl_stream_unput(conn);
    return status;
}

void trl_on_inline(struct trl_peer *peer, const struct trl_wire_inline *request)
{
    unsigned flags = request->head.flags, access = flags & (TRL_READ | TRL_WRITE);
    bool notifies = flags & TRL_WIRE_NOTIFY;
    uint32_t size = access ? request->size : 0, written = access & TRL_WRITE ? size : 0;
    uint64_t topic = 0;
    size_t topic_size = flags & TRL_WIRE_TOPIC ? sizeof(topic) : 0;
    size_t notice_size = topic_size + bytes_in_record(request->notify_size);
    if (trl_unlikely(size > TRL_INLINE_MAX || request->notify_size > TRL_NOTIFY_LONG_MAX ||
                     (notifies && size != written) ||
                     trl_wire_tail_size(request) != notice_size + written)) {
        trl_conn_violation(&peer->conn, "sent a malformed request");
        return;
    }
    struct trl_grant *grant = NULL;
    int status = access ? find_range(peer, request, &grant) : TRL_OK;
    bool touched = !status && written;
    if (!status && size != written) {
        status = serve_read(&peer->conn, grant, request);
        if (!status)
            return;
    }
    if (touched)
        status = trl_view_store(&grant->view, request->offset, trl_wire_tail(request) + notice_size,
                                written);
    if (notifies) {
        memcpy(&topic, trl_wire_tail(request), topic_size);
        status = trl_notification_add(peer, topic, trl_wire_tail(request) + topic_size,
                                      request->notify_size, status);
    }
    answer(&peer->conn, status, status ? trl_last_error() : NULL, touched ? TRL_WIRE_TOUCHED : 0,
           0);
}
