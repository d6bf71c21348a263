/* SPDX-License-Identifier: Apache-2.0 */
/* The records of one-sided transfers. */
#pragma once

#include "conn/wire.h"

enum trl_rma_record {
    TRL_RECORD_INLINE = 1,
    TRL_RECORD_DONE,
    TRL_RECORD_NOTIFY_CREDIT,
    TRL_RECORD_KEY_REQUEST,
    TRL_RECORD_KEY,
    TRL_RECORD_GRANT_END,
    TRL_RECORD_DRAINED,
    TRL_RECORD_PULL,
    TRL_RECORD_STAGE,
    TRL_RECORD_CHECK,
    TRL_RECORD_RESULT,
    TRL_RECORD_RELEASE,
    TRL_RECORD_PREFER_NICS,
    TRL_RECORD_NOTIFY_PART,
    TRL_RECORD_RANGES_REQUEST,
    TRL_RECORD_RANGES,
    TRL_RMA_RECORDS
};

/* The low two bits are enum trl_access. */
enum trl_record_flags {
    TRL_WIRE_DRAIN = 1U << 2, /* answer once no work uses the grant's keys */
    TRL_WIRE_NOTIFY = 1U << 3,
    TRL_WIRE_STAGED = 1U << 4,
    TRL_WIRE_FLUSH = 1U << 5,   /* writes through this key are visible only after a flush */
    TRL_WIRE_TOUCHED = 1U << 6, /* the destination may have changed */
    TRL_WIRE_CHECKSUM = 1U << 7,
    TRL_WIRE_FAR = 1U << 8,    /* other NICs are nearer to the memory behind this key */
    TRL_WIRE_TOPIC = 1U << 9,  /* the notification's topic is not 0 */
    TRL_WIRE_BATCH = 1U << 10, /* the request is for one of an op's many transfers */
    TRL_WIRE_MORE = 1U << 11,  /* another of them follows at once */
    /* On a key, its owner will pack small blocks. On a stage request, it is only asked to. */
    TRL_WIRE_PACK = 1U << 12,
};

/* A write's immediate names the grant of a receive. With this bit, the write is all of its
 * message. */
#define TRL_IMM_WHOLE (UINT32_C(1) << 31)

#define TRL_NOTIFY_CREDIT TRL_MIB
#define TRL_INLINE_MAX (64 * TRL_KIB)
#define TRL_REMOTE_BLOCKS_MAX 16384

/* A small read or write, a notification, or both. What follows is the topic, with TRL_WIRE_TOPIC;
 * the notification, unless it is over TRL_INLINE_MAX and has come in parts; and a write's bytes. */
struct TRL_WIRE trl_wire_inline {
    struct trl_record head;
    uint64_t grant, offset;
    uint32_t size, notify_size;
};

/* Bytes of a long notification follow. An offset of 0 abandons the one before. */
struct TRL_WIRE trl_wire_notify_part {
    struct trl_record head;
    uint32_t offset, total;
};

/* Answers the oldest `count` inline records. A read's bytes follow, or a failure's text. */
struct TRL_WIRE trl_wire_done {
    struct trl_record head;
    int32_t status;
    uint32_t count;
};

struct TRL_WIRE trl_wire_notify_credit {
    struct trl_record head;
    uint64_t amount;
};

struct TRL_WIRE trl_wire_key_request {
    struct trl_record head;
    uint64_t grant;
    struct trl_wire_link link;
};

/* A failure's text follows. */
struct TRL_WIRE trl_wire_key {
    struct trl_record head;
    uint64_t grant;
    struct trl_wire_link link;
    uint64_t id, base;
    int64_t lifetime; /* nanoseconds that the grant has left, or 0 if it never expires */
    int64_t status;
};

struct TRL_WIRE trl_wire_ranges_request {
    struct trl_record head;
    uint64_t grant, first;
};

/* Some of a scattered grant's ranges follow, or a failure's text. */
struct TRL_WIRE trl_wire_ranges {
    struct trl_record head;
    uint64_t grant;
    uint32_t first, total;
    int64_t status;
};

/* A grant's end, or the answer that it has drained. */
struct TRL_WIRE trl_wire_grant {
    struct trl_record head;
    uint64_t grant;
};

/* Pull, stage or check. Blocks follow, with `local` in the grant and `remote` under the key. */
struct TRL_WIRE trl_wire_remote {
    struct trl_record head;
    uint64_t request, grant;
    struct trl_wire_link link;
    uint64_t id, base;
    uint32_t kind; /* of the memory behind the key */
    uint32_t list; /* if not 0, cache the blocks there; with no blocks, use those that it has */
    int64_t lease; /* if not 0, nanoseconds from its arrival, after which a pull lands nothing */
};

/* A failure's text follows. */
struct TRL_WIRE trl_wire_result {
    struct trl_record head;
    uint64_t request;
    uint64_t id, base; /* a bounce buffer's key; a check or a checked pull has its sum in `id` */
    int64_t status;
};

/* The reader has finished with the bounce buffer of a stage request. */
struct TRL_WIRE trl_wire_release {
    struct trl_record head;
    uint64_t request;
};

/* The sender could not map this side's GPU memory, and its NICs reach its own. */
struct TRL_WIRE trl_wire_prefer_nics {
    struct trl_record head;
};
