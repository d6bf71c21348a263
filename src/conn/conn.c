/* SPDX-License-Identifier: Apache-2.0 */
/* A connection's life, from the first packet to the goodbye. */
#include "conn/conn.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

/* A close waits out its linger only for messages that were reported as sent. For anything else it
 * waits this long after a queued send last started. */
#define PARTING_MAX TRL_SEC

static void set_state(struct trl_conn *conn, enum trl_conn_state state)
{
    static const unsigned moves[] = {
        [TRL_CONN_CONNECTING] = TRL_TO(TRL_CONN_READY) | TRL_TO(TRL_CONN_ENDING),
        [TRL_CONN_READY] = TRL_TO(TRL_CONN_ENDING),
        [TRL_CONN_ENDING] = TRL_TO(TRL_CONN_ENDED),
        [TRL_CONN_ENDED] = 0,
    };
    trl_state_move(conn->state, state, moves);
    conn->ctx->wake = true;
}

int trl_conn_init(struct trl_conn *conn, struct trl_context *ctx, uint64_t id, bool dialled,
                  const char *name, int64_t deadline)
{
    conn->ctx = ctx;
    conn->id = id;
    conn->dialled = dialled;
    conn->sealed = ctx->settings.checksum;
    atomic_init(&conn->checksum, conn->sealed);
    conn->deadline = deadline;
    conn->opened_at = conn->ticked_at = conn->heard_at = ctx->now;
    conn->tick_at = TRL_NEVER;
    conn->timer.fire = trl_keepalive_tick;
    trl_text_copy(conn->name, sizeof(conn->name), name, TRL_HOST_MAX);
    trl_list_init(&conn->dirty);
    trl_path_init(&conn->control, conn, 0);
    conn->counters = calloc(ctx->slot_count, sizeof(*conn->counters));
    return conn->counters ? TRL_OK : trl_fail_memory();
}

void trl_conn_free(struct trl_conn *conn)
{
    trl_stream_free(conn);
    free(conn->counters);
    free(conn->paths);
    free(conn->rails);
}

void trl_conn_attach(struct trl_conn *conn, struct trl_link *link,
                     const struct trl_endpoint *endpoint)
{
    trl_path_attach_control(&conn->control, link);
    conn->redialling = false;
    if (!conn->control.proven) {
        conn->control.proven = true;
        conn->endpoint = *endpoint;
        trl_packet_send_hello(conn);
    }
    trl_conn_mark_for_review(conn);
}

void trl_conn_become_ready(struct trl_conn *conn)
{
    set_state(conn, TRL_CONN_READY);
    conn->was_ready = true;
    if (!conn->leaving)
        conn->deadline = TRL_NEVER;
    conn->ctx->up->ready(conn);
}

void trl_conn_fail(struct trl_conn *conn, int status, const char *format, ...)
{
    char text[TRL_ERROR_MAX];
    va_list args;
    if (conn->status)
        return;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    trl_text_copy(conn->message, sizeof(conn->message), text, sizeof(text));
    conn->status = status;
    conn->ctx->urgent = true;
    trl_conn_mark_for_review(conn);
}

void trl_conn_violation(struct trl_conn *conn, const char *what)
{
    trl_conn_fail(conn, TRL_EPROTO, "%s %s; check that both ends run Tensorrail", conn->name, what);
}

int trl_conn_refusal(const struct trl_conn *conn)
{
    if (conn->ctx->stopped)
        return trl_context_check(conn->ctx);
    if (conn->status) {
        /* Whoever learns of the end may reuse the memory that the peer was writing to. */
        trl_each_path (path, conn)
            trl_path_break(path, NULL);
        return trl_fail(conn->status, "%s", conn->message);
    }
    return trl_fail(TRL_EPEERLOST, "this node has disconnected from %s", conn->name);
}

int trl_conn_failure(const struct trl_conn *conn, int64_t status, const char *text, size_t size)
{
    char clean[TRL_ERROR_MAX];
    trl_text_copy(clean, sizeof(clean), text, size);
    return trl_fail(trl_wire_status(status), "%s says: %s", conn->name, clean);
}

static int64_t parting_deadline(const struct trl_conn *conn, int64_t started_at)
{
    int64_t latest = conn->left_at + conn->ctx->settings.linger;
    if (conn->tx.acked < conn->tx.promised)
        return latest;
    return trl_sooner(latest,
                      (started_at > conn->left_at ? started_at : conn->left_at) + PARTING_MAX);
}

void trl_conn_leave(struct trl_conn *conn)
{
    if (conn->leaving || conn->status)
        return;
    conn->leaving = true;
    conn->left_at = conn->ctx->now;
    conn->deadline = trl_sooner(conn->deadline, parting_deadline(conn, 0));
    trl_conn_mark_for_review(conn);
}

static TRL_COLD void review(struct trl_conn *conn)
{
    conn->needs_review = false;
    trl_paths_review(conn);
    /* With no link left, there is no way to agree on a new one. But a peer that takes a redial
     * closes the old control link, and that may be seen first. */
    if (conn->control.proven && !conn->control.link && !conn->active && !conn->redialling &&
        !(conn->paths && trl_spare_of(conn)->state == TRL_PATH_UP))
        trl_conn_fail(conn, conn->state == TRL_CONN_READY ? TRL_EPEERLOST : TRL_ECONNECT,
                      "lost the connection to %s: %s", conn->name, conn->control.reason);
    if (!conn->status)
        trl_pairing_review(conn);
    trl_keepalive_arm(conn);
}

TRL_HOT void trl_conn_review(struct trl_conn *conn)
{
    while (trl_unlikely(conn->needs_review) && !conn->status)
        review(conn);
    if (trl_unlikely(conn->owes_packets) && !conn->status)
        trl_packet_send_owed(conn);
}

/* Acks are lazy, so one is asked for whenever the stream has grown. */
void trl_conn_linger(struct trl_conn *conn, bool sending, int64_t started_at)
{
    if (conn->was_ready && conn->deadline != parting_deadline(conn, started_at)) {
        conn->deadline = parting_deadline(conn, started_at);
        trl_keepalive_arm(conn);
    }
    if (conn->ctx->now >= conn->deadline || (!sending && conn->tx.acked == conn->tx.end)) {
        int status = trl_conn_check(conn);
        trl_conn_fail(conn, status, "%s", trl_last_error());
    } else if (conn->stream_path && conn->tx.sent == conn->tx.end &&
               conn->ack_requested != conn->tx.end &&
               trl_packet_send(conn->stream_path, TRL_PACKET_PING, conn->tx.end, "", 0)) {
        conn->ack_requested = conn->tx.end;
    }
}

TRL_HOT void trl_conn_clean(struct trl_conn *conn, bool busy)
{
    if (trl_unlikely(!conn->fast_ticks) && (busy || conn->tx.acked != conn->tx.end))
        trl_keepalive_arm(conn);
    if (trl_likely(!conn->needs_review))
        trl_list_remove(&conn->dirty);
}

static void say_bye(struct trl_conn *conn)
{
    struct {
        struct trl_wire_bye bye;
        char text[TRL_ERROR_MAX];
    } body = {{conn->status}, ""};
    bool parting = conn->leaving && conn->status == TRL_EPEERLOST;
    snprintf(body.text, sizeof(body.text), "%.400s%s", parting ? "it disconnected" : conn->message,
             conn->tx.acked < conn->tx.promised ? "; its last messages may be lost" : "");
    trl_packet_broadcast(conn, TRL_PACKET_BYE, &body, sizeof(body.bye) + strlen(body.text));
}

static void begin_to_end(struct trl_conn *conn)
{
    struct trl_context *ctx = conn->ctx;
    bool orderly = conn->leaving || conn->said_bye || ctx->stopped;
    trl_log(orderly ? TRL_LOG_INFO : TRL_LOG_WARN, "%s: ended: %s", conn->name, conn->message);
    if (!conn->said_bye)
        say_bye(conn);
    set_state(conn, TRL_CONN_ENDING);
    trl_timer_unset(&ctx->timers, &conn->timer);
}

bool trl_conn_end(struct trl_conn *conn)
{
    struct trl_context *ctx = conn->ctx;
    bool closed = true;
    if (conn->state != TRL_CONN_ENDING)
        begin_to_end(conn);
    trl_path_close(&conn->control);
    trl_each_path_and_spare (path, conn) {
        if (trl_path_stop(path))
            trl_path_close(path);
        closed &= !path->link;
    }
    trl_list_remove(&conn->dirty);
    if (!closed)
        return false;
    set_state(conn, TRL_CONN_ENDED);
    if (conn->tx.acked < conn->tx.promised)
        trl_log(TRL_LOG_WARN,
                "%s: messages that were sent may be lost, since it never acknowledged the last "
                "%" PRIu64 " bytes: %s",
                conn->name, conn->tx.promised - conn->tx.acked,
                conn->leaving && ctx->now >= conn->deadline ? "it stayed silent for all of `linger`"
                                                            : conn->message);
    trl_stream_free(conn);
    return true;
}
