/* SPDX-License-Identifier: Apache-2.0 */
/* Connections: a handshake that makes the control link, and the user's handles. */
#include <stdio.h>

#include "net.h"

#define REDIAL_EVERY (50 * TRL_MSEC)
#define CALLER_TIMEOUT (30 * TRL_SEC)
#define CONNECTIONS_MAX 3

static const struct trl_endpoint nowhere;

static bool is_live(const struct end *end)
{
    return end->peer && !end->parted;
}

bool connection_is_up(const struct connection *connection)
{
    return is_live(&connection->ends[0]) && is_live(&connection->ends[1]);
}

static int create_peer(struct end *end, int64_t timeout)
{
    char name[24];
    bool dialled = end == end->connection->ends;
    snprintf(name, sizeof(name), "node %u", end->far->node->name);
    int status =
        trl_peer_create(&end->node->base.core, dialled, name, world.now + timeout, &end->peer);
    check(!status || world.excuses.starved, "no peer: %s", trl_last_error());
    if (!status) {
        end->peer->handshake = end;
        end->peer_id = end->peer->conn.id;
        end->held = dialled;
        end->node->base.refs += dialled;
        end->ready_by = world.now + timeout + GRACE;
    }
    return status;
}

static void answer(struct connection *connection)
{
    struct end *near = &connection->ends[0], *far = near->far;
    if (!far->node->alive || far->parted)
        return;
    enter_core(far->node);
    if (far->peer ? !far->peer->conn.status : !create_peer(far, CALLER_TIMEOUT)) {
        struct link *link = link_open(far->node->rails[CONTROL]);
        connection->answered = link_open(near->node->rails[CONTROL]);
        link_join(connection->answered, link);
        trl_conn_attach(&far->peer->conn, &link->base, &nowhere);
    }
    leave_core(far->node);
}

static void hear_verdict(struct connection *connection)
{
    struct end *near = &connection->ends[0];
    struct link *link = connection->answered;
    connection->answered = NULL;
    connection->stage = NOT_DIALLING;
    enter_core(near->node);
    if (link)
        trl_conn_attach(&near->peer->conn, &link->base, &nowhere);
    else
        trl_conn_fail(&near->peer->conn, TRL_EPEERLOST, "the handshake was refused");
    leave_core(near->node);
}

static int64_t blocked_until(const struct host *host)
{
    return later(host->cut_until[CONTROL], host->stalled_until[CONTROL]);
}

static void shake_hands(struct trl_timer *timer)
{
    struct connection *connection = trl_container(timer, struct connection, handshake);
    struct end *ends = connection->ends;
    const struct node *actor = ends[connection->stage == CALLING].node;
    int64_t when =
        later(later(blocked_until(ends[0].node->host), blocked_until(ends[1].node->host)),
              actor->paused_until);
    if (when > world.now) {
        schedule(timer, when);
    } else if (connection->stage == CALLING) {
        answer(connection);
        connection->stage = ANSWERED;
        schedule(timer, world.now + world.models[CONTROL].latency);
    } else {
        hear_verdict(connection);
    }
}

static void dial(struct connection *connection, int64_t delay)
{
    connection->stage = CALLING;
    schedule(&connection->handshake, world.now + delay + 3 * world.models[CONTROL].latency);
}

void connection_redial(struct trl_peer *peer)
{
    struct connection *connection = ((struct end *)peer->handshake)->connection;
    if (connection->stage == NOT_DIALLING)
        dial(connection, (int64_t)below(REDIAL_EVERY));
}

void connect_nodes(struct node *from, struct node *to, int64_t timeout)
{
    struct connection *connection = keep(sizeof(*connection));
    struct end *ends = connection->ends;
    ends[0] = (struct end){connection, &ends[1], from, .ends_by = TRL_NEVER};
    ends[1] = (struct end){connection, &ends[0], to, .ends_by = TRL_NEVER};
    connection->handshake.fire = shake_hands;
    connection->hasty = timeout < CALLER_TIMEOUT;
    trace("node %u dials node %u", from->name, to->name);
    enter_core(from);
    if (!create_peer(&ends[0], timeout)) {
        trl_list_prepend(&world.connections, &connection->entry);
        dial(connection, 0);
    }
    leave_core(from);
}

static bool may_end(const struct end *end)
{
    const struct connection *connection = end->connection;
    const struct excuses *excuses = &world.excuses;
    bool up = end->ready && end->far->ready;
    if (end->status == TRL_ESTOPPED)
        return !end->node->alive;
    if (end->status == TRL_ENOMEM || end->status == TRL_ELIMIT)
        return excuses->starved;
    if (end->status == TRL_EFAULT)
        return excuses->unmapped && world.options.services;
    if (end->status == TRL_ECHECKSUM)
        return excuses->damaged;
    if (end->status != TRL_EPEERLOST && end->status != TRL_ECONNECT && end->status != TRL_EDEADLINE)
        return false;
    /* The other end may have said goodbye, and still wait for its links to stop. */
    bool gone = end->far->parted || (end->far->peer && end->far->peer->conn.status);
    return connection->hung_up || gone || !end->far->node->alive || excuses->cut_off ||
           (!up && (connection->hasty || excuses->rail_trouble || excuses->starved));
}

void connection_parted(struct trl_peer *peer)
{
    struct end *end = peer->handshake;
    struct connection *connection = end->connection;
    trace("node %u parts with %s: %s", end->node->name, peer->conn.name, peer->conn.message);
    end->parted = true;
    end->status = peer->conn.status;
    check(may_end(end), "node %u lost a peer for no reason: %s", end->node->name,
          peer->conn.message);
    if (!end->held)
        end->peer = NULL;
    if (!peer->conn.dialled)
        return;
    unschedule(&connection->handshake);
    if (connection->answered)
        link_close(&connection->answered->base);
}

static void observe_end(struct end *end)
{
    int64_t resumed = end->node->paused_until + GRACE;
    end->moved_at = end->peer->conn.moved_at;
    end->ready |= end->peer->conn.state == TRL_CONN_READY;
    check(end->ready || world.now <= later(end->ready_by, resumed),
          "node %u is connecting past its deadline", end->node->name);
    check(world.now <= later(end->ends_by, resumed), "node %u lingers past its deadline",
          end->node->name);
    if (world.options.healthy)
        audit_retries(end);
    if (connection_is_up(end->connection)) {
        audit_credit(end);
        audit_credit(end->far);
    }
}

void connections_observe(struct node *node)
{
    while (!trl_list_empty(&node->base.core.arrivals.items)) {
        struct trl_peer *peer;
        check(!trl_accept(&node->base, 0, &peer), "no peer is accepted: %s", trl_last_error());
        struct end *end = peer->handshake;
        end->peer = peer;
        end->held = true;
    }
    trl_list_each (peer, &node->base.core.peers, struct trl_peer, entry)
        observe_end(peer->handshake);
}

struct end *any_end(void)
{
    struct end *chosen = NULL;
    unsigned weight = 0;
    trl_list_each (connection, &world.connections, struct connection, entry) {
        EACH_END (end, connection) {
            unsigned own = end->parted ? 1 : 32;
            if (end->held && is_running(end->node) && below(weight += own) < own)
                chosen = end;
        }
    }
    return chosen;
}

struct trl_channel *channel_of(struct end *end, unsigned channel)
{
    if (!end->channels[channel].handle) {
        enter(end->node);
        int status = trl_channel_open(end->peer, channel, &end->channels[channel].handle);
        check(!status || (status == TRL_ENOMEM && world.excuses.starved) ||
                  trl_conn_check(&end->peer->conn),
              "no channel: %s", trl_last_error());
        leave(end->node);
    }
    return end->channels[channel].handle;
}

void close_channel(struct end *end, unsigned channel)
{
    if (!end->channels[channel].handle)
        return;
    trace("node %u closes channel %u", end->node->name, channel);
    trl_list_each (op, &end->node->running, struct op, node_entry)
        if (op->end == end && op->type >= TRL_OP_SEND && op->channel == channel)
            expect_cancelled(op);
    end->channels[channel].closed = true;
    enter(end->node);
    trl_channel_close(end->channels[channel].handle);
    end->channels[channel].handle = NULL;
    leave(end->node);
}

static void expect_end(struct end *end)
{
    end->connection->hung_up = true;
    end->ends_by = trl_sooner(end->ends_by, world.now + world.settings.linger + GRACE);
}

static void release(struct end *end)
{
    struct trl_peer *peer = end->peer;
    trace("node %u releases its handle to %s", end->node->name, peer->conn.name);
    if (peer->conn.dialled)
        expect_end(end);
    end->held = false;
    if (end->parted)
        end->peer = NULL;
    enter(end->node);
    trl_peer_release(peer);
    leave(end->node);
}

void connections_release(struct node *node)
{
    trl_list_each (connection, &world.connections, struct connection, entry) {
        EACH_END (end, connection) {
            if (end->node == node && end->held)
                release(end);
            for (unsigned i = 0; i < world.channel_count && end->node == node; i++)
                close_channel(end, i);
        }
    }
}

void act_connect(void)
{
    struct node *from = any_node(), *to = world.hosts[below(world.host_count)].node;
    unsigned live = 0;
    trl_list_each (connection, &world.connections, struct connection, entry)
        live += !connection->ends[0].parted;
    if (from && from != to && live < CONNECTIONS_MAX)
        connect_nodes(from, to, one_in(8) ? any_duration() : CALLER_TIMEOUT);
}

void act_disconnect(void)
{
    struct end *end = any_end();
    if (!end)
        return;
    if (end->parted || (end->peer->conn.dialled && one_in(2))) {
        release(end);
        return;
    }
    trace("node %u disconnects from %s", end->node->name, end->peer->conn.name);
    expect_end(end);
    enter(end->node);
    if (one_in(4)) {
        trl_peer_disconnect(end->peer);
    } else {
        trl_enter(&end->node->base);
        trl_conn_leave(&end->peer->conn);
        trl_leave(&end->node->base, TRL_OK);
    }
    leave(end->node);
}
