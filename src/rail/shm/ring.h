/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One direction of a link's packets. A packet starts a cache line with a header, which holds its
 * size and the ring's lap, so the reader polls the very line that brings the bytes: a packet of up
 * to 56 bytes moves one line between the cores. The reader never writes to the ring, and reports
 * its position only a few times a lap.
 */
#pragma once

#include "rail/rail.h"
#include "rail/shm/bypass.h"

#define TRL_SHM_ONE_LINE (TRL_SHM_LINE - TRL_SHM_HEADER)
#define TRL_SHM_REPORT_EVERY (TRL_SHM_RING / 4)
/* A longer body bypasses the cache. Between two dies, that is four times as fast as taking each
 * line from the reader's cache and handing it back. */
#define TRL_SHM_CACHED_MAX 1536

static inline _Atomic uint32_t *trl_ring_header(char *ring, uint64_t at)
{
    return (_Atomic uint32_t *)(void *)(ring + at % TRL_SHM_RING);
}

/* Counts from 1, so that a new ring reads as empty. */
static inline uint16_t trl_ring_lap(uint64_t at)
{
    return (uint16_t)(at / TRL_SHM_RING + 1);
}

/* Where the packet after one of `size` bytes at `at` starts. */
static inline uint64_t trl_ring_next(uint64_t at, size_t size)
{
    if (size <= TRL_SHM_ONE_LINE)
        return at + TRL_SHM_LINE;
    return trl_min(at + trl_round_up(TRL_SHM_HEADER + size, TRL_SHM_LINE),
                   trl_round_up(at + 1, TRL_SHM_RING));
}

/* The line after the packet must be free as well: trl_ring_put may write to it. */
static inline bool trl_ring_fits(uint64_t at, size_t size, uint64_t consumed)
{
    return trl_ring_next(at, size) - consumed < TRL_SHM_RING;
}

/* Returns the next position. Sequentially consistent, for the doorbell's sake. `*dirty_end` is how
 * far lines may begin with the payload of the lap before. */
static TRL_HOT uint64_t trl_ring_put(char *ring, uint64_t at, uint64_t *dirty_end, const void *head,
                                     const void *body, size_t body_size)
{
    size_t size = TRL_PACKET_HEAD + body_size;
    uint64_t next = trl_ring_next(at, size);

    /* Old payload may look like the next header. Even a look at that moves a second line. */
    _Atomic uint32_t *stale = trl_ring_header(ring, next);
    if (trl_unlikely(next < *dirty_end) &&
        (uint16_t)atomic_load_explicit(stale, memory_order_relaxed) == trl_ring_lap(next))
        atomic_store_explicit(stale, trl_ring_lap(next) ^ 0x8000U, memory_order_relaxed);
    if (size > TRL_SHM_ONE_LINE)
        *dirty_end = next + TRL_SHM_RING;

    char *bytes = ring + at % TRL_SHM_RING + TRL_SHM_HEADER;
    if (body_size <= TRL_SHM_CACHED_MAX) {
        trl_copy_small(bytes + TRL_PACKET_HEAD, body, body_size);
    } else {
        trl_bypass_copy(bytes + TRL_PACKET_HEAD, body, body_size);
        trl_bypass_end();
    }
    memcpy(bytes, head, TRL_PACKET_HEAD);
    atomic_store(trl_ring_header(ring, at), (uint32_t)size << 16 | trl_ring_lap(at));
    return next;
}

/* Prefetches a line for writing, ahead of the packet that will go there. */
static inline void trl_ring_prefetch(const char *ring, uint64_t at)
{
#ifdef __x86_64__ /* where the builtin would prefetch for reading, short of -mprfchw */
    __asm__ volatile("prefetchw %0" : : "m"(ring[at % TRL_SHM_RING]));
#else
    __builtin_prefetch(&ring[at % TRL_SHM_RING], 1);
#endif
}

/* The unchecked size of the packet at `at`, or -1 if there is none yet. */
static inline int trl_ring_peek(char *ring, uint64_t at)
{
    uint32_t header = atomic_load(trl_ring_header(ring, at));
    return (uint16_t)header == trl_ring_lap(at) ? (int)(header >> 16) : -1;
}

/* Copies the packet out, and returns the next position. `to` holds TRL_SHM_PACKET_MAX bytes. */
static inline uint64_t trl_ring_take(const char *ring, uint64_t at, char *to, size_t size)
{
    const char *bytes = ring + at % TRL_SHM_RING + TRL_SHM_HEADER;
    if (trl_likely(size <= TRL_SHM_ONE_LINE))
        memcpy(to, bytes, TRL_SHM_ONE_LINE); /* a constant size needs no call */
    else
        memcpy(to, bytes, size);
    return trl_ring_next(at, size);
}
