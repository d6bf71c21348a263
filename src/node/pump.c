/* SPDX-License-Identifier: Apache-2.0 */
/* Hands services their events, on whichever thread drives the node. */
#include "node/node.h"

/* After this many events the rails are polled again, so that a busy service cannot starve them. */
#define EVENTS_PER_PUMP 64

struct event {
    enum {
        NOTHING,
        ENDED,
        INCOMING,
        SIGNAL
    } kind;
    uint64_t id;
    struct trl_result result;
};

/* The nodes whose services this thread is running, innermost first. */
struct pump {
    const struct trl_node *node;
    const struct pump *outer;
};
static _Thread_local const struct pump *own_pumps;

static bool has_events(const struct trl_dispatcher *dispatcher)
{
    return !dispatcher->detached &&
           (!trl_list_empty(&dispatcher->queue->inbox.items) ||
            !trl_list_empty(&dispatcher->incoming) || !trl_list_empty(&dispatcher->signalled));
}

static void take_event(struct trl_dispatcher *dispatcher, struct event *event)
{
    struct trl_op *op = trl_list_first(&dispatcher->signalled, struct trl_op, entry);
    struct trl_channel *channel =
        trl_list_first(&dispatcher->incoming, struct trl_channel, service_entry);
    /* Signals take turns with results, so that neither a flood nor a long copy hides the other. */
    if (op && (event->kind != SIGNAL || trl_list_empty(&dispatcher->queue->inbox.items))) {
        trl_list_remove(&op->entry);
        trl_op_result(op, &event->result);
        event->kind = SIGNAL;
        event->id = trl_container(op, struct trl_dispatcher_op, op)->id;
    } else if (channel) {
        trl_list_remove(&channel->service_entry);
        event->kind = INCOMING;
        event->id = channel->peer->conn.id;
        dispatcher->sender = channel->peer;
        dispatcher->sender->refs++;
    } else {
        trl_queue_take(dispatcher->queue, &event->result, 1);
        event->kind = ENDED;
    }
}

static void pump(struct trl_node *node, struct trl_dispatcher *dispatcher)
{
    const struct trl_dispatcher_hooks *hooks = dispatcher->hooks;
    struct event event = {.kind = NOTHING};
    dispatcher->pumping = true;
    for (int i = 0; (i < EVENTS_PER_PUMP || node->halted) && has_events(dispatcher); i++) {
        take_event(dispatcher, &event);
        int status = TRL_OK;
        trl_unlock(node);
        if (event.kind == ENDED)
            hooks->ended(dispatcher->context, &event.result);
        else if (event.kind == INCOMING)
            status = hooks->incoming(dispatcher->context, event.id);
        else
            hooks->signal(dispatcher->context, event.id, event.result.status);
        trl_lock(node);
        /* The waiting frames would never be reported again, so the connection must end. */
        if (status == TRL_ENOMEM)
            trl_conn_fail_memory(&dispatcher->sender->conn);
        if (dispatcher->sender)
            trl_peer_unref(dispatcher->sender);
        dispatcher->sender = NULL;
    }
    dispatcher->pumping = false;
    node->core.service_due |= has_events(dispatcher);
    if (dispatcher->detached)
        trl_futex_cond_broadcast(&node->pumped);
}

void trl_services_pump(struct trl_node *node)
{
    struct trl_list *services = &node->core.services;
    node->core.service_due = false;
    node->refs++;
    node->pumps++;
    struct pump self = {node, own_pumps};
    own_pumps = &self;
    /* A service stays on the list while it is pumped, but the next one may go. */
    for (struct trl_list *at = services->next; at != services; at = at->next) {
        struct trl_dispatcher *dispatcher = trl_container(at, struct trl_dispatcher, entry);
        if (!dispatcher->pumping && has_events(dispatcher))
            pump(node, dispatcher);
    }
    own_pumps = self.outer;
    node->pumps--;
    node->refs--;
    if (node->halted)
        trl_futex_cond_broadcast(&node->changed);
}

bool trl_others_pump(const struct trl_node *node)
{
    unsigned own = 0;
    for (const struct pump *each = own_pumps; each; each = each->outer)
        own += each->node == node;
    return node->pumps > own;
}

int trl_dispatcher_open(trl_node *node, uint64_t channel_id,
                        const struct trl_dispatcher_hooks *hooks, void *context,
                        struct trl_dispatcher **out)
{
    int status = trl_enter(node);
    if (status)
        return status;
    status = trl_progress_start(node);
    if (!status)
        status = trl_dispatcher_new(&node->core, channel_id, hooks, context, out);
    return trl_leave_with_handle(node, status);
}

void trl_dispatcher_close(struct trl_dispatcher *dispatcher)
{
    struct trl_node *node = trl_node_of(dispatcher->core);
    trl_lock(node);
    dispatcher->detached = true;
    while (dispatcher->pumping)
        trl_futex_cond_wait(node, &node->pumped, TRL_NEVER);
    trl_dispatcher_free(dispatcher);
    trl_leave_released(node);
}
