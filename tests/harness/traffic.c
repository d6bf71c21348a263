/* SPDX-License-Identifier: Apache-2.0 */
/* Runs rounds of checked writes, reads and messages on a background thread. */
#include "traffic.h"

#define CHANNEL 77
#define FIRST_SEED 5000
#define MESSAGE_ROOM (200 * KIB)
#define TAG_END 0

static const uint64_t message_sizes[] = {8, 20 * KIB, 100, MESSAGE_ROOM, 1, 3000, 70 * KIB, 16};
#define MESSAGES COUNT(message_sizes)

struct traffic {
    struct side side;
    struct buffer_pair *written, *read;
    struct buffer *messages;
    trl_channel *channel;
    struct loop_thread *loop_thread;
    uint64_t round;
};

static bool drive(void *context)
{
    struct traffic *t = context;
    uint64_t round = ++t->round, seed = FIRST_SEED + round;
    struct trl_transfer write = transfer_of(t->written, NULL, 0),
                        read = transfer_of(t->read, NULL, 0);
    trl_op *ops[2 + MESSAGES];
    note("round %" PRIu64 " of the traffic", round);
    write.notify = &round;
    write.notify_size = sizeof(round);
    fill(t->written->buffer, seed);
    expect_ok(trl_write(t->side.peer, &write, NULL, &ops[0]));
    expect_ok(trl_read(t->side.peer, &read, NULL, &ops[1]));
    for (size_t i = 0; i < MESSAGES; i++) {
        fill_range(t->messages, i * MESSAGE_ROOM, message_sizes[i], seed);
        expect_ok(trl_send(t->channel, round * MESSAGES + i, t->messages->region,
                           t->messages->addr + i * MESSAGE_ROOM, message_sizes[i], NULL,
                           &ops[2 + i]));
    }
    for (size_t i = 0; i < COUNT(ops); i++)
        expect_ok(trl_op_finish(ops[i], NULL));
    expect_pattern(t->read->buffer, SERVER_SEED);
    fill(t->read->buffer, MARKER_SEED);
    expect_ok(recv_now(t->channel, round, NULL, NULL, 0, NULL));
    return true;
}

static bool serve(void *context)
{
    struct traffic *t = context;
    uint64_t round = ++t->round, seed = FIRST_SEED + round, notified = 0;
    note("round %" PRIu64 " of the traffic", round);
    for (size_t i = 0; i < MESSAGES; i++) {
        struct trl_result result;
        expect_ok(recv_now(t->channel, TRL_ANY_TAG, t->messages->region, t->messages->addr,
                           MESSAGE_ROOM, &result));
        if (!i && result.tag == TAG_END)
            return false;
        expect_eq(result.tag, round * MESSAGES + i);
        expect_eq(result.size, message_sizes[i]);
        expect_range(t->messages, 0, result.size, seed, i * MESSAGE_ROOM);
    }
    expect_eq(trl_next_notification(t->side.node, &notified, sizeof(notified), NULL, PATIENCE),
              sizeof(notified));
    expect_eq(notified, round);
    expect_pattern(t->written->buffer, seed);
    expect_ok(send_now(t->channel, round, NULL, NULL, 0));
    return true;
}

struct traffic *traffic_start(struct side *s, uint64_t size)
{
    struct traffic *t = scratch(sizeof(*t));
    t->side = *s;
    t->written = pair_new(s, size, PLAIN);
    t->read = pair_new(s, size, POOL);
    t->messages = buffer_new(s, MESSAGES * MESSAGE_ROOM, POOL);
    t->channel = channel_new(s, CHANNEL);
    t->loop_thread = loop_thread_start(s->client ? drive : serve, t);
    loop_thread_await(t->loop_thread);
    meet();
    return t;
}

int64_t traffic_await(struct traffic *traffic)
{
    return loop_thread_await(traffic->loop_thread);
}

void traffic_stop(struct traffic *traffic)
{
    uint64_t notified;
    if (traffic->side.client) {
        loop_thread_stop(traffic->loop_thread);
        expect_ok(send_now(traffic->channel, TAG_END, NULL, NULL, 0));
    } else {
        loop_thread_join(traffic->loop_thread);
        expect_status(
            trl_next_notification(traffic->side.node, &notified, sizeof(notified), NULL, 0),
            TRL_EAGAIN);
    }
    meet();
}

static void stand_by(struct side *s)
{
    side_connect(s);
    traffic_stop(traffic_start(s, MIB));
}

struct traffic *bystander_start(struct side *s)
{
    third_start(s, stand_by);
    talk_to_third(true);
    side_connect(s);
    struct traffic *traffic = traffic_start(s, MIB);
    talk_to_third(false);
    return traffic;
}

void bystander_stop(struct traffic *traffic)
{
    talk_to_third(true);
    traffic_stop(traffic);
    third_finish();
}

struct trl_rail_info rail_of(trl_peer *peer, int index)
{
    struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
    expect_ok(trl_peer_rail(peer, index, &info));
    return info;
}

struct trl_rail_info node_rail(trl_node *node, int index)
{
    struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
    expect_ok(trl_node_rail(node, index, &info));
    return info;
}

uint64_t resets_of(trl_node *node, trl_peer *peer)
{
    uint64_t resets = 0;
    for (int i = 0; i < trl_node_rail_count(node); i++)
        resets += rail_of(peer, i).resets;
    return resets;
}

bool on_a_nic(const struct side *s)
{
    for (int i = 0; i < trl_node_rail_count(s->node); i++) {
        struct trl_rail_info info = rail_of(s->peer, i);
        if (info.state == TRL_RAIL_ACTIVE)
            return strcmp(info.name, "shm") && strncmp(info.name, "tcp", 3);
    }
    fail_case("no rail is in use");
}

void await_rail_in_use(trl_peer *peer, int index)
{
    eventually(rail_of(peer, index).state == TRL_RAIL_ACTIVE);
    uint64_t sent = rail_of(peer, index).bytes_sent;
    eventually(rail_of(peer, index).bytes_sent > sent);
}
