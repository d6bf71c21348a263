/* SPDX-License-Identifier: Apache-2.0 */
/* An op that has ended: its result, its place in a queue, and its release. */
#include "base/log.h"
#include "op/op.h"

/* Receives are posted ahead of need, so those that a connection's end leaves over are no loss. */
static bool is_spare_recv(const struct trl_op *op)
{
    return op->type == TRL_OP_RECV && !op->size &&
           (op->status == TRL_ECANCELLED || op->status == TRL_EPEERLOST ||
            op->status == TRL_ESTOPPED);
}

static TRL_COLD void forget_failure(struct trl_op *op)
{
    /* The rendezvous warns once for a whole step. */
    if (!op->reported && !is_spare_recv(op) && op->status != TRL_EABORTED)
        trl_log(TRL_LOG_WARN, "a %s failed, and nothing read its result: %s",
                op->type == TRL_OP_SERVICE ? "call or rendezvous op" : trl_op_type_names[op->type],
                op->message ? op->message : trl_status_name(op->status));
    free(op->message);
}

static inline void free_if_unused(struct trl_op *op)
{
    if (op->holds || op->queue || op->state != TRL_OP_ENDED)
        return;
    if (trl_unlikely(op->status))
        forget_failure(op);
    trl_freelist_put(&op->core->freelist, op);
}

void trl_queue_unref(struct trl_queue *queue)
{
    if (!--queue->refs)
        free(queue);
}

static inline void enqueue(struct trl_core *core, struct trl_queue *queue, struct trl_op *op)
{
    trl_inbox_put(core, &queue->inbox, &op->entry);
    if (trl_unlikely(queue->of_service))
        core->service_due = true;
}

TRL_HOT void trl_op_publish(struct trl_op *op)
{
    struct trl_queue *queue = op->queue;
    op->core->ctx.wake = true;
    if (queue && trl_likely(!queue->released)) {
        enqueue(op->core, queue, op);
        return;
    }
    if (queue) {
        if (op->status && queue->of_service)
            op->reported = true;
        trl_queue_unref(queue);
    }
    op->queue = NULL;
    free_if_unused(op);
}

TRL_HOT void trl_op_at_once(struct trl_op *op, struct trl_peer *peer, enum trl_op_type type,
                            const struct trl_op_opts *opts, const struct trl_slot *slot,
                            uint64_t tag, uint64_t size, struct trl_op **handle)
{
    struct trl_core *core = peer->core;
    struct trl_queue *queue = opts->queue;
    peer->counters[slot->index].instant++;
    op->core = core;
    op->queue = queue;
    op->user = opts->user;
    op->size = size;
    op->tag = tag;
    op->rails = trl_bit(slot->index);
    op->status = TRL_OK;
    op->type = (uint8_t)type;
    op->state = TRL_OP_ENDED;
    op->holds = handle != NULL;
    op->staged = false;
    if (trl_unlikely(core->trace))
        trl_stats_trace(op, peer, 0);
    if (handle)
        *handle = op;
    if (queue) {
        queue->refs++;
        enqueue(core, queue, op);
    } else if (!handle) {
        trl_freelist_put(&core->freelist, op);
    }
}

TRL_HOT void trl_op_drop(struct trl_op *op)
{
    op->holds--;
    free_if_unused(op);
}

TRL_HOT int trl_op_result(const struct trl_op *op, struct trl_result *result)
{
    int status = op->status;
    result->struct_size = sizeof(*result);
    result->status = status;
    result->user = op->user;
    result->size = op->size;
    result->tag = op->tag;
    result->rails = op->rails;
    result->flags = op->staged ? TRL_RESULT_STAGED : 0;
    result->reserved = 0;
    if (trl_likely(!status))
        return TRL_OK;
    result->size = op->status == TRL_ETOOBIG ? op->size : 0;
    result->flags |= op->touched ? TRL_RESULT_REMOTE_TOUCHED : 0;
    trl_error_set("%s", op->message ? op->message : trl_status_name(op->status));
    return op->status;
}

TRL_HOT int trl_op_report(struct trl_op *op, struct trl_result *result)
{
    if (trl_unlikely(op->status))
        op->reported = true;
    return trl_op_result(op, result);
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

/* The list and the counts are mended once, for all the successes in a row. */
TRL_HOT int trl_queue_take(struct trl_queue *queue, struct trl_result *results, int count)
{
    struct trl_core *core = queue->core;
    struct trl_list *head = &queue->inbox.items, *at = head->next;
    int taken = 0;
    for (; taken < count && at != head; taken++) {
        struct trl_op *op = trl_container(at, struct trl_op, entry);
        if (trl_unlikely(op->status))
            break;
        at = at->next;
        trl_op_result(op, &results[taken]);
        op->queue = NULL;
        if (trl_likely(!op->holds))
            trl_freelist_put(&core->freelist, op);
    }
    queue->refs -= (unsigned)taken;
    if (taken)
        trl_inbox_take_before(core, &queue->inbox, at);
    if (trl_unlikely(taken < count && at != head)) {
        struct trl_op *failed = trl_container(at, struct trl_op, entry);
        trl_op_report(failed, &results[taken++]);
        dequeue(queue, failed);
    }
    return taken;
}

void trl_queue_drop(struct trl_queue *queue)
{
    queue->released = true;
    trl_list_each (op, &queue->inbox.items, struct trl_op, entry) {
        if (op->status && queue->of_service)
            op->reported = true; /* a service answers for its own ops */
        dequeue(queue, op);
    }
    trl_queue_unref(queue);
}
