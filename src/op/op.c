/* SPDX-License-Identifier: Apache-2.0 */
/* An op's life: it is made, may fail and drain, and ends once. */
#include "op/op.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define RECV_FLAGS (TRL_OP_ADVERTISE | TRL_OP_NO_FLUSH)
#define OP_FLAGS                                                                                   \
    (TRL_OP_AFTER_STREAM | TRL_OP_CONFIRM | TRL_OP_CHECKSUM | TRL_OP_READY | TRL_OP_FENCED |       \
     RECV_FLAGS)

const char *const trl_op_type_names[] = {"read",    "write",   "notification", "send",
                                         "receive", "service", "revoke",       "watch"};

static inline void set_state(struct trl_op *op, enum trl_op_state state)
{
    static const unsigned moves[] = {
        [TRL_OP_LAZY] = TRL_TO(TRL_OP_RUNNING) | TRL_TO(TRL_OP_ENDED),
        [TRL_OP_RUNNING] = TRL_TO(TRL_OP_DRAINING) | TRL_TO(TRL_OP_ENDED),
        [TRL_OP_DRAINING] = TRL_TO(TRL_OP_ENDED),
        [TRL_OP_ENDED] = 0,
    };
    trl_state_move(op->state, state, moves);
}

static int check_flags(enum trl_op_type type, uint32_t flags)
{
    if (flags & ~(uint32_t)OP_FLAGS)
        return trl_fail(TRL_EINVAL, "unknown op flags %#x; this library may be too old for them",
                        flags & ~(uint32_t)OP_FLAGS);
    if (type == TRL_OP_RECV && flags & TRL_OP_CHECKSUM)
        return trl_fail(TRL_EINVAL,
                        "the flag TRL_OP_CHECKSUM belongs on the send, not the receive");
    if (type != TRL_OP_RECV && flags & RECV_FLAGS)
        return trl_fail(TRL_EINVAL, "the flag %s belongs on a receive",
                        flags & TRL_OP_ADVERTISE ? "TRL_OP_ADVERTISE" : "TRL_OP_NO_FLUSH");
    if (flags & TRL_OP_FENCED && type != TRL_OP_WRITE)
        return trl_fail(TRL_EINVAL, "the flag TRL_OP_FENCED belongs on a write");
    if (flags & TRL_OP_READY && (type != TRL_OP_SEND || flags & TRL_OP_AFTER_STREAM))
        return trl_fail(TRL_EINVAL,
                        "the flag TRL_OP_READY belongs on a send that waits for no stream");
    return TRL_OK;
}

static int check_options(const struct trl_core *core, enum trl_op_type type,
                         const struct trl_op_opts *opts)
{
    if (trl_unlikely(opts->flags) && check_flags(type, opts->flags))
        return TRL_EINVAL;
    if (trl_unlikely(opts->timeout_ns < TRL_FOREVER))
        return trl_fail_timeout();
    if (trl_unlikely(opts->queue && opts->queue->core != core))
        return trl_fail(TRL_EINVAL, "the queue belongs to another node; create one on this node");
    return TRL_OK;
}

static inline void join(struct trl_list *list, struct trl_list *entry)
{
    if (list)
        trl_list_append(list, entry);
    else
        trl_list_init(entry);
}

/* Field by field, since clearing all of it would be most of a small message's cost. */
TRL_HOT struct trl_op *trl_op_new_lazy(struct trl_core *core, struct trl_peer *peer,
                                       const struct trl_op_class *class,
                                       const struct trl_op_opts *opts, struct trl_region *region,
                                       const struct trl_view *view)
{
    struct trl_queue *queue = opts->queue;
    int64_t timeout = trl_op_timeout(core, opts);
    bool by_default = !opts->timeout_ns;
    struct trl_op *op = trl_freelist_get(&core->freelist, class->size);
    if (trl_unlikely(!op))
        return NULL;
    op->core = core;
    op->queue = queue;
    op->user = opts->user;
    op->status = TRL_OK;
    op->type = (uint8_t) class->type;
    op->state = TRL_OP_LAZY;
    op->holds = 1;
    op->staged = op->timed = false;
    op->peer = peer;
    op->region = region;
    op->view = *view;
    op->timeout = timeout;
    op->began = 0;
    op->by_default = by_default;
    if (queue)
        queue->refs++;
    trl_op_stamp(op);
    return op;
}

TRL_HOT void trl_op_enrol(struct trl_op *op, const struct trl_op_class *class)
{
    set_state(op, TRL_OP_RUNNING);
    op->size = op->rails = op->touched = op->flags = 0;
    op->swept = op->reported = op->overdue = op->uncounted = op->lost_region = false;
    op->class = class;
    op->timer = (struct trl_timer){.fire = trl_op_timer_fired};
    op->mark = NULL;
    trl_list_init(&op->entry);
    join(op->peer ? &op->peer->ops : NULL, &op->peer_entry);
    join(op->region ? &op->region->ops : NULL, &op->region_entry);
}

TRL_HOT void trl_op_end_lazy(struct trl_op *op, const struct trl_slot *slot, uint64_t tag,
                             uint64_t size)
{
    op->tag = tag;
    op->size = size;
    op->rails = trl_bit(slot->index);
    trl_stats_success(op, slot);
    trl_list_unlink(&op->entry);
    set_state(op, TRL_OP_ENDED);
    trl_op_publish(op);
}

static TRL_HOT void let_go(struct trl_op *op)
{
    trl_list_unlink(&op->entry);
    trl_list_unlink(&op->peer_entry);
    trl_list_unlink(&op->region_entry);
    if (op->timer.place)
        trl_timer_unset(&op->core->ctx.timers, &op->timer);
    if (trl_unlikely(op->mark))
        trl_stream_wait_end(op);
    set_state(op, TRL_OP_ENDED);
}

static void discard(struct trl_op *op)
{
    let_go(op);
    if (op->queue)
        trl_queue_unref(op->queue);
    op->queue = NULL;
    trl_op_drop(op);
}

TRL_HOT int trl_op_new(struct trl_core *core, struct trl_peer *peer,
                       const struct trl_op_class *class, const struct trl_op_opts *opts,
                       struct trl_region *region, const struct trl_view *view, struct trl_op **out)
{
    int status = check_options(core, class->type, opts);
    if (trl_unlikely(status))
        return status;
    struct trl_op *op = trl_op_new_lazy(core, peer, class, opts, region, view);
    if (trl_unlikely(!op))
        return trl_fail_memory();
    trl_op_enrol(op, class);
    op->tag = 0;
    op->flags = opts->flags;
    if (trl_unlikely(op->flags & TRL_OP_AFTER_STREAM))
        status = trl_stream_wait_begin(op, opts->stream);
    if (trl_unlikely(status)) {
        op->mark = NULL;
        discard(op);
        return status;
    }
    if (peer && trl_unlikely(op->flags & TRL_OP_CHECKSUM))
        trl_conn_seal(&peer->conn);
    *out = op;
    return TRL_OK;
}

void trl_op_scrap(struct trl_op *op)
{
    op->class->release(op);
    discard(op);
}

TRL_HOT void trl_op_launched(struct trl_op *op, struct trl_op **handle)
{
    if (op->state == TRL_OP_RUNNING)
        trl_op_watch(op);
    if (handle)
        *handle = op;
    else
        trl_op_drop(op);
}

TRL_HOT void trl_op_end(struct trl_op *op)
{
    op->class->release(op);
    /* It may have held others up. */
    if (op->peer && trl_unlikely(op->peer->conn.leaving || op->status))
        trl_conn_mark_dirty(&op->peer->conn);
    if (trl_likely(!op->uncounted))
        trl_stats_op(op);
    let_go(op);
    trl_op_publish(op);
}

void trl_op_set_status(struct trl_op *op, int status, const char *message)
{
    if (op->status)
        return;
    op->message = strdup(message);
    op->status = status;
}

void trl_op_clear_status(struct trl_op *op)
{
    if (op->status)
        free(op->message);
    op->status = TRL_OK;
}

static void withdraw(struct trl_op *op, int status, const char *message, bool force)
{
    if (op->state == TRL_OP_ENDED)
        return;
    trl_op_set_status(op, status, message);
    if (op->state == TRL_OP_RUNNING) {
        set_state(op, TRL_OP_DRAINING);
        trl_list_remove(&op->entry);
        if (trl_unlikely(op->mark))
            trl_stream_wait_end(op);
        trl_core_read_clock(op->core);
        force |= trl_timer_set(&op->core->ctx.timers, &op->timer,
                               op->core->ctx.now + TRL_DRAIN_MAX) != TRL_OK;
    }
    if (!op->class->withdraw(op, force))
        trl_op_end(op);
}

void trl_op_fail(struct trl_op *op, int status, const char *message)
{
    withdraw(op, status, message, false);
}

void trl_op_abort(struct trl_op *op, int status, const char *message)
{
    withdraw(op, status, message, true);
}

void trl_op_failf(struct trl_op *op, int status, const char *format, ...)
{
    char text[TRL_ERROR_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    trl_op_fail(op, status, text);
}

void trl_op_cancel_by_user(struct trl_op *op)
{
    if (op->state != TRL_OP_RUNNING)
        return;
    op->reported = true;
    trl_op_fail(op, TRL_ECANCELLED, "the op was cancelled");
}

void trl_op_leave_peer(struct trl_op *op)
{
    if (!op->uncounted)
        trl_stats_op(op);
    op->uncounted = true;
    op->peer = NULL;
    trl_list_remove(&op->peer_entry);
    trl_list_remove(&op->region_entry);
}

void trl_ops_evict(struct trl_region *region, bool force)
{
    /* Ending one op can end others. */
    struct trl_list left;
    trl_list_init(&left);
    trl_list_splice(&left, &region->ops);
    for (struct trl_op *op; (op = trl_list_first(&left, struct trl_op, region_entry));) {
        trl_list_remove(&op->region_entry);
        /* A service ends its ops itself, which may be after the region has gone. */
        if (!force && op->peer)
            trl_list_append(&region->ops, &op->region_entry);
        op->lost_region |= !op->status;
        op->overdue = false;
        withdraw(op, TRL_ECANCELLED,
                 "the op was cancelled, since its region was released or its arena removed", force);
    }
}

void trl_ops_init_peer(struct trl_peer *peer)
{
    trl_list_init(&peer->ops);
    trl_list_append(&peer->core->counted, &peer->counted);
    trl_list_init(&peer->unswept);
}

void trl_ops_end_peer(struct trl_peer *peer)
{
    for (struct trl_op *op; (op = trl_list_first(&peer->ops, struct trl_op, peer_entry));) {
        op->overdue = false;
        trl_op_abort(op, peer->conn.status, peer->conn.message);
    }
    trl_list_remove(&peer->unswept);
}
