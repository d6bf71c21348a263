/* SPDX-License-Identifier: Apache-2.0 */
/* The rendezvous and RPC beside the application's kernels, which wait at a latch. */
#include "app.h"

#include "services.h"

static const uint64_t sizes[] = {100, 5 * MIB + 3};

struct pending {
    struct buffer *buffer;
    struct trl_tensor tensor;
    struct latch *latch;
    struct trl_op_opts opts;
};

/* A tensor in which a kernel will put the marker's pattern, once its latch opens. */
static struct pending produce_later(struct side *s, uint64_t size)
{
    struct buffer *buffer = app_buffer(s, MALLOC, size), *marker = app_buffer(s, MALLOC, size);
    struct latch *latch = latch_new(stream_new());
    fill(buffer, CLIENT_SEED);
    fill(marker, MARKER_SEED);
    latch_copy(latch, buffer->addr, marker->addr, size);
    return (struct pending){
        buffer, bytes_of(buffer), latch,
        TRL_INIT(trl_op_opts, .flags = TRL_OP_AFTER_STREAM, .stream = latch->stream)};
}

/* It keeps its place, too, ahead of a value that is ready. */
CASE(services_value_waits_for_its_stream, .start = APART)
{
    app_connect(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor ready = seeded(s, 7, SERVER_SEED);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        trl_op *op = NULL;
        if (!s->client) {
            expect_value(rendezvous, s->peer, i, "x", sizes[i], MARKER_SEED);
            expect_value(rendezvous, s->peer, i, "x", ready.size, SERVER_SEED);
            continue;
        }
        struct pending value = produce_later(s, sizes[i]);
        expect_ok(trl_rendezvous_send(rendezvous, i, "x", &value.tensor, &value.opts, &op));
        trl_op *next = offer(rendezvous, i, "x", ready);
        finish_after_latch(value.latch, op);
        expect_ok(trl_op_finish(next, NULL));
    }
}

/* From the peer, and from this node's own memory on the same GPU. */
CASE(services_receive_waits_for_its_stream, .start = APART)
{
    app_connect(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        struct trl_tensor value = seeded(s, sizes[i / 2], SERVER_SEED);
        bool local = i % 2;
        trl_op *send = s->client == local ? offer(rendezvous, i, "x", value) : NULL, *op = NULL;
        if (s->client) {
            struct pending room = produce_later(s, value.size);
            expect_ok(
                ask(rendezvous, local ? NULL : s->peer, i, "x", &room.tensor, &room.opts, &op));
            finish_after_latch(room.latch, op);
            expect_pattern(room.buffer, SERVER_SEED);
        }
        if (send)
            expect_ok(trl_op_finish(send, NULL));
    }
}

/* Neither side registers it, and it takes several slices. */
CASE(services_copy_within_a_gpu, .start = ALONE)
{
    const uint64_t size = 40 * MIB + 1;
    app_start(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct buffer *from = app_buffer(s, MALLOC, size), *to = app_buffer(s, VMM, size);
    struct trl_tensor got = TRL_INIT(trl_tensor, .data = to->addr, .size = size);
    fill(from, CLIENT_SEED);
    trl_op *op = offer(rendezvous, 1, "x", TRL_INIT(trl_tensor, .data = from->addr, .size = size));
    expect_ok(fetch(rendezvous, NULL, 1, "x", &got));
    expect_ok(trl_op_finish(op, NULL));
    expect_pattern(to, CLIENT_SEED);
}

CASE(services_call_and_reply_wait_for_their_streams, .start = APART)
{
    app_connect(s);
    struct echo_service *service = service_new(s, NULL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        trl_call *held = s->client ? NULL : service_take(service);
        struct pending mine = produce_later(s, sizes[i]);
        struct trl_payload payload = attached(&mine.tensor, 1);
        trl_parcel *parcel = trl_parcel_keep(trl_call_request(held));
        trl_op *op = NULL;
        if (s->client)
            expect_ok(trl_rpc_call(service->rpc,
                                   &TRL_INIT(trl_request, .peer = s->peer, .method = "hold",
                                             .payload = &payload, .placement = pool_of(s),
                                             .reply = &parcel),
                                   &mine.opts, &op));
        else
            expect_ok(trl_call_reply(held, &payload, &mine.opts, &op));
        finish_after_latch(mine.latch, op);
        expect_tensor(trl_parcel_attachment(parcel, 0), sizes[i], MARKER_SEED);
        expect_on_device(trl_parcel_attachment(parcel, 0)->region, "cuda:0");
        trl_parcel_release(parcel);
    }
}

CASE(services_call_without_tensors_waits_for_its_stream, .start = APART)
{
    app_connect(s);
    struct echo_service *service = service_new(s, NULL);
    if (s->client) {
        struct pending value = produce_later(s, sizes[0]);
        trl_op *op = NULL;
        expect_ok(trl_rpc_call(service->rpc,
                               &TRL_INIT(trl_request, .peer = s->peer, .method = "echo"),
                               &value.opts, &op));
        finish_after_latch(value.latch, op);
    }
    meet();
    expect_eq(service->echoes, !s->client);
}

CASE(services_give_up_behind_a_stream, .start = APART)
{
    app_connect(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct echo_service *service = service_new(s, NULL);
    if (s->client) {
        struct pending value = produce_later(s, BY_REF_SIZE);
        struct trl_payload payload = attached(&value.tensor, 1);
        trl_op *op = NULL;
        value.opts.timeout_ns = MOMENT;
        expect_ok(trl_rendezvous_send(rendezvous, 1, "x", &value.tensor, &value.opts, &op));
        expect_status(trl_rpc_invoke(service->rpc,
                                     &TRL_INIT(trl_request, .peer = s->peer, .method = "echo",
                                               .payload = &payload),
                                     &value.opts),
                      TRL_EDEADLINE);
        expect_status(trl_op_finish(op, NULL), TRL_EDEADLINE);
        latch_open(value.latch);
        expect_ok(invoke(service, s->peer, "echo", payload, NULL));
    }
    meet();
    expect_eq(service->echoes, !s->client);
}
