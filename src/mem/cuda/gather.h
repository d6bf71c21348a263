/* SPDX-License-Identifier: Apache-2.0 */
/* The interface of the kernels in gather.cu, which is compiled with no system headers. */
#pragma once

#define TRL_GATHER_LANES 32U /* threads that work on one piece: a warp */
#define TRL_GATHER_PIECES 8U /* pieces for each thread block */

/* trl_gather adds its arguments to `to` and `from`, so a table can serve many buffers. */
struct trl_piece {
    union {
        unsigned long to;     /* for trl_gather */
        unsigned long number; /* for trl_digest: that of the piece's first word */
        unsigned long sum;    /* from trl_digest, in the first row of each thread block */
    };
    unsigned long from, size;
};
