/* SPDX-License-Identifier: Apache-2.0 */
/* Notifications: after the data, exactly once, and never dropped. */
#include "data.h"

static void expect_no_notification(struct side *s)
{
    char payload[TRL_NOTIFY_MAX];
    expect_status(trl_next_notification(s->node, payload, sizeof(payload), NULL, MOMENT),
                  TRL_EAGAIN);
}

static uint64_t next_number(struct side *s)
{
    uint64_t number, from = 0;
    expect_eq(trl_next_notification(s->node, &number, sizeof(number), &from, PATIENCE), 8);
    expect_eq(from, trl_peer_id(s->peer));
    return number;
}

static int notify_now(trl_peer *peer, const void *payload, size_t size)
{
    trl_op *op = NULL;
    int status = trl_notify(peer, payload, size, NULL, &op);
    return status ? status : trl_op_finish(op, NULL);
}

/* The server hears of the end from the notification alone, and uses the memory at once. */
static void notified_transfers(struct side *s, enum direction way)
{
    const uint64_t sizes[] = {8, 3000, 40 * KIB, MIB + 1, bulk_size(s)};
    struct buffer_pair *pair = pair_new(s, bulk_size(s), POOL);
    bool source = s->client == (way == WRITE);
    for (uint64_t i = 0; i < COUNT(sizes); i++) {
        uint64_t size = sizes[i], seed = 100 + i, tail = size < KIB ? size : KIB;
        struct trl_block block = {0, 0, size};
        struct trl_transfer what = transfer_of(pair, &block, 1);
        what.notify = &size;
        what.notify_size = sizeof(size);
        note("%" PRIu64 " bytes", size);
        fill_range(pair->buffer, 0, size, source ? seed : MARKER_SEED);
        meet();
        if (s->client)
            expect_ok(transfer(s->peer, way, &what, NULL));
        else
            expect_eq(next_number(s), size);
        /* The tail first, since it is the likeliest to be late. */
        if (source) {
            fill_range(pair->buffer, size - tail, tail, MARKER_SEED);
            fill_range(pair->buffer, 0, size, MARKER_SEED);
        } else {
            expect_range(pair->buffer, size - tail, tail, seed, size - tail);
            expect_range(pair->buffer, 0, size, seed, 0);
        }
        meet();
    }
    expect_no_notification(s);
}

CASE(notify_after_a_write_has_landed)
{
    notified_transfers(s, WRITE);
}

CASE(notify_after_a_read_has_left)
{
    notified_transfers(s, READ);
}

CASE(notify_exactly_once)
{
    enum {
        DEPTH = 64
    };
    uint64_t count = scaled(s, 6400);
    struct buffer_pair *pair = pair_new(s, 200 * KIB, POOL);
    trl_queue *queue = queue_new(s);
    bool *seen = scratch(count);
    for (uint64_t i = 0; s->client && i < count + DEPTH; i++) {
        if (i >= DEPTH)
            expect_ok(queue_next(queue).status);
        if (i >= count)
            continue;
        /* Reads and writes keep apart, since their order is free. */
        uint64_t at = i % 3 == READ ? 100 * KIB : 0;
        struct trl_block block = {at, at, i % 31 ? i % 5 * 100 : 100 * KIB};
        struct trl_op_opts opts = TRL_INIT(trl_op_opts, .queue = queue);
        struct trl_transfer what = transfer_of(pair, &block, 1);
        what.notify = &i;
        what.notify_size = sizeof(i);
        if (i % 3 == 2)
            expect_ok(trl_notify(s->peer, &i, sizeof(i), &opts, NULL));
        else
            expect_ok(post(s->peer, i % 3, &what, &opts, NULL));
    }
    for (uint64_t i = 0; !s->client && i < count; i++) {
        uint64_t number = next_number(s);
        expect(number < count && !seen[number]);
        seen[number] = true;
    }
    meet();
    expect_no_notification(s);
}

CASE(notify_sizes)
{
    const size_t sizes[] = {0,
                            1,
                            900,
                            1023,
                            1024,
                            1025,
                            TRL_NOTIFY_MAX,
                            TRL_NOTIFY_MAX + 1,
                            64 * KIB,
                            64 * KIB + 1,
                            scaled(s, TRL_NOTIFY_LONG_MAX)};
    struct buffer_pair *pair = pair_new(s, 64, POOL);
    char *sent = scratch(TRL_NOTIFY_LONG_MAX + 1), *got = scratch(TRL_NOTIFY_LONG_MAX);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    what.notify = sent;
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        size_t size = what.notify_size = sizes[i / 2];
        pattern(sent, i, 0, size);
        if (s->client) {
            expect_ok(i % 2 ? transfer(s->peer, WRITE, &what, NULL)
                            : notify_now(s->peer, sent, size));
            continue;
        }
        if (size)
            expect_error(trl_next_notification(s->node, got, size - 1, NULL, PATIENCE), TRL_ETOOBIG,
                         "");
        expect_eq(trl_next_notification(s->node, got, size, NULL, PATIENCE), size);
        expect(!memcmp(got, sent, size));
    }
    if (s->client) {
        what.notify_size = TRL_NOTIFY_LONG_MAX + 1;
        expect_error(trl_notify(s->peer, sent, what.notify_size, NULL, NULL), TRL_ELIMIT, "16 MiB");
        expect_error(trl_write(s->peer, &what, NULL, NULL), TRL_ELIMIT, "16 MiB");
    }
    meet();
    expect_no_notification(s);
}

static void expect_notification(struct side *s, uint64_t topic, uint64_t seed, size_t size)
{
    struct trl_notification *got = NULL;
    char *want = scratch(size);
    pattern(want, seed, 0, size);
    expect_ok(trl_topic_next(s->node, topic, PATIENCE, &got));
    expect_eq(got->peer_id, trl_peer_id(s->peer));
    expect_eq(got->size, size);
    expect(!memcmp(got->payload, want, size));
    trl_notification_release(got);
}

CASE(notify_topics_keep_apart)
{
    static const uint64_t topics[] = {0, 7, UINT64_MAX - 1};
    static const size_t sizes[] = {8, 100 * KIB, 5};
    struct buffer_pair *pair = pair_new(s, 64, POOL);
    struct trl_notification *none = NULL;
    char *sent = scratch(100 * KIB);
    int fd = trl_topic_fd(s->node, topics[1]);
    expect(!readable(fd, 0));
    meet();
    for (size_t i = 0; s->client && i < COUNT(sizes) * COUNT(topics); i++) {
        struct trl_op_opts opts = TRL_INIT(trl_op_opts, .topic = topics[i % COUNT(topics)]);
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        trl_op *op = NULL;
        what.notify = sent;
        what.notify_size = sizes[i / COUNT(topics)];
        pattern(sent, i, 0, what.notify_size);
        expect_ok(i % 2 ? trl_write(s->peer, &what, &opts, &op)
                        : trl_notify(s->peer, sent, what.notify_size, &opts, &op));
        expect_ok(trl_op_finish(op, NULL));
    }
    meet();
    for (size_t topic = COUNT(topics); !s->client && topic--;) {
        expect_eq(readable(fd, 0), topic >= 1);
        for (size_t i = 0; i < COUNT(sizes); i++)
            expect_notification(s, topics[topic], i * COUNT(topics) + topic, sizes[i]);
        expect_error(trl_topic_next(s->node, topics[topic], 0, &none), TRL_EAGAIN, "no notif");
    }
}

CASE(notify_long_ones_keep_their_order_past_a_cancelled_one, .least = SCALE_SMALL)
{
    const size_t sizes[] = {TRL_NOTIFY_LONG_MAX, 6 * MIB, 10, MIB + 1};
    char *sent = scratch(TRL_NOTIFY_LONG_MAX);
    trl_op *ops[COUNT(sizes)];
    meet();
    if (s->client) {
        pause_other();
        for (size_t i = 0; i < COUNT(sizes); i++) {
            pattern(sent, i, 0, sizes[i]);
            expect_ok(trl_notify(s->peer, sent, sizes[i], NULL, &ops[i]));
        }
        trl_op_cancel(ops[0]);
        expect_status(trl_op_finish(ops[0], NULL), TRL_ECANCELLED);
        resume_other();
    }
    for (size_t i = 1; i < COUNT(sizes); i++) {
        if (s->client)
            expect_ok(trl_op_finish(ops[i], NULL));
        else
            expect_notification(s, 0, i, sizes[i]);
    }
    meet();
    expect_no_notification(s);
}

CASE(notify_while_connecting_and_then_leave)
{
    uint64_t number = 7;
    trl_peer *peer = NULL;
    if (s->client) {
        expect_ok(trl_connect_start(s->node, s->address, PATIENCE, &peer));
        expect_ok(trl_notify(peer, &number, sizeof(number), NULL, NULL));
        trl_peer_release(peer);
    } else {
        expect_eq(trl_next_notification(s->node, &number, sizeof(number), NULL, PATIENCE), 8);
    }
}

CASE(notify_not_after_a_failure)
{
    struct buffer_pair *pair = pair_new(s, MIB, POOL);
    pair_revoke(pair);
    meet();
    const uint64_t sizes[] = {8, MIB};
    for (size_t i = 0; s->client && i < COUNT(sizes); i++) {
        struct trl_block block = {0, 0, sizes[i]};
        struct trl_transfer what = transfer_of(pair, &block, 1);
        what.notify = "done";
        what.notify_size = 4;
        EACH_DIRECTION (way)
            expect_error(transfer(s->peer, way, &what, NULL), TRL_EREVOKED, "");
    }
    meet();
    expect_no_notification(s);
}

CASE(notify_descriptor)
{
    int fd = trl_notification_fd(s->node);
    expect(!readable(fd, 0));
    for (uint64_t round = 0; round < 3; round++) {
        meet();
        for (int i = 0; i < 2; i++)
            expect_ok(notify_now(s->peer, &round, sizeof(round)));
        for (int i = 0; i < 2; i++) {
            uint64_t number;
            expect(readable(fd, PATIENCE));
            expect_eq(trl_next_notification(s->node, &number, sizeof(number), NULL, 0), 8);
            expect_eq(number, round);
        }
        expect(!readable(fd, 0));
    }
}

CASE(notify_flood_with_a_slow_receiver)
{
    uint64_t count = scaled(s, 16384), ended = 0, payload[TRL_NOTIFY_MAX / 8];
    trl_queue *queue = queue_new(s);
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .queue = queue, .timeout_ns = TRL_FOREVER);
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    for (uint64_t i = 0; s->client && i < count; i++) {
        pattern(payload, i, 0, sizeof(payload));
        payload[0] = i;
        expect_ok(trl_notify(s->peer, payload, sizeof(payload), &opts, NULL));
    }
    for (; trl_queue_poll(queue, &result, 1, MOMENT); ended++)
        expect_ok(result.status);
    /* A receiver must not hold 64 MiB for one peer, nor hold up its other traffic. */
    expect(s->scale < SCALE_FULL || ended < count);
    expect_healthy(s);

    bool *seen = scratch(count);
    for (; s->client && ended < count; ended++)
        expect_ok(queue_next(queue).status);
    for (uint64_t i = 0; !s->client && i < count; i++) {
        uint64_t want[COUNT(payload)];
        expect_eq(trl_next_notification(s->node, payload, sizeof(payload), NULL, PATIENCE),
                  sizeof(payload));
        expect(payload[0] < count && !seen[payload[0]]);
        seen[payload[0]] = true;
        pattern(want, payload[0], 0, sizeof(want));
        expect(!memcmp(payload + 1, want + 1, sizeof(want) - 8));
    }
    meet();
    expect_no_notification(s);
}
