/* SPDX-License-Identifier: Apache-2.0 */
/* Turns a server's manifest into files, and trusts none of it. */
#include "pull/catalog.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "pull/head.h"
#include "pull/reader.h"

#define HEADS_MAX GIB
#define FILE_SIZE_MAX (UINT64_C(1) << 48)

static struct trl_weight weight_at(trl_pull *pull, uint64_t index)
{
    struct trl_weight weight = TRL_INIT(trl_weight);
    trl_pull_weight(pull, index, &weight);
    return weight;
}

static int add_span(struct trl_served_file *source, uint64_t weight, uint64_t size)
{
    if (size > FILE_SIZE_MAX - source->size)
        return trl_cli_fail("%s is over %s", source->name, trl_cli_size(FILE_SIZE_MAX).text);
    if (!size)
        return 0;
    struct trl_weight_span *spans = trl_cli_grow(source->spans, source->span_count, sizeof(*spans));
    if (!spans)
        return -1;
    source->spans = spans;
    spans[source->span_count++] =
        (struct trl_weight_span){source->size, source->size + size, weight};
    source->size += size;
    return 0;
}

static struct trl_served_file *add_source(struct trl_file_catalog *catalog, struct trl_chars name)
{
    int status = 0;
    if (!trl_file_name_is_safe(name) || trl_name_is_reserved(name.at))
        status = trl_cli_fail("the file name \"%.200s\" is not safe to create", name.at);
    else if (catalog->count == TRL_MODEL_FILES_MAX)
        status = trl_cli_fail("it lists over %d files, which is the limit", TRL_MODEL_FILES_MAX);
    else if (catalog->count && !strcmp(name.at, catalog->sources[0].name))
        status = trl_cli_fail("it has both tensors and a file called %s", name.at);
    struct trl_served_file *sources =
        status ? NULL : trl_cli_grow(catalog->sources, catalog->count, sizeof(*sources));
    if (!sources)
        return NULL;
    catalog->sources = sources;
    sources[catalog->count] = (struct trl_served_file){.name = name.at};
    return &sources[catalog->count++];
}

/* The caller frees it. */
static char *as_json(const char *text, size_t size)
{
    json_t *string = json_stringn(text, size);
    char *json = json_dumps(string, JSON_ENCODE_ANY);
    json_decref(string);
    if (!json)
        trl_cli_set_error("\"%.200s\" is not UTF-8", text);
    return json;
}

static struct trl_chars chars_of(const char *text)
{
    return (struct trl_chars){text, strlen(text)};
}

static int put_tensor(struct trl_head *head, struct trl_served_file *source,
                      const struct trl_weight *tensor, uint64_t index)
{
    char shape[TRL_DIMS_MAX * sizeof(",18446744073709551615") + sizeof("[]")];
    char *end = stpcpy(shape, "[");
    for (uint32_t i = 0; i < tensor->ndim; i++)
        end += sprintf(end, "%s%" PRIu64, i ? "," : "", tensor->shape[i]);
    stpcpy(end, "]");

    uint64_t begin = source->size;
    char *name = as_json(tensor->name, tensor->name_size);
    char *dtype = name ? as_json(tensor->dtype, strlen(tensor->dtype)) : NULL;
    int status = dtype ? add_span(source, index, tensor->size) : -1;
    if (!status)
        trl_head_tensor(head, chars_of(name), chars_of(dtype), chars_of(shape), begin,
                        source->size);
    free(name);
    free(dtype);
    return status;
}

/* The widest elements come first, so that every tensor is aligned. */
static int put_tensors(struct trl_head *head, struct trl_served_file *source, trl_pull *pull,
                       uint64_t count)
{
    for (uint32_t width = 64; width >= 8; width /= 2) {
        for (uint64_t i = 0; i < count; i++) {
            struct trl_weight weight = weight_at(pull, i);
            uint32_t bits =
                weight.bits == 64 || weight.bits == 32 || weight.bits == 16 ? weight.bits : 8;
            if (weight.kind == TRL_WEIGHT_TENSOR && bits == width &&
                put_tensor(head, source, &weight, i))
                return -1;
        }
    }
    return 0;
}

static int add_tensors(struct trl_file_catalog *catalog, trl_pull *pull, uint64_t count)
{
    struct trl_served_file *source = add_source(catalog, chars_of(TRL_MODEL_SINGLE));
    struct trl_head head;
    if (!source || trl_head_open(&head))
        return -1;
    trl_head_member(&head);
    fprintf(head.to, "\"__metadata__\":{\"format\":\"pt\",\"version\":\"%" PRIu64 "\"}",
            catalog->version);
    int status = put_tensors(&head, source, pull, count);
    status |= trl_head_close(&head, "publish fewer under one name");
    source->head = head.bytes;
    if (status)
        return -1;
    source->head_size = head.size;
    source->size += head.size;
    for (size_t i = 0; i < source->span_count; i++) {
        source->spans[i].begin += head.size;
        source->spans[i].end += head.size;
    }
    catalog->weight_count = 1;
    return 0;
}

static int list(struct trl_file_catalog *catalog, trl_pull *pull, uint64_t count)
{
    const json_t *files = json_object_get(catalog->about, "weights"); /* only `serve` has it */
    if (!files && add_tensors(catalog, pull, count))
        return -1;
    for (uint64_t i = 0; i < count; i++) {
        struct trl_weight file = weight_at(pull, i);
        if (file.kind != TRL_WEIGHT_FILE)
            continue;
        struct trl_served_file *source =
            add_source(catalog, (struct trl_chars){file.name, file.name_size});
        if (!source || add_span(source, i, file.size))
            return -1;
    }
    if (files)
        catalog->weight_count = (size_t)json_integer_value(files);
    if (!catalog->count || catalog->weight_count > catalog->count)
        return trl_cli_fail("it lists %zu files, too few for its model", catalog->count);
    catalog->sources[0].is_index = catalog->weight_count > 1;
    catalog->folder = catalog->count > 1 || json_is_true(json_object_get(catalog->about, "folder"));
    for (size_t i = 0; i < catalog->count; i++)
        catalog->bytes += catalog->sources[i].size;
    return 0;
}

int trl_file_catalog_make(struct trl_file_catalog *catalog, trl_pull *pull)
{
    struct trl_pull_info info = TRL_INIT(trl_pull_info);
    struct trl_rank_info rank = TRL_INIT(trl_rank_info);
    if (trl_pull_describe(pull, &info) || trl_pull_rank(pull, 0, &rank))
        return trl_cli_fail("cannot list the model: %s", trl_last_error());
    *catalog = (struct trl_file_catalog){.version = info.version,
                                         .about = json_loadb(rank.about, rank.about_size, 0, NULL)};
    if (list(catalog, pull, info.weight_count))
        return trl_cli_fail("the server's manifest is refused: %s", trl_cli_error());
    return 0;
}

static int fetch_head(struct trl_served_file *source, struct trl_ring_reader *reader,
                      uint64_t *total)
{
    char first[TRL_SNIFF_SIZE];
    uint64_t some = trl_cli_min(source->size, sizeof(first)), length = 0;
    if (trl_ring_reader_fetch(reader, (struct trl_file_extent){source, 0, some}, first))
        return -1;
    if (!source->is_index && trl_header_length(first, some, source->size, &length))
        return trl_cli_fail("the served %s %s", source->name, trl_cli_error());
    source->head_size = source->is_index ? source->size : TRL_HEADER_PREFIX + length;
    *total += source->head_size;
    if (*total > HEADS_MAX)
        return trl_cli_fail("the model's headers take over %s, which is the limit; serve its "
                            "shards one at a time",
                            trl_cli_size(HEADS_MAX).text);
    source->head = trl_cli_alloc(source->head_size, 1);
    if (!source->head)
        return -1;
    some = trl_cli_min(some, source->head_size);
    memcpy(source->head, first, some);
    return trl_ring_reader_fetch(reader,
                                 (struct trl_file_extent){source, some, source->head_size - some},
                                 source->head + some);
}

static int parse_head(struct trl_served_file *source)
{
    struct trl_chars head = {source->head, source->head_size};
    if (source->is_index)
        return trl_index_parse(head, &source->index)
                   ? trl_cli_fail("the served %s is not a valid index: %s", source->name,
                                  trl_cli_error())
                   : 0;
    struct trl_chars json = {head.at + TRL_HEADER_PREFIX, head.size - TRL_HEADER_PREFIX};
    if (trl_header_parse(json, source->size - head.size, &source->header))
        return trl_cli_fail("the served %s is damaged: %s", source->name, trl_cli_error());
    return 0;
}

int trl_file_catalog_read_heads(struct trl_file_catalog *catalog, struct trl_ring_reader *reader)
{
    uint64_t total = 0;
    for (size_t i = 0; i < catalog->weight_count; i++) {
        struct trl_served_file *source = &catalog->sources[i];
        if ((!source->head && fetch_head(source, reader, &total)) || parse_head(source))
            return -1;
    }
    return 0;
}

void trl_file_catalog_free(struct trl_file_catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++) {
        trl_header_free(&catalog->sources[i].header);
        trl_index_free(&catalog->sources[i].index);
        free(catalog->sources[i].head);
        free(catalog->sources[i].spans);
    }
    free(catalog->sources);
    json_decref(catalog->about);
}
