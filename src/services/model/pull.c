/* SPDX-License-Identifier: Apache-2.0 */
/* An open pull: what it shows, its confirmation and its end. */
#include "services/model/puller.h"

#define LINGER TRL_SEC

static void stop_readings(struct trl_pull *pull, struct trl_error error)
{
    trl_list_each (reading, &pull->readings, struct trl_reading, entry)
        trl_reading_stop(reading, error);
}

void trl_pull_fail(struct trl_pull *pull, struct trl_error error)
{
    trl_outcome_fail(&pull->end, error);
    pull->state = TRL_PULL_IS_OVER;
    for (size_t i = 0; i < pull->rank_count; i++) {
        trl_rank_leave(&pull->ranks[i]);
        trl_ops_cancel(&pull->ranks[i].probe);
    }
    stop_readings(pull, error);
}

static void ask_to_confirm(struct trl_pull *pull, uint32_t flags)
{
    int64_t now = trl_now();
    pull->state = TRL_PULL_IS_CONFIRMING;
    pull->keeps = flags & TRL_PULL_KEEP;
    pull->linger_until = now + LINGER;
    for (size_t i = 0; i < pull->rank_count; i++) {
        pull->ranks[i].state = TRL_RANK_CONFIRMING;
        pull->ranks[i].talk.heard = now;
        trl_talk_say(&pull->ranks[i].talk, TRL_MODEL_CONFIRM, {&flags, sizeof(flags)});
    }
}

/* Whatever else has happened meanwhile, the op must tell what the destinations hold. */
static void on_committed(struct trl_job *job, struct trl_error error)
{
    struct trl_pull *pull = trl_container(job, struct trl_pull, commit);
    pull->uncommitted = false;
    pull->committed = !error.status;
    if (error.status) {
        free(pull->end.message);
        pull->end = (struct trl_outcome){0};
        trl_pull_fail(pull, error);
    } else if (pull->state == TRL_PULL_IS_COMMITTING) {
        ask_to_confirm(pull, pull->confirm_flags);
    }
    trl_pull_settle(pull);
}

static void start_commit(struct trl_pull *pull)
{
    pull->state = TRL_PULL_IS_COMMITTING;
    pull->commit = (struct trl_job){.run = trl_commits_run, .done = on_committed};
    int status = trl_job_start(pull->models, &pull->commit);
    if (status)
        trl_pull_fail(pull, TRL_ERROR_OF(status));
}

static void advance_confirmation(struct trl_pull *pull)
{
    for (size_t i = 0; i < pull->rank_count; i++)
        if (pull->ranks[i].state == TRL_RANK_CONFIRMING)
            return;
    if (pull->uncommitted) {
        start_commit(pull);
        return;
    }
    if (pull->keeps) {
        pull->state = TRL_PULL_IS_OPEN;
        trl_model_op_end(&pull->op, TRL_NO_ERROR);
        return;
    }
    trl_list_each (reading, &pull->readings, struct trl_reading, entry)
        if (trl_reading_is_followed(reading) && trl_now() < pull->linger_until)
            return;
    trl_pull_fail(pull, TRL_NO_ERROR);
}

void trl_pull_settle(struct trl_pull *pull)
{
    if (pull->state == TRL_PULL_IS_OPENING)
        trl_opening_advance(pull);
    else if (pull->state == TRL_PULL_IS_CONFIRMING)
        advance_confirmation(pull);
    trl_list_each (reading, &pull->readings, struct trl_reading, entry)
        trl_reading_settle(reading);
    if (pull->state == TRL_PULL_IS_OVER && pull->op.handle && !pull->commit.busy &&
        trl_list_empty(&pull->readings))
        trl_model_op_end(&pull->op, pull->committed ? TRL_NO_ERROR : trl_outcome_error(&pull->end));
}

static int check_open(const struct trl_pull *pull)
{
    if (pull->end.result.status)
        return trl_error_raise(trl_outcome_error(&pull->end));
    if (pull->state == TRL_PULL_IS_OPEN)
        return TRL_OK;
    return trl_fail(TRL_EINVAL, "the pull %s",
                    pull->state == TRL_PULL_IS_OVER ? "has been confirmed; open another"
                                                    : "is opening or confirming; wait for that op");
}

static int enter(struct trl_pull *pull)
{
    return pull ? trl_service_enter(&pull->models->service)
                : trl_fail(TRL_EINVAL, "the pull is NULL; open one with trl_pull_open");
}

int trl_pull_enter(struct trl_pull *pull)
{
    int status = enter(pull);
    if (!status && (status = check_open(pull)))
        trl_service_unlock(&pull->models->service, status);
    return status;
}

int trl_pull_catalog(struct trl_pull *pull, const struct trl_catalog **catalog)
{
    int status = enter(pull);
    if (status)
        return status;
    *catalog = pull->catalog;
    return trl_service_unlock(&pull->models->service, *catalog ? TRL_OK : check_open(pull));
}

int trl_pull_describe(trl_pull *pull, struct trl_pull_info *info)
{
    int status = trl_export_check(info, "trl_pull_info");
    if (!status)
        status = enter(pull);
    if (status)
        return status;
    if (pull->catalog)
        trl_export(info, info->struct_size, &pull->info, sizeof(pull->info));
    return trl_service_unlock(&pull->models->service, pull->catalog ? TRL_OK : check_open(pull));
}

int trl_pull_rank(trl_pull *pull, size_t index, struct trl_rank_info *out)
{
    const struct trl_catalog *catalog;
    int status = trl_export_check(out, "trl_rank_info");
    if (!status)
        status = trl_pull_catalog(pull, &catalog);
    if (status)
        return status;
    if (index >= pull->rank_count)
        return trl_fail(TRL_ERANGE, "the pull has %zu ranks, so none is number %zu",
                        pull->rank_count, index);
    const struct trl_rank *rank = &pull->ranks[index];
    struct trl_rank_info info = {
        .run = rank->offer.run, .about = rank->about.data, .about_size = rank->about.size};
    trl_export(out, out->struct_size, &info, sizeof(info));
    return TRL_OK;
}

int trl_pull_weight(trl_pull *pull, size_t index, struct trl_weight *out)
{
    const struct trl_catalog *catalog;
    int status = trl_export_check(out, "trl_weight");
    if (!status)
        status = trl_pull_catalog(pull, &catalog);
    if (status)
        return status;
    if (index >= catalog->weight_count)
        return trl_fail(TRL_ERANGE, "the model has %zu weights, so none is number %zu",
                        catalog->weight_count, index);
    const struct trl_wire_shard *shard = catalog->weights[index].shard;
    struct trl_weight weight = {.kind = shard->kind,
                                .name = trl_shard_name(shard),
                                .name_size = shard->name_size,
                                .dtype = trl_shard_dtype(shard),
                                .bits = shard->bits,
                                .ndim = shard->ndim,
                                .shape = shard->dims,
                                .size = shard->size,
                                .same_as = catalog->weights[index].same_as};
    trl_export(out, out->struct_size, &weight, sizeof(weight));
    return TRL_OK;
}

int trl_pull_find(trl_pull *pull, uint32_t kind, const char *name, size_t size)
{
    const struct trl_catalog *catalog;
    int status = name ? trl_pull_catalog(pull, &catalog) : trl_fail_null("the name");
    if (status)
        return status;
    size = size ? size : strlen(name);
    int index = trl_catalog_find(catalog, kind, name, size);
    return index >= 0
               ? index
               : trl_fail(TRL_ERANGE, "'%s' is not published", trl_words_of_name(name, size).text);
}

static int confirm(struct trl_pull *pull, uint32_t flags, const struct trl_op_opts *opts,
                   trl_op **op)
{
    if (flags & ~(uint32_t)(TRL_PULL_APPLIED | TRL_PULL_KEEP))
        return trl_fail(TRL_EINVAL, "unknown confirmation flags %#x", flags);
    trl_list_each (reading, &pull->readings, struct trl_reading, entry)
        if (reading->op.handle && (reading->commit || !(flags & TRL_PULL_KEEP)))
            return trl_fail(TRL_EINVAL, "a read of the pull is still running; wait for it first");
    if (pull->read_status)
        return trl_fail(pull->read_status,
                        "a read of the pull has failed, so the destinations stay as they are; "
                        "open another");
    int status = trl_model_op_begin(pull->models, &pull->op, opts, 0, op);
    if (status)
        return status;
    pull->committed = false;
    pull->confirm_flags = flags;
    /* The ranks must not count this worker before its destinations have the version. */
    ask_to_confirm(pull, pull->uncommitted ? TRL_PULL_KEEP : flags);
    return TRL_OK;
}

int trl_pull_confirm(trl_pull *pull, uint32_t flags, const struct trl_op_opts *opts, trl_op **op)
{
    int status = trl_pull_enter(pull);
    return status ? status
                  : trl_service_unlock(&pull->models->service, confirm(pull, flags, opts, op));
}

static void tick(struct trl_pull *pull, int64_t now)
{
    if (pull->state == TRL_PULL_IS_OPENING) {
        trl_opening_tick(pull, now);
        return;
    }
    for (size_t i = 0; i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        int status = rank->state == TRL_RANK_CONFIRMING ? trl_talk_check(&rank->talk, now) : TRL_OK;
        if (status)
            trl_pull_fail(pull, TRL_ERROR_OF(status));
        trl_rank_renew(rank, now);
    }
    trl_list_each (reading, &pull->readings, struct trl_reading, entry)
        trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
            trl_feed_tick(feed, now);
}

bool trl_puller_tick(struct trl_models *models)
{
    int64_t now = trl_now();
    bool active = false;
    trl_list_each (pull, &models->pulls, struct trl_pull, entry) {
        tick(pull, now);
        trl_pull_settle(pull);
        active |= pull->state != TRL_PULL_IS_OVER;
    }
    return active;
}

void trl_puller_stop(struct trl_models *models, struct trl_error error)
{
    trl_list_each (pull, &models->pulls, struct trl_pull, entry) {
        trl_pull_fail(pull, error);
        trl_pull_settle(pull);
    }
}

static bool is_idle(const struct trl_pull *pull)
{
    for (size_t i = 0; i < pull->rank_count; i++)
        if (pull->ranks[i].probe.pending)
            return false;
    return !pull->merge.busy && !pull->commit.busy && trl_list_empty(&pull->readings);
}

void trl_pull_close(trl_pull *pull)
{
    if (!pull || enter(pull))
        return;
    struct trl_models *models = pull->models;
    trl_pull_fail(pull, TRL_ERROR(TRL_ECANCELLED, "the pull was closed"));
    trl_pull_settle(pull);
    while (!is_idle(pull))
        trl_service_wait(&models->service, &models->service.changed, TRL_NEVER);
    for (size_t i = 0; i < pull->rank_count; i++) {
        free(pull->ranks[i].tickets);
        free(pull->ranks[i].manifest.data);
    }
    if (pull->catalog)
        pull->catalog->pulls--;
    struct trl_list commits;
    trl_list_init(&commits);
    trl_list_splice(&commits, &pull->commits);
    trl_list_remove(&pull->entry);
    free(pull->end.message);
    free(pull->conflicts);
    free(pull->name);
    free(pull);
    trl_models_unref(models);
    trl_commits_free(&commits);
}
