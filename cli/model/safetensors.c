/* SPDX-License-Identifier: Apache-2.0 */
/* Parses and checks safetensors headers and shard indexes. */
#include "model/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>

enum field {
    DTYPE,
    SHAPE,
    OFFSETS,
    FIELDS
};

static const char *const field_names[FIELDS] = {"dtype", "shape", "data_offsets"};

static unsigned bits_of(struct trl_chars dtype)
{
    static const struct {
        const char *name;
        unsigned bits;
    } known[] = {
        {"BF16", 16},   {"F16", 16},        {"F32", 32},        {"F64", 64},    {"C64", 64},
        {"BOOL", 8},    {"U8", 8},          {"I8", 8},          {"U16", 16},    {"I16", 16},
        {"U32", 32},    {"I32", 32},        {"U64", 64},        {"I64", 64},    {"F8_E4M3", 8},
        {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F6_E2M3", 6},
        {"F6_E3M2", 6}, {"F4", 4},
    };
    for (size_t i = 0; i < COUNT(known); i++)
        if (trl_chars_is(dtype, known[i].name))
            return known[i].bits;
    return 0;
}

/* Every dtype so far is capitals, digits and underscores, and names its width. */
static bool could_be_dtype(struct trl_chars name)
{
    bool width = false;
    for (size_t i = 0; i < name.size; i++) {
        char c = name.at[i];
        bool digit = c >= '0' && c <= '9';
        if (!(c >= 'A' && c <= 'Z') && !(i && (digit || c == '_')))
            return false;
        width = width || digit;
    }
    return width && name.size <= 32;
}

static int parse_dtype(struct trl_json_cursor *cursor, struct trl_header_entry *tensor)
{
    if (trl_json_cursor_peek(cursor) != '{')
        return trl_json_cursor_string(cursor, &tensor->dtype);
    /* The library also takes {"F32": null}. */
    struct trl_string more;
    struct trl_chars value;
    if (trl_json_cursor_enter(cursor, '{') || trl_json_cursor_member(cursor, &tensor->dtype) != 1 ||
        trl_json_cursor_skip(cursor, &value) || trl_json_cursor_member(cursor, &more) ||
        !trl_chars_is(value, "null"))
        return trl_cli_fail("its dtype is not a string");
    return 0;
}

/* Reads a list of numbers. `product` is taken from the left, and is UINT64_MAX on overflow. */
static int parse_numbers(struct trl_json_cursor *cursor, uint64_t *first, size_t capacity,
                         size_t *count, uint64_t *product)
{
    bool overflow = false;
    int more = trl_json_cursor_enter(cursor, '[');
    for (*count = 0, *product = 1; more >= 0 && (more = trl_json_cursor_element(cursor)) > 0;
         ++*count) {
        uint64_t number;
        if (trl_json_cursor_unsigned(cursor, &number))
            return -1;
        overflow = overflow || __builtin_mul_overflow(*product, number, product);
        if (*count < capacity)
            first[*count] = number;
    }
    if (overflow)
        *product = UINT64_MAX;
    return more;
}

static int parse_field(struct trl_json_cursor *cursor, enum field field,
                       struct trl_header_entry *tensor)
{
    if (field == DTYPE)
        return parse_dtype(cursor, tensor);
    if (field == FIELDS)
        return trl_json_cursor_skip(cursor, NULL);
    trl_json_cursor_peek(cursor);
    const char *start = cursor->at;
    uint64_t first[2], product;
    size_t count;
    if (parse_numbers(cursor, first, COUNT(first), &count, &product))
        return trl_cli_fail("in its %s, %s", field_names[field], trl_cli_error());
    if (field == SHAPE) {
        tensor->shape = (struct trl_chars){start, (size_t)(cursor->at - start)};
        return 0;
    }
    if (count != 2)
        return trl_cli_fail("its data_offsets are %zu numbers, not 2", count);
    tensor->begin = first[0];
    tensor->end = first[1];
    return 0;
}

/* The library takes the three fields by name, or in order in a list. */
static int parse_tensor(struct trl_json_cursor *cursor, struct trl_header_entry *tensor)
{
    bool list = trl_json_cursor_peek(cursor) == '[', seen[FIELDS + 1] = {false};
    struct trl_string key;
    int more = trl_json_cursor_enter(cursor, list ? '[' : '{');
    while (more >= 0 && (more = list ? trl_json_cursor_element(cursor)
                                     : trl_json_cursor_member(cursor, &key)) > 0) {
        enum field field = DTYPE;
        while (field < FIELDS && (list ? seen[field] : !trl_chars_is(key.text, field_names[field])))
            field++;
        if (list && field == FIELDS)
            return trl_cli_fail("it is a list of more than three things");
        if (field < FIELDS && seen[field])
            return trl_cli_fail("it has its %s twice", field_names[field]);
        seen[field] = true;
        more = parse_field(cursor, field, tensor);
    }
    for (enum field field = DTYPE; !more && field < FIELDS; field++)
        if (!seen[field])
            return trl_cli_fail("it has no %s", field_names[field]);
    return more;
}

static int add_tensor(struct trl_json_cursor *cursor, struct trl_string name,
                      struct trl_header *header)
{
    struct trl_header_entry tensor = {.name = name};
    if (parse_tensor(cursor, &tensor))
        return trl_cli_fail("tensor %.*s: %s", TEXT_ARGS(name.raw), trl_cli_error());
    tensor.bits = bits_of(tensor.dtype.text);
    if (!tensor.bits && !could_be_dtype(tensor.dtype.text))
        return trl_cli_fail("tensor %.*s has the unknown dtype %.*s", TEXT_ARGS(name.raw),
                            TEXT_ARGS(tensor.dtype.raw));
    struct trl_header_entry *tensors = trl_cli_grow(header->tensors, header->count, sizeof(tensor));
    if (!tensors)
        return -1;
    header->tensors = tensors;
    tensors[header->count++] = tensor;
    return 0;
}

/* Reads null, or an object whose values are strings unless `any`. */
static int parse_pairs(struct trl_json_cursor *cursor, bool any, struct trl_pair **pairs,
                       size_t *count)
{
    if (trl_json_cursor_peek(cursor) == 'n')
        return trl_json_cursor_skip(cursor, NULL);
    struct trl_pair pair = {0};
    int more = trl_json_cursor_enter(cursor, '{');
    while (more >= 0 && (more = trl_json_cursor_member(cursor, &pair.key)) > 0) {
        if (any ? trl_json_cursor_skip(cursor, &pair.value.raw)
                : trl_json_cursor_string(cursor, &pair.value))
            return trl_cli_fail("for %.*s, %s", TEXT_ARGS(pair.key.raw), trl_cli_error());
        struct trl_pair *grown = trl_cli_grow(*pairs, *count, sizeof(pair));
        if (!grown)
            return -1;
        *pairs = grown;
        grown[(*count)++] = pair;
    }
    *count = trl_names_dedup(*pairs, *count, sizeof(pair));
    return more;
}

static int add_metadata(struct trl_json_cursor *cursor, struct trl_string key, bool *seen,
                        struct trl_header *header)
{
    /* The library writes a tensor of this name without complaint. */
    struct trl_json_cursor trial = *cursor;
    if (!parse_tensor(&trial, &(struct trl_header_entry){0}))
        return add_tensor(cursor, key, header);
    if (*seen)
        return trl_cli_fail("it has __metadata__ twice");
    *seen = true;
    header->has_metadata = trl_json_cursor_peek(cursor) == '{';
    if (parse_pairs(cursor, false, &header->metadata, &header->metadata_count))
        return trl_cli_fail("in __metadata__, %s", trl_cli_error());
    return 0;
}

static int check_size(const struct trl_header_entry *tensor)
{
    const char *shape = tensor->shape.at;
    struct trl_json_cursor cursor = {
        .start = shape, .at = shape, .end = shape + tensor->shape.size};
    uint64_t elements = 0, bits, bytes = tensor->end - tensor->begin;
    size_t rank;
    parse_numbers(&cursor, NULL, 0, &rank, &elements);
    if (elements == UINT64_MAX || __builtin_mul_overflow(elements, tensor->bits, &bits))
        return trl_cli_fail("has too many elements to count");
    if (bits % 8)
        return trl_cli_fail("does not fill a whole number of bytes");
    if (tensor->bits && bits / 8 != bytes)
        return trl_cli_fail("needs %" PRIu64 " bytes, but its offsets span %" PRIu64, bits / 8,
                            bytes);
    if (!tensor->bits && (elements ? !bytes || bytes * 8 % elements : bytes))
        return trl_cli_fail("has an unknown dtype, and no width makes it %" PRIu64 " bytes", bytes);
    return 0;
}

size_t trl_header_entry_shape(const struct trl_header_entry *tensor, uint64_t *shape,
                              size_t capacity)
{
    const char *text = tensor->shape.at;
    struct trl_json_cursor cursor = {.start = text, .at = text, .end = text + tensor->shape.size};
    uint64_t elements;
    size_t rank;
    parse_numbers(&cursor, shape, capacity, &rank, &elements);
    return rank;
}

int trl_header_entry_by_offset(const void *left, const void *right)
{
    const struct trl_header_entry *a = *(struct trl_header_entry *const *)left;
    const struct trl_header_entry *b = *(struct trl_header_entry *const *)right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    if (a->end != b->end)
        return a->end < b->end ? -1 : 1;
    return trl_chars_compare(a->name.text, b->name.text);
}

/* The tensors must cover the data exactly. */
static int check_layout(const struct trl_header_entry *const *order, size_t count,
                        uint64_t data_size)
{
    uint64_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        const struct trl_header_entry *tensor = order[i];
        if (tensor->end < tensor->begin)
            return trl_cli_fail("the offsets of tensor %.*s run backwards",
                                TEXT_ARGS(tensor->name.raw));
        if (tensor->begin != covered)
            return trl_cli_fail("tensor %.*s starts at offset %" PRIu64 ", not %" PRIu64 ", so %s",
                                TEXT_ARGS(tensor->name.raw), tensor->begin, covered,
                                tensor->begin < covered ? "it overlaps another" : "there is a gap");
        if (check_size(tensor))
            return trl_cli_fail("tensor %.*s, %.*s of shape %.*s, %s", TEXT_ARGS(tensor->name.raw),
                                TEXT_ARGS(tensor->dtype.text), TEXT_ARGS(tensor->shape),
                                trl_cli_error());
        covered = tensor->end;
    }
    if (covered > data_size)
        return trl_cli_fail("it is truncated, with %" PRIu64 " of its %" PRIu64 " bytes of tensors",
                            data_size, covered);
    if (covered < data_size)
        return trl_cli_fail("it has %" PRIu64 " extra bytes after its last tensor",
                            data_size - covered);
    return 0;
}

int trl_header_parse(struct trl_chars json, uint64_t data_size, struct trl_header *header)
{
    *header = (struct trl_header){.spare = trl_cli_alloc(json.size, 1)};
    struct trl_json_cursor cursor = {json.at, json.at, json.at + json.size, .spare = header->spare};
    struct trl_string key;
    bool seen = false;
    int more = header->spare ? trl_json_cursor_enter(&cursor, '{') : -1;
    while (more >= 0 && (more = trl_json_cursor_member(&cursor, &key)) > 0)
        more = trl_chars_is(key.text, "__metadata__") ? add_metadata(&cursor, key, &seen, header)
                                                      : add_tensor(&cursor, key, header);
    if (more || trl_json_cursor_finish(&cursor))
        return trl_cli_fail("in its header, %s", trl_cli_error());
    header->count = trl_names_dedup(header->tensors, header->count, sizeof(*header->tensors));

    const struct trl_header_entry **order = trl_cli_alloc(header->count, sizeof(void *));
    if (!order)
        return -1;
    for (size_t i = 0; i < header->count; i++)
        order[i] = &header->tensors[i];
    qsort(order, header->count, sizeof(void *), trl_header_entry_by_offset);
    int status = check_layout(order, header->count, data_size);
    free(order);
    return status;
}

void trl_header_free(struct trl_header *header)
{
    free(header->tensors);
    free(header->metadata);
    free(header->spare);
    *header = (struct trl_header){0};
}

int trl_header_length(const void *first, size_t size, uint64_t file_size, uint64_t *length)
{
    const char *bytes = first;
    *length = 0;
    memcpy(length, first, trl_cli_min(size, TRL_HEADER_PREFIX));
    bool braced = size > TRL_HEADER_PREFIX && bytes[TRL_HEADER_PREFIX] == '{';
    bool opens = braced || (size > TRL_HEADER_PREFIX && bytes[TRL_HEADER_PREFIX] &&
                            strchr(" \t\r\n", bytes[TRL_HEADER_PREFIX]));
    bool sane = opens && *length && *length <= TRL_HEADER_MAX;
    if (sane && *length <= file_size - TRL_HEADER_PREFIX)
        return 0;
    /* Any magic number is also a length, so other formats are considered only now. */
    const char *other = sane ? NULL : trl_sniff(first, size);
    if (other)
        return trl_cli_fail("%s", other);
    if (sane)
        return trl_cli_fail("is truncated: its header takes %" PRIu64 " bytes, but the file has "
                            "%" PRIu64 "; download or copy it again",
                            *length, file_size);
    if (size <= TRL_HEADER_PREFIX)
        return trl_cli_fail("is too short to be a safetensors file, at %zu bytes; download or copy "
                            "it again",
                            size);
    if (braced && *length)
        return trl_cli_fail("is damaged: its header is too large, at %" PRIu64 " bytes where the "
                            "format's limit is %d; download or export it again",
                            *length, TRL_HEADER_MAX);
    return trl_cli_fail("is not a safetensors file, or is damaged: it does not start with a JSON "
                        "header and its length; download it again, or convert it");
}

int trl_index_parse(struct trl_chars json, struct trl_index *index)
{
    *index = (struct trl_index){.spare = trl_cli_alloc(json.size, 1)};
    struct trl_json_cursor cursor = {json.at, json.at, json.at + json.size, .spare = index->spare};
    if (json.size >= 3 && !memcmp(json.at, "\xef\xbb\xbf", 3))
        cursor.at += 3;
    else if (memchr(json.at, 0, trl_cli_min(json.size, 4)))
        return trl_cli_fail("it is UTF-16 or binary, and must be saved as UTF-8");
    struct trl_string key;
    bool mapped = false;
    int more = index->spare ? trl_json_cursor_enter(&cursor, '{') : -1;
    while (more >= 0 && (more = trl_json_cursor_member(&cursor, &key)) > 0) {
        bool object = trl_json_cursor_peek(&cursor) == '{';
        if (object && trl_chars_is(key.text, "weight_map")) {
            more = mapped ? trl_cli_fail("it has weight_map twice")
                          : parse_pairs(&cursor, false, &index->weights, &index->count);
            mapped = true;
        } else if (object && !index->metadata && trl_chars_is(key.text, "metadata")) {
            more = parse_pairs(&cursor, true, &index->metadata, &index->metadata_count);
        } else {
            more = trl_json_cursor_skip(&cursor, NULL);
        }
    }
    if (more || trl_json_cursor_finish(&cursor))
        return -1;
    for (size_t i = 0; i < index->count; i++) {
        struct trl_chars *name = &index->weights[i].value.text;
        while (name->size > 2 && !memcmp(name->at, "./", 2))
            *name = (struct trl_chars){name->at + 2, name->size - 2};
    }
    return index->count ? 0 : trl_cli_fail("it has no weight_map that names a tensor");
}

void trl_index_free(struct trl_index *index)
{
    free(index->weights);
    free(index->metadata);
    free(index->spare);
    *index = (struct trl_index){0};
}

/* Terminals act on U+0080 to U+009F too. */
static bool starts_with_control(struct trl_chars text)
{
    const unsigned char *at = (const unsigned char *)text.at;
    return *at < ' ' || *at == 0x7f || (*at == 0xc2 && text.size > 1 && at[1] < 0xa0);
}

bool trl_file_name_is_safe(struct trl_chars name)
{
    for (size_t at = 0, start = 0; at <= name.size; at++) {
        if (at < name.size && name.at[at] != '/') {
            if (starts_with_control((struct trl_chars){name.at + at, name.size - at}))
                return false;
            continue;
        }
        struct trl_chars part = {name.at + start, at - start};
        if (!part.size || trl_chars_is(part, ".") || trl_chars_is(part, ".."))
            return false;
        start = at + 1;
    }
    return name.size <= TRL_FILE_NAME_MAX;
}
