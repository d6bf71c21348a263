/* SPDX-License-Identifier: Apache-2.0 */
/* The exchange between `serve` and `pull`, which tensorrail.weights speaks too. See docs/cli.md. */
#pragma once

#include <tensorrail/rpc.h>

#include "model/folder.h"
#include "session.h"

#define TRL_MODEL_METHOD "tensorrail.model"

extern const struct trl_service trl_model_service;

/* A stretch of a file that one ticket reads. */
struct trl_file_piece {
    uint64_t begin, end; /* in the file */
    uint64_t offset;     /* in the grant */
    struct trl_ticket ticket;
};

struct trl_manifest_file {
    const char *name;
    bool is_index;
    uint64_t size;
    struct trl_file_piece *pieces; /* end to end */
    size_t piece_count;
};

struct trl_manifest {
    bool folder;
    struct trl_manifest_file *files;
    size_t count;
    json_int_t model_version;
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

/* The client's side. */
struct trl_model_client {
    struct trl_talk talk; /* on its channel, a command that serves no model says so */
    trl_rpc *rpc;
};

/* `client` has its timeout. Close it whether or not this succeeds. */
int trl_model_client_open(struct trl_model_client *client, trl_node *node, const char *address);
void trl_model_client_close(struct trl_model_client *client);
/* `name` may be NULL. Every file name is safe to create. Free the manifest even if this fails. */
int trl_manifest_fetch(const struct trl_model_client *client, const char *name,
                       struct trl_manifest *manifest);
void trl_manifest_free(struct trl_manifest *manifest);
/* The piece that holds this byte of the file. */
const struct trl_file_piece *trl_manifest_piece(const struct trl_manifest_file *file,
                                                uint64_t offset);
/* Succeeds if everything that has been read so far came from the model as it was offered. */
int trl_manifest_confirm(const struct trl_model_client *client);
