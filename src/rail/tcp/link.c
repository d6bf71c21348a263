/* SPDX-License-Identifier: Apache-2.0 */
#include "rail/tcp/link.h"

#include <openssl/crypto.h>

#include "base/error.h"

/* Work up to this size costs less to copy than to hand to a worker and back. */
#define NEAR_WORK_MAX (256 * TRL_KIB)
/* A backlog past this is worth more threads than one. */
#define NEAR_LOAD_MAX TRL_MIB
#define NEWS_PER_POLL 64
#define LAST_READS_MAX 64

void trl_tcp_link_fail(struct trl_tcp_link *link)
{
    struct trl_tcp_rail *rail = link->rail;
    char reason[TRL_ERROR_MAX];
    if (link->broken)
        return;
    link->broken = true;
    if (rail->hot == link)
        rail->hot = NULL;
    if (link->packets.fd >= 0)
        trl_loop_remove(&rail->near->loop, &link->packets);
    trl_text_copy(reason, sizeof(reason), trl_last_error(), TRL_ERROR_MAX);
    rail->base.env->up->failed(&link->base, reason);
}

/* ---- Packets -------------------------------------------------------------------------------- */

int trl_tcp_send(struct trl_link *base, const void *head, size_t head_size, const void *body,
                 size_t body_size)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    if (trl_unlikely(!link->proven || link->broken || trl_framer_backed_up(&link->framer)))
        return TRL_EAGAIN;
    int status = trl_framer_send(&link->framer, link->packets.fd, head, head_size, body, body_size);
    if (trl_unlikely(status == TRL_EAGAIN || trl_framer_backed_up(&link->framer)))
        trl_loop_change(&link->rail->near->loop, &link->packets, EPOLLIN | EPOLLOUT);
    return status;
}

static void on_packet(void *context, const void *packet, size_t size)
{
    struct trl_tcp_link *link = context;
    const struct trl_upcalls *up = link->rail->base.env->up;
    if (trl_unlikely(link->broken))
        return;
    if (trl_likely(link->proven)) {
        up->packet(&link->base, packet, size);
    } else if (size == sizeof(link->offer) && !CRYPTO_memcmp(packet, &link->offer, size)) {
        link->proven = true;
        up->writable(&link->base);
    } else {
        char text[TRL_ENDPOINT_TEXT];
        trl_error_set("%s is not the peer; check the routes to it",
                      trl_endpoint_text(&link->to, text));
        trl_tcp_link_fail(link);
    }
}

bool trl_tcp_read_packets(struct trl_tcp_link *link)
{
    struct trl_tcp_rail *rail = link->rail;
    int result =
        trl_framer_receive(&link->framer, link->packets.fd, rail->scratch, on_packet, link);
    if (trl_unlikely(result < 0))
        trl_tcp_link_fail(link);
    else if (result && !link->broken)
        rail->hot = link;
    return result != 0;
}

void trl_tcp_packets_ready(struct trl_watch *watch, uint32_t events)
{
    struct trl_tcp_link *link = trl_container(watch, struct trl_tcp_link, packets);
    if (events & ~(uint32_t)EPOLLOUT)
        trl_tcp_read_packets(link);
    if (!(events & EPOLLOUT) || link->broken)
        return;
    int status = trl_framer_flush(&link->framer, watch->fd);
    if (!status) {
        trl_loop_change(&link->rail->near->loop, watch, EPOLLIN);
        link->rail->base.env->up->writable(&link->base);
    } else if (status != TRL_EAGAIN) {
        trl_tcp_link_fail(link);
    }
}

/* ---- Work ----------------------------------------------------------------------------------- */

/* The socket for the work, or TRL_TCP_PACKETS if none has room. Ties go to the first bulk stream,
 * so a link dials only as many as it keeps busy. */
static unsigned choose_socket(const struct trl_tcp_link *link, const struct trl_work *work)
{
    const struct trl_tcp_lane *near = link->lanes[TRL_TCP_NEAR];
    if (work->bytes <= NEAR_WORK_MAX && near->load < NEAR_LOAD_MAX)
        return near->works < TRL_TCP_DEPTH ? TRL_TCP_NEAR : TRL_TCP_PACKETS;

    unsigned best = TRL_TCP_PACKETS;
    uint64_t least = UINT64_MAX;
    for (unsigned socket = TRL_TCP_BULK; socket < TRL_TCP_BULK + link->bulk; socket++) {
        const struct trl_tcp_lane *lane = link->lanes[socket];
        if (!lane || !lane->works)
            return socket;
        if (lane->works < TRL_TCP_DEPTH && lane->load < least) {
            best = socket;
            least = lane->load;
        }
    }
    return best;
}

int trl_tcp_post(struct trl_link *base, struct trl_work *const *work, int count)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    bool given[TRL_TCP_SOCKETS] = {false};
    int taken = 0;
    for (; taken < count && link->proven; taken++) {
        unsigned socket = choose_socket(link, work[taken]);
        if (socket == TRL_TCP_PACKETS)
            break;
        int status = link->lanes[socket] ? TRL_OK : trl_tcp_need_lane(link, socket);
        if (status)
            return status;
        struct trl_tcp_lane *lane = link->lanes[socket];
        lane->works++;
        lane->load += work[taken]->bytes;
        base->rail->offloaded += lane->engine->threaded;
        trl_tcp_lane_queue(lane, trl_tcp_frame_of(work[taken]));
        given[socket] = true;
    }
    /* The near lane comes last, since its copy is made here and now. */
    for (unsigned socket = TRL_TCP_BULK + link->bulk; socket-- > TRL_TCP_NEAR;)
        if (given[socket])
            trl_tcp_lane_kick(link->lanes[socket]);
    return taken;
}

static int obey_summons(struct trl_tcp_link *link, uint64_t summoned)
{
    int status = TRL_OK;
    for (; summoned && !status; summoned &= summoned - 1) {
        unsigned index = (unsigned)__builtin_ctzll(summoned);
        if (!link->dials || index >= link->bulk)
            return trl_fail(TRL_EPROTO, "the peer asked for a TCP stream that was not agreed");
        status = trl_tcp_need_lane(link, TRL_TCP_BULK + index);
    }
    return status;
}

static void deliver_lane(struct trl_tcp_lane *lane, struct trl_tcp_news *news)
{
    struct trl_tcp_link *link = lane->link;
    struct trl_rail *rail = link->base.rail;
    const struct trl_upcalls *up = rail->env->up;
    trl_list_each (frame, &news->done, struct trl_tcp_frame, entry) {
        lane->works--;
        lane->load -= frame->header.size;
        rail->offloaded -= lane->engine->threaded;
        up->done(&link->base, trl_tcp_work_of(frame), frame->status);
    }
    for (uint32_t i = atomic_load(&lane->landings_taken); i != news->landed; i++) {
        struct trl_tcp_landing landing = lane->stream.landings[i % TRL_TCP_LANDINGS];
        up->landed(&link->base, landing.imm, landing.size);
    }
    trl_tcp_lane_resume(lane, news);

    if (news->broken) {
        /* A peer that leaves closes all its sockets at once, and its last packets still count. */
        for (int i = 0; i < LAST_READS_MAX && link->packets.fd >= 0 && !link->broken; i++)
            if (!trl_tcp_read_packets(link))
                break;
        trl_error_set("%s", lane->reason);
        trl_tcp_link_fail(link);
    } else if (obey_summons(link, news->summoned)) {
        trl_tcp_link_fail(link);
    }
}

int trl_tcp_deliver(struct trl_tcp_rail *rail)
{
    int count = 0;
    for (; count < NEWS_PER_POLL; count++) {
        struct trl_tcp_news news;
        struct trl_tcp_lane *lane = trl_tcp_mail_take(&rail->mail, &news);
        if (!lane)
            break;
        deliver_lane(lane, &news);
    }
    return count;
}
