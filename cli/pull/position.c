/* SPDX-License-Identifier: Apache-2.0 */
/* Maps bytes of an output file to a served file, and from there to a weight. */
#include "pull/position.h"

#include <stdlib.h>

struct trl_position trl_position_at(const struct trl_part *part, uint64_t passed)
{
    struct trl_position position = {part, 0, passed, passed};
    while (position.offset && position.offset >= part->extents[position.extent].size)
        position.offset -= part->extents[position.extent++].size;
    return position;
}

static int compare_offset(const void *key, const void *item)
{
    uint64_t offset = *(const uint64_t *)key;
    const struct trl_weight_span *span = item;
    return (offset >= span->end) - (offset < span->begin);
}

struct trl_slice trl_position_take(struct trl_position *position, uint64_t most)
{
    const struct trl_file_extent *extent = &position->part->extents[position->extent];
    uint64_t at = extent->offset + position->offset;
    const struct trl_weight_span *span = bsearch(
        &at, extent->source->spans, extent->source->span_count, sizeof(*span), compare_offset);
    uint64_t size = trl_cli_min(trl_cli_min(extent->size - position->offset, span->end - at), most);
    position->passed += size;
    position->offset = (position->offset + size) % extent->size;
    position->extent += !position->offset;
    return TRL_INIT(trl_slice, .flags = TRL_SLICE_BYTES, .weight = span->weight,
                    .begin = at - span->begin, .size = size);
}
