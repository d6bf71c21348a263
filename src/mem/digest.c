/* SPDX-License-Identifier: Apache-2.0 */
/* The checksum on the CPU: one plain loop, which the compiler widens for each instruction set. */
#include "mem/digest.h"

#include <string.h>

#include "mem/kinds.h"

TRL_DIGEST_INLINE uint64_t sum_bytes(const char *from, uint64_t size, uint64_t number)
{
    uint64_t sum = 0, whole = size / TRL_DIGEST_WORD, last = 0;
    for (uint64_t i = 0; i < whole; i++) {
        uint64_t word;
        memcpy(&word, from + i * TRL_DIGEST_WORD, sizeof(word));
        sum += trl_digest_term(word, number + i);
    }
    if (size % TRL_DIGEST_WORD == 0)
        return sum;
    for (uint64_t at = size; at > whole * TRL_DIGEST_WORD; at--)
        last = last << 8 | (uint8_t)from[at - 1];
    return sum + trl_digest_term(last, number + whole);
}

TRL_DIGEST_INLINE uint64_t sum_blocks(const char *base, const struct trl_block *blocks,
                                      uint32_t count)
{
    uint64_t sum = 0, number = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += trl_digest_term(blocks[i].size, number++);
        sum += sum_bytes(base + blocks[i].local, blocks[i].size, number);
        number += trl_digest_words(blocks[i].size);
    }
    return sum;
}

#if defined(__x86_64__)
/* Not target_clones: its resolver runs before a sanitizer has started. */
__attribute__((target("avx512f,avx512dq"))) static uint64_t
sum_avx512(const char *base, const struct trl_block *blocks, uint32_t count)
{
    return sum_blocks(base, blocks, count);
}

__attribute__((target("avx2"))) static uint64_t
sum_avx2(const char *base, const struct trl_block *blocks, uint32_t count)
{
    return sum_blocks(base, blocks, count);
}
#endif

uint64_t trl_digest_now(const char *base, const struct trl_block *blocks, uint32_t count)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512dq"))
        return sum_avx512(base, blocks, count);
    if (__builtin_cpu_supports("avx2"))
        return sum_avx2(base, blocks, count);
#endif
    return sum_blocks(base, blocks, count);
}
