/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One connection serves all comms between two nodes, whichever of them dialled it. But NCCL's ranks
 * mostly dial each other at the same moment. So a dialler first claims its connection, and then
 * looks for a claim of the other node's: at least one of the two sees both. If the node with the
 * higher incarnation does, it gives its own up. The other waits to learn whether it has.
 */
#include <stdlib.h>

#include "plugin.h"

#define CHECK_EVERY TRL_SEC

static bool has_ended(const struct connection *connection)
{
    int status = trl_peer_wait(connection->peer, 0);
    return status && status != TRL_EAGAIN;
}

static void destroy(struct connection **link)
{
    struct connection *connection = *link;
    *link = connection->next;
    trl_op_release(connection->claim);
    trl_op_release(connection->probe);
    trl_peer_release(connection->peer);
    free(connection);
}

static void drop(struct connection *connection)
{
    struct connection **link = &connection->device->connections;
    while (*link != connection)
        link = &(*link)->next;
    destroy(link);
}

/* Takes the peer over. Connections outlive their comms, so this also clears away dead ones. */
static struct connection *add(struct device *device, trl_peer *peer, uint64_t incarnation,
                              int traffic_class, bool dialled)
{
    for (struct connection **link = &device->connections; *link;) {
        if (!(*link)->comms && has_ended(*link))
            destroy(link);
        else
            link = &(*link)->next;
    }
    struct connection *connection = malloc(sizeof(*connection));
    if (!connection) {
        trl_peer_release(peer);
        return NULL;
    }
    *connection = (struct connection){.device = device,
                                      .next = device->connections,
                                      .peer = peer,
                                      .peer_id = trl_peer_id(peer),
                                      .incarnation = incarnation,
                                      .traffic_class = traffic_class,
                                      .dialled = dialled};
    return device->connections = connection;
}

void connections_close(struct device *device)
{
    while (device->connections)
        destroy(&device->connections);
}

int connection_tell(const struct connection *connection, struct ctrl ctrl, trl_op **op)
{
    ctrl.traffic_class = connection->traffic_class;
    return trl_notify(connection->peer, &ctrl, sizeof(ctrl), NULL, op);
}

struct connection *connection_of(struct device *device, uint64_t peer_id, int traffic_class)
{
    trl_peer *peer;
    for (struct connection *each = device->connections; each; each = each->next)
        if (each->peer_id == peer_id)
            return each;
    return trl_peer_find(device->node, peer_id, &peer)
               ? NULL
               : add(device, peer, trl_peer_incarnation(peer), traffic_class, false);
}

/* ---- Agreeing on one ------------------------------------------------------------------------ */

/* The best that is alive, other than `except`: one that is chosen, else this node's own. */
static struct connection *find(const struct device *device, uint64_t incarnation, int traffic_class,
                               const struct connection *except)
{
    struct connection *best = NULL;
    for (struct connection *each = device->connections; each; each = each->next)
        if (each != except && each->incarnation == incarnation &&
            each->traffic_class == traffic_class && !has_ended(each) &&
            (!best || 2 * each->chosen + each->dialled > 2 * best->chosen + best->dialled))
            best = each;
    return best;
}

int connection_get(struct device *device, const struct handle *handle, int traffic_class,
                   struct connection **out)
{
    struct trl_connect_opts opts =
        TRL_INIT(trl_connect_opts, .flags = traffic_class < 0 ? 0 : TRL_CONNECT_TRAFFIC_CLASS,
                 .traffic_class = (uint8_t)traffic_class);
    trl_peer *peer;
    *out = find(device, handle->incarnation, traffic_class, NULL);
    if (*out)
        return TRL_OK;
    int status = trl_connect_with(device->node, handle->address, &opts, &peer);
    if (status)
        return status;
    *out = add(device, peer, handle->incarnation, traffic_class, true);
    return *out ? TRL_OK : TRL_ENOMEM;
}

int connection_claim(struct connection *connection)
{
    if (!connection->dialled || connection->chosen)
        return TRL_OK;
    int status = connection->claim ? TRL_OK
                                   : connection_tell(connection, (struct ctrl){.type = CTRL_CLAIM},
                                                     &connection->claim);
    return status ? status : trl_op_wait(connection->claim, 0, NULL);
}

static void give_way(struct connection *loser, struct connection *winner)
{
    for (struct comm *comm; (comm = loser->comms);) {
        loser->comms = comm->sibling;
        connection_join(winner, comm);
    }
    drop(loser);
}

int connection_settle(struct connection *connection)
{
    const struct device *device = connection->device;
    uint64_t own = trl_node_incarnation(device->node);
    if (connection->chosen || connection->incarnation == own)
        return TRL_OK;
    bool yields = own > connection->incarnation;
    if (!connection->dialled) {
        int status = trl_peer_wait(connection->peer, 0);
        return status || yields ? status : TRL_EAGAIN;
    }
    struct connection *rival =
        find(device, connection->incarnation, connection->traffic_class, connection);
    if (!rival)
        return TRL_OK;
    if (!rival->chosen && !yields)
        return TRL_EAGAIN;
    give_way(connection, rival);
    return TRL_OK;
}

void connection_join(struct connection *connection, struct comm *comm)
{
    comm->connection = connection;
    comm->sibling = connection->comms;
    connection->comms = comm;
}

/* The other node may be waiting to hear whether a dialled one is chosen, which it now never is. */
void connection_leave(struct comm *comm)
{
    struct connection *connection = comm->connection;
    struct comm **link = &connection->comms;
    while (*link != comm)
        link = &(*link)->sibling;
    *link = comm->sibling;
    comm->connection = NULL;
    if (!connection->comms && connection->dialled && !connection->chosen)
        drop(connection);
}

/* ---- Health --------------------------------------------------------------------------------- */

uint64_t connection_rails(const struct connection *connection)
{
    struct trl_rail_info rail = TRL_INIT(trl_rail_info);
    uint64_t rails = 0;
    for (int i = trl_node_rail_count(connection->device->node); i--;)
        if (!trl_peer_rail(connection->peer, i, &rail) && rail.state == TRL_RAIL_ACTIVE)
            rails |= UINT64_C(1) << i;
    return rails;
}

/* A receive may wait for ever for a rank that is late. So when all rails are down while the peer
 * still answers on its control link, only a probe's deadline ends the wait. */
int connection_check(struct connection *connection, int64_t now)
{
    int status = trl_peer_wait(connection->peer, 0);
    if (status || now - connection->checked_at < CHECK_EVERY)
        return status;
    if (connection->probe) {
        status = trl_op_wait(connection->probe, 0, NULL);
        /* The connection outlasts the comms that an outage has failed. */
        if (status && status != TRL_EAGAIN && !connection_rails(connection))
            return trl_op_wait(connection->probe, 0, NULL);
        if (status != TRL_EAGAIN) {
            trl_op_release(connection->probe);
            connection->probe = NULL;
        }
    }
    connection->checked_at = now;
    return connection->probe || connection_rails(connection)
               ? TRL_OK
               : connection_tell(connection, (struct ctrl){.type = CTRL_PROBE}, &connection->probe);
}
