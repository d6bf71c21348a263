/* SPDX-License-Identifier: Apache-2.0 */
/* Decides what each output file holds, and where in the served files its bytes are. No I/O. */
#pragma once

#include "pull/catalog.h"

struct trl_file_extent {
    const struct trl_served_file *source;
    uint64_t offset, size; /* in its file; never empty */
};

/* An output file: its head, then its extents end to end. */
struct trl_part {
    const char *name;
    const char *head;
    size_t head_size;
    char *built; /* `head`, if it is not a source's */
    struct trl_file_extent *extents;
    size_t extent_count;
    uint64_t data_size;
    uint64_t kept; /* the first of those bytes, which the destination has already */
};

struct trl_layout {
    struct trl_part *parts;
    size_t count;
    size_t weight_count;     /* the first parts are the model's own weights, with an index last */
    struct trl_chars *names; /* of the selected tensors, sorted */
    uint64_t tensors, bytes;
    bool subset;                   /* --only has left some tensor out */
    struct trl_name_list left_out; /* served files that will not arrive */
};

/* With `merge`, every tensor goes into one part, and there is no other. Free the layout even if
 * this fails. */
int trl_layout_make(struct trl_layout *layout, const struct trl_file_catalog *catalog,
                    const struct trl_options *options, bool merge);
void trl_layout_free(struct trl_layout *layout);
bool trl_layout_has(const struct trl_layout *layout, struct trl_chars name);
