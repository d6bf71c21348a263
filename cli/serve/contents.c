/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A model's folder may also hold checkpoints, data and credentials. So a file is served only if its
 * name is one that loaders look for, and a subfolder only if it is a part of the model.
 */
#include "serve/contents.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define PART_DEPTH_MAX 3
#define COPY_MAX (256 * MIB)

/* Subfolders that are parts of a model even if no file says so, such as 1_Pooling. */
#define USUAL_PARTS                                                                                \
    "@(?(query_|document_)?([0-9])[0-9]_[A-Z]*|additional_chat_templates|"                         \
    "@(?(*_)tokenizer|text_encoder)?(_[0-9])|unet|vae|transformer|scheduler)"

struct walk {
    const struct trl_options *options;
    struct trl_model *model;
    struct trl_name_list *left_out;
    char path[PATH_MAX]; /* of the entry in hand */
    size_t root_size;    /* its part before the entry's name in the model */
    bool used[TRL_CLI_GLOBS_MAX];
    bool has_weights; /* in a part, or by --include */
};

/* A folder that the walk has entered. */
struct folder {
    bool is_part; /* the model's own folder counts as one */
    unsigned depth;
    json_t *components, *modules; /* the lists of diffusers and of sentence-transformers */
    bool has_adapter;
};

static const char *name_of(const struct walk *walk)
{
    return walk->path + walk->root_size;
}

/* Whether the entry has been added (with `end` NUL), or a file under it has (with '/'). */
static bool is_added(const struct walk *walk, char end)
{
    size_t size = strlen(name_of(walk));
    for (size_t i = 0; i < walk->model->count; i++) {
        const char *name = walk->model->files[i].name;
        if (!strncmp(name, name_of(walk), size) && name[size] == end)
            return true;
    }
    return false;
}

static int check_room(const struct walk *walk, size_t more)
{
    if (walk->model->count + more <= TRL_MODEL_FILES_MAX)
        return 0;
    return trl_cli_fail("%s has over %d files to serve, which is the limit; serve its subfolders "
                        "one at a time, or narrow --include",
                        walk->options->operand, TRL_MODEL_FILES_MAX);
}

static int add_file(struct walk *walk)
{
    struct trl_chars name = {name_of(walk), strlen(name_of(walk))};
    if (!trl_file_name_is_safe(name) || trl_name_is_reserved(name.at))
        return trl_cli_fail("%s has a name that `pull` refuses; rename it", walk->path);
    struct trl_model_file *file =
        trl_model_add(walk->model, (struct trl_chars){walk->path, walk->root_size}, name);
    if (!file)
        return -1;
    file->copied = trl_name_is_config(file->name) && file->size <= COPY_MAX;
    return 0;
}

/* The files move to the whole model, under longer names. */
static int adopt(struct walk *walk, struct trl_model *part)
{
    struct trl_model *model = walk->model;
    if (check_room(walk, part->count))
        return -1;
    trl_model_drop_headers(part);
    while (part->count) {
        struct trl_model_file *files = trl_cli_grow(model->files, model->count, sizeof(*files));
        if (!files)
            return -1;
        model->files = files;
        struct trl_model_file *file = &files[model->count++];
        *file = part->files[--part->count];
        file->name = file->path + walk->root_size;
        model->file_bytes += file->size;
    }
    walk->has_weights = true;
    return 0;
}

static int add_weights(struct walk *walk)
{
    struct trl_model part;
    int status = trl_model_open(walk->path, &part);
    if (!status)
        status = adopt(walk, &part);
    else if (status == TRL_MODEL_UNCLEAR)
        trl_cli_note("%s", trl_cli_error());
    trl_model_close(&part);
    return status < 0 ? -1 : 0;
}

static bool is_part_of(const struct folder *folder, const char *leaf)
{
    if (!folder->is_part || folder->depth == PART_DEPTH_MAX || *leaf == '.')
        return false;
    for (size_t i = 0; i < json_array_size(folder->modules); i++) {
        const json_t *path = json_object_get(json_array_get(folder->modules, i), "path");
        if (json_is_string(path) && !strcmp(json_string_value(path), leaf))
            return true;
    }
    /* A component is [library, class], or [null, null] if the pipeline does without it. */
    return json_is_string(json_array_get(json_object_get(folder->components, leaf), 0)) ||
           !fnmatch(USUAL_PARTS, leaf, FNM_EXTMATCH);
}

static int visit_file(struct walk *walk, const struct folder *folder, const char *leaf)
{
    bool included = trl_name_is_included(walk->options, name_of(walk), walk->used);
    bool needed = folder->is_part && *leaf != '.' &&
                  (trl_name_is_config(name_of(walk)) ||
                   (folder->has_adapter && !strcmp(leaf, "adapter_model.safetensors")));
    if (is_added(walk, '\0'))
        return 0;
    if (!included && !needed) {
        trl_name_list_add(walk->left_out, name_of(walk), "");
        return 0;
    }
    walk->has_weights |= included;
    if (check_room(walk, 1))
        return -1;
    int status = add_file(walk);
    if (status && !included)
        trl_cli_note("%s; serving the model without it", trl_cli_error());
    return included ? status : 0;
}

static int enter(struct walk *walk, bool is_part, unsigned depth);

static int visit_folder(struct walk *walk, const struct folder *folder, const char *leaf)
{
    bool has_shards = is_added(walk, '/'), is_part = is_part_of(folder, leaf);
    size_t listed = walk->left_out->count, count = walk->model->count;
    if (is_part && !has_shards && add_weights(walk))
        return -1;
    if ((is_part || has_shards || trl_name_leads_to_included(walk->options, name_of(walk))) &&
        enter(walk, is_part, folder->depth + 1))
        return -1;
    if (!has_shards && walk->model->count == count) {
        walk->left_out->count = listed;
        trl_name_list_add(walk->left_out, name_of(walk), "/");
    }
    return 0;
}

static int visit(struct walk *walk, const struct folder *folder, const char *leaf)
{
    size_t size = strlen(walk->path), start = folder->depth ? size + 1 : walk->root_size;
    if (start + strlen(leaf) >= sizeof(walk->path))
        return trl_cli_fail("%s/%s is too long a path; move the model", walk->path, leaf);
    walk->path[start - 1] = '/';
    stpcpy(walk->path + start, leaf);
    struct stat about;
    int status = !stat(walk->path, &about) && S_ISDIR(about.st_mode)
                     ? visit_folder(walk, folder, leaf)
                     : visit_file(walk, folder, leaf);
    walk->path[size] = '\0';
    return status;
}

static int is_entry(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..") &&
           !trl_name_is_reserved(entry->d_name);
}

/* A loop of links ends too, since parts and globs both have a depth. */
static int enter(struct walk *walk, bool is_part, unsigned depth)
{
    struct dirent **entries;
    int count = scandir(walk->path, &entries, is_entry, alphasort), status = 0;
    if (count < 0)
        return trl_cli_fail("cannot list %s: %s", walk->path, strerror(errno));
    struct folder folder = {is_part, depth, trl_model_json(walk->path, "model_index.json"),
                            trl_model_json(walk->path, "modules.json"), false};
    if (!folder.components)
        folder.components = trl_model_json(walk->path, "modular_model_index.json");
    for (int i = 0; i < count; i++)
        folder.has_adapter |= !strcmp(entries[i]->d_name, "adapter_config.json");
    for (int i = 0; i < count; i++) {
        if (!status)
            status = visit(walk, &folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    json_decref(folder.components);
    json_decref(folder.modules);
    return status;
}

int trl_contents_open(const struct trl_options *options, struct trl_model *model,
                      struct trl_name_list *left_out)
{
    const char *root = options->operand;
    struct stat about;
    bool is_folder = !stat(root, &about) && S_ISDIR(about.st_mode);
    int status = trl_model_open(root, model);
    if (!is_folder && options->include_count)
        return trl_cli_misuse("--include chooses among a folder's files, and %s is no folder",
                              root);
    if (!is_folder || status < 0)
        return status;

    char lack[2 * PATH_MAX];
    snprintf(lack, sizeof(lack), "%s", trl_cli_error());
    struct walk walk = {options, model, left_out,
                        .root_size = strlen(root) + !trl_cli_ends_with(root, "/")};
    snprintf(walk.path, sizeof(walk.path), "%s", root);
    model->folder = true;
    if (enter(&walk, true, 0))
        return -1;
    for (size_t i = 0; i < options->include_count; i++)
        if (!walk.used[i])
            return trl_cli_fail("--include '%s' matches no file of %s; as in a shell, * stops at a "
                                "slash, so a subfolder's files are 'NAME/*'",
                                options->includes[i], root);
    return status && !walk.has_weights ? trl_cli_fail("%s", lack) : 0;
}
