/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Opens a pull. Each rank first offers its newest version. If those differ, the ranks that are
 * ahead are asked for the lowest of them. If one has passed that, the others are asked for what it
 * has instead, and so on upwards until all hold the same.
 */
#include <inttypes.h>
#include <stdio.h>

#include "services/model/puller.h"

/* A pull's first renewal may wait for the next tick if its offers are this fresh. */
#define FRESH (20 * TRL_MSEC)

static void fail_with(struct trl_pull *pull, int status)
{
    if (status)
        trl_pull_fail(pull, TRL_ERROR_OF(status));
}

static void send_request(struct trl_rank *rank)
{
    rank->state = TRL_RANK_ASKED;
    rank->talk.heard = trl_now();
    rank->renew_at = rank->talk.heard + FRESH;
    trl_talk_say(&rank->talk, TRL_MODEL_OPEN, {&rank->request, sizeof(rank->request)},
                 {rank->pull->name, strlen(rank->pull->name)});
}

/* A node with no model exchange would leave a request unanswered, so a notification asks first. */
static int probe(struct trl_rank *rank)
{
    struct trl_op_opts opts;
    int status = trl_ops_prepare(&rank->probe, 0, &opts);
    opts.topic = TRL_TOPIC_PROBE;
    opts.timeout_ns = TRL_FOREVER;
    if (!status)
        status = trl_notify(trl_talk_peer(&rank->talk), &(uint8_t){TRL_SERVICE_MODEL % 64}, 1,
                            &opts, rank->probe.ops);
    return trl_ops_posted(&rank->probe, status);
}

static void on_probed(struct trl_op_set *set, const struct trl_result *result,
                      struct trl_error error)
{
    struct trl_rank *rank = trl_container(set, struct trl_rank, probe);
    struct trl_session *session = rank->talk.exchange.session;
    (void)result;
    if (session && error.status == TRL_ENOMETHOD) {
        rank->state = TRL_RANK_ABSENT;
        snprintf(rank->pull->reason, TRL_ERROR_MAX, "%s has published nothing",
                 session->peer->conn.name);
    } else if (session && !error.status) {
        struct trl_contact *contact = trl_contact_of(session, true);
        if (contact)
            contact->serves = true;
        send_request(rank);
    } else if (session) {
        trl_pull_fail(rank->pull, error);
    }
    trl_pull_settle(rank->pull);
}

void trl_rank_leave(struct trl_rank *rank)
{
    trl_replicas_forget(rank);
    if (rank->state < TRL_RANK_ASKED) /* it knows of no exchange, and may never read a frame */
        trl_exchange_remove(&rank->talk.exchange);
    trl_talk_leave(&rank->talk, TRL_NO_ERROR);
}

/* Lets go of what the rank has offered, and sends its request in a new exchange. */
static int ask(struct trl_rank *rank)
{
    struct trl_session *session;
    trl_rank_leave(rank);
    free(rank->manifest.data);
    rank->manifest = (struct trl_bytes){0};
    rank->fetching = false;
    int status = trl_session_get(&rank->pull->models->service, rank->peer_id, &session);
    if (!status)
        status = trl_talk_begin(&rank->talk, session);
    if (status)
        return status;
    const struct trl_contact *contact = trl_contact_of(session, false);
    rank->state = TRL_RANK_PROBED;
    if (rank->probe.pending)
        return TRL_OK;
    if (!contact || !contact->serves)
        return probe(rank);
    send_request(rank);
    return TRL_OK;
}

static int ask_all(struct trl_pull *pull)
{
    int status = TRL_OK;
    pull->aligning = pull->backs_off = false;
    for (size_t i = 0; !status && i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        rank->request = pull->request;
        rank->request.run = rank->given_run;
        rank->request.flags |= rank->given_run ? TRL_OPEN_WAIVED : 0;
        status = ask(rank);
    }
    return status;
}

/* The least version that the caller takes from this rank. */
static uint64_t floor_of(const struct trl_rank *rank)
{
    return rank->given_run && rank->given_run != rank->offer.run ? 0 : rank->pull->request.least;
}

static int align(struct trl_pull *pull, uint64_t target)
{
    int status = TRL_OK;
    pull->aligning = true;
    for (size_t i = 0; i < pull->rank_count; i++)
        target = trl_max(target, floor_of(&pull->ranks[i]));
    for (size_t i = 0; !status && i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        if (rank->offer.version == target)
            continue;
        /* A rank that goes back meanwhile answers at once, rather than wait for the old number. */
        rank->request.flags = TRL_OPEN_OLDEST | TRL_OPEN_WAIVED;
        rank->request.run = rank->offer.run;
        rank->request.least = target;
        status = ask(rank);
    }
    return status;
}

static bool take_offer(struct trl_rank *rank, struct trl_reader *frame)
{
    struct trl_wire_offer *offer = &rank->offer;
    if (!trl_read_into(frame, offer, sizeof(*offer)) || offer->version > INT64_MAX || !offer->run ||
        offer->manifest_size > TRL_MANIFEST_MAX || offer->region_count > TRL_MODEL_REGIONS_MAX)
        return false;
    size_t size = trl_reader_left(frame), tickets = offer->region_count * sizeof(struct trl_ticket);
    if (size < tickets || size - tickets > TRL_MODEL_ABOUT_MAX)
        return false;
    if (rank->request.flags & TRL_OPEN_OLDEST && offer->run != rank->request.run) {
        fail_with(rank->pull, ask_all(rank->pull));
        return true;
    }
    uint64_t least = rank->request.flags & TRL_OPEN_OLDEST ? rank->request.least : floor_of(rank);
    if (offer->version < least || (rank->request.flags & TRL_OPEN_EXACT && offer->version != least))
        return false;
    free(rank->tickets);
    if (!(rank->tickets = calloc(1, size + 1))) {
        fail_with(rank->pull, trl_fail_memory());
        return true;
    }
    memcpy(rank->tickets, frame->at, size);
    rank->about = (struct trl_bytes){(char *)rank->tickets + tickets, size - tickets};
    rank->state = TRL_RANK_HELD;
    return true;
}

static bool hear(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame)
{
    struct trl_rank *rank = trl_container(talk, struct trl_rank, talk);
    struct trl_pull *pull = rank->pull;
    bool asked = rank->state == TRL_RANK_ASKED || rank->state == TRL_RANK_PARKED, valid = false;
    if (kind == TRL_MODEL_WAITING && (valid = asked)) {
        rank->state = TRL_RANK_PARKED;
        (void)trl_frame_failure(talk->exchange.session, TRL_EDEADLINE, frame);
        trl_keep_error(pull->reason, sizeof(pull->reason));
    } else if (kind == TRL_MODEL_CONFIRMED && (valid = rank->state == TRL_RANK_CONFIRMING)) {
        rank->state = pull->keeps ? TRL_RANK_HELD : TRL_RANK_DONE;
        if (!pull->keeps)
            trl_exchange_remove(&talk->exchange);
    } else if (kind == TRL_MODEL_OFFER) {
        valid = asked && take_offer(rank, frame);
    } else if (kind == TRL_MODEL_MANIFEST) {
        valid = trl_manifest_take(rank, frame);
    }
    trl_pull_settle(pull);
    return valid;
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct trl_rank *rank = trl_container(talk, struct trl_rank, talk);
    struct trl_pull *pull = rank->pull;
    /* The version went before the pull could use it. An exact one that has been passed says so. */
    bool again = pull->state == TRL_PULL_IS_OPENING && error.status == TRL_EREVOKED &&
                 (rank->state == TRL_RANK_HELD || !(rank->request.flags & TRL_OPEN_EXACT));
    if (again && trl_now() - TRL_LEASE < pull->wait_until)
        fail_with(pull, ask_all(pull));
    else
        trl_pull_fail(pull, again ? TRL_ERROR(TRL_EDEADLINE, error.message) : error);
    trl_pull_settle(pull);
}

void trl_rank_renew(struct trl_rank *rank, int64_t now)
{
    if (now < rank->renew_at || rank->state < TRL_RANK_HELD)
        return;
    rank->renew_at = now + TRL_BEAT;
    trl_talk_send(&rank->talk, TRL_MODEL_RENEW, NULL, 0);
}

static void on_merged(struct trl_job *job, struct trl_error error)
{
    struct trl_pull *pull = trl_container(job, struct trl_pull, merge);
    if (error.status) {
        trl_catalog_free(pull->merging);
        trl_pull_fail(pull, error);
    } else {
        trl_catalog_keep(pull->models, pull->merging);
    }
    trl_pull_settle(pull);
}

static int finish(struct trl_pull *pull, struct trl_catalog *catalog)
{
    for (size_t i = 0; i < pull->rank_count; i++) {
        if (pull->ranks[i].offer.region_count < catalog->ranks[i].region_count)
            return trl_fail(TRL_EPROTO, "rank %zu lends fewer regions than its manifest names", i);
        if (pull->ranks[i].fetching)
            return TRL_OK; /* another pull had the manifest first */
    }
    int status = trl_replicas_compare(pull, catalog, trl_pull_settle);
    if (status == TRL_EAGAIN) {
        snprintf(pull->reason, TRL_ERROR_MAX, "the ranks were still digesting their replicas");
        return TRL_OK;
    }
    if (status)
        return status;
    pull->catalog = catalog;
    catalog->pulls++;
    pull->info.version = pull->ranks[0].offer.version;
    pull->info.manifest_id = catalog->id;
    pull->info.weight_count = catalog->weight_count;
    pull->state = TRL_PULL_IS_OPEN;
    trl_model_op_end(&pull->op, TRL_NO_ERROR);
    return TRL_OK;
}

/* Lets go of a version that may be of two runs. */
static int back_off(struct trl_pull *pull, int64_t now)
{
    pull->backs_off = true;
    for (size_t i = 0; i < pull->rank_count; i++)
        trl_rank_leave(&pull->ranks[i]);
    return now < pull->wait_until ? TRL_OK : trl_fail(TRL_EDEADLINE, "%s", pull->reason);
}

static int advance(struct trl_pull *pull, int64_t now)
{
    uint64_t low = UINT64_MAX, high = 0;
    bool all = !pull->backs_off;
    for (size_t i = 0; i < pull->rank_count; i++) {
        const struct trl_rank *rank = &pull->ranks[i];
        if ((rank->state == TRL_RANK_ABSENT || rank->state == TRL_RANK_PARKED) &&
            now >= pull->wait_until)
            return trl_fail(TRL_EDEADLINE, "%s", pull->reason);
        all &= rank->state == TRL_RANK_HELD;
        low = trl_min(low, rank->offer.version);
        high = trl_max(high, rank->offer.version);
    }
    if (!all)
        return TRL_OK;
    if (low != high)
        return align(pull, pull->aligning ? high : low);
    int status = trl_ranks_check_run(pull);
    if (status)
        return status == TRL_EAGAIN ? back_off(pull, now) : status;
    /* Only now is the version worth the ranks' waiting. */
    for (size_t i = 0; i < pull->rank_count; i++)
        trl_rank_renew(&pull->ranks[i], now);
    if (pull->merge.busy)
        return TRL_OK;
    struct trl_catalog *catalog = trl_catalog_recall(pull);
    if (catalog)
        return finish(pull, catalog);
    snprintf(pull->reason, TRL_ERROR_MAX, "the manifest of version %" PRIu64 " was still arriving",
             low);
    return trl_manifests_learn(pull);
}

void trl_opening_advance(struct trl_pull *pull)
{
    fail_with(pull, advance(pull, trl_now()));
}

static int tick_rank(struct trl_rank *rank, int64_t now)
{
    if (rank->state == TRL_RANK_ABSENT && !rank->probe.pending)
        return probe(rank);
    if (rank->replicas.known < rank->replicas.count)
        return trl_talk_check(&rank->replicas.talk, now);
    if (rank->fetching && trl_talk_silence(&rank->talk, now) > TRL_LEASE)
        return trl_talk_check(&rank->talk, now);
    if (rank->state != TRL_RANK_PROBED && rank->state != TRL_RANK_ASKED)
        return TRL_OK;
    if (trl_talk_is_connecting(&rank->talk))
        rank->talk.heard = now;
    if (now < rank->pull->wait_until || now - rank->talk.heard < TRL_LEASE)
        return TRL_OK;
    return trl_fail(TRL_EDEADLINE, "%s does not answer: it is stopped, cut off or too slow",
                    trl_talk_peer(&rank->talk)->conn.name);
}

void trl_opening_tick(struct trl_pull *pull, int64_t now)
{
    if (pull->backs_off)
        fail_with(pull, ask_all(pull));
    for (size_t i = 0; i < pull->rank_count && pull->state == TRL_PULL_IS_OPENING; i++)
        fail_with(pull, tick_rank(&pull->ranks[i], now));
}

static void on_signal(struct trl_service_op *op, struct trl_error error)
{
    struct trl_pull *pull = trl_container(op, struct trl_pull, op);
    if (error.status == TRL_EDEADLINE && pull->state == TRL_PULL_IS_OPENING)
        error.message = pull->reason;
    trl_pull_fail(pull, error);
    trl_pull_settle(pull);
}

static int check_options(const struct trl_pull_opts *opts)
{
    if (opts->flags & ~(uint32_t)TRL_PULL_EXACT)
        return trl_fail(TRL_EINVAL, "unknown pull flags %#x", opts->flags);
    if (!opts->peers || !opts->peer_count)
        return trl_fail(TRL_EINVAL, "the pull has no peers; name the ranks that publish");
    if (opts->peer_count > TRL_MODEL_RANKS_MAX || (opts->name && strlen(opts->name) > TRL_NAME_MAX))
        return trl_fail(TRL_ELIMIT, "a pull has at most %d ranks, and a model's name %d bytes",
                        TRL_MODEL_RANKS_MAX, TRL_NAME_MAX);
    for (size_t i = 0; i < opts->peer_count; i++)
        if (!opts->peers[i])
            return trl_fail(TRL_EINVAL, "peer %zu of the pull is NULL", i);
    return opts->wait_ns < TRL_FOREVER ? trl_fail_timeout() : TRL_OK;
}

static int init_pull(struct trl_pull *pull, const struct trl_pull_opts *opts)
{
    bool exact = opts->flags & TRL_PULL_EXACT;
    pull->op.signal = on_signal;
    pull->merge.done = on_merged;
    pull->request = (struct trl_wire_open){.protocol = TRL_MODEL_PROTOCOL,
                                           .flags = exact ? TRL_OPEN_EXACT : 0,
                                           .least = opts->min_version};
    pull->request.flags |= opts->wait_ns ? 0 : TRL_OPEN_NOW;
    if (opts->label)
        trl_text_copy(pull->request.label, TRL_LABEL_MAX, opts->label, strlen(opts->label));
    pull->wait_until = trl_until(trl_now(), opts->wait_ns);
    /* Pullers differ in their choice among replicas, and so do one puller's pulls. */
    pull->turn =
        (trl_node_incarnation(pull->models->service.node) >> 1) + pull->models->pull_count++;
    pull->rank_count = opts->peer_count;
    snprintf(pull->reason, TRL_ERROR_MAX,
             "a rank has not answered: it is stopped, cut off or too slow");
    trl_list_init(&pull->readings);
    trl_list_init(&pull->commits);
    int status = (pull->name = strdup(opts->name ? opts->name : "")) ? TRL_OK : trl_fail_memory();
    for (size_t i = 0; !status && i < opts->peer_count; i++) {
        pull->ranks[i] = (struct trl_rank){.talk = {.hear = hear, .ended = on_ended},
                                           .pull = pull,
                                           .peer_id = trl_peer_id(opts->peers[i]),
                                           .given_run = opts->runs && !exact ? opts->runs[i] : 0,
                                           .probe = {.models = pull->models, .done = on_probed}};
        status = trl_session_admit(&pull->models->service, opts->peers[i]);
    }
    return status;
}

int trl_pull_open(trl_models *models, const struct trl_pull_opts *given,
                  const struct trl_op_opts *op_opts, trl_pull **out, trl_op **op)
{
    struct trl_pull_opts opts;
    int status = models && out ? trl_import(trl_pull_opts, &opts, given)
                               : trl_fail_null("the service and the result");
    if (!status)
        status = check_options(&opts);
    if (!status)
        status = trl_service_enter(&models->service);
    if (status)
        return status;
    struct trl_pull *pull = calloc(1, sizeof(*pull) + opts.peer_count * sizeof(pull->ranks[0]));
    if (!pull)
        return trl_service_unlock(&models->service, trl_fail_memory());
    pull->models = models;
    status = init_pull(pull, &opts);
    if (!status)
        status = trl_model_op_begin(models, &pull->op, op_opts, 0, op);
    if (status) {
        free(pull->name);
        free(pull);
        return trl_service_unlock(&models->service, status);
    }
    *out = pull;
    models->refs++;
    trl_list_append(&models->pulls, &pull->entry);
    trl_ticker_arm(models);
    fail_with(pull, ask_all(pull));
    trl_pull_settle(pull);
    return trl_service_unlock(&models->service, TRL_OK);
}
