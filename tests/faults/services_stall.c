/* SPDX-License-Identifier: Apache-2.0 */
/* One peer stalls or dies, and the services go on for the others. */
#include "faults.h"
#include "services.h"

/* A second node of the client's, connected to its first, stands for everybody else. */
static struct side *bystander_new(struct side *s)
{
    struct side *other = scratch(sizeof(*other));
    *other = *s;
    other->node = node_new(s);
    expect_ok(trl_node_start(other->node));
    expect_ok(trl_connect(other->node, trl_node_address(s->node), PATIENCE, &other->peer));
    defer(peer_release, other->peer);
    return other;
}

CASE(services_receiver_stalls_past_its_deadline)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    trl_op *op = NULL;
    if (!s->client)
        expect_ok(ask(rendezvous, s->peer, 1, "job", blanks(1), WITHIN(4 * MOMENT), &op));
    flush_frames(s, rendezvous);
    meet();
    if (!s->client) {
        expect_status(trl_op_finish(op, NULL), TRL_EDEADLINE);
        return;
    }
    pause_other();
    nap(5 * MOMENT);
    struct side *other = bystander_new(s);
    op = offer(rendezvous, 1, "job", seeded(s, BY_REF_SIZE, CLIENT_SEED));
    expect_value(rendezvous_new(other->node), other->peer, 1, "job", BY_REF_SIZE, CLIENT_SEED);
    expect_ok(trl_op_finish(op, NULL));
    resume_other();
}

/* The value is on its way to a receiver that is paused, and then expires, or loses that
 * receiver. */
CASE(services_value_lost_on_its_way_leaves_a_gap)
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    struct trl_tensor value = seeded(s, BY_REF_SIZE, MARKER_SEED);
    trl_op *op = s->client ? NULL : request(rendezvous, s->peer, 1, "x", blanks(1));
    flush_frames(s, rendezvous);
    if (s->client) {
        pause_other();
        expect_ok(trl_rendezvous_send(rendezvous, 1, "x", &value, WITHIN(1), &op));
        expect_status(trl_op_finish(op, NULL), TRL_EDEADLINE);
        resume_other();
    } else {
        expect_error(trl_op_finish(op, NULL), TRL_ECANCELLED, "missing");
        request(rendezvous, s->peer, 1, "x", blanks(1));
    }
    flush_frames(s, rendezvous);
    meet();
    if (!s->client)
        await_death();
    pause_other();
    op = offer(rendezvous, 1, "x", value);
    trl_op *next = offer(rendezvous, 1, "x", seeded(s, BY_REF_SIZE, CLIENT_SEED));
    kill_other();
    expect_status(trl_op_finish(op, NULL), TRL_EPEERLOST);
    expect_error(fetch(rendezvous, NULL, 1, "x", blanks(1)), TRL_ECANCELLED, "receiver was lost");
    expect_value(rendezvous, NULL, 1, "x", BY_REF_SIZE, CLIENT_SEED);
    expect_ok(trl_op_finish(next, NULL));
}

/* The server's calls wait for it to take their replies, and between them fill one limit. */
static void outlast_a_stalled_caller(struct side *s, const struct trl_rpc_opts *opts)
{
    struct echo_service *service = service_new(s, opts);
    struct trl_tensor tensor = seeded(s, BY_REF_SIZE, CLIENT_SEED);
    struct trl_payload payload = attached(&tensor, 1);
    trl_op *ops[4];
    if (!s->client) {
        for (size_t i = 0; i < COUNT(ops); i++)
            ops[i] = call(service, s->peer, "hold", payload, NULL);
        expect_status(invoke(service, s->peer, "echo", payload, NULL), TRL_EOVERLOADED);
        meet();
        for (size_t i = 0; i < COUNT(ops); i++)
            expect_ok(trl_op_finish(ops[i], NULL));
        return;
    }
    meet();
    eventually(service->held == COUNT(ops));
    pause_other();
    for (size_t i = 0; i < COUNT(ops); i++)
        expect_ok(trl_call_reply(service_take(service), &payload, NULL, NULL));

    /* Another caller gets half, and no more. */
    struct side *other = bystander_new(s);
    struct echo_service *others = service_new(other, NULL);
    tensor = seeded(other, BY_REF_SIZE, SERVER_SEED);
    for (size_t i = 0; i < 2; i++)
        ops[i] = call(others, other->peer, "hold", payload, NULL);
    expect_status(invoke(others, other->peer, "echo", payload, NULL), TRL_EOVERLOADED);
    expect_status(trl_op_wait(ops[0], 0, NULL), TRL_EAGAIN);
    for (size_t i = 0; i < 2; i++)
        expect_ok(trl_call_reply(service_take(service), NULL, NULL, NULL));
    for (size_t i = 0; i < 2; i++)
        expect_ok(trl_op_finish(ops[i], NULL));
    resume_other();
}

CASE(services_stalled_caller_fills_max_calls)
{
    outlast_a_stalled_caller(s, &TRL_INIT(trl_rpc_opts, .max_calls = 4));
}

CASE(services_stalled_caller_fills_max_bytes)
{
    outlast_a_stalled_caller(s, &TRL_INIT(trl_rpc_opts, .max_bytes = 4 * (BY_REF_SIZE + KIB)));
}

struct turns {
    atomic_bool open;
    char order[8];
    atomic_uint count;
};

static void note_turn(void *user, trl_call *call)
{
    struct turns *turns = user;
    turns->order[turns->count] = *(const char *)trl_parcel_body(trl_call_request(call), NULL);
    turns->count++;
    eventually(turns->open);
    expect_ok(trl_call_reply(call, NULL, NULL, NULL));
}

CASE(services_callers_take_turns_for_the_workers)
{
    struct turns *turns = scratch(sizeof(*turns));
    struct echo_service *service = service_new(s, &TRL_INIT(trl_rpc_opts, .workers = 1));
    trl_op *op = NULL;
    expect_ok(trl_rpc_serve(
        service->rpc, &TRL_INIT(trl_method, .name = "turn", .handler = note_turn, .user = turns)));
    meet();
    if (!s->client) {
        for (char body[] = "1"; *body <= '4'; ++*body) {
            trl_op_release(op);
            op = call(service, s->peer, "turn", text_of(body), NULL);
        }
        expect_ok(invoke(service, s->peer, "echo_inline", text_of(""), NULL));
        meet();
        expect_ok(trl_op_finish(op, NULL));
        return;
    }
    meet();
    eventually(turns->count == 1);
    struct side *other = bystander_new(s);
    struct echo_service *others = service_new(other, NULL);
    op = call(others, other->peer, "turn", text_of("x"), NULL);
    expect_ok(invoke(others, other->peer, "echo_inline", text_of(""), NULL));
    turns->open = true;
    expect_ok(trl_op_finish(op, NULL));
    eventually(turns->count == 5);
    expect_text(turns->order, "12x34");
}
