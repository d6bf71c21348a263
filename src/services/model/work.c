/* SPDX-License-Identifier: Apache-2.0 */
/* What the service waits for: jobs on its thread, sets of the node's ops, and time. */
#include "services/model/models.h"

#define TICK (50 * TRL_MSEC)

static void settle(struct trl_models *models)
{
    models->pending--;
    pthread_cond_broadcast(&models->service.changed);
}

bool trl_job_run_next(struct trl_models *models)
{
    struct trl_job *job = trl_list_first(&models->jobs, struct trl_job, entry);
    if (!job)
        return false;
    trl_list_remove(&job->entry);
    trl_service_unlock(&models->service, TRL_OK);
    int status = job->run(job);
    struct trl_error error = TRL_ERROR_OF(status);
    trl_service_lock(&models->service);
    job->busy = false;
    job->done(job, error);
    settle(models);
    return true;
}

static void *run_jobs(void *context)
{
    struct trl_models *models = context;
    trl_service_lock(&models->service);
    while (!models->thread_ends)
        if (!trl_job_run_next(models))
            trl_service_wait(&models->service, &models->work, TRL_NEVER);
    trl_service_unlock(&models->service, TRL_OK);
    return NULL;
}

int trl_job_start(struct trl_models *models, struct trl_job *job)
{
    if (models->service.closing)
        return trl_fail(TRL_ESTOPPED, "the model exchange has closed");
    int status = models->has_thread
                     ? TRL_OK
                     : trl_thread_start(&models->thread, "trl-model", run_jobs, models);
    if (status)
        return status;
    models->has_thread = job->busy = true;
    models->pending++;
    trl_list_append(&models->jobs, &job->entry);
    pthread_cond_signal(&models->work);
    return TRL_OK;
}

void trl_jobs_stop(struct trl_models *models)
{
    if (!models->has_thread)
        return;
    models->thread_ends = true;
    pthread_cond_signal(&models->work);
    trl_service_unlock(&models->service, TRL_OK);
    pthread_join(models->thread, NULL);
    trl_service_lock(&models->service);
}

void trl_ops_cancel(struct trl_op_set *set)
{
    for (size_t i = 0; i < set->count; i++)
        trl_op_cancel(set->ops[i]);
}

static void on_op_ended(struct trl_event *event, const struct trl_result *result,
                        struct trl_error error)
{
    struct trl_op_set *set = trl_container(event, struct trl_op_set, event);
    struct trl_models *models = set->models;
    set->outcome.result.size += error.status ? 0 : result->size;
    set->outcome.result.rails |= result->rails;
    set->outcome.result.flags |= result->flags & TRL_RESULT_STAGED;
    if (trl_outcome_fail(&set->outcome, error))
        trl_ops_cancel(set);
    if (--set->pending)
        return;
    struct trl_outcome outcome = set->outcome;
    for (size_t i = 0; i < set->count; i++)
        trl_op_release(set->ops[i]);
    free(set->ops);
    *set = (struct trl_op_set){.models = models, .done = set->done};
    set->done(set, &outcome.result, trl_outcome_error(&outcome));
    free(outcome.message);
    settle(models);
}

int trl_ops_prepare(struct trl_op_set *set, uint32_t flags, struct trl_op_opts *opts)
{
    set->event.fire = on_op_ended;
    *opts = TRL_INIT(trl_op_opts, .flags = flags, .queue = set->models->service.dispatcher->queue,
                     .user = &set->event);
    return trl_array_grow(&set->ops, set->count, &set->capacity, sizeof(trl_op *));
}

int trl_ops_posted(struct trl_op_set *set, int status)
{
    if (!status) {
        set->count++;
        set->models->pending += !set->pending++;
    } else if (!set->count) {
        free(set->ops);
        set->ops = NULL;
        set->capacity = 0;
    }
    return status;
}

/* It fails only once the node or the service has stopped, or without memory. */
void trl_ticker_arm(struct trl_models *models)
{
    if (!models->ticker.handle)
        trl_service_op_begin(&models->service, &models->ticker,
                             &TRL_INIT(trl_op_opts, .timeout_ns = TICK), NULL, NULL);
}

int trl_model_op_begin(struct trl_models *models, struct trl_service_op *op,
                       const struct trl_op_opts *given, uint32_t allowed, trl_op **handle)
{
    struct trl_op_opts opts;
    int status = trl_import(trl_op_opts, &opts, given);
    if (status)
        return status;
    if (opts.flags & ~allowed)
        return trl_fail(TRL_EINVAL, "this op of the model exchange does not take the flags %#x",
                        opts.flags & ~allowed);
    opts.timeout_ns = opts.timeout_ns ? opts.timeout_ns : TRL_FOREVER;
    return trl_service_op_begin(&models->service, op, &opts, NULL, handle);
}

void trl_model_op_end(struct trl_service_op *op, struct trl_error error)
{
    struct trl_outcome outcome = {0};
    trl_outcome_fail(&outcome, error);
    trl_service_op_end(op, &outcome);
}
