/* SPDX-License-Identifier: Apache-2.0 */
/* Packets: what one link carries, before any of it is trusted. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "conn/conn.h"

#define STAGE_SIZE_MIN (64 * TRL_KIB)
#define PROBE_SIZE (10 * TRL_KIB) /* more than a jumbo frame holds */

static __attribute__((noinline)) uint32_t seal_of(struct trl_packet head, const void *body,
                                                  size_t size)
{
    head.seal = 0;
    return (uint32_t)trl_hash(body, size, trl_hash(&head, sizeof(head), 0));
}

/* A link's first packet in each direction is a ping that fills a frame. Packets keep their order,
 * so a network that drops large frames lets none through, and the link never comes up. */
static TRL_COLD bool send_probe(struct trl_path *path)
{
    static char padding[PROBE_SIZE];
    path->probed = true;
    if (path->slot && !trl_path_has(path, TRL_RAIL_PULL_ONLY))
        path->probed = trl_packet_send(path, TRL_PACKET_PING, path->conn->tx.end, padding,
                                       trl_min(PROBE_SIZE, trl_path_caps(path)->packet_max) -
                                           sizeof(struct trl_packet));
    if (path->probed && path->slot && trl_path_caps(path)->setup_time)
        path->silence = 0;
    return path->probed;
}

TRL_HOT bool trl_packet_send(struct trl_path *path, enum trl_packet_kind kind, uint64_t seq,
                             const void *body, size_t size)
{
    struct trl_conn *conn = path->conn;
    struct trl_packet head = {.seq = seq, .ack = conn->rx.received, .kind = kind};
    if (trl_unlikely(!path->link || path->broken || (!path->probed && !send_probe(path))))
        return false;
    if (trl_unlikely(conn->sealed)) {
        head.kind |= TRL_PACKET_SEALED;
        head.seal = seal_of(head, body, size);
    }
    int status = path->link->rail->ops->send(path->link, &head, sizeof(head), body, size);
    if (trl_unlikely(status && status != TRL_EAGAIN))
        trl_path_break(path, trl_last_error());
    return !status;
}

void trl_packet_broadcast(struct trl_conn *conn, enum trl_packet_kind kind, const void *body,
                          size_t size)
{
    trl_packet_send(&conn->control, kind, conn->tx.end, body, size);
    trl_each_path_and_spare (path, conn)
        if (path->state == TRL_PATH_UP)
            trl_packet_send(path, kind, conn->tx.end, body, size);
}

static bool send_owed(struct trl_path *path)
{
    uint64_t end = path->conn->tx.end;
    /* A side that only serves work seldom ticks, but the other pings it meanwhile. */
    if (path->owes_pong)
        trl_keepalive_sample(path);
    if (path->owes_pong && trl_packet_send(path, TRL_PACKET_PONG, end, "", 0))
        path->owes_pong = false;
    if (path->owes_ping && trl_packet_send(path, TRL_PACKET_PING, end, "", 0))
        path->owes_ping = false;
    return path->owes_ping || path->owes_pong;
}

void trl_packet_send_owed(struct trl_conn *conn)
{
    conn->owes_packets = send_owed(&conn->control);
    trl_each_path_and_spare (path, conn)
        conn->owes_packets |= send_owed(path);
}

void trl_packet_send_hello(struct trl_conn *conn)
{
    const struct trl_context *ctx = conn->ctx;
    struct {
        struct trl_wire_hello hello;
        struct trl_wire_rail rails[TRL_RAILS_MAX];
    } body = {.hello = {ctx->incarnation, (uint32_t)ctx->settings.stage_size,
                        (uint16_t)ctx->slot_count, (uint16_t)ctx->settings.checksum}};
    for (unsigned i = 0; i < ctx->slot_count; i++) {
        const struct trl_slot *slot = &ctx->slots[i];
        struct trl_wire_rail *rail = &body.rails[i];
        rail->type = slot->type;
        rail->usable = slot->rail != NULL;
        rail->far = slot->far;
        trl_text_copy(rail->name, sizeof(rail->name), slot->name, sizeof(slot->name));
        if (slot->rail)
            rail->address = slot->rail->address;
        else
            trl_text_copy((char *)rail->address.bytes, sizeof(rail->address.bytes), slot->reason,
                          sizeof(slot->reason));
    }
    size_t size = sizeof(body.hello) + ctx->slot_count * sizeof(body.rails[0]);
    if (!trl_packet_send(&conn->control, TRL_PACKET_HELLO, 0, &body, size))
        trl_path_break(&conn->control, "the connection took no greeting");
}

static bool take_rails(struct trl_conn *conn, const char *from)
{
    memcpy(conn->rails, from, conn->rail_count * sizeof(*conn->rails));
    for (unsigned i = 0; i < conn->rail_count; i++) {
        struct trl_wire_rail *rail = &conn->rails[i], raw = *rail;
        trl_text_copy(rail->name, sizeof(rail->name), raw.name, sizeof(raw.name));
        if (!rail->usable)
            trl_text_copy((char *)rail->address.bytes, sizeof(rail->address.bytes),
                          (const char *)raw.address.bytes, sizeof(raw.address.bytes));
        if (rail->address.size > sizeof(rail->address.bytes))
            return false;
    }
    return true;
}

static TRL_COLD bool take_hello(struct trl_conn *conn, const struct trl_wire_hello *hello,
                                size_t size)
{
    if (conn->rails || size < sizeof(*hello) || !hello->rail_count ||
        hello->rail_count > TRL_RAILS_MAX || hello->stage_size < STAGE_SIZE_MIN ||
        size != sizeof(*hello) + hello->rail_count * sizeof(*conn->rails))
        return false;
    unsigned path_count = conn->dialled ? conn->ctx->slot_count : hello->rail_count;
    conn->rails = calloc(hello->rail_count, sizeof(*conn->rails));
    conn->paths = conn->rails ? calloc(path_count + 1, sizeof(*conn->paths)) : NULL;
    if (!conn->paths) {
        trl_conn_fail_memory(conn);
        return true;
    }
    conn->rail_count = hello->rail_count;
    conn->path_count = path_count;
    conn->incarnation = hello->incarnation;
    conn->stage_size =
        (uint32_t)trl_min(hello->stage_size, (uint64_t)conn->ctx->settings.stage_size);
    if (hello->checksum)
        conn->checksum = conn->sealed = true;
    for (unsigned i = 0; i <= path_count; i++)
        trl_path_init(&conn->paths[i], conn, i);
    if (!conn->ctx->up->greeted(conn))
        trl_conn_fail_memory(conn);
    trl_conn_mark_for_review(conn);
    return take_rails(conn, (const char *)(hello + 1));
}

static TRL_COLD bool take_signal(struct trl_conn *conn, const struct trl_packet *head,
                                 const char *body, size_t size)
{
    struct trl_signal signal;
    if (size != sizeof(signal))
        return false;
    memcpy(&signal, body, size);
    if (!conn->paths || signal.path > trl_min(conn->path_count, TRL_RAILS_MAX - 1) ||
        signal.origin >= (conn->dialled ? 1 : conn->rail_count) ||
        signal.blob.size > sizeof(signal.blob.bytes) ||
        head->kind == (conn->dialled ? TRL_PACKET_OFFER : TRL_PACKET_ANSWER))
        return false;
    trl_path_take_signal(conn, head, &signal);
    return true;
}

static TRL_COLD bool take_bye(struct trl_conn *conn, const struct trl_wire_bye *bye, size_t size)
{
    if (size < sizeof(*bye))
        return false;
    /* Its own deadline or stop is, to us, just its loss. */
    int status = bye->status;
    if (status != TRL_ECHECKSUM && status != TRL_EPROTO && status != TRL_ECONNECT)
        status = TRL_EPEERLOST;
    char text[TRL_ERROR_MAX];
    trl_text_copy(text, sizeof(text), (const char *)(bye + 1), size - sizeof(*bye));
    conn->said_bye = true;
    trl_conn_fail(conn, status, "%s closed the connection: %s", conn->name, text);
    return true;
}

/* Any packet but data in its place. */
static bool take_other(struct trl_path *path, const struct trl_packet *head, const char *body,
                       size_t size)
{
    struct trl_conn *conn = path->conn;
    switch (head->kind) {
    case TRL_PACKET_PING:
        path->owes_pong = conn->owes_packets = conn->pings = true;
        trl_conn_mark_dirty(conn);
        return true;
    case TRL_PACKET_PONG:
        path->answered = true;
        return true;
    case TRL_PACKET_HELLO:
        return take_hello(conn, (const struct trl_wire_hello *)body, size);
    case TRL_PACKET_OFFER:
    case TRL_PACKET_ANSWER:
    case TRL_PACKET_CLOSED:
        return take_signal(conn, head, body, size);
    case TRL_PACKET_BYE:
        return take_bye(conn, (const struct trl_wire_bye *)body, size);
    default:
        return false;
    }
}

static bool unseal(struct trl_conn *conn, struct trl_packet *head, const char *body, size_t size)
{
    if ((head->kind & ~UINT32_C(0xffff)) == TRL_PACKET_SEALED &&
        head->seal == seal_of(*head, body, size)) {
        head->kind &= ~TRL_PACKET_SEALED;
        conn->sealed = true;
        return true;
    }
    trl_conn_fail(conn, TRL_ECHECKSUM,
                  "a packet from %s failed its checksum; suspect the network or "
                  "the memory of either host",
                  conn->name);
    return false;
}

/* A ping shows only that the peer's probe has passed. After a failure, ours must pass too. */
static TRL_COLD void take_proof(struct trl_path *path, uint32_t kind)
{
    if (kind == TRL_PACKET_PING && path->faulted && !path->conn->dialled)
        path->owes_ping = true;
    else
        trl_path_came_up(path);
}

static TRL_HOT void take_head(struct trl_conn *conn, const struct trl_packet *head)
{
    conn->heard_at = conn->ctx->now;
    if (head->ack > conn->tx.acked)
        trl_stream_acked(conn, head->ack);
}

static inline bool carries_data(const struct trl_path *path)
{
    return path->slot && !trl_path_is_spare(path);
}

/* Deals with all that is unusual about a packet. True if its body is the stream's. */
static __attribute__((noinline)) bool screen(struct trl_path *path, const void *data, size_t size)
{
    struct trl_conn *conn = path->conn;
    if (conn->status)
        return false;
    if (size < sizeof(struct trl_packet)) {
        trl_conn_violation(conn, "sent a packet that is cut short");
        return false;
    }
    struct trl_packet head = *(const struct trl_packet *)data;
    const char *body = (const char *)data + sizeof(head);
    size -= sizeof(head);
    if (head.kind > UINT16_MAX && !unseal(conn, &head, body, size))
        return false;
    if (path->state == TRL_PATH_OPENING)
        take_proof(path, head.kind);
    if (head.kind == TRL_PACKET_DATA && carries_data(path))
        return true;
    take_head(conn, &head);
    if (!take_other(path, &head, body, size))
        trl_conn_violation(conn, "sent a packet that is unknown, malformed or out of place");
    return false;
}

void trl_packet_receive(struct trl_link *link, const void *data, size_t size)
{
    struct trl_path *path = link->owner;
    struct trl_conn *conn = path->conn;
    const struct trl_packet *head = data;
    if (trl_unlikely(conn->status || size < sizeof(*head) || head->kind != TRL_PACKET_DATA ||
                     path->state == TRL_PATH_OPENING || !carries_data(path)) &&
        !screen(path, data, size))
        return;
    path->carried = true;
    take_head(conn, head);
    if (trl_likely(!conn->status))
        trl_stream_receive(path, head->seq, (const char *)(head + 1), size - sizeof(*head));
}
