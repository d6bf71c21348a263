/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the two ends of a same-host link share. Each end writes a segment of its own and maps the
 * other's read-only. The other end may change its segment at any moment: copy, then check.
 */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

#define TRL_SHM_LINE 64
#define TRL_SHM_APART 128 /* CPUs fetch lines in pairs */
#define TRL_SHM_RING (64 * TRL_KIB)
#define TRL_SHM_HEADER 8 /* of a packet; only half is used, but the packet's words stay aligned */
#define TRL_SHM_PACKET_MAX (16 * TRL_KIB - TRL_SHM_HEADER)

/* Extent n of a link's key table has TRL_SHM_SLOTS << 3n slots. Extent 0 is in the segment. */
#define TRL_SHM_SLOTS 128
#define TRL_SHM_EXTENTS 6
/* A key's id, from the top: generation, extent, index in the extent. */
#define TRL_SHM_INDEX_BITS 22
#define TRL_SHM_EXTENT_BITS 3

struct trl_shm_address {
    char boot_id[36];
    uint32_t reserved;
    uint64_t network; /* the namespace, which abstract sockets do not leave; 0 if unknown */
};

struct trl_shm_offer {
    uint64_t name[2];          /* of the abstract socket where the dialling side waits */
    uint8_t answer_cookie[16]; /* the cookie that the answering side sends there */
    uint8_t dial_cookie[16];   /* the cookie that the dialling side sends back */
};

/* A range that is exported for as long as `key` holds the key's id. */
struct trl_shm_slot {
    _Atomic uint64_t key;
    _Atomic uint64_t addr, size;
    _Atomic uint64_t share; /* the number of the share that contains it, or 0 */
};

enum trl_shm_refusal {
    TRL_SHM_NO_PTRACE = 1U << 0,
    TRL_SHM_NO_DEVICES = 1U << 1,
    /* Why TRL_SHM_NO_PTRACE is set, if it is not for want of the right to ptrace. */
    TRL_SHM_BY_SETTING = 1U << 2,
    TRL_SHM_BY_PID_NAMESPACE = 1U << 3,
    TRL_SHM_BY_SECCOMP = 1U << 4,
};

struct trl_shm_segment {
    /* A change asks for one doorbell: after the next packet, or once `consumed` next moves. */
    _Atomic uint32_t wants_packet, wants_room;
    _Atomic uint32_t closed;
    _Atomic uint32_t refusals; /* the ways in which this end cannot read */
    char apart_1[TRL_SHM_APART - 4 * sizeof(uint32_t)];
    _Atomic uint64_t consumed; /* of the other end's ring */
    char apart_2[TRL_SHM_APART - sizeof(uint64_t)];
    struct trl_shm_slot slots[TRL_SHM_SLOTS];
    /* The last packet of a lap runs on past the end, so that none is ever cut in two. */
    char ring[TRL_SHM_RING + TRL_SHM_PACKET_MAX];
};

_Static_assert(offsetof(struct trl_shm_segment, ring) % TRL_SHM_APART == 0, "packets start lines");

/* Control messages go over the link's socket. Each of them also serves as a doorbell. */
enum trl_shm_ctrl_type {
    TRL_SHM_DOORBELL,
    TRL_SHM_HELLO,  /* with the segment's descriptor */
    TRL_SHM_EXTENT, /* with the descriptor of the key table's next extent */
    TRL_SHM_SHARE,  /* with a trl_share's descriptors, and followed by its blob */
    TRL_SHM_DROP,
};

struct trl_shm_ctrl_msg {
    uint32_t type;
    uint32_t fd_count; /* as sent; fewer arrive when either end runs out of descriptors */
    union {
        struct {
            uint8_t cookie[16];
            uint64_t canary_addr, canary; /* 0 forbids process_vm_readv */
        } hello;
        struct {
            uint64_t number; /* counts up from 1; all that TRL_SHM_DROP has */
            uint64_t kind, addr, size;
        } share;
    };
};

static inline size_t trl_shm_extent_slots(unsigned extent)
{
    return (size_t)TRL_SHM_SLOTS << (3 * extent);
}
