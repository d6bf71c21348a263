/* SPDX-License-Identifier: Apache-2.0 */
/* A model in memory that peers may read: mapped from its files, or loaded onto a device. */
#pragma once

#include "serve/watch.h"
#include "session.h"

struct trl_store {
    struct trl_model model;
    struct trl_file_watch watch;
    /* One of each for each file; NULL for an empty one. */
    trl_region **regions;
    void **mappings;
    bool loaded;       /* it is a copy, so the files no longer matter */
    bool oversized;    /* too large to keep in memory */
    char staging[512]; /* why some rail cannot read it directly, or "" */
    char fault[1280];  /* why it can no longer be served, or "" */
};

/* `store` has its model. Close it whether or not this succeeds. */
int trl_store_open(struct trl_store *store, trl_node *node, const struct trl_options *options);
void trl_store_close(struct trl_store *store);
/* Fails, now and ever after, if a read may have returned other bytes than the model's. */
int trl_store_check(struct trl_store *store);
/* Unmaps the pages of an oversized model that reads have touched. The page cache keeps them. */
void trl_store_trim(struct trl_store *store);
