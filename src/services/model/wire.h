/* SPDX-License-Identifier: Apache-2.0 */
/* The model exchange's frames and manifests. docs/reference/model.md has their order. */
#pragma once

#include "base/util.h"

#define TRL_MODEL_PROTOCOL 3
#define TRL_MANIFEST_MAX TRL_GIB
#define TRL_MANIFEST_CHUNK (8 * TRL_MIB)
#define TRL_LABEL_MAX 128
#define TRL_SHARER_ADDRESS_MAX 512
#define TRL_LEADERS_MAX 8

enum trl_model_frame {
    /* These three begin an exchange. */
    TRL_MODEL_OPEN,
    TRL_MODEL_JOIN,
    TRL_MODEL_FOLLOW,
    /* From the side that began it. */
    TRL_MODEL_FETCH,
    TRL_MODEL_RENEW,
    TRL_MODEL_CONFIRM, /* with the 32 bits of enum trl_pull_confirm_flags */
    TRL_MODEL_CLOSE,
    /* From the other side. */
    TRL_MODEL_END,     /* with a status and a message */
    TRL_MODEL_WAITING, /* with a text that says what is on offer */
    TRL_MODEL_OFFER,
    TRL_MODEL_MANIFEST, /* its next bytes */
    TRL_MODEL_CONFIRMED,
    TRL_MODEL_LEADERS, /* an array of struct trl_wire_sharer, nearest first */
    TRL_MODEL_DIGESTS, /* of the next pieces, 64 bits each */
    TRL_MODEL_LAYOUT,  /* a struct trl_wire_place for each run, and then tickets */
    TRL_MODEL_HAVE,    /* 64 bits: how many pieces, from the first */
    TRL_MODEL_BYE,     /* in no exchange: the service is closing */
};

enum trl_wire_open_flags {
    TRL_OPEN_EXACT = 1U << 0,
    TRL_OPEN_OLDEST = 1U << 1, /* of the versions that fit, rather than the newest */
    TRL_OPEN_WAIVED = 1U << 2, /* in another run than `run`, the newest will do */
    TRL_OPEN_NOW = 1U << 3,    /* the puller does not wait, so it takes what is on offer */
};

/* The model's name follows. Every protocol begins with its number. */
struct trl_wire_open {
    uint32_t protocol, flags;
    uint64_t least, run;
    char label[TRL_LABEL_MAX];
};

/* A ticket for each region follows, and then the offer's `about`. */
struct trl_wire_offer {
    uint64_t version, run;
    uint64_t manifest_id, manifest_size;
    uint64_t region_count;
    uint64_t job, withdrawals;
};

/* A puller that serves others, or zeros. Its key admits them to one stream. */
struct trl_wire_sharer {
    uint8_t key[16];
    char address[TRL_SHARER_ADDRESS_MAX];
};

enum trl_wire_join_flags {
    TRL_JOIN_BY_RUN = 1U << 0, /* each run is one piece, whose digest is the same in any stream */
};

/* The stream's runs follow. */
struct trl_wire_join {
    uint64_t hold; /* the id of the exchange that holds the version */
    struct trl_wire_sharer sharer;
    uint64_t flags;
};

/* Where a run's first row lies, and how far apart its rows are. */
struct trl_wire_place {
    uint64_t region, offset, stride;
};

struct trl_wire_run {
    struct trl_wire_place place;
    uint64_t size, count; /* of its rows */
};

/* A manifest is these, end to end. Each is followed by its shape, start and extent, and by its name
 * and dtype, each with a NUL, and is padded to 8 bytes. */
struct trl_wire_shard {
    uint32_t name_size;
    uint16_t bits;
    uint8_t ndim, dtype_size;
    uint32_t kind, region;
    uint64_t offset;
    uint64_t size; /* of the whole weight */
    uint64_t dims[];
};
