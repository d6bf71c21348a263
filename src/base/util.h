/* SPDX-License-Identifier: Apache-2.0 */
/* Small things that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "wire structs are little-endian");
_Static_assert(sizeof(void *) == 8, "sizes and addresses are 64 bits");

#define TRL_KIB UINT64_C(1024)
#define TRL_MIB (1024 * TRL_KIB)
#define TRL_GIB (1024 * TRL_MIB)
#define TRL_USEC INT64_C(1000)
#define TRL_NEVER INT64_MAX

#define TRL_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define TRL_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define trl_likely(x) __builtin_expect(!!(x), 1)
#define trl_unlikely(x) __builtin_expect(!!(x), 0)
/* On a definition that small ops run through: link-time optimisation folds it into its callers. */
#define TRL_HOT inline __attribute__((always_inline))
#define TRL_COLD __attribute__((cold, noinline))
/* On a struct that gains fields in its middle: filling it by position is an error. */
#if __has_attribute(designated_init)
#define TRL_BY_NAME __attribute__((designated_init))
#else
#define TRL_BY_NAME
#endif
#define trl_container(pointer, type, member)                                                       \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

static inline uint64_t trl_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t trl_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline int64_t trl_later(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t trl_sooner(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* When a wait ends. A negative timeout lasts for ever. */
static inline int64_t trl_until(int64_t now, int64_t timeout)
{
    int64_t until;
    return timeout < 0 || __builtin_add_overflow(now, timeout, &until) ? TRL_NEVER : until;
}

static inline uint64_t trl_bit(unsigned index)
{
    return UINT64_C(1) << index;
}

/* `unit` is a power of two. */
static inline uint64_t trl_round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) & ~(unit - 1);
}

/* Whether [offset, offset + size) lies in [0, limit), with no overflow. */
static inline bool trl_within(uint64_t offset, uint64_t size, uint64_t limit)
{
    return size <= limit && offset <= limit - size;
}

/* From 8 to 16 bytes, as two words that may overlap. */
static inline void trl_copy_two_words(char *to, const char *from, size_t size)
{
    __builtin_memcpy(to, from, 8);
    __builtin_memcpy(to + size - 8, from + size - 8, 8);
}

/* memcpy, with no call for the sizes of a few words. Whole words, since a wider load of what was
 * just stored by words would stall. */
static TRL_HOT void trl_copy_small(void *to, const void *from, size_t size)
{
    if (trl_likely(size - 8 <= 8)) {
        trl_copy_two_words(to, from, size);
    } else if (size - 16 <= 16) {
        trl_copy_two_words(to, from, 16);
        trl_copy_two_words((char *)to + size - 16, (const char *)from + size - 16, 16);
    } else if (size) {
        __builtin_memcpy(to, from, size);
    }
}

static inline void trl_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
