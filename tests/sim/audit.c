/* SPDX-License-Identifier: Apache-2.0 */
/* Checks that look inside both cores of a connection. */
#include <inttypes.h>

#include "net.h"
#include "rma/frag.h"

static uint64_t cost_of(const struct trl_message *message)
{
    return TRL_MESSAGE_COST + (message->send ? 0 : message->size);
}

/* All that holds credit at a receiver. */
static uint64_t holdings_of(const struct trl_peer *peer)
{
    uint64_t held = 0;
    trl_list_each (channel, &peer->tag->channels, struct trl_channel, entry) {
        held += channel->credit_owed;
        trl_list_each (message, &channel->messages, struct trl_message, entry)
            held += cost_of(message);
    }
    return held;
}

static bool has_heard_all(const struct trl_peer *a, const struct trl_peer *b)
{
    return a->conn.tx.end == b->conn.rx.received && b->conn.tx.end == a->conn.rx.received;
}

void audit_credit(const struct end *sender)
{
    const struct trl_peer *from = sender->peer, *to = sender->far->peer;
    if (from->conn.status || to->conn.status)
        return;
    uint64_t used = from->tag->credit_used, held = to->tag->credit_held, found = holdings_of(to);
    check(used <= TRL_PEER_CREDIT && (has_heard_all(from, to) ? used == held : used >= held) &&
              held == found,
          "credit is not conserved: node %u has spent %" PRIu64 ", and its peer holds %" PRIu64
          " for %" PRIu64,
          sender->node->name, used, held, found);
}

static bool is_ending(const struct end *end)
{
    const struct end *far = end->far;
    return end->peer->conn.status || far->parted || (far->peer && far->peer->conn.status);
}

void audit_closing(const struct trl_path *path)
{
    const struct end *end = trl_peer_of(path->conn)->handshake;
    check(!path->broken || !end->peer || is_ending(end),
          "node %u reset a link to a healthy peer: %s", end->node->name,
          path->fault ? path->reason : "to take memory back");
}

void audit_retries(const struct end *end)
{
    struct trl_totals counts;
    trl_stats_read(end->peer->core, end->peer, TRL_ALL_RAILS, &counts);
    check(!counts.ops.retries || is_ending(end), "node %u repeated a fragment to a healthy peer",
          end->node->name);
}

void audit_matching(const struct trl_channel *channel)
{
    check(trl_list_empty(&channel->lazy) ||
              (trl_list_empty(&channel->messages) && channel->peer->core->sweep.place),
          "a lazy receive waits beside a message, or with no sweep to come");
    trl_list_each (recv, &channel->recvs, struct trl_op, entry)
        trl_list_each (message, &channel->messages, struct trl_message, entry)
            check(message == channel->storing ||
                      (recv->tag != message->tag && recv->tag != TRL_ANY_TAG),
                  "a receive waits beside a message that it matches");
}

static bool is_shared(const struct connection *connection, unsigned network)
{
    const struct host *a = connection->ends[0].node->host, *b = connection->ends[1].node->host;
    return a->has[network] && b->has[network] &&
           (world.models[network].type != TRL_RAIL_SHM || a->machine == b->machine);
}

/* Every rail of the best type that both hosts have is in use. */
static bool uses_best_rails(const struct connection *connection)
{
    const struct trl_peer *peer = connection->ends[0].peer;
    if (!peer->conn.stream_path)
        return false;
    trl_each_path (path, &peer->conn) {
        const struct trl_slot *slot = path->slot;
        if (slot->rail &&
            trl_conn_rank(&peer->conn, slot) <=
                trl_conn_rank(&peer->conn, peer->conn.stream_path->slot) &&
            is_shared(connection, trl_container(slot->rail, struct rail, base)->network) &&
            !(peer->conn.active & trl_bit(path->index)))
            return false;
    }
    return true;
}

static bool is_sound(const struct trl_path *path)
{
    const struct link *link = path->link ? trl_container(path->link, struct link, base) : NULL;
    return link && link->far && !link->dead && !link->deaf && !link->far->dead &&
           !link->far->closed;
}

static const char *unrest_of(const struct trl_peer *peer, const struct trl_peer *far)
{
    if (peer->conn.state != TRL_CONN_READY || peer->conn.leaving)
        return "a peer is neither ready nor gone";
    if (!is_sound(&peer->conn.control))
        return "the control link has not come back";
    trl_each_path (path, &peer->conn)
        if (path->state == TRL_PATH_UP && !is_sound(path))
            return "a dead link has not been found";
    if (peer->conn.tx.acked != peer->conn.tx.end)
        return "a stream has not been acknowledged";
    if (peer->rma->frag_count || peer->rma->bounces[0] || peer->rma->bounces[1] ||
        peer->rma->requests.count || peer->rma->staged.count)
        return "a fragment, a bounce buffer or a request is left over";
    if (peer->tag->sends.count || peer->tag->messages.count)
        return "a large message is left over";
    if (trl_conn_is_resetting(&peer->conn) || peer->rma->orphans || peer->rma->inlined.bytes)
        return "a peer's transfers are still held up";
    trl_list_each (rkey, &peer->rma->rkey_list, struct trl_rkey, entry)
        if (rkey->once ? !trl_map_get(&far->core->rma->grants, rkey->grant) : rkey->status)
            return "an rkey has outlived its grant";
    return NULL;
}

const char *audit_unrest(const struct connection *connection)
{
    const struct end *ends = connection->ends;
    if (!connection_is_up(connection))
        return ends[0].parted && (ends[1].parted || !ends[1].peer)
                   ? NULL
                   : "a peer has not been found gone";
    const char *unrest = unrest_of(ends[0].peer, ends[1].peer);
    if (!unrest)
        unrest = unrest_of(ends[1].peer, ends[0].peer);
    return unrest || uses_best_rails(connection) ? unrest : "a mended rail is not in use";
}
