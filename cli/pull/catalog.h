/* SPDX-License-Identifier: Apache-2.0 */
/* The files that a server offers. A publisher's tensors count as one safetensors file. */
#pragma once

#include "model/folder.h"
#include "pull/server.h"

/* A range of a file that is one weight of the model exchange. */
struct trl_weight_span {
    uint64_t begin, end;
    uint64_t weight;
};

struct trl_served_file {
    const char *name; /* safe to create */
    bool is_index;
    uint64_t size;
    struct trl_weight_span *spans; /* in order; none is empty */
    size_t span_count;
    /* Only the model's own weights have these. */
    char *head; /* a safetensors file up to its data, or a whole index */
    uint64_t head_size;
    struct trl_header header; /* of a safetensors file */
    struct trl_index index;   /* of an index */
};

struct trl_file_catalog {
    struct trl_served_file *sources;
    size_t count;
    size_t weight_count; /* the first are the model's weights: one, or an index and its shards */
    bool folder;
    uint64_t version, bytes;
    json_t *about; /* how the server describes its files and memory, or NULL */
};

struct trl_ring_reader;

/* It points into the pull. Free it whether or not this succeeds. */
int trl_file_catalog_make(struct trl_file_catalog *catalog, trl_pull *pull);
/* Reads and checks the headers and the index of the model's own weights. */
int trl_file_catalog_read_heads(struct trl_file_catalog *catalog, struct trl_ring_reader *reader);
void trl_file_catalog_free(struct trl_file_catalog *catalog);
