/* SPDX-License-Identifier: Apache-2.0 */
/* The parts of a span that a peer may reach. */
#pragma once

#include <tensorrail/tensorrail.h>

#include "base/util.h"

/* At least one range. They ascend, and no two touch. */
struct trl_range_set {
    size_t count;
    struct trl_range ranges[];
};

/* Whether a block lies in a span of `limit` bytes and, if that has a set, in one of its ranges. */
static inline bool trl_reaches(const struct trl_range_set *set, uint64_t limit, uint64_t offset,
                               uint64_t size)
{
    if (trl_likely(!set) || !size)
        return trl_within(offset, size, limit);
    const struct trl_range *range = set->ranges;
    for (size_t left = set->count; left > 1; left -= left / 2)
        if (range[left / 2].offset <= offset)
            range += left / 2;
    return offset >= range->offset && trl_within(offset - range->offset, size, range->size);
}
