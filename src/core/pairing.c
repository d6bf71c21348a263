/* SPDX-License-Identifier: Apache-2.0 */
/* Which of the dialler's rails talks to which of the peer's, when, and why not. */
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "core/peer.h"

#define BACKOFF_MIN (50 * TRL_MSEC)
#define BACKOFF_PROVEN_MAX TRL_SEC
#define BACKOFF_MAX (30 * TRL_SEC)

struct trl_route trl_pairing_route(const struct trl_peer *peer, unsigned remote)
{
    return (struct trl_route){&peer->rails[remote].address, peer->endpoint};
}

static int reach(const struct trl_peer *peer, const struct trl_port *port, unsigned remote)
{
    const struct trl_wire_rail *theirs = &peer->rails[remote];
    if (!theirs->usable)
        return trl_fail(TRL_ENOTSUP, "the peer cannot use its rail %s: %s", theirs->name,
                        (const char *)theirs->address.bytes);
    struct trl_route route = trl_pairing_route(peer, remote);
    return port->rail->ops->reach(port->rail, &route);
}

/* The peer's rails that the port might reach. If there are none, trl_last_error() says why. */
static uint64_t find_candidates(const struct trl_peer *peer, const struct trl_port *port)
{
    uint64_t candidates = 0;
    trl_error_set("the peer has no rail of this kind; compare the two nodes' rail lists");
    for (unsigned i = 0; i < peer->rail_count; i++)
        if (peer->rails[i].type == port->type && reach(peer, port, i) > 0)
            candidates |= trl_bit(i);
    return candidates;
}

void trl_pairing_begin(struct trl_peer *peer)
{
    trl_each_path (path, peer) {
        path->port = &peer->core->ports[path->index];
        if (path->port->rail)
            path->candidates = find_candidates(peer, path->port);
        if (!path->candidates)
            trl_text_copy(path->reason, sizeof(path->reason),
                          path->port->rail ? trl_last_error() : path->port->reason, TRL_ERROR_MAX);
    }
}

static int users_of(const struct trl_peer *peer, unsigned remote)
{
    int users = 0;
    trl_each_path (path, peer)
        users += path->link && path->remote == remote;
    return users;
}

static void choose_remote(struct trl_path *path)
{
    int64_t best = INT64_MIN;
    for (uint64_t left = path->candidates & ~path->tried; left; left &= left - 1) {
        unsigned remote = (unsigned)__builtin_ctzll(left);
        int64_t score = (int64_t)reach(path->peer, path->port, remote) * TRL_RAILS_MAX -
                        users_of(path->peer, remote);
        if (score > best) {
            best = score;
            path->remote = (uint8_t)remote;
        }
    }
}

void trl_pairing_failed(struct trl_path *path)
{
    struct trl_peer *peer = path->peer;
    trl_peer_chore(peer);
    if (peer->dialled && !path->proven) {
        path->tried |= trl_bit(path->remote);
        if (path->candidates & ~path->tried)
            return;
        path->tried = 0;
    }
    if (!path->faulted && path->port) {
        struct trl_tally *tally = &peer->tallies[path->port->index];
        trl_log(TRL_LOG_WARN, "%s: rail %s is down: %s", peer->name, path->port->name,
                path->reason);
        if (path->proven)
            trl_tally_setback(peer->core, tally, &tally->failovers, path->reason);
    }
    path->faulted = true;
    path->retry_at = peer->core->now + trl_sooner(BACKOFF_MIN << trl_min(path->failures++, 16),
                                                  path->proven ? BACKOFF_PROVEN_MAX : BACKOFF_MAX);
}

/* A worse type of rail is opened only when every better one has failed. */
static bool wanted(const struct trl_peer *peer, const struct trl_path *path)
{
    if (!path->port || !path->candidates || path->state != TRL_PATH_IDLE)
        return false;
    trl_each_path (other, peer)
        if (other->candidates && !other->faulted &&
            peer->core->ports[other->index].type < path->port->type)
            return false;
    return true;
}

int64_t trl_pairing_next(const struct trl_peer *peer)
{
    int64_t next = TRL_NEVER;
    trl_each_path (path, peer)
        if (wanted(peer, path))
            next = trl_sooner(next, path->retry_at);
    return next;
}

static int fail_no_rail(const struct trl_peer *peer)
{
    char reasons[TRL_ERROR_MAX] = "";
    trl_each_path (path, peer) {
        size_t used = strlen(reasons);
        if (path->port->rail)
            snprintf(reasons + used, sizeof(reasons) - used, "; %s: %s", path->port->name,
                     path->reason);
    }
    return trl_fail(TRL_ECONNECT, "no rail reaches %s%s", peer->name, reasons);
}

/* The first transfer should find all the rails there are, but not wait long for a dead one. */
static void review_connecting(struct trl_peer *peer)
{
    bool hopeful = false, opening = false;
    trl_each_path (path, peer) {
        hopeful |= path->candidates && !path->faulted;
        opening |= path->candidates && !path->faulted && path->state != TRL_PATH_UP &&
                   (path->state != TRL_PATH_IDLE || wanted(peer, path));
    }
    bool waited = peer->core->now >= peer->first_up_at + peer->core->settings.link_timeout;
    if (peer->active && (!opening || waited))
        trl_peer_become_ready(peer);
    else if (!hopeful && peer->dialled)
        trl_peer_doom(peer, fail_no_rail(peer));
}

static void log_choice(struct trl_peer *peer)
{
    const struct trl_port *port = peer->carrier->port;
    if (port->type == peer->logged_type)
        return;
    peer->logged_type = port->type;
    trl_each_path (path, peer) {
        if (path->faulted && path->port && path->port->type < port->type) {
            struct trl_tally *tally = &peer->tallies[path->port->index];
            trl_tally_setback(peer->core, tally, &tally->fallbacks, path->reason);
            trl_log(TRL_LOG_WARN, "%s: falling back to %s, since %s is down: %s", peer->name,
                    port->name, path->port->name, path->reason);
            return;
        }
    }
    trl_log(TRL_LOG_INFO, "%s: using %s", peer->name, port->name);
}

void trl_pairing_review(struct trl_peer *peer)
{
    if (!peer->paths)
        return;
    if (peer->dialled && !peer->paths[0].port)
        trl_pairing_begin(peer);
    trl_each_path (path, peer) {
        if (!wanted(peer, path) || path->retry_at > peer->core->now)
            continue;
        if (!path->proven)
            choose_remote(path);
        trl_path_offer(path);
    }
    if (peer->state == TRL_PEER_CONNECTING)
        review_connecting(peer);
    if (peer->carrier)
        log_choice(peer);
}

/* The path that says most about the port. */
static const struct trl_path *path_of(const struct trl_peer *peer, const struct trl_port *port)
{
    const struct trl_path *found = NULL;
    trl_each_path (path, peer)
        if (path->port == port && (!found || path->state == TRL_PATH_UP))
            found = path;
    return found;
}

void trl_pairing_describe(const struct trl_peer *peer, const struct trl_port *port,
                          struct trl_rail_info *info)
{
    const struct trl_path *path = path_of(peer, port);
    char *reason = info->reason;
    size_t room = sizeof(info->reason);
    info->state = TRL_RAIL_STANDBY;
    if (!port->rail) {
        info->state = TRL_RAIL_UNUSABLE;
        snprintf(reason, room, "%s", port->reason);
    } else if (peer->status) {
        info->state = TRL_RAIL_DOWN;
        trl_text_copy(reason, room, peer->message, sizeof(peer->message));
    } else if (path && peer->active & trl_bit(path->index)) {
        info->state = TRL_RAIL_ACTIVE;
    } else if (path && (path->faulted || (path->state == TRL_PATH_CLOSING && path->fault))) {
        info->state = TRL_RAIL_DOWN;
        snprintf(reason, room, "%s", path->reason);
    } else if (peer->rails && !find_candidates(peer, port)) {
        info->state = TRL_RAIL_UNUSABLE;
        trl_keep_error(reason, room);
    } else if (peer->carrier && peer->carrier->port->type < port->type) {
        snprintf(reason, room, "a better rail, %s, is in use", peer->carrier->port->name);
    } else {
        snprintf(reason, room, "%s",
                 path || !peer->rails ? "its link is being opened"
                                      : "the peer has paired none of its rails with this one");
    }
}
