/* SPDX-License-Identifier: Apache-2.0 */
/*
 * When ops begin and when they must end. Reading the clock and setting a timer would double the
 * cost of a small op. So once ops come faster than they are worth timing, most of those with a long
 * timeout go untimed, and get their timers from a sweep if they are still running then.
 */
#include "core/op.h"

#define WINDOW (2 * TRL_MSEC) /* between sweeps, and so the most that such a deadline is late */
#define TIMED_PER_WINDOW 64
#define UNTIMED_IN_A_ROW 250 /* one less than a prime, so that no pattern of ops hides a kind */

void trl_op_stamp(struct trl_op *op)
{
    struct trl_core *core = op->core;
    trl_core_read_clock(core);
    op->began = core->now ? core->now : 1;
    op->sample = core->sampling && !core->untimed;
    core->sampling &= !op->sample;
    if (core->now - core->window_at >= WINDOW) {
        core->window_at = core->now;
        core->window_ops = 0;
    }
    if (++core->window_ops > TIMED_PER_WINDOW && !core->trace && !core->untimed) {
        core->untimed = UNTIMED_IN_A_ROW;
        core->sampling = true;
    }
}

static void set_timer(struct trl_op *op, struct trl_timer *timer, int64_t when)
{
    int status = trl_timer_set(&op->core->timers, timer, when);
    if (trl_unlikely(status))
        trl_op_abort(op, status);
}

/* The peer's ops are in the order of their posts, so the young ones are at the end. */
void trl_ops_sweep(struct trl_timer *timer)
{
    struct trl_peer *peer = trl_container(timer, struct trl_peer, sweep);
    struct trl_core *core = peer->core;
    trl_core_read_clock(core);
    trl_core_end_flood(core);
    for (struct trl_list *at = peer->ops.prev; at != &peer->ops; at = at->prev) {
        struct trl_op *op = trl_container(at, struct trl_op, peer_entry);
        if (op->swept)
            return;
        op->swept = true;
        if (!op->began && !op->status && op->timeout != TRL_FOREVER &&
            trl_timer_set(&core->timers, &op->timer, trl_until(core->now, op->timeout)))
            trl_peer_doom(peer, TRL_ENOMEM);
    }
}

void trl_op_watch(struct trl_op *op)
{
    if (!op->began && trl_op_extent(op) > TRL_SAMPLED_MAX)
        trl_op_stamp(op);
    if (op->timeout == TRL_FOREVER)
        return;
    if (op->began)
        set_timer(op, &op->timer, trl_until(op->began, op->timeout));
    else if (!op->peer->sweep.place)
        set_timer(op, &op->peer->sweep, op->core->now + WINDOW);
}
