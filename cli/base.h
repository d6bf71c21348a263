/* SPDX-License-Identifier: Apache-2.0 */
/* Errors, text and time for the command. A function that fails returns -1 and leaves a message. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* Sets the message. The arguments may include trl_cli_error(). Only the main thread fails. */
PRINTF(1) void trl_cli_set_error(const char *format, ...);
#define trl_cli_fail(...) (trl_cli_set_error(__VA_ARGS__), -1)
const char *trl_cli_error(void);

/* One line on stderr, with whatever a terminal would act on spelt out. */
PRINTF(1) void trl_cli_note(const char *format, ...);

/* Zeroed memory, or NULL with the message set. Any count is fine, 0 included. */
void *trl_cli_alloc(size_t count, size_t size);
/* Makes room in `array` for one item after `count`. Returns the array, or NULL and leaves it. */
void *trl_cli_grow(void *array, size_t count, size_t size);

/* Short text that is returned by value, for use within one expression. */
struct trl_label {
    char text[32];
};
/* "512 B", "4 KiB", "86.7 MiB". */
struct trl_label trl_cli_size(uint64_t bytes);
/* Copies `from`, escaping control characters and bytes that are not UTF-8. */
void trl_cli_printable(char *to, size_t capacity, const char *from);
bool trl_cli_ends_with(const char *text, const char *suffix);

/* Monotonic nanoseconds. */
int64_t trl_cli_now(void);

static inline uint64_t trl_cli_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t trl_cli_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}
