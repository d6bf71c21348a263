/* SPDX-License-Identifier: Apache-2.0 */
/* Which version a pull gets, who waits for whom, and how it all closes. */
#include <stdatomic.h>
#include <stdio.h>

#include "model.h"

static void expect_version(struct side *s, trl_pull *pull, uint64_t version)
{
    struct buffer *buffer = buffer_new(s, 4 * KIB, POOL);
    expect_eq(describe(pull).version, version);
    expect_ok(read_buffer(pull, buffer, 0));
    expect_ok(confirm(pull, TRL_PULL_APPLIED));
    expect_pattern(buffer, SERVER_SEED + version);
}

static void publish_on(struct side *s, struct ranks *ranks, size_t rank, uint64_t version)
{
    publish_version(s, ranks->nodes[rank], ranks->models[rank], version);
}

/* The pull has been told to wait by the time that this returns. */
static trl_op *begin_waiting(struct ranks *ranks, struct trl_pull_opts opts, trl_pull **pull)
{
    trl_op *op;
    trl_pull *other;
    opts.wait_ns = TRL_FOREVER;
    expect_ok(trl_pull_open(ranks->puller, &opts, NULL, pull, &op));
    defer(pull_close, *pull);
    opts.wait_ns = 0;
    expect_status(open_with(ranks->puller, opts, &other), TRL_EDEADLINE);
    expect_status(trl_op_wait(op, 0, NULL), TRL_EAGAIN);
    return op;
}

CASE(version_from_a_node_that_starts_late)
{
    trl_models *models;
    if (!s->client) {
        meet();
        expect_ok(trl_models_open(s->node, &models));
        publish_version(s, s->node, models, 3);
        meet();
        trl_models_close(models);
        meet();
        return;
    }
    struct ranks ranks = {.count = 1, .peers = {s->peer}, .puller = models_new(s->node)};
    trl_pull *pull;
    expect_error(open_with(ranks.puller, OPTIONS(&ranks), &pull), TRL_EDEADLINE,
                 "has published nothing");
    trl_op *op = begin_waiting(&ranks, OPTIONS(&ranks), &pull);
    meet();
    expect_ok(trl_op_finish(op, NULL));
    expect_version(s, pull, 3);
    expect_error(open_with(ranks.puller, OPTIONS(&ranks, .min_version = 4), &pull), TRL_EDEADLINE,
                 "offers version 3 of 'model'");
    meet();
    meet();
    eventually(open_with(ranks.puller, OPTIONS(&ranks), &pull) == TRL_EDEADLINE &&
               strstr(trl_last_error(), "has published nothing"));
}

CASE(version_that_all_ranks_have, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 3);
    trl_pull *pull;
    if (!s->client) {
        for (size_t i = 0; i < 3; i++)
            for (uint64_t version = 1; version <= 2 + (i == 1); version++)
                publish_on(s, ranks, i, version);
        meet();
        meet();
        retire(ranks->models[1], 1, 2);
        meet();
        meet();
        publish_on(s, ranks, 0, 3);
        publish_on(s, ranks, 2, 3);
        return;
    }
    meet();
    expect_version(s, pull_new(ranks, 0), 2);
    expect_ok(
        open_with(ranks->puller, OPTIONS(ranks, .flags = TRL_PULL_EXACT, .min_version = 1), &pull));
    expect_version(s, pull, 1);
    meet();
    meet();
    expect_error(
        open_with(ranks->puller, OPTIONS(ranks, .flags = TRL_PULL_EXACT, .min_version = 2), &pull),
        TRL_EREVOKED, "is at 3");
    trl_op *op = begin_waiting(ranks, OPTIONS(ranks), &pull);
    meet();
    expect_ok(trl_op_finish(op, NULL));
    expect_version(s, pull, 3);
}

CASE(version_in_a_new_run, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 1);
    if (!s->client) {
        publish_on(s, ranks, 0, 9);
        meet();
        retire(ranks->models[0], 0, UINT64_MAX);
        publish_on(s, ranks, 0, 4);
        return;
    }
    struct trl_rank_info rank = TRL_INIT(trl_rank_info);
    trl_pull *pull = pull_new(ranks, 0);
    expect_ok(trl_pull_rank(pull, 0, &rank));
    expect_version(s, pull, 9);
    trl_op *op = begin_waiting(ranks, OPTIONS(ranks, .min_version = 10, .runs = &rank.run), &pull);
    meet();
    expect_ok(trl_op_finish(op, NULL));
    expect_version(s, pull, 4);
    expect_status(open_with(ranks->puller, OPTIONS(ranks, .min_version = 10), &pull),
                  TRL_EDEADLINE);
}

/* Rank 0 is the first to go back. It has reached the abandoned version, or only rank 1 has. */
static void go_back(struct side *s, bool both_reached)
{
    struct ranks *ranks = ranks_new(s, 2);
    trl_pull *pull;
    if (!s->client) {
        for (size_t i = 0; i < 4; i++)
            if (i != 1 || both_reached)
                publish_on(s, ranks, i / 2, 1 + i % 2);
        for (size_t i = 0; i < 2; i++) {
            retire(ranks->models[i], 2, both_reached ? 2 : UINT64_MAX);
            publish_on(s, ranks, i, 2);
            if (!i) {
                meet();
                meet();
            }
        }
        return;
    }
    meet();
    expect_error(open_with(ranks->puller, OPTIONS(ranks), &pull), TRL_EDEADLINE,
                 "ranks 0 and 1 had withdrawn the model 1 and 0 times");
    trl_op *op = begin_waiting(ranks, OPTIONS(ranks), &pull);
    meet();
    expect_ok(trl_op_finish(op, NULL));
    expect_version(s, pull, 2);
}

CASE(version_of_two_runs_is_not_opened, .start = APART)
{
    go_back(s, true);
}

CASE(version_that_one_rank_missed_is_not_opened, .start = APART)
{
    go_back(s, false);
}

CASE(version_of_ranks_with_no_job_is_refused, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 2);
    struct trl_offer offer = TRL_INIT(trl_offer, .name = "model");
    trl_pull *pull;
    if (!s->client) {
        expect_ok(trl_manifest_create(&TRL_INIT(trl_shard, .name = "w"), 1, &offer.manifest));
        for (size_t i = 0; i < 2; i++)
            expect_ok(trl_model_publish(ranks->models[i], &offer));
        trl_manifest_release(offer.manifest);
        return;
    }
    expect_error(open_with(ranks->puller, OPTIONS(ranks, .wait_ns = PATIENCE), &pull), TRL_EINVAL,
                 "publish with the same `job`");
    ranks->count = 1;
    pull_new(ranks, 0);
}

CASE(version_that_is_cut_off_is_never_confirmed, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 1);
    if (!s->client) {
        publish_on(s, ranks, 0, 1);
        meet();
        pause_other();
        expect_ok(trl_model_cut_off(ranks->models[0], "model", 1));
        expect_eq(trl_model_readers(ranks->models[0], "model", 1), 0);
        resume_other();
        meet();
        return;
    }
    trl_pull *pull = pull_new(ranks, 1);
    struct buffer *buffer = buffer_new(s, 4 * KIB, POOL);
    fill(buffer, CLIENT_SEED);
    expect_ok(read_buffer(pull, buffer, 0));
    meet();
    meet();
    expect_status(confirm(pull, 0), TRL_EREVOKED);
    expect_pattern(buffer, CLIENT_SEED);
}

CASE(version_by_name, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 2);
    trl_pull *pull;
    if (!s->client) {
        struct buffer *buffer = buffer_new(s, KIB, POOL);
        publish_buffer(ranks->models[0], buffer,
                       TRL_INIT(trl_offer, .name = "actor", .version = 1));
        publish_buffer(ranks->models[0], buffer,
                       TRL_INIT(trl_offer, .name = "critic", .version = 2));
        publish_buffer(ranks->models[1], buffer_on(s, ranks->nodes[1], KIB),
                       TRL_INIT(trl_offer, .name = "", .about = "hello", .about_size = 6));
    }
    meet();
    if (!s->client)
        return;
    struct trl_pull_opts opts = TRL_INIT(trl_pull_opts, .peers = ranks->peers, .peer_count = 1);
    expect_error(open_with(ranks->puller, opts, &pull), TRL_EREMOTE, "'actor', 'critic'");
    opts.name = "critic";
    expect_ok(open_with(ranks->puller, opts, &pull));
    expect_eq(describe(pull).version, 2);
    opts.peers++;
    struct trl_rank_info rank = TRL_INIT(trl_rank_info);
    expect_ok(open_with(ranks->puller, opts, &pull));
    expect_ok(trl_pull_rank(pull, 0, &rank));
    expect_text(rank.about, "hello");
    opts.min_version = 1;
    expect_error(open_with(ranks->puller, opts, &pull), TRL_EREMOTE, "will never come");
}

CASE(version_stays_for_a_live_reader, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 1);
    trl_models *models = ranks->models[0];
    if (s->client) {
        trl_pull *pull;
        expect_ok(
            open_with(ranks->puller, OPTIONS(ranks, .wait_ns = PATIENCE, .label = "w\n0"), &pull));
        expect_ok(confirm(pull, TRL_PULL_KEEP));
        meet();
        meet();
        expect_version(s, pull, 1);
        return;
    }
    struct trl_worker worker = TRL_INIT(trl_worker);
    trl_op *retired, *applied;
    publish_on(s, ranks, 0, 1);
    meet();
    expect_ok(trl_model_await(models, "model", 1, 1, NULL, &applied));
    expect_ok(trl_model_retire(models, "model", 1, 1, NULL, &retired));
    expect_status(trl_op_wait(retired, 1200 * TRL_MSEC, NULL),
                  TRL_EAGAIN); /* longer than a lease */
    expect_eq(trl_model_readers(models, "model", 1), 1);
    expect_eq(trl_model_workers(models, "model", &worker, 1), 1);
    expect_eq(worker.version, -1);
    expect_status(trl_op_wait(applied, 0, NULL), TRL_EAGAIN);
    meet();
    expect_ok(trl_op_finish(retired, NULL));
    expect_ok(trl_op_finish(applied, NULL));
    expect_eq(trl_model_workers(models, "model", &worker, 1), 1);
    expect(worker.version == 1 && *worker.label == 'w' && !strchr(worker.label, '\n'));
}

CASE(version_leaves_a_frozen_reader_behind, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 1);
    if (!s->client) {
        publish_on(s, ranks, 0, 1);
        meet();
        pause_other();
        publish_on(s, ranks, 0, 2);
        retire(ranks->models[0], 1, 2); /* which has no deadline */
        publish_on(s, ranks, 0, 3);
        resume_other();
        meet();
        return;
    }
    trl_pull *pull = pull_new(ranks, 1), *waiting;
    struct buffer *buffer = buffer_new(s, 4 * KIB, POOL);
    fill(buffer, CLIENT_SEED);
    trl_op_release(begin_waiting(ranks, OPTIONS(ranks, .min_version = 2), &waiting));
    meet();
    meet();
    expect_status(read_buffer(pull, buffer, 0), TRL_EREVOKED);
    expect_error(confirm(pull, 0), TRL_EREVOKED, "withdrawn or replaced");
    expect_pattern(buffer, CLIENT_SEED);
    expect_version(s, pull_new(ranks, 2), 3);
}

CASE(version_from_a_frozen_or_dead_rank, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 1);
    trl_pull *pull;
    if (!s->client)
        await_death();
    trl_op *op = begin_waiting(ranks, OPTIONS(ranks), &pull);
    pause_other();
    expect_error(open_with(ranks->puller, OPTIONS(ranks), &pull), TRL_EDEADLINE, "does not answer");
    kill_other();
    expect_status(trl_op_finish(op, NULL), TRL_EPEERLOST);
}

static int check(void *verdict, char *why, size_t capacity)
{
    snprintf(why, capacity, "the file has changed");
    return atomic_load((atomic_int *)verdict);
}

CASE(version_that_its_publisher_checks, .start = APART)
{
    static const int verdicts[] = {TRL_EAGAIN, TRL_EREMOTE};
    static atomic_int verdict;
    struct ranks *ranks = ranks_new(s, 1);
    if (!s->client)
        publish_buffer(ranks->models[0], buffer_new(s, KIB, POOL),
                       TRL_INIT(trl_offer, .check = check, .user = &verdict));
    for (size_t i = 0; i < COUNT(verdicts); i++) {
        verdict = TRL_OK;
        meet();
        trl_pull *pull = s->client ? pull_new(ranks, 0) : NULL;
        meet();
        verdict = verdicts[i];
        meet();
        if (s->client) {
            expect_error(confirm(pull, 0), i ? TRL_EREMOTE : TRL_EREVOKED, "the file has changed");
            expect_error(open_with(ranks->puller, OPTIONS(ranks), &pull),
                         i ? TRL_EREMOTE : TRL_EDEADLINE, "the file has changed");
        }
        meet();
    }
}

/* The trainer never waits, and overwrites each of two snapshots as soon as it has retired it. */
static void race_ahead(struct side *s, struct ranks *ranks, uint64_t half)
{
    struct buffer *snapshots[2][2];
    for (size_t i = 0; i < 4; i++)
        snapshots[i / 2][i % 2] = buffer_on(s, ranks->nodes[i / 2], half);
    trl_op *followed, *op;
    expect_ok(trl_model_await(ranks->models[1], "model", 100, 1, NULL, &followed));
    for (uint64_t version = 2; trl_op_wait(followed, (int64_t)(version % 8) * TRL_MSEC / 4, NULL);
         version++) {
        for (size_t i = 0; i < 2; i++) {
            expect_ok(trl_model_retire(ranks->models[i], "model", 0, version - 2,
                                       &TRL_INIT(trl_op_opts, .timeout_ns = 1), &op));
            expect_ok(trl_op_finish(op, NULL));
            fill(snapshots[i][version % 2], version);
            publish_shards(ranks->models[i], version,
                           &TRL_INIT(trl_shard, .name = "w", .bits = 8, .ndim = 1,
                                     .shape = DIMS(2 * half), .start = DIMS(i * half),
                                     .extent = DIMS(half)),
                           1, snapshots[i][version % 2]->region);
        }
    }
    trl_op_release(followed);
}

CASE(version_of_racing_ranks_is_never_mixed, .start = APART)
{
    const uint64_t half = 256 * KIB;
    struct ranks *ranks = ranks_new(s, 2);
    if (!s->client) {
        race_ahead(s, ranks, half);
        return;
    }
    struct buffer *buffer = buffer_new(s, 2 * half, POOL);
    for (uint64_t version = 0; version < 100;) {
        const struct deferred *mark = deferred_mark();
        trl_pull *pull = pull_new(ranks, 0);
        int status = read_buffer(pull, buffer, describe(pull).version % 3 ? 0 : TRL_PULL_SHARE);
        if (!status && !(status = confirm(pull, TRL_PULL_APPLIED)))
            version = describe(pull).version;
        if (version) {
            expect_range(buffer, 0, half, version, 0);
            expect_range(buffer, half, half, version, 0);
        }
        expect(!status || status == TRL_EREVOKED);
        release_since(mark);
    }
    /* The ranks do not hear of a version that they replaced while it was being copied. */
    eventually(!confirm(pull_new(ranks, 100), TRL_PULL_APPLIED));
}

/* Each round closes the node, the service and the pulls in another order, with ops running and
 * a version on offer. */
CASE(close_in_any_order, .start = APART)
{
    static const char *const orders[] = {"pmn", "pnm", "mpn", "mnp", "npm", "nmp", "rpmn"};
    char address[ADDRESS_MAX];
    s->node = node_new(s);
    if (!s->client)
        publish_buffer(models_new(s->node), buffer_new(s, 16 * MIB, POOL), TRL_INIT(trl_offer));
    swap_addresses(s->node, address);
    for (size_t i = 0; s->client && i < COUNT(orders); i++) {
        struct ranks ranks = {.count = 1};
        trl_node *node;
        trl_region *region;
        trl_pull *pulls[2];
        trl_op *ops[3];
        note("%s", orders[i]);
        expect_ok(trl_node_open(&TRL_INIT(trl_node_opts, .rails = s->rails), &node));
        expect_ok(trl_models_open(node, &ranks.puller));
        expect_ok(trl_region_alloc(node, 16 * MIB, NULL, &region));
        publish_shards(ranks.puller, 0, &TRL_INIT(trl_shard, .name = "w", .size = 8), 1, region);
        expect_ok(trl_connect_start(node, address, 0, ranks.peers));
        expect_ok(trl_pull_open(ranks.puller, &OPTIONS(&ranks), NULL, &pulls[0], ops));
        expect_ok(trl_op_finish(ops[0], NULL));
        expect_ok(trl_pull_open(ranks.puller,
                                &OPTIONS(&ranks, .min_version = 1, .wait_ns = TRL_FOREVER), NULL,
                                &pulls[1], ops));
        for (uint32_t flags = 0; flags < 2; flags++)
            expect_ok(trl_pull_read(pulls[0], &TRL_INIT(trl_slice, .region = region), 1, flags,
                                    NULL, &ops[1 + flags]));
        for (const char *step = orders[i]; *step; step++) {
            for (size_t n = 0; *step == 'p' && n < 2; n++)
                trl_pull_close(pulls[n]);
            trl_models_close(*step == 'm' ? ranks.puller : NULL);
            trl_node_close(*step == 'n' ? node : NULL);
            trl_region_release(*step == 'r' ? region : NULL);
        }
        expect_status(trl_op_finish(ops[0], NULL),
                      strchr("pr", *orders[i]) ? TRL_ECANCELLED : TRL_ESTOPPED);
        for (size_t n = 1; n < 3; n++) {
            expect(trl_op_wait(ops[n], 0, NULL) != TRL_EAGAIN);
            trl_op_release(ops[n]);
        }
        trl_region_release(*orders[i] == 'r' ? NULL : region);
        trl_peer_release(ranks.peers[0]);
    }
}
