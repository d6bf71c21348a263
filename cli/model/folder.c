/* SPDX-License-Identifier: Apache-2.0 */
/* Finds a model's files on disk, and checks them against its index. */
#include "model/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int trl_model_read(const struct trl_model_file *file, uint64_t offset, void *to, uint64_t size)
{
    for (uint64_t done = 0; done < size;) {
        ssize_t got = pread(file->fd, (char *)to + done, size - done, (off_t)(offset + done));
        if (got <= 0)
            return trl_cli_fail("cannot read %s: %s", file->path,
                                got ? strerror(errno) : "it was truncated meanwhile");
        done += (uint64_t)got;
    }
    return 0;
}

int trl_model_read_header(struct trl_model_file *file)
{
    char first[TRL_SNIFF_SIZE];
    uint64_t size = file->size, some = trl_cli_min(size, sizeof(first)), length;
    if (trl_model_read(file, 0, first, some))
        return -1;
    if (trl_header_length(first, some, size, &length))
        return trl_cli_fail("%s %s", file->path, trl_cli_error());
    char *json = file->json = trl_cli_alloc(length, 1);
    if (!json || trl_model_read(file, TRL_HEADER_PREFIX, json, length))
        return -1;
    if (trl_header_parse((struct trl_chars){json, length}, size - TRL_HEADER_PREFIX - length,
                         &file->header))
        return trl_cli_fail("%s is damaged: %s; download or export it again", file->path,
                            trl_cli_error());
    return 0;
}

int trl_model_read_index(struct trl_model_file *file)
{
    uint64_t size = file->size;
    if (size > TRL_HEADER_MAX)
        return trl_cli_fail("%s is over %d bytes, which is the limit for an index", file->path,
                            TRL_HEADER_MAX);
    char *json = file->json = trl_cli_alloc(size + 1, 1);
    if (!json || trl_model_read(file, 0, json, size))
        return -1;
    if (!trl_index_parse((struct trl_chars){json, size}, &file->index))
        return 0;
    bool absent = !size || !strncmp(json, "version ", 8);
    const char *other = absent ? trl_sniff(json, size) : NULL;
    return other ? trl_cli_fail("%s %s", file->path, other)
                 : trl_cli_fail("%s is not a valid index: %s; download or save it again",
                                file->path, trl_cli_error());
}

static void drop_header(struct trl_model_file *file)
{
    trl_header_free(&file->header);
    trl_index_free(&file->index);
    free(file->json);
    file->json = NULL;
}

void trl_model_file_close(struct trl_model_file *file)
{
    drop_header(file);
    if (file->fd >= 0)
        close(file->fd);
}

static int open_file(struct trl_model_file *file)
{
    struct stat link;
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang */
    int error = file->fd < 0 || fstat(file->fd, &file->stat) ? errno : 0;
    if (error == ENOENT && !lstat(file->path, &link))
        return trl_cli_fail("%s is a link to a file that is missing; download the model again",
                            file->path);
    if (error)
        return trl_cli_fail("cannot open %s: %s", file->path, strerror(error));
    if (!S_ISREG(file->stat.st_mode))
        return trl_cli_fail("%s is not a regular file; save the model to one", file->path);
    file->size = (uint64_t)file->stat.st_size;
    return 0;
}

struct trl_model_file *trl_model_add(struct trl_model *model, struct trl_chars prefix,
                                     struct trl_chars name)
{
    struct trl_model_file *files = trl_cli_grow(model->files, model->count, sizeof(*files));
    if (!files)
        return NULL;
    model->files = files;
    char *path = trl_cli_alloc(prefix.size + name.size + 1, 1);
    if (!path)
        return NULL;
    memcpy(path, prefix.at, prefix.size);
    memcpy(path + prefix.size, name.at, name.size);
    struct trl_model_file *file = &files[model->count];
    *file = (struct trl_model_file){.path = path, .name = path + prefix.size};
    if (open_file(file)) {
        trl_model_file_close(file);
        free(path);
        return NULL;
    }
    model->count++;
    model->file_bytes += file->size;
    return file;
}

static void note_new_dtype(const struct trl_model_file *file, const struct trl_header *header)
{
    for (size_t i = 0; i < header->count; i++) {
        if (!header->tensors[i].bits) {
            trl_cli_note("%s has the unknown dtype %.*s, which is served as it is", file->path,
                         TEXT_ARGS(header->tensors[i].dtype.raw));
            return;
        }
    }
}

/* `claims` are the index's entries for this file. */
static int check_shard(struct trl_model *model, struct trl_model_file *file,
                       const struct trl_pair *claims, size_t claim_count)
{
    const struct trl_header *header = &file->header;
    if (trl_model_read_header(file))
        return -1;
    for (size_t i = 0; i < claim_count; i++)
        if (!trl_names_find(header->tensors, header->count, sizeof(*header->tensors),
                            claims[i].key.text))
            return trl_cli_fail("%s lacks tensor %.*s, which the index puts there; download the "
                                "shards and the index of one revision",
                                file->path, TEXT_ARGS(claims[i].key.raw));
    note_new_dtype(file, header);
    model->tensors += header->count;
    for (size_t i = 0; i < header->count; i++)
        model->tensor_bytes += header->tensors[i].end - header->tensors[i].begin;
    return 0;
}

static int by_file(const void *left, const void *right)
{
    const struct trl_pair *a = left, *b = right;
    int order = trl_chars_compare(a->value.text, b->value.text);
    return order ? order : trl_chars_compare(a->key.text, b->key.text);
}

static int add_shards(struct trl_model *model, struct trl_chars prefix, struct trl_index *index)
{
    const char *path = model->files[0].path;
    struct trl_pair *weights = index->weights;
    for (size_t i = 0; i < index->count; i++) {
        if (!trl_file_name_is_safe(weights[i].value.text))
            return trl_cli_fail("%s names %.*s, which is outside its folder or is no file name; "
                                "put each shard in the folder, or a link to it",
                                path, TEXT_ARGS(weights[i].value.raw));
    }
    qsort(weights, index->count, sizeof(*weights), by_file);
    for (size_t first = 0, next = 0; first < index->count; first = next) {
        struct trl_chars name = weights[first].value.text;
        while (next < index->count && !trl_chars_compare(name, weights[next].value.text))
            next++;
        if (model->count > TRL_MODEL_SHARDS_MAX)
            return trl_cli_fail("%s names more than %d shards, which is the limit; save the model "
                                "in larger ones",
                                path, TRL_MODEL_SHARDS_MAX);
        struct trl_model_file *file = trl_model_add(model, prefix, name);
        if (!file)
            return trl_cli_fail("%s (the index names this shard)", trl_cli_error());
        if (check_shard(model, file, &weights[first], next - first))
            return -1;
    }
    trl_names_dedup(weights, index->count, sizeof(*weights)); /* sorts by tensor again */
    return 0;
}

static int open_index(struct trl_model *model, struct trl_chars prefix, struct trl_model_file *file)
{
    model->folder = file->is_index = true;
    if (trl_model_read_index(file))
        return -1;
    struct trl_index index = file->index; /* `file` moves as the shards are added */
    return add_shards(model, prefix, &index);
}

/* The files' names begin at `name`, which points into `path`. An index names its neighbours. */
static int open_entry(struct trl_model *model, const char *path, const char *name)
{
    bool is_index = trl_name_is_index(name);
    if (is_index)
        name = trl_name_leaf(name);
    struct trl_chars prefix = {path, (size_t)(name - path)};
    struct trl_model_file *file =
        trl_model_add(model, prefix, (struct trl_chars){name, strlen(name)});
    if (!file || (is_index ? open_index(model, prefix, file) : check_shard(model, file, NULL, 0)))
        return -1;
    model->weight_count = model->count;
    return 0;
}

json_t *trl_model_json(const char *folder, const char *name)
{
    char path[PATH_MAX + NAME_MAX + 2];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    struct trl_model_file file = {.path = path};
    json_t *json = open_file(&file) ? NULL : json_loadfd(file.fd, JSON_DECODE_INT_AS_REAL, NULL);
    trl_model_file_close(&file);
    return json;
}

bool trl_model_configured(const char *folder, char name[TRL_FILE_NAME_MAX + 1])
{
    json_t *config = trl_model_json(folder, "config.json");
    const json_t *value = json_object_get(config, "transformers_weights");
    bool found = json_is_string(value);
    const char *text = found ? json_string_value(value) : "";
    snprintf(name, TRL_FILE_NAME_MAX + 1, "%s", strncmp(text, "./", 2) ? text : text + 2);
    json_decref(config);
    return found;
}

bool trl_model_is_shard(const char *folder, const char *index_name, const char *name)
{
    char path[PATH_MAX + TRL_FILE_NAME_MAX + 32];
    snprintf(path, sizeof(path), "%s/%s", folder, index_name);
    struct trl_model_file file = {.path = path};
    size_t named = 0;
    bool valid = !open_file(&file) && !trl_model_read_index(&file);
    for (size_t i = 0; valid && i < file.index.count; i++)
        named += trl_chars_is(file.index.weights[i].value.text, name);
    bool is_shard = named && named < file.index.count;
    trl_model_file_close(&file);
    return is_shard;
}

/* What a folder may hold, best first. The first two are in the order of from_pretrained. */
static const char *const patterns[] = {
    TRL_MODEL_SINGLE,
    TRL_MODEL_INDEX,
    "*.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "*.safetensors.index.*.json",
    "*.safetensors",
    "*.@(bin|pt|pth|ckpt|gguf|h5|onnx|npz)",
};

/* Finds the entries that match the best pattern. `names` gets the first two in sorted order. */
static int survey_folder(const char *path, char names[2][NAME_MAX + 1], size_t *best)
{
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, alphasort), found = 0;
    if (count < 0)
        return trl_cli_fail("cannot list %s: %s", path, strerror(errno));
    for (size_t pattern = 0; !found && pattern < COUNT(patterns); pattern++) {
        *best = pattern;
        for (int i = 0; i < count && found < 2; i++)
            if (!fnmatch(patterns[pattern], entries[i]->d_name, FNM_PERIOD | FNM_EXTMATCH))
                snprintf(names[found++], NAME_MAX + 1, "%s", entries[i]->d_name);
    }
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return found;
}

static int open_inside(struct trl_model *model, const char *path, const char *name)
{
    char *entry;
    if (asprintf(&entry, "%s%s%s", path, trl_cli_ends_with(path, "/") ? "" : "/", name) < 0)
        return trl_cli_fail("out of memory for a path");
    model->folder = true;
    int status = open_entry(model, entry, entry + strlen(entry) - strlen(name));
    free(entry);
    return status;
}

static int open_configured(struct trl_model *model, const char *path, const char *name)
{
    int status = trl_file_name_is_safe((struct trl_chars){name, strlen(name)})
                     ? open_inside(model, path, name)
                     : trl_cli_fail("%s is outside the folder %s, or is no file name", name, path);
    return status
               ? trl_cli_fail("%s (config.json names it in transformers_weights)", trl_cli_error())
               : 0;
}

static int open_folder(struct trl_model *model, const char *path)
{
    char names[2][NAME_MAX + 1], configured[TRL_FILE_NAME_MAX + 1];
    if (trl_model_configured(path, configured))
        return open_configured(model, path, configured);
    size_t best = 0;
    int found = survey_folder(path, names, &best);
    if (found < 0)
        return -1;
    if (!found) {
        trl_cli_set_error("%s holds no .safetensors file; give the folder that does (in a Hugging "
                          "Face cache, snapshots/REVISION)",
                          path);
        return TRL_MODEL_NONE;
    }
    if (best == COUNT(patterns) - 1) {
        trl_cli_set_error("%s holds no .safetensors file, only other formats such as %s; download "
                          "the model's safetensors release, or add such files with --include GLOB",
                          path, names[0]);
        return TRL_MODEL_UNCLEAR;
    }
    if (!fnmatch("*[0-9]-of-!(*(0)1.*)", names[0], FNM_EXTMATCH)) /* of more than one */
        return trl_cli_fail("%s holds shards such as %s, but no " TRL_MODEL_INDEX
                            "; download the index too",
                            path, names[0]);
    if (found > 1) {
        trl_cli_set_error("%s holds several models, such as %s and %s, and no index of them; give "
                          "the path of one, or choose with --include GLOB",
                          path, names[0], names[1]);
        return TRL_MODEL_UNCLEAR;
    }
    if (trl_model_is_shard(path, TRL_MODEL_INDEX, names[0]))
        return open_inside(model, path, TRL_MODEL_INDEX);
    char index[PATH_MAX + 32];
    snprintf(index, sizeof(index), "%s/" TRL_MODEL_INDEX, path);
    if (!strcmp(names[0], TRL_MODEL_SINGLE) && !access(index, F_OK))
        trl_cli_note("taking " TRL_MODEL_SINGLE ", as from_pretrained does; for the shards, give "
                     "the path of " TRL_MODEL_INDEX);
    return open_inside(model, path, names[0]);
}

int trl_model_open(const char *path, struct trl_model *model)
{
    struct stat about;
    *model = (struct trl_model){0};
    if (!stat(path, &about) && S_ISDIR(about.st_mode))
        return open_folder(model, path);
    return open_entry(model, path, trl_name_leaf(path));
}

void trl_model_drop_headers(struct trl_model *model)
{
    for (size_t i = 0; i < model->count; i++)
        drop_header(&model->files[i]);
}

void trl_model_close(struct trl_model *model)
{
    for (size_t i = 0; i < model->count; i++) {
        trl_model_file_close(&model->files[i]);
        free(model->files[i].path);
    }
    free(model->files);
    *model = (struct trl_model){0};
}
