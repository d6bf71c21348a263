/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The core and its peers, as every layer from here up sees them. Each part is written by the folder
 * that its comment names. The core has no socket, thread or clock: the node tells it the time,
 * calls in under one lock, and runs the deferred work before it unlocks.
 */
#pragma once

#include "base/freelist.h"
#include "base/map.h"
#include "mem/region.h"
#include "op/stats.h"

/* Things that a user waits for. */
struct trl_inbox {
    struct trl_list items;
    int fd; /* the node's, or -1 */
};

struct trl_core_hooks {
    int (*random)(struct trl_core *core, uint64_t *value);
    /* Optional. With it, the node need not set `now` before a post. */
    int64_t (*clock)(void);
    /* An inbox that has a descriptor has become empty, or has ceased to be. */
    void (*inbox)(struct trl_inbox *inbox);
    /* The dialled peer needs a new control link. Repeated until it has one. */
    void (*redial)(struct trl_peer *peer);
    /* The peer has ended, and takes no further control link. */
    void (*parted)(struct trl_peer *peer);
};

/* A notification on this topic is never kept. Its one byte asks whether that service is open. */
#define TRL_TOPIC_PROBE UINT64_MAX

struct trl_core {
    struct trl_context ctx; /* conn */
    const struct trl_core_hooks *hooks;
    struct trl_freelist freelist;

    /* op */
    bool service_due;    /* a service has an event to handle */
    bool flooded;        /* ops go untimed, but for a sample whenever `untimed` has run out */
    unsigned untimed;    /* small ops that may yet go without a look at the clock */
    int64_t interval_at; /* since when `interval_ops` ops were timed */
    unsigned interval_ops;
    struct trl_timer sweep;
    struct trl_list unswept;      /* peers that may have untimed ops */
    struct trl_list stream_waits; /* ops */
    struct trl_trace *trace;
    struct trl_list counted; /* peers, until they are freed */

    struct trl_rma *rma; /* rma */

    struct trl_list lazy_channels; /* tag: those that may have lazy receives */

    /* node */
    struct trl_list peers;
    struct trl_map peer_ids;
    uint64_t last_peer_id;
    int64_t callers;        /* peers that dialled this node and have not ended */
    uint64_t departed_size; /* memory of those that have ended unaccepted */
    struct trl_inbox arrivals;
    struct trl_list services;
    uint64_t service_mask; /* of those, by the low bits of their channels */
    uint64_t last_service_op;

    struct trl_memory memory;                     /* mem */
    struct trl_totals retired[TRL_RAILS_MAX + 1]; /* op: of peers that are gone; the last, of all */
};

struct trl_peer {
    struct trl_core *core;
    struct trl_rma_peer *rma; /* rma */
    struct trl_tag_peer *tag; /* tag */

    /* op */
    struct trl_list ops; /* in the order of their posts */
    struct trl_list unswept, counted;

    struct trl_conn conn; /* conn */

    /* node */
    unsigned refs, handles;
    struct trl_list entry, arrival;
    uint64_t unread_size; /* memory that it holds, once it has ended unaccepted */
    void *handshake;

    /* op */
    struct trl_counters overall;    /* its ops, whatever their rails */
    struct trl_counters counters[]; /* by slot */
};

static inline struct trl_peer *trl_peer_of(const struct trl_conn *conn)
{
    return trl_container(conn, struct trl_peer, conn);
}

static inline struct trl_core *trl_core_of(const struct trl_region *region)
{
    return trl_container(region->memory, struct trl_core, memory);
}

static inline void trl_core_read_clock(struct trl_core *core)
{
    if (core->hooks->clock)
        core->ctx.now = core->hooks->clock();
}

/* The next op looks at the clock again. */
static inline void trl_core_end_flood(struct trl_core *core)
{
    core->untimed = 0;
    core->flooded = false;
}

static inline int trl_core_check(const struct trl_core *core)
{
    return trl_context_check(&core->ctx);
}

/* `staging` is why the bytes were staged, or NULL. */
static inline void trl_peer_count(struct trl_peer *peer, const struct trl_slot *slot, bool sent,
                                  uint64_t bytes, const char *staging)
{
    struct trl_counters *counters = &peer->counters[slot->index];
    *(sent ? &counters->sent : &counters->received) += bytes;
    if (trl_unlikely(staging))
        trl_stats_staged(peer, slot, bytes, staging);
}

static inline void trl_peer_count_retry(struct trl_peer *peer, const struct trl_slot *slot)
{
    peer->counters[slot->index].retries++;
}

static inline void trl_inbox_init(struct trl_inbox *inbox)
{
    trl_list_init(&inbox->items);
    inbox->fd = -1;
}

static inline void trl_inbox_put(struct trl_core *core, struct trl_inbox *inbox,
                                 struct trl_list *item)
{
    bool was_empty = trl_list_empty(&inbox->items);
    trl_list_append(&inbox->items, item);
    core->ctx.wake = true;
    if (trl_unlikely(inbox->fd >= 0) && was_empty)
        core->hooks->inbox(inbox);
}

static inline void trl_inbox_take(struct trl_core *core, struct trl_inbox *inbox,
                                  struct trl_list *item)
{
    trl_list_remove(item);
    if (inbox->fd >= 0 && trl_list_empty(&inbox->items))
        core->hooks->inbox(inbox);
}

/* Takes all the items before `rest`, and touches none of them. There is at least one. */
static inline void trl_inbox_take_before(struct trl_core *core, struct trl_inbox *inbox,
                                         struct trl_list *rest)
{
    inbox->items.next = rest;
    rest->prev = &inbox->items;
    if (inbox->fd >= 0 && trl_list_empty(&inbox->items))
        core->hooks->inbox(inbox);
}
