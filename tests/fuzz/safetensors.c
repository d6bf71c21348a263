/* SPDX-License-Identifier: Apache-2.0 */
/* Each input is read as a safetensors file, as a bare header, and as a sharded model's index. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "not so: %s\n", what);
    abort();
}

/* Returns whether the parser accepted its input. */
static bool accepted(int status)
{
    if (!status)
        return true;
    char safe[1024];
    trl_cli_printable(safe, sizeof(safe), trl_cli_error());
    json_t *text = json_string(safe);
    require(status == -1 && *safe, "a refusal gives its reason");
    require(text && !strpbrk(safe, "\x1b\r\n"), "a printed reason is one line of UTF-8");
    json_decref(text);
    trl_cli_set_error("%s", "");
    return false;
}

/* `pull` copies `raw` into the headers that it rewrites. A file's name loses each leading "./". */
static void check_string(struct trl_string string, bool file_name)
{
    json_t *value =
        json_loadb(string.raw.at, string.raw.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    require(json_is_string(value), "a string as written is JSON");
    struct trl_chars decoded = {json_string_value(value), json_string_length(value)};
    while (file_name && decoded.size > 2 && !memcmp(decoded.at, "./", 2))
        decoded = (struct trl_chars){decoded.at + 2, decoded.size - 2};
    require(!trl_chars_compare(decoded, string.text), "a string decodes as it does in jansson");
    json_decref(value);
}

static void check_pairs(const struct trl_pair *pairs, size_t count, bool file_names)
{
    for (size_t i = 0; i < count; i++) {
        check_string(pairs[i].key, false);
        check_string(pairs[i].value, file_names);
        require(trl_names_find(pairs, count, sizeof(*pairs), pairs[i].key.text) == &pairs[i],
                "a key is found, and is unique");
    }
}

/* `serve` describes each tensor to the model exchange by these dimensions. */
static void check_shape(const struct trl_header_entry *tensor)
{
    uint64_t shape[4], bits = tensor->bits;
    size_t rank = trl_header_entry_shape(tensor, shape, COUNT(shape));
    if (!bits || rank > COUNT(shape))
        return;
    for (size_t i = 0; i < rank; i++)
        bits *= shape[i];
    require(bits / 8 == tensor->end - tensor->begin, "a shape gives its tensor's size");
}

static void check_header(const struct trl_header *header, uint64_t data_size)
{
    uint64_t left = data_size;
    for (size_t i = 0; i < header->count; i++) {
        const struct trl_header_entry *tensor = &header->tensors[i];
        check_string(tensor->name, false);
        check_string(tensor->dtype, false);
        check_shape(tensor);
        require(trl_names_find(header->tensors, header->count, sizeof(*tensor),
                               tensor->name.text) == tensor,
                "a tensor is found, and is unique");
        require(tensor->begin <= tensor->end && tensor->end <= data_size,
                "a tensor lies in the data");
        for (const struct trl_header_entry *other = header->tensors; other < tensor; other++)
            require(other->end <= tensor->begin || tensor->end <= other->begin,
                    "no tensors overlap");
        left -= tensor->end - tensor->begin;
    }
    require(!left, "the tensors cover the data");
    check_pairs(header->metadata, header->metadata_count, false);
}

/* Returns where the last tensor that it met ends, whether or not the header is good. */
static uint64_t read_header(struct trl_chars json, uint64_t data_size)
{
    struct trl_header header;
    uint64_t end = 0;
    if (accepted(trl_header_parse(json, data_size, &header)))
        check_header(&header, data_size);
    for (size_t i = 0; i < header.count; i++)
        end = trl_cli_max(end, header.tensors[i].end);
    trl_header_free(&header);
    return end;
}

static void read_file(struct trl_chars file)
{
    uint64_t length;
    if (!accepted(
            trl_header_length(file.at, trl_cli_min(file.size, TRL_SNIFF_SIZE), file.size, &length)))
        return;
    require(file.size >= TRL_HEADER_PREFIX && length <= file.size - TRL_HEADER_PREFIX,
            "the header lies in the file");
    read_header((struct trl_chars){file.at + TRL_HEADER_PREFIX, length},
                file.size - TRL_HEADER_PREFIX - length);
}

static void check_file_name(struct trl_chars name)
{
    char path[TRL_FILE_NAME_MAX + 3];
    if (!trl_file_name_is_safe(name))
        return;
    int length = snprintf(path, sizeof(path), "/%.*s/", (int)name.size, name.at);
    require((size_t)length == name.size + 2 && !strstr(path, "/../") && !strstr(path, "//"),
            "a safe name stays in its folder");
}

static void read_index(struct trl_chars json)
{
    struct trl_index index;
    if (accepted(trl_index_parse(json, &index))) {
        check_pairs(index.weights, index.count, true);
        for (size_t i = 0; i < index.count; i++)
            check_file_name(index.weights[i].value.text);
    }
    trl_index_free(&index);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct trl_chars input = {(const char *)data, size};
    read_file(input);
    /* Chance rarely makes a length and offsets agree, so a bare header gets the data it asks
     * for. */
    uint64_t wanted = read_header(input, 0);
    if (wanted)
        read_header(input, wanted);
    read_index(input);
    return 0;
}
