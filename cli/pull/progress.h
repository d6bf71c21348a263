/* SPDX-License-Identifier: Apache-2.0 */
/* A progress bar on stderr, if that is a terminal. */
#pragma once

#include "base.h"

struct trl_progress_bar {
    bool shown;
    uint64_t total;
    int64_t started, drawn;
};

void trl_progress_bar_start(struct trl_progress_bar *progress, uint64_t total);
void trl_progress_bar_show(struct trl_progress_bar *progress, uint64_t done);
void trl_progress_bar_clear(struct trl_progress_bar *progress);
