/* SPDX-License-Identifier: Apache-2.0 */
/* The memory that one link's peer may reach. Keys are made and ended under the node's lock. Any
 * thread may pin one, for the length of one non-blocking system call. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "rail/rail.h"

#define TRL_TCP_KEY_CHUNKS 20

struct trl_tcp_key {
    _Atomic uint64_t id; /* random bits above the slot's number; 0 while the slot is free */
    atomic_uint pins;
    uint32_t slot;
    /* Readable while pinned. */
    unsigned access;
    char *addr;
    uint64_t size;
    const struct trl_range_set *set;
    _Atomic int64_t until; /* 0 if it never expires */
    struct trl_tcp_key *next_free;
};

struct trl_tcp_keys {
    /* Each chunk is twice the last. None is moved or freed, so a look-up takes no lock. */
    struct trl_tcp_key *_Atomic chunks[TRL_TCP_KEY_CHUNKS];
    unsigned chunk_count;
    struct trl_tcp_key *free;
    uint64_t random[64];
    unsigned random_left;
    pthread_mutex_t lock;
    pthread_cond_t unpinned;
};

void trl_tcp_keys_init(struct trl_tcp_keys *keys);
/* No thread may use the table any more. */
void trl_tcp_keys_free(struct trl_tcp_keys *keys);

int trl_tcp_key_make(struct trl_tcp_keys *keys, const struct trl_span *span, unsigned access,
                     struct trl_tcp_key **key);
/* Returns once the key is unpinned, and it cannot be pinned again. */
void trl_tcp_key_end(struct trl_tcp_keys *keys, struct trl_tcp_key *key);

/* NULL unless `id`, which may be anything, is a live key's. */
struct trl_tcp_key *trl_tcp_key_pin(struct trl_tcp_keys *keys, uint64_t id);
void trl_tcp_key_unpin(struct trl_tcp_keys *keys, struct trl_tcp_key *key);
