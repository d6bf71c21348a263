/* SPDX-License-Identifier: Apache-2.0 */
/* Test data that two processes can each make from a seed. */
#pragma once

#include "base.h"

/* SplitMix64's output function. */
static inline uint64_t trl_pattern_mix(uint64_t x)
{
    x *= UINT64_C(0x9e3779b97f4a7c15);
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

/* The seed's endless stream of bytes, from `offset`. */
void trl_pattern_fill(uint64_t seed, uint64_t offset, uint8_t *to, uint64_t size);
/* The numbers below `count` in an order that the seed fixes. The caller frees them. */
uint32_t *trl_pattern_shuffle(uint64_t count, uint64_t seed);
