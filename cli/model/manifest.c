/* SPDX-License-Identifier: Apache-2.0 */
#include "model/manifest.h"

#include <stdlib.h>

#include "model/safetensors.h"

#define FILE_SIZE_MAX (INT64_C(1) << 48)

const struct trl_service trl_model_service = {"model", "serve", 1};

enum trl_model_question trl_manifest_question(const char *request, size_t size)
{
    json_t *json = json_loadb(request, size, 0, NULL);
    const char *question = trl_talk_question(&trl_model_service, json);
    enum trl_model_question result = TRL_ASK_REFUSED;
    if (question && !strcmp(question, "manifest"))
        result = TRL_ASK_MANIFEST;
    else if (question && !strcmp(question, "confirm"))
        result = TRL_ASK_CONFIRM;
    else if (question)
        trl_cli_set_error("it does not know the request \"%.40s\"", question);
    json_decref(json);
    return result;
}

char *trl_manifest_encode(const struct trl_model *model, trl_grant *const *grants,
                          const char *device, const char *staging)
{
    json_t *files = json_array();
    for (size_t i = 0; i < model->count; i++) {
        const struct trl_model_file *file = &model->files[i];
        /* Only a name that was not in an index can be other than UTF-8, or hold a control. */
        bool safe = trl_file_name_is_safe((struct trl_text){file->name, strlen(file->name)});
        json_t *name = safe ? json_string(file->name) : NULL;
        json_array_append_new(files, json_pack("{s:o, s:s, s:I, s:o}", "name",
                                               name ? name : trl_json_text(file->name), "kind",
                                               file->is_index ? "index" : "safetensors", "size",
                                               (json_int_t)file->size, "ticket",
                                               trl_ticket_to_json(grants[i])));
    }
    bool whole = json_array_size(files) == model->count;
    json_t *json = json_pack("{s:i, s:b, s:s, s:o, s:o}", "version", trl_model_service.version,
                             "folder", model->folder, "device", device, "staging",
                             trl_json_text(staging), "files", files);
    char *text = whole ? json_dumps(json, JSON_COMPACT) : NULL;
    json_decref(json);
    if (!text)
        trl_cli_set_error("out of memory for the manifest");
    return text;
}

static int decode_file(json_t *json, size_t position, struct trl_manifest_file *file)
{
    const char *kind;
    json_t *ticket;
    json_int_t size;
    if (json_unpack(json, "{s:s, s:s, s:I, s:o}", "name", &file->name, "kind", &kind, "size", &size,
                    "ticket", &ticket) ||
        size <= 0 || size > FILE_SIZE_MAX)
        return trl_cli_fail("entry %zu is malformed", position);
    if (!trl_file_name_is_safe((struct trl_text){file->name, strlen(file->name)}))
        return trl_cli_fail("the file name \"%.200s\" is not safe to create", file->name);
    file->size = (uint64_t)size;
    file->is_index = !position && !strcmp(kind, "index");
    if (!file->is_index && strcmp(kind, "safetensors"))
        return trl_cli_fail("%s is of the unexpected kind \"%.40s\"", file->name, kind);
    return trl_ticket_from_json(ticket, &file->ticket);
}

static int check_unique(const struct trl_manifest *manifest, size_t position)
{
    const char *name = manifest->files[position].name;
    for (size_t i = 0; i < position; i++)
        if (!strcmp(name, manifest->files[i].name))
            return trl_cli_fail("it lists %s twice", name);
    return 0;
}

static int decode(struct trl_manifest *manifest)
{
    int version, folder;
    json_t *files;
    if (json_unpack(manifest->json, "{s:i, s:b, s:o}", "version", &version, "folder", &folder,
                    "files", &files) ||
        version != trl_model_service.version)
        return trl_cli_fail("it is not of version %d", trl_model_service.version);
    size_t count = json_array_size(files);
    if (!count || count > (folder ? TRL_MODEL_FILES_MAX + 1 : 1))
        return trl_cli_fail("it lists %zu files", count);
    manifest->folder = folder;
    manifest->files = trl_cli_alloc(count, sizeof(*manifest->files));
    if (!manifest->files)
        return -1;
    for (size_t i = 0; i < count; i++)
        if (decode_file(json_array_get(files, i), i, &manifest->files[i]) ||
            check_unique(manifest, i))
            return -1;
    if (manifest->files[0].is_index != (count > 1))
        return trl_cli_fail("it has shards without an index, or the reverse");
    manifest->count = count;
    return 0;
}

int trl_manifest_fetch(const struct trl_talk *talk, struct trl_manifest *manifest)
{
    *manifest = (struct trl_manifest){0};
    manifest->json = trl_talk_ask(talk, json_pack("{s:s}", "ask", "manifest"));
    if (!manifest->json)
        return -1;
    if (decode(manifest))
        return trl_cli_fail("the server's manifest is refused: %s", trl_cli_error());
    return 0;
}

void trl_manifest_free(struct trl_manifest *manifest)
{
    json_decref(manifest->json);
    free(manifest->files);
}

int trl_manifest_confirm(const struct trl_talk *talk)
{
    json_t *answer = trl_talk_ask(talk, json_pack("{s:s}", "ask", "confirm"));
    if (!answer)
        return -1;
    bool unchanged = json_is_true(json_object_get(answer, "unchanged"));
    json_decref(answer);
    return unchanged ? 0 : trl_cli_fail("the server did not confirm that its files are unchanged");
}
