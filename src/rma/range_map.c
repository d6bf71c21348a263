/* SPDX-License-Identifier: Apache-2.0 */
/* A scattered grant at its ticket's holder, which fetches the ranges and translates its blocks. */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

/* Enough for every layer's grant at once. Their answers fill at most 16 MiB of the owner's
 * stream. */
#define QUESTIONS_MAX 256

struct trl_range_map {
    uint32_t count, known;
    uint64_t size; /* of the known ranges */
    struct mapped_range {
        uint64_t end;   /* in the grant */
        uint64_t shift; /* from an offset in the grant to one in the span, modulo 2^64 */
    } ranges[];
};

static void ask_in_turn(struct trl_peer *peer)
{
    struct trl_rma_peer *rma = peer->rma;
    for (struct trl_rkey *rkey;
         rma->ranges_asked < QUESTIONS_MAX &&
         (rkey = trl_list_first(&rma->ranges_wanted, struct trl_rkey, ranges_entry));) {
        struct trl_wire_ranges_request *request =
            trl_stream_put(&peer->conn, TRL_RECORD_RANGES_REQUEST, 0, sizeof(*request));
        if (!request)
            return;
        request->grant = rkey->grant;
        request->first = rkey->map ? rkey->map->known : 0;
        trl_list_remove(&rkey->ranges_entry);
        rma->ranges_asked++;
    }
}

static void ask(struct trl_peer *peer, struct trl_rkey *rkey)
{
    rkey->asked_for_ranges = true;
    trl_list_move(&peer->rma->ranges_wanted, &rkey->ranges_entry);
    ask_in_turn(peer);
}

void trl_scatter_answered(struct trl_peer *peer)
{
    peer->rma->ranges_asked -= peer->rma->ranges_asked != 0;
    ask_in_turn(peer);
}

uint32_t trl_scatter_count(const struct trl_range_map *map)
{
    return map->count;
}

uint64_t trl_scatter_mean_size(const struct trl_range_map *map)
{
    return map->size / map->count;
}

bool trl_scatter_is_known(struct trl_peer *peer, struct trl_rkey *rkey)
{
    if (!rkey->asked_for_ranges)
        ask(peer, rkey);
    return rkey->map && rkey->map->known == rkey->map->count;
}

static bool add_ranges(struct trl_range_map *map, const char *bytes, size_t size)
{
    struct trl_range range;
    if (!size || size % sizeof(range) || size / sizeof(range) > map->count - map->known)
        return false;
    for (size_t at = 0; at < size; at += sizeof(range)) {
        memcpy(&range, bytes + at, sizeof(range));
        uint64_t shift = range.offset - map->size;
        if (!range.size || !trl_within(range.offset, range.size, UINT64_MAX) ||
            __builtin_add_overflow(map->size, range.size, &map->size))
            return false;
        map->ranges[map->known++] = (struct mapped_range){map->size, shift};
    }
    return true;
}

bool trl_scatter_learn(struct trl_peer *peer, struct trl_rkey *rkey,
                       const struct trl_wire_ranges *answer)
{
    /* An earlier entry for this grant may have asked too. */
    if (!rkey->asked_for_ranges || answer->first != (rkey->map ? rkey->map->known : 0))
        return false;
    if (!rkey->map && answer->total && answer->total <= TRL_RANGES_MAX) {
        rkey->map = malloc(sizeof(*rkey->map) + answer->total * sizeof(struct mapped_range));
        if (!rkey->map) {
            trl_conn_fail_memory(&peer->conn);
            return false;
        }
        *rkey->map = (struct trl_range_map){.count = answer->total};
    }
    if (!rkey->map || !add_ranges(rkey->map, trl_wire_tail(answer), trl_wire_tail_size(answer))) {
        trl_conn_violation(&peer->conn, "sent a malformed list of ranges");
        return false;
    }
    if (rkey->map->known < rkey->map->count)
        ask(peer, rkey);
    return rkey->map->known == rkey->map->count;
}

int trl_scatter_check(const struct trl_xfer *xfer)
{
    uint64_t end = xfer->plan ? xfer->plan->remote_end : xfer->one.remote + xfer->one.size;
    return end <= xfer->rkey->map->size
               ? TRL_OK
               : trl_fail(TRL_ERANGE, "the blocks reach up to byte %" PRIu64 ", outside the grant",
                          end);
}

/* The part of a block, from `done` on, that lies in one range, with its offset in the span. */
static struct trl_block piece_of(const struct trl_range_map *map, const struct trl_block *block,
                                 uint64_t done)
{
    uint64_t offset = block->remote + done;
    const struct mapped_range *range = map->ranges;
    for (uint32_t left = map->count; left > 1; left -= left / 2)
        if (range[left / 2 - 1].end <= offset)
            range += left / 2;
    return (struct trl_block){block->local + done, offset + range->shift,
                              trl_min(block->size - done, range->end - offset)};
}

uint64_t trl_scatter_fit(const struct trl_range_map *map, struct trl_cursor from, uint64_t limit,
                         uint32_t *pieces)
{
    uint64_t bytes = 0;
    uint32_t count = 0;
    for (; from.at != from.end && count < *pieces && bytes < limit; count++) {
        uint64_t size = piece_of(map, from.at, from.offset).size;
        bytes += size;
        from.offset += size;
        if (from.offset == from.at->size)
            from = (struct trl_cursor){from.at + 1, from.end, 0};
    }
    *pieces = count;
    return trl_min(bytes, limit);
}

void trl_scatter_translate(const struct trl_range_map *map, struct trl_frag *frag)
{
    struct trl_block *piece = frag->owned;
    for (const struct trl_block *block = frag->rest.at; block != frag->rest.end; block++)
        for (uint64_t done = 0; done < block->size; done += piece++->size)
            *piece = piece_of(map, block, done);
    frag->blocks = frag->owned;
    frag->count = (uint32_t)(piece - frag->owned);
}
