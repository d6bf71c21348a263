/* SPDX-License-Identifier: Apache-2.0 */
/* Connecting and accepting. */
#include <inttypes.h>

#include "node/handshake.h"

int trl_connect_with(trl_node *node, const char *address, const struct trl_connect_opts *given,
                     trl_peer **peer)
{
    struct trl_connect_opts opts;
    if (!node || !address || !peer)
        return trl_fail_null("the node, the address and the result");
    int status = trl_import(trl_connect_opts, &opts, given);
    if (!status && opts.flags & ~(uint32_t)TRL_CONNECT_TRAFFIC_CLASS)
        return trl_fail(TRL_EINVAL,
                        "unknown connect flags %#x; this library may be too old for them",
                        opts.flags & ~(uint32_t)TRL_CONNECT_TRAFFIC_CLASS);
    if (!status)
        status = trl_dial(node, address, (struct trl_task_name){0}, opts.timeout_ns, peer);
    if (status)
        return status;
    if (opts.flags & TRL_CONNECT_TRAFFIC_CLASS)
        (*peer)->conn.traffic_class = opts.traffic_class + 1;
    return trl_leave_with_handle(node, TRL_OK);
}

int trl_connect_start(trl_node *node, const char *address, int64_t timeout_ns, trl_peer **peer)
{
    return trl_connect_with(node, address, &TRL_INIT(trl_connect_opts, .timeout_ns = timeout_ns),
                            peer);
}

int trl_connect(trl_node *node, const char *address, int64_t timeout_ns, trl_peer **peer)
{
    if (!node || !address || !peer)
        return trl_fail_null("the node, the address and the result");
    return trl_dial_and_wait(node, address, (struct trl_task_name){0}, timeout_ns, peer);
}

int trl_peer_wait(trl_peer *peer, int64_t timeout_ns)
{
    if (!peer)
        return trl_fail_null("the peer");
    struct trl_node *node = trl_node_of(peer->core);
    int status = trl_enter(node);
    if (status)
        return status;
    status = trl_wait(node, trl_dial_has_ended, peer, timeout_ns);
    if (status == TRL_EAGAIN)
        trl_error_set("still connecting to %s", peer->conn.name);
    return trl_leave(node, status ? status : trl_conn_check(&peer->conn));
}

static bool has_arrival(const void *subject)
{
    const struct trl_node *node = subject;
    return node->halted || !trl_list_empty(&node->core.arrivals.items);
}

int trl_accept(trl_node *node, int64_t timeout_ns, trl_peer **peer)
{
    int status = node && peer ? trl_enter(node) : trl_fail_null("the node and the result");
    if (status)
        return status;
    status = trl_wait(node, has_arrival, node, timeout_ns);
    if (status == TRL_EAGAIN)
        trl_error_set("no peer has connected");
    if (!status)
        status = trl_core_check(&node->core);
    if (!status)
        *peer = trl_peer_accept(&node->core);
    return trl_leave_with_handle(node, status);
}

int trl_accept_fd(trl_node *node)
{
    int status = node ? trl_enter(node) : trl_fail_null("the node");
    if (status)
        return status;
    status = trl_progress_start(node);
    return trl_leave(node, status ? status : trl_inbox_fd(&node->core.arrivals));
}

uint64_t trl_peer_id(const trl_peer *peer)
{
    return peer ? peer->conn.id : 0;
}

uint64_t trl_peer_incarnation(trl_peer *peer)
{
    struct trl_node *node = peer ? trl_node_of(peer->core) : NULL;
    if (!node || trl_enter_briefly(node))
        return 0;
    uint64_t incarnation = peer->conn.incarnation;
    trl_leave(node, TRL_OK);
    return incarnation;
}

int trl_peer_find(trl_node *node, uint64_t id, trl_peer **out)
{
    int status = node && out ? trl_enter(node) : trl_fail_null("the node and the result");
    if (status)
        return status;
    struct trl_peer *peer = trl_map_get(&node->core.peer_ids, id);
    status = trl_core_check(&node->core);
    if (!status)
        status = peer ? trl_conn_check(&peer->conn)
                      : trl_fail(TRL_EPEERLOST, "no connected peer has the id %" PRIu64, id);
    if (!status) {
        trl_peer_hold(peer);
        *out = peer;
    }
    return trl_leave_with_handle(node, status);
}

int trl_peer_watch(trl_peer *peer, const struct trl_op_opts *given, trl_op **op)
{
    struct trl_op_opts opts;
    int status = peer ? trl_import(trl_op_opts, &opts, given) : trl_fail_null("the peer");
    if (status)
        return status;
    struct trl_node *node = trl_node_of(peer->core);
    status = trl_enter(node);
    if (status)
        return status;
    status = trl_core_check(&node->core);
    if (!status)
        status = trl_watch_post(peer, opts, op);
    node->refs += !status && op;
    return trl_leave(node, status);
}

static bool has_ended(const void *peer)
{
    return ((const struct trl_peer *)peer)->conn.state == TRL_CONN_ENDED;
}

void trl_peer_disconnect(trl_peer *peer)
{
    struct trl_node *node = peer ? trl_node_of(peer->core) : NULL;
    if (!node || trl_enter(node))
        return;
    trl_conn_leave(&peer->conn);
    trl_wait(node, has_ended, peer, TRL_FOREVER);
    trl_leave(node, TRL_OK);
}

void trl_peer_release(trl_peer *peer)
{
    struct trl_node *node = peer ? trl_node_of(peer->core) : NULL;
    if (!node || trl_enter(node))
        return;
    trl_peer_drop(peer);
    trl_leave_released(node);
}
