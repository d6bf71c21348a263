/* SPDX-License-Identifier: Apache-2.0 */
/* Learning that ops have ended, and that notifications have come. */
#include "node/node.h"

static bool has_ended(const void *op)
{
    return ((const struct trl_op *)op)->state == TRL_OP_ENDED;
}

static TRL_HOT int report(struct trl_op *op, struct trl_result *out)
{
    struct trl_result result;
    if (!out)
        return trl_likely(!op->status) ? TRL_OK : trl_op_report(op, &result);
    if (trl_likely(out->struct_size == sizeof(*out)))
        return trl_op_report(op, out);
    int status = trl_op_report(op, &result);
    trl_export(out, out->struct_size, &result, sizeof(result));
    return status;
}

static TRL_HOT int await(struct trl_op *op, int64_t timeout_ns, struct trl_result *out,
                         bool release)
{
    struct trl_node *node = trl_node_of(op->core);
    int invalid = out ? trl_export_check(out, "trl_result") : TRL_OK;
    /* Whatever a finish returns, its caller takes the op's memory back. */
    int status = invalid && !release ? invalid : trl_enter_briefly(node);
    if (trl_unlikely(status))
        return status;
    if (!has_ended(op) || timeout_ns < TRL_FOREVER)
        status = trl_wait(node, has_ended, op, timeout_ns);
    if (trl_unlikely(invalid))
        status = trl_export_check(out, "trl_result"); /* the wait may have replaced the message */
    else if (trl_likely(!status))
        status = report(op, out);
    else if (status == TRL_EAGAIN)
        trl_error_set_plain("the op is still running");
    if (release) {
        trl_op_drop(op);
        node->refs--;
    }
    return trl_leave(node, status);
}

int trl_op_wait(trl_op *op, int64_t timeout_ns, struct trl_result *result)
{
    return trl_likely(op) ? await(op, timeout_ns, result, false) : trl_fail_null("the op");
}

int trl_op_finish(trl_op *op, struct trl_result *result)
{
    return trl_likely(op) ? await(op, TRL_FOREVER, result, true) : trl_fail_null("the op");
}

void trl_op_cancel(trl_op *op)
{
    struct trl_node *node = op ? trl_node_of(op->core) : NULL;
    if (!node || trl_enter(node))
        return;
    trl_core_cancel(op);
    trl_leave(node, TRL_OK);
}

void trl_op_release(trl_op *op)
{
    struct trl_node *node = op ? trl_node_of(op->core) : NULL;
    if (!node || trl_enter_briefly(node))
        return;
    trl_op_drop(op);
    trl_leave_released(node);
}

int trl_queue_create(trl_node *node, trl_queue **queue)
{
    int status = node && queue ? trl_enter(node) : trl_fail_null("the node and the result");
    if (status)
        return status;
    status = trl_core_check(&node->core);
    return trl_leave_with_handle(node, status ? status : trl_queue_new(&node->core, queue));
}

static bool has_result(const void *subject)
{
    const struct trl_queue *queue = subject;
    return !trl_list_empty(&queue->inbox.items) || trl_node_of(queue->core)->halted;
}

int trl_queue_poll(trl_queue *queue, struct trl_result *results, int count, int64_t timeout_ns)
{
    if (trl_unlikely(!queue))
        return trl_fail_null("the queue");
    if (trl_unlikely(count < 1))
        return trl_fail(TRL_EINVAL, "the count of results is %d; ask for at least 1", count);
    struct trl_node *node = trl_node_of(queue->core);
    int status = trl_export_check(results, "trl_result");
    if (trl_likely(!status))
        status = trl_enter_briefly(node);
    if (trl_unlikely(status))
        return status;
    status = trl_wait(node, has_result, queue, timeout_ns);
    if (status)
        return trl_leave(node, status == TRL_EAGAIN ? 0 : status);

    uint32_t stride = results->struct_size;
    int taken = 0;
    if (trl_likely(stride == sizeof(*results))) {
        taken = trl_queue_take(queue, results, count);
        status = taken ? results[taken - 1].status : TRL_OK;
    } else {
        for (struct trl_result result;
             taken < count && !status && trl_queue_take(queue, &result, 1); status = result.status)
            trl_export((char *)results + (size_t)taken++ * stride, stride, &result, sizeof(result));
    }
    status = trl_leave(node, taken ? status : trl_core_check(&node->core));
    return taken ? taken : status;
}

int trl_queue_fd(trl_queue *queue)
{
    if (!queue)
        return trl_fail_null("the queue");
    struct trl_node *node = trl_node_of(queue->core);
    int status = trl_enter(node);
    return status ? status : trl_leave(node, trl_inbox_fd(&queue->inbox));
}

void trl_queue_release(trl_queue *queue)
{
    struct trl_node *node = queue ? trl_node_of(queue->core) : NULL;
    if (!node || trl_enter(node))
        return;
    trl_inbox_close(&queue->inbox);
    trl_queue_drop(queue);
    trl_leave_released(node);
}

struct reader {
    struct trl_node *node;
    uint64_t topic;
};

static bool has_notification(const void *subject)
{
    const struct reader *reader = subject;
    return trl_notification_first(&reader->node->core, reader->topic) || reader->node->halted;
}

static int await_notification(struct trl_node *node, uint64_t topic, int64_t timeout_ns,
                              struct trl_kept **kept)
{
    int status = trl_wait(node, has_notification, &(struct reader){node, topic}, timeout_ns);
    if (status == TRL_EAGAIN)
        trl_error_set_plain("no notification has come");
    *kept = status ? NULL : trl_notification_first(&node->core, topic);
    return status || *kept ? status : trl_core_check(&node->core);
}

int trl_topic_next(trl_node *node, uint64_t topic, int64_t timeout_ns,
                   struct trl_notification **notification)
{
    struct trl_kept *kept;
    if (trl_unlikely(!node || !notification))
        return trl_fail_null("the node and the result");
    int status = trl_enter_briefly(node);
    if (trl_unlikely(status))
        return status;
    status = await_notification(node, topic, timeout_ns, &kept);
    if (kept) {
        trl_notification_take(&node->core, topic, kept);
        *notification = &kept->public;
    }
    return trl_leave(node, status);
}

void trl_notification_release(struct trl_notification *notification)
{
    if (notification)
        trl_freelist_discard(trl_container(notification, struct trl_kept, public));
}

int trl_next_notification(trl_node *node, void *payload, size_t capacity, uint64_t *peer_id,
                          int64_t timeout_ns)
{
    struct trl_kept *kept;
    if (trl_unlikely(!node || (capacity && !payload)))
        return trl_fail_null("the node and the buffer");
    int status = trl_enter_briefly(node);
    if (trl_unlikely(status))
        return status;
    status = await_notification(node, 0, timeout_ns, &kept);
    if (!kept)
        return trl_leave(node, status);
    size_t size = kept->public.size;
    if (size > capacity)
        return trl_leave(node, trl_fail(TRL_ETOOBIG,
                                        "the notification has %zu bytes and the buffer %zu; "
                                        "trl_topic_next takes one of any size",
                                        size, capacity));
    trl_notification_take(&node->core, 0, kept);
    if (peer_id)
        *peer_id = kept->public.peer_id;
    if (trl_unlikely(size > TRL_INLINE_MAX)) {
        status = trl_leave(node, (int)size);
        memcpy(payload, kept->payload, size);
        trl_freelist_discard(kept);
        return status;
    }
    if (size)
        memcpy(payload, kept->payload, size);
    trl_freelist_put(&node->core.freelist, kept);
    return trl_leave(node, (int)size);
}

int trl_topic_fd(trl_node *node, uint64_t topic)
{
    struct trl_topic *found = NULL;
    int status = node ? trl_enter(node) : trl_fail_null("the node");
    if (status)
        return status;
    status = trl_progress_start(node);
    if (!status)
        status = trl_topic_get(node->core.rma, topic, &found);
    return trl_leave(node, status ? status : trl_inbox_fd(&found->inbox));
}

int trl_notification_fd(trl_node *node)
{
    return trl_topic_fd(node, 0);
}
