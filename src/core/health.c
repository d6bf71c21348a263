/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Finds dead links and dead peers. While anything is in flight, every link is pinged on each tick.
 * Silence counts against a link only while another one answers, so a peer that is merely paused or
 * starved keeps its links. Time is counted in ticks, so a pause of this process counts for little.
 */
#include <string.h>

#include "core/peer.h"

#define TICKS_PER_LINK_TIMEOUT 5
#define TICK_MAX (100 * TRL_MSEC)
#define HEARTBEATS_PER_TIMEOUT 4
/* In link timeouts: for opening, for work that stands still, and for silence with no witness. */
#define PATIENCE 4
#define STUCK_DOUBLINGS_MAX 6

static int64_t interval_of(const struct trl_peer *peer, bool alert)
{
    const struct trl_settings *settings = &peer->core->settings;
    int64_t heartbeat = settings->peer_timeout / HEARTBEATS_PER_TIMEOUT;
    int64_t tick = trl_sooner(settings->link_timeout / TICKS_PER_LINK_TIMEOUT, TICK_MAX);
    return alert ? trl_sooner(tick, heartbeat) : heartbeat;
}

static bool needs_alertness(const struct trl_peer *peer)
{
    if (peer->piece_count || peer->tx.acked != peer->tx.end || peer->state != TRL_PEER_READY ||
        peer->leaving || !peer->control.link)
        return true;
    trl_each_path (path, peer)
        if (path->doubt || path->state == TRL_PATH_OPENING || path->state == TRL_PATH_CLOSING)
            return true;
    return false;
}

void trl_health_arm(struct trl_peer *peer)
{
    struct trl_core *core = peer->core;
    if (!peer->alert && needs_alertness(peer)) {
        peer->alert = true;
        peer->tick_at = trl_sooner(peer->tick_at, core->now + interval_of(peer, true));
    }
    int64_t when = trl_sooner(trl_sooner(peer->tick_at, peer->deadline), trl_pairing_next(peer));
    if (trl_timer_set(&core->timers, &peer->timer, when))
        trl_peer_doom(peer, TRL_ENOMEM);
}

void trl_health_hung_up(struct trl_peer *peer)
{
    memset(&peer->hangup, 0, sizeof(peer->hangup));
    trl_each_path (path, peer)
        if (path->link && trl_path_has(path, TRL_RAIL_NO_HANGUP))
            peer->tick_at = peer->core->now;
}

/* What a silent tick counts for, with no control link and no witness. A hang-up is most often a
 * death, and surely so if nobody answers at the address, unless a relay has gone and the links
 * work. */
static int64_t doubt_after_hangup(const struct trl_path *path, int64_t tick)
{
    const struct trl_peer *peer = path->peer;
    if (peer->hangup.survived || !trl_path_has(path, TRL_RAIL_NO_HANGUP))
        return tick / PATIENCE;
    return peer->hangup.shunned ? TICKS_PER_LINK_TIMEOUT * tick : tick;
}

/* A link whose pings are answered can still have a bulk stream that has died. Each time that the
 * link was merely slow, it gets twice as long, until it proves fast again. */
static void watch_work(struct trl_path *path, int64_t tick)
{
    int64_t limit = PATIENCE * path->peer->core->settings.link_timeout;
    if (path->progressed && path->stuck < limit)
        path->stuck_count = 0;
    if (path->progressed || !path->posted_count || trl_path_has(path, TRL_RAIL_PULL_ONLY))
        path->stuck = 0;
    else if (path->answered)
        path->stuck += tick;
    if (path->stuck >= limit << trl_min(path->stuck_count, STUCK_DOUBLINGS_MAX)) {
        path->stuck_count++;
        trl_path_break(path, "its transfers stalled, though the peer answers");
    }
}

static void watch(struct trl_path *path, bool witness, int64_t tick)
{
    struct trl_peer *peer = path->peer;
    int64_t limit = peer->core->settings.link_timeout;
    /* A NIC goes on serving a dead process whose forked child still holds the device. */
    bool lives =
        path->progressed && (peer->control.link || witness || trl_path_has(path, TRL_RAIL_SOFT));
    if (path->answered || lives)
        path->doubt = 0;
    else if (witness && path->pinged)
        path->doubt += tick;
    else if (!peer->control.link && path->pinged)
        path->doubt += doubt_after_hangup(path, tick);

    if (path->state == TRL_PATH_OPENING && path->doubt >= PATIENCE * limit)
        trl_path_break(path, "the link was set up but carries nothing; check routes, firewalls "
                             "and MTUs between the two rails");
    else if (path->state == TRL_PATH_UP && path->port && path->doubt >= limit)
        trl_path_break(path, "it fell silent while the peer answered on another path");
    else if (path->state == TRL_PATH_UP && path->port)
        watch_work(path, tick);

    path->answered = path->progressed = false;
    path->pinged = path->link != NULL;
    if (path->state == TRL_PATH_UP || path->joined)
        path->owes_ping = peer->owes = true;
    trl_path_signal(path);
}

static void tick(struct trl_peer *peer)
{
    struct trl_core *core = peer->core;
    int64_t passed = trl_sooner(core->now - peer->ticked_at, interval_of(peer, peer->alert));
    bool witness = peer->control.answered;
    trl_each_path (path, peer)
        witness |= path->answered;
    /* Answers in the first two ticks may have been sent before the hang-up. */
    if (!peer->control.link && ++peer->hangup.ticks > 2)
        peer->hangup.survived |= witness;

    peer->silence = peer->heard ? 0 : peer->silence + passed;
    peer->heard = false;
    if (peer->state == TRL_PEER_READY && peer->silence >= core->settings.peer_timeout)
        trl_peer_doom(peer, trl_fail(TRL_EPEERLOST,
                                     "%s has been silent on every path for %.1f s (peer_timeout)",
                                     peer->name, (double)peer->silence / TRL_SEC));

    /* A peer that pings and never answers is running, and all its links work only one way. A new
     * control link can then bear witness against them. */
    watch(&peer->control, witness || peer->pings, interval_of(peer, true));
    peer->pings = false;
    trl_each_path (path, peer)
        watch(path, witness, interval_of(peer, true));
    if (peer->dialled && peer->state == TRL_PEER_READY &&
        (!peer->control.link || peer->control.doubt >= core->settings.link_timeout))
        core->hooks->redial(peer);

    peer->alert = needs_alertness(peer);
    if (!peer->alert)
        trl_stream_trim(peer);
    peer->ticked_at = core->now;
    peer->tick_at = core->now + interval_of(peer, peer->alert);
}

static void pass_deadline(struct trl_peer *peer)
{
    if (peer->leaving)
        return;
    const char *cause = !peer->control.link && !peer->rails
                            ? "it did not answer the handshake; check the address, and that its "
                              "node has started"
                            : "no rail came up; see trl_peer_rail";
    trl_peer_doom(peer, trl_fail(TRL_EDEADLINE, "connecting to %s passed its deadline: %s",
                                 peer->name, cause));
}

void trl_health_tick(struct trl_timer *timer)
{
    struct trl_peer *peer = trl_container(timer, struct trl_peer, timer);
    if (peer->core->now >= peer->deadline)
        pass_deadline(peer);
    if (peer->core->now >= peer->tick_at)
        tick(peer);
    trl_peer_chore(peer);
}
