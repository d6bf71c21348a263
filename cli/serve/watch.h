/* SPDX-License-Identifier: Apache-2.0 */
/* Notices writes to a model's open files, and tells them from a new owner, mode or name. */
#pragma once

#include "model/folder.h"

struct trl_file_watch {
    int fd; /* inotify's */
    struct trl_watched_file *files;
};

/* Close the watch whether or not this succeeds. One that is zeroed may be closed too. */
int trl_file_watch_open(struct trl_file_watch *watch, const struct trl_model *model);
void trl_file_watch_close(struct trl_file_watch *watch);
/* Fails if a file's bytes may have changed since it was opened. */
int trl_file_watch_check(struct trl_file_watch *watch, const struct trl_model *model);
