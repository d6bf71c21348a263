/* SPDX-License-Identifier: Apache-2.0 */
/* The destinations take all of a version, or stay as they were. */
#include "model.h"

#define HALF (64 * KIB)

/* Each of two ranks has half of "w". The puller gets a buffer for each half. */
static struct ranks *halves_new(struct side *s, struct buffer *buffers[2])
{
    struct ranks *ranks = ranks_new(s, 2);
    for (size_t i = 0; i < 2; i++) {
        buffers[i] = buffer_on(s, ranks->nodes[i], HALF);
        fill(buffers[i], s->client ? CLIENT_SEED : SERVER_SEED + i);
        if (!s->client)
            publish_shards(ranks->models[i], 1,
                           &TRL_INIT(trl_shard, .name = "w", .bits = 8, .ndim = 1,
                                     .shape = DIMS(2 * HALF), .start = DIMS(i * HALF),
                                     .extent = DIMS(HALF)),
                           1, buffers[i]->region);
    }
    return ranks;
}

#define HALF_OF(rank, destination)                                                                 \
    TRL_INIT(trl_slice, .start = DIMS((rank)*HALF), .extent = DIMS(HALF), .region = (destination))

static void read_halves(trl_pull *pull, struct buffer *buffers[2])
{
    for (size_t i = 0; i < 2; i++)
        expect_ok(read_slices(pull, &HALF_OF(i, buffers[i]->region), 1, 0));
}

static void expect_untouched(struct buffer *buffers[2])
{
    for (size_t i = 0; i < 2; i++)
        expect_pattern(buffers[i], CLIENT_SEED);
}

CASE(commit_of_several_reads, .start = APART)
{
    struct buffer *buffers[2];
    struct ranks *ranks = halves_new(s, buffers);
    if (!s->client)
        return;
    trl_pull *pull = pull_new(ranks, 1);
    for (int keep = 1; keep >= 0; keep--) {
        read_halves(pull, buffers);
        expect_untouched(buffers);
        expect_ok(confirm(pull, keep ? TRL_PULL_KEEP : 0));
        for (size_t i = 0; i < 2; i++) {
            expect_pattern(buffers[i], SERVER_SEED + i);
            fill(buffers[i], CLIENT_SEED);
        }
    }
}

/* One rank has been read when the other freezes, and then dies. */
CASE(commit_waits_for_every_read, .start = APART)
{
    struct buffer *buffers[2];
    struct ranks *ranks = halves_new(s, buffers);
    if (!s->client)
        await_death();
    trl_pull *pull = pull_new(ranks, 1), *whole = pull_new(ranks, 1);
    trl_op *op;
    read_halves(whole, buffers);
    expect_ok(read_slices(pull, &HALF_OF(0, buffers[0]->region), 1, 0));
    pause_other();
    /* The first piece of a shared read needs a word from the rank, on any rail. */
    expect_ok(trl_pull_read(pull, &HALF_OF(1, buffers[1]->region), 1, TRL_PULL_SHARE, NULL, &op));
    expect_error(confirm(pull, TRL_PULL_KEEP), TRL_EINVAL, "still running");
    trl_op_cancel(op);
    expect_status(trl_op_finish(op, NULL), TRL_ECANCELLED);
    expect_error(confirm(pull, 0), TRL_ECANCELLED, "stay as they are");
    expect_ok(trl_pull_confirm(whole, 0, NULL, &op));
    kill_other();
    expect_status(trl_op_finish(op, NULL), TRL_EPEERLOST);
    expect_untouched(buffers);
}

CASE(commit_needs_every_destination, .start = APART)
{
    struct buffer *buffers[2];
    struct ranks *ranks = halves_new(s, buffers);
    if (!s->client) {
        struct trl_worker worker = TRL_INIT(trl_worker);
        meet();
        expect_eq(trl_model_workers(ranks->models[0], "model", &worker, 1), 1);
        expect_eq(worker.version, -1);
        return;
    }
    trl_pull *pull = pull_new(ranks, 1);
    trl_region *region;
    read_halves(pull, buffers);
    expect_ok(trl_region_alloc(s->node, HALF, NULL, &region));
    expect_ok(read_slices(pull, &HALF_OF(0, region), 1, 0));
    trl_region_release(region);
    expect_error(confirm(pull, TRL_PULL_APPLIED), TRL_EINVAL, "freed");
    expect_untouched(buffers);
    meet();
}

CASE(commit_that_is_cancelled_says_what_it_did, .start = APART)
{
    struct buffer *buffers[2];
    struct ranks *ranks = halves_new(s, buffers);
    for (int64_t delay = 0; s->client && delay < TRL_MSEC / 2; delay += TRL_MSEC / 100) {
        const struct deferred *mark = deferred_mark();
        trl_pull *pull = pull_new(ranks, 1);
        trl_op *op;
        read_halves(pull, buffers);
        expect_ok(trl_pull_confirm(pull, TRL_PULL_APPLIED, NULL, &op));
        trl_op_wait(op, delay, NULL);
        trl_op_cancel(op);
        int status = trl_op_finish(op, NULL);
        expect(!status || status == TRL_ECANCELLED);
        release_since(mark);
        for (size_t i = 0; i < 2; i++) {
            expect_pattern(buffers[i], status ? CLIENT_SEED : SERVER_SEED + i);
            fill(buffers[i], CLIENT_SEED);
        }
    }
}
