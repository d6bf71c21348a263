/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Grants of scattered ranges. A key covers the span from the first range to the last, and every
 * offset on the wire counts from that span's start. So a ticket's holder fetches the list of ranges
 * once and translates its blocks, and the owner checks each block that its CPU gets to see.
 */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

#define RANGES_PER_RECORD 4096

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
