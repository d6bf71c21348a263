/* SPDX-License-Identifier: Apache-2.0 */
/* Packets: what one link carries, before any of it is trusted. */
#include <string.h>

#include "base/hash.h"
#include "core/peer.h"

#define STAGE_SIZE_MIN (64 * TRL_KIB)

static __attribute__((noinline)) uint32_t seal_of(struct trl_packet head, const void *body,
                                                  size_t size)
{
    head.seal = 0;
    return (uint32_t)trl_hash(body, size, trl_hash(&head, sizeof(head), 0));
}

TRL_HOT bool trl_packet_send(struct trl_path *path, enum trl_packet_kind kind, uint64_t seq,
                             const void *body, size_t size)
{
    struct trl_peer *peer = path->peer;
    struct trl_packet head = {.seq = seq, .ack = peer->rx.received, .kind = kind};
    if (trl_unlikely(!path->link || path->broken))
        return false;
    if (trl_unlikely(peer->sealed)) {
        head.kind |= TRL_PACKET_SEALED;
        head.seal = seal_of(head, body, size);
    }
    int status = path->link->rail->ops->send(path->link, &head, sizeof(head), body, size);
    if (trl_unlikely(status && status != TRL_EAGAIN))
        trl_path_break(path, trl_last_error());
    return !status;
}

void trl_packet_broadcast(struct trl_peer *peer, enum trl_packet_kind kind, const void *body,
                          size_t size)
{
    trl_packet_send(&peer->control, kind, peer->tx.end, body, size);
    trl_each_path (path, peer)
        if (path->state == TRL_PATH_UP)
            trl_packet_send(path, kind, peer->tx.end, body, size);
}

static bool pay(struct trl_path *path)
{
    uint64_t end = path->peer->tx.end;
    if (path->owes_pong && trl_packet_send(path, TRL_PACKET_PONG, end, "", 0))
        path->owes_pong = false;
    if (path->owes_ping && trl_packet_send(path, TRL_PACKET_PING, end, "", 0))
        path->owes_ping = false;
    return path->owes_ping || path->owes_pong;
}

void trl_packet_send_owed(struct trl_peer *peer)
{
    peer->owes = pay(&peer->control);
    trl_each_path (path, peer)
        peer->owes |= pay(path);
}

void trl_packet_send_hello(struct trl_peer *peer)
{
    const struct trl_core *core = peer->core;
    struct {
        struct trl_wire_hello hello;
        struct trl_wire_rail rails[TRL_RAILS_MAX];
    } body = {.hello = {core->incarnation, (uint32_t)core->settings.stage_size,
                        (uint16_t)core->port_count, (uint16_t)core->settings.checksum}};
    for (unsigned i = 0; i < core->port_count; i++) {
        const struct trl_port *port = &core->ports[i];
        struct trl_wire_rail *rail = &body.rails[i];
        rail->type = port->type;
        rail->usable = port->rail != NULL;
        trl_text_copy(rail->name, sizeof(rail->name), port->name, sizeof(port->name));
        if (port->rail)
            rail->address = port->rail->address;
        else
            trl_text_copy((char *)rail->address.bytes, sizeof(rail->address.bytes), port->reason,
                          sizeof(port->reason));
    }
    size_t size = sizeof(body.hello) + core->port_count * sizeof(body.rails[0]);
    if (!trl_packet_send(&peer->control, TRL_PACKET_HELLO, 0, &body, size))
        trl_path_break(&peer->control, "the connection took no greeting");
}

static bool take_rails(struct trl_peer *peer, const char *from)
{
    memcpy(peer->rails, from, peer->rail_count * sizeof(*peer->rails));
    for (unsigned i = 0; i < peer->rail_count; i++) {
        struct trl_wire_rail *rail = &peer->rails[i], raw = *rail;
        trl_text_copy(rail->name, sizeof(rail->name), raw.name, sizeof(raw.name));
        if (!rail->usable)
            trl_text_copy((char *)rail->address.bytes, sizeof(rail->address.bytes),
                          (const char *)raw.address.bytes, sizeof(raw.address.bytes));
        if (rail->address.size > sizeof(rail->address.bytes))
            return false;
    }
    return true;
}

static TRL_COLD bool take_hello(struct trl_peer *peer, const struct trl_wire_hello *hello,
                                size_t size)
{
    if (peer->rails || size < sizeof(*hello) || !hello->rail_count ||
        hello->rail_count > TRL_RAILS_MAX || hello->stage_size < STAGE_SIZE_MIN ||
        size != sizeof(*hello) + hello->rail_count * sizeof(*peer->rails))
        return false;
    unsigned path_count = peer->dialled ? peer->core->port_count : hello->rail_count;
    peer->rails = calloc(hello->rail_count, sizeof(*peer->rails));
    peer->paths = calloc(path_count, sizeof(*peer->paths));
    if (!peer->rails || !peer->paths) {
        trl_peer_doom(peer, trl_fail_memory());
        return true;
    }
    peer->rail_count = hello->rail_count;
    peer->path_count = path_count;
    peer->incarnation = hello->incarnation;
    peer->stage_size =
        (uint32_t)trl_min(hello->stage_size, (uint64_t)peer->core->settings.stage_size);
    peer->checksum |= hello->checksum != 0;
    peer->sealed |= peer->checksum;
    for (unsigned i = 0; i < path_count; i++)
        trl_path_init(&peer->paths[i], peer, i);
    trl_peer_chore(peer);
    return take_rails(peer, (const char *)(hello + 1));
}

static TRL_COLD bool take_signal(struct trl_peer *peer, const struct trl_packet *head,
                                 const char *body, size_t size)
{
    struct trl_signal signal;
    if (size != sizeof(signal))
        return false;
    memcpy(&signal, body, size);
    if (signal.path >= peer->path_count || signal.blob.size > sizeof(signal.blob.bytes) ||
        head->kind == (peer->dialled ? TRL_PACKET_OFFER : TRL_PACKET_ANSWER))
        return false;
    trl_path_take_signal(peer, head, &signal);
    return true;
}

static TRL_COLD bool take_bye(struct trl_peer *peer, const struct trl_wire_bye *bye, size_t size)
{
    if (size < sizeof(*bye))
        return false;
    /* Its own deadline or stop is, to us, just its loss. */
    int status = bye->status;
    if (status != TRL_ECHECKSUM && status != TRL_EPROTO && status != TRL_ECONNECT)
        status = TRL_EPEERLOST;
    char text[TRL_ERROR_MAX];
    trl_text_copy(text, sizeof(text), (const char *)(bye + 1), size - sizeof(*bye));
    peer->said_bye = true;
    trl_peer_doom(peer, trl_fail(status, "%s closed the connection: %s", peer->name, text));
    return true;
}

static bool take(struct trl_path *path, const struct trl_packet *head, const char *body,
                 size_t size)
{
    struct trl_peer *peer = path->peer;
    switch (head->kind) {
    case TRL_PACKET_DATA:
        if (path->port)
            trl_stream_receive(path, head->seq, body, size);
        return path->port != NULL;
    case TRL_PACKET_PING:
        path->owes_pong = peer->owes = peer->pings = true;
        trl_peer_touch(peer);
        return true;
    case TRL_PACKET_PONG:
        path->answered = true;
        return true;
    case TRL_PACKET_HELLO:
        return take_hello(peer, (const struct trl_wire_hello *)body, size);
    case TRL_PACKET_OFFER:
    case TRL_PACKET_ANSWER:
    case TRL_PACKET_CLOSED:
        return take_signal(peer, head, body, size);
    case TRL_PACKET_BYE:
        return take_bye(peer, (const struct trl_wire_bye *)body, size);
    default:
        return false;
    }
}

static bool unseal(struct trl_peer *peer, struct trl_packet *head, const char *body, size_t size)
{
    if ((head->kind & ~UINT32_C(0xffff)) == TRL_PACKET_SEALED &&
        head->seal == seal_of(*head, body, size)) {
        head->kind &= ~TRL_PACKET_SEALED;
        peer->sealed = true;
        return true;
    }
    trl_peer_doom(peer, trl_fail(TRL_ECHECKSUM,
                                 "a packet from %s failed its checksum; suspect the network or "
                                 "the memory of either host",
                                 peer->name));
    return false;
}

void trl_packet_receive(struct trl_link *link, const void *data, size_t size)
{
    struct trl_path *path = link->owner;
    struct trl_peer *peer = path->peer;
    if (trl_unlikely(peer->status))
        return;
    if (trl_unlikely(size < sizeof(struct trl_packet))) {
        trl_peer_violation(peer, "sent a packet that is cut short");
        return;
    }
    struct trl_packet head = *(const struct trl_packet *)data;
    const char *body = (const char *)data + sizeof(head);
    size -= sizeof(head);
    if (trl_unlikely(head.kind > UINT16_MAX) && !unseal(peer, &head, body, size))
        return;

    peer->heard = true;
    if (trl_unlikely(path->state == TRL_PATH_OPENING))
        trl_path_came_up(path);
    if (head.ack > peer->tx.acked)
        trl_stream_acked(peer, head.ack);
    if (trl_unlikely(!take(path, &head, body, size)))
        trl_peer_violation(peer, "sent a packet that is unknown, malformed or out of place");
}
