/* SPDX-License-Identifier: Apache-2.0 */
/* `pull --share`: one read into memory that other pullers read in turn. */
#pragma once

#include "pull/layout.h"
#include "pull/output.h"
#include "pull/progress.h"

struct trl_sharing {
    struct trl_shared_part *parts;
    size_t part_count;
    struct trl_slice *slices;
    size_t slice_count;
};

/* Reads every part into the output's files or, if `output` is NULL, into the device's memory. They
 * are lent until the pull is confirmed. Close the share after that, however this ends. */
int trl_sharing_read(struct trl_sharing *share, struct trl_server *server,
                     const struct trl_layout *layout, struct trl_output *output, const char *device,
                     struct trl_progress_bar *progress);
void trl_sharing_close(struct trl_sharing *share);
