/* SPDX-License-Identifier: Apache-2.0 */
/* Long plans between two devices on one host, which the peer and the GPU keep for their next
 * use. */
#include "data.h"

#define PLANS UINT64_C(11) /* more than either keeps */
#define BLOCKS UINT64_C(300)
#define STRIDE 64
#define PART (BLOCKS * STRIDE)

struct list {
    struct trl_block *blocks;
    trl_plan *plan;
};

/* All have the same count, and each covers a part of its own. */
static struct list list_new(uint64_t part)
{
    struct list list = {shuffled_blocks(BLOCKS, STRIDE - 1 - part, STRIDE), NULL};
    for (size_t i = 0; i < BLOCKS; i++) {
        list.blocks[i].local += part * PART;
        list.blocks[i].remote += part * PART;
    }
    expect_ok(trl_plan_create(list.blocks, BLOCKS, &list.plan));
    return list;
}

CASE(a_kept_plan_serves_other_buffers_and_both_ways)
{
    size_t count = 32768 + BLOCKS; /* three fragments */
    struct trl_block *blocks = shuffled_blocks(count, 5, 8);
    struct buffer_pair *pairs[] = {pair_new(s, count * 8, POOL), pair_new(s, count * 8, PLAIN)};
    trl_plan *plan = NULL;
    expect_ok(trl_plan_create(blocks, count, &plan));
    for (size_t i = 0; i < COUNT(pairs); i++)
        EACH_DIRECTION (way)
            move_checked(s, pairs[i], way, blocks, count, plan);
    trl_plan_release(plan);
}

CASE(a_new_plan_is_not_taken_for_a_released_one)
{
    struct buffer_pair *pair = pair_new(s, PLANS * PART, POOL);
    EACH_DIRECTION (way) {
        for (uint64_t i = 0; i < 3; i++) {
            struct list list = list_new(i);
            move_checked(s, pair, way, list.blocks, BLOCKS, list.plan);
            trl_plan_release(list.plan);
        }
    }
}

static void post_all(struct side *s, struct buffer_pair *pair, enum direction way,
                     const struct list *lists)
{
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    trl_op *ops[2 * PLANS];
    for (size_t i = 0; i < COUNT(ops); i++) {
        what.plan = lists[i / 2].plan;
        expect_ok(post(s->peer, way, &what, NULL, &ops[i]));
    }
    for (size_t i = 0; i < COUNT(ops); i++)
        expect_ok(trl_op_finish(ops[i], NULL));
}

CASE(plans_in_flight_push_each_other_out)
{
    struct buffer_pair *pair = pair_new(s, PLANS * PART, POOL);
    struct trl_block *all = scratch(sizeof(*all) * PLANS * BLOCKS);
    struct list lists[PLANS];
    for (uint64_t i = 0; i < PLANS; i++) {
        lists[i] = list_new(i);
        memcpy(all + i * BLOCKS, lists[i].blocks, BLOCKS * sizeof(*all));
    }
    for (int round = 0; round < 4; round++) {
        enum direction way = round < 2 ? WRITE : READ;
        bool source = s->client == (way == WRITE);
        fill(pair->buffer, source ? CLIENT_SEED : MARKER_SEED);
        meet();
        if (s->client)
            post_all(s, pair, way, lists);
        meet();
        if (!source)
            expect_landed(pair->buffer, PLANS * PART, way, all, PLANS * BLOCKS, CLIENT_SEED,
                          MARKER_SEED);
    }
    for (size_t i = 0; i < PLANS; i++)
        trl_plan_release(lists[i].plan);
}

CASE(a_plan_is_kept_though_its_first_write_fails)
{
    struct buffer_pair *ended = pair_new(s, PART, POOL), *pair = pair_new(s, PART, POOL);
    struct list list = list_new(0);
    pair_revoke(ended);
    meet();
    if (s->client) {
        struct trl_transfer what = transfer_of(ended, NULL, 0);
        what.plan = list.plan;
        expect_status(transfer(s->peer, WRITE, &what, NULL), TRL_EREVOKED);
    }
    move_checked(s, pair, WRITE, list.blocks, BLOCKS, list.plan);
    trl_plan_release(list.plan);
}
