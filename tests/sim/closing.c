/* SPDX-License-Identifier: Apache-2.0 */
/* Scripted cases of links, grants and connections that end at an awkward moment. */
#include <tensorrail/rpc.h>

#include "cases.h"

static struct link *link_of(const struct trl_path *path)
{
    return trl_container(path->link, struct link, base);
}

static void reset(struct end *end, unsigned path)
{
    enter_core(end->node);
    trl_path_break(&end->peer->conn.paths[path], NULL);
    leave_core(end->node);
}

/* A path that carries neither end's stream, and is not `taken`. */
static unsigned idle_path(const struct end *end, unsigned taken)
{
    unsigned path = 0;
    while (path == taken || path == end->peer->conn.stream_path->index ||
           path == end->far->peer->conn.stream_path->index)
        path++;
    return path;
}

/* One rail's fragments land twice, while another's are held up. The link closes before the RTS has
 * come, and the bytes that the receive counts add up too soon. */
void reset_before_rts(void)
{
    start_hosts(NO_GPU, NO_GPU);
    struct end *end = connect_hosts();
    unsigned repeated = idle_path(end, RAILS), held_up = idle_path(end, repeated);
    struct link *stream = link_of(end->peer->conn.stream_path)->far;
    world.excuses.rail_trouble = true;
    world.advertise_odds = 1;
    post_recv(end->far, 0, 0, SCRIPTED_SIZE, true);
    const struct op *recv = newest_op();
    run_for(2 * LATENCY);

    stream->deaf = true;
    end->node->host->stalled_until[held_up] = world.now + 30 * LATENCY;
    post_send(end, 0, 0, SCRIPTED_SIZE, true);
    run_for(LATENCY + LATENCY / 2);
    reset(end, repeated);
    reset(end->far, repeated);
    stream->deaf = false;
    wake(end->far->node, world.now);
    await(newest_op());
    await(recv);
}

static struct end *connect_with_windows(bool windows)
{
    start_hosts(NO_GPU, NO_GPU);
    for (unsigned i = 0; i < RAILS; i++)
        world.hosts[0].node->rails[i]->windows = world.hosts[1].node->rails[i]->windows = windows;
    return connect_hosts();
}

/* The fragments that the rails have yet to take would need far longer than a revoke waits. */
void queued_behind_revoke(void)
{
    struct end *end = connect_with_windows(false);
    for (unsigned i = 0; i < RAILS; i++) {
        struct trl_rail_pace *pace = &end->node->rails[i]->base.caps.host;
        pace->frag_min = pace->frag_max = 256;
        world.models[i].depth = 2;
    }
    for (unsigned round = 0; round < 8; round++) {
        post_transfer(end, round % 2 ? TRL_OP_READ : TRL_OP_WRITE, true);
        run_for(3 * LATENCY);
        revoke_grant(newest_op()->grant, true);
        run_for(10 * LATENCY);
        for (unsigned i = 0; i < RAILS; i++)
            check(!end->far->peer->conn.counters[i].resets,
                  "a revoke reset a link to a healthy peer");
    }
}

/* The peer has drained, but its word alone must not leave a window open. */
void unbind(void)
{
    struct end *end = connect_with_windows(true);
    post_transfer(end, TRL_OP_WRITE, true);
    await(newest_op());
    struct grant *grant = newest_op()->grant;
    revoke_grant(grant, false);
    while (!grant->ended)
        run_next();
    trl_each_path (path, &end->far->peer->conn) {
        const struct key *window = link_of(path)->keys;
        check(window->invalidated && !window->changing,
              "a revoke ended before its window was unbound");
    }
}

/* No signal may displace the close that a stopping link has yet to act on. */
void stray_signal(void)
{
    start_hosts(NO_GPU, NO_GPU);
    struct end *end = connect_hosts();
    struct trl_path *path = &end->peer->conn.paths[idle_path(end, RAILS)];
    const struct link *link = link_of(path);
    reset(end->far, path->index);
    while (!path->following)
        run_next();
    enter_core(end->node);
    trl_path_take_signal(path->conn, &(struct trl_packet){.kind = TRL_PACKET_ANSWER},
                         &(struct trl_signal){.epoch = path->epoch + 1, .path = path->index});
    leave_core(end->node);
    run_for(LATENCY / 2);
    check(link->closed, "a link that had stopped was never closed");
}

/* The seed chooses the call. Returns whether that told of the peer's loss. */
static bool ask_about_peer(struct end *end)
{
    struct node *node = end->node;
    struct trl_op *op;
    bool lost;
    enter(node);
    switch (world.seed % 4) {
    case 0:
        lost = trl_notify(end->peer, "", 0, NULL, NULL);
        break;
    case 1:
        lost = trl_peer_wait(end->peer, 0);
        break;
    case 2:
        lost = !trl_node_peers(&node->base, NULL, 0);
        break;
    default:
        lost = trl_rpc_call(node->rpc, &TRL_INIT(trl_request, .peer = end->peer, .method = "any"),
                            NULL, &op);
    }
    trl_each_path (path, &end->peer->conn)
        check(!lost || !path->link, "a peer's loss was reported while it could still write");
    leave(node);
    return lost;
}

/* Whoever learns that a peer is lost may reuse the memory of the grants that were bound to it. */
void ending(void)
{
    start_hosts(NO_GPU, NO_GPU);
    struct end *end = connect_hosts();
    end->connection->hung_up = true;
    enter_core(end->far->node);
    trl_conn_leave(&end->far->peer->conn);
    leave_core(end->far->node);
    while (end->peer->conn.state == TRL_CONN_READY)
        run_next();
    ask_about_peer(end);
    run_for(LATENCY);
    check(ask_about_peer(end), "a peer's loss was never reported");
}
