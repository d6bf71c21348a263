/* SPDX-License-Identifier: Apache-2.0 */
/* What a file's name says about its part in a model. Names are relative to the model's folder. */
#pragma once

#include "command.h"

#define TRL_MODEL_SINGLE "model.safetensors"
#define TRL_MODEL_INDEX "model.safetensors.index.json"
/* `pull` keeps its own state under names that begin like this. */
#define TRL_RESERVED_PREFIX ".tensorrail-"

const char *trl_name_leaf(const char *name);
bool trl_name_is_hidden(const char *name);
bool trl_name_is_reserved(const char *name);
bool trl_name_is_index(const char *name);
/* A safetensors file or an index. */
bool trl_name_is_safetensors(const char *name);
/* The same, or weights in another format that holds no code. */
bool trl_name_is_weights(const char *name);
/* A config, or part of a tokenizer, chat template or preprocessor. */
bool trl_name_is_config(const char *name);
/* For such a file, the one beside it that it is always saved with; or NULL. */
const char *trl_name_saved_with(const char *name);
/* Whether some --include matches, as a shell's glob would. It marks those that do in `used`. */
bool trl_name_is_included(const struct trl_options *options, const char *name, bool *used);
/* Whether some --include could match a file under this folder. */
bool trl_name_leads_to_included(const struct trl_options *options, const char *folder);

#define TRL_LISTED_MAX 20

/* Names for a message: "a, b and 3 more". */
struct trl_name_list {
    size_t count;
    char names[TRL_LISTED_MAX][128];
};

void trl_name_list_add(struct trl_name_list *list, const char *name, const char *suffix);
/* Valid until the next call. */
const char *trl_name_list_text(const struct trl_name_list *list);
