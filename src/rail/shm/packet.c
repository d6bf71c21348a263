/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Sends and polls for packets, and arms links for sleep. To arm a link, an end changes
 * `wants_packet` and then looks at the ring once more; the other end writes a packet and then looks
 * at `wants_packet`. The link stays armed until the doorbell is read, so a sleep costs nothing for
 * links that were quiet.
 */
#include "rail/shm/ring.h"
#include "rail/shm/shm.h"

/* A poll takes only this much. If messages outrun their receives, the rest stay in the ring, which
 * is cheaper than the core's queue of unexpected messages. */
#define BYTES_PER_POLL (2 * TRL_KIB)
#define BURST_AFTER_PACKETS 3
#define PREFETCH_AHEAD (UINT64_C(4) * TRL_SHM_LINE)
#define COLD_AFTER_POLLS 1024
#define COLD_LINKS_PER_POLL 2

static inline void make_hot(struct trl_shm_link *link)
{
    link->idle_polls = 0;
    if (trl_unlikely(!link->hot) && !link->failed) {
        link->hot = true;
        trl_list_move(&trl_shm_rail_of(link)->hot, &link->entry);
    }
}

void trl_shm_activate(struct trl_shm_link *link)
{
    if (!link->peer || link->failed)
        return;
    make_hot(link);
    trl_list_move(&trl_shm_rail_of(link)->unarmed, &link->unarmed_entry);
}

static inline void ring_if_wanted(struct trl_shm_link *link, _Atomic uint32_t *request,
                                  uint32_t *answered)
{
    uint32_t wanted = atomic_load(request);
    if (trl_unlikely(wanted != *answered)) {
        *answered = wanted;
        trl_shm_doorbell(link);
    }
}

/* A peer that lies about its position garbles only the packets that it is sent. */
static bool has_room(struct trl_shm_link *link, size_t size)
{
    link->tx_consumed = atomic_load(&link->peer->consumed);
    return trl_ring_fits(link->tx_at, size, link->tx_consumed);
}

static TRL_HOT int put(struct trl_shm_link *link, const void *head, const void *body, size_t size)
{
    link->tx_at = trl_ring_put(link->own->ring, link->tx_at, &link->tx_dirty_end, head, body, size);
    /* This multiplies the rate of a stream, but in a ping-pong it would add to the latency. */
    if (++link->unanswered > BURST_AFTER_PACKETS)
        trl_ring_prefetch(link->own->ring, link->tx_at + PREFETCH_AHEAD);
    make_hot(link); /* an answer is likely */
    ring_if_wanted(link, &link->peer->wants_packet, &link->answered_packet);
    return TRL_OK;
}

static __attribute__((noinline)) int send_any(struct trl_shm_link *link, const void *head,
                                              const void *body, size_t body_size)
{
    size_t size = TRL_PACKET_HEAD + body_size;
    if (size > TRL_SHM_PACKET_MAX)
        return trl_fail(TRL_EINVAL, "a packet of %zu bytes is too large for the shm rail", size);
    if (link->peer && (trl_ring_fits(link->tx_at, size, link->tx_consumed) || has_room(link, size)))
        return put(link, head, body, body_size);
    link->blocked = true;
    trl_shm_activate(link);
    return TRL_EAGAIN;
}

int trl_shm_send(struct trl_link *base, const void *head, size_t head_size, const void *body,
                 size_t body_size)
{
    struct trl_shm_link *link = trl_shm_link(base);
    (void)head_size; /* it is TRL_PACKET_HEAD */
    /* With a constant size, a packet that fills one line needs no call and hardly a branch. */
    if (body_size == TRL_SHM_ONE_LINE - TRL_PACKET_HEAD && trl_likely(link->peer) &&
        trl_likely(trl_ring_fits(link->tx_at, TRL_SHM_ONE_LINE, link->tx_consumed)))
        return put(link, head, body, TRL_SHM_ONE_LINE - TRL_PACKET_HEAD);
    return send_any(link, head, body, body_size);
}

/* `size` is what trl_ring_peek gave. False if no packet can have it. */
static TRL_HOT bool deliver(struct trl_shm_link *link, size_t size)
{
    struct trl_shm_rail *rail = trl_shm_rail_of(link);
    if (trl_unlikely(size > TRL_SHM_PACKET_MAX))
        return false;
    link->rx_at = trl_ring_take(link->peer->ring, link->rx_at, rail->packet, size);
    if (trl_unlikely(link->rx_at - link->rx_reported >= TRL_SHM_REPORT_EVERY)) {
        link->rx_reported = link->rx_at;
        atomic_store(&link->own->consumed, link->rx_at);
        ring_if_wanted(link, &link->peer->wants_room, &link->answered_room);
    }
    link->unanswered = 0;
    rail->base.env->up->packet(&link->base, rail->packet, size);
    return true;
}

__attribute__((noinline)) int trl_shm_deliver(struct trl_shm_link *link, uint64_t budget)
{
    int count = 0;
    for (uint64_t began = link->rx_at; link->rx_at - began < budget; count++) {
        int size = trl_ring_peek(link->peer->ring, link->rx_at);
        if (size < 0)
            break;
        if (!deliver(link, (size_t)size))
            return TRL_EPROTO;
    }
    return count;
}

static inline bool has_packet(const struct trl_shm_link *link)
{
    return trl_ring_peek(link->peer->ring, link->rx_at) >= 0;
}

static inline bool unblocked(struct trl_shm_link *link)
{
    return link->blocked && has_room(link, TRL_SHM_PACKET_MAX);
}

static int poll_hot(struct trl_shm_link *link)
{
    int events = 0, size = trl_ring_peek(link->peer->ring, link->rx_at);
    if (size >= 0 && trl_likely(link->unanswered == 1)) {
        /* In a ping-pong, the reply's cache line is prefetched while the reply is prepared. Looking
         * for a second packet would only delay the reply by a cache miss. */
        trl_ring_prefetch(link->own->ring, link->tx_at);
        events = deliver(link, (size_t)size) ? 1 : TRL_EPROTO;
    } else if (size >= 0) {
        events = trl_shm_deliver(link, BYTES_PER_POLL);
    }
    if (trl_unlikely(events < 0)) {
        trl_error_set("the peer put a malformed packet in shared memory");
        trl_shm_fail(link);
        return 1;
    }
    if (trl_unlikely(unblocked(link))) {
        link->blocked = false;
        trl_shm_env(link)->up->writable(&link->base);
        events++;
    }
    if (events || link->blocked) {
        link->idle_polls = 0;
    } else if (++link->idle_polls == COLD_AFTER_POLLS) {
        link->hot = false;
        trl_list_move(&trl_shm_rail_of(link)->cold, &link->entry);
    }
    return events;
}

int trl_shm_links_poll(struct trl_shm_rail *rail)
{
    for (int i = 0; i < COLD_LINKS_PER_POLL && !trl_list_empty(&rail->cold); i++) {
        struct trl_shm_link *link = trl_container(rail->cold.next, struct trl_shm_link, entry);
        if (has_packet(link))
            make_hot(link);
        else
            trl_list_move(&rail->cold, &link->entry);
    }
    int events = 0;
    trl_list_each (link, &rail->hot, struct trl_shm_link, entry)
        events += poll_hot(link);
    return events;
}

static bool arm_link(struct trl_shm_link *link)
{
    if (has_packet(link) || unblocked(link))
        return false; /* and the peer is spared a doorbell */
    atomic_fetch_add(&link->own->wants_packet, 1);
    if (link->blocked)
        atomic_fetch_add(&link->own->wants_room, 1);
    return !has_packet(link) && !unblocked(link);
}

enum trl_arm_result trl_shm_links_arm(struct trl_shm_rail *rail)
{
    trl_list_each (link, &rail->unarmed, struct trl_shm_link, unarmed_entry) {
        if (!arm_link(link)) {
            make_hot(link);
            return TRL_RAIL_BUSY;
        }
        trl_list_remove(&link->unarmed_entry);
    }
    return TRL_RAIL_ASLEEP;
}
