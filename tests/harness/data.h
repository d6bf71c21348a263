/* SPDX-License-Identifier: Apache-2.0 */
/* Memory on a side's device, the patterns that fill it, and transfers that are checked. */
#pragma once

#include <inttypes.h>

#include "harness.h"

enum memory {
    POOL,      /* from trl_region_alloc */
    PLAIN,     /* registered at an odd address, between guard bytes that are checked at the end */
    NO_PIN,    /* the same with TRL_REGION_NO_PIN; always on the host */
    READ_ONLY, /* the same with TRL_REGION_READ_ONLY; the library sees it mapped read-only */
};

struct buffer {
    trl_region *region; /* NULL after buffer_release; fill and expect_pattern still work */
    char *addr;
    uint64_t size;
    /* The rest is the harness's. */
    uint64_t guard;
    trl_region *outer;
    char *mapping;
    enum memory memory;
};

/* Released when the case ends. Its contents are unspecified. */
struct buffer *buffer_new(struct side *s, uint64_t size, enum memory memory);
/* Releases the region early. Only a POOL buffer's memory goes with it. */
void buffer_release(struct buffer *buffer);

/* A seed names an endless pattern. The first two are what each side of a pair starts with. */
#define CLIENT_SEED 1
#define SERVER_SEED 2
#define MARKER_SEED 3

/* Bytes [from, from + size) of a pattern. */
void pattern(void *to, uint64_t seed, uint64_t from, uint64_t size);
/* Byte n of the buffer becomes byte n of the pattern. */
void fill(struct buffer *buffer, uint64_t seed);
void fill_range(struct buffer *buffer, uint64_t offset, uint64_t size, uint64_t seed);

/* The range holds the pattern's bytes from `from` on. */
#define expect_range(buffer, offset, size, seed, from)                                             \
    (STEP, check_range(AT, buffer, offset, size, seed, from))
#define expect_pattern(buffer, seed) expect_range(buffer, 0, (buffer)->size, seed, 0)
void check_range(const char *file, int line, struct buffer *buffer, uint64_t offset, uint64_t size,
                 uint64_t seed, uint64_t from);

/* ---- Buffer pairs --------------------------------------------------------------------------- */

struct ticket {
    uint8_t bytes[TRL_TICKET_MAX];
    size_t size;
};

/* A buffer on each side, and a grant on either or both. */
struct buffer_pair {
    struct buffer *buffer;
    trl_grant *grant;     /* this side's, or NULL */
    struct ticket ticket; /* for the other side's */
};

struct ticket ticket_of(const trl_grant *grant);
/* Both sides call it. Each grants its buffer unless its `opts` is NULL. */
struct buffer_pair *pair_grant(struct buffer *buffer, const struct trl_grant_opts *opts);
/* Both sides call it: new buffers, filled with their seeds; the server grants all access. */
struct buffer_pair *pair_new(struct side *s, uint64_t size, enum memory memory);
void pair_revoke(struct buffer_pair *pair);

/* ---- Transfers ------------------------------------------------------------------------------ */

enum direction {
    WRITE,
    READ
};

#define EACH_DIRECTION(way) for (enum direction way = WRITE; (way) <= READ; (way)++)

/* With no blocks, the whole source. */
struct trl_transfer transfer_of(const struct buffer_pair *pair, const struct trl_block *blocks,
                                size_t count);
int post(trl_peer *peer, enum direction way, const struct trl_transfer *transfer,
         const struct trl_op_opts *opts, trl_op **op);
/* Posts and waits, and returns the refusal or the op's status. `result` may be NULL. */
int transfer(trl_peer *peer, enum direction way, const struct trl_transfer *what,
             struct trl_result *result);
int transfer_block(trl_peer *peer, enum direction way, const struct buffer_pair *pair,
                   struct trl_block block);
int send_now(trl_channel *channel, uint64_t tag, trl_region *region, const void *data,
             uint64_t size);
int recv_now(trl_channel *channel, uint64_t tag, trl_region *region, void *data, uint64_t capacity,
             struct trl_result *result);
/* Finishes a send or a receive, which must succeed with this tag and size. */
void expect_message(trl_op *op, uint64_t tag, uint64_t size);

/* The first `size` bytes of the destination hold `background`, but for the blocks. */
void expect_landed(struct buffer *destination, uint64_t size, enum direction way,
                   const struct trl_block *blocks, size_t count, uint64_t seed,
                   uint64_t background);
/*
 * Both sides call it, with the same blocks. They fill their buffers afresh, the client moves the
 * blocks (through `plan`, if given), and they check every byte in and around them at both ends.
 * Returns the client's result.
 */
struct trl_result move_checked(struct side *s, struct buffer_pair *pair, enum direction way,
                               const struct trl_block *blocks, size_t count, trl_plan *plan);
/* The same for the whole buffer, in each direction. Returns the flags of both results. */
uint32_t move_both_ways(struct side *s, struct buffer_pair *pair);
/* Both sides call it, to show that the connection still moves data, both ways. */
void expect_healthy(struct side *s);

/* From 0 to bulk_size, with the sizes at which a protocol may change, each plus and minus one. */
size_t edge_sizes(const struct side *s, const uint64_t **sizes);
/* `count` blocks of `size`, each in a slot of `stride` at both ends, in two different orders. */
struct trl_block *shuffled_blocks(size_t count, uint64_t size, uint64_t stride);
