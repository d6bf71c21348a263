/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The life of a path's links. The dialler offers, the other side answers, and a packet proves the
 * link. Either side may close it, and the next is offered only once both have. Signals go over
 * every link that works and are repeated until they are answered, so each may come many times.
 */
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "core/channel.h"

void trl_path_init(struct trl_path *path, struct trl_peer *peer, unsigned index)
{
    *path = (struct trl_path){.peer = peer, .index = (uint8_t)index};
    trl_list_init(&path->pieces);
    trl_list_init(&path->pending);
    trl_list_init(&path->holders);
}

static void choose_active(struct trl_peer *peer)
{
    uint64_t active = 0;
    const struct trl_port *best = NULL;
    trl_each_path (path, peer) {
        if (path->state != TRL_PATH_UP || path->broken || (best && path->port->type > best->type))
            continue;
        if (!best || path->port->type < best->type)
            active = 0;
        best = path->port;
        active |= trl_bit(path->index);
    }
    peer->active = active;
    peer->rotates = active & (active - 1) && best->rail->caps.flags & TRL_RAIL_IN_TURN;
    if (peer->carrier && active & trl_bit(peer->carrier->index))
        return;
    peer->carrier = active ? trl_first_path(peer, active) : NULL;
    bool eager = active && !trl_path_has(peer->carrier, TRL_RAIL_NEVER_EAGER);
    peer->eager_below = eager ? peer->carrier->port->rail->caps.eager_max + 1 : 0;
    peer->tx.sent = peer->tx.acked;
    peer->rx.ack_now = peer->rx.received != 0;
}

void trl_paths_rotate(struct trl_peer *peer)
{
    uint64_t later = peer->active & ~(2 * trl_bit(peer->carrier->index) - 1);
    peer->carrier = trl_first_path(peer, later ? later : peer->active);
}

void trl_path_break(struct trl_path *path, const char *reason)
{
    if (!path->link || path->broken)
        return;
    path->broken = true;
    path->fault = reason != NULL;
    if (reason)
        trl_text_copy(path->reason, sizeof(path->reason), reason, TRL_ERROR_MAX);
    path->peer->core->urgent = true;
    choose_active(path->peer);
    trl_peer_chore(path->peer);
}

void trl_path_came_up(struct trl_path *path)
{
    struct trl_peer *peer = path->peer;
    trl_log(path->faulted && path->proven ? TRL_LOG_INFO : TRL_LOG_DEBUG, "%s: rail %s is up",
            peer->name, path->port->name);
    path->state = TRL_PATH_UP;
    path->proven = path->answered = true;
    path->faulted = false;
    path->failures = 0;
    path->doubt = 0;
    if (!peer->first_up_at)
        peer->first_up_at = peer->core->now;
    choose_active(peer);
    trl_peer_chore(peer);
}

static void adopt(struct trl_path *path)
{
    path->link->owner = path;
    path->port->links++;
    path->state = TRL_PATH_OPENING;
}

/* Receives can no longer count bytes, since the sender may now repeat some. */
static void stop_counting(struct trl_peer *peer)
{
    trl_list_each (grant, &peer->grants, struct trl_grant, peer_entry)
        if (grant->recv)
            grant->recv->match->counting = false;
}

void trl_path_close(struct trl_path *path)
{
    struct trl_peer *peer = path->peer;
    bool was_up = path->state == TRL_PATH_UP;
    if (!path->link)
        return;
    path->link->rail->ops->disconnect(path->link);
    path->link = NULL;
    path->state = path->port ? TRL_PATH_CLOSING : TRL_PATH_IDLE;
    path->broken = path->joined = path->owes_ping = path->owes_pong = path->pinged = false;
    path->doubt = path->stuck = 0;
    if (!path->port)
        return;
    path->port->links--;
    peer->tallies[path->port->index].resets += was_up && !peer->status;
    choose_active(peer);
    trl_grants_forget_link(path);
    if (trl_pieces_recall(path))
        peer->unfenced |= trl_bit(path->index);
    if (was_up) {
        stop_counting(peer);
        trl_leases_sweep(peer);
    }
}

static void send_signal(struct trl_path *path, enum trl_packet_kind kind, unsigned flags)
{
    struct trl_signal signal = {path->epoch, path->index, path->remote, (uint16_t)flags, {0}};
    if (kind != TRL_PACKET_CLOSED) {
        signal.blob = path->blob;
    } else if (path->fault) {
        signal.flags |= TRL_SIGNAL_FAULT;
        trl_text_copy((char *)signal.blob.bytes, sizeof(signal.blob.bytes), path->reason,
                      sizeof(path->reason));
    }
    trl_packet_broadcast(path->peer, kind, &signal, sizeof(signal));
}

void trl_path_signal(struct trl_path *path)
{
    if (path->state == TRL_PATH_CLOSING)
        send_signal(path, TRL_PACKET_CLOSED, 0);
    else if (path->state == TRL_PATH_OPENING && !path->joined)
        send_signal(path, path->peer->dialled ? TRL_PACKET_OFFER : TRL_PACKET_ANSWER, 0);
}

void trl_path_offer(struct trl_path *path)
{
    struct trl_rail *rail = path->port->rail;
    struct trl_route route = trl_pairing_route(path->peer, path->remote);
    path->blob = (struct trl_blob){0};
    if (rail->ops->offer(rail, &route, &path->blob, &path->link)) {
        path->link = NULL;
        trl_keep_error(path->reason, sizeof(path->reason));
        trl_pairing_failed(path);
        return;
    }
    path->epoch++;
    adopt(path);
    trl_path_signal(path);
}

/* Both ends have closed. A link that one of them fenced only looked broken to the other. */
static void confirm(struct trl_path *path, bool fault, uint64_t seq)
{
    struct trl_peer *peer = path->peer;
    if (peer->unfenced & trl_bit(path->index))
        peer->fence_seq = trl_max(peer->fence_seq, seq);
    peer->unfenced &= ~trl_bit(path->index);
    path->state = TRL_PATH_IDLE;
    if (fault && path->fault)
        trl_pairing_failed(path);
}

static void on_offer(struct trl_path *path, const struct trl_signal *signal)
{
    struct trl_peer *peer = path->peer;
    const struct trl_wire_rail *theirs = &peer->rails[path->index];
    if (signal->epoch <= path->epoch)
        return;
    struct trl_port *port =
        signal->rail < peer->core->port_count ? &peer->core->ports[signal->rail] : NULL;
    if (!port || !port->rail || !theirs->usable || port->type != theirs->type) {
        trl_peer_violation(peer, "offered a link to a rail that cannot take it");
        return;
    }
    trl_path_close(path);
    confirm(path, false, path->inbound_seq);
    path->epoch = signal->epoch;
    path->port = port;
    path->blob = (struct trl_blob){0};
    struct trl_route route = trl_pairing_route(peer, path->index);
    if (port->rail->ops->answer(port->rail, &route, &signal->blob, &path->blob, &path->link)) {
        path->link = NULL;
        path->state = TRL_PATH_CLOSING;
        path->fault = true;
        trl_keep_error(path->reason, sizeof(path->reason));
    } else {
        adopt(path);
    }
    trl_path_signal(path);
}

static void on_answer(struct trl_path *path, const struct trl_signal *signal)
{
    if (signal->epoch != path->epoch || path->state != TRL_PATH_OPENING || path->joined)
        return;
    path->joined = true;
    if (path->link->rail->ops->join(path->link, &signal->blob))
        trl_path_break(path, trl_last_error());
    else
        path->owes_ping = path->peer->owes = true;
}

static void on_closed(struct trl_path *path, const struct trl_signal *signal)
{
    bool fault = signal->flags & TRL_SIGNAL_FAULT;
    if (signal->epoch < path->epoch || (path->peer->dialled && signal->epoch != path->epoch))
        return;
    bool fresh = path->link || signal->epoch != path->epoch;
    if (fresh) {
        char text[sizeof(signal->blob.bytes)];
        trl_text_copy(text, sizeof(text), (const char *)signal->blob.bytes, sizeof(text));
        if (fault)
            snprintf(path->reason, sizeof(path->reason), "at the peer: %s", text);
        path->fault = fault;
        path->epoch = signal->epoch;
        trl_path_close(path);
    }
    if (fresh || path->state == TRL_PATH_CLOSING)
        confirm(path, fault, path->inbound_seq);
    if (!(signal->flags & TRL_SIGNAL_REPLY))
        send_signal(path, TRL_PACKET_CLOSED, TRL_SIGNAL_REPLY);
}

/* Only the latest signal matters, and within an epoch a close is the latest. */
void trl_path_take_signal(struct trl_peer *peer, const struct trl_packet *head,
                          const struct trl_signal *signal)
{
    struct trl_path *path = &peer->paths[signal->path];
    if (path->inbound_kind &&
        (signal->epoch < path->inbound.epoch ||
         (signal->epoch == path->inbound.epoch && path->inbound_kind == TRL_PACKET_CLOSED)))
        return;
    path->inbound_kind = head->kind;
    path->inbound_seq = head->seq;
    path->inbound = *signal;
    trl_peer_chore(peer);
}

void trl_paths_chores(struct trl_peer *peer)
{
    if (peer->control.broken) {
        trl_path_close(&peer->control);
        trl_health_hung_up(peer);
    }
    trl_each_path (path, peer) {
        if (path->broken) {
            trl_path_close(path);
            trl_path_signal(path);
        }
        uint32_t kind = path->inbound_kind;
        path->inbound_kind = 0;
        if (kind == TRL_PACKET_OFFER)
            on_offer(path, &path->inbound);
        else if (kind == TRL_PACKET_ANSWER)
            on_answer(path, &path->inbound);
        else if (kind == TRL_PACKET_CLOSED)
            on_closed(path, &path->inbound);
    }
}

struct trl_path *trl_path_find(struct trl_peer *peer, struct trl_wire_link link)
{
    if (link.path >= peer->path_count)
        return NULL;
    struct trl_path *path = &peer->paths[link.path];
    if (!path->link || path->broken || path->epoch != link.epoch)
        return NULL;
    /* The peer names only links that are up at its end, and that proves them here too. */
    if (path->state == TRL_PATH_OPENING && (path->joined || !peer->dialled))
        trl_path_came_up(path);
    return path->state == TRL_PATH_UP ? path : NULL;
}
