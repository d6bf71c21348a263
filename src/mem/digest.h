/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The checksum of a block list, against accidents, not attackers. Its values cross the wire. The
 * CPU and the GPU's kernel both take it from here, so this file includes nothing.
 *
 * The list is read as numbered 64-bit words: each block's size, then its bytes, padded with zeros
 * to a whole word. The checksum is the sum of the words' terms, which any number of threads can
 * add up in any order. A term is one-to-one in its word, so a change within one word always shows.
 */
#pragma once

#ifndef TRL_DIGEST_INLINE
#define TRL_DIGEST_INLINE static inline __attribute__((always_inline))
#endif

#define TRL_DIGEST_WORD 8UL

/* Stafford's "Mix13" finaliser. A lighter mix lets flips of the top bits of two words cancel. */
TRL_DIGEST_INLINE unsigned long trl_digest_term(unsigned long word, unsigned long number)
{
    unsigned long mixed = word + (number + 1) * 0xd1342543de82ef95UL;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9UL;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebUL;
    return mixed ^ mixed >> 31;
}

/* The words that `size` bytes take. */
TRL_DIGEST_INLINE unsigned long trl_digest_words(unsigned long size)
{
    return (size + TRL_DIGEST_WORD - 1) / TRL_DIGEST_WORD;
}
