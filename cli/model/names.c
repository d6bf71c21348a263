/* SPDX-License-Identifier: Apache-2.0 */
/* The names under which transformers, diffusers, PEFT and sentence-transformers save a model. */
#include "model/names.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define AS_A_SHELL (FNM_PATHNAME | FNM_PERIOD)

/* Each is spelt out, since *.json would also expose credentials.json and trainer_state.json. */
static const struct {
    const char *pattern, *saved_with;
} configs[] = {
    {"@(generation|quant|quantize|quantization|hf_quant)_config.json", "config.json"},
    {"@(tokenizer|special_tokens_map|added_tokens|vocab|chat_template).json",
     "tokenizer_config.json"},
    {"@(vocab.txt|merges.txt|bpe.codes|chat_template.jinja|*.tiktoken|@(source|target).spm)",
     "tokenizer_config.json"},
    {"@(tokenizer|tiktoken|spiece|spm|spm_char|sentencepiece?(.bpe)).model",
     "tokenizer_config.json"},
    {"@(config|params|tekken|normalizer|entity_vocab|target_vocab|vocab-@(src|tgt)).json", NULL},
    {"tokenizer.model.v+([0-9a-z])", NULL},
    {"@(?(audio_)tokenizer|?(video_)preprocessor|processor|adapter|open_clip)_config.json", NULL},
    {"@(?(modular_)model_index|scheduler_config).json", NULL},
    {"@(modules|config_sentence_transformers|sentence_*_config|router_config).json", NULL},
};

static bool matches(const char *pattern, const char *name)
{
    return !fnmatch(pattern, name, FNM_EXTMATCH);
}

const char *trl_name_leaf(const char *name)
{
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

bool trl_name_is_hidden(const char *name)
{
    return *name == '.' || strstr(name, "/.");
}

bool trl_name_is_reserved(const char *name)
{
    return !fnmatch("?(*/)" TRL_RESERVED_PREFIX "*", name, FNM_EXTMATCH | FNM_CASEFOLD);
}

/* A variant's index is named like model.safetensors.index.fp16.json. */
bool trl_name_is_index(const char *name)
{
    return matches("*.index*.json", trl_name_leaf(name));
}

bool trl_name_is_safetensors(const char *name)
{
    return trl_cli_ends_with(name, ".safetensors") || trl_name_is_index(name);
}

bool trl_name_is_weights(const char *name)
{
    return trl_name_is_safetensors(name) || matches("*.@(gguf|onnx?([._]data))", name);
}

static size_t find_config(const char *name)
{
    size_t row = 0;
    while (row < COUNT(configs) && !matches(configs[row].pattern, trl_name_leaf(name)))
        row++;
    return row;
}

bool trl_name_is_config(const char *name)
{
    return find_config(name) < COUNT(configs) ||
           matches("?(*/)additional_chat_templates/*.jinja", name);
}

const char *trl_name_saved_with(const char *name)
{
    size_t row = find_config(name);
    return row < COUNT(configs) ? configs[row].saved_with : NULL;
}

bool trl_name_is_included(const struct trl_options *options, const char *name, bool *used)
{
    bool included = false;
    for (size_t i = 0; i < options->include_count; i++)
        if (!strcmp(options->includes[i], name) || !fnmatch(options->includes[i], name, AS_A_SHELL))
            included = used[i] = true;
    return included;
}

bool trl_name_leads_to_included(const struct trl_options *options, const char *folder)
{
    for (size_t i = 0; i < options->include_count; i++) {
        const char *glob = options->includes[i];
        for (const char *slash = glob; (slash = strchr(slash, '/')); slash++) {
            char lead[PATH_MAX];
            snprintf(lead, sizeof(lead), "%.*s", (int)(slash - glob), glob);
            if (!strcmp(lead, folder) || !fnmatch(lead, folder, AS_A_SHELL))
                return true;
        }
    }
    return false;
}

void trl_name_list_add(struct trl_name_list *list, const char *name, const char *suffix)
{
    if (list->count < TRL_LISTED_MAX)
        snprintf(list->names[list->count], sizeof(*list->names), "%.120s%.4s", name, suffix);
    list->count++;
}

const char *trl_name_list_text(const struct trl_name_list *list)
{
    static char text[sizeof(list->names) + 128];
    char *end = stpcpy(text, "");
    for (size_t i = 0; i < trl_cli_min(list->count, TRL_LISTED_MAX); i++)
        end = stpcpy(stpcpy(end, i ? ", " : ""), list->names[i]);
    if (list->count > TRL_LISTED_MAX)
        snprintf(end, 64, " and %zu more", list->count - TRL_LISTED_MAX);
    return text;
}
