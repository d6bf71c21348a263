/* SPDX-License-Identifier: Apache-2.0 */
/* A progress bar on stderr, if that is a terminal. */
#pragma once

#include "base.h"

struct trl_progress {
    bool shown;
    uint64_t total;
    int64_t started, drawn;
};

void trl_progress_start(struct trl_progress *progress, uint64_t total);
void trl_progress_show(struct trl_progress *progress, uint64_t done);
void trl_progress_clear(struct trl_progress *progress);
