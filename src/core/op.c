/* SPDX-License-Identifier: Apache-2.0 */
/* What every op has: a deadline, one end, and a result that goes to a handle or a queue. */
#include <string.h>

#include "core/service.h"

#define OP_FLAGS (TRL_OP_AFTER_STREAM | TRL_OP_CONFIRM | TRL_OP_CHECKSUM)
/* A failed op waits this long for its pieces, since a fence makes the link's other ops repeat
 * theirs. */
#define DRAIN (100 * TRL_MSEC)

const char *const trl_op_type_names[] = {"read", "write",   "notification",
                                         "send", "receive", "service"};

static void fence(struct trl_op *op)
{
    trl_list_each (piece, &op->pieces, struct trl_piece, owner_entry)
        trl_path_break(piece->path, NULL);
}

static const char *hold_up(const struct trl_op *op)
{
    if (op->mark)
        return "its stream had not reached it";
    if (op->peer->state == TRL_PEER_CONNECTING)
        return "the connection was not up yet";
    if (!op->peer->carrier)
        return "every rail was down; see trl_peer_rail";
    if (op->type == TRL_OP_RECV && !op->match)
        return "no message matched it";
    if (op->phase == TRL_OP_ANNOUNCED)
        return "no receive matched it";
    if (op->channel && !trl_list_empty(&op->channel->stalled))
        return "the peer has not read what was sent before it";
    return "the peer is stopped, cut off or too slow";
}

static void on_timer(struct trl_timer *timer)
{
    struct trl_op *op = trl_container(timer, struct trl_op, timer);
    if (op->status)
        fence(op);
    else if (op->type == TRL_OP_TASK)
        trl_op_fail(op, trl_fail(TRL_EDEADLINE, "the op passed its deadline"));
    else
        trl_op_fail(op, trl_fail(TRL_EDEADLINE, "a %s with %s passed its deadline: %s",
                                 trl_op_type_names[op->type], op->peer->name, hold_up(op)));
}

static int check_options(const struct trl_core *core, enum trl_op_type type,
                         const struct trl_op_opts *opts)
{
    if (trl_unlikely(opts->flags & ~(uint32_t)OP_FLAGS))
        return trl_fail(TRL_EINVAL, "unknown op flags %#x; this library may be too old for them",
                        opts->flags & ~(uint32_t)OP_FLAGS);
    if (trl_unlikely(type == TRL_OP_RECV && opts->flags & TRL_OP_CHECKSUM))
        return trl_fail(TRL_EINVAL,
                        "the flag TRL_OP_CHECKSUM belongs on the send, not the receive");
    if (trl_unlikely(opts->timeout_ns < TRL_FOREVER))
        return trl_fail_timeout();
    if (trl_unlikely(opts->queue && opts->queue->core != core))
        return trl_fail(TRL_EINVAL, "the queue belongs to another node; create one on this node");
    return TRL_OK;
}

static struct trl_copier *copier_of(const struct trl_op *op)
{
    struct trl_copier *copier = NULL;
    trl_copiers_get(&op->core->copiers, op->view.arena->mem.device, &copier);
    return copier; /* opened with the region */
}

static int close_gate(struct trl_op *op, void *stream)
{
    const struct trl_mem_kind *kind = trl_kind_of(&op->view.arena->mem);
    if (!kind->mark && stream)
        return trl_fail(TRL_EINVAL, "a stream was given, but the op's memory is not a GPU's");
    int status = kind->mark ? kind->mark(copier_of(op), stream, &op->mark) : TRL_OK;
    if (!status && op->mark)
        trl_list_append(&op->core->gated, &op->gate_entry);
    return status;
}

static void drop_gate(struct trl_op *op)
{
    trl_kind_of(&op->view.arena->mem)->mark_free(copier_of(op), op->mark);
    op->mark = NULL;
    trl_list_remove(&op->gate_entry);
}

int trl_ops_poll_gates(struct trl_core *core)
{
    int events = 0;
    trl_list_each (op, &core->gated, struct trl_op, gate_entry) {
        int status = trl_kind_of(&op->view.arena->mem)->mark_test(copier_of(op), op->mark);
        if (status == TRL_EAGAIN)
            continue;
        events++;
        drop_gate(op);
        if (status)
            trl_op_fail(op, status);
        else if (op->type == TRL_OP_TASK)
            trl_task_signal(op);
        else if (op->type == TRL_OP_SEND || op->type == TRL_OP_RECV)
            trl_peer_touch(op->peer);
        else
            trl_transfer_ready(op);
    }
    return events;
}

int trl_op_alloc(struct trl_core *core, enum trl_op_type type, const struct trl_op_opts *opts,
                 struct trl_region *region, const struct trl_view *view, struct trl_op **out)
{
    int status = check_options(core, type, opts);
    if (trl_unlikely(status))
        return status;
    struct trl_op *op = trl_freelist_get(&core->freelist, sizeof(*op));
    if (trl_unlikely(!op))
        return trl_fail_memory();
    static const struct trl_op blank = {.held = true, .timer.fire = on_timer};
    *op = blank;
    op->core = core;
    op->type = (uint8_t)type;
    op->flags = opts->flags;
    op->timeout = opts->timeout_ns ? opts->timeout_ns : core->settings.timeout;
    if (core->untimed && (uint64_t)op->timeout >= TRL_SAMPLED_TIMEOUT && type != TRL_OP_TASK)
        core->untimed--;
    else
        trl_op_stamp(op);
    op->user = opts->user;
    op->view = *view;
    trl_list_init(&op->entry);
    trl_list_init(&op->region_entry);
    trl_list_init(&op->pieces);
    trl_list_init(&op->redo);
    trl_list_init(&op->peer_entry);
    if (region)
        trl_list_append(&region->ops, &op->region_entry);
    op->queue = opts->queue;
    if (op->queue)
        op->queue->refs++;
    if (trl_unlikely(opts->flags & TRL_OP_AFTER_STREAM))
        status = close_gate(op, opts->stream);
    if (trl_unlikely(status))
        trl_op_scrap(op);
    else
        *out = op;
    return status;
}

int trl_op_new(struct trl_peer *peer, enum trl_op_type type, const struct trl_op_opts *opts,
               struct trl_region *region, const struct trl_view *view, struct trl_op **out)
{
    int status = trl_op_alloc(peer->core, type, opts, region, view, out);
    if (trl_unlikely(status))
        return status;
    (*out)->peer = peer;
    (*out)->flags |= peer->checksum ? TRL_OP_CHECKSUM : 0;
    peer->sealed |= (opts->flags & TRL_OP_CHECKSUM) != 0;
    trl_list_append(&peer->ops, &(*out)->peer_entry);
    return TRL_OK;
}

static void unref_queue(struct trl_queue *queue)
{
    if (!--queue->refs)
        free(queue);
}

static void let_go(struct trl_op *op)
{
    struct trl_core *core = op->core;
    trl_list_remove(&op->entry);
    trl_list_remove(&op->peer_entry);
    trl_list_remove(&op->region_entry);
    if (op->timer.place)
        trl_timer_unset(&core->timers, &op->timer);
    if (trl_unlikely(op->mark))
        drop_gate(op);
    if (op->lease)
        trl_lease_put(op);
    if (op->plan)
        trl_plan_unref(&core->freelist, op->plan);
    trl_list_each (piece, &op->redo, struct trl_piece, owner_entry)
        trl_piece_free(core, piece);
    trl_freelist_put(&core->freelist, op->notify);
    op->phase = TRL_OP_ENDED;
    op->peer = NULL;
}

static void free_if_unused(struct trl_op *op)
{
    if (op->held || op->queue || op->phase != TRL_OP_ENDED)
        return;
    free(op->message);
    trl_freelist_put(&op->core->freelist, op);
}

void trl_op_scrap(struct trl_op *op)
{
    let_go(op);
    if (op->queue)
        unref_queue(op->queue);
    op->queue = NULL;
    trl_op_drop(op);
}

void trl_op_launched(struct trl_op *op, struct trl_op **handle)
{
    if (op->phase != TRL_OP_ENDED && !op->status)
        trl_op_watch(op);
    if (handle)
        *handle = op;
    else
        trl_op_drop(op);
}

static inline void observe(const struct trl_op *op)
{
    if (trl_unlikely(op->began || op->status || op->core->trace || !op->peer || !op->rails ||
                     op->rails & (op->rails - 1))) {
        trl_observe_fully(op);
        return;
    }
    op->peer->overall.ops++;
    op->peer->tallies[__builtin_ctzll(op->rails)].ops++;
}

void trl_op_end(struct trl_op *op)
{
    struct trl_core *core = op->core;
    if (op->type == TRL_OP_SEND)
        trl_send_ending(op);
    else if (op->type == TRL_OP_RECV)
        trl_recv_ending(op);
    else if (op->phase == TRL_OP_INLINED)
        trl_inline_abandon(op);
    if (op->peer && trl_unlikely(op->peer->leaving || (op->channel && op->status)))
        trl_peer_touch(op->peer); /* it may have held others up */
    observe(op);
    let_go(op);
    core->news = true;
    if (op->queue && op->queue->released) {
        unref_queue(op->queue);
        op->queue = NULL;
    } else if (op->queue) {
        trl_inbox_put(core, &op->queue->inbox, &op->entry);
        core->due |= op->queue->pumped;
    }
    free_if_unused(op);
}

static struct trl_piece *idle_piece(struct trl_op *op)
{
    trl_list_each (piece, &op->pieces, struct trl_piece, owner_entry)
        if (!piece->posted && !piece->asking)
            return piece;
    return NULL;
}

/* Returns whether the op still has pieces. */
static bool fail(struct trl_op *op, int status)
{
    if (op->phase == TRL_OP_ENDED)
        return false;
    if (!op->status) {
        op->status = status;
        op->message = strdup(trl_last_error());
        trl_list_remove(&op->entry);
    }
    if (op->type == TRL_OP_TASK) {
        if (op->mark)
            drop_gate(op);
        trl_task_signal(op);
        return false; /* its service ends it */
    }
    for (struct trl_piece *piece; (piece = idle_piece(op));) {
        trl_piece_detach(piece);
        trl_piece_free(op->core, piece);
    }
    bool running = !trl_list_empty(&op->pieces);
    if (!running)
        trl_op_end(op);
    return running;
}

void trl_op_fail(struct trl_op *op, int status)
{
    bool first = !op->status;
    if (fail(op, status) && first &&
        trl_timer_set(&op->core->timers, &op->timer, op->core->now + DRAIN))
        fence(op);
}

void trl_op_abort(struct trl_op *op, int status)
{
    if (fail(op, status))
        fence(op);
}

void trl_op_drop(struct trl_op *op)
{
    op->held = false;
    free_if_unused(op);
}

int trl_op_result(const struct trl_op *op, struct trl_result *result)
{
    bool sized = !op->status || op->status == TRL_ETOOBIG;
    *result = (struct trl_result){
        .struct_size = sizeof(*result),
        .status = op->status,
        .user = op->user,
        .size = sized ? op->size : 0,
        .tag = op->tag,
        .rails = op->rails,
        .flags = (op->staged ? TRL_RESULT_STAGED : 0) |
                 (op->status && op->touched ? TRL_RESULT_REMOTE_TOUCHED : 0),
    };
    if (trl_unlikely(op->status))
        trl_error_set("%s", op->message ? op->message : trl_status_name(op->status));
    return op->status;
}

int trl_queue_new(struct trl_core *core, struct trl_queue **out)
{
    struct trl_queue *queue = malloc(sizeof(*queue));
    if (!queue)
        return trl_fail_memory();
    *queue = (struct trl_queue){.core = core, .refs = 1};
    trl_inbox_init(&queue->inbox);
    *out = queue;
    return TRL_OK;
}

static void dequeue(struct trl_queue *queue, struct trl_op *op)
{
    trl_inbox_take(queue->core, &queue->inbox, &op->entry);
    queue->refs--;
    op->queue = NULL;
    free_if_unused(op);
}

bool trl_queue_take(struct trl_queue *queue, struct trl_result *result)
{
    struct trl_op *op = trl_list_first(&queue->inbox.items, struct trl_op, entry);
    if (!op)
        return false;
    trl_op_result(op, result);
    dequeue(queue, op);
    return true;
}

void trl_queue_drop(struct trl_queue *queue)
{
    queue->released = true;
    trl_list_each (op, &queue->inbox.items, struct trl_op, entry)
        dequeue(queue, op);
    unref_queue(queue);
}
