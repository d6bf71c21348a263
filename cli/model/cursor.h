/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Steps through JSON in memory without building a tree. A jansson tree cannot hold what a
 * safetensors header may: keys with NUL, repeated keys, integers from 2^63, and 100 MB in
 * reasonable space. So the punctuation is read here, and jansson decodes the strings and numbers.
 */
#pragma once

#include <string.h>

#include "base.h"

/* Bytes that are not terminated, and may hold NUL. */
struct trl_chars {
    const char *at;
    size_t size;
};

struct trl_string {
    struct trl_chars text; /* decoded */
    struct trl_chars raw;  /* as written, with its quotes */
};

/* For "%.*s" in a message. */
#define TEXT_ARGS(text) (int)trl_cli_min((text).size, 200), (text).at

struct trl_json_cursor {
    const char *start, *at, *end;
    char *spare; /* as large as the input; takes the strings that have escapes */
    unsigned depth;
    bool fresh; /* just inside a bracket, where no comma is due */
};

/* The first character of the next token, or 0 at the end. */
char trl_json_cursor_peek(struct trl_json_cursor *cursor);
int trl_json_cursor_enter(struct trl_json_cursor *cursor, char bracket);
/* These give 1 before each value, and 0 once they have passed the closing bracket. */
int trl_json_cursor_element(struct trl_json_cursor *cursor);
int trl_json_cursor_member(struct trl_json_cursor *cursor, struct trl_string *key);
int trl_json_cursor_string(struct trl_json_cursor *cursor, struct trl_string *string);
int trl_json_cursor_unsigned(struct trl_json_cursor *cursor, uint64_t *value);
/* Passes any valid value. `raw` may be NULL. */
int trl_json_cursor_skip(struct trl_json_cursor *cursor, struct trl_chars *raw);
/* Fails unless only white space is left. */
int trl_json_cursor_finish(struct trl_json_cursor *cursor);

/* These work on arrays of items that begin with a struct trl_string, all from one input. The first
 * sorts by name, keeps the last of each name, and returns how many are left. */
size_t trl_names_dedup(void *items, size_t count, size_t size);
void *trl_names_find(const void *items, size_t count, size_t size, struct trl_chars name);
int trl_chars_compare(struct trl_chars a, struct trl_chars b);

static inline bool trl_chars_is(struct trl_chars text, const char *word)
{
    return text.size == strlen(word) && !memcmp(text.at, word, text.size);
}
