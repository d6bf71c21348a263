/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A connection to one incarnation of another node: its paths, and the stream that they carry. It
 * knows nothing of ops, and has no socket, thread or clock of its own.
 *
 * Calls, and the rails' upcalls, only change state and mark the connection as dirty. Whatever
 * closes a link or hands something to one is deferred until the node is about to drop its lock, so
 * no list changes under a rail that is walking it.
 */
#pragma once

#include "base/error.h"
#include "base/state.h"
#include "base/timer.h"
#include "conn/wire.h"

struct trl_conn;
struct trl_path;

/* An entry in the node's table of rails. */
struct trl_slot {
    struct trl_rail *rail; /* NULL if it is unusable or closed */
    enum trl_rail_type type;
    unsigned index;
    unsigned links;
    bool named; /* by the user */
    bool far;   /* from the node's GPU: it takes only links that no nearer rail can, and stages */
    char name[64];
    char reason[TRL_REASON_MAX];
};

struct trl_conn_upcalls {
    /* The peer has listed its rails, and so the paths exist. False if memory ran out. */
    bool (*greeted)(struct trl_conn *conn);
    void (*ready)(struct trl_conn *conn);
    /* The next record of the stream, whole. Only its size has been checked. */
    void (*record)(struct trl_conn *conn, const struct trl_record *record);
    /* The path's link has closed. True if work of this side's may still land at the peer. */
    bool (*closed)(struct trl_path *path, bool was_up);
    /* Whether anything above waits for the peer. */
    bool (*busy)(struct trl_conn *conn);
    /* The dialler needs a new control link. Repeated until it has one. */
    void (*redial)(struct trl_conn *conn);
};

/* What a node's connections share. */
struct trl_context {
    int64_t now;
    bool wake;   /* something that a thread may wait for has happened */
    bool urgent; /* a link must close before the lock is dropped */
    bool stopped;
    unsigned stopping;     /* links of TRL_RAIL_SHARED rails, which ops and grants may wait for */
    struct trl_list dirty; /* connections */
    struct trl_timers timers;
    struct trl_settings settings;
    const struct trl_conn_upcalls *up;
    uint64_t incarnation;
    unsigned slot_count;
    struct trl_slot slots[TRL_RAILS_MAX];
};

enum trl_path_state {
    TRL_PATH_IDLE, /* no link at either end */
    TRL_PATH_OPENING,
    TRL_PATH_UP,
    TRL_PATH_CLOSING, /* closed here; the peer has yet to confirm */
};

enum trl_stop_state {
    TRL_LINK_RUNNING,
    TRL_LINK_STOPPING,
    TRL_LINK_STOPPED,
};

/* A pair of rails. It has one link at a time, and each link is a new epoch. */
struct trl_path {
    struct trl_conn *conn;
    struct trl_slot *slot; /* NULL for the control path, and until it is paired */
    struct trl_link *link;
    enum trl_path_state state;
    uint32_t epoch;
    uint32_t posted; /* works that the rail has */
    uint8_t index;
    bool broken;  /* the link is to be closed */
    bool fault;   /* because it failed, as far as this side knows */
    bool faulted; /* both sides agreed that it failed, and it has not been up since */
    bool proven;  /* it has been up, so its pairing stays */
    bool joined;  /* the dialler has had the answer */
    bool pending; /* the rail has yet to write our offer or answer */
    bool owes_signal;
    bool forced; /* an op or a grant ends with the link, which cannot wait for its rail to stop */
    bool following; /* the peer has closed the link, and its signal waits until this end has */
    uint8_t stop;   /* enum trl_stop_state */

    /* keepalive.c */
    bool owes_ping, owes_pong;
    bool probed;                       /* the link has taken its first packet, which is large */
    bool pinged, answered, progressed; /* since the last tick */
    bool carried;                      /* packet bytes have come in that time */
    int64_t silence;                   /* that counts against the link */
    int64_t stuck;                     /* for how long it has answered pings and moved no work */
    int64_t lag;                       /* the longest of either that it has lately recovered from */
    unsigned stuck_count;
    struct trl_progress progress; /* by the rail's count */
    int64_t sampled_at;

    /* pairing.c */
    uint8_t remote;      /* the peer's rail */
    uint64_t candidates; /* the peer's rails that might be reached */
    uint64_t tried;
    unsigned failures;
    int64_t offered_at, retry_at;
    bool unanswered; /* its last try found nobody in time, and a later one may */
    bool second_try; /* of the same remote rail */

    uint32_t inbound_kind; /* of the signal that waits to be acted on, or 0 */
    uint64_t inbound_seq;
    struct trl_signal inbound;
    struct trl_blob blob; /* our offer or answer */
    char reason[TRL_REASON_MAX];
};

/* Positions in the outgoing stream. Bytes stay until the peer has them, so that they can go again
 * on another link. */
struct trl_tx {
    char *data;
    uint64_t capacity;
    uint64_t base; /* of data[0] */
    uint64_t acked, sent, end;
    uint64_t last;                     /* where the newest record begins */
    uint64_t seen;                     /* the furthest that `sent` has been */
    uint64_t awaited;                  /* acks up to here mark the connection as dirty */
    uint64_t promised;                 /* a close waits out its linger for acks up to here */
    uint64_t delayed_from, delayed_to; /* the newest run of records that need no packet yet */
};

struct trl_rx {
    uint64_t received, acked;
    bool ack_now;
    char *partial; /* a record that has come in part */
    uint32_t partial_size, partial_capacity;
    struct trl_path *path; /* of the packet being read */
};

/* What has befallen the links of one rail. */
struct trl_link_counters {
    uint64_t resets, failovers, fallbacks;
    int64_t reason_at; /* so that a sum keeps the latest */
    char reason[TRL_REASON_MAX];
};

enum trl_conn_state {
    TRL_CONN_CONNECTING,
    TRL_CONN_READY,
    TRL_CONN_ENDING, /* its rails are stopping its links */
    TRL_CONN_ENDED
};

struct trl_conn {
    struct trl_context *ctx;
    enum trl_conn_state state;
    int status;        /* why it has ended, or is about to */
    bool needs_review; /* a link, a signal or a timer needs attention */
    bool owes_packets; /* a path owes a ping or a pong */
    bool pings;        /* the peer has pinged since the last tick */
    bool fast_ticks;
    bool redialling; /* to replace a control link that was still open, and not yet refused */
    bool rotates;    /* the active paths take turns to carry the stream */
    bool sealed;     /* packets carry checksums */
    bool dialled, was_ready, leaving, said_bye;
    atomic_bool checksum; /* every op is checked; a post reads it before it takes the lock */
    struct trl_list dirty;
    struct trl_tx tx;
    struct trl_rx rx;
    struct trl_path *stream_path;
    uint64_t eager_below; /* by that path's rail; 0 if no message is eager */
    uint64_t active;      /* paths that are up and of the best type that is */
    uint64_t unconfirmed; /* paths that closed on our work, and may still be open at the peer */
    uint64_t reset_seq;   /* up to here, the peer's stream may answer work from before a reset */
    int64_t moved_at;     /* when payload last moved on any path */
    int64_t heard_at;     /* when anything last came from the peer */

    struct trl_timer timer;
    int64_t deadline; /* of connecting, or of leaving */
    int64_t opened_at, left_at;
    int64_t ticked_at, tick_at, silence, first_up_at;
    struct {
        unsigned ticks;
        bool refused;       /* a redial was turned away */
        bool survived;      /* a link has answered a later ping */
    } hangup;               /* since the control link closed */
    uint64_t ack_requested; /* the end of the stream when an ack was last asked for */
    enum trl_rail_type logged_type;
    bool prefers_nics; /* to shm, which cannot map the GPU memory of one side for the other */

    uint64_t id, incarnation;
    struct trl_endpoint endpoint;
    uint32_t stage_size;
    uint16_t traffic_class; /* as in struct trl_route */
    unsigned path_count, rail_count;
    struct trl_path *paths;             /* the spare follows them */
    struct trl_wire_rail *rails;        /* the peer's; NULL until its hello */
    struct trl_link_counters *counters; /* by slot */
    struct trl_path control;
    char name[TRL_ENDPOINT_TEXT];
    char message[TRL_ERROR_MAX];
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `it` is declared here */
#define trl_each_path(it, conn)                                                                    \
    for (struct trl_path *it = (conn)->paths, *it##_end = it ? it + (conn)->path_count : NULL;     \
         it != it##_end; it++)
#define trl_each_path_and_spare(it, conn)                                                          \
    for (struct trl_path *it = (conn)->paths; it && it <= trl_spare_of(conn); it++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* A second link on a rail that works, opened when the control link is lost. It carries only pings
 * and signals, so no reset touches it, and the last link can be agreed again over it. */
static inline struct trl_path *trl_spare_of(const struct trl_conn *conn)
{
    return &conn->paths[conn->path_count];
}

static inline bool trl_path_is_spare(const struct trl_path *path)
{
    return path->slot && path->index == path->conn->path_count;
}

static inline struct trl_path *trl_first_path(const struct trl_conn *conn, uint64_t mask)
{
    return &conn->paths[__builtin_ctzll(mask)];
}

static inline int trl_context_check(const struct trl_context *ctx)
{
    return trl_unlikely(ctx->stopped) ? trl_fail(TRL_ESTOPPED, "the node has stopped") : TRL_OK;
}

/* ---- conn.c --------------------------------------------------------------------------------- */

/* The caller has zeroed it. `id` counts from 1. */
int trl_conn_init(struct trl_conn *conn, struct trl_context *ctx, uint64_t id, bool dialled,
                  const char *name, int64_t deadline);
void trl_conn_free(struct trl_conn *conn);
/* Gives it a control link, in place of any that it has. */
void trl_conn_attach(struct trl_conn *conn, struct trl_link *link,
                     const struct trl_endpoint *endpoint);
void trl_conn_become_ready(struct trl_conn *conn);
/* It is to end with this status, when the node next runs its deferred work. */
void trl_conn_fail(struct trl_conn *conn, int status, const char *format, ...) TRL_PRINTF(3);
void trl_conn_violation(struct trl_conn *conn, const char *what);
int trl_conn_refusal(const struct trl_conn *conn);

/* TRL_OK, or why it takes no more ops. After a failure, the deferred work must run before the user
 * hears of it, since that closes the links. */
static inline int trl_conn_check(const struct trl_conn *conn)
{
    return trl_likely(!conn->status && !conn->leaving) ? TRL_OK : trl_conn_refusal(conn);
}

/* Sets this thread's error from a status and a text that the peer sent. */
int trl_conn_failure(const struct trl_conn *conn, int64_t status, const char *text, size_t size);
/* It is to end once what was sent has arrived, or the node's linger has passed. */
void trl_conn_leave(struct trl_conn *conn);

/* The deferred work, in the order that the node runs it. Records are added after the review. */
void trl_conn_review(struct trl_conn *conn);
/* For one that is leaving: whether sends still wait to start, and when one last did. */
void trl_conn_linger(struct trl_conn *conn, bool sending, int64_t started_at);
void trl_conn_clean(struct trl_conn *conn, bool busy);
/* Instead, for one that has failed: closes every link. False if that takes a while. */
bool trl_conn_end(struct trl_conn *conn);

static inline void trl_conn_fail_memory(struct trl_conn *conn)
{
    trl_conn_fail(conn, TRL_ENOMEM, "out of memory");
}

static inline void trl_conn_mark_dirty(struct trl_conn *conn)
{
    if (trl_list_empty(&conn->dirty) && conn->state != TRL_CONN_ENDED)
        trl_list_append(&conn->ctx->dirty, &conn->dirty);
}

static inline void trl_conn_mark_for_review(struct trl_conn *conn)
{
    conn->needs_review = true;
    trl_conn_mark_dirty(conn);
}

/* From now on, packets carry checksums. */
static inline void trl_conn_seal(struct trl_conn *conn)
{
    conn->sealed = true;
}

/* Whether work from before a reset may yet land at the peer. */
static inline bool trl_conn_is_resetting(const struct trl_conn *conn)
{
    return conn->unconfirmed || conn->rx.received < conn->reset_seq;
}

/* ---- packet.c ------------------------------------------------------------------------------- */

/* False if the link cannot take it now. */
bool trl_packet_send(struct trl_path *path, enum trl_packet_kind kind, uint64_t seq,
                     const void *body, size_t size);
/* On every link that is up, where there is room. */
void trl_packet_broadcast(struct trl_conn *conn, enum trl_packet_kind kind, const void *body,
                          size_t size);
void trl_packet_send_hello(struct trl_conn *conn);
void trl_packet_send_owed(struct trl_conn *conn);
void trl_packet_receive(struct trl_link *link, const void *data, size_t size);

/* ---- stream.c ------------------------------------------------------------------------------- */

/* Room for a record, with its header filled in. NULL if the connection has failed. */
void *trl_stream_put(struct trl_conn *conn, unsigned type, unsigned flags, size_t size);
/* The same, with `text`, unless it is NULL, after `size` bytes. */
void *trl_stream_put_text(struct trl_conn *conn, unsigned type, unsigned flags, size_t size,
                          const char *text);
/* The newest record, if no link has seen any of it. */
struct trl_record *trl_stream_newest(struct trl_conn *conn);
void trl_stream_flush(struct trl_conn *conn);
/* Sends the newest record, if it is small and no other waits. Else that is left to a flush. */
bool trl_stream_send_alone(struct trl_conn *conn, const void *record);
void trl_stream_acked(struct trl_conn *conn, uint64_t ack);
void trl_stream_receive(struct trl_path *path, uint64_t seq, const char *data, size_t size);
/* Frees buffers that are empty. */
void trl_stream_trim(struct trl_conn *conn);
void trl_stream_free(struct trl_conn *conn);

static inline bool trl_stream_fits(const struct trl_conn *conn, size_t size)
{
    return conn->tx.end - conn->tx.base + trl_round_up(size, TRL_RECORD_ALIGN) <= conn->tx.capacity;
}

/* trl_stream_put for a record that fits. The caller marks the connection as dirty. */
static inline void *trl_stream_append(struct trl_conn *conn, unsigned type, unsigned flags,
                                      size_t size)
{
    struct trl_tx *tx = &conn->tx;
    uint64_t padded = trl_round_up(size, TRL_RECORD_ALIGN);
    char *at = tx->data + (tx->end - tx->base);
    tx->last = tx->end;
    tx->end += padded;
    __builtin_memset(at + padded - TRL_RECORD_ALIGN, 0, TRL_RECORD_ALIGN);
    *(struct trl_record *)at = (struct trl_record){(uint16_t)type, (uint16_t)flags, (uint32_t)size};
    return at;
}

/* Takes back the record that was just put. */
static inline void trl_stream_unput(struct trl_conn *conn)
{
    conn->tx.end = conn->tx.last;
}

/* The record that was just put need not have a packet of its own. It goes with the next that does,
 * when such records fill one, or at the next tick. */
static inline void trl_stream_delay(struct trl_conn *conn)
{
    struct trl_tx *tx = &conn->tx;
    if (tx->delayed_to != tx->last)
        tx->delayed_from = tx->last;
    tx->delayed_to = tx->end;
}

/* The peer needs the delayed records now. */
static inline void trl_stream_hurry(struct trl_conn *conn)
{
    conn->tx.delayed_from = conn->tx.delayed_to;
    trl_conn_mark_dirty(conn);
}

/* The user has been told that all of the stream so far was sent, so a close must wait for it. */
static inline void trl_stream_promise(struct trl_conn *conn)
{
    conn->tx.promised = conn->tx.end;
}

/* Returns the stream's end. The connection becomes dirty when the peer acknowledges that. */
static inline uint64_t trl_stream_await(struct trl_conn *conn)
{
    return conn->tx.awaited = conn->tx.end;
}

#define TRL_STREAM_BACKLOG (4 * TRL_MIB)

/* Whether this side's own requests may add to the stream. Replies always may. */
static inline bool trl_stream_has_room(const struct trl_conn *conn)
{
    return trl_likely(conn->state == TRL_CONN_READY) && trl_likely(conn->stream_path) &&
           trl_likely(!conn->status) &&
           trl_likely(conn->tx.end - conn->tx.acked < TRL_STREAM_BACKLOG);
}

/* ---- path.c --------------------------------------------------------------------------------- */

void trl_path_init(struct trl_path *path, struct trl_conn *conn, unsigned index);
void trl_path_attach_control(struct trl_path *control, struct trl_link *link);
/* The link is to close. A NULL reason makes that a reset on purpose, and not a fault. */
void trl_path_break(struct trl_path *path, const char *reason);
/* A reset on purpose, for a caller that can wait until the link has closed. */
void trl_path_reset(struct trl_path *path);
/* True if the link can close now. Else its rail is stopping it, and a review will follow. */
bool trl_path_stop(struct trl_path *path);
void trl_path_stopped(struct trl_link *link);
void trl_path_close(struct trl_path *path);
void trl_path_came_up(struct trl_path *path);
void trl_path_offer(struct trl_path *path);
void trl_path_prepared(struct trl_link *link, const struct trl_blob *blob);
/* Sends what the path's state still has to tell the peer. */
void trl_path_signal(struct trl_path *path);
void trl_path_take_signal(struct trl_conn *conn, const struct trl_packet *head,
                          const struct trl_signal *signal);
/* Gives the stream to the next active path. Links keep no order between them, so none of it may be
 * on its way. */
void trl_paths_rotate(struct trl_conn *conn);
/* From now on, RDMA rails that reach the peer rank above shm. */
void trl_paths_prefer_nics(struct trl_conn *conn);
/* The lowest that works is used. */
static inline unsigned trl_conn_rank(const struct trl_conn *conn, const struct trl_slot *slot)
{
    return conn->prefers_nics && slot->type == TRL_RAIL_SHM ? TRL_RAIL_TCP - 1 : slot->type;
}
/* Closes the links that are broken, and acts on the signals that have come. */
void trl_paths_review(struct trl_conn *conn);
/* The path, if that link is open. */
struct trl_path *trl_path_find(struct trl_conn *conn, struct trl_wire_link link);
/* Returns how many the rail has taken. After a failure that is all, until the link has closed. */
int trl_path_post(struct trl_path *path, struct trl_work *const *work, int count);

/* Payload has moved on the path, in either direction, at that time. */
static inline void trl_path_moved_at(struct trl_path *path, int64_t when)
{
    path->progressed = true;
    path->conn->moved_at = trl_later(path->conn->moved_at, when);
    path->conn->heard_at = trl_later(path->conn->heard_at, when);
}

static inline void trl_path_moved(struct trl_path *path)
{
    trl_path_moved_at(path, path->conn->ctx->now);
}

static inline void trl_path_work_done(struct trl_path *path)
{
    path->posted--;
    trl_path_moved(path);
}

static inline struct trl_wire_link trl_path_wire(const struct trl_path *path)
{
    return (struct trl_wire_link){path->epoch, path->index};
}

static inline const struct trl_rail_caps *trl_path_caps(const struct trl_path *path)
{
    return &path->slot->rail->caps;
}

static inline const struct trl_rail_ops *trl_path_ops(const struct trl_path *path)
{
    return path->slot->rail->ops;
}

static inline bool trl_path_has(const struct trl_path *path, enum trl_rail_flags flag)
{
    return trl_path_caps(path)->flags & flag;
}

/* ---- pairing.c ------------------------------------------------------------------------------ */

struct trl_route trl_pairing_route(const struct trl_conn *conn, unsigned remote);
void trl_pairing_failed(struct trl_path *path);
/* Opens the spare path beside one that answers, unless it is open or has lately failed. */
void trl_pairing_open_spare(struct trl_path *beside);
/* Opens the paths that are wanted, and decides when the connecting is over. */
void trl_pairing_review(struct trl_conn *conn);
/* When a path is next due to be tried. */
int64_t trl_pairing_next(const struct trl_conn *conn);
void trl_pairing_describe(const struct trl_conn *conn, const struct trl_slot *slot,
                          struct trl_rail_info *info);

/* ---- keepalive.c ---------------------------------------------------------------------------- */

void trl_keepalive_tick(struct trl_timer *timer);
/* Asks the path's rail what has moved since it was last asked. */
void trl_keepalive_sample(struct trl_path *path);
/* The control link has closed, which may be the only sign that the peer has died. */
void trl_keepalive_hung_up(struct trl_conn *conn);
/* Sets the timer for whatever is next due. */
void trl_keepalive_arm(struct trl_conn *conn);

static inline void trl_keepalive_redial_refused(struct trl_conn *conn)
{
    conn->hangup.refused = true;
    conn->redialling = false;
    trl_conn_mark_for_review(conn);
}
