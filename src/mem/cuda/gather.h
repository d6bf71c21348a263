/* SPDX-License-Identifier: Apache-2.0 */
/* The interface of the kernel in gather.cu, which is compiled with no headers but this one. */
#pragma once

#define TRL_GATHER_LANES 32U /* threads that copy one piece: a warp */
#define TRL_GATHER_PIECES 8U /* pieces for each thread block */

struct trl_piece {
    char *to;
    const char *from;
    unsigned long size;
};
