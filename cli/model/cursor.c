/* SPDX-License-Identifier: Apache-2.0 */
/* Reads JSON in place, a token at a time. */
#include "model/cursor.h"

#include <jansson.h>
#include <stdlib.h>

#define DEPTH_MAX 128 /* as in serde_json, which the safetensors library uses */

static int expected(const struct trl_json_cursor *cursor, const char *what)
{
    return trl_cli_fail("expected %s at byte %td of the JSON", what, cursor->at - cursor->start);
}

char trl_json_cursor_peek(struct trl_json_cursor *cursor)
{
    for (; cursor->at < cursor->end; cursor->at++)
        if (*cursor->at != ' ' && *cursor->at != '\t' && *cursor->at != '\n' && *cursor->at != '\r')
            return *cursor->at;
    return 0;
}

static bool take(struct trl_json_cursor *cursor, char mark)
{
    bool found = trl_json_cursor_peek(cursor) == mark;
    cursor->at += found;
    return found;
}

int trl_json_cursor_enter(struct trl_json_cursor *cursor, char bracket)
{
    if (!take(cursor, bracket))
        return expected(cursor, bracket == '{' ? "an object" : "a list");
    cursor->fresh = true;
    if (++cursor->depth > DEPTH_MAX)
        return trl_cli_fail("the JSON is nested more than %d deep", DEPTH_MAX);
    return 0;
}

static int advance(struct trl_json_cursor *cursor, char closing)
{
    bool first = cursor->fresh;
    cursor->fresh = false;
    if (take(cursor, closing)) {
        cursor->depth--;
        return 0;
    }
    if (!first && !take(cursor, ','))
        return expected(cursor, closing == '}' ? "',' or '}'" : "',' or ']'");
    return 1;
}

int trl_json_cursor_element(struct trl_json_cursor *cursor)
{
    return advance(cursor, ']');
}

int trl_json_cursor_member(struct trl_json_cursor *cursor, struct trl_string *key)
{
    int more = advance(cursor, '}');
    if (more <= 0)
        return more;
    if (trl_json_cursor_string(cursor, key))
        return -1;
    return take(cursor, ':') ? 1 : expected(cursor, "':'");
}

/* Decodes the token that runs up to `stop`, and passes it. */
static json_t *decode(struct trl_json_cursor *cursor, const char *stop)
{
    json_error_t error;
    json_t *value = json_loadb(cursor->at, (size_t)(stop - cursor->at),
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error);
    if (value)
        cursor->at = stop;
    else
        trl_cli_set_error("%s at byte %td of the JSON", error.text, cursor->at - cursor->start);
    return value;
}

int trl_json_cursor_string(struct trl_json_cursor *cursor, struct trl_string *string)
{
    if (trl_json_cursor_peek(cursor) != '"')
        return expected(cursor, "a string");
    const char *first = cursor->at, *at = first + 1;
    bool plain = true;
    for (; at < cursor->end && *at != '"'; at++) {
        plain = plain && *at >= ' ' && *at <= '~' && *at != '\\';
        at += *at == '\\' && at + 1 < cursor->end;
    }
    if (at == cursor->end)
        return expected(cursor, "an end to the string");
    string->raw = (struct trl_chars){first, (size_t)(at + 1 - first)};
    string->text = (struct trl_chars){first + 1, string->raw.size - 2};
    if (plain) {
        cursor->at = at + 1;
        return 0;
    }
    json_t *value = decode(cursor, at + 1);
    if (!value)
        return -1;
    /* Decoding never lengthens a string, so each has the room that it takes in the input. */
    char *room = cursor->spare + (first - cursor->start);
    string->text = (struct trl_chars){room, json_string_length(value)};
    memcpy(room, json_string_value(value), string->text.size);
    json_decref(value);
    return 0;
}

/* The end of a number, or of a word such as null. */
static const char *word_end(const struct trl_json_cursor *cursor)
{
    const char *at = cursor->at;
    while (at != cursor->end && *at > ' ' && *at <= '~' && !strchr(",]}", *at))
        at++;
    return at;
}

int trl_json_cursor_unsigned(struct trl_json_cursor *cursor, uint64_t *value)
{
    char first = trl_json_cursor_peek(cursor);
    const char *stop = word_end(cursor);
    bool good = stop > cursor->at && (first != '0' || stop == cursor->at + 1);
    *value = 0;
    for (const char *at = cursor->at; good && at < stop; at++)
        good = *at >= '0' && *at <= '9' && !__builtin_mul_overflow(*value, 10, value) &&
               !__builtin_add_overflow(*value, *at - '0', value);
    if (!good)
        return expected(cursor, "a whole number from 0 to 2^64 - 1");
    cursor->at = stop;
    return 0;
}

static int skip_container(struct trl_json_cursor *cursor, char bracket)
{
    struct trl_string key;
    int more = trl_json_cursor_enter(cursor, bracket);
    while (more >= 0 && (more = bracket == '{' ? trl_json_cursor_member(cursor, &key)
                                               : trl_json_cursor_element(cursor)) > 0)
        more = trl_json_cursor_skip(cursor, NULL);
    return more;
}

static int skip_word(struct trl_json_cursor *cursor)
{
    const char *stop = word_end(cursor);
    if (stop == cursor->at)
        return expected(cursor, "a value");
    json_t *value = decode(cursor, stop);
    int status = value ? 0 : -1;
    json_decref(value);
    return status;
}

int trl_json_cursor_skip(struct trl_json_cursor *cursor, struct trl_chars *raw)
{
    char first = trl_json_cursor_peek(cursor);
    const char *start = cursor->at;
    struct trl_string string;
    int status;
    if (first == '{' || first == '[')
        status = skip_container(cursor, first);
    else if (first == '"')
        status = trl_json_cursor_string(cursor, &string);
    else
        status = skip_word(cursor);
    if (raw)
        *raw = (struct trl_chars){start, (size_t)(cursor->at - start)};
    return status;
}

int trl_json_cursor_finish(struct trl_json_cursor *cursor)
{
    trl_json_cursor_peek(cursor);
    return cursor->at == cursor->end ? 0 : expected(cursor, "nothing more");
}

int trl_chars_compare(struct trl_chars a, struct trl_chars b)
{
    int order = memcmp(a.at, b.at, trl_cli_min(a.size, b.size));
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static int by_name(const void *left, const void *right)
{
    const struct trl_string *a = left, *b = right;
    return trl_chars_compare(a->text, b->text);
}

static int by_name_then_place(const void *left, const void *right)
{
    const struct trl_string *a = left, *b = right;
    int order = by_name(a, b);
    return order ? order : (a->raw.at > b->raw.at) - (a->raw.at < b->raw.at);
}

size_t trl_names_dedup(void *items, size_t count, size_t size)
{
    if (!count)
        return 0;
    qsort(items, count, size, by_name_then_place);
    char *bytes = items;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (i + 1 == count || by_name(bytes + i * size, bytes + (i + 1) * size))
            memmove(bytes + kept++ * size, bytes + i * size, size);
    return kept;
}

void *trl_names_find(const void *items, size_t count, size_t size, struct trl_chars name)
{
    const struct trl_string key = {.text = name};
    return count ? bsearch(&key, items, count, size, by_name) : NULL;
}
