/* SPDX-License-Identifier: Apache-2.0 */
/* Finds and checks the files of a model on disk. */
#pragma once

#include <sys/stat.h>

#include "base.h"

#define TRL_MODEL_FILES_MAX 4096

struct trl_model_file {
    char *name; /* within the model */
    char *path;
    bool is_index;
    int fd;
    uint64_t size;
    struct stat stat; /* from before anything was read */
};

struct trl_model {
    bool folder;
    struct trl_model_file *files; /* the index, if there is one, comes first */
    size_t count;
    uint64_t tensors, tensor_bytes, file_bytes;
};

/* `path` is a safetensors file, an index or a folder. Close the model even if this fails. */
int trl_model_open(const char *path, struct trl_model *model);
void trl_model_close(struct trl_model *model);
/* Fails if a file's bytes may have changed since it was opened. */
int trl_model_unchanged(struct trl_model *model);
int trl_model_read(const struct trl_model_file *file, uint64_t offset, void *to, uint64_t size);
