/* SPDX-License-Identifier: Apache-2.0 */
#include "peer.h"

#include "base/hash.h"

#define GRANT (UINT64_C(1) << 63)

trl_node *node;
struct trl_peer *peer;

static void ignore_peer(struct trl_peer *unused)
{
    (void)unused;
}

void open_node(void)
{
    static struct trl_core_hooks hooks;
    node = mock_node_open(TRL_INIT(trl_node_opts, .flags = 0));
    hooks = *node->core.hooks;
    hooks.parted = ignore_peer; /* it came through no handshake */
    node->core.hooks = &hooks;
}

static void send_packet(struct trl_link *link, uint32_t kind, const void *body, size_t size)
{
    static char packet[sizeof(struct trl_packet) + sizeof(struct frame)];
    struct trl_packet head = {peer->conn.rx.received, peer->conn.tx.seen, kind, 0};
    memcpy(mempcpy(packet, &head, sizeof(head)), body, size);
    if (link)
        trl_core_upcalls.packet(link, packet, sizeof(head) + size);
    mock_poll();
}

void connect_peer(void)
{
    struct {
        struct trl_wire_hello hello;
        struct trl_wire_rail rail;
    } body = {{.stage_size = TRL_MIB, .rail_count = 1}, {.type = TRL_RAIL_TCP, .usable = 1}};
    struct trl_signal offer = {.epoch = 1};
    trl_enter(node);
    require(!trl_peer_create(&node->core, false, "the input", TRL_NEVER, &peer), "a peer is made");
    trl_peer_hold(peer);
    trl_conn_attach(&peer->conn, mock_link_open(node->core.ctx.slots[0].rail),
                    &(struct trl_endpoint){0});
    trl_leave_with_handle(node, TRL_OK);
    send_packet(peer->conn.control.link, TRL_PACKET_HELLO, &body, sizeof(body));
    send_packet(peer->conn.control.link, TRL_PACKET_OFFER, &offer, sizeof(offer));
    send_packet(peer->conn.paths->link, TRL_PACKET_PING, "", 0);
    require(peer->conn.state == TRL_CONN_READY, "an honest peer connects");
}

void lose_peer(void)
{
    trl_enter(node);
    trl_conn_fail(&peer->conn, TRL_EPEERLOST, "the input has ended");
    trl_leave(node, TRL_OK);
    trl_peer_release(peer);
    require(node->refs == 1 && !node->core.callers && !node->core.rma->grants.count,
            "no handle, peer or grant is left");
}

void put(struct frame *frame, const void *bytes, size_t size)
{
    memcpy(frame->bytes + frame->size, bytes, size);
    frame->size += size;
}

void put_word(struct frame *frame, uint64_t word)
{
    put(frame, &word, sizeof(word));
}

void deliver(struct frame *frame, uint64_t channel)
{
    uint32_t size = (uint32_t)(sizeof(frame->record) + frame->size);
    frame->record = (struct trl_wire_eager){{TRL_RECORD_EAGER, 0, size}, channel, 0};
    send_packet(peer->conn.paths->link, TRL_PACKET_DATA, frame,
                trl_round_up(size, TRL_RECORD_ALIGN));
}

struct trl_ticket peer_ticket(uint64_t size)
{
    struct trl_ticket ticket = {.magic = "TRT",
                                .version = TRL_TICKET_VERSION,
                                .access = TRL_READ,
                                .grant = GRANT,
                                .size = size};
    ticket.check = trl_hash(&ticket, offsetof(struct trl_ticket, check), 0);
    return ticket;
}

void serve_reads(uint8_t code)
{
    struct trl_wire_key key = {.head = {TRL_RECORD_KEY, 0, sizeof(key)},
                               .grant = GRANT,
                               .link.epoch = peer->conn.paths->epoch};
    send_packet(peer->conn.paths->link, TRL_PACKET_DATA, &key, sizeof(key));
    for (unsigned frags = 1 + code % 8; frags && peer->conn.paths->link; frags--) {
        mock_complete(peer->conn.paths->link, code & 8 ? TRL_EREVOKED : TRL_OK);
        mock_poll();
    }
}
