/* SPDX-License-Identifier: Apache-2.0 */
/* Copies a table of pieces, of any size and alignment. The `ptx` target makes gather.ptx from it.
 */
#include "gather.h"

#define DEVICE static __attribute__((device, always_inline)) inline
#define GLOBAL __attribute__((address_space(1)))

typedef unsigned long word;
typedef word vector __attribute__((ext_vector_type(2)));

constexpr unsigned LANES = TRL_GATHER_LANES;
constexpr unsigned LINE = 128;

/* Loads `Depth` vectors before it stores any, to keep enough bytes in flight. */
template <unsigned Depth, typename Load>
DEVICE void copy_vectors(GLOBAL vector *to, word count, unsigned lane, Load load)
{
    /* The warp starts early enough to store whole lines, which PCIe carries twice as fast. An
     * index before the first wraps around, and so counts as past the last. */
    word early = (word)to % LINE / sizeof(vector);
#pragma nounroll
    for (word done = 0; done < early + count; done += Depth * LANES) {
        word at = done + lane - early;
        vector held[Depth] = {};
#pragma unroll
        for (unsigned i = 0; i < Depth; i++)
            if (at + i * LANES < count)
                held[i] = load(at + i * LANES);
#pragma unroll
        for (unsigned i = 0; i < Depth; i++)
            if (at + i * LANES < count)
                to[at + i * LANES] = held[i];
    }
}

/* The 16 bytes that begin `skew` bytes into `low` and end in `high`. */
DEVICE vector splice(vector low, vector high, unsigned skew)
{
    word a = skew < 8 ? low.x : low.y;
    word b = skew < 8 ? low.y : high.x;
    word c = skew < 8 ? high.x : high.y;
    unsigned bits = skew % 8 * 8;
    return vector{a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
}

/*
 * Every store but a few at the ends is an aligned vector. So is every load: one that overhangs
 * the piece still holds a byte of it, and so cannot leave its page.
 */
DEVICE void copy_piece(GLOBAL char *to, const GLOBAL char *from, word size, unsigned lane)
{
    word head = -(word)to % sizeof(vector);
    head = head < size ? head : size;
    word count = (size - head) / sizeof(vector);
    word tail = head + count * sizeof(vector);
    if (lane < head)
        to[lane] = from[lane];
    if (tail + lane < size)
        to[tail + lane] = from[tail + lane];

    unsigned skew = (word)(from + head) % sizeof(vector);
    auto *source = (const GLOBAL vector *)(from + head - skew);
    auto *target = (GLOBAL vector *)(to + head);
    if (!skew)
        copy_vectors<8>(target, count, lane, [=](word at) { return source[at]; });
    else
        copy_vectors<4>(target, count, lane,
                        [=](word at) { return splice(source[at], source[at + 1], skew); });
}

extern "C" __attribute__((global)) void trl_gather(const trl_piece *table, word count)
{
    /* The table is in host memory, so a thread block fetches its rows with one read of the bus. */
    constexpr unsigned WORDS = sizeof(trl_piece) / sizeof(word);
    __attribute__((shared)) word rows[TRL_GATHER_PIECES * WORDS];
    unsigned thread = __nvvm_read_ptx_sreg_tid_x();
    word first = (word)__nvvm_read_ptx_sreg_ctaid_x() * TRL_GATHER_PIECES;
    if (thread < TRL_GATHER_PIECES * WORDS && first + thread / WORDS < count)
        rows[thread] = ((const word *)(table + first))[thread];
    __syncthreads();

    const word *row = rows + thread / LANES * WORDS;
    if (first + thread / LANES < count)
        copy_piece((GLOBAL char *)row[0], (const GLOBAL char *)row[1], row[2], thread % LANES);
}
