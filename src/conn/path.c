/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The life of a path's links. The dialler offers, the other side answers, and a packet proves the
 * link. Either side may close it, and the next is offered only once both have. Signals go over
 * every link that works and are repeated until they are answered, so each may come many times.
 */
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "conn/conn.h"

void trl_path_init(struct trl_path *path, struct trl_conn *conn, unsigned index)
{
    *path = (struct trl_path){.conn = conn, .index = (uint8_t)index};
}

static void set_stream_path(struct trl_conn *conn, struct trl_path *path)
{
    conn->stream_path = path;
    conn->eager_below =
        path && !trl_path_has(path, TRL_RAIL_NEVER_EAGER) ? trl_path_caps(path)->eager_max + 1 : 0;
}

static void set_state(struct trl_path *path, enum trl_path_state state)
{
    /* A close that the peer announces may name an epoch that never had a link here. */
    static const unsigned moves[] = {
        [TRL_PATH_IDLE] =
            TRL_TO(TRL_PATH_IDLE) | TRL_TO(TRL_PATH_OPENING) | TRL_TO(TRL_PATH_CLOSING),
        [TRL_PATH_OPENING] = TRL_TO(TRL_PATH_UP) | TRL_TO(TRL_PATH_CLOSING),
        [TRL_PATH_UP] = TRL_TO(TRL_PATH_CLOSING),
        [TRL_PATH_CLOSING] = TRL_TO(TRL_PATH_IDLE),
    };
    trl_state_move(path->state, state, moves);
}

/* Each connection starts at another of the active paths, so that messages spread over the rails. */
static void choose_stream_path(struct trl_conn *conn)
{
    uint64_t left = conn->active;
    for (uint64_t skip = left ? (conn->id - 1) % (uint64_t)__builtin_popcountll(left) : 0; skip;
         skip--)
        left &= left - 1;
    struct trl_path *path = left ? trl_first_path(conn, left) : NULL;
    if (path == conn->stream_path)
        return;
    set_stream_path(conn, path);
    conn->tx.sent = conn->tx.acked;
    conn->rx.ack_now = conn->rx.received != 0;
}

static void choose_active(struct trl_conn *conn)
{
    uint64_t active = 0;
    const struct trl_slot *best = NULL;
    trl_each_path (path, conn) {
        if (path->state != TRL_PATH_UP || path->broken ||
            (best && trl_conn_rank(conn, path->slot) > trl_conn_rank(conn, best)))
            continue;
        if (!best || path->slot->type != best->type)
            active = 0;
        best = path->slot;
        active |= trl_bit(path->index);
    }
    conn->active = active;
    conn->rotates = active & (active - 1) && best->rail->caps.flags & TRL_RAIL_IN_TURN;
    if (conn->state == TRL_CONN_CONNECTING || !conn->stream_path ||
        !(active & trl_bit(conn->stream_path->index)))
        choose_stream_path(conn);
}

void trl_paths_prefer_nics(struct trl_conn *conn)
{
    conn->prefers_nics = true;
    choose_active(conn);
    trl_conn_mark_for_review(conn);
}

void trl_paths_rotate(struct trl_conn *conn)
{
    uint64_t later = conn->active & ~(2 * trl_bit(conn->stream_path->index) - 1);
    set_stream_path(conn, trl_first_path(conn, later ? later : conn->active));
}

void trl_path_break(struct trl_path *path, const char *reason)
{
    if (!path->link || (path->broken && reason))
        return;
    if (!path->broken)
        path->fault = reason != NULL;
    path->broken = true;
    path->forced = !reason;
    if (reason)
        trl_text_copy(path->reason, sizeof(path->reason), reason, TRL_ERROR_MAX);
    path->conn->ctx->urgent = true;
    choose_active(path->conn);
    trl_conn_mark_for_review(path->conn);
}

void trl_path_reset(struct trl_path *path)
{
    bool forced = path->forced;
    trl_path_break(path, NULL);
    if (trl_path_has(path, TRL_RAIL_SHARED))
        path->forced = forced;
}

static void set_stop_state(struct trl_path *path, enum trl_stop_state state)
{
    static const unsigned moves[] = {
        [TRL_LINK_RUNNING] = TRL_TO(TRL_LINK_RUNNING) | TRL_TO(TRL_LINK_STOPPING),
        [TRL_LINK_STOPPING] = TRL_TO(TRL_LINK_RUNNING) | TRL_TO(TRL_LINK_STOPPED),
        [TRL_LINK_STOPPED] = TRL_TO(TRL_LINK_RUNNING),
    };
    if (path->slot && trl_path_has(path, TRL_RAIL_SHARED))
        path->conn->ctx->stopping += (state != TRL_LINK_RUNNING) - (path->stop != TRL_LINK_RUNNING);
    trl_state_move(path->stop, state, moves);
}

bool trl_path_stop(struct trl_path *path)
{
    if (path->state != TRL_PATH_UP || !trl_path_ops(path)->stop || path->forced ||
        path->conn->ctx->stopped)
        return true;
    if (path->stop == TRL_LINK_RUNNING) {
        set_stop_state(path, TRL_LINK_STOPPING);
        path->broken = true;
        choose_active(path->conn);
        trl_path_ops(path)->stop(path->link);
    }
    return path->stop == TRL_LINK_STOPPED;
}

void trl_path_stopped(struct trl_link *link)
{
    struct trl_path *path = link->owner;
    set_stop_state(path, TRL_LINK_STOPPED);
    trl_conn_mark_for_review(path->conn);
}

void trl_path_came_up(struct trl_path *path)
{
    struct trl_conn *conn = path->conn;
    trl_log(path->faulted && path->proven ? TRL_LOG_INFO : TRL_LOG_DEBUG, "%s: rail %s is up",
            conn->name, path->slot->name);
    bool first = !path->proven;
    if (first && path->slot->far)
        trl_log(TRL_LOG_WARN, "%s reaches this node by %s, which stages all memory: %s", conn->name,
                path->slot->name, path->slot->reason);
    set_state(path, TRL_PATH_UP);
    path->proven = path->answered = true;
    path->faulted = false;
    path->failures = 0;
    path->silence = 0;
    if (!conn->first_up_at)
        conn->first_up_at = conn->ctx->now;
    choose_active(conn);
    /* The side that was dialled is ready as soon as one path is up. */
    if (first)
        choose_stream_path(conn);
    trl_conn_mark_for_review(conn);
}

static void adopt(struct trl_path *path, int status)
{
    path->pending = status == TRL_LINK_PENDING;
    path->link->owner = path;
    path->slot->links++;
    set_state(path, TRL_PATH_OPENING);
}

void trl_path_close(struct trl_path *path)
{
    struct trl_conn *conn = path->conn;
    bool was_up = path->state == TRL_PATH_UP;
    if (!path->link)
        return;
    path->unanswered = path->state == TRL_PATH_OPENING && !path->probed;
    path->link->rail->ops->disconnect(path->link);
    path->link = NULL;
    set_state(path, TRL_PATH_CLOSING);
    path->broken = path->joined = path->owes_ping = path->owes_pong = path->pinged = false;
    path->probed = path->forced = path->following = false;
    set_stop_state(path, TRL_LINK_RUNNING);
    path->progress = (struct trl_progress){0};
    path->silence = path->stuck = 0;
    path->posted = 0;
    if (!path->slot) {
        set_state(path, TRL_PATH_IDLE); /* the control link needs no confirmation */
        return;
    }
    path->slot->links--;
    if (trl_path_is_spare(path))
        return;
    conn->counters[path->slot->index].resets += was_up && !conn->status;
    choose_active(conn);
    if (conn->ctx->up->closed(path, was_up))
        conn->unconfirmed |= trl_bit(path->index);
}

void trl_path_attach_control(struct trl_path *control, struct trl_link *link)
{
    trl_path_close(control);
    control->link = link;
    link->owner = control;
    set_state(control, TRL_PATH_OPENING);
    set_state(control, TRL_PATH_UP);
}

TRL_HOT int trl_path_post(struct trl_path *path, struct trl_work *const *work, int count)
{
    int taken = path->slot->rail->ops->post(path->link, work, count);
    if (trl_unlikely(taken < 0)) {
        trl_path_break(path, trl_last_error());
        taken = count;
    }
    path->posted += (uint32_t)taken;
    return taken;
}

static void send_signal(struct trl_path *path, enum trl_packet_kind kind, unsigned flags)
{
    struct trl_signal signal = {path->epoch, path->index, path->remote, (uint8_t)flags, 0, {0}};
    if (kind == TRL_PACKET_OFFER)
        signal.origin = (uint8_t)path->slot->index;
    if (kind != TRL_PACKET_CLOSED) {
        signal.blob = path->blob;
    } else if (path->fault) {
        signal.flags |= TRL_SIGNAL_FAULT;
        trl_text_copy((char *)signal.blob.bytes, sizeof(signal.blob.bytes), path->reason,
                      sizeof(path->reason));
    }
    /* After a reset, the peer waits for all of the stream so far. */
    trl_stream_hurry(path->conn);
    trl_packet_broadcast(path->conn, kind, &signal, sizeof(signal));
}

void trl_path_signal(struct trl_path *path)
{
    if (path->state == TRL_PATH_CLOSING)
        send_signal(path, TRL_PACKET_CLOSED, 0);
    else if (path->state == TRL_PATH_OPENING && !path->joined && !path->pending)
        send_signal(path, path->conn->dialled ? TRL_PACKET_OFFER : TRL_PACKET_ANSWER, 0);
}

void trl_path_offer(struct trl_path *path)
{
    struct trl_rail *rail = path->slot->rail;
    struct trl_route route = trl_pairing_route(path->conn, path->remote);
    path->blob = (struct trl_blob){0};
    path->offered_at = path->conn->ctx->now;
    int status = rail->ops->offer(rail, &route, &path->blob, &path->link);
    if (status < 0) {
        path->link = NULL;
        trl_keep_error(path->reason, sizeof(path->reason));
        trl_pairing_failed(path);
        return;
    }
    path->epoch++;
    adopt(path, status);
    trl_path_signal(path);
}

void trl_path_prepared(struct trl_link *link, const struct trl_blob *blob)
{
    struct trl_path *path = link->owner;
    path->blob = *blob;
    path->pending = false;
    path->owes_signal = true;
    trl_conn_mark_for_review(path->conn);
}

/* Both ends have closed. A link that one of them reset only looked broken to the other. */
static void confirm(struct trl_path *path, bool fault, uint64_t seq)
{
    struct trl_conn *conn = path->conn;
    if (conn->unconfirmed & trl_bit(path->index))
        conn->reset_seq = trl_max(conn->reset_seq, seq);
    conn->unconfirmed &= ~trl_bit(path->index);
    set_state(path, TRL_PATH_IDLE);
    if (fault && path->fault)
        trl_pairing_failed(path);
}

static void on_offer(struct trl_path *path, const struct trl_signal *signal)
{
    struct trl_conn *conn = path->conn;
    unsigned origin = path == trl_spare_of(conn) ? signal->origin : path->index;
    const struct trl_wire_rail *theirs = &conn->rails[origin];
    if (signal->epoch <= path->epoch)
        return;
    struct trl_slot *slot =
        signal->rail < conn->ctx->slot_count ? &conn->ctx->slots[signal->rail] : NULL;
    if (!slot || !slot->rail || !theirs->usable || slot->type != theirs->type) {
        trl_conn_violation(conn, "offered a link to a rail that cannot take it");
        return;
    }
    trl_path_close(path);
    confirm(path, false, path->inbound_seq);
    path->epoch = signal->epoch;
    path->slot = slot;
    path->blob = (struct trl_blob){0};
    struct trl_route route = trl_pairing_route(conn, origin);
    int status =
        slot->rail->ops->answer(slot->rail, &route, &signal->blob, &path->blob, &path->link);
    if (status < 0) {
        path->link = NULL;
        set_state(path, TRL_PATH_CLOSING);
        path->fault = true;
        trl_keep_error(path->reason, sizeof(path->reason));
    } else {
        adopt(path, status);
    }
    trl_path_signal(path);
}

static void on_answer(struct trl_path *path, const struct trl_signal *signal)
{
    if (signal->epoch != path->epoch || path->state != TRL_PATH_OPENING || path->joined ||
        path->pending)
        return;
    path->joined = true;
    if (path->link->rail->ops->join(path->link, &signal->blob))
        trl_path_break(path, trl_last_error());
    else
        path->owes_ping = path->conn->owes_packets = true;
}

static void on_closed(struct trl_path *path, const struct trl_signal *signal)
{
    bool fault = signal->flags & TRL_SIGNAL_FAULT;
    if (signal->epoch < path->epoch || (path->conn->dialled && signal->epoch != path->epoch))
        return;
    if (!trl_path_stop(path)) {
        path->following = true;
        path->inbound_kind = TRL_PACKET_CLOSED;
        return;
    }
    bool fresh = path->link || signal->epoch != path->epoch;
    char text[sizeof(signal->blob.bytes)];
    trl_text_copy(text, sizeof(text), (const char *)signal->blob.bytes, sizeof(text));
    /* If both ends have found a fault, one may have seen only that the other closed. */
    size_t own = fresh ? 0 : strlen(path->reason);
    if (fault && (fresh || (path->state == TRL_PATH_CLOSING && path->fault &&
                            !(signal->flags & TRL_SIGNAL_REPLY) && !strstr(text, path->reason))))
        snprintf(path->reason + own, sizeof(path->reason) - own, "%sat the peer: %s",
                 own ? "; " : "", text);
    if (fresh) {
        path->fault = fault;
        path->epoch = signal->epoch;
        trl_path_close(path);
    }
    if (fresh || path->state == TRL_PATH_CLOSING)
        confirm(path, fault, path->inbound_seq);
    if (!(signal->flags & TRL_SIGNAL_REPLY))
        send_signal(path, TRL_PACKET_CLOSED, TRL_SIGNAL_REPLY);
}

/* Only the latest signal matters, and within an epoch a close is the latest. One that waits for its
 * link to stop must stay, or the link would never close. */
void trl_path_take_signal(struct trl_conn *conn, const struct trl_packet *head,
                          const struct trl_signal *signal)
{
    struct trl_path *path = &conn->paths[signal->path];
    if (path->following)
        return;
    if (path->inbound_kind &&
        (signal->epoch < path->inbound.epoch ||
         (signal->epoch == path->inbound.epoch && path->inbound_kind == TRL_PACKET_CLOSED)))
        return;
    path->inbound_kind = head->kind;
    path->inbound_seq = head->seq;
    path->inbound = *signal;
    trl_conn_mark_for_review(conn);
}

void trl_paths_review(struct trl_conn *conn)
{
    if (conn->control.broken) {
        trl_path_close(&conn->control);
        trl_keepalive_hung_up(conn);
    }
    trl_each_path_and_spare (path, conn) {
        bool closes = path->broken && !path->following, signals = closes || path->owes_signal;
        if (closes && !trl_path_stop(path))
            continue;
        path->owes_signal = false;
        if (closes)
            trl_path_close(path);
        if (signals)
            trl_path_signal(path);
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

struct trl_path *trl_path_find(struct trl_conn *conn, struct trl_wire_link link)
{
    if (link.path >= conn->path_count)
        return NULL;
    struct trl_path *path = &conn->paths[link.path];
    if (!path->link || path->broken || path->epoch != link.epoch)
        return NULL;
    /* The peer names only links that are up at its end, and that proves them here too. */
    if (path->state == TRL_PATH_OPENING && (path->joined || !conn->dialled))
        trl_path_came_up(path);
    return path->state == TRL_PATH_UP ? path : NULL;
}
