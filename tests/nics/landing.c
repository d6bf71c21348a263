/* SPDX-License-Identifier: Apache-2.0 */
/* Two NICs that acknowledge a write, and hold its bytes for as long as they may. */
#include "nics.h"

#define FIRST_SEED 100

enum kind {
    PLAIN_WRITE,
    NOTIFIED_WRITE,
    PLAIN_READ,
    MESSAGE,
    KINDS
};

struct mover {
    struct side *s;
    struct buffer_pair *pair;
    trl_channel *channel;
    uint64_t seed;
};

static struct mover mover_new(struct side *s, const char *device)
{
    start(s);
    steer(s, "set * landing=forever gpu_flush=1");
    s->device = device;
    join(s, "verbs", "");
    return (struct mover){s, pair_new(s, SIZE, POOL), channel_new(s, 1), FIRST_SEED};
}

static trl_op *begin(struct mover *m, enum kind kind, uint64_t size)
{
    struct buffer *buffer = m->pair->buffer;
    struct trl_block block = {0, 0, size};
    struct trl_transfer what = transfer_of(m->pair, &block, 1);
    trl_op *op = NULL;
    note("kind %d, %" PRIu64 " bytes", kind, size);
    m->seed++;
    fill_range(buffer, 0, size, m->s->client == (kind != PLAIN_READ) ? m->seed : MARKER_SEED);
    what.notify = kind == NOTIFIED_WRITE ? "" : NULL;
    if (kind == MESSAGE && !m->s->client)
        expect_ok(trl_recv(m->channel, 0, buffer->region, buffer->addr, size, NULL, &op));
    meet();
    if (kind == MESSAGE && m->s->client)
        expect_ok(trl_send(m->channel, 0, buffer->region, buffer->addr, size, NULL, &op));
    else if (m->s->client)
        expect_ok(post(m->s->peer, kind == PLAIN_READ ? READ : WRITE, &what, NULL, &op));
    return op;
}

/* Each side looks at the first moment at which it is entitled to. */
static void end(struct mover *m, enum kind kind, uint64_t size, trl_op *op)
{
    if (op)
        expect_ok(trl_op_finish(op, NULL));
    if (kind == PLAIN_WRITE)
        meet();
    if (kind == NOTIFIED_WRITE && !m->s->client)
        expect_eq(trl_next_notification(m->s->node, NULL, 0, NULL, PATIENCE), 0);
    if (m->s->client == (kind == PLAIN_READ))
        expect_range(m->pair->buffer, 0, size, m->seed, 0);
    meet();
}

static void move_each_kind(struct mover m)
{
    static const uint64_t sizes[] = {SIZE, 1, 5 * KIB, 9 * KIB, 130 * KIB, MIB + 1, SIZE};
    for (enum kind kind = 0; kind < KINDS; kind++)
        for (size_t i = 0; i < COUNT(sizes); i++)
            end(&m, kind, sizes[i], begin(&m, kind, sizes[i]));
    /* A busy machine can make either NIC look slow, and so leave it few bytes. */
    expect(softnic("get sent 0/mlx5_0") >= (int64_t)(64 * KIB));
    expect(softnic("get sent 0/mlx5_1") >= (int64_t)(64 * KIB));
}

CASE(landing_in_host_memory_precedes_the_news, .start = APART)
{
    move_each_kind(mover_new(s, "cpu"));
    expect_eq(softnic("get flushes"), 0);
}

CASE(landing_in_device_memory_is_flushed, .start = APART)
{
    move_each_kind(mover_new(s, "emulated"));
    expect(softnic("get flushes"));
}

/* The NIC at the destination fails after it has taken some of the bytes. */
static void lose_a_nic(struct mover *m, enum kind kind, const char *event)
{
    int64_t before = softnic("get received mlx5_1");
    trl_op *op = begin(m, kind, SIZE);
    if (m->s->client) {
        while (softnic("get received mlx5_1") < before + (int64_t)MIB &&
               trl_op_wait(op, TRL_MSEC, NULL) == TRL_EAGAIN)
            continue;
        softnic("event %d/mlx5_1 %s", kind == PLAIN_READ ? CLIENT_HOST : SERVER_HOST, event);
    }
    end(m, kind, SIZE, op);
}

CASE(landing_is_flushed_when_a_rail_dies, .start = APART)
{
    struct mover m = mover_new(s, "emulated");
    steer(s, "set * qp_mbps=200");
    for (enum kind kind = 0; kind < KINDS; kind++) {
        lose_a_nic(&m, kind, "qp_fatal");
        eventually(rail_of(s->peer, 1).resets > (uint64_t)kind);
        await_active(s->peer, 1);
    }
    for (enum kind kind = 0; kind < KINDS; kind++) {
        m = mover_new(s, "emulated");
        steer(s, "set * qp_mbps=200");
        lose_a_nic(&m, kind, "device_fatal");
    }
}

CASE(landing_under_a_grant_for_each_request_makes_no_queue_pair, .start = APART)
{
    struct mover m = mover_new(s, "emulated");
    int64_t made = softnic("get qps_made");
    expect(softnic("get dma_bufs"));
    unsigned stalls = 0;
    for (unsigned i = 0; i < 1000; i++) {
        struct buffer_pair *pair = pair_grant(m.pair->buffer, s->client ? NULL : ALL_ACCESS);
        if (s->client)
            expect_ok(transfer_block(s->peer, i % 2 ? READ : WRITE, pair,
                                     (struct trl_block){0, 0, 128 * KIB}));
        meet();
        int64_t began = now();
        pair_revoke(pair);
        stalls += now() - began >= 100 * TRL_MSEC;
    }
    /* A peer that a busy machine holds up for that long is rightly shut out, but only now and
     * then. */
    if (s->client)
        hear(&stalls, sizeof(stalls));
    else
        tell(&stalls, sizeof(stalls));
    expect(stalls <= 3);
    expect(softnic("get qps_made") <= made * (1 + stalls));
    expect((unsigned)resets_of(s->node, s->peer) <= 2 * stalls);
}
