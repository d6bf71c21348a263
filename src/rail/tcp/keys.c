/* SPDX-License-Identifier: Apache-2.0 */
/* A link's key table. Worker threads look keys up and pin them without a lock. */
#include "rail/tcp/keys.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"

/* Chunk n holds the slots from FIRST_SLOT << n to just under twice that, so no id is 0. */
#define FIRST_BITS 4
#define FIRST_SLOT (1U << FIRST_BITS)
#define SLOT_BITS (FIRST_BITS + TRL_TCP_KEY_CHUNKS)
#define SLOT_MASK ((1U << SLOT_BITS) - 1)

void trl_tcp_keys_init(struct trl_tcp_keys *keys)
{
    memset(keys, 0, sizeof(*keys));
    pthread_mutex_init(&keys->lock, NULL);
    pthread_cond_init(&keys->unpinned, NULL);
}

void trl_tcp_keys_free(struct trl_tcp_keys *keys)
{
    for (unsigned i = 0; i < keys->chunk_count; i++)
        free(keys->chunks[i]);
    pthread_cond_destroy(&keys->unpinned);
    pthread_mutex_destroy(&keys->lock);
}

static int add_chunk(struct trl_tcp_keys *keys)
{
    uint32_t count = FIRST_SLOT << keys->chunk_count;
    if (keys->chunk_count == TRL_TCP_KEY_CHUNKS)
        return trl_fail(TRL_ELIMIT, "a TCP link holds at most %u keys; revoke some grants",
                        count - FIRST_SLOT);
    struct trl_tcp_key *chunk = calloc(count, sizeof(*chunk));
    if (!chunk)
        return trl_fail_memory();
    for (uint32_t i = 0; i < count; i++) {
        chunk[i].slot = count + i;
        chunk[i].next_free = i + 1 < count ? &chunk[i + 1] : NULL;
    }
    keys->free = chunk;
    atomic_store(&keys->chunks[keys->chunk_count++], chunk);
    return TRL_OK;
}

int trl_tcp_key_make(struct trl_tcp_keys *keys, const struct trl_span *span, unsigned access,
                     struct trl_tcp_key **key)
{
    int status = keys->free ? TRL_OK : add_chunk(keys);
    if (!status && !keys->random_left)
        status = trl_random(keys->random, sizeof(keys->random));
    if (status)
        return status;
    keys->random_left = (keys->random_left ? keys->random_left : TRL_COUNT(keys->random)) - 1;

    struct trl_tcp_key *made = keys->free;
    keys->free = made->next_free;
    made->addr = span->addr;
    made->size = span->size;
    made->set = span->set;
    made->access = access;
    atomic_store_explicit(&made->until, 0, memory_order_relaxed);
    atomic_store_explicit(&made->id, keys->random[keys->random_left] << SLOT_BITS | made->slot,
                          memory_order_release);
    *key = made;
    return TRL_OK;
}

/* This side clears the id and then reads the pins; a pin counts itself and then reads the id. All
 * four are sequentially consistent, so one of the two sees the other. */
void trl_tcp_key_end(struct trl_tcp_keys *keys, struct trl_tcp_key *key)
{
    atomic_store(&key->id, 0);
    if (atomic_load(&key->pins)) {
        pthread_mutex_lock(&keys->lock);
        while (atomic_load(&key->pins))
            pthread_cond_wait(&keys->unpinned, &keys->lock);
        pthread_mutex_unlock(&keys->lock);
    }
    key->next_free = keys->free;
    keys->free = key;
}

struct trl_tcp_key *trl_tcp_key_pin(struct trl_tcp_keys *keys, uint64_t id)
{
    uint32_t slot = id & SLOT_MASK;
    if (slot < FIRST_SLOT)
        return NULL;
    unsigned top = 31 - (unsigned)__builtin_clz(slot);
    struct trl_tcp_key *chunk = atomic_load(&keys->chunks[top - FIRST_BITS]);
    if (!chunk)
        return NULL;

    /* Look first, so that a flood of dead ids cannot keep trl_tcp_key_end waiting. */
    struct trl_tcp_key *key = &chunk[slot - (1U << top)];
    if (atomic_load(&key->id) != id)
        return NULL;
    atomic_fetch_add(&key->pins, 1);
    int64_t until = atomic_load(&key->until);
    if (trl_likely(atomic_load(&key->id) == id && (!until || trl_now() < until)))
        return key;
    trl_tcp_key_unpin(keys, key);
    return NULL;
}

void trl_tcp_key_unpin(struct trl_tcp_keys *keys, struct trl_tcp_key *key)
{
    if (atomic_fetch_sub(&key->pins, 1) == 1 && !atomic_load(&key->id)) {
        pthread_mutex_lock(&keys->lock);
        pthread_cond_broadcast(&keys->unpinned);
        pthread_mutex_unlock(&keys->lock);
    }
}
