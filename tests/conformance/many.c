/* SPDX-License-Identifier: Apache-2.0 */
/* One op over many regions, strided blocks, and fenced writes. */
#include "data.h"

#define LAYERS 6

struct layers {
    struct buffer_pair *pairs[LAYERS];
    struct trl_transfer transfers[LAYERS];
};

static int post_many(struct side *s, enum direction way, const struct trl_transfer *transfers,
                     size_t count, const struct trl_op_opts *opts, trl_op **op)
{
    return (way == WRITE ? trl_write_many : trl_read_many)(s->peer, transfers, count, "done", 4,
                                                           opts, op);
}

static int move_many(struct side *s, enum direction way, const struct trl_transfer *transfers,
                     size_t count, uint32_t flags, struct trl_result *result)
{
    trl_op *op = NULL;
    int status = post_many(s, way, transfers, count, &TRL_INIT(trl_op_opts, .flags = flags), &op);
    return status ? status : trl_op_finish(op, result);
}

static void expect_notified(struct side *s, bool notified)
{
    char got[8];
    expect_eq(trl_next_notification(s->node, got, sizeof(got), NULL, notified ? PATIENCE : MOMENT),
              notified ? 4 : TRL_EAGAIN);
}

/* Whole, two that share a list, a plan, one small block, and nothing; in pools and plain memory. */
static void layers_make(struct side *s, struct layers *layers, uint64_t size, size_t count,
                        const struct trl_block *blocks)
{
    static const struct trl_block small = {5, 9, 100};
    for (size_t i = 0; i < LAYERS; i++) {
        layers->pairs[i] = pair_new(s, size, i % 2 ? PLAIN : POOL);
        layers->transfers[i] = i == 0   ? transfer_of(layers->pairs[i], NULL, 0)
                               : i <= 3 ? transfer_of(layers->pairs[i], blocks, count)
                                        : transfer_of(layers->pairs[i], &small, i == 4);
    }
}

static void plan_release(void *plan)
{
    trl_plan_release(plan);
}

CASE(many_transfers_are_one_op)
{
    static const uint32_t flags[] = {0, TRL_OP_CHECKSUM, TRL_OP_FENCED};
    size_t count = scaled(s, 4800);
    uint64_t size = count * 1024;
    struct trl_block *blocks = shuffled_blocks(count, 1000, 1024), whole = {0, 0, size};
    struct layers layers;
    layers_make(s, &layers, size, count, blocks);
    struct trl_transfer posted[LAYERS];
    memcpy(posted, layers.transfers, sizeof(posted));
    expect_ok(trl_plan_create(blocks, count, &posted[3].plan));
    defer(plan_release, posted[3].plan);
    posted[3].blocks = NULL;
    posted[3].block_count = 0;

    for (uint64_t round = 0; round < 2 * COUNT(flags) - 1; round++) {
        enum direction way = round % 2 ? READ : WRITE;
        bool source = s->client == (way == WRITE);
        struct trl_result result = TRL_INIT(trl_result, .size = 0);
        note("round %" PRIu64, round);
        for (size_t i = 0; i < LAYERS; i++)
            fill(layers.pairs[i]->buffer, source ? 100 + round * LAYERS + i : MARKER_SEED);
        meet();
        if (s->client) {
            expect_ok(move_many(s, way, posted, LAYERS, flags[round / 2], &result));
            expect_eq(result.size, size + 3 * count * 1000 + 100);
            expect(result.rails);
        } else {
            expect_notified(s, true);
        }
        for (size_t i = 0; !source && i < LAYERS; i++)
            expect_landed(
                layers.pairs[i]->buffer, size, way, i ? layers.transfers[i].blocks : &whole,
                i ? layers.transfers[i].block_count : 1, 100 + round * LAYERS + i, MARKER_SEED);
        meet();
    }
    if (s->client)
        expect_ok(move_many(s, READ, NULL, 0, 0, NULL));
    else
        expect_notified(s, true);
    meet();
    expect_notified(s, false);
}

CASE(many_transfers_at_the_limit, .least = SCALE_SMALL)
{
    const uint64_t page = 256, size = TRL_TRANSFERS_MAX * page;
    struct buffer_pair *pair = pair_new(s, size, POOL);
    struct trl_block *blocks = shuffled_blocks(TRL_TRANSFERS_MAX, page, page);
    struct trl_transfer *transfers = scratch((TRL_TRANSFERS_MAX + 1) * sizeof(*transfers));
    for (size_t i = 0; i <= TRL_TRANSFERS_MAX; i++)
        transfers[i] = transfer_of(pair, &blocks[i % TRL_TRANSFERS_MAX], 1);
    if (s->client) {
        expect_error(move_many(s, WRITE, transfers, TRL_TRANSFERS_MAX + 1, 0, NULL), TRL_ELIMIT,
                     "4096");
        expect_ok(move_many(s, WRITE, transfers, TRL_TRANSFERS_MAX, 0, NULL));
    } else {
        expect_notified(s, true);
        expect_landed(pair->buffer, size, WRITE, blocks, TRL_TRANSFERS_MAX, CLIENT_SEED,
                      SERVER_SEED);
    }
}

CASE(many_transfers_fail_together)
{
    uint64_t size = bulk_size(s) / 4;
    struct layers layers;
    struct trl_block half = {0, 0, size / 2}, outside = {0, size, 1};
    layers_make(s, &layers, size, 1, &half);
    struct trl_transfer *last = &layers.transfers[LAYERS - 1];
    if (s->client) {
        *last = transfer_of(layers.pairs[LAYERS - 1], &outside, 1);
        expect_error(move_many(s, WRITE, layers.transfers, LAYERS, 0, NULL), TRL_ERANGE,
                     "transfer 5");
        last->block_count = 0;
        last->notify = "own";
        expect_error(move_many(s, WRITE, layers.transfers, LAYERS, 0, NULL), TRL_EINVAL,
                     "transfer 5");
        last->notify = NULL;
        expect_error(move_many(s, READ, layers.transfers, LAYERS, TRL_OP_FENCED, NULL), TRL_EINVAL,
                     "write");
    }
    meet();
    expect_pattern(layers.pairs[0]->buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    pair_revoke(layers.pairs[2]);
    meet();
    if (s->client) {
        EACH_DIRECTION (way)
            expect_error(move_many(s, way, layers.transfers, LAYERS, 0, NULL), TRL_EREVOKED,
                         "revoked");
        /* Releasing one of its regions ends all of it. */
        trl_op *op = NULL;
        pause_other();
        expect_ok(post_many(s, READ, layers.transfers, 3, NULL, &op));
        buffer_release(layers.pairs[2]->buffer);
        int status = trl_op_finish(op, NULL);
        expect(status == TRL_ECANCELLED || status == TRL_EREVOKED);
        fill(layers.pairs[0]->buffer, MARKER_SEED);
        resume_other();
    }
    meet();
    expect_healthy(s);
    if (s->client)
        expect_pattern(layers.pairs[0]->buffer, MARKER_SEED);
    expect_notified(s, false);
}

CASE(strided_blocks)
{
    const struct trl_strided_block rows[] = {
        {0, 64, 48, 500, 48, 256},            /* columns of a matrix, packed */
        {30000, 200000, 100, 7, 100, 100},    /* rows that touch */
        {40000, 210000, 10, 0, 1, 1},         /* none */
        {50000, 220000, 0, UINT64_MAX, 0, 0}, /* empty ones */
        {60000, 230000, 33, 100, 1000, 40}};
    struct trl_block *blocks = scratch(607 * sizeof(*blocks));
    size_t count = 0;
    for (const struct trl_strided_block *row = rows; row != rows + COUNT(rows); row++)
        for (uint64_t i = 0; row->size && i < row->count; i++)
            blocks[count++] = (struct trl_block){row->local + i * row->local_stride,
                                                 row->remote + i * row->remote_stride, row->size};
    trl_plan *plan = NULL;
    expect_error(
        trl_plan_create_strided(&(struct trl_strided_block){0, 0, 1, 3, 1, UINT64_MAX}, 1, &plan),
        TRL_ERANGE, "block 0");
    expect_error(trl_plan_create_strided(&(struct trl_strided_block){0, 0, 1, GIB, 2, 2}, 1, &plan),
                 TRL_ELIMIT, "split");
    expect_ok(trl_plan_create_strided(rows, COUNT(rows), &plan));
    defer(plan_release, plan);
    struct buffer_pair *pair = pair_new(s, 256 * KIB, POOL);
    EACH_DIRECTION (way)
        move_checked(s, pair, way, blocks, count, plan);
}

/* The client pauses the server, before the writes or in the midst of them, and gives them up. */
static void fence_while_paused(struct side *s, enum memory memory, uint64_t size, bool midway)
{
    struct buffer_pair *pair = pair_new(s, size, memory);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .flags = TRL_OP_FENCED);
    note("%" PRIu64 " bytes, paused %s", size, midway ? "midway" : "first");
    if (s->client) {
        trl_op *ops[4] = {0};
        expect_ok(transfer_block(s->peer, WRITE, pair, (struct trl_block){0, 0, size}));
        if (!midway)
            pause_other();
        for (size_t i = 0; i < COUNT(ops); i++)
            expect_ok(trl_write(s->peer, &what, &opts, &ops[i]));
        if (midway) {
            expect_ok(trl_op_wait(ops[0], PATIENCE, NULL));
            pause_other();
        }
        for (size_t i = 0; i < COUNT(ops); i++)
            trl_op_cancel(ops[i]);
        for (size_t i = 0; i < COUNT(ops); i++) {
            int status = trl_op_finish(ops[i], NULL);
            expect(status == TRL_ECANCELLED || status == TRL_OK);
        }
        fill(pair->buffer, CLIENT_SEED + 100);
        tell("over", 5);
        resume_other();
    } else {
        /* As an engine reuses its pages the moment that it hears of the failure. */
        char word[5];
        hear(word, sizeof(word));
        fill(pair->buffer, MARKER_SEED);
    }
    expect_healthy(s);
    if (!s->client)
        expect_pattern(pair->buffer, MARKER_SEED);
}

CASE(fenced_write_is_over_at_a_paused_peer, .settings = "link_timeout=200ms")
{
    fence_while_paused(s, PLAIN, 100, false);
    fence_while_paused(s, POOL, bulk_size(s), false);
    fence_while_paused(s, PLAIN, bulk_size(s), true);
}

/* Posts the writes, and pauses the peer once the first has ended. */
static void pause_amid_fenced_writes(struct side *s, const struct trl_transfer *what, trl_op **ops,
                                     size_t count)
{
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .flags = TRL_OP_FENCED);
    for (size_t i = 0; i < count; i++)
        expect_ok(trl_write(s->peer, what, &opts, &ops[i]));
    expect_ok(trl_op_wait(ops[0], PATIENCE, NULL));
    pause_other();
}

CASE(fenced_write_leaves_nothing_of_a_released_region, .least = SCALE_SMALL,
     .settings = "link_timeout=2s")
{
    struct buffer_pair *pair = pair_new(s, bulk_size(s), PLAIN);
    size_t count = bulk_size(s) / KIB;
    struct trl_transfer what = transfer_of(pair, shuffled_blocks(count, KIB, KIB), count);
    trl_op *ops[4] = {0};
    if (s->client) {
        pause_amid_fenced_writes(s, &what, ops, COUNT(ops));
        buffer_release(pair->buffer);
        fill(pair->buffer, MARKER_SEED);
        resume_other();
    }
    expect_healthy(s);
    for (size_t i = 0; s->client && i < COUNT(ops); i++)
        trl_op_release(ops[i]);
    char *all = scratch(bulk_size(s)), later[16];
    if (s->client)
        return;
    expect_ok(trl_region_load(pair->buffer->region, 0, all, bulk_size(s)));
    for (const struct trl_block *block = what.blocks; block != what.blocks + count; block++) {
        pattern(later, MARKER_SEED, block->local, sizeof(later));
        expect(memcmp(all + block->remote, later, sizeof(later)) != 0);
    }
}

CASE(fenced_write_outlasts_a_pause, .least = SCALE_SMALL, .settings = "link_timeout=200ms")
{
    struct buffer_pair *pair = pair_new(s, bulk_size(s), PLAIN);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    trl_op *ops[4] = {0};
    if (s->client) {
        pause_amid_fenced_writes(s, &what, ops, COUNT(ops));
        nap(300 * TRL_MSEC);
        resume_other();
    }
    for (size_t i = 0; s->client && i < COUNT(ops); i++)
        expect_ok(trl_op_finish(ops[i], NULL));
    meet();
    expect_pattern(pair->buffer, CLIENT_SEED);
}
