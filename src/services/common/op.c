/* SPDX-License-Identifier: Apache-2.0 */
/* The ops that a service hands to its users, and ends itself. */
#include "base/os.h"
#include "services/common/service.h"

/* Under the node's lock. */
static int new_op(struct trl_service_op *op, const struct trl_op_opts *opts, trl_region *region)
{
    struct trl_service *service = op->service;
    struct trl_core *core = &service->node->core;
    struct trl_view nothing = {core->memory.anywhere, NULL, 0};
    op->id = ++core->last_service_op;
    int status = trl_core_check(core);
    if (!status && region)
        status = trl_region_check(region, &core->memory, false);
    if (!status)
        status = trl_map_put(&service->op_ids, op->id, op);
    if (status)
        return status;
    status = trl_op_new(core, NULL, &trl_dispatcher_op_class, opts, region,
                        region ? &region->view : &nothing, &op->handle);
    if (status)
        trl_map_remove(&service->op_ids, op->id);
    return status;
}

int trl_service_op_begin(struct trl_service *service, struct trl_service_op *op,
                         const struct trl_op_opts *opts, trl_region *region, trl_op **handle)
{
    if (service->closing)
        return trl_fail(TRL_ESTOPPED, "the service has closed");
    op->service = service;
    trl_lock(service->node);
    int status = new_op(op, opts, region);
    if (status)
        return trl_leave(service->node, status);
    struct trl_dispatcher_op *own = trl_container(op->handle, struct trl_dispatcher_op, op);
    own->dispatcher = service->dispatcher;
    own->id = op->id;
    op->deadline = trl_until(own->op.began, own->op.timeout);
    op->awaits_stream = own->op.mark;
    trl_list_append(&service->dispatcher->ops, &own->op.peer_entry);
    trl_list_append(&service->ops, &op->entry);
    trl_op_launched(op->handle, handle);
    return handle ? trl_leave_with_handle(service->node, TRL_OK) : trl_leave(service->node, TRL_OK);
}

void trl_service_op_end(struct trl_service_op *op, struct trl_outcome *outcome)
{
    struct trl_service *service = op->service;
    const struct trl_result *result = &outcome->result;
    struct trl_op *handle = op->handle;
    op->handle = NULL;
    trl_map_remove(&service->op_ids, op->id);
    trl_list_remove(&op->entry);
    pthread_cond_broadcast(&service->changed);

    trl_lock(service->node);
    trl_op_clear_status(handle);
    if (result->status)
        trl_op_set_status(handle, result->status, trl_outcome_error(outcome).message);
    handle->size = result->size;
    handle->rails = result->rails;
    handle->staged = result->flags & TRL_RESULT_STAGED;
    handle->touched = result->flags & TRL_RESULT_REMOTE_TOUCHED;
    trl_op_end(handle);
    trl_leave(service->node, result->status);
    free(outcome->message);
    outcome->message = NULL;
}

void trl_service_op_wake(const struct trl_service_op *op)
{
    trl_lock(op->service->node);
    trl_dispatcher_signal(op->handle);
    trl_leave(op->service->node, TRL_OK);
}

int64_t trl_service_op_time_left(const struct trl_service_op *op)
{
    if (op->deadline == TRL_NEVER)
        return TRL_FOREVER;
    int64_t left = op->deadline - trl_now();
    return left > 0 ? left : 1;
}

bool trl_service_op_lost_region(const struct trl_service_op *op)
{
    trl_lock(op->service->node);
    bool lost = op->handle->lost_region;
    trl_unlock(op->service->node);
    return lost;
}

bool trl_outcome_fail(struct trl_outcome *outcome, struct trl_error error)
{
    if (!error.status || outcome->result.status)
        return false;
    outcome->result.status = error.status;
    outcome->message = strdup(error.message);
    return true;
}

struct trl_error trl_outcome_error(const struct trl_outcome *outcome)
{
    int status = outcome->result.status;
    if (!status)
        return TRL_NO_ERROR;
    return TRL_ERROR(status, outcome->message ? outcome->message : trl_status_name(status));
}
