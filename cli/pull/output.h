/* SPDX-License-Identifier: Apache-2.0 */
/* Files that appear under their names only when all of them are complete. */
#pragma once

#include "pull/partial.h"

struct trl_output_file {
    char *name; /* relative, and safe */
    uint64_t size;
    int fd;          /* of the new file; before that is staged, of an old one of this size, or -1 */
    bool right;      /* the old one has the right bytes, and stays */
    int mode;        /* of the old one, or -1 */
    uint64_t filled; /* an earlier pull may have written this many of its first bytes */
};

struct trl_output {
    char shown[PATH_MAX];  /* the destination, for people */
    char parent[PATH_MAX]; /* an existing folder, in which everything happens */
    char leaf[PATH_MAX];   /* the destination's name in it */
    enum {
        TRL_OUTPUT_FILE,       /* one file, called `leaf` */
        TRL_OUTPUT_NEW_FOLDER, /* a folder called `leaf` */
        TRL_OUTPUT_INTO        /* files that join those already in `parent` */
    } kind;
    bool exists;
    int parent_fd;
    struct trl_partial partial;
    bool broken; /* the disk has refused something */
    struct trl_output_file *files;
    size_t count;
};

/* Waits until no other pull is writing to `path`. */
int trl_output_open(struct trl_output *output, const char *path);
/* Decides what the path means for a source that is, or is not, a folder. */
int trl_output_choose(struct trl_output *output, bool from_folder);
/* Lists the next file, and opens the old one if that could be right. */
int trl_output_add(struct trl_output *output, const char *name, uint64_t size);
/* Makes or reopens each file that is not right, and reserves its space. */
int trl_output_stage(struct trl_output *output);
/* Stages one more, as a copy of the old file `original`. */
int trl_output_add_copy(struct trl_output *output, const char *name, const char *original);
int trl_output_write(struct trl_output *output, size_t index, uint64_t offset, const void *bytes,
                     uint64_t size);
/* Waits until the disk has everything. */
int trl_output_sync(struct trl_output *output);
/* In one step, gives the files their names and removes `leftovers`. */
int trl_output_commit(struct trl_output *output, char *const *leftovers, size_t count);
/* Removes what was not committed, unless the next pull is to have it. Follows trl_output_open. */
void trl_output_close(struct trl_output *output, bool keep);
/* Sets the message for an errno from the destination's disk. Returns -1. */
int trl_output_failed(struct trl_output *output, int error);
