/* SPDX-License-Identifier: Apache-2.0 */
/* A read of slices. A plain one is posted whole, and says nothing to the ranks. */
#include "services/model/puller.h"

void trl_reading_stop(struct trl_reading *reading, struct trl_error error)
{
    if (reading->op.handle)
        trl_outcome_fail(&reading->outcome, error);
    if (reading->op.handle && reading->commit && !reading->pull->read_status)
        reading->pull->read_status = error.status;
    if (reading->stopped)
        return;
    reading->stopped = true;
    trl_ops_cancel(&reading->reads);
    trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
        trl_feed_stop(feed);
    trl_loan_end(&reading->loan);
}

bool trl_reading_is_followed(const struct trl_reading *reading)
{
    trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
        if (!trl_list_empty(&feed->followers))
            return true;
    return false;
}

static bool is_complete(const struct trl_reading *reading)
{
    trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
        if (feed->have < feed->pieces)
            return false;
    return !reading->reads.pending;
}

static bool is_idle(const struct trl_reading *reading)
{
    trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
        if (!trl_feed_is_idle(feed))
            return false;
    return !reading->reads.pending && !reading->loan.revokes.pending;
}

void trl_reading_settle(struct trl_reading *reading)
{
    struct trl_service *service = &reading->pull->models->service;
    if (!reading->stopped && reading->op.handle && is_complete(reading)) {
        if (reading->flags & TRL_PULL_SHARE)
            trl_service_op_end(&reading->op, &reading->outcome);
        else
            trl_reading_stop(reading, TRL_NO_ERROR);
    }
    if (!reading->stopped || !is_idle(reading))
        return;
    trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
        trl_feed_free(feed);
    trl_regions_drop(service->node, reading->schedule.regions);
    if (reading->op.handle)
        trl_service_op_end(&reading->op, &reading->outcome);
    trl_list_remove(&reading->entry);
    trl_schedule_free(&reading->schedule);
    free(reading);
    pthread_cond_broadcast(&service->changed);
}

static void on_read(struct trl_op_set *set, const struct trl_result *result, struct trl_error error)
{
    struct trl_reading *reading = trl_container(set, struct trl_reading, reads);
    reading->pull->info.bytes_from_ranks += result->size;
    reading->outcome.result.size = result->size;
    reading->outcome.result.rails = result->rails;
    reading->outcome.result.flags = result->flags;
    trl_reading_stop(reading, error);
    trl_pull_settle(reading->pull);
}

static void on_revoked(struct trl_op_set *set, const struct trl_result *result,
                       struct trl_error error)
{
    (void)result;
    (void)error;
    trl_pull_settle(trl_container(set, struct trl_reading, loan.revokes)->pull);
}

static void on_signal(struct trl_service_op *op, struct trl_error error)
{
    struct trl_reading *reading = trl_container(op, struct trl_reading, op);
    trl_reading_stop(reading, error);
    trl_pull_settle(reading->pull);
}

static bool goes_by_digests(const struct trl_reading *reading)
{
    return reading->flags & (TRL_PULL_SHARE | TRL_PULL_RESUME) || reading->compares;
}

static int start(struct trl_reading *reading)
{
    struct trl_pull *pull = reading->pull;
    int status = TRL_OK;
    for (size_t i = 0; !status && i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        struct trl_runs runs = reading->schedule.streams[i];
        struct trl_ends route = {trl_talk_peer(&rank->talk), rank->tickets,
                                 reading->schedule.regions.at, reading->op_flags};
        if (runs.count && goes_by_digests(reading))
            status = trl_feed_start(reading, rank, runs);
        else if (runs.count)
            status =
                trl_runs_post(&runs, (struct trl_stretch){0, runs.bytes}, route, &reading->reads);
    }
    return status;
}

static int check_limits(const struct trl_reading *reading)
{
    bool over =
        reading->flags & TRL_PULL_SHARE && reading->schedule.regions.count > TRL_MODEL_REGIONS_MAX;
    for (size_t i = 0; goes_by_digests(reading) && i < reading->pull->rank_count; i++)
        over |= reading->schedule.streams[i].count > TRL_STREAM_RUNS_MAX;
    return over ? trl_fail(TRL_ELIMIT,
                           "a read that shares, resumes or compares has at most %u runs from a "
                           "rank, in %u regions; read the slices in parts",
                           TRL_STREAM_RUNS_MAX, TRL_MODEL_REGIONS_MAX)
                : TRL_OK;
}

/* Takes the reading, if it succeeds. */
static int launch(struct trl_reading *reading, const struct trl_op_opts *opts, trl_op **op)
{
    struct trl_pull *pull = reading->pull;
    struct trl_models *models = pull->models;
    /* One that resumes may be given memory that is read-only because it is right. */
    bool writes = !reading->compares && !(reading->flags & TRL_PULL_RESUME);
    int status = trl_pull_enter(pull);
    if (status)
        return status;
    status = trl_regions_hold(models->service.node, reading->schedule.regions, writes);
    if (!status && (status = trl_model_op_begin(models, &reading->op, opts, TRL_OP_CHECKSUM, op)))
        trl_regions_drop(models->service.node, reading->schedule.regions);
    if (status)
        return trl_service_unlock(&models->service, status);
    reading->op_flags = opts ? opts->flags : 0;
    trl_list_append(&pull->readings, &reading->entry);
    if (reading->commit)
        trl_commit_add(pull, reading->commit);
    status = start(reading);
    if (status)
        trl_reading_stop(reading, TRL_ERROR_OF(status));
    trl_pull_settle(pull);
    return trl_service_unlock(&models->service, TRL_OK);
}

static int schedule(struct trl_reading *reading, const struct trl_slice *slices, size_t count,
                    uint64_t turn)
{
    trl_schedule_free(&reading->schedule);
    return trl_schedule_make(reading->pull->catalog, slices, count,
                             goes_by_digests(reading) ? TRL_PLAN_STREAM : TRL_PLAN_READ, turn,
                             &reading->schedule);
}

static int divert_to_second_copy(struct trl_reading *reading, const struct trl_slice *slices,
                                 size_t count, uint64_t turn)
{
    struct trl_slice *diverted = calloc(count + 1, sizeof(*diverted));
    int status = diverted ? trl_commit_make(reading, slices, count, diverted) : trl_fail_memory();
    if (!status)
        status = schedule(reading, diverted, count, turn);
    free(diverted);
    return status;
}

static int post(trl_pull *pull, const struct trl_slice *slices, size_t count, uint32_t flags,
                bool compares, const struct trl_op_opts *opts, trl_op **op)
{
    int status =
        count && !slices ? trl_fail(TRL_EINVAL, "the slices are NULL") : trl_pull_enter(pull);
    if (status)
        return status;
    /* Sharers must all choose alike among replicas. */
    uint64_t turn = flags & TRL_PULL_SHARE ? 0 : pull->turn++;
    trl_service_unlock(&pull->models->service, TRL_OK);
    struct trl_reading *reading = malloc(sizeof(*reading));
    if (!reading)
        return trl_fail_memory();
    *reading = (struct trl_reading){.pull = pull,
                                    .op.signal = on_signal,
                                    .flags = flags,
                                    .compares = compares,
                                    .reads = {.models = pull->models, .done = on_read},
                                    .loan.revokes = {.models = pull->models, .done = on_revoked}};
    trl_list_init(&reading->feeds);
    bool atomic = !compares && !(flags & (TRL_PULL_IN_PLACE | TRL_PULL_RESUME));
    status = schedule(reading, slices, count, turn);
    if (!status)
        status = trl_replicas_check(pull, slices, count);
    if (!status && atomic && reading->schedule.all.count)
        status = divert_to_second_copy(reading, slices, count, turn);
    if (!status)
        status = check_limits(reading);
    if (!status)
        status = launch(reading, opts, op);
    if (!status)
        return TRL_OK;
    struct trl_error error = TRL_ERROR_OF(status);
    trl_commit_free(reading->commit);
    trl_schedule_free(&reading->schedule);
    free(reading);
    return trl_error_raise(error);
}

int trl_pull_read(trl_pull *pull, const struct trl_slice *slices, size_t count, uint32_t flags,
                  const struct trl_op_opts *opts, trl_op **op)
{
    if (flags & ~(uint32_t)(TRL_PULL_SHARE | TRL_PULL_RESUME | TRL_PULL_IN_PLACE))
        return trl_fail(TRL_EINVAL, "unknown read flags %#x", flags);
    return post(pull, slices, count, flags, false, opts, op);
}

int trl_pull_compare(trl_pull *pull, const struct trl_slice *slices, size_t count,
                     const struct trl_op_opts *opts, trl_op **op)
{
    return post(pull, slices, count, 0, true, opts, op);
}

int trl_pull_covers(trl_pull *pull, const struct trl_slice *slices, size_t count)
{
    const struct trl_catalog *catalog;
    struct trl_schedule schedule;
    int status = count && !slices ? trl_fail_null("the slices") : trl_pull_catalog(pull, &catalog);
    if (status)
        return status;
    status = trl_schedule_make(catalog, slices, count, TRL_PLAN_COVER, 0, &schedule);
    trl_schedule_free(&schedule);
    return status ? status : trl_replicas_check(pull, slices, count);
}
