/* SPDX-License-Identifier: Apache-2.0 */
/* The safetensors header and a sharded model's index, parsed from memory. Nothing here does I/O. */
#pragma once

#include "model/cursor.h"

#define TRL_HEADER_PREFIX 8      /* the header's length, little-endian */
#define TRL_HEADER_MAX 100000000 /* the safetensors library's own limit */
#define TRL_SNIFF_SIZE 512

struct trl_header_entry {
    struct trl_string name;
    struct trl_string dtype;
    struct trl_chars shape; /* as written */
    uint64_t begin, end;    /* in the data, which follows the header */
    unsigned bits;          /* of one element; 0 for a dtype that is newer than this code */
};

struct trl_pair {
    struct trl_string key;
    struct trl_string value;
};

/* It points into the JSON that it was parsed from. */
struct trl_header {
    struct trl_header_entry *tensors; /* sorted by name */
    size_t count;
    struct trl_pair *metadata; /* sorted by key */
    size_t metadata_count;
    bool has_metadata;
    char *spare;
};

/* The length of the JSON, from a file's first bytes: TRL_SNIFF_SIZE of them, or all. If the file is
 * something else, the message says what, and reads on from the file's name. */
int trl_header_length(const void *first, size_t size, uint64_t file_size, uint64_t *length);
/* Accepts what the safetensors library opens or writes, and dtypes that it may add. Free the
 * header whether or not this succeeds. */
int trl_header_parse(struct trl_chars json, uint64_t data_size, struct trl_header *header);
void trl_header_free(struct trl_header *header);
/* Returns the rank of a parsed tensor, and writes as many of its dimensions as fit. */
size_t trl_header_entry_shape(const struct trl_header_entry *tensor, uint64_t *shape,
                              size_t capacity);
/* For qsort, on an array of pointers to tensors. */
int trl_header_entry_by_offset(const void *left, const void *right);

/* What these first bytes are and what to do about it, as "is ...; ...", or NULL. */
const char *trl_sniff(const void *first, size_t size);

struct trl_index {
    struct trl_pair *weights; /* a tensor and its file, less any "./", sorted by tensor */
    size_t count;
    struct trl_pair *metadata; /* the values are any JSON, and only `raw` is set */
    size_t metadata_count;
    char *spare;
};

/* Free the index whether or not this succeeds. */
int trl_index_parse(struct trl_chars json, struct trl_index *index);
void trl_index_free(struct trl_index *index);

#define TRL_FILE_NAME_MAX 1024

/* Whether this is a relative path that stays inside its folder and has no control characters. */
bool trl_file_name_is_safe(struct trl_chars name);
