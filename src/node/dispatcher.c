/* SPDX-License-Identifier: Apache-2.0 */
/* Queues the events that wait for a service: peers' first messages, and signals to its ops. */
#include "node/core.h"

static struct trl_dispatcher *find(struct trl_core *core, uint64_t channel_id)
{
    trl_list_each (dispatcher, &core->services, struct trl_dispatcher, entry)
        if (dispatcher->channel_id == channel_id && !dispatcher->detached)
            return dispatcher;
    return NULL;
}

int trl_dispatcher_new(struct trl_core *core, uint64_t channel_id,
                       const struct trl_dispatcher_hooks *hooks, void *context,
                       struct trl_dispatcher **out)
{
    if (find(core, channel_id))
        return trl_fail(TRL_EINVAL, "the node has this service open already; share its handle");
    struct trl_dispatcher *dispatcher = malloc(sizeof(*dispatcher));
    if (!dispatcher)
        return trl_fail_memory();
    *dispatcher = (struct trl_dispatcher){
        .core = core, .channel_id = channel_id, .hooks = hooks, .context = context};
    int status = trl_queue_new(core, &dispatcher->queue);
    if (status) {
        free(dispatcher);
        return status;
    }
    dispatcher->queue->of_service = true;
    trl_list_init(&dispatcher->incoming);
    trl_list_init(&dispatcher->ops);
    trl_list_init(&dispatcher->signalled);
    trl_list_append(&core->services, &dispatcher->entry);
    core->service_mask |= trl_bit(channel_id % 64);
    trl_list_each (peer, &core->peers, struct trl_peer, entry) {
        struct trl_channel *channel = trl_map_get(&peer->tag->channel_ids, channel_id);
        if (channel && !channel->open)
            trl_services_call(channel);
    }
    *out = dispatcher;
    return TRL_OK;
}

void trl_dispatcher_free(struct trl_dispatcher *dispatcher)
{
    trl_list_each (channel, &dispatcher->incoming, struct trl_channel, service_entry)
        trl_list_remove(&channel->service_entry);
    trl_queue_drop(dispatcher->queue);
    trl_list_remove(&dispatcher->entry);
    dispatcher->core->service_mask &= ~trl_bit(dispatcher->channel_id % 64);
    free(dispatcher);
}

void trl_services_call(struct trl_channel *channel)
{
    struct trl_core *core = channel->peer->core;
    struct trl_dispatcher *dispatcher = find(core, channel->id);
    if (dispatcher) {
        trl_list_move(&dispatcher->incoming, &channel->service_entry);
        core->service_due = true;
    }
}

void trl_services_stop(struct trl_core *core)
{
    trl_list_each (dispatcher, &core->services, struct trl_dispatcher, entry)
        trl_list_each (op, &dispatcher->ops, struct trl_op, peer_entry)
            trl_op_fail(op, TRL_ESTOPPED, "the node has stopped");
}

void trl_dispatcher_signal(struct trl_op *op)
{
    if (trl_list_empty(&op->entry))
        trl_list_append(&trl_container(op, struct trl_dispatcher_op, op)->dispatcher->signalled,
                        &op->entry);
    op->core->service_due = true;
}

static bool withdraw(struct trl_op *op, bool force)
{
    (void)force;
    trl_timer_unset(&op->core->ctx.timers, &op->timer); /* there is nothing to force */
    trl_dispatcher_signal(op);
    return true;
}

static void release(struct trl_op *op)
{
    (void)op;
}

const struct trl_op_class trl_dispatcher_op_class = {.type = TRL_OP_SERVICE,
                                                     .size = sizeof(struct trl_dispatcher_op),
                                                     .resume = trl_dispatcher_signal,
                                                     .withdraw = withdraw,
                                                     .release = release};
