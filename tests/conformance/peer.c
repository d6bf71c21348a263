/* SPDX-License-Identifier: Apache-2.0 */
/* Peers that come, leave, die and return, and the rails that they use. */
#include "data.h"

static int await_end(trl_peer *peer)
{
    int status;
    while (!(status = trl_peer_wait(peer, 0)))
        nap(TRL_MSEC);
    return status;
}

CASE(peer_killed)
{
    struct buffer_pair *pair = pair_new(s, bulk_size(s), POOL);
    struct buffer *buffer = pair->buffer;
    trl_channel *channel = channel_new(s, 1);
    if (!s->client)
        await_death();

    struct trl_op_opts forever = TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    trl_op *send = NULL, *recv = NULL, *write = NULL;
    char byte;
    expect_ok(trl_send(channel, 0, buffer->region, buffer->addr, buffer->size, &forever, &send));
    expect_ok(trl_recv(channel, 0, NULL, &byte, 1, &forever, &recv));
    expect_ok(trl_write(s->peer, &what, &forever, &write));
    kill_other();
    expect_error(trl_op_finish(send, NULL), TRL_EPEERLOST, "");
    expect_error(trl_op_finish(recv, NULL), TRL_EPEERLOST, "");
    int status = trl_op_finish(write, NULL);
    expect_status(status, status ? TRL_EPEERLOST : TRL_OK);

    expect_error(trl_peer_wait(s->peer, 0), TRL_EPEERLOST, "");
    EACH_DIRECTION (way)
        expect_error(transfer(s->peer, way, &what, NULL), TRL_EPEERLOST, "");
    expect_error(send_now(channel, 0, NULL, "", 1), TRL_EPEERLOST, "");
    expect_pattern(buffer, CLIENT_SEED);
}

CASE(peer_killed_while_it_writes)
{
    struct buffer_pair *pair = pair_new(s, bulk_size(s), PLAIN);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    for (bool first = true; s->client; first = false) {
        expect_ok(transfer(s->peer, WRITE, &what, NULL));
        if (first)
            meet();
    }
    meet();
    nap(TRL_MSEC);
    kill_other();
    expect_status(await_end(s->peer), TRL_EPEERLOST);
    fill(pair->buffer, MARKER_SEED);

    /* The node still serves others. */
    struct side visitor = *s;
    visitor.node = node_new(s);
    struct buffer_pair visit = {buffer_new(&visitor, 200 * KIB, POOL), NULL,
                                ticket_of(pair->grant)};
    expect_ok(trl_connect(visitor.node, trl_node_address(s->node), PATIENCE, &visitor.peer));
    expect_ok(transfer_block(visitor.peer, READ, &visit, (struct trl_block){0, 0, 200 * KIB}));
    trl_peer_release(visitor.peer);
    expect_pattern(visit.buffer, MARKER_SEED);
    expect_pattern(pair->buffer, MARKER_SEED);
}

CASE(peer_restarted)
{
    struct buffer_pair *old = NULL;
    if (!s->life) {
        old = pair_new(s, MIB, POOL);
        move_checked(s, old, WRITE, &(struct trl_block){0, 0, MIB}, 1, NULL);
        meet();
        if (!s->client)
            await_death();
        restart_other();
        expect_status(await_end(s->peer), TRL_EPEERLOST);
    }
    side_connect(s);
    struct buffer_pair *pair = pair_new(s, MIB, POOL);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    if (old) {
        expect_error(transfer_block(s->peer, WRITE, old, (struct trl_block){0, 0, MIB}), TRL_ESTALE,
                     "");
        expect_ok(transfer(s->peer, READ, &what, NULL));
    }
    meet();
    expect_pattern(pair->buffer, SERVER_SEED);
}

CASE(peer_falls_silent, .settings = "peer_timeout=2s", .least = SCALE_FULL)
{
    trl_channel *channel = channel_new(s, 1);
    trl_op *op = NULL;
    char byte;
    expect_ok(trl_recv(channel, 0, NULL, &byte, 1,
                       &TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER), &op));
    meet();
    if (s->client)
        pause_other();
    expect_error(trl_op_finish(op, NULL), TRL_EPEERLOST, "");
    if (s->client)
        resume_other();
}

CASE(peer_leaves_its_last_messages)
{
    enum {
        MESSAGES = 20
    };
    trl_channel *channel = channel_new(s, 1);
    uint64_t number = 0;
    if (s->client) {
        for (; number < MESSAGES; number++)
            expect_ok(send_now(channel, 0, NULL, &number, sizeof(number)));
        trl_peer_disconnect(s->peer);
        expect(trl_peer_wait(s->peer, 0) < TRL_EAGAIN);
        return;
    }
    expect_status(await_end(s->peer), TRL_EPEERLOST);
    for (uint64_t i = 0; i < MESSAGES; i++) {
        expect_ok(recv_now(channel, 0, NULL, &number, sizeof(number), NULL));
        expect_eq(number, i);
    }
    expect_error(recv_now(channel, 0, NULL, &number, sizeof(number), NULL), TRL_EPEERLOST, "");
}

CASE(peer_takes_ops_while_it_connects)
{
    struct buffer_pair *pair = pair_new(s, MIB, POOL);
    if (s->client) {
        struct trl_transfer what = transfer_of(pair, NULL, 0);
        trl_peer *peer = NULL;
        trl_op *op = NULL;
        pause_other();
        expect_ok(trl_connect_start(s->node, s->address, PATIENCE, &peer));
        expect_ok(trl_write(peer, &what, NULL, &op));
        expect_status(trl_peer_wait(peer, MOMENT), TRL_EAGAIN);
        resume_other();
        expect_ok(trl_op_finish(op, NULL));
        expect_ok(trl_peer_wait(peer, 0));
        trl_peer_release(peer);
    }
    meet(); /* the server never accepts that peer */
    expect_pattern(pair->buffer, CLIENT_SEED);
}

CASE(peers_share_a_grant)
{
    enum {
        PEERS = 4
    };
    uint64_t part = bulk_size(s) / PEERS;
    struct buffer_pair *pair = pair_new(s, PEERS * part, POOL);
    trl_peer *peers[PEERS];
    trl_op *ops[PEERS];
    for (size_t i = 0; i < PEERS; i++)
        peers[i] = peer_new(s, s->node);
    for (uint64_t i = 0; s->client && i < PEERS; i++) {
        struct trl_block block = {i * part, i * part, part};
        struct trl_transfer what = transfer_of(pair, &block, 1);
        expect_ok(trl_read(peers[i], &what, NULL, &ops[i]));
    }
    for (size_t i = 0; s->client && i < PEERS; i++)
        expect_ok(trl_op_finish(ops[i], NULL));
    expect_pattern(pair->buffer, SERVER_SEED);
}

/* Whether a rail list such as "tcp,verbs:mlx5_0" covers a rail such as "verbs:mlx5_0:1". */
static bool listed(const char *list, const char *name)
{
    for (size_t size; *list; list += size + (list[size] == ',')) {
        size = strcspn(list, ",");
        if (!strncmp(list, "auto", size) || (!strncmp(list, name, size) && strchr(":", name[size])))
            return true;
    }
    return false;
}

static void expect_totals(struct side *s, uint64_t rails, uint64_t sent, uint64_t received,
                          bool staged)
{
    struct trl_rail_info sum = {0};
    int count = trl_node_rail_count(s->node);
    expect(rails && count > 0 && count <= TRL_RAILS_MAX && rails >> (count - 1) <= 1);
    for (int i = 0; i < count; i++) {
        struct trl_rail_info peer = TRL_INIT(trl_rail_info, .state = 0), node = peer;
        expect_ok(trl_peer_rail(s->peer, i, &peer));
        expect_ok(trl_node_rail(s->node, i, &node));
        note("rail %s", peer.name);
        expect(!strcmp(peer.name, node.name) && node.state <= TRL_RAIL_STANDBY);
        expect(node.bytes_sent == peer.bytes_sent && node.bytes_received == peer.bytes_received);
        expect_eq(peer.bytes_sent + peer.bytes_received > 0, rails >> i & 1);
        if (rails >> i & 1)
            expect(peer.state == TRL_RAIL_ACTIVE && listed(s->rails, peer.name));
        if (peer.state != TRL_RAIL_ACTIVE)
            expect(*peer.reason);
        sum.bytes_sent += peer.bytes_sent;
        sum.bytes_received += peer.bytes_received;
        sum.bytes_staged += peer.bytes_staged;
        expect_eq(*peer.staging != 0, peer.bytes_staged != 0);
    }
    expect_eq(sum.bytes_sent, sent);
    expect_eq(sum.bytes_received, received);
    expect_eq(sum.bytes_staged > 0, staged);
    expect(sum.bytes_staged <= sent + received);
}

CASE(results_name_their_rails)
{
    uint64_t size = bulk_size(s);
    struct buffer_pair *pair = pair_new(s, size, POOL);
    struct trl_result write =
        move_checked(s, pair, WRITE, &(struct trl_block){0, 0, size}, 1, NULL);
    struct trl_result read =
        move_checked(s, pair, READ, &(struct trl_block){0, 0, size / 2}, 1, NULL);
    expect(write.rails && read.rails);
    if (s->client)
        expect_totals(s, write.rails | read.rails, size, size / 2,
                      (write.flags | read.flags) & TRL_RESULT_STAGED);
}

/* The rails that reach the region without staging. */
static uint64_t direct_rails(struct buffer *buffer, struct trl_region_info *info)
{
    *info = TRL_INIT(trl_region_info, .direct_rails = 0);
    expect_ok(trl_region_describe(buffer->region, info));
    return info->direct_rails;
}

CASE(results_say_what_was_staged)
{
    static const enum memory kinds[] = {POOL, NO_PIN};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        struct buffer_pair *pair = pair_new(s, MIB, kinds[i]);
        struct trl_region_info info;
        direct_rails(pair->buffer, &info);
        expect_text(info.device, kinds[i] == POOL ? s->device : "cpu");
        bool on_host = !strcmp(info.device, "cpu"), other_on_host;
        tell(&on_host, sizeof(on_host));
        hear(&other_on_host, sizeof(other_on_host));

        EACH_DIRECTION (way) {
            struct trl_result result =
                move_checked(s, pair, way, &(struct trl_block){0, 0, MIB}, 1, NULL);
            bool staged = result.flags & TRL_RESULT_STAGED;
            if (s->client && (result.rails & ~direct_rails(pair->buffer, &info)))
                expect(staged && *info.reason);
            if (kinds[i] == POOL && on_host && other_on_host)
                expect(!staged);
        }
    }
}

CASE(incarnations_name_the_other_node)
{
    uint64_t ours = trl_node_incarnation(s->node), theirs;
    tell(&ours, sizeof(ours));
    hear(&theirs, sizeof(theirs));
    expect(ours != theirs);
    expect_eq(trl_peer_incarnation(s->peer), theirs);
}

CASE(peer_loss_is_an_event)
{
    trl_queue *queue = queue_new(s);
    trl_op *op = NULL;
    expect_ok(trl_peer_watch(s->peer, &TRL_INIT(trl_op_opts, .queue = queue, .user = s), NULL));
    expect_ok(trl_peer_watch(s->peer, &TRL_INIT(trl_op_opts, .timeout_ns = TRL_MSEC), &op));
    expect_error(trl_op_finish(op, NULL), TRL_EDEADLINE, "still connected");
    expect_healthy(s);
    expect(!readable(trl_queue_fd(queue), 0));
    meet();
    if (!s->client)
        await_death();
    kill_other();
    expect(readable(trl_queue_fd(queue), PATIENCE));
    struct trl_result result = queue_next(queue);
    expect_status(result.status, TRL_EPEERLOST);
    expect(result.user == s);
    expect_ok(trl_peer_watch(s->peer, NULL, &op));
    expect_status(trl_op_wait(op, 0, NULL), TRL_EPEERLOST);
    trl_op_release(op);
}
