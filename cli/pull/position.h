/* SPDX-License-Identifier: Apache-2.0 */
/* Steps through an output file's data as slices of the server's weights. */
#pragma once

#include "pull/layout.h"

struct trl_position {
    const struct trl_part *part;
    size_t extent;
    uint64_t offset; /* in that extent */
    uint64_t passed; /* in the part's data */
};

struct trl_position trl_position_at(const struct trl_part *part, uint64_t passed);
/* Gives up to `most` of the bytes that come next, and moves past them. There must be some. The
 * slice has no destination yet. */
struct trl_slice trl_position_take(struct trl_position *position, uint64_t most);
