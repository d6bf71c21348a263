/* SPDX-License-Identifier: Apache-2.0 */
/* Lists of small blocks in plain memory, which the shm rail packs into bounce buffers. */
#include <sys/resource.h>

#include "data.h"

#define BLOCK UINT64_C(256)
#define DEPTH 4
#define PIPE_SIZE ((1 + DEPTH) * (3 * MIB / 2))

/* A list that moves all of a pair's buffer to the same offsets, last block first. */
struct list {
    struct buffer_pair *pair;
    struct trl_block *blocks;
    size_t count;
};

static struct list list_new(struct side *s, uint64_t size)
{
    struct list list = {pair_new(s, size, PLAIN), scratch(size / BLOCK * sizeof(*list.blocks)),
                        size / BLOCK};
    for (size_t i = 0; i < list.count; i++)
        list.blocks[list.count - 1 - i] = (struct trl_block){i * BLOCK, i * BLOCK, BLOCK};
    return list;
}

static trl_op *start(trl_peer *peer, enum direction way, struct list list, struct trl_op_opts opts)
{
    struct trl_transfer what = transfer_of(list.pair, list.blocks, list.count);
    trl_op *op = NULL;
    expect_ok(post(peer, way, &what, &opts, &op));
    return op;
}

#define START(peer, way, list, ...) start(peer, way, list, TRL_INIT(trl_op_opts, __VA_ARGS__))

static bool is_staged(struct side *s, enum direction way, struct list list)
{
    return move_checked(s, list.pair, way, list.blocks, list.count, NULL).flags & TRL_RESULT_STAGED;
}

/* Both sides call it, in a case that starts APART with shm_ptrace=1. */
static void connect_by_shm(struct side *s)
{
    s->rails = "shm";
    s->device = "cpu";
    side_connect(s);
    struct list whole = {pair_new(s, MIB, PLAIN), &(struct trl_block){0, 0, MIB}, 1};
    bool staged = is_staged(s, READ, whole), there;
    staged |= is_staged(s, WRITE, whole);
    tell(&staged, sizeof(staged));
    hear(&there, sizeof(there));
    if (staged || there)
        skip_case("process_vm_readv is not allowed here");
}

CASE(small_blocks_of_every_size)
{
    static const uint64_t sizes[] = {1, 63, BLOCK, 1000, 4 * KIB, 4 * KIB + 1};
    struct buffer_pair *pair = pair_new(s, 2 * MIB, PLAIN);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t count = pair->buffer->size / (sizes[i] + 400);
        note("%zu blocks of %" PRIu64, count, sizes[i]);
        EACH_DIRECTION (way)
            move_checked(s, pair, way, shuffled_blocks(count, sizes[i], sizes[i] + 400), count,
                         NULL);
    }
}

CASE(small_blocks_with_a_fence_or_a_checksum)
{
    static const uint32_t flags[] = {TRL_OP_FENCED, TRL_OP_CHECKSUM};
    for (size_t i = 0; i < COUNT(flags); i++) {
        struct list list = list_new(s, MIB);
        if (s->client)
            expect_ok(trl_op_finish(START(s->peer, WRITE, list, .flags = flags[i]), NULL));
        meet();
        expect_pattern(list.pair->buffer, CLIENT_SEED);
    }
}

CASE(small_blocks_are_packed_only_from_a_scattered_source, .start = APART,
     .settings = "shm_ptrace=1")
{
    connect_by_shm(s);
    EACH_DIRECTION (way) {
        struct list list = list_new(s, MIB);
        struct trl_rail_info rail = TRL_INIT(trl_rail_info, .state = 0);
        expect(is_staged(s, way, list) || !s->client);
        expect_ok(trl_peer_rail(s->peer, 0, &rail));
        if (s->client)
            expect_text(rail.staging, "small blocks");
        for (size_t i = 0; i < list.count; i++)
            *(way == WRITE ? &list.blocks[i].local : &list.blocks[i].remote) = i * BLOCK;
        expect(!is_staged(s, way, list));
    }
}

CASE(small_blocks_in_a_short_read_need_no_owner, .start = APART, .settings = "shm_ptrace=1")
{
    connect_by_shm(s);
    struct list list = list_new(s, 255 * BLOCK);
    expect(!is_staged(s, READ, list));
    if (s->client) {
        pause_other();
        expect_ok(trl_op_finish(START(s->peer, READ, list, .flags = 0), NULL));
        resume_other();
    }
    meet();
}

CASE(small_blocks_move_when_no_buffer_can_be_made, .start = APART, .settings = "shm_ptrace=1")
{
    struct rlimit before;
    connect_by_shm(s);
    struct list list = list_new(s, MIB);
    expect(!getrlimit(RLIMIT_FSIZE, &before));
    expect(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max}));
    EACH_DIRECTION (way)
        expect(!is_staged(s, way, list));
    expect(!setrlimit(RLIMIT_FSIZE, &before));
}

CASE(small_blocks_move_when_a_stalled_peer_has_all_buffers, .start = APART,
     .settings = "shm_ptrace=1 stage_limit=2M")
{
    connect_by_shm(s);
    struct list list = list_new(s, MIB), own = list;
    expect(is_staged(s, WRITE, list) || !s->client);
    meet();
    if (s->client) {
        struct buffer *sink = buffer_new(s, MIB, PLAIN);
        struct buffer_pair pair = {.buffer = list.pair->buffer};
        trl_peer *itself = NULL;
        expect_ok(trl_connect(s->node, trl_node_address(s->node), PATIENCE, &itself));
        defer(peer_release, itself);
        expect_ok(trl_grant_create(sink->region, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE),
                                   &pair.grant));
        pair.ticket = ticket_of(pair.grant);
        own.pair = &pair;
        fill(pair.buffer, CLIENT_SEED);
        pause_other();
        trl_op *stuck = START(s->peer, WRITE, list, .timeout_ns = TRL_FOREVER);
        expect_ok(trl_op_finish(START(itself, WRITE, own, .flags = 0), NULL));
        resume_other();
        expect_ok(trl_op_finish(stuck, NULL));
        pair_revoke(&pair);
        expect_pattern(sink, CLIENT_SEED);
    }
    meet();
}

/* Each block holds this side's bytes, the other's, or zeros, and nothing that was stored later. */
static void expect_no_marker(struct list list)
{
    char *bytes = scratch(list.count * BLOCK), marker[8];
    expect_ok(trl_region_load(list.pair->buffer->region, 0, bytes, list.count * BLOCK));
    for (uint64_t at = 0; at < list.count * BLOCK; at += BLOCK) {
        pattern(marker, MARKER_SEED, at, sizeof(marker));
        expect(memcmp(bytes + at, marker, sizeof(marker)) != 0);
    }
}

/* Leaves DEPTH ops in flight, once an earlier one has ended. Each has its part of the list. */
static void fill_the_pipe(struct side *s, enum direction way, struct list list, int64_t timeout,
                          trl_op *ops[DEPTH])
{
    list.count /= 1 + DEPTH;
    trl_op *first = START(s->peer, way, list, .flags = 0);
    for (size_t i = 0; i < DEPTH; i++) {
        list.blocks += list.count;
        ops[i] = START(s->peer, way, list, .timeout_ns = timeout);
    }
    expect_ok(trl_op_finish(first, NULL));
}

static void expect_ends(trl_op *ops[DEPTH], int ending)
{
    for (size_t i = 0; i < DEPTH; i++) {
        int status = trl_op_finish(ops[i], NULL);
        expect_status(status, status ? ending : TRL_OK);
    }
}

static void give_up(struct side *s, enum direction way, int ending)
{
    struct list list = list_new(s, PIPE_SIZE);
    if (s->client) {
        trl_op *ops[DEPTH];
        fill_the_pipe(s, way, list, ending == TRL_EDEADLINE ? MOMENT : TRL_FOREVER, ops);
        pause_other();
        for (size_t i = 0; ending == TRL_ECANCELLED && i < DEPTH; i++)
            trl_op_cancel(ops[i]);
        expect_ends(ops, ending);
        fill(list.pair->buffer, MARKER_SEED);
        resume_other();
    }
    expect_healthy(s);
    if (s->client)
        expect_pattern(list.pair->buffer, MARKER_SEED);
    else
        expect_no_marker(list);
    meet();
    move_checked(s, list.pair, way, list.blocks, list.count, NULL);
}

CASE(small_blocks_cancelled_in_mid_transfer)
{
    EACH_DIRECTION (way)
        give_up(s, way, TRL_ECANCELLED);
}

CASE(small_blocks_pass_their_deadline_in_mid_transfer)
{
    EACH_DIRECTION (way)
        give_up(s, way, TRL_EDEADLINE);
}

CASE(small_blocks_revoked_in_mid_transfer)
{
    for (int i = 0; i < 4; i++) {
        enum direction way = i % 2;
        bool paused = i / 2;
        struct list list = list_new(s, 3 * MIB);
        if (s->client) {
            int status = trl_op_finish(START(s->peer, way, list, .flags = 0), NULL);
            meet();
            while (!status)
                status = trl_op_finish(START(s->peer, way, list, .flags = 0), NULL);
            expect_status(status, TRL_EREVOKED);
        } else {
            meet();
            nap(TRL_MSEC);
            if (paused)
                pause_other();
            pair_revoke(list.pair);
            fill(list.pair->buffer, MARKER_SEED);
            if (paused)
                resume_other();
        }
        meet();
        if (s->client)
            expect_no_marker(list);
        else
            expect_pattern(list.pair->buffer, MARKER_SEED);
    }
}

CASE(small_blocks_lose_their_peer_in_mid_transfer)
{
    struct list lists[] = {list_new(s, PIPE_SIZE), list_new(s, PIPE_SIZE)};
    trl_op *ops[2][DEPTH];
    if (!s->client)
        await_death();
    EACH_DIRECTION (way)
        fill_the_pipe(s, way, lists[way], TRL_FOREVER, ops[way]);
    kill_other();
    EACH_DIRECTION (way)
        expect_ends(ops[way], TRL_EPEERLOST);
}
