/* SPDX-License-Identifier: Apache-2.0 */
/* Tagged messages, eager and large. */
#include "data.h"

#define SMALL UINT64_C(200)
#define LARGE (300 * KIB) /* above every rail's eager limit */

/* Posts this side's half of a message: the client sends and the server receives. */
static trl_op *start(struct side *s, trl_channel *channel, uint64_t tag, struct buffer *buffer,
                     uint64_t offset, uint64_t size)
{
    trl_op *op = NULL;
    char *data = buffer->addr + offset;
    if (s->client)
        expect_ok(trl_send(channel, tag, buffer->region, data, size, NULL, &op));
    else
        expect_ok(trl_recv(channel, tag, buffer->region, data, size, NULL, &op));
    return op;
}

static void expect_no_message(trl_channel *channel)
{
    trl_op *op = NULL;
    char byte;
    expect_ok(trl_recv(channel, TRL_ANY_TAG, NULL, &byte, 1,
                       &TRL_INIT(trl_op_opts, .timeout_ns = MOMENT), &op));
    expect_status(trl_op_finish(op, NULL), TRL_EDEADLINE);
}

static struct buffer *seeded(struct side *s, uint64_t size)
{
    struct buffer *buffer = buffer_new(s, size, POOL);
    fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    return buffer;
}

static void every_size(struct side *s, struct buffer *buffer, bool client_first)
{
    const uint64_t *sizes, offset = buffer->memory == POOL ? 256 : 3, spare = 100;
    size_t count = edge_sizes(s, &sizes);
    trl_channel *channel = channel_new(s, 1);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t size = sizes[i], seed = 100 + i;
        note("a message of %" PRIu64 " bytes", size);
        fill_range(buffer, 0, offset + size + spare, s->client ? seed : MARKER_SEED);
        if (s->client != client_first)
            meet();
        trl_op *op = start(s, channel, i, buffer, offset, size + (s->client ? 0 : i % 2 * spare));
        if (s->client == client_first)
            meet();
        expect_message(op, i, size);
        if (!s->client)
            expect_landed(buffer, offset + size + spare, WRITE,
                          &(struct trl_block){offset, offset, size}, 1, seed, MARKER_SEED);
    }
}

CASE(message_sizes_receiver_first)
{
    every_size(s, buffer_new(s, bulk_size(s) + KIB, POOL), false);
}

CASE(message_sizes_sender_first)
{
    every_size(s, buffer_new(s, bulk_size(s) + KIB, PLAIN), true);
}

CASE(message_sizes_without_a_region)
{
    struct buffer *buffer = buffer_new(s, bulk_size(s) + KIB, NO_PIN);
    buffer_release(buffer);
    every_size(s, buffer, true);
}

CASE(message_order_across_sizes)
{
    enum {
        DEPTH = 16
    };
    static const uint64_t limits[] = {1, 100, 100, 5000, 70 * KIB, LARGE};
    struct buffer *buffer = seeded(s, DEPTH * LARGE);
    trl_channel *channel = channel_new(s, 1);
    trl_op *ops[DEPTH];
    uint64_t sizes[DEPTH], dice = 1, count = DEPTH + scaled(s, 1000);
    for (uint64_t i = 0; i < count + DEPTH; i++) {
        uint64_t slot = i % DEPTH, at = slot * LARGE;
        if (i >= DEPTH) {
            expect_message(ops[slot], i - DEPTH, sizes[slot]);
            expect_range(buffer, at, sizes[slot], 100 + i - DEPTH, at);
        }
        if (i >= count)
            continue;
        sizes[slot] = draw(&dice, limits[draw(&dice, COUNT(limits))]);
        if (s->client)
            fill_range(buffer, at, sizes[slot], 100 + i);
        ops[slot] = start(s, channel, s->client ? i : TRL_ANY_TAG, buffer, at,
                          s->client ? sizes[slot] : LARGE);
    }
}

static void match_tags(struct side *s, trl_channel *channel, uint64_t size, bool client_first)
{
    /* Receive i takes message `takes[i]`, whichever side posts first. */
    static const uint64_t sent[] = {5, 0, 5, 7, TRL_ANY_TAG - 1, 0};
    static const uint64_t wanted[] = {TRL_ANY_TAG - 1, 0, TRL_ANY_TAG, 5, 0, TRL_ANY_TAG};
    static const uint64_t takes[] = {4, 1, 0, 2, 5, 3};
    struct buffer *buffer = seeded(s, COUNT(sent) * size);
    trl_op *ops[COUNT(sent)];
    note("%" PRIu64 " bytes, %s first", size, client_first ? "sender" : "receiver");
    if (s->client != client_first)
        meet();
    for (size_t i = 0; i < COUNT(sent); i++)
        ops[i] = start(s, channel, s->client ? sent[i] : wanted[i], buffer, i * size, size);
    if (s->client == client_first) {
        nap(MOMENT);
        meet();
    }
    for (size_t i = 0; i < COUNT(sent); i++) {
        uint64_t message = s->client ? i : takes[i];
        expect_message(ops[i], sent[message], size);
        expect_range(buffer, i * size, size, CLIENT_SEED, message * size);
    }
}

CASE(message_tags)
{
    trl_channel *channel = channel_new(s, 1);
    for (int i = 0; i < 4; i++)
        match_tags(s, channel, i / 2 ? LARGE : SMALL, i % 2);
}

/* Lists this long are searched through an index, which must keep their order. */
CASE(message_tags_in_reverse_order)
{
    enum {
        TAGS = 300,
        TOTAL = 2 * TAGS
    };
    trl_channel *channel = channel_new(s, 1);
    uint64_t *numbers = scratch(TOTAL * sizeof(*numbers));
    trl_op **ops = (trl_op **)scratch(TOTAL * sizeof(trl_op *));
    for (int receiver_first = 0; receiver_first < 2; receiver_first++) {
        if (s->client == receiver_first)
            meet();
        for (uint64_t i = 0; i < TOTAL; i++) {
            struct trl_op_opts confirm = TRL_INIT(trl_op_opts, .flags = TRL_OP_CONFIRM);
            /* The wildcard is older than the second receive of each tag. */
            uint64_t tag = i == TAGS ? TRL_ANY_TAG : TAGS - 1 - i % TAGS;
            numbers[i] = i;
            if (s->client)
                expect_ok(trl_send(channel, i % TAGS, NULL, &numbers[i], 8, &confirm, &ops[i]));
            else
                expect_ok(trl_recv(channel, tag == 0 && i > TAGS ? TAGS - 1 : tag, NULL,
                                   &numbers[i], 8, NULL, &ops[i]));
        }
        if (!s->client && receiver_first)
            meet();
        for (uint64_t i = 0; i < TOTAL; i++)
            expect_ok(trl_op_finish(ops[i], NULL));
        if (s->client && !receiver_first)
            meet();
        for (uint64_t i = 0; !s->client && i < TOTAL; i++) {
            uint64_t reversed = i / TAGS * TAGS + TAGS - 1 - i % TAGS;
            expect_eq(numbers[i], i == TAGS || i == TOTAL - 1 ? i : reversed);
        }
    }
}

CASE(message_too_big_stays)
{
    trl_channel *channel = channel_new(s, 1);
    for (uint64_t i = 0; i < 4; i++) {
        uint64_t size = i / 2 ? LARGE : SMALL;
        struct buffer *buffer = seeded(s, size);
        bool first = s->client == i % 2;
        if (!first)
            meet();
        trl_op *op =
            start(s, channel, s->client ? i : TRL_ANY_TAG, buffer, 0, s->client ? size : size - 1);
        if (first)
            meet();
        if (!s->client) {
            struct trl_result result = TRL_INIT(trl_result, .status = 0);
            expect_error(trl_op_finish(op, &result), TRL_ETOOBIG, "");
            expect_eq(result.size, size);
            expect_eq(result.tag, i);
            expect_error(recv_now(channel, i, NULL, NULL, 0, &result), TRL_ETOOBIG, "");
            expect_eq(result.size, size);
            expect_pattern(buffer, SERVER_SEED);
            op = start(s, channel, i, buffer, 0, size);
        }
        expect_message(op, i, size);
        expect_pattern(buffer, CLIENT_SEED);
    }
}

CASE(message_small_ends_early_and_large_waits)
{
    struct buffer *small = seeded(s, SMALL), *large = seeded(s, LARGE);
    trl_op *op = NULL;
    if (s->client) {
        trl_channel *channel = channel_new(s, 1);
        expect_message(start(s, channel, 1, small, 0, SMALL), 1, SMALL);
        fill(small, MARKER_SEED);
        op = start(s, channel, 2, large, 0, LARGE);
        expect_status(trl_op_wait(op, MOMENT, NULL), TRL_EAGAIN);
        meet();
        expect_message(op, 2, LARGE);
        fill(large, MARKER_SEED);
        return;
    }
    meet();
    trl_channel *opened_late = channel_new(s, 1);
    expect_message(start(s, opened_late, TRL_ANY_TAG, small, 0, SMALL), 1, SMALL);
    expect_message(start(s, opened_late, TRL_ANY_TAG, large, 0, LARGE), 2, LARGE);
    expect_pattern(small, CLIENT_SEED);
    expect_pattern(large, CLIENT_SEED);
}

/* On a device each takes a copy, which the cancel may find running, or waiting for its turn. */
CASE(message_small_is_not_lost_to_a_cancel)
{
    enum {
        MESSAGES = 8
    };
    struct buffer *buffer = seeded(s, MESSAGES * SMALL);
    trl_channel *channel = channel_new(s, 1);
    if (s->client) {
        trl_op *last = NULL;
        for (uint64_t i = 0; i < MESSAGES; i++)
            expect_message(start(s, channel, i, buffer, i * SMALL, SMALL), i, SMALL);
        expect_ok(trl_send(channel, MESSAGES, NULL, "", 0,
                           &TRL_INIT(trl_op_opts, .flags = TRL_OP_CONFIRM), &last));
        expect_ok(trl_op_finish(last, NULL));
    }
    meet();
    for (uint64_t i = 0; !s->client && i < MESSAGES; i++) {
        struct trl_result result = TRL_INIT(trl_result, .status = 0);
        trl_op *op = start(s, channel, TRL_ANY_TAG, buffer, i * SMALL, SMALL);
        trl_op_cancel(op);
        if (trl_op_finish(op, &result) == TRL_ECANCELLED) {
            expect_range(buffer, i * SMALL, SMALL, SERVER_SEED, i * SMALL);
            expect_message(start(s, channel, TRL_ANY_TAG, buffer, i * SMALL, SMALL), i, SMALL);
        } else {
            expect_ok(result.status);
            expect_eq(result.tag, i);
        }
    }
    expect_pattern(buffer, CLIENT_SEED);
}

CASE(message_small_lands_before_the_goodbye)
{
    enum {
        MESSAGES = 64
    };
    struct buffer *buffer = seeded(s, MESSAGES * SMALL);
    trl_channel *channel = channel_new(s, 1);
    trl_op *ops[MESSAGES];
    if (s->client)
        meet();
    for (uint64_t i = 0; i < MESSAGES; i++)
        ops[i] = start(s, channel, s->client ? i : TRL_ANY_TAG, buffer, i * SMALL, SMALL);
    if (s->client)
        trl_peer_disconnect(s->peer);
    else
        meet();
    for (uint64_t i = 0; i < MESSAGES; i++)
        expect_message(ops[i], i, SMALL);
    expect_pattern(buffer, CLIENT_SEED);
}

CASE(message_confirmed)
{
    trl_channel *channel = channel_new(s, 1);
    char text[8] = "";
    if (s->client) {
        struct trl_op_opts confirm = TRL_INIT(trl_op_opts, .flags = TRL_OP_CONFIRM);
        trl_op *op = NULL;
        pause_other();
        expect_ok(trl_send(channel, 1, NULL, "confirm", 8, &confirm, &op));
        expect_status(trl_op_wait(op, MOMENT, NULL), TRL_EAGAIN);
        resume_other();
        expect_message(op, 1, 8);
        meet();
        return;
    }
    meet();
    expect_ok(recv_now(channel, 1, NULL, text, sizeof(text), NULL));
    expect_text(text, "confirm");
}

CASE(message_ping_pong)
{
    trl_channel *channel = channel_new(s, 1);
    for (uint64_t i = 0, count = scaled(s, 2048); i < count; i++) {
        uint64_t ball = i;
        if (s->client == i % 2) {
            expect_ok(send_now(channel, 0, NULL, &ball, sizeof(ball)));
        } else {
            ball = UINT64_MAX;
            expect_ok(recv_now(channel, 0, NULL, &ball, sizeof(ball), NULL));
            expect_eq(ball, i);
        }
    }
}

CASE(message_flood_with_a_slow_receiver)
{
    enum {
        SIZE = 900,
        SHIFTS = 1000
    };
    uint64_t count = scaled(s, 64000), ended = 0;
    trl_channel *channel = channel_new(s, 1), *beside = channel_new(s, 2);
    trl_queue *queue = queue_new(s);
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .queue = queue, .timeout_ns = TRL_FOREVER);
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    char source[SIZE + SHIFTS], got[SIZE];
    pattern(source, CLIENT_SEED, 0, sizeof(source));
    for (uint64_t i = 0; s->client && i < count; i++)
        expect_ok(trl_send(channel, i, NULL, source + i % SHIFTS, SIZE, &opts, NULL));
    for (; trl_queue_poll(queue, &result, 1, MOMENT); ended++)
        expect_ok(result.status);
    /* Nobody may hold 55 MiB for one channel, nor hold up the others. */
    expect(s->scale < SCALE_FULL || ended < count);
    expect_ok(s->client ? send_now(beside, 0, NULL, source, 8)
                        : recv_now(beside, 0, NULL, got, 8, NULL));
    expect_healthy(s);

    for (; s->client && ended < count; ended++)
        expect_ok(queue_next(queue).status);
    for (uint64_t i = 0; !s->client && i < count; i++) {
        expect_ok(recv_now(channel, TRL_ANY_TAG, NULL, got, SIZE, &result));
        expect_eq(result.tag, i);
        expect(result.size == SIZE && !memcmp(got, source + i % SHIFTS, SIZE));
    }
    expect_no_message(channel);
}

CASE(channels_keep_apart)
{
    static const uint64_t ids[] = {0, 1, UINT64_C(1) << 32, (UINT64_C(1) << 63) - 1};
    trl_channel *channels[COUNT(ids)], *elsewhere = NULL;
    for (size_t i = 0; i < COUNT(ids); i++)
        channels[i] = channel_new(s, ids[i]);
    expect_ok(trl_channel_open(peer_new(s, s->node), ids[0], &elsewhere));
    for (size_t i = 0; i < COUNT(ids); i++)
        expect_ok(send_now(channels[i], 9, NULL, &ids[i], sizeof(ids[i])));
    expect_no_message(elsewhere);
    for (size_t i = COUNT(ids); i--;) {
        uint64_t id = 99;
        expect_ok(recv_now(channels[i], 9, NULL, &id, sizeof(id), NULL));
        expect_eq(id, ids[i]);
    }
    trl_channel_close(elsewhere);
}

CASE(channels_up_to_the_limit, .least = SCALE_SMALL)
{
    trl_channel *channels[TRL_CHANNELS_MAX], *extra = NULL;
    for (uint64_t id = 0; id < COUNT(channels); id++)
        channels[id] = channel_new(s, id);
    expect_error(trl_channel_open(s->peer, TRL_CHANNELS_MAX, &extra), TRL_ELIMIT, "4096");
    expect(!extra);
    for (uint64_t id = 0; id < COUNT(channels); id++)
        expect_ok(trl_send(channels[id], id, NULL, NULL, 0, NULL, NULL));
    for (uint64_t id = 0; id < COUNT(channels); id++)
        expect_ok(recv_now(channels[id], id, NULL, NULL, 0, NULL));
}

CASE(channel_close_cancels_and_drops)
{
    struct buffer *buffer = seeded(s, LARGE);
    trl_channel *channel = NULL;
    trl_op *unread = NULL;
    expect_ok(trl_channel_open(s->peer, 1, &channel));
    if (s->client) {
        expect_ok(trl_send(channel, 1, NULL, "unread", 7,
                           &TRL_INIT(trl_op_opts, .flags = TRL_OP_CONFIRM), &unread));
        expect_ok(trl_op_finish(unread, NULL));
    }
    trl_op *unmatched = start(s, channel, s->client ? 2 : 3, buffer, 0, LARGE);
    meet();
    if (s->client) {
        trl_channel_close(channel);
        expect_error(trl_op_finish(unmatched, NULL), TRL_ECANCELLED, "");
    }
    expect_healthy(s);
    if (!s->client) {
        trl_channel_close(channel);
        expect_error(trl_op_finish(unmatched, NULL), TRL_ECANCELLED, "");
        expect_pattern(buffer, SERVER_SEED);
    }

    channel = channel_new(s, 1);
    expect_no_message(channel);
    meet();
    expect_message(start(s, channel, s->client ? 4 : TRL_ANY_TAG, buffer, 0, LARGE), 4, LARGE);
    expect_pattern(buffer, CLIENT_SEED);
}

CASE(channel_release_keeps_what_is_unread)
{
    struct buffer *buffer = seeded(s, LARGE);
    trl_channel *channel = NULL;
    trl_op *small = NULL, *large = NULL;
    expect_ok(trl_channel_open(s->peer, 1, &channel));
    if (s->client) {
        large = start(s, channel, 1, buffer, 0, LARGE);
        expect_ok(trl_send(channel, 2, NULL, "unread", 7,
                           &TRL_INIT(trl_op_opts, .flags = TRL_OP_CONFIRM), &small));
        expect_ok(trl_op_finish(small, NULL));
    }
    meet();
    if (s->client) {
        expect_ok(trl_op_finish(large, NULL));
        trl_channel_release(channel);
        return;
    }
    trl_op *unmatched = start(s, channel, 3, buffer, 0, LARGE);
    trl_channel_release(channel);
    expect_error(trl_op_finish(unmatched, NULL), TRL_ECANCELLED, "");
    channel = channel_new(s, 1);
    expect_message(start(s, channel, TRL_ANY_TAG, buffer, 0, LARGE), 1, LARGE);
    expect_pattern(buffer, CLIENT_SEED);
    expect_message(start(s, channel, TRL_ANY_TAG, buffer, 0, LARGE), 2, 7);
}

/* One side gives up on its half, by deadline or cancel. The next pair must still match. */
static void give_up(struct side *s, trl_channel *channel, bool sender, bool cancel)
{
    struct buffer *abandoned = buffer_new(s, LARGE, POOL), *buffer = seeded(s, LARGE);
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = cancel ? TRL_FOREVER : MOMENT);
    note("the %s gives up by %s", sender ? "sender" : "receiver", cancel ? "cancel" : "deadline");
    fill(abandoned, MARKER_SEED);
    if (s->client == sender) {
        trl_op *op = NULL;
        int64_t began = now();
        if (sender)
            expect_ok(trl_send(channel, 1, abandoned->region, abandoned->addr, LARGE, &opts, &op));
        else
            expect_ok(trl_recv(channel, 1, abandoned->region, abandoned->addr, LARGE, &opts, &op));
        if (cancel) {
            expect_status(trl_op_wait(op, MOMENT, NULL), TRL_EAGAIN);
            trl_op_cancel(op);
        }
        expect_error(trl_op_finish(op, NULL), cancel ? TRL_ECANCELLED : TRL_EDEADLINE, "");
        expect(now() - began >= MOMENT);
    }
    meet();
    expect_message(start(s, channel, 1, buffer, 0, LARGE), 1, LARGE);
    expect_pattern(buffer, CLIENT_SEED);
    expect_pattern(abandoned, MARKER_SEED);
}

CASE(message_given_up_is_never_matched)
{
    trl_channel *channel = channel_new(s, 1);
    for (int i = 0; i < 4; i++)
        give_up(s, channel, i / 2, i % 2);
}

CASE(message_outside_its_region)
{
    struct buffer *buffer = seeded(s, KIB), *constant = buffer_new(s, KIB, READ_ONLY);
    trl_channel *channel = channel_new(s, 1);
    trl_region *region = buffer->region;
    expect_error(send_now(channel, 0, region, buffer->addr + 1, KIB), TRL_ERANGE, "");
    expect_error(send_now(channel, 0, region, buffer->addr - 1, 8), TRL_ERANGE, "");
    expect_error(send_now(channel, 0, region, buffer->addr + 8, UINT64_MAX), TRL_ERANGE, "");
    expect_error(recv_now(channel, 0, region, buffer->addr, KIB + 1, NULL), TRL_ERANGE, "");
    expect_error(recv_now(channel, 0, constant->region, constant->addr, KIB, NULL), TRL_EACCESS,
                 "");
    expect_error(send_now(channel, 0, NULL, NULL, 8), TRL_EINVAL, "");
    expect_error(send_now(channel, TRL_ANY_TAG, NULL, "", 1), TRL_EINVAL, "tag");
    meet();
    expect_no_message(channel);
}
