/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Ordered messages over a provider that promises no order. Each message's number is in its tag,
 * and its buffer is posted for that tag alone, so it lands in its own slot whenever it comes. The
 * sender stays within the slots that the receiver has freed.
 */
#include <string.h>

#include "rail/ofi/ofi.h"

static char *out_slot(const struct ofi_lane *lane, uint32_t number)
{
    return lane->buffers + (size_t)(number % OFI_SLOTS) * lane->slot_size;
}

static char *in_slot(const struct ofi_lane *lane, uint32_t number)
{
    return out_slot(lane, number) + (size_t)OFI_SLOTS * lane->slot_size;
}

static bool has_room(const struct ofi_lane *lane, uint32_t reserve)
{
    return lane->filled - lane->peer_consumed + reserve < OFI_SLOTS &&
           !lane->out[lane->filled % OFI_SLOTS].busy;
}

/* The last slot is kept for returning credit, or two full lanes would wait for each other. */
char *trl_ofi_lane_claim(struct ofi_lane *lane)
{
    return has_room(lane, 1) ? out_slot(lane, lane->filled) + sizeof(struct ofi_header) : NULL;
}

void trl_ofi_lane_commit(struct ofi_lane *lane, size_t size)
{
    struct ofi_header header = {lane->link->secret, lane->filled, lane->consumed};
    struct ofi_op *op = &lane->out[lane->filled % OFI_SLOTS];
    memcpy(out_slot(lane, lane->filled++), &header, sizeof(header));
    op->size = (uint32_t)(sizeof(header) + size);
    op->busy = true;
    lane->told = lane->consumed;
}

const char *trl_ofi_lane_peek(struct ofi_lane *lane, size_t *size)
{
    for (const struct ofi_op *op; (op = &lane->in[lane->consumed % OFI_SLOTS])->arrived;) {
        const char *slot = in_slot(lane, lane->consumed);
        struct ofi_header header;
        memcpy(&header, slot, sizeof(header));
        if (trl_unlikely(op->size < sizeof(header) || op->size > lane->slot_size ||
                         header.secret != lane->link->secret || header.number != lane->consumed ||
                         header.consumed - lane->peer_consumed >
                             lane->sent - lane->peer_consumed)) {
            trl_ofi_break(lane->link, "a malformed message arrived");
            return NULL;
        }
        *size = op->size - sizeof(header);
        if (*size)
            return slot + sizeof(header);
        trl_ofi_lane_consume(lane);
    }
    return NULL;
}

void trl_ofi_lane_consume(struct ofi_lane *lane)
{
    struct ofi_op *op = &lane->in[lane->consumed % OFI_SLOTS];
    struct ofi_header header;
    memcpy(&header, in_slot(lane, lane->consumed++), sizeof(header));
    lane->peer_consumed = header.consumed;
    op->arrived = op->written = false;
}

static bool post_receive(struct ofi_lane *lane, void *desc)
{
    ssize_t code = fi_trecv(lane->link->site.endpoints[lane->role], in_slot(lane, lane->posted),
                            lane->slot_size, desc, FI_ADDR_UNSPEC, lane->tag | (lane->posted & 255),
                            0, &lane->in[lane->posted % OFI_SLOTS]);
    return trl_ofi_accepted(lane->link, code, "a receive");
}

static bool post_send(struct ofi_lane *lane, void *desc)
{
    struct ofi_link *link = lane->link;
    struct ofi_op *op = &lane->out[lane->sent % OFI_SLOTS];
    struct fid_ep *endpoint = link->site.endpoints[lane->role];
    fi_addr_t peer = link->site.peers[lane->role];
    uint64_t tag = lane->tag | (lane->sent & 255);
    const char *slot = out_slot(lane, lane->sent);
    bool inject = op->size <= link->rail->info->tx_attr->inject_size;
    ssize_t code = inject ? fi_tinject(endpoint, slot, op->size, peer, tag)
                          : fi_tsend(endpoint, slot, op->size, desc, peer, tag, op);
    if (!trl_ofi_accepted(link, code, "a send"))
        return false;
    op->busy = !inject;
    link->outstanding += !inject;
    return true;
}

void trl_ofi_lane_pump(struct ofi_lane *lane)
{
    void *desc = lane->mr ? fi_mr_desc(lane->mr) : NULL;
    while (lane->posted - lane->consumed < OFI_SLOTS && post_receive(lane, desc))
        lane->posted++;
    if (lane->consumed - lane->told >= OFI_SLOTS / 2 && has_room(lane, 0))
        trl_ofi_lane_commit(lane, 0);
    while (lane->sent != lane->filled && post_send(lane, desc))
        lane->sent++;
}
