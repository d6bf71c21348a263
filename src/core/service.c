/* SPDX-License-Identifier: Apache-2.0 */
#include "core/service.h"

static struct trl_service *find(struct trl_core *core, uint64_t channel_id)
{
    trl_list_each (service, &core->services, struct trl_service, entry)
        if (service->channel_id == channel_id && !service->detached)
            return service;
    return NULL;
}

int trl_service_new(struct trl_core *core, uint64_t channel_id, struct trl_service **out)
{
    if (find(core, channel_id))
        return trl_fail(TRL_EINVAL, "the node has this service open already; share its handle");
    struct trl_service *service = malloc(sizeof(*service));
    if (!service)
        return trl_fail_memory();
    *service = (struct trl_service){.core = core, .channel_id = channel_id};
    int status = trl_queue_new(core, &service->queue);
    if (status) {
        free(service);
        return status;
    }
    service->queue->pumped = true;
    trl_list_init(&service->callers);
    trl_list_init(&service->tasks);
    trl_list_init(&service->signalled);
    trl_list_append(&core->services, &service->entry);
    trl_list_each (peer, &core->peers, struct trl_peer, entry) {
        struct trl_channel *channel = trl_map_get(&peer->channel_ids, channel_id);
        if (channel)
            trl_services_call(channel);
    }
    *out = service;
    return TRL_OK;
}

void trl_service_free(struct trl_service *service)
{
    trl_list_each (channel, &service->callers, struct trl_channel, stalled)
        trl_list_remove(&channel->stalled);
    trl_queue_drop(service->queue);
    trl_list_remove(&service->entry);
    free(service);
}

void trl_services_call(struct trl_channel *channel)
{
    struct trl_core *core = channel->peer->core;
    struct trl_service *service = channel->open ? NULL : find(core, channel->id);
    if (service) {
        trl_list_move(&service->callers, &channel->stalled);
        core->due = true;
    }
}

void trl_services_stop(struct trl_core *core)
{
    trl_list_each (service, &core->services, struct trl_service, entry)
        trl_list_each (task, &service->tasks, struct trl_op, peer_entry)
            trl_op_fail(task, trl_core_check(core));
}

void trl_task_signal(struct trl_op *task)
{
    if (trl_list_empty(&task->entry))
        trl_list_append(&task->service->signalled, &task->entry);
    task->core->due = true;
}
