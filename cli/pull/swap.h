/* SPDX-License-Identifier: Apache-2.0 */
/* Replaces several files of a folder in one step. These return 0, or -1 with errno set. */
#pragma once

#include <stddef.h>

/* Tidies up after a process that was killed in a swap. */
int trl_swap_finish(const char *folder);
/* Each of `names` becomes the file of that name in the subfolder `staging`, or is
 * removed if there is none. No other process may swap in this folder meanwhile. */
int trl_swap(const char *folder, const char *staging, const char *const *names, size_t count);
/* Makes the folders that lead from `folder` to `name`. It follows no link, since the name is a
 * server's. */
int trl_make_parents(const char *folder, const char *name);
/* Fails if that would, because of a link or a file on the way. It makes nothing. */
int trl_check_parents(const char *folder, const char *name);
