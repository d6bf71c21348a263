/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Grants of scattered ranges. A key covers the span from the first range to the last, and every
 * offset on the wire counts from that span's start. So a ticket's holder fetches the list of ranges
 * once and translates its blocks, and the owner checks each block that its CPU gets to see.
 */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

#define RANGES_PER_RECORD 16384

/* ---- The owner ------------------------------------------------------------------------------ */

static int by_offset(const void *a, const void *b)
{
    uint64_t x = ((const struct trl_range *)a)->offset, y = ((const struct trl_range *)b)->offset;
    return (x > y) - (x < y);
}

/* Adds a range to a list, as part of the last one if it continues that. */
static void append(struct trl_range *list, size_t *count, struct trl_range range)
{
    struct trl_range *last = *count ? &list[*count - 1] : NULL;
    if (last && last->offset + last->size == range.offset)
        last->size += range.size;
    else if (range.size)
        list[(*count)++] = range;
}

static int take_ranges(struct trl_scatter *scatter, const struct trl_range *ranges, size_t count,
                       uint64_t limit)
{
    for (size_t i = 0; i < count; i++) {
        if (!trl_within(ranges[i].offset, ranges[i].size, limit))
            return trl_fail(TRL_ERANGE,
                            "range %zu (offset %" PRIu64 ", size %" PRIu64
                            ") lies outside the region, which has %" PRIu64 " bytes",
                            i, ranges[i].offset, ranges[i].size, limit);
        append(scatter->ranges, &scatter->count, ranges[i]);
        scatter->size += ranges[i].size;
    }
    return TRL_OK;
}

/* Fills the set, and makes all offsets count from the span's start. */
static int sort_ranges(struct trl_scatter *scatter)
{
    struct trl_range *sorted = scatter->set->ranges;
    memcpy(sorted, scatter->ranges, scatter->count * sizeof(*sorted));
    qsort(sorted, scatter->count, sizeof(*sorted), by_offset);
    uint64_t start = sorted->offset, end = start;
    scatter->set->count = 0;
    for (size_t i = 0; i < scatter->count; i++) {
        struct trl_range range = sorted[i];
        if (range.offset < end)
            return trl_fail(TRL_EINVAL,
                            "two ranges overlap at offset %" PRIu64 "; list each byte once",
                            range.offset);
        end = range.offset + range.size;
        append(sorted, &scatter->set->count, (struct trl_range){range.offset - start, range.size});
        scatter->ranges[i].offset -= start;
    }
    scatter->span = (struct trl_range){start, end - start};
    return TRL_OK;
}

int trl_scatter_make(const struct trl_range *ranges, size_t count, uint64_t limit,
                     struct trl_scatter **out)
{
    if (count > TRL_RANGES_MAX)
        return trl_fail(TRL_ELIMIT, "a grant has at most %u ranges, not %zu; make several",
                        TRL_RANGES_MAX, count);
    if (count && !ranges)
        return trl_fail(TRL_EINVAL, "the list of ranges is NULL, but its count is %zu", count);
    struct trl_scatter *scatter =
        malloc(sizeof(*scatter) + sizeof(*scatter->set) + 2 * count * sizeof(*ranges));
    if (!scatter)
        return trl_fail_memory();
    *scatter = (struct trl_scatter){.set = (void *)(scatter->ranges + count), .span = {limit, 0}};
    int status = take_ranges(scatter, ranges, count, limit);
    if (!status && scatter->count)
        status = sort_ranges(scatter);
    if (status)
        free(scatter);
    else
        *out = scatter;
    return status;
}

void trl_on_ranges_request(struct trl_peer *peer, const struct trl_wire_ranges_request *request)
{
    struct trl_grant *grant = NULL;
    int status = trl_grant_find(peer, request->grant, 0, &grant);
    const struct trl_scatter *scatter = status ? NULL : grant->scatter;
    if (!status && (!scatter || request->first >= scatter->count))
        status = trl_fail(TRL_EINVAL, "the ticket does not describe its grant");
    size_t size = status ? 0
                         : trl_min(scatter->count - request->first, RANGES_PER_RECORD) *
                               sizeof(struct trl_range);
    struct trl_wire_ranges *answer =
        trl_stream_put_text(&peer->conn, TRL_RECORD_RANGES, 0, sizeof(*answer) + size,
                            status ? trl_last_error() : NULL);
    if (!answer)
        return;
    answer->grant = request->grant;
    answer->first = (uint32_t)request->first;
    answer->total = status ? 0 : (uint32_t)scatter->count;
    answer->status = status;
    if (size)
        memcpy(answer + 1, scatter->ranges + request->first, size);
}

/* ---- The holder ----------------------------------------------------------------------------- */

struct trl_range_map {
    uint32_t count, known;
    uint64_t size; /* of the known ranges */
    struct mapped_range {
        uint64_t end;   /* in the grant */
        uint64_t shift; /* from an offset in the grant to one in the span, modulo 2^64 */
    } ranges[];
};

static void ask(struct trl_peer *peer, struct trl_rkey *rkey, uint32_t first)
{
    struct trl_wire_ranges_request *request =
        trl_stream_put(&peer->conn, TRL_RECORD_RANGES_REQUEST, 0, sizeof(*request));
    if (request) {
        request->grant = rkey->grant;
        request->first = first;
    }
    rkey->asked_for_ranges = true;
}

bool trl_scatter_is_known(struct trl_peer *peer, struct trl_rkey *rkey)
{
    if (!rkey->asked_for_ranges)
        ask(peer, rkey, 0);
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
        ask(peer, rkey, rkey->map->known);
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
