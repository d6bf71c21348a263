/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What two plugins say to each other. A receive advertises its buffers, and the sender writes each
 * message into one of them. All else is a Tensorrail notification, addressed to a comm by its id.
 */
#pragma once

#include <tensorrail/tensorrail.h>

#include "abi.h"

#define GROUP_MAX 8
#define SPOOL_MESSAGES 128
#define HANDLE_MAGIC UINT64_C(0x313076636e6c7274) /* "trlncv01"; it versions the notes too */

/* What listen gives NCCL to carry to the sender. */
struct handle {
    uint64_t magic;
    uint64_t listener;
    uint64_t attempt; /* the comm that connect is making; only the sender's copy has one */
    char address[NCCL_HANDLE_SIZE - 3 * sizeof(uint64_t)];
};

enum note_type {
    NOTE_HELLO,   /* sender to listener */
    NOTE_ADVERT,  /* receiver to sender */
    NOTE_LANDED,  /* sender to receiver, as the write's notification */
    NOTE_ROOM,    /* receiver to sender, once: where its spool is */
    NOTE_SPOOLED, /* like NOTE_LANDED, for a write into the spool */
    NOTE_BYE,     /* either way; `to` is 0 from a sender that has had no advert */
};

struct note_head {
    uint64_t to, from;
    uint32_t type;
    uint32_t request; /* the receive's place among its comm's requests */
};

struct offer {
    uint64_t offset, capacity;
    int32_t tag;
    uint32_t ticket_size;
    uint8_t ticket[TRL_TICKET_MAX];
};

/* Only `count` offers travel. */
struct advert {
    struct note_head head;
    uint32_t sequence; /* notifications may overtake each other */
    uint32_t count;
    int32_t spool_tag;  /* the comm's first tag; messages with it are numbered from 0 */
    uint32_t delivered; /* every number below this has left the spool, or passed it by */
    struct offer offers[GROUP_MAX];
};

struct landed {
    struct note_head head;
    uint32_t buffer, size;
};

struct room {
    struct note_head head;
    struct offer offer;
};

struct spooled {
    struct note_head head;
    uint32_t number, offset, size, reserved;
};

union note {
    struct note_head head;
    struct advert advert;
    struct landed landed;
    struct room room;
    struct spooled spooled;
};

static inline size_t advert_size(uint32_t count)
{
    return offsetof(struct advert, offers) + count * sizeof(struct offer);
}

_Static_assert(sizeof(struct handle) == NCCL_HANDLE_SIZE, "NCCL copies this many bytes");
_Static_assert(sizeof(union note) <= TRL_NOTIFY_MAX, "a note is one notification");
