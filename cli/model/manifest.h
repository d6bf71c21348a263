/* SPDX-License-Identifier: Apache-2.0 */
/* The exchange between `serve` and `pull`. docs/cli.md describes it for other implementations. */
#pragma once

#include "model/folder.h"
#include "session.h"

extern const struct trl_service trl_model_service;

struct trl_manifest_file {
    const char *name;
    bool is_index;
    uint64_t size;
    struct trl_ticket ticket; /* reads the whole file */
};

struct trl_manifest {
    bool folder;
    struct trl_manifest_file *files;
    size_t count;
    json_t *json; /* holds the strings */
};

/* The server's side. */
enum trl_model_question {
    TRL_ASK_MANIFEST,
    TRL_ASK_CONFIRM,
    TRL_ASK_REFUSED
};

/* With TRL_ASK_REFUSED, trl_cli_error() says why. */
enum trl_model_question trl_manifest_question(const char *request, size_t size);
/* The answer to TRL_ASK_MANIFEST, to be freed. `grants` has one for each file. */
char *trl_manifest_encode(const struct trl_model *model, trl_grant *const *grants,
                          const char *device, const char *staging);
#define TRL_MANIFEST_CONFIRMED "{\"unchanged\":true}"

/* The client's side. Every file name is safe to create. Free the manifest even if this fails. */
int trl_manifest_fetch(const struct trl_talk *talk, struct trl_manifest *manifest);
void trl_manifest_free(struct trl_manifest *manifest);
/* Succeeds if everything that has been read so far came from the files as first opened. */
int trl_manifest_confirm(const struct trl_talk *talk);
