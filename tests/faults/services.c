/* SPDX-License-Identifier: Apache-2.0 */
/* The rendezvous and RPC, while peers die or stall, rails break, and nodes stop. */
#include <sys/wait.h>
#include <unistd.h>

#include "cables.h"
#include "faults.h"
#include "services.h"

#define LIVES 8

/* Both services, and a tensor that is in flight for a while. */
struct shop {
    struct side *side;
    trl_rendezvous *rendezvous;
    struct echo_service *service;
    struct trl_tensor bulk;
};

static struct shop *shop_new(struct side *s)
{
    struct shop *shop = scratch(sizeof(*shop));
    shop->side = s;
    shop->bulk = seeded(s, bulk_size(s), CLIENT_SEED);
    shop->rendezvous = rendezvous_new(s->node);
    shop->service = service_new(s, NULL);
    return shop;
}

struct round {
    struct trl_tensor got;
    trl_parcel *reply;
    trl_op *ops[3];
};

/* Both sides call it: a tensor goes each way by each service. */
static void round_start(struct shop *shop, uint64_t step, struct round *round)
{
    struct side *s = shop->side;
    round->got = TRL_INIT(trl_tensor, .flags = 0);
    round->ops[0] = request(shop->rendezvous, s->peer, step, "x", &round->got);
    round->ops[1] = call(shop->service, s->peer, "echo", attached(&shop->bulk, 1), &round->reply);
    round->ops[2] = offer(shop->rendezvous, step, "x", shop->bulk);
}

/* Whatever succeeded is whole, and whatever failed holds nothing. The send may be left
 * unclaimed. */
static void round_finish(struct shop *shop, struct round *round, int excuse, int other_excuse)
{
    for (size_t i = 0; i < COUNT(round->ops); i++) {
        if (i == 2 && excuse)
            trl_op_cancel(round->ops[i]);
        int status = trl_op_finish(round->ops[i], NULL);
        bool withdrawn = i && excuse && status == TRL_ECANCELLED;
        if (status != excuse && status != other_excuse && !withdrawn)
            expect_ok(status);
        const struct trl_tensor *got = i ? trl_parcel_attachment(round->reply, 0) : &round->got;
        if (i < 2 && !status)
            expect_tensor(got, shop->bulk.size, CLIENT_SEED);
        else if (i < 2)
            expect(!got || !got->region);
    }
    trl_region_release(round->got.region);
    trl_parcel_release(round->reply);
}

/* A value that no life has asked for is still there for the last. */
CASE(services_peer_restarts_in_mid_transfer, .start = APART)
{
    struct round round;
    s->node = node_new(s);
    struct shop *shop = shop_new(s);
    trl_op *kept = offer(shop->rendezvous, LIVES, "kept", seeded(s, BY_REF_SIZE, MARKER_SEED));
    for (unsigned life = s->life; life < LIVES; life++) {
        trl_peer *old = s->peer;
        side_connect(s);
        if (old)
            expect_status(fetch(shop->rendezvous, old, life, "x", blanks(1)), TRL_EPEERLOST);
        trl_op *waiting = request(shop->rendezvous, s->peer, life, "unsent", blanks(1));
        trl_op *calling = call(shop->service, s->peer, "hold", text_of(""), NULL);
        trl_call *held = service_take(shop->service);
        round_start(shop, life, &round);
        meet();
        if (!s->client)
            await_death();
        nap(life * TRL_MSEC);
        restart_other();
        round_finish(shop, &round, TRL_EPEERLOST, TRL_OK);
        expect_status(trl_op_finish(waiting, NULL), TRL_EPEERLOST);
        expect_status(trl_op_finish(calling, NULL), TRL_EPEERLOST);
        expect_status(trl_call_wait(held, PATIENCE), TRL_EPEERLOST);
        expect_ok(trl_call_reply(held, NULL, NULL, NULL));
    }
    side_connect(s);
    expect_value(shop->rendezvous, s->peer, LIVES, "kept", BY_REF_SIZE, MARKER_SEED);
    expect_ok(trl_op_finish(kept, NULL));
    eventually(shop->service->cancelled == (s->client ? LIVES : 0));
    expect_ok(trl_rpc_drain(shop->service->rpc, PATIENCE));
}

/* The op ends on time, if it has not succeeded. Its memory is then overwritten. */
static int outlast_a_pause(trl_op *op, int64_t began, unsigned round, struct buffer *buffer)
{
    nap(round * TRL_MSEC / 2);
    pause_other();
    int64_t paused = now();
    int status = trl_op_finish(op, NULL);
    expect_status(status, status ? TRL_EDEADLINE : TRL_OK);
    figure_time("the op", now() - longer(began + MOMENT, paused));
    fill(buffer, MARKER_SEED);
    resume_other();
    return status;
}

/* A receiver that wakes up never takes the overwritten bytes for the value. */
CASE(services_receiver_is_paused_in_mid_transfer)
{
    struct shop *shop = shop_new(s);
    struct buffer *buffer = buffer_new(s, bulk_size(s), PLAIN);
    struct trl_tensor tensor = bytes_of(buffer);
    for (unsigned round = 0; round < 4; round++) {
        trl_op *op = s->client ? NULL : request(shop->rendezvous, s->peer, round, "x", &tensor);
        if (s->client)
            fill(buffer, round + 10);
        flush_frames(s, shop->rendezvous);
        int sent = TRL_OK;
        if (s->client) {
            expect_ok(
                trl_rendezvous_send(shop->rendezvous, round, "x", &tensor, WITHIN(MOMENT), &op));
            sent = outlast_a_pause(op, now(), round, buffer);
            tell(&sent, sizeof(sent));
            continue;
        }
        hear(&sent, sizeof(sent));
        int status = trl_op_finish(op, NULL);
        expect_status(status, status && sent ? TRL_ECANCELLED : TRL_OK);
        if (!status)
            expect_pattern(buffer, round + 10);
    }
}

/* Nothing lands late, and the value is there for the next receive. */
CASE(services_sender_is_paused_in_mid_transfer)
{
    struct shop *shop = shop_new(s);
    struct buffer *buffer = buffer_new(s, bulk_size(s), PLAIN);
    for (unsigned round = 0; round < 4; round++) {
        struct trl_tensor tensor = bytes_of(buffer);
        trl_op *op = s->client ? NULL : offer(shop->rendezvous, round, "x", shop->bulk);
        meet();
        if (!s->client) {
            expect_ok(trl_op_finish(op, NULL));
            continue;
        }
        expect_ok(ask(shop->rendezvous, s->peer, round, "x", &tensor, WITHIN(MOMENT), &op));
        if (outlast_a_pause(op, now(), round, buffer))
            expect_value(shop->rendezvous, s->peer, round, "x", buffer->size, CLIENT_SEED);
        expect_pattern(buffer, MARKER_SEED);
    }
}

static void check_request(void *shop, trl_call *call)
{
    expect_tensor(trl_parcel_attachment(trl_call_request(call), 0),
                  ((struct shop *)shop)->bulk.size, CLIENT_SEED);
    trl_call_reply(call, NULL, NULL, NULL);
}

/* No handler sees an attachment that its caller has taken back and overwritten. */
CASE(services_server_is_paused_in_mid_transfer)
{
    struct shop *shop = shop_new(s);
    struct buffer *buffer = buffer_new(s, bulk_size(s), PLAIN);
    struct trl_tensor tensor = bytes_of(buffer);
    struct trl_payload payload = attached(&tensor, 1);
    struct trl_request request =
        TRL_INIT(trl_request, .peer = s->peer, .method = "check", .payload = &payload);
    expect_ok(trl_rpc_serve(shop->service->rpc, &TRL_INIT(trl_method, .name = "check",
                                                          .handler = check_request, .user = shop)));
    meet();
    for (unsigned round = 0; s->client && round < 4; round++) {
        trl_op *op = NULL;
        fill(buffer, CLIENT_SEED);
        expect_ok(trl_rpc_call(shop->service->rpc, &request, WITHIN(MOMENT), &op));
        outlast_a_pause(op, now(), round, buffer);
        expect_ok(invoke(shop->service, s->peer, "check", attached(&shop->bulk, 1), NULL));
    }
    meet();
    expect_ok(trl_rpc_drain(shop->service->rpc, PATIENCE));
}

CASE(services_node_stops_in_mid_transfer, .start = APART)
{
    for (unsigned life = 0; life < 4; life++) {
        struct round round;
        s->node = NULL;
        side_connect(s);
        struct shop *shop = shop_new(s);
        round_start(shop, 1, &round);
        meet();
        nap(life * TRL_MSEC);
        if (s->client)
            trl_node_stop(s->node);
        for (size_t i = 0; s->client && i < COUNT(round.ops); i++)
            expect(trl_op_wait(round.ops[i], PATIENCE, NULL) != TRL_EAGAIN);
        round_finish(shop, &round, TRL_ESTOPPED, TRL_EPEERLOST);
        meet();
    }
}

/* The other side's ops fail too, unless they came too late; those wait for the next service. */
CASE(services_close_in_mid_transfer)
{
    struct shop *shop = scratch(sizeof(*shop));
    *shop = (struct shop){.side = s, .bulk = seeded(s, bulk_size(s), CLIENT_SEED)};
    for (unsigned life = 0; life < 6; life++) {
        struct round round;
        expect_ok(trl_rendezvous_open(s->node, NULL, &shop->rendezvous));
        shop->service = service_new(s, NULL);
        meet();
        round_start(shop, life, &round);
        flush_frames(s, shop->rendezvous);
        nap(life * TRL_MSEC / 2);
        for (int turn = 0; turn < 2; turn++) {
            if (s->client == turn) {
                trl_rendezvous_close(shop->rendezvous);
                service_close(shop->service);
            }
            meet();
        }
        for (size_t i = 0; i < COUNT(round.ops); i++)
            expect(trl_op_wait(round.ops[i], 0, NULL) != TRL_EAGAIN);
        round_finish(shop, &round, TRL_ECANCELLED, TRL_ESTOPPED);
    }
    expect_healthy(s);
}

CASE(services_step_is_aborted_in_mid_transfer)
{
    struct shop *shop = shop_new(s);
    for (unsigned step = 0; step < 6; step++) {
        struct round round;
        round_start(shop, step, &round);
        meet();
        nap(step * TRL_MSEC / 2);
        if (s->client)
            expect_ok(trl_rendezvous_abort(shop->rendezvous, step, "a peer failed"));
        expect_ok(trl_op_wait(round.ops[1], PATIENCE, NULL));
        expect(trl_op_wait(round.ops[2], PATIENCE, NULL) != TRL_EAGAIN);
        round_finish(shop, &round, TRL_EABORTED, TRL_OK);
    }
}

/* The connection closes right after the abort is sent. */
CASE(services_abort_outlives_its_node, .settings = "linger=60s")
{
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    trl_op *op = offer(rendezvous, 1, "x", seeded(s, BY_REF_SIZE, 0));
    meet();
    if (s->client) {
        expect_ok(trl_rendezvous_abort(rendezvous, 1, "shutting down"));
        trl_node_stop(s->node);
    }
    expect_error(trl_op_finish(op, NULL), TRL_EABORTED, "shutting down");
}

/* A server need never accept its clients, so it must not keep them for what they left unread. */
CASE(services_forget_clients_that_left, .start = APART, .settings = "linger=20ms")
{
    s->node = node_new(s);
    struct echo_service *service = service_new(s, NULL);
    swap_addresses(s->node, s->address);
    for (int i = 0; s->client && i < 3; i++) {
        trl_peer *peer = NULL;
        expect_ok(trl_connect(s->node, s->address, PATIENCE, &peer));
        if (i)
            expect_ok(invoke(service, peer, "echo", text_of(""), NULL));
        pause_other();
        for (int j = 0; j < 8; j++)
            trl_op_release(call(service, peer, "echo", text_of(""), NULL));
        trl_peer_release(peer);
        nap(MOMENT);
        resume_other();
    }
    meet();
    int fd = trl_accept_fd(s->node);
    eventually(!readable(fd, 0));
}

CASE(services_in_a_forked_child)
{
    struct shop *shop = shop_new(s);
    struct round round;
    trl_op *op = call(shop->service, s->peer, "hold", attached(&shop->bulk, 1), NULL);
    trl_call *held = service_take(shop->service);
    struct trl_tensor empty = TRL_INIT(trl_tensor, .size = 0);
    round_start(shop, 1, &round);
    pid_t child = fork();
    if (!child) {
        expect_error(trl_rendezvous_send(shop->rendezvous, 1, "x", &empty, NULL, NULL), TRL_EFORKED,
                     "fork");
        expect_status(fetch(shop->rendezvous, s->peer, 1, "x", &empty), TRL_EFORKED);
        expect_status(trl_rendezvous_abort(shop->rendezvous, 1, "the child"), TRL_EFORKED);
        expect_status(invoke(shop->service, s->peer, "echo", text_of(""), NULL), TRL_EFORKED);
        expect_status(trl_rpc_drain(shop->service->rpc, PATIENCE), TRL_EFORKED);
        expect_status(trl_call_fail(held, 1, "the child"), TRL_EFORKED);
        trl_rendezvous_close(shop->rendezvous);
        trl_rpc_close(shop->service->rpc);
        _exit(EXIT_SUCCESS);
    }
    int status = -1;
    expect(waitpid(child, &status, 0) == child && !status);
    expect_ok(trl_call_reply(held, NULL, NULL, NULL));
    expect_ok(trl_op_finish(op, NULL));
    round_finish(shop, &round, TRL_OK, TRL_OK);
}

/* Each call runs once, and each value arrives once. */
CASE(failover_under_the_services, .start = APART, .own_network = true)
{
    cables_lay(s);
    for (int cable = 0; s->client && cable < CABLES; cable++)
        cable_shape(cable, 1000);
    meet();
    side_connect(s);
    struct shop *shop = shop_new(s);
    for (int cable = 0; cable < CABLES; cable++) {
        struct round round;
        for (int i = 0; i < CABLES; i++)
            eventually(rail_of(s->peer, i).state == TRL_RAIL_ACTIVE);
        meet();
        round_start(shop, 1, &round);
        if (s->client)
            cable_cut(cable, SILENT);
        round_finish(shop, &round, TRL_OK, TRL_OK);
        meet();
        if (s->client)
            cable_mend(cable);
    }
    expect_eq(shop->service->echoes, CABLES);
}

/* A request's number ends in its place in the batch, so one flipped bit repeats an earlier one. */
CASE(services_detect_a_request_repeated_by_a_relay, .start = APART)
{
    enum {
        KEYS = 0xB8
    };
    const uint8_t status_and_number[8] = {[7] = KEYS - 1};
    struct relay *relay = connect_by_relay(s);
    trl_rendezvous *rendezvous = rendezvous_new(s->node);
    const char *keys[KEYS];
    trl_op *op = NULL;
    for (size_t i = 0; i < KEYS; i++)
        keys[i] = "x";
    if (s->client) {
        relay_flip_after(relay, status_and_number);
        expect_ok(trl_rendezvous_recv(rendezvous,
                                      &TRL_INIT(trl_receive, .peer = s->peer, .keys = keys,
                                                .count = KEYS, .tensors = blanks(KEYS)),
                                      NULL, &op));
        int status = trl_op_finish(op, NULL);
        expect(status == TRL_EPROTO || status == TRL_EPEERLOST);
        return;
    }
    eventually(trl_peer_wait(s->peer, 0));
    expect_error(trl_peer_wait(s->peer, 0), TRL_EPROTO, "repeated");
}

/* The sender asks for the checksum of a value, and the caller for that of a reply. */
CASE(services_detect_damage_by_a_relay, .start = APART)
{
    struct relay *relay = connect_by_relay(s);
    struct shop *shop = shop_new(s);
    struct trl_op_opts checked = TRL_INIT(trl_op_opts, .flags = TRL_OP_CHECKSUM);
    struct trl_payload payload = attached(&shop->bulk, 1);
    trl_parcel *reply = NULL;
    trl_op *op = NULL;
    uint8_t needle[8];
    if (!s->client) {
        expect_ok(trl_rendezvous_send(shop->rendezvous, 1, "x", &shop->bulk, &checked, &op));
        expect_ok(trl_op_finish(op, NULL));
        expect_ok(trl_call_reply(service_take(shop->service), &payload, NULL, NULL));
        return;
    }
    pattern(needle, CLIENT_SEED, 1000, sizeof(needle));
    relay_flip_after(relay, needle);
    expect_error(fetch(shop->rendezvous, s->peer, 1, "x", blanks(1)), TRL_ECHECKSUM, "checksum");
    expect_value(shop->rendezvous, s->peer, 1, "x", shop->bulk.size, CLIENT_SEED);
    relay_flip_after(relay, needle);
    expect_error(
        trl_rpc_invoke(shop->service->rpc,
                       &TRL_INIT(trl_request, .peer = s->peer, .method = "hold", .reply = &reply),
                       &checked),
        TRL_ECHECKSUM, "checksum");
    relay_flip_after(relay, needle);
    expect_error(trl_rpc_invoke(
                     shop->service->rpc,
                     &TRL_INIT(trl_request, .peer = s->peer, .method = "echo", .payload = &payload),
                     &checked),
                 TRL_ECHECKSUM, "checksum");
}
