/* SPDX-License-Identifier: Apache-2.0 */
/* The ordered stream of records to and from a peer, which outlives the links that carry it. */
#include <stdlib.h>
#include <string.h>

#include "conn/conn.h"

#define CAPACITY_MIN (4 * TRL_KIB)
#define ACK_EVERY (32 * TRL_KIB) /* a power of two */
/* Our own requests stop far below this, so only a peer that asks and never reads gets here. */
#define BACKLOG_MAX (256 * TRL_MIB)

/* Messages are payload too, but a trickle of small records must not keep a stuck op waiting. */
static inline void note_advance(struct trl_conn *conn, uint64_t from, uint64_t to)
{
    if (trl_unlikely((from ^ to) >= ACK_EVERY))
        conn->moved_at = conn->ctx->now;
}

static TRL_COLD int make_room(struct trl_tx *tx, uint64_t size)
{
    uint64_t kept = tx->end - tx->acked;
    if (kept + size > BACKLOG_MAX)
        return trl_fail(TRL_ELIMIT, "the peer has left over 256 MiB of replies unread");
    /* With this much slack, moving the kept bytes costs a fraction of having written them. */
    if (4 * kept + size <= tx->capacity) {
        memmove(tx->data, tx->data + (tx->acked - tx->base), kept);
    } else {
        uint64_t capacity = trl_max(trl_max(CAPACITY_MIN, 2 * tx->capacity), 2 * (kept + size));
        char *data = malloc(capacity);
        if (!data)
            return trl_fail_memory();
        if (kept)
            memcpy(data, tx->data + (tx->acked - tx->base), kept);
        free(tx->data);
        tx->data = data;
        tx->capacity = capacity;
    }
    tx->base = tx->acked;
    return TRL_OK;
}

TRL_HOT void *trl_stream_put(struct trl_conn *conn, unsigned type, unsigned flags, size_t size)
{
    if (trl_unlikely(conn->status))
        return NULL;
    if (trl_unlikely(!trl_stream_fits(conn, size))) {
        int status = make_room(&conn->tx, trl_round_up(size, TRL_RECORD_ALIGN));
        if (status) {
            trl_conn_fail(conn, status, "%s", trl_last_error());
            return NULL;
        }
    }
    trl_conn_mark_dirty(conn);
    return trl_stream_append(conn, type, flags, size);
}

void *trl_stream_put_text(struct trl_conn *conn, unsigned type, unsigned flags, size_t size,
                          const char *text)
{
    size_t length = text ? strlen(text) : 0;
    char *record = trl_stream_put(conn, type, flags, size + length);
    if (record && length)
        mempcpy(record + size, text, length); /* with no terminator */
    return record;
}

struct trl_record *trl_stream_newest(struct trl_conn *conn)
{
    struct trl_tx *tx = &conn->tx;
    if (tx->last < tx->seen || tx->last == tx->end)
        return NULL;
    return (struct trl_record *)(tx->data + (tx->last - tx->base));
}

static TRL_HOT bool send_data(struct trl_conn *conn, const char *body, uint64_t size)
{
    struct trl_tx *tx = &conn->tx;
    if (trl_unlikely(!trl_packet_send(conn->stream_path, TRL_PACKET_DATA, tx->sent, body, size)))
        return false;
    tx->sent += size;
    tx->seen = trl_max(tx->seen, tx->sent);
    conn->rx.acked = conn->rx.received;
    conn->rx.ack_now = false;
    return true;
}

void trl_stream_flush(struct trl_conn *conn)
{
    struct trl_tx *tx = &conn->tx;
    while (conn->stream_path && (tx->sent < tx->end || conn->rx.ack_now)) {
        uint64_t room = trl_path_caps(conn->stream_path)->packet_max - sizeof(struct trl_packet);
        uint64_t size = trl_min(tx->end - tx->sent, room);
        if (trl_unlikely(tx->delayed_to == tx->end) && tx->sent >= tx->delayed_from &&
            size < room && !conn->rx.ack_now && !conn->leaving)
            return;
        if (!send_data(conn, size ? tx->data + (tx->sent - tx->base) : "", size))
            return;
    }
}

TRL_HOT bool trl_stream_send_alone(struct trl_conn *conn, const void *record)
{
    uint64_t size = conn->tx.end - conn->tx.sent;
    return trl_likely(conn->tx.sent == conn->tx.last) &&
           trl_likely(size <= TRL_PACKET_MIN - sizeof(struct trl_packet)) &&
           send_data(conn, record, size);
}

TRL_HOT void trl_stream_acked(struct trl_conn *conn, uint64_t ack)
{
    struct trl_tx *tx = &conn->tx;
    if (trl_unlikely(ack > tx->seen)) {
        trl_conn_violation(conn, "acknowledged bytes that were never sent");
        return;
    }
    if (trl_unlikely(conn->leaving || tx->acked < tx->awaited ||
                     tx->end - tx->acked >= TRL_STREAM_BACKLOG))
        trl_conn_mark_dirty(conn);
    note_advance(conn, tx->acked, ack);
    tx->acked = ack;
    if (trl_unlikely(tx->sent < ack))
        tx->sent = ack;
    if (trl_unlikely(ack != tx->end))
        return;
    tx->base = ack; /* start over at the front, which is in the cache */
    if (trl_unlikely(conn->rotates))
        trl_paths_rotate(conn);
}

/* The padded size of the record that begins here, or more than any packet if there can be none. */
static inline uint64_t extent_of(const char *at)
{
    uint32_t size = ((const struct trl_record *)at)->size;
    return trl_likely(size >= sizeof(struct trl_record) && size <= TRL_RECORD_MAX)
               ? trl_round_up(size, TRL_RECORD_ALIGN)
               : UINT64_MAX;
}

/* Adds to the partial record, up to `goal` bytes, and returns how many it took. */
static size_t collect(struct trl_conn *conn, uint32_t goal, const char *data, size_t size)
{
    struct trl_rx *rx = &conn->rx;
    if (goal > rx->partial_capacity) {
        uint32_t capacity = (uint32_t)trl_round_up(goal, CAPACITY_MIN);
        char *partial = realloc(rx->partial, capacity);
        if (!partial) {
            trl_conn_fail_memory(conn);
            return size;
        }
        rx->partial = partial;
        rx->partial_capacity = capacity;
    }
    size = trl_min(size, goal - rx->partial_size);
    memcpy(rx->partial + rx->partial_size, data, size);
    rx->partial_size += (uint32_t)size;
    return size;
}

static inline void dispatch(struct trl_conn *conn, const struct trl_record *record)
{
    if (trl_unlikely(record->flags & TRL_WIRE_ACK_NOW))
        conn->rx.ack_now = true;
    conn->ctx->up->record(conn, record);
}

/* For a record that does not lie whole in its packet. Returns how many bytes it took. */
static __attribute__((noinline)) size_t take_part(struct trl_conn *conn, const char *data,
                                                  size_t size)
{
    struct trl_rx *rx = &conn->rx;
    size_t taken = 0;
    if (rx->partial_size < sizeof(struct trl_record))
        taken = collect(conn, sizeof(struct trl_record), data, size);
    if (rx->partial_size < sizeof(struct trl_record))
        return taken;
    uint64_t extent = extent_of(rx->partial);
    if (extent == UINT64_MAX) {
        trl_conn_violation(conn, "sent a record of an impossible size");
        return size;
    }
    taken += collect(conn, (uint32_t)extent, data + taken, size - taken);
    if (rx->partial_size == extent) {
        rx->partial_size = 0;
        dispatch(conn, (const struct trl_record *)rx->partial);
    }
    return taken;
}

TRL_HOT void trl_stream_receive(struct trl_path *path, uint64_t seq, const char *data, size_t size)
{
    struct trl_conn *conn = path->conn;
    struct trl_rx *rx = &conn->rx;
    /* After a change of path the sender repeats all that we had not acknowledged. */
    uint64_t before = rx->received, known = before - seq;
    if (trl_unlikely(seq > before || known >= size))
        return;
    if (trl_unlikely(before < conn->reset_seq))
        trl_conn_mark_dirty(conn);
    note_advance(conn, before, seq + size);
    rx->path = path;
    rx->received = seq + size;
    const char *end = data + size;
    data += known;
    do {
        size_t left = (size_t)(end - data);
        const char *at = data;
        if (trl_unlikely(rx->partial_size || left < sizeof(struct trl_record) ||
                         extent_of(at) > left)) {
            data += take_part(conn, at, left);
        } else {
            data += extent_of(at);
            dispatch(conn, (const struct trl_record *)at);
        }
        /* The goodbye must not acknowledge records that the failure has dropped. */
        if (trl_unlikely(conn->status)) {
            rx->received = before;
            return;
        }
    } while (data != end);
    if (trl_unlikely(rx->ack_now || rx->received - rx->acked >= ACK_EVERY)) {
        rx->ack_now = true;
        trl_conn_mark_dirty(conn);
    }
}

void trl_stream_trim(struct trl_conn *conn)
{
    if (conn->tx.acked == conn->tx.end) {
        free(conn->tx.data);
        conn->tx.data = NULL;
        conn->tx.capacity = 0;
    }
    if (!conn->rx.partial_size) {
        free(conn->rx.partial);
        conn->rx.partial = NULL;
        conn->rx.partial_capacity = 0;
    }
}

void trl_stream_free(struct trl_conn *conn)
{
    conn->tx.base = conn->tx.acked = conn->tx.sent = conn->tx.seen = conn->tx.end;
    conn->rx.partial_size = 0;
    trl_stream_trim(conn);
}
