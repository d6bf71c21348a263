/* SPDX-License-Identifier: Apache-2.0 */
/* A node's states, and handles that outlive it. */
#include "data.h"

enum call {
    START,
    STOP,
    JOIN,
    CONNECT,
    ACCEPT,
    CALLS
};

static void call_in_state(trl_node *node, enum call call, bool *stopped)
{
    trl_peer *peer = NULL;
    int unless_stopped = *stopped ? TRL_ESTOPPED : TRL_OK;
    if (call == START)
        expect_status(trl_node_start(node), unless_stopped);
    if (call == STOP) {
        trl_node_stop(node);
        *stopped = true;
    }
    if (call == JOIN)
        expect_status(trl_node_join(node, *stopped ? PATIENCE : 0), *stopped ? TRL_OK : TRL_EAGAIN);
    if (call == CONNECT) {
        expect_status(trl_connect(node, trl_node_address(node), PATIENCE, &peer), unless_stopped);
        if (peer) {
            trl_peer *other_end = NULL;
            expect_ok(trl_accept(node, PATIENCE, &other_end));
            trl_peer_release(other_end);
        }
    }
    if (call == ACCEPT)
        expect_status(trl_accept(node, 0, &peer), *stopped ? TRL_ESTOPPED : TRL_EAGAIN);
    trl_peer_release(peer);
}

static trl_node *open_node(struct side *s)
{
    trl_node *node = NULL;
    expect_ok(trl_node_open(&TRL_INIT(trl_node_opts, .rails = s->rails), &node));
    return node;
}

/* Every sequence of up to three calls, and then a close. */
CASE(node_calls_in_every_order, .start = ALONE)
{
    for (unsigned length = 0, sequences = 1; length <= 3; length++, sequences *= CALLS) {
        for (unsigned sequence = 0; sequence < sequences; sequence++) {
            trl_node *node = open_node(s);
            bool stopped = false;
            note("sequence %u of %u calls", sequence, length);
            for (unsigned i = 0, rest = sequence; i < length; i++, rest /= CALLS)
                call_in_state(node, rest % CALLS, &stopped);
            trl_node_close(node);
        }
    }
}

static void race(void *node, unsigned index)
{
    trl_peer *peer = NULL;
    int status = TRL_OK;
    if (index % CALLS == START)
        status = trl_node_start(node);
    if (index % CALLS == STOP)
        trl_node_stop(node);
    if (index % CALLS == CONNECT)
        status = trl_connect(node, trl_node_address(node), PATIENCE, &peer);
    if (index % CALLS == ACCEPT)
        status = trl_accept(node, TRL_FOREVER, &peer);
    expect_status(status, status ? TRL_ESTOPPED : TRL_OK);
    expect_ok(trl_node_join(node, TRL_FOREVER));
    trl_peer_release(peer);
}

CASE(node_calls_from_several_threads, .start = ALONE)
{
    for (int round = 0; round < 30; round++) {
        trl_node *node = open_node(s);
        if (round % 2)
            expect_ok(trl_node_start(node));
        in_threads(2 * CALLS, race, node);
        expect_error(trl_node_start(node), TRL_ESTOPPED, "");
        trl_node_close(node);
    }
}

struct waits {
    trl_node *node;
    trl_queue *queue;
    trl_op *op;
};

static void wait_or_stop(void *context, unsigned index)
{
    struct waits *waits = context;
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    trl_peer *peer = NULL;
    char byte;
    if (index == 0)
        expect_error(trl_op_wait(waits->op, TRL_FOREVER, NULL), TRL_ESTOPPED, "");
    if (index == 1)
        expect_error(trl_queue_poll(waits->queue, &result, 1, TRL_FOREVER), TRL_ESTOPPED, "");
    if (index == 2)
        expect_error(trl_accept(waits->node, TRL_FOREVER, &peer), TRL_ESTOPPED, "");
    if (index == 3)
        expect_error(trl_next_notification(waits->node, &byte, 1, NULL, TRL_FOREVER), TRL_ESTOPPED,
                     "");
    if (index == 4)
        expect_ok(trl_node_join(waits->node, TRL_FOREVER));
    if (index == 5) {
        nap(MOMENT);
        trl_node_stop(waits->node);
    }
}

CASE(stop_ends_every_wait)
{
    struct waits waits = {s->node, queue_new(s), NULL};
    trl_queue *holding = queue_new(s);
    trl_channel *channel = channel_new(s, 1);
    expect_ok(
        trl_recv(channel, 0, NULL, NULL, 0, &TRL_INIT(trl_op_opts, .queue = holding), &waits.op));
    meet();
    if (s->client)
        in_threads(6, wait_or_stop, &waits);
    int ending = s->client ? TRL_ESTOPPED : TRL_EPEERLOST;
    expect_error(trl_op_finish(waits.op, NULL), ending, "");
    expect_status(queue_next(holding).status, ending);
    expect_error(trl_peer_wait(s->peer, 0), ending, "");
    expect_error(send_now(channel, 0, NULL, NULL, 0), ending, "");
}

CASE(close_delivers_what_was_sent, .start = APART)
{
    enum {
        MESSAGES = 30
    };
    trl_node *node = open_node(s);
    trl_peer *peer = NULL;
    trl_channel *channel = NULL;
    uint64_t number = 0;
    if (s->client) {
        hear(s->address, ADDRESS_MAX);
        expect_ok(trl_connect(node, s->address, 0, &peer));
        expect_ok(trl_channel_open(peer, 1, &channel));
        for (; number < MESSAGES; number++)
            expect_ok(send_now(channel, 0, NULL, &number, sizeof(number)));
        trl_node_close(node);
        meet();
    } else {
        expect_ok(trl_node_start(node));
        tell(strncpy(s->address, trl_node_address(node), ADDRESS_MAX - 1), ADDRESS_MAX);
        meet();
        nap(MOMENT);
        expect_ok(trl_accept(node, 0, &peer));
        expect_ok(trl_channel_open(peer, 1, &channel));
        for (uint64_t i = 0; i < MESSAGES; i++) {
            expect_ok(recv_now(channel, 0, NULL, &number, sizeof(number), NULL));
            expect_eq(number, i);
        }
        trl_node_close(node);
    }
    trl_channel_close(channel);
    trl_peer_release(peer);
}

struct handles {
    trl_node *node;
    trl_peer *peer;
    trl_region *region;
    trl_grant *grant;
    trl_channel *channel;
    trl_queue *queue;
    trl_op *op;
};

enum {
    HANDLES = sizeof(struct handles) / sizeof(void *)
};

static void release(void *context, unsigned which)
{
    struct handles *all = context;
    if (which == 0)
        trl_node_close(all->node);
    if (which == 1)
        trl_peer_release(all->peer);
    if (which == 2)
        trl_region_release(all->region);
    if (which == 3)
        trl_grant_revoke(all->grant);
    if (which == 4)
        trl_channel_close(all->channel);
    if (which == 5)
        trl_queue_release(all->queue);
    if (which == 6)
        trl_op_release(all->op);
}

static struct handles one_of_each(struct side *s)
{
    struct handles all = {.node = open_node(s)};
    expect_ok(trl_connect(all.node, trl_node_address(all.node), PATIENCE, &all.peer));
    expect_ok(trl_region_alloc(all.node, KIB, NULL, &all.region));
    expect_ok(
        trl_grant_create(all.region, &TRL_INIT(trl_grant_opts, .peer = all.peer), &all.grant));
    expect_ok(trl_channel_open(all.peer, 1, &all.channel));
    expect_ok(trl_queue_create(all.node, &all.queue));
    expect_ok(trl_recv(all.channel, 0, all.region, trl_region_addr(all.region), KIB,
                       &TRL_INIT(trl_op_opts, .queue = all.queue), &all.op));
    return all;
}

/* The sanitizers judge these: nothing may be used after it is freed, or left over. */
CASE(handles_released_in_any_order, .start = ALONE)
{
    /* HANDLES is prime, so each step visits them all. */
    for (unsigned first = 0; first < HANDLES; first++) {
        for (unsigned step = 1; step <= HANDLES; step++) {
            struct handles all = one_of_each(s);
            note("from %u in steps of %u", first, step);
            if (step == HANDLES)
                in_threads(HANDLES, release, &all);
            for (unsigned i = 0; step < HANDLES && i < HANDLES; i++)
                release(&all, (first + i * step) % HANDLES);
        }
    }
    for (unsigned i = 0; i < HANDLES; i++)
        release(&(struct handles){0}, i);
    trl_plan_release(NULL);
}

CASE(handles_used_after_close, .start = ALONE)
{
    struct handles all = one_of_each(s);
    struct ticket ticket = ticket_of(all.grant);
    struct trl_transfer what =
        TRL_INIT(trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = all.region,
                 .ticket = ticket.bytes, .ticket_size = ticket.size);
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    trl_grant *grant = NULL;
    char text[5];
    expect_ok(trl_region_store(all.region, 0, "kept", sizeof(text)));
    trl_node_close(all.node);

    expect_error(trl_op_wait(all.op, 0, NULL), TRL_ESTOPPED, "");
    expect_status(queue_next(all.queue).status, TRL_ESTOPPED);
    expect_error(trl_queue_poll(all.queue, &result, 1, TRL_FOREVER), TRL_ESTOPPED, "");
    expect_error(trl_peer_wait(all.peer, TRL_FOREVER), TRL_ESTOPPED, "");
    expect_error(trl_read(all.peer, &what, NULL, NULL), TRL_ESTOPPED, "");
    expect_error(trl_notify(all.peer, "", 0, NULL, NULL), TRL_ESTOPPED, "");
    expect_error(send_now(all.channel, 0, NULL, "", 1), TRL_ESTOPPED, "");
    expect_error(trl_grant_create(all.region, NULL, &grant), TRL_ESTOPPED, "");
    trl_op_cancel(all.op);
    trl_peer_disconnect(all.peer);
    expect_ok(trl_region_load(all.region, 0, text, sizeof(text)));
    expect_text(text, "kept");
    expect_text(trl_region_addr(all.region), "kept");
    for (unsigned i = 1; i < HANDLES; i++)
        release(&all, i);
}
