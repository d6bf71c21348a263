/* SPDX-License-Identifier: Apache-2.0 */
/* Notifications that wait to be read, and their flow control. They outlive the peer that sent
 * them. */
#include <string.h>

#include "base/log.h"
#include "rma/frag.h"

#define RETURN_AT (TRL_NOTIFY_CREDIT / 4)
/* Credit bounds each peer's share. This bounds what peers that have left can add up to. */
#define UNREAD_MAX (256 * TRL_MIB)

/* Long ones are rare, so three of the longest may wait where only 252 of 4 KiB may. */
static uint64_t cost_of(size_t size)
{
    return 64 + trl_min(size, TRL_NOTIFY_MAX) + (size > TRL_NOTIFY_MAX ? size / 64 : 0);
}

bool trl_notification_fits(const struct trl_peer *peer, size_t size)
{
    return peer->rma->notify_credit.used + cost_of(size) <= TRL_NOTIFY_CREDIT;
}

void trl_notification_spend(struct trl_peer *peer, size_t size)
{
    peer->rma->notify_credit.used += cost_of(size);
}

void trl_on_notify_credit(struct trl_peer *peer, const struct trl_wire_notify_credit *credit)
{
    if (credit->amount > peer->rma->notify_credit.used) {
        trl_conn_violation(&peer->conn, "returned credit that was never spent");
        return;
    }
    peer->rma->notify_credit.used -= credit->amount;
    trl_conn_mark_dirty(&peer->conn);
}

static void return_credit(struct trl_peer *peer, size_t size)
{
    struct trl_rma_peer *rma = peer->rma;
    rma->notify_credit.owed += cost_of(size);
    if (rma->notify_credit.owed < RETURN_AT)
        return;
    struct trl_wire_notify_credit *credit =
        trl_stream_put(&peer->conn, TRL_RECORD_NOTIFY_CREDIT, 0, sizeof(*credit));
    if (credit)
        credit->amount = rma->notify_credit.owed;
    rma->notify_credit.held -= rma->notify_credit.owed;
    rma->notify_credit.owed = 0;
}

/* ---- Topics --------------------------------------------------------------------------------- */

int trl_topic_get(struct trl_rma *rma, uint64_t id, struct trl_topic **out)
{
    struct trl_topic *topic = trl_map_get(&rma->topic_ids, id);
    if (!topic) {
        topic = trl_freelist_get(&rma->core->freelist, sizeof(*topic));
        if (!topic || trl_map_put(&rma->topic_ids, id, topic)) {
            trl_freelist_put(&rma->core->freelist, topic);
            return trl_fail_memory();
        }
        topic->id = id;
        trl_inbox_init(&topic->inbox);
        trl_list_append(&rma->topics, &topic->entry);
    }
    *out = topic;
    return TRL_OK;
}

static void free_topic(struct trl_rma *rma, struct trl_topic *topic)
{
    trl_map_remove(&rma->topic_ids, topic->id);
    trl_list_remove(&topic->entry);
    trl_freelist_put(&rma->core->freelist, topic);
}

/* ---- Arriving ------------------------------------------------------------------------------- */

static struct trl_kept *make(struct trl_peer *peer, size_t size)
{
    struct trl_kept *kept = trl_freelist_get(&peer->core->freelist, sizeof(*kept) + size);
    if (kept)
        kept->public = (struct trl_notification){peer->conn.id, size, kept->payload};
    return kept;
}

void trl_notification_drop_partial(struct trl_peer *peer)
{
    if (peer->rma->partial)
        trl_freelist_discard(peer->rma->partial);
    peer->rma->partial = NULL;
    peer->rma->partial_size = 0;
}

void trl_on_notify_part(struct trl_peer *peer, const struct trl_wire_notify_part *part)
{
    struct trl_rma_peer *rma = peer->rma;
    uint32_t size = (uint32_t)trl_wire_tail_size(part);
    if (!part->offset && part->total <= TRL_NOTIFY_LONG_MAX) {
        trl_notification_drop_partial(peer);
        rma->partial = make(peer, part->total);
        if (!rma->partial) {
            trl_conn_fail_memory(&peer->conn);
            return;
        }
    }
    if (!rma->partial || part->offset != rma->partial_size ||
        !trl_within(part->offset, size, rma->partial->public.size)) {
        trl_conn_violation(&peer->conn, "sent a stray part of a notification");
        return;
    }
    memcpy(rma->partial->payload + part->offset, trl_wire_tail(part), size);
    rma->partial_size += size;
}

static int keep(struct trl_peer *peer, uint64_t id, const void *payload, size_t size)
{
    struct trl_core *core = peer->core;
    struct trl_topic *topic;
    if (core->rma->notification_bytes > UNREAD_MAX)
        return trl_fail(TRL_ELIMIT, "256 MiB of notifications are unread; the node must call "
                                    "trl_topic_next or trl_next_notification");
    int status = trl_topic_get(core->rma, id, &topic);
    if (status)
        return status;
    struct trl_kept *kept = size > TRL_INLINE_MAX ? peer->rma->partial : make(peer, size);
    if (!kept)
        return trl_fail_memory();
    if (size > TRL_INLINE_MAX)
        peer->rma->partial = NULL;
    else
        memcpy(kept->payload, payload, size);
    core->rma->notification_bytes += sizeof(*kept) + size;
    trl_inbox_put(core, &topic->inbox, &kept->entry);
    return TRL_OK;
}

static int answer_probe(const struct trl_core *core, const uint8_t *service, size_t size)
{
    if (size != 1)
        return trl_fail(TRL_EINVAL, "the topic UINT64_MAX is reserved; pick another");
    return core->service_mask & trl_bit(*service % 64)
               ? TRL_OK
               : trl_fail(TRL_ENOMETHOD, "the node does not have that service open");
}

int trl_notification_add(struct trl_peer *peer, uint64_t topic, const void *payload, size_t size,
                         int status)
{
    struct trl_rma_peer *rma = peer->rma;
    rma->notify_credit.held += cost_of(size);
    if (rma->notify_credit.held > TRL_NOTIFY_CREDIT) {
        trl_conn_violation(&peer->conn, "sent more notifications than it had credit for");
        return TRL_EPROTO;
    }
    if (size > TRL_INLINE_MAX && (rma->partial_size != size || rma->partial->public.size != size)) {
        trl_conn_violation(&peer->conn, "ended a notification without all of its parts");
        return TRL_EPROTO;
    }
    if (!status)
        status = topic == TRL_TOPIC_PROBE ? answer_probe(peer->core, payload, size)
                                          : keep(peer, topic, payload, size);
    if (status || topic == TRL_TOPIC_PROBE)
        return_credit(peer, size);
    trl_notification_drop_partial(peer);
    return status;
}

/* ---- Reading -------------------------------------------------------------------------------- */

struct trl_kept *trl_notification_first(const struct trl_core *core, uint64_t topic)
{
    const struct trl_topic *found = trl_map_get(&core->rma->topic_ids, topic);
    return found ? trl_list_first(&found->inbox.items, struct trl_kept, entry) : NULL;
}

void trl_notification_take(struct trl_core *core, uint64_t topic, struct trl_kept *kept)
{
    struct trl_topic *found = trl_map_get(&core->rma->topic_ids, topic);
    struct trl_peer *peer = trl_map_get(&core->peer_ids, kept->public.peer_id);
    if (peer)
        return_credit(peer, kept->public.size);
    core->rma->notification_bytes -= sizeof(*kept) + kept->public.size;
    trl_inbox_take(core, &found->inbox, &kept->entry);
    if (trl_list_empty(&found->inbox.items) && found->inbox.fd < 0)
        free_topic(core->rma, found);
}

void trl_notifications_free(struct trl_rma *rma)
{
    size_t count = 0;
    trl_list_each (topic, &rma->topics, struct trl_topic, entry) {
        trl_list_each (kept, &topic->inbox.items, struct trl_kept, entry) {
            trl_freelist_discard(kept);
            count++;
        }
        free_topic(rma, topic);
    }
    if (count)
        trl_log(TRL_LOG_WARN, "the node closed with %zu of its notifications unread", count);
}
