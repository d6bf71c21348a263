/* SPDX-License-Identifier: Apache-2.0 */
/* The hidden folder that holds a pull's files until they are complete, and outlasts an interrupt.
 * Unless they say otherwise, these return 0, or -1 with errno set. */
#pragma once

#include <limits.h>

#include "base.h"

#define TRL_PARTIAL_NAME_MAX (NAME_MAX + 16)

struct trl_partial {
    const char *parent;
    char path[PATH_MAX + TRL_PARTIAL_NAME_MAX];
    char files[TRL_PARTIAL_NAME_MAX]; /* its subfolder for the files, from `parent` */
    int lock;                         /* or -1 */
    bool inherited;                   /* an earlier pull left files in it */
    bool foreign;                     /* it is of another version, or another user's */
};

/* Makes or adopts the one for the destination `leaf` in `parent`, or for `parent` itself if that is
 * "". It waits while another pull has it. If it is `foreign`, the failure leaves a message. */
int trl_partial_open(struct trl_partial *partial, const char *parent, const char *leaf);
/* Follows any trl_partial_open. */
void trl_partial_close(struct trl_partial *partial, bool keep);
/* Removes all but the plain files that `wanted` accepts. */
int trl_partial_prune(struct trl_partial *partial, bool (*wanted)(void *user, const char *name),
                      void *user);
/* Opens or makes one of its files, and returns the descriptor. */
int trl_partial_file(const struct trl_partial *partial, const char *name);
