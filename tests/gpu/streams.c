/* SPDX-License-Identifier: Apache-2.0 */
/* Ops beside the application's kernels. A kernel waits at a latch, so nothing depends on timing. */
#include "app.h"

#define SIZE (5 * MIB + 3)
#define CAPTURE_GLOBAL 0

static struct buffer_pair *grant_malloc(struct side *s)
{
    struct buffer *buffer = app_buffer(s, MALLOC, SIZE);
    fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    return pair_grant(buffer,
                      s->client ? NULL : &TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE));
}

static struct trl_op_opts after(const struct latch *latch)
{
    return TRL_INIT(trl_op_opts, .flags = TRL_OP_AFTER_STREAM, .stream = latch->stream);
}

/* Queues a kernel that will put the marker's pattern in `buffer`. */
static struct latch *mark_later(struct side *s, struct buffer *buffer, void *stream)
{
    struct buffer *marker = app_buffer(s, MALLOC, buffer->size);
    struct latch *latch = latch_new(stream);
    fill(marker, MARKER_SEED);
    latch_copy(latch, buffer->addr, marker->addr, buffer->size);
    return latch;
}

static void write_after(struct side *s, void *stream)
{
    struct buffer_pair *pair = grant_malloc(s);
    if (s->client) {
        struct latch *latch = mark_later(s, pair->buffer, stream);
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        struct trl_op_opts opts = after(latch);
        trl_op *op = NULL;
        expect_ok(trl_write(s->peer, &what, &opts, &op));
        finish_after_latch(latch, op);
    }
    meet();
    expect_pattern(pair->buffer, MARKER_SEED);
}

CASE(a_write_waits_for_a_side_stream, .start = APART)
{
    app_connect(s);
    write_after(s, stream_new());
}

CASE(a_write_waits_for_the_default_stream, .start = APART)
{
    app_connect(s);
    write_after(s, NULL);
}

CASE(a_read_waits_for_kernels_that_use_its_buffer, .start = APART)
{
    app_connect(s);
    struct buffer_pair *pair = grant_malloc(s);
    if (!s->client)
        return;
    struct buffer *saved = app_buffer(s, MALLOC, SIZE);
    struct latch *latch = latch_new(stream_new());
    latch_copy(latch, saved->addr, pair->buffer->addr, SIZE);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    struct trl_op_opts opts = after(latch);
    trl_op *op = NULL;
    expect_ok(trl_read(s->peer, &what, &opts, &op));
    finish_after_latch(latch, op);
    expect_pattern(saved, CLIENT_SEED);
    expect_pattern(pair->buffer, SERVER_SEED);
}

CASE(a_send_waits_for_its_stream, .start = APART)
{
    static const uint64_t sizes[] = {100, SIZE};
    app_connect(s);
    trl_channel *channel = channel_new(s, 1);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct buffer *buffer = app_buffer(s, MALLOC, sizes[i]);
        fill(buffer, CLIENT_SEED);
        if (s->client) {
            struct latch *latch = mark_later(s, buffer, stream_new());
            struct trl_op_opts opts = after(latch);
            trl_op *op = NULL;
            expect_ok(trl_send(channel, i, buffer->region, buffer->addr, sizes[i], &opts, &op));
            finish_after_latch(latch, op);
        } else {
            expect_ok(recv_now(channel, i, buffer->region, buffer->addr, sizes[i], NULL));
        }
        expect_pattern(buffer, MARKER_SEED);
    }
}

CASE(a_write_from_pinned_memory_waits_for_its_stream, .start = APART)
{
    app_connect(s);
    struct buffer *buffer = app_buffer(s, PINNED_HOST, SIZE);
    fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    struct buffer_pair *pair =
        pair_grant(buffer, s->client ? NULL : &TRL_INIT(trl_grant_opts, .access = TRL_WRITE));
    if (s->client) {
        struct latch *latch = mark_later(s, buffer, stream_new());
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        struct trl_op_opts opts = after(latch);
        trl_op *op = NULL;
        expect_ok(trl_write(s->peer, &what, &opts, &op));
        finish_after_latch(latch, op);
    }
    meet();
    expect_pattern(buffer, MARKER_SEED);
}

/* It keeps its place, too, ahead of one that follows no stream. */
static void notify_after(struct side *s, void *stream, bool has_context)
{
    struct buffer_pair *pair = grant_malloc(s);
    if (s->client) {
        for (int expected = '1'; expected <= '2'; expected++) {
            char payload = 0;
            expect_eq(trl_next_notification(s->node, &payload, 1, NULL, PATIENCE), 1);
            expect_eq(payload, expected);
        }
        expect_ok(transfer_block(s->peer, READ, pair, (struct trl_block){0, 0, SIZE}));
    } else {
        struct latch *latch = mark_later(s, pair->buffer, stream);
        struct trl_op_opts opts = after(latch);
        trl_op *first = NULL, *second = NULL;
        void *context = NULL;
        if (!has_context)
            expect_cuda(cu.cuCtxPopCurrent(&context));
        expect_ok(trl_notify(s->peer, "1", 1, &opts, &first));
        expect_ok(trl_notify(s->peer, "2", 1, NULL, &second));
        if (!has_context)
            expect_cuda(cu.cuCtxPushCurrent(context));
        finish_after_latch(latch, first);
        expect_ok(trl_op_finish(second, NULL));
    }
    meet();
    expect_pattern(pair->buffer, MARKER_SEED);
}

CASE(a_notification_waits_for_a_side_stream, .start = APART)
{
    app_connect(s);
    notify_after(s, stream_new(), true);
}

CASE(a_notification_waits_for_the_default_stream, .start = APART)
{
    app_connect(s);
    notify_after(s, NULL, true);
}

CASE(a_thread_without_a_context_follows_the_default_stream, .start = APART)
{
    app_connect(s);
    notify_after(s, NULL, false);
}

CASE(an_op_behind_a_stuck_stream_still_ends, .start = APART)
{
    app_connect(s);
    struct buffer_pair *pair = grant_malloc(s);
    if (s->client) {
        struct latch *latch = mark_later(s, pair->buffer, stream_new());
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        struct trl_op_opts opts = after(latch);
        trl_op *cancelled = NULL, *late = NULL, *note = NULL;
        expect_ok(trl_write(s->peer, &what, &opts, &cancelled));
        opts.timeout_ns = MOMENT;
        expect_ok(trl_write(s->peer, &what, &opts, &late));
        expect_ok(trl_notify(s->peer, "!", 1, &opts, &note));
        expect_status(trl_op_finish(note, NULL), TRL_EDEADLINE);
        trl_op_cancel(cancelled);
        expect_status(trl_op_finish(cancelled, NULL), TRL_ECANCELLED);
        expect_status(trl_op_finish(late, NULL), TRL_EDEADLINE);
        expect(latch_is_holding(latch));
        latch_open(latch);
    }
    expect_healthy(s);
    expect_pattern(pair->buffer, s->client ? MARKER_SEED : SERVER_SEED);
}

/* These are the connection's first ops, so whatever is set up on first use is covered too. */
static void move_beside(struct side *s, void *stream)
{
    struct buffer_pair *pair = grant_malloc(s);
    struct trl_block whole = {0, 0, SIZE}, small = {3, 5, 100};
    struct trl_block *list = shuffled_blocks(512, 4 * KIB, 8 * KIB);
    struct latch *latch = latch_new(stream);
    latch_copy(latch, NULL, NULL, 0);
    meet();
    if (s->client) {
        EACH_DIRECTION (way) {
            struct trl_transfer what = transfer_of(pair, list, 512);
            expect_ok(transfer_block(s->peer, way, pair, whole));
            expect_ok(transfer(s->peer, way, &what, NULL));
            expect_ok(transfer_block(s->peer, way, pair, small));
        }
        expect_ok(transfer_block(s->peer, WRITE, pair, whole));
    }
    meet();
    expect_range(pair->buffer, SIZE - KIB, KIB, CLIENT_SEED, SIZE - KIB);
    expect(latch_is_holding(latch));
    latch_open(latch);
}

CASE(ops_end_while_a_side_stream_runs, .start = APART)
{
    app_connect(s);
    move_beside(s, stream_new());
}

CASE(ops_end_while_the_default_stream_runs, .start = APART)
{
    app_connect(s);
    move_beside(s, NULL);
}

CASE(a_kernel_sees_a_write_once_it_is_notified, .start = APART)
{
    app_connect(s);
    struct buffer_pair *pair = grant_malloc(s);
    if (s->client) {
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        what.notify = "!";
        what.notify_size = 1;
        meet();
        expect_ok(transfer(s->peer, WRITE, &what, NULL));
        return;
    }
    struct buffer *seen = app_buffer(s, MALLOC, SIZE);
    struct latch *latch = latch_new(stream_new());
    char payload = 0;
    meet();
    expect_eq(trl_next_notification(s->node, &payload, 1, NULL, PATIENCE), 1);
    latch_copy(latch, seen->addr, pair->buffer->addr, SIZE);
    latch_open(latch);
    expect_pattern(seen, CLIENT_SEED);
}

CASE(a_graph_capture_survives_transfers, .start = APART)
{
    app_connect(s);
    struct buffer_pair *pair = grant_malloc(s);
    struct latch *latch = latch_new(stream_new());
    expect_cuda(cu.cuStreamBeginCapture(latch->stream, CAPTURE_GLOBAL));
    latch_copy(latch, NULL, NULL, 0);
    struct trl_block whole = {0, 0, SIZE};
    EACH_DIRECTION (way)
        move_checked(s, pair, way, &whole, 1, NULL);
    if (s->client) {
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        struct trl_op_opts opts = after(latch);
        expect_error(trl_write(s->peer, &what, &opts, NULL), TRL_EINVAL, "capturing");
        expect_error(trl_notify(s->peer, "!", 1, &opts, NULL), TRL_EINVAL, "capturing");
    }
    void *graph = NULL;
    expect_cuda(cu.cuStreamEndCapture(latch->stream, &graph));
}
