/* SPDX-License-Identifier: Apache-2.0 */
/* Streams ranges of the served files through a ring of buffers, with several ops in flight. */
#pragma once

#include "pull/position.h"

#define TRL_READER_SLOTS 8
#define TRL_READER_SLICES 4096 /* in one op */

struct trl_chunk {
    const struct trl_part *part;
    uint64_t offset, size; /* in the part's data */
    const void *bytes;     /* in host memory, until the next call; NULL unless asked for */
};

struct trl_ring_slot {
    trl_op *op;
    struct trl_chunk chunk;
    const char *name; /* of the served file */
};

struct trl_ring_reader {
    struct trl_server *server;
    uint32_t op_flags;

    trl_region *ring;
    uint64_t slot_size;
    char *bounce; /* for a ring that the CPU cannot touch */
    struct trl_ring_slot slots[TRL_READER_SLOTS];
    uint64_t posted, taken;

    struct trl_position next;   /* byte to ask for */
    const struct trl_part *end; /* follows the last part */
    struct trl_slice slices[TRL_READER_SLICES];
};

/* `reader` has its first two members. `bytes` is the most that it will be asked to stream. */
int trl_ring_reader_open(struct trl_ring_reader *reader, trl_node *node, const char *device,
                         uint64_t bytes);
void trl_ring_reader_close(struct trl_ring_reader *reader);
/* Begins on what these parts have not kept. The last stream must have been read to its end. */
void trl_ring_reader_start(struct trl_ring_reader *reader, const struct trl_part *parts,
                           size_t count);
/* 1 with the next bytes in order, or 0 at the end. */
int trl_ring_reader_next(struct trl_ring_reader *reader, bool want_bytes, struct trl_chunk *chunk);
/* Reads one range into host memory. */
int trl_ring_reader_fetch(struct trl_ring_reader *reader, struct trl_file_extent extent, void *to);
/* Finds how much of the part's data, from its start and up to `most`, a local file has right. Only
 * digests cross the network. */
int trl_ring_reader_compare(struct trl_ring_reader *reader, const struct trl_part *part, int fd,
                            uint64_t most, uint64_t *right);
