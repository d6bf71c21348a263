/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The send/receive protocol: work is cut into requests that fit a buffer, and the peer answers each
 * in order. Both CPUs copy between the buffers and their own memory, under their node's lock. The
 * provider never sees that memory, so ending a key stops all access at once.
 */
#include <string.h>

#include "base/os.h"
#include "rail/ofi/ofi.h"

/* Followed by its ranges, and for a write by their bytes. */
struct request {
    uint64_t key;
    uint64_t total; /* bytes of the work, whose last request has its immediate */
    uint32_t imm;
    uint16_t opcode, count;
};

struct range {
    uint64_t offset, size;
};

/* Followed by the bytes of a read that succeeded. */
struct reply {
    uint32_t revoked;
    uint32_t bytes;
};

/* Takes up to `limit` bytes of one block from the cursor. */
static struct trl_block advance(const struct trl_work *work, struct ofi_cursor *cursor,
                                uint64_t limit)
{
    const struct trl_block *block = &work->blocks[cursor->block];
    struct trl_block part = {block->local + cursor->offset, block->remote + cursor->offset,
                             trl_min(block->size - cursor->offset, limit)};
    cursor->offset += part.size;
    if (cursor->offset == block->size)
        *cursor = (struct ofi_cursor){cursor->block + 1, 0};
    return part;
}

/* Returns the request's size. */
static size_t write_request(struct trl_work *work, char *slot, size_t room)
{
    struct ofi_cursor *cursor = &ofi_work_state_of(work)->issued, start = *cursor;
    struct request request = {work->key.id, work->bytes, work->imm, (uint16_t)work->opcode, 0};
    char *at = slot + sizeof(request);
    uint64_t bytes = 0;
    for (room -= sizeof(request); cursor->block < work->count && room > sizeof(struct range);) {
        struct trl_block part = advance(work, cursor, room - sizeof(struct range));
        at = mempcpy(at, &(struct range){part.remote, part.size}, sizeof(struct range));
        room -= sizeof(struct range) + part.size;
        bytes += part.size;
        request.count++;
    }
    if (request.opcode == TRL_WORK_WRITE_IMM && cursor->block < work->count)
        request.opcode = TRL_WORK_WRITE;
    memcpy(slot, &request, sizeof(request));
    while (bytes && work->opcode != TRL_WORK_READ) {
        struct trl_block part = advance(work, &start, bytes);
        at = mempcpy(at, work->local.addr + part.local, part.size);
        bytes -= part.size;
    }
    return (size_t)(at - slot);
}

void trl_ofi_sendrecv_issue(struct ofi_link *link)
{
    struct trl_work *work;
    for (char *slot; (work = trl_list_first(&link->queued, struct trl_work, entry)) &&
                     (slot = trl_ofi_flow_claim(link, OFI_REQUESTS));) {
        trl_ofi_flow_commit(link, OFI_REQUESTS, write_request(work, slot, ofi_room(link)));
        if (ofi_work_state_of(work)->issued.block == work->count)
            trl_list_move(&link->in_flight, &work->entry);
    }
}

static struct range range_at(const char *ranges, size_t index)
{
    struct range range;
    memcpy(&range, ranges + index * sizeof(range), sizeof(range));
    return range;
}

/* Checks a request against its key, which may be NULL, and fills in the reply. False if it is
 * malformed. */
static bool check_request(const struct ofi_link *link, const struct ofi_export *exported,
                          const struct request *request, const char *ranges, size_t size,
                          struct reply *reply)
{
    bool read = request->opcode == TRL_WORK_READ;
    size_t listed = request->count * sizeof(struct range);
    size_t room = ofi_room(link) - sizeof(*reply);
    if (request->opcode > TRL_WORK_WRITE_IMM || listed > size)
        return false;
    if (exported && exported->until && trl_now() >= exported->until)
        exported = NULL;
    *reply = (struct reply){!exported || !(exported->access & (read ? TRL_READ : TRL_WRITE)), 0};
    for (size_t i = 0; i < request->count; i++) {
        struct range range = range_at(ranges, i);
        if (!trl_within(reply->bytes, range.size, room))
            return false;
        reply->bytes += (uint32_t)range.size;
        reply->revoked |=
            !exported || !trl_reaches(exported->set, exported->size, range.offset, range.size);
    }
    return size - listed == (read ? 0 : reply->bytes);
}

static bool answer(struct ofi_link *link, const char *data, size_t size, char *slot)
{
    struct request request;
    struct reply reply;
    if (size < sizeof(request))
        return false;
    memcpy(&request, data, sizeof(request));
    const char *ranges = data + sizeof(request);
    const struct ofi_export *exported = trl_map_get(&link->keys, request.key);
    if (!check_request(link, exported, &request, ranges, size - sizeof(request), &reply))
        return false;
    const char *from = ranges + request.count * sizeof(struct range);
    char *to = mempcpy(slot, &reply, sizeof(reply));
    for (size_t i = 0; !reply.revoked && i < request.count; i++) {
        struct range range = range_at(ranges, i);
        if (request.opcode == TRL_WORK_READ) {
            to = mempcpy(to, exported->addr + range.offset, range.size);
        } else {
            memcpy(exported->addr + range.offset, from, range.size);
            from += range.size;
        }
    }
    trl_ofi_flow_commit(link, OFI_REPLIES, (size_t)(to - slot));
    if (!reply.revoked && request.opcode == TRL_WORK_WRITE_IMM)
        ofi_up(link)->landed(&link->base, request.imm, request.total);
    return true;
}

static bool take_reply(struct ofi_link *link, const char *data, size_t size)
{
    struct trl_list *oldest = trl_list_empty(&link->in_flight) ? &link->queued : &link->in_flight;
    struct trl_work *work = trl_list_first(oldest, struct trl_work, entry);
    struct reply reply;
    if (!work || size < sizeof(reply))
        return false;
    memcpy(&reply, data, sizeof(reply));
    struct ofi_work_state *state = ofi_work_state_of(work);
    bool carries = work->opcode == TRL_WORK_READ && !reply.revoked;
    if (size - sizeof(reply) != (carries ? reply.bytes : 0))
        return false;
    data += sizeof(reply);
    for (uint64_t left = reply.bytes; left;) {
        if (state->retired.block == work->count)
            return false;
        struct trl_block part = advance(work, &state->retired, left);
        if (carries)
            memcpy(work->local.addr + part.local, data + (reply.bytes - left), part.size);
        left -= part.size;
    }
    if (reply.revoked)
        state->status = TRL_EREVOKED;
    if (state->retired.block < work->count)
        return true;
    if (oldest != &link->in_flight)
        return false;
    trl_list_remove(&work->entry);
    ofi_up(link)->done(&link->base, work, state->status);
    return true;
}

bool trl_ofi_sendrecv_take(struct ofi_link *link, enum ofi_kind kind, const char *data, size_t size)
{
    char *slot = kind == OFI_REQUESTS ? trl_ofi_flow_claim(link, OFI_REPLIES) : NULL;
    if (kind == OFI_REQUESTS && !slot)
        return false;
    if (!(slot ? answer(link, data, size, slot) : take_reply(link, data, size)))
        ofi_break(link, "a malformed request or reply arrived");
    return true;
}
