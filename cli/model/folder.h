/* SPDX-License-Identifier: Apache-2.0 */
/* Finds and checks the weights of a model on disk. */
#pragma once

#include <sys/stat.h>

#include <jansson.h>

#include "model/names.h"
#include "model/safetensors.h"

#define TRL_MODEL_SHARDS_MAX 4096
#define TRL_MODEL_FILES_MAX 8192

struct trl_model_file {
    char *name; /* within the model */
    char *path;
    bool is_index;
    bool copied; /* it is small and often edited, so it is served from a copy */
    int fd;
    uint64_t size;
    struct stat stat; /* from before anything was read */
    char *json;       /* what `header` or `index` points into */
    struct trl_header header;
    struct trl_index index;
};

struct trl_model {
    bool folder;
    struct trl_model_file *files;
    size_t count;
    size_t weight_count; /* the first files are its own weights: one, or an index and its shards */
    uint64_t tensors, tensor_bytes, file_bytes;
};

/* What trl_model_open returns for a folder besides 0 and -1. Each leaves a message too. */
enum {
    TRL_MODEL_NONE = 1, /* it holds no weights */
    TRL_MODEL_UNCLEAR   /* it holds several models, or only other formats */
};

/* `path` is a safetensors file, an index or a folder. Close the model even if this fails. */
int trl_model_open(const char *path, struct trl_model *model);
void trl_model_close(struct trl_model *model);
/* Opens one more file. `prefix` is "" or ends in a slash. The result is valid until the next call.
 * A failure leaves the model as it was. */
struct trl_model_file *trl_model_add(struct trl_model *model, struct trl_chars prefix,
                                     struct trl_chars name);
/* Frees what was parsed of the files. */
void trl_model_drop_headers(struct trl_model *model);
/* A JSON file of the folder, or NULL. */
json_t *trl_model_json(const char *folder, const char *name);
/* Whether the folder's config.json names the file to load, which transformers then obeys. */
bool trl_model_configured(const char *folder, char name[TRL_FILE_NAME_MAX + 1]);
/* Whether that index of the folder names this file among others. */
bool trl_model_is_shard(const char *folder, const char *index_name, const char *name);

int trl_model_read(const struct trl_model_file *file, uint64_t offset, void *to, uint64_t size);
/* These fill in the file's `header` or `index`. */
int trl_model_read_header(struct trl_model_file *file);
int trl_model_read_index(struct trl_model_file *file);
/* Closes it and frees what was parsed, but not its path. */
void trl_model_file_close(struct trl_model_file *file);
