/* SPDX-License-Identifier: Apache-2.0 */
/* Receives that advertise their buffers. The client sends and the server receives. */
#include "data.h"

#define ROOM (300 * KIB) /* above every rail's eager limit */

static trl_op *start(struct side *s, trl_channel *channel, uint64_t tag, struct buffer *buffer,
                     uint64_t offset, uint64_t size, uint32_t send_flags)
{
    struct trl_op_opts opts =
        TRL_INIT(trl_op_opts, .flags = s->client ? send_flags : TRL_OP_ADVERTISE);
    char *data = buffer->addr + offset;
    trl_op *op = NULL;
    expect_ok(s->client ? trl_send(channel, tag, buffer->region, data, size, &opts, &op)
                        : trl_recv(channel, tag, buffer->region, data, size, &opts, &op));
    return op;
}

/* Returns at the client once it knows of all that the server has posted or cancelled. */
static void catch_up(struct side *s, trl_channel *channel)
{
    char byte = 0;
    expect_ok(s->client ? recv_now(channel, 0, NULL, &byte, 1, NULL)
                        : send_now(channel, 0, NULL, &byte, 1));
}

/* More receives than are advertised at once, with empty messages, which go eagerly, among them. */
static void stream(struct side *s, enum memory memory, bool in_advance)
{
    static const uint64_t sizes[] = {ROOM, 1, 200, 70 * KIB, ROOM - 1, 0, 8 * KIB};
    trl_op *ops[80];
    struct trl_block blocks[COUNT(ops)];
    const uint64_t whole = COUNT(ops) * ROOM;
    struct buffer *buffer = buffer_new(s, whole, memory);
    trl_channel *channel = channel_new(s, 1);
    fill(buffer, s->client ? CLIENT_SEED : MARKER_SEED);
    meet();
    if (s->client && in_advance)
        catch_up(s, channel);
    for (uint64_t i = 0; i < COUNT(ops); i++) {
        blocks[i] = (struct trl_block){i * ROOM, i * ROOM, sizes[i % COUNT(sizes)]};
        ops[i] = start(s, channel, i % 3, buffer, i * ROOM, s->client ? blocks[i].size : ROOM,
                       i % 4 == 3 ? TRL_OP_CHECKSUM : 0);
    }
    if (!s->client && in_advance)
        catch_up(s, channel);
    for (uint64_t i = 0; i < COUNT(ops); i++)
        expect_message(ops[i], i % 3, blocks[i].size);
    if (!s->client)
        expect_landed(buffer, whole, WRITE, blocks, COUNT(ops), CLIENT_SEED, MARKER_SEED);
}

CASE(advertised_receives_match_in_order)
{
    stream(s, POOL, true);
}

CASE(advertised_receives_cross_their_messages)
{
    stream(s, PLAIN, false);
}

CASE(advertised_receive_that_is_cancelled_or_too_small)
{
    struct buffer *small = buffer_new(s, KIB, POOL), *gone = buffer_new(s, ROOM, POOL);
    struct buffer *buffer = buffer_new(s, ROOM, POOL);
    trl_channel *channel = channel_new(s, 1);
    fill(buffer, s->client ? CLIENT_SEED : MARKER_SEED);
    fill(gone, MARKER_SEED);
    if (s->client) {
        trl_op *op = NULL;
        expect_error(trl_send(channel, 1, NULL, "", 1,
                              &TRL_INIT(trl_op_opts, .flags = TRL_OP_ADVERTISE), &op),
                     TRL_EINVAL, "receive");
        catch_up(s, channel);
    } else {
        trl_op *cancelled = start(s, channel, 1, gone, 0, ROOM, 0);
        trl_op *refused = start(s, channel, TRL_ANY_TAG, small, 0, KIB, 0);
        trl_op_cancel(cancelled);
        expect_error(trl_op_finish(cancelled, NULL), TRL_ECANCELLED, "");
        catch_up(s, channel);
        expect_error(trl_op_finish(refused, NULL), TRL_ETOOBIG, "");
    }
    expect_message(start(s, channel, 1, buffer, 0, ROOM, 0), 1, ROOM);
    expect_pattern(buffer, CLIENT_SEED);
    expect_pattern(gone, MARKER_SEED);
}

/* ---- Ready sends ---------------------------------------------------------------------------- */

static int try_ready(trl_channel *channel, uint64_t tag, struct buffer *buffer, uint64_t offset,
                     uint64_t size, uint32_t flags, trl_op **op)
{
    return trl_send(channel, tag, buffer->region, buffer->addr + offset, size,
                    &TRL_INIT(trl_op_opts, .flags = TRL_OP_READY | flags), op);
}

static trl_op *send_ready(trl_channel *channel, uint64_t tag, struct buffer *buffer,
                          uint64_t offset, uint64_t size, uint32_t flags)
{
    trl_op *op = NULL;
    int status;
    eventually((status = try_ready(channel, tag, buffer, offset, size, flags, &op)) != TRL_EAGAIN);
    expect_ok(status);
    return op;
}

/* An ordinary send among them cancels the RTRs, and so does closing the sender's channel. */
CASE(ready_sends_match_in_order)
{
    static const uint64_t sizes[] = {ROOM, 1, 0, 70 * KIB, ROOM - 1, 200, 8 * KIB};
    static const uint32_t flags[] = {0, 0, TRL_OP_CHECKSUM, 0, TRL_OP_CONFIRM};
    trl_op *ops[80];
    struct trl_block blocks[COUNT(ops)];
    const uint64_t whole = COUNT(ops) * ROOM;
    struct buffer *buffer = buffer_new(s, whole, POOL);
    trl_channel *channel;
    expect_ok(trl_channel_open(s->peer, 1, &channel));
    fill(buffer, s->client ? CLIENT_SEED : MARKER_SEED);
    for (uint64_t i = 0; i < COUNT(ops); i++) {
        uint64_t size = sizes[i % COUNT(sizes)];
        blocks[i] = (struct trl_block){i * ROOM, i * ROOM, size};
        if (!s->client)
            ops[i] = start(s, channel, i % 5 ? i % 3 : TRL_ANY_TAG, buffer, i * ROOM, ROOM, 0);
        else if (i % 11 == 10)
            ops[i] = start(s, channel, i % 3, buffer, i * ROOM, size, 0);
        else
            ops[i] = send_ready(channel, i % 3, buffer, i * ROOM, size, flags[i % COUNT(flags)]);
        if (s->client && i == 0) {
            expect_ok(trl_op_wait(ops[0], PATIENCE, NULL));
            trl_channel_close(channel);
            expect_ok(trl_channel_open(s->peer, 1, &channel));
        }
    }
    for (uint64_t i = 0; i < COUNT(ops); i++)
        expect_message(ops[i], i % 3, blocks[i].size);
    if (!s->client)
        expect_landed(buffer, whole, WRITE, blocks, COUNT(ops), CLIENT_SEED, MARKER_SEED);
    trl_channel_close(channel);
}

CASE(ready_send_needs_a_receive_that_fits)
{
    struct buffer *buffer = buffer_new(s, KIB, POOL);
    trl_channel *channel = channel_new(s, 1);
    trl_op *op = NULL;
    fill(buffer, s->client ? CLIENT_SEED : MARKER_SEED);
    if (s->client) {
        expect_error(try_ready(channel, 1, buffer, 0, 100, 0, &op), TRL_EAGAIN, "advertised");
        expect_error(try_ready(channel, 1, buffer, 0, 100, TRL_OP_AFTER_STREAM, &op), TRL_EINVAL,
                     "no stream");
        expect_error(try_ready(channel, 1, buffer, 0, 100, TRL_OP_NO_FLUSH, &op), TRL_EINVAL,
                     "TRL_OP_NO_FLUSH");
        meet();
        int status;
        eventually((status = try_ready(channel, 1, buffer, 0, 101, 0, &op)) != TRL_EAGAIN);
        expect_status(status, TRL_ETOOBIG);
        expect_status(try_ready(channel, 2, buffer, 0, 100, 0, &op), TRL_EAGAIN);
        expect(!op);
        op = send_ready(channel, 1, buffer, 0, 100, 0);
    } else {
        meet();
        op = start(s, channel, 1, buffer, 0, 100, 0);
    }
    expect_message(op, 1, 100);
    expect_range(buffer, 0, 100, CLIENT_SEED, 0);
}
