/* SPDX-License-Identifier: Apache-2.0 */
/* Works out what a pull would replace or leave over at its destination. */
#include "pull/existing.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "pull/edits.h"

#define SUFFIX ".safetensors"

/* Of one folder: the destination, or a subfolder that gets files. Names are relative to it. */
struct survey {
    struct trl_existing *existing;
    const struct trl_output *output;
    const struct trl_layout *layout;
    char prefix[TRL_FILE_NAME_MAX + 1]; /* "" or "unet/" */
    char folder[PATH_MAX];
    const char *entry; /* the index that arrives, or the one file of weights, or NULL */
    bool subset;
};

struct name {
    char text[2 * TRL_FILE_NAME_MAX + 64];
};

/* The name from the destination. */
static struct name whole(const struct survey *survey, const char *name)
{
    struct name path;
    snprintf(path.text, sizeof(path.text), "%s%.*s", survey->prefix, TRL_FILE_NAME_MAX + 32, name);
    return path;
}

/* The name of a part from this folder, or NULL if it is elsewhere. */
static const char *name_of(const struct survey *survey, size_t part)
{
    const char *name = survey->layout->parts[part].name;
    size_t size = strlen(survey->prefix);
    return strncmp(name, survey->prefix, size) ? NULL : name + size;
}

static bool is_present(const struct survey *survey, const char *name)
{
    struct stat about;
    return !fstatat(survey->output->parent_fd, whole(survey, name).text, &about, 0) &&
           S_ISREG(about.st_mode);
}

static bool is_new(const struct survey *survey, const char *name)
{
    struct name path = whole(survey, name);
    for (size_t i = 0; i < survey->layout->count; i++)
        if (!strcmp(path.text, survey->layout->parts[i].name))
            return true;
    return false;
}

/* Its place among the leftovers, or NULL. */
static char **find_leftover(const struct survey *survey, const char *name)
{
    struct name path = whole(survey, name);
    for (size_t i = 0; i < survey->existing->count; i++)
        if (!strcmp(path.text, survey->existing->leftovers[i]))
            return &survey->existing->leftovers[i];
    return NULL;
}

static struct name from_text(struct trl_chars text)
{
    struct name name;
    snprintf(name.text, sizeof(name.text), "%.*s", (int)text.size, text.at);
    return name;
}

/* A model's name in its other form: model.safetensors for model.safetensors.index.json, and
 * model.fp16.safetensors for model.safetensors.index.fp16.json, or the reverse. */
static struct name other_form(const char *name)
{
    struct name other = {""};
    const char *index = strstr(name, SUFFIX ".index.");
    if (index && trl_cli_ends_with(name, ".json")) {
        const char *variant = index + strlen(SUFFIX ".index");
        snprintf(other.text, sizeof(other.text), "%.*s%.*s" SUFFIX, (int)(index - name), name,
                 (int)(strlen(variant) - strlen(".json")), variant);
    } else if (trl_cli_ends_with(name, SUFFIX)) {
        const char *variant = strchr(name, '.');
        snprintf(other.text, sizeof(other.text), "%.*s" SUFFIX ".index%.*s.json",
                 (int)(variant - name), name, (int)(strlen(variant) - strlen(SUFFIX)), variant);
    }
    return other;
}

static int add_leftover(const struct survey *survey, const char *name)
{
    struct trl_existing *existing = survey->existing;
    if (find_leftover(survey, name) || is_new(survey, name) || !is_present(survey, name))
        return 0;
    char **leftovers = trl_cli_grow(existing->leftovers, existing->count, sizeof(*leftovers));
    if (!leftovers)
        return -1;
    existing->leftovers = leftovers;
    leftovers[existing->count] = strdup(whole(survey, name).text);
    return leftovers[existing->count++] ? 0 : trl_cli_fail("out of memory for a name");
}

/* Opens it for the readers of model/folder.h, which fail if it is absent. */
static struct trl_model_file open_old(const struct survey *survey, const char *name)
{
    struct trl_model_file file = {.path = (char *)name};
    file.fd = openat(survey->output->parent_fd, whole(survey, name).text,
                     O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (!fstat(file.fd, &file.stat))
        file.size = (uint64_t)file.stat.st_size;
    return file;
}

static int check_kept(const struct survey *survey, const struct trl_string *tensor,
                      const char *file_name)
{
    if (!survey->subset || trl_layout_has(survey->layout, tensor->text))
        return 0;
    return trl_cli_fail(
        "--only leaves out %.*s, which would be lost with the old %s; give -o a new "
        "path, or remove the old model first",
        TEXT_ARGS(tensor->raw), file_name);
}

/* vLLM and others load every .safetensors file of a folder that has no index. */
static int add_old_shards(const struct survey *survey, const char *index_name)
{
    struct trl_model_file file = open_old(survey, index_name);
    int status = 0;
    bool valid = !trl_model_read_index(&file);
    for (size_t i = 0; valid && !status && i < file.index.count; i++) {
        struct name name = from_text(file.index.weights[i].value.text);
        status = check_kept(survey, &file.index.weights[i].key, index_name);
        if (!status && !strchr(name.text, '/') && trl_cli_ends_with(name.text, SUFFIX))
            status = add_leftover(survey, name.text);
    }
    trl_model_file_close(&file);
    return status;
}

static void spare(const struct survey *survey, struct trl_chars name)
{
    char **leftover = find_leftover(survey, from_text(name).text);
    if (leftover) {
        free(*leftover);
        *leftover = survey->existing->leftovers[--survey->existing->count];
    }
}

typedef int index_visitor(const struct survey *survey, const struct trl_model_file *file);

/* Calls `visit` for each valid index that stays in the folder, until it returns other than 0. */
static int each_index(const struct survey *survey, index_visitor *visit)
{
    DIR *folder = opendir(survey->folder);
    if (!folder)
        return trl_cli_fail("cannot list %s: %s", survey->folder, strerror(errno));
    int status = 0;
    for (struct dirent *entry; !status && (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (fnmatch("*" SUFFIX ".index*.json", name, 0) || is_new(survey, name) ||
            find_leftover(survey, name))
            continue;
        struct trl_model_file file = open_old(survey, name);
        if (!trl_model_read_index(&file))
            status = visit(survey, &file);
        trl_model_file_close(&file);
    }
    closedir(folder);
    return status;
}

/* A model that stays, such as a variant, may share shards with the one that is replaced. */
static int protect_shards(const struct survey *survey, const struct trl_model_file *file)
{
    const struct trl_index *index = &file->index;
    for (size_t i = 0; i < index->count; i++)
        spare(survey, index->weights[i].value.text);
    for (size_t part = 0; part < survey->layout->count; part++) {
        const char *shard = name_of(survey, part);
        for (size_t i = 0; shard && i < index->count; i++)
            if (trl_chars_is(index->weights[i].value.text, shard) && is_present(survey, shard))
                return trl_cli_fail("the pull would overwrite %s, which belongs to the model of %s "
                                    "in %s; give -o another folder, or remove that model first",
                                    shard, file->path, survey->folder);
    }
    return 0;
}

/* 1 if the one file that arrives has what the index expects of it, and is not a whole model. */
static int is_repaired(const struct survey *survey, const struct trl_model_file *file)
{
    const struct trl_index *index = &file->index;
    bool named = false, complete = true;
    for (size_t i = 0; i < index->count; i++) {
        bool own = trl_chars_is(index->weights[i].value.text, survey->entry);
        bool arrives = trl_layout_has(survey->layout, index->weights[i].key.text);
        if (own && !arrives)
            return 0;
        named |= own;
        complete &= arrives;
    }
    return named && !complete;
}

static int fail_shadowed(const struct survey *survey, const char *old, const char *entry,
                         const char *why)
{
    return trl_cli_fail("%s holds %s, which from_pretrained would load instead of the served %s%s; "
                        "move it away, or give -o another folder or a file's name",
                        survey->folder, old, entry, why);
}

/* A folder that has a model in both forms has two models, and only one of them is replaced. */
static int add_replaced(const struct survey *survey, const char *entry)
{
    struct name other = other_form(entry);
    const char *folder = survey->folder;
    bool single = trl_cli_ends_with(entry, SUFFIX);
    const char *index = single ? other.text : entry, *file = single ? entry : other.text;
    bool both = is_present(survey, index) && is_present(survey, file) &&
                !trl_model_is_shard(folder, index, file);
    if (both && single)
        return 0;
    if (both && !is_new(survey, file))
        return fail_shadowed(survey, file, entry, "");
    return add_leftover(survey, other.text) ? -1 : add_old_shards(survey, index);
}

static int check_preferred(const struct survey *survey, const char *entry)
{
    /* These lie beside a model, and are loaded by name. */
    if (!fnmatch("@(adapter_model.*|model.*.safetensors|model.safetensors.index.*.json)", entry,
                 FNM_EXTMATCH))
        return 0;
    struct name preferred;
    const char *folder = survey->folder;
    bool configured =
        !is_new(survey, "config.json") && trl_model_configured(folder, preferred.text);
    const char *const names[] = {configured ? preferred.text : TRL_MODEL_SINGLE,
                                 configured ? preferred.text : TRL_MODEL_INDEX};
    for (size_t i = 0; i < COUNT(names); i++) {
        if (is_new(survey, names[i]))
            return 0;
        if (is_present(survey, names[i]) && (configured || !find_leftover(survey, names[i])))
            return fail_shadowed(survey, names[i], entry,
                                 configured ? ", as config.json says in transformers_weights" : "");
    }
    return 0;
}

static int check_no_loss(const struct survey *survey, const char *name)
{
    if (!trl_cli_ends_with(name, SUFFIX))
        return 0;
    struct trl_model_file file = open_old(survey, name);
    int status = 0;
    bool valid = !trl_model_read_header(&file);
    for (size_t i = 0; valid && !status && i < file.header.count; i++)
        status = check_kept(survey, &file.header.tensors[i].name, name);
    trl_model_file_close(&file);
    return status;
}

static int survey_weights(const struct survey *survey)
{
    const struct trl_layout *layout = survey->layout;
    size_t arriving = 0;
    for (size_t i = 0; i < layout->count; i++)
        arriving += trl_name_is_safetensors(layout->parts[i].name);
    int repair = arriving == 1 && layout->weight_count ? each_index(survey, is_repaired) : 0;
    if (repair < 0)
        return -1;
    if (!repair && (add_replaced(survey, survey->entry) || each_index(survey, protect_shards) ||
                    check_preferred(survey, survey->entry)))
        return -1;
    for (size_t i = 0; survey->subset && i < layout->weight_count; i++)
        if (check_no_loss(survey, layout->parts[i].name))
            return -1;
    for (size_t i = 0; survey->subset && i < survey->existing->count; i++)
        if (check_no_loss(survey, survey->existing->leftovers[i]))
            return -1;
    return 0;
}

/* An old chat_template.jinja would override the template in a new tokenizer_config.json. */
static int survey_configs(const struct survey *survey)
{
    DIR *folder = opendir(survey->folder);
    if (!folder)
        return trl_cli_fail("cannot list %s: %s", survey->folder, strerror(errno));
    int status = 0;
    for (struct dirent *entry; !status && (entry = readdir(folder));) {
        const char *name = entry->d_name, *lead = trl_name_saved_with(name);
        if (!lead || !is_new(survey, lead) || is_new(survey, name))
            continue;
        if (trl_edits_none(survey->output, whole(survey, name).text))
            status = add_leftover(survey, name);
        else
            trl_name_list_add(&survey->existing->strays, whole(survey, name).text, "");
    }
    closedir(folder);
    return status;
}

/* Finds the entry among the files that are not the model's own weights. Returns false if an earlier
 * part than `first` is in this folder too, so that it has been surveyed. */
static bool find_entry(struct survey *survey, size_t first)
{
    for (size_t i = survey->layout->weight_count; i < survey->layout->count; i++) {
        const char *name = name_of(survey, i);
        if (!name || strchr(name, '/'))
            continue;
        if (i < first)
            return false;
        if (trl_name_is_safetensors(name) &&
            (!survey->entry || (trl_name_is_index(name) && !trl_name_is_index(survey->entry))))
            survey->entry = name;
    }
    return true;
}

/* Surveys the folder of that part. The model's own weights count as being at the top. */
static int survey_folder(struct survey survey, size_t part)
{
    const struct trl_layout *layout = survey.layout;
    const char *name = layout->parts[part].name;
    bool own = part < layout->weight_count;
    snprintf(survey.prefix, sizeof(survey.prefix), "%.*s",
             own ? 0 : (int)(trl_name_leaf(name) - name), name);
    if (snprintf(survey.folder, sizeof(survey.folder), "%s%s%s", survey.output->parent,
                 *survey.prefix ? "/" : "", survey.prefix) >= (int)sizeof(survey.folder))
        return trl_cli_fail("%s is too long a path for %s", survey.output->shown, name);
    if (own) {
        survey.entry = name;
        survey.subset = layout->subset;
        return survey_weights(&survey);
    }
    if (!find_entry(&survey, part) || access(survey.folder, F_OK))
        return 0;
    bool beside_own = !*survey.prefix && layout->weight_count;
    if (survey.entry && !beside_own && survey_weights(&survey))
        return -1;
    return survey_configs(&survey);
}

int trl_existing_survey(struct trl_existing *existing, const struct trl_output *output,
                        const struct trl_layout *layout)
{
    struct survey survey = {.existing = existing, .output = output, .layout = layout};
    trl_existing_free(existing);
    if (output->kind == TRL_OUTPUT_NEW_FOLDER)
        return 0;
    if (output->kind == TRL_OUTPUT_FILE) {
        survey.subset = layout->subset;
        return layout->subset ? check_no_loss(&survey, output->leaf) : 0;
    }
    for (size_t i = layout->weight_count ? layout->weight_count - 1 : 0; i < layout->count; i++)
        if (survey_folder(survey, i))
            return -1;
    return 0;
}

void trl_existing_free(struct trl_existing *existing)
{
    for (size_t i = 0; i < existing->count; i++)
        free(existing->leftovers[i]);
    free(existing->leftovers);
    *existing = (struct trl_existing){0};
}
