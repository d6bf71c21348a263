/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Receives that are posted in a flood take a fast path, and must end like any others. A slow build
 * may post too few in a row to reach that path; the simulator reaches it whatever its speed.
 */
#include "data.h"

enum {
    FLOOD = 200,
    LAST = FLOOD - 1
};

struct flood {
    trl_channel *channel;
    trl_region *region;
    uint64_t slots[FLOOD];
    trl_op *ops[FLOOD];
};

static struct flood *flood_new(struct side *s)
{
    struct flood *flood = scratch(sizeof(*flood));
    expect_ok(trl_channel_open(s->peer, 1, &flood->channel));
    expect_ok(
        trl_region_register(s->node, flood->slots, sizeof(flood->slots), NULL, &flood->region));
    return flood;
}

/* Receive i wants tag i. */
static void flood_post(struct flood *flood, int64_t timeout)
{
    for (uint64_t i = 0; i < FLOOD; i++)
        expect_ok(trl_recv(flood->channel, i, flood->region, &flood->slots[i], sizeof(i),
                           &TRL_INIT(trl_op_opts, .timeout_ns = timeout), &flood->ops[i]));
}

/* They have ended already, with no wait in which the library could catch up. */
static void expect_ended(struct flood *flood, unsigned from, unsigned to, int status)
{
    for (unsigned i = to; i-- > from;) {
        expect_status(trl_op_wait(flood->ops[i], 0, NULL), status);
        trl_op_release(flood->ops[i]);
    }
}

static void flood_release(struct flood *flood)
{
    trl_channel_close(flood->channel);
    trl_region_release(flood->region);
}

CASE(flood_of_receives_is_cancelled)
{
    struct flood *flood = flood_new(s);
    flood_post(flood, 0);
    trl_op_cancel(flood->ops[LAST]);
    expect_ended(flood, LAST, FLOOD, TRL_ECANCELLED);
    expect_status(trl_op_wait(flood->ops[LAST - 1], 0, NULL), TRL_EAGAIN);
    flood_release(flood);
    expect_ended(flood, 0, LAST, TRL_ECANCELLED);
}

CASE(flood_of_receives_loses_its_region)
{
    struct flood *flood = flood_new(s);
    flood_post(flood, 0);
    trl_region_release(flood->region);
    expect_ended(flood, 0, FLOOD, TRL_ECANCELLED);
    trl_channel_close(flood->channel);
}

CASE(flood_of_receives_loses_its_channel)
{
    struct flood *flood = flood_new(s);
    flood_post(flood, 0);
    trl_channel_close(flood->channel);
    expect_ended(flood, 0, FLOOD, TRL_ECANCELLED);
    trl_region_release(flood->region);
}

CASE(flood_of_receives_loses_its_node)
{
    struct flood *flood = flood_new(s);
    meet();
    if (s->client) {
        flood_post(flood, 0);
        trl_node_stop(s->node);
        expect_ended(flood, 0, FLOOD, TRL_ESTOPPED);
    }
    flood_release(flood);
}

/* Shorter timeouts are never left to a sweep. */
CASE(flood_of_receives_passes_its_deadline, .least = SCALE_SMALL)
{
    struct flood *flood = flood_new(s);
    flood_post(flood, TRL_SEC);
    for (unsigned i = 0; i < FLOOD; i++)
        expect_status(trl_op_finish(flood->ops[i], NULL), TRL_EDEADLINE);
    flood_release(flood);
}

enum oddity {
    NONE,
    SWAPPED,
    TOO_BIG,
    ODDITIES
};

/* The oddity concerns the last two messages. */
static void send_flood(struct flood *flood, enum oddity oddity)
{
    trl_op *op = NULL;
    char go;
    for (uint64_t i = 0; i < FLOOD; i++)
        flood->slots[i] = ~i;
    expect_ok(trl_recv(flood->channel, 0, NULL, &go, 1, NULL, &op));
    meet();
    expect_ok(trl_op_finish(op, NULL));
    for (uint64_t i = 0; i < FLOOD; i++) {
        uint64_t tag = oddity == SWAPPED && i >= LAST - 1 ? i ^ 1 : i;
        bool big = oddity == TOO_BIG && i == LAST;
        expect_ok(trl_send(flood->channel, tag, flood->region, &flood->slots[big ? 0 : tag],
                           (big ? 2 : 1) * sizeof(i), NULL, &flood->ops[i]));
    }
    for (unsigned i = 0; i < FLOOD; i++)
        expect_ok(trl_op_finish(flood->ops[i], NULL));
}

static void receive_flood(struct flood *flood, enum oddity oddity)
{
    memset(flood->slots, 0, sizeof(flood->slots));
    meet();
    flood_post(flood, 0);
    expect_ok(trl_send(flood->channel, 0, NULL, "!", 1, NULL, NULL));
    for (uint64_t i = 0; i < (oddity == TOO_BIG ? LAST : FLOOD); i++) {
        expect_message(flood->ops[i], i, sizeof(i));
        expect_eq(flood->slots[i], ~i);
    }
    if (oddity != TOO_BIG)
        return;
    expect_status(trl_op_finish(flood->ops[LAST], NULL), TRL_ETOOBIG);
    expect_eq(flood->slots[LAST], 0);
    expect_ok(trl_recv(flood->channel, LAST, flood->region, flood->slots, sizeof(flood->slots),
                       NULL, &flood->ops[LAST]));
    expect_message(flood->ops[LAST], LAST, 2 * sizeof(uint64_t));
}

CASE(flood_of_receives_is_matched)
{
    struct flood *flood = flood_new(s);
    for (unsigned round = 0; round < 2 * ODDITIES; round++) {
        note("round %u", round);
        if (s->client)
            send_flood(flood, round % ODDITIES);
        else
            receive_flood(flood, round % ODDITIES);
    }
    flood_release(flood);
}
