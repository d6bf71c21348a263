/* SPDX-License-Identifier: Apache-2.0 */
/* Which of the dialler's rails talks to which of the peer's, when, and why not. */
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "conn/conn.h"

#define BACKOFF_MIN (50 * TRL_MSEC)
#define BACKOFF_PROVEN_MAX TRL_SEC
#define BACKOFF_MAX (30 * TRL_SEC)
/* A try that fails sooner was refused. One that fails later has timed out. */
#define TIMED_OUT_AFTER (750 * TRL_MSEC)

struct trl_route trl_pairing_route(const struct trl_conn *conn, unsigned remote)
{
    return (struct trl_route){&conn->rails[remote].address, conn->endpoint, conn->traffic_class};
}

static int reach(const struct trl_conn *conn, const struct trl_slot *slot, unsigned remote)
{
    const struct trl_wire_rail *theirs = &conn->rails[remote];
    if (!theirs->usable)
        return trl_fail(TRL_ENOTSUP, "the peer cannot use its rail %s: %s", theirs->name,
                        (const char *)theirs->address.bytes);
    struct trl_route route = trl_pairing_route(conn, remote);
    return slot->rail->ops->reach(slot->rail, &route);
}

/* The peer's rails that the port might reach. If there are none, trl_last_error() says why. */
static uint64_t find_candidates(const struct trl_conn *conn, const struct trl_slot *slot)
{
    uint64_t candidates = 0;
    trl_error_set("the peer has no rail of this kind; compare the two nodes' rail lists");
    for (unsigned i = 0; i < conn->rail_count; i++)
        if (conn->rails[i].type == slot->type && reach(conn, slot, i) > 0)
            candidates |= trl_bit(i);
    return candidates;
}

static void begin(struct trl_conn *conn)
{
    trl_each_path (path, conn) {
        path->slot = &conn->ctx->slots[path->index];
        bool dials = path->slot->rail && !path->slot->far;
        if (dials)
            path->candidates = find_candidates(conn, path->slot);
        if (!path->candidates)
            trl_text_copy(path->reason, sizeof(path->reason),
                          dials ? trl_last_error() : path->slot->reason, TRL_ERROR_MAX);
    }
}

static int users_of(const struct trl_conn *conn, unsigned remote)
{
    int users = 0;
    trl_each_path (path, conn)
        users += path->link && path->remote == remote;
    return users;
}

/* A rail that is far from the peer's GPU beats only those with no known route. */
static int64_t merit_of(const struct trl_path *path, unsigned remote)
{
    int64_t score = reach(path->conn, path->slot, remote);
    int64_t rank = 2 * (score >= TRL_REACH_ROUTED) + !path->conn->rails[remote].far;
    return (rank * INT32_MAX + score) * TRL_RAILS_MAX - users_of(path->conn, remote);
}

static void choose_remote(struct trl_path *path)
{
    int64_t best = INT64_MIN;
    for (uint64_t left = path->candidates & ~path->tried; left; left &= left - 1) {
        unsigned remote = (unsigned)__builtin_ctzll(left);
        int64_t score = merit_of(path, remote);
        if (score > best) {
            best = score;
            path->remote = (uint8_t)remote;
        }
    }
}

static void count_setback(const struct trl_path *path, uint64_t *counter)
{
    struct trl_link_counters *counters = &path->conn->counters[path->slot->index];
    ++*counter;
    counters->reason_at = path->conn->ctx->now;
    trl_text_copy(counters->reason, sizeof(counters->reason), path->reason, sizeof(path->reason));
}

void trl_pairing_failed(struct trl_path *path)
{
    struct trl_conn *conn = path->conn;
    bool timed_out = conn->dialled && trl_path_caps(path)->setup_time &&
                     conn->ctx->now - path->offered_at >= TIMED_OUT_AFTER;
    trl_conn_mark_for_review(conn);
    path->unanswered &= timed_out;
    if (conn->dialled && !path->proven) {
        /* The first pair that works is kept, so one mishap must not cost a NIC its best match. */
        path->second_try = !path->second_try && !timed_out && trl_path_caps(path)->setup_time &&
                           path->candidates != trl_bit(path->remote);
        if (path->second_try)
            return;
        path->tried |= trl_bit(path->remote);
        if (!(path->candidates & ~path->tried))
            path->tried = 0;
    }
    /* A worse type of rail does not wait while one candidate after another times out. */
    if (path->tried && !timed_out)
        return;
    if (!path->faulted && path->slot && !trl_path_is_spare(path)) {
        struct trl_link_counters *counters = &conn->counters[path->slot->index];
        trl_log(TRL_LOG_WARN, "%s: rail %s is down: %s", conn->name, path->slot->name,
                path->reason);
        if (path->proven)
            count_setback(path, &counters->failovers);
    }
    path->faulted = true;
    if (path->tried)
        return;
    path->retry_at = conn->ctx->now + trl_sooner(BACKOFF_MIN << trl_min(path->failures++, 16),
                                                 path->proven ? BACKOFF_PROVEN_MAX : BACKOFF_MAX);
}

void trl_pairing_open_spare(struct trl_path *beside)
{
    struct trl_path *spare = trl_spare_of(beside->conn);
    if (spare->state != TRL_PATH_IDLE || spare->retry_at > beside->conn->ctx->now ||
        spare->index == TRL_RAILS_MAX)
        return;
    spare->slot = beside->slot;
    spare->remote = beside->remote;
    trl_path_offer(spare);
}

/* A worse type of rail is opened only when every better one has failed. */
static bool wanted(const struct trl_conn *conn, const struct trl_path *path)
{
    if (!path->slot || !path->candidates || path->state != TRL_PATH_IDLE)
        return false;
    trl_each_path (other, conn)
        if (other->candidates && !other->faulted &&
            trl_conn_rank(conn, &conn->ctx->slots[other->index]) < trl_conn_rank(conn, path->slot))
            return false;
    return true;
}

int64_t trl_pairing_next(const struct trl_conn *conn)
{
    int64_t next = TRL_NEVER;
    trl_each_path (path, conn)
        if (wanted(conn, path))
            next = trl_sooner(next, path->retry_at);
    return next;
}

static void fail_no_rail(struct trl_conn *conn)
{
    char reasons[TRL_ERROR_MAX] = "";
    trl_each_path (path, conn) {
        size_t used = strlen(reasons);
        if (path->slot->rail && !path->slot->far)
            snprintf(reasons + used, sizeof(reasons) - used, "; %s: %s", path->slot->name,
                     path->reason);
    }
    trl_conn_fail(conn, TRL_ECONNECT, "no rail reaches %s%s", conn->name, reasons);
}

/* The first transfer should find all the rails there are, but not wait long for a dead one. */
static void review_connecting(struct trl_conn *conn)
{
    bool hopeful = false, opening = false;
    /* A neighbour that is slow to answer is asked again, for as long as the caller waits. */
    bool patient = conn->ctx->now <
                   trl_sooner(conn->deadline, conn->opened_at + conn->ctx->settings.peer_timeout);
    trl_each_path (path, conn) {
        hopeful |=
            path->candidates && (patient ? !path->failures || path->unanswered : !path->faulted);
        opening |= path->candidates && !path->faulted && path->state != TRL_PATH_UP &&
                   (path->state != TRL_PATH_IDLE || wanted(conn, path));
    }
    bool waited = conn->ctx->now >= conn->first_up_at + conn->ctx->settings.link_timeout;
    if (conn->active && (!opening || waited))
        trl_conn_become_ready(conn);
    else if (!hopeful && conn->dialled)
        fail_no_rail(conn);
}

static void log_choice(struct trl_conn *conn)
{
    const struct trl_slot *slot = conn->stream_path->slot;
    if (slot->type == conn->logged_type)
        return;
    /* Only the peer's confirmation tells whether a better link failed, or was reset by choice. */
    trl_each_path (path, conn)
        if (path->state == TRL_PATH_CLOSING && !path->faulted && path->slot &&
            trl_conn_rank(conn, path->slot) < trl_conn_rank(conn, slot))
            return;
    conn->logged_type = slot->type;
    trl_each_path (path, conn) {
        if (path->faulted && path->slot &&
            trl_conn_rank(conn, path->slot) < trl_conn_rank(conn, slot)) {
            struct trl_link_counters *counters = &conn->counters[path->slot->index];
            count_setback(path, &counters->fallbacks);
            trl_log(TRL_LOG_WARN, "%s: falling back to %s, since %s is down: %s", conn->name,
                    slot->name, path->slot->name, path->reason);
            return;
        }
    }
    trl_log(TRL_LOG_INFO, "%s: using %s", conn->name, slot->name);
}

void trl_pairing_review(struct trl_conn *conn)
{
    if (!conn->paths)
        return;
    if (conn->dialled && !conn->paths[0].slot)
        begin(conn);
    trl_each_path (path, conn) {
        if (!wanted(conn, path) || path->retry_at > conn->ctx->now)
            continue;
        if (!path->proven)
            choose_remote(path);
        trl_path_offer(path);
    }
    if (conn->state == TRL_CONN_CONNECTING)
        review_connecting(conn);
    if (conn->stream_path)
        log_choice(conn);
}

/* The path that says most about the port. */
static const struct trl_path *path_of(const struct trl_conn *conn, const struct trl_slot *slot)
{
    const struct trl_path *found = NULL;
    trl_each_path (path, conn)
        if (path->slot == slot && (!found || path->state == TRL_PATH_UP))
            found = path;
    return found;
}

void trl_pairing_describe(const struct trl_conn *conn, const struct trl_slot *slot,
                          struct trl_rail_info *info)
{
    const struct trl_path *path = path_of(conn, slot);
    char *reason = info->reason;
    size_t room = sizeof(info->reason);
    info->state = TRL_RAIL_STANDBY;
    if (!slot->rail) {
        info->state = TRL_RAIL_UNUSABLE;
        snprintf(reason, room, "%s", slot->reason);
    } else if (conn->status) {
        info->state = TRL_RAIL_DOWN;
        trl_text_copy(reason, room, conn->message, sizeof(conn->message));
    } else if (path && conn->active & trl_bit(path->index)) {
        info->state = TRL_RAIL_ACTIVE;
    } else if (path && (path->faulted || (path->state == TRL_PATH_CLOSING && path->fault))) {
        info->state = TRL_RAIL_DOWN;
        snprintf(reason, room, "%s", path->reason);
    } else if (slot->far) {
        snprintf(reason, room, "%s", slot->reason);
    } else if (conn->rails && !find_candidates(conn, slot)) {
        info->state = TRL_RAIL_UNUSABLE;
        trl_keep_error(reason, room);
    } else if (conn->prefers_nics && slot->type == TRL_RAIL_SHM) {
        snprintf(reason, room, "it would stage GPU memory that the NICs reach directly");
    } else if (conn->stream_path &&
               trl_conn_rank(conn, conn->stream_path->slot) < trl_conn_rank(conn, slot)) {
        snprintf(reason, room, "a better rail, %s, is in use", conn->stream_path->slot->name);
    } else {
        snprintf(reason, room, "%s",
                 path || !conn->rails ? "its link is being opened"
                                      : "the peer has paired none of its rails with this one");
    }
}
