/* SPDX-License-Identifier: Apache-2.0 */
/*
 * When ops begin and when they must end. Reading the clock and setting a timer would double the
 * cost of a small op. So once ops come faster than they are worth timing, most of those with a long
 * timeout go untimed, and get their timers from a sweep if they are still running then.
 */
#include <inttypes.h>
#include <stdio.h>

#include "op/op.h"

#define INTERVAL (2 * TRL_MSEC) /* between sweeps, and so the most that such a deadline is late */
#define TIMED_PER_INTERVAL 64
#define UNTIMED_IN_A_ROW 250 /* one less than a prime, so that no pattern of ops hides a kind */

static TRL_COLD void note_beginning(struct trl_op *op)
{
    trl_core_read_clock(op->core);
    op->began = op->core->ctx.now ? op->core->ctx.now : 1;
}

static TRL_COLD void begin_timing(struct trl_op *op)
{
    struct trl_core *core = op->core;
    note_beginning(op);
    op->timed = true;
    op->sample = core->flooded && !core->untimed;
    core->flooded &= !op->sample;
    if (core->ctx.now - core->interval_at >= INTERVAL) {
        core->interval_at = core->ctx.now;
        core->interval_ops = 0;
    }
    if (++core->interval_ops > TIMED_PER_INTERVAL && !core->untimed) {
        core->untimed = UNTIMED_IN_A_ROW;
        core->flooded = true;
    }
}

TRL_HOT void trl_op_stamp(struct trl_op *op)
{
    if (trl_unlikely(!op->core->untimed || (uint64_t)op->timeout < TRL_SAMPLED_TIMEOUT ||
                     !op->peer)) {
        begin_timing(op);
        return;
    }
    op->core->untimed--;
    if (trl_unlikely(op->core->trace))
        note_beginning(op);
}

static int count_from(struct trl_op *op, int64_t start)
{
    if (op->timeout == TRL_FOREVER)
        return TRL_OK;
    return trl_timer_set(&op->core->ctx.timers, &op->timer, trl_until(start, op->timeout));
}

/* The peer's ops are in the order of their posts, so the young ones are at the end. */
static void sweep(struct trl_peer *peer)
{
    trl_list_remove(&peer->unswept);
    for (struct trl_list *at = peer->ops.prev; at != &peer->ops; at = at->prev) {
        struct trl_op *op = trl_container(at, struct trl_op, peer_entry);
        if (op->swept)
            return;
        op->swept = true;
        if (!op->timed && op->state == TRL_OP_RUNNING && count_from(op, peer->core->ctx.now))
            trl_conn_fail_memory(&peer->conn);
    }
}

void trl_ops_sweep(struct trl_core *core)
{
    trl_core_read_clock(core);
    trl_core_end_flood(core);
    trl_timer_unset(&core->ctx.timers, &core->sweep);
    trl_list_each (peer, &core->unswept, struct trl_peer, unswept)
        sweep(peer);
}

static inline int await_sweep(struct trl_peer *peer)
{
    struct trl_core *core = peer->core;
    if (trl_unlikely(trl_list_empty(&peer->unswept)))
        trl_list_append(&core->unswept, &peer->unswept);
    if (trl_likely(core->sweep.place))
        return TRL_OK;
    return trl_timer_set(&core->ctx.timers, &core->sweep, core->ctx.now + INTERVAL);
}

TRL_HOT void trl_op_watch(struct trl_op *op)
{
    if (!op->timed && trl_op_extent(op) > TRL_SAMPLED_MAX)
        begin_timing(op);
    int status = op->timed ? count_from(op, op->began) : await_sweep(op->peer);
    if (trl_unlikely(status))
        trl_op_abort(op, status, "out of memory");
}

static const char *obstacle_of(const struct trl_op *op)
{
    const char *own = op->class->obstacle ? op->class->obstacle(op) : NULL;
    if (op->mark)
        return "its stream had not reached it";
    if (op->peer->conn.state == TRL_CONN_CONNECTING)
        return "the connection was not up yet";
    if (!op->peer->conn.stream_path)
        return "every rail was down; see trl_peer_rail";
    return own ? own : "the peer is stopped, cut off or too slow";
}

static void pass_deadline(struct trl_op *op)
{
    const struct trl_conn *conn = &op->peer->conn;
    uint64_t moved = 0, total = 0;
    bool moving = op->class->progress && op->class->progress(op, &moved, &total);
    /* A slow link is no reason to fail, unless the caller has set a deadline. */
    if (op->by_default && moving && trl_until(conn->moved_at, op->timeout) > conn->ctx->now) {
        count_from(op, conn->moved_at);
        return;
    }
    char how_far[64] = "";
    if (moving && total)
        snprintf(how_far, sizeof(how_far), ", after %" PRIu64 " of %" PRIu64 " bytes", moved,
                 total);
    trl_op_failf(op, TRL_EDEADLINE, "a %s with %s passed its deadline%s%s: %s",
                 trl_op_type_names[op->type], conn->name,
                 op->by_default && moving ? " with no progress for all of `timeout`" : "", how_far,
                 obstacle_of(op));
}

void trl_op_timer_fired(struct trl_timer *timer)
{
    struct trl_op *op = trl_container(timer, struct trl_op, timer);
    op->overdue = op->state == TRL_OP_DRAINING;
    if (op->overdue)
        trl_op_abort(op, op->status, "");
    else if (op->peer)
        pass_deadline(op);
    else
        trl_op_abort(op, TRL_EDEADLINE, "the op passed its deadline");
}
