/* SPDX-License-Identifier: Apache-2.0 */
/* Sends packets, spreads work over a link's sockets, and turns their events into upcalls. */
#include "rail/tcp/link.h"

#include <openssl/crypto.h>

#include "base/error.h"

/* Past this backlog, work goes to the workers, since one thread would be the bottleneck. */
#define POLLED_LOAD_MAX TRL_MIB
#define SOCKS_PER_POLL 64
#define LAST_READS_MAX 64
#define NO_SOCKET TRL_TCP_PACKETS /* that one never takes work */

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
        trl_loop_remove(&rail->polled->loop, &link->packets);
    trl_text_copy(reason, sizeof(reason), trl_last_error(), TRL_ERROR_MAX);
    rail->base.env->up->failed(&link->base, reason);
}

static void dial_pending(struct trl_tcp_link *link)
{
    for (uint64_t to_dial = link->to_dial; to_dial && !link->broken; to_dial &= to_dial - 1)
        trl_tcp_bulk_open(link, TRL_TCP_BULK + (unsigned)__builtin_ctzll(to_dial));
}

/* ---- Packets -------------------------------------------------------------------------------- */

int trl_tcp_send(struct trl_link *base, const void *head, size_t head_size, const void *body,
                 size_t body_size)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    if (trl_unlikely(!link->verified || link->broken || trl_framer_backed_up(&link->framer)))
        return TRL_EAGAIN;
    int status = trl_framer_send(&link->framer, link->packets.fd, head, head_size, body, body_size);
    if (trl_unlikely(status == TRL_EAGAIN || trl_framer_backed_up(&link->framer)))
        trl_loop_change(&link->rail->polled->loop, &link->packets, EPOLLIN | EPOLLOUT);
    return status;
}

static void on_packet(void *context, const void *packet, size_t size)
{
    struct trl_tcp_link *link = context;
    const struct trl_upcalls *up = link->rail->base.env->up;
    if (trl_unlikely(link->broken))
        return;
    if (trl_likely(link->verified)) {
        up->packet(&link->base, packet, size);
    } else if (size == sizeof(link->offer) && !CRYPTO_memcmp(packet, &link->offer, size)) {
        link->verified = true;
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
    link->packet_bytes += result > 0 ? (uint64_t)result : 0;
    return result != 0;
}

void trl_tcp_packets_ready(struct trl_watch *watch, uint32_t events)
{
    struct trl_tcp_link *link = trl_container(watch, struct trl_tcp_link, packets);
    if (events & ~(uint32_t)EPOLLOUT)
        trl_tcp_read_packets(link);
    if (trl_unlikely(link->to_dial)) /* the core's heartbeats serve as the timer */
        dial_pending(link);
    if (!(events & EPOLLOUT) || link->broken)
        return;
    int status = trl_framer_flush(&link->framer, watch->fd);
    if (!status) {
        trl_loop_change(&link->rail->polled->loop, watch, EPOLLIN);
        link->rail->base.env->up->writable(&link->base);
    } else if (status != TRL_EAGAIN) {
        trl_tcp_link_fail(link);
    }
}

/* ---- Work ----------------------------------------------------------------------------------- */

/* Returns the bulk stream for more work, or NO_SOCKET. Ties go to the first, and
 * another is opened only when all are busy, so a link has no more than it can use. */
static unsigned choose_bulk(struct trl_tcp_link *link)
{
    unsigned best = NO_SOCKET, absent = NO_SOCKET;
    uint64_t least = UINT64_MAX;
    bool coming = false;
    for (unsigned sock_id = TRL_TCP_BULK; sock_id < TRL_TCP_BULK + link->bulk; sock_id++) {
        const struct trl_tcp_sock *sock = link->socks[sock_id];
        if (!sock) {
            absent = absent == NO_SOCKET ? sock_id : absent;
        } else if (!sock->ready) {
            coming = true;
        } else if (!sock->works) {
            return sock_id;
        } else if (sock->works < TRL_TCP_DEPTH && sock->load < least) {
            best = sock_id;
            least = sock->load;
        }
    }
    if (absent != NO_SOCKET && !coming) {
        trl_tcp_bulk_open(link, absent);
        coming = link->socks[absent];
    }
    /* Wait for a stream that is connecting, or the first stream would get the whole backlog. */
    return coming ? NO_SOCKET : best;
}

/* The socket for the work, or NO_SOCKET if none has room. */
static unsigned choose_socket(struct trl_tcp_link *link, const struct trl_work *work)
{
    const struct trl_tcp_sock *polled = link->socks[TRL_TCP_POLLED];
    /* Small work costs less to copy than to hand to a worker and back. */
    if (work->bytes <= (uint64_t)link->base.rail->env->settings->tcp_near &&
        polled->load < POLLED_LOAD_MAX)
        return polled->works < TRL_TCP_DEPTH ? TRL_TCP_POLLED : NO_SOCKET;
    unsigned sock_id = choose_bulk(link);
    /* With nothing in flight, a refusal would wait for a stream that may never come. */
    return sock_id != NO_SOCKET || link->works ? sock_id : TRL_TCP_POLLED;
}

int trl_tcp_post(struct trl_link *base, struct trl_work *const *work, int count)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    bool given[TRL_TCP_SOCKETS] = {false};
    int taken = 0;
    for (; taken < count && link->verified; taken++) {
        unsigned sock_id = choose_socket(link, work[taken]);
        if (sock_id == NO_SOCKET)
            break;
        struct trl_tcp_sock *sock = link->socks[sock_id];
        link->works++;
        sock->works++;
        sock->load += work[taken]->bytes;
        base->rail->offloaded += sock->engine->threaded;
        struct trl_tcp_frame *frame = trl_tcp_frame_of(work[taken]);
        frame->sock_id = (uint8_t)sock_id;
        trl_tcp_sock_queue(sock, frame);
        given[sock_id] = true;
    }
    /* The polled socket comes last, since this thread does its copying and would delay the rest. */
    for (unsigned sock_id = TRL_TCP_BULK + link->bulk; sock_id-- > TRL_TCP_POLLED;)
        if (given[sock_id])
            trl_tcp_sock_kick(link->socks[sock_id]);
    return taken;
}

bool trl_tcp_detach(struct trl_link *base, struct trl_work *work)
{
    struct trl_tcp_frame *frame = (void *)work->scratch;
    trl_tcp_sock_detach(trl_tcp_link_of(base)->socks[frame->sock_id], frame);
    return true;
}

struct trl_progress trl_tcp_progress(struct trl_link *base)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    struct trl_progress progress = {.packets = link->packet_bytes};
    for (unsigned sock_id = TRL_TCP_POLLED; sock_id < TRL_TCP_BULK + link->bulk; sock_id++)
        if (link->socks[sock_id])
            progress.work += trl_tcp_sock_progress(link->socks[sock_id]);
    return progress;
}

void trl_tcp_link_add_sock(struct trl_tcp_sock *sock)
{
    struct trl_tcp_link *link = sock->link;
    sock->ready = true;
    if (link->verified && !link->broken)
        link->rail->base.env->up->writable(&link->base);
}

static int on_open(struct trl_tcp_sock *sock, uint64_t requested)
{
    struct trl_tcp_link *link = sock->link;
    if (!link->dials || requested >> (link->bulk - 1) > 1)
        return trl_fail(TRL_EPROTO, "the peer asked for a TCP stream that was not agreed");
    if (sock == link->socks[TRL_TCP_POLLED]) {
        link->to_dial |= requested;
        dial_pending(link);
    } else {
        trl_tcp_link_add_sock(sock);
    }
    return TRL_OK;
}

static void on_sock_broken(struct trl_tcp_sock *sock)
{
    struct trl_tcp_link *link = sock->link;
    /* A peer that leaves closes all its sockets at once, and its last packets still count. */
    for (int i = 0; i < LAST_READS_MAX && link->packets.fd >= 0 && !link->broken; i++)
        if (!trl_tcp_read_packets(link))
            break;
    trl_error_set("%s", sock->reason);
    if (sock->ready || link->broken) {
        trl_tcp_link_fail(link);
        return;
    }
    unsigned sock_id = TRL_TCP_BULK;
    while (link->socks[sock_id] != sock)
        sock_id++;
    trl_tcp_bulk_postpone(link, sock_id);
}

static void deliver_events(struct trl_tcp_sock *sock, struct trl_tcp_events *events)
{
    struct trl_tcp_link *link = sock->link;
    struct trl_rail *rail = link->base.rail;
    const struct trl_upcalls *up = rail->env->up;
    trl_list_each (frame, &events->done, struct trl_tcp_frame, entry) {
        link->works--;
        sock->works--;
        sock->load -= frame->header.size;
        rail->offloaded -= sock->engine->threaded;
        up->done(&link->base, trl_tcp_work_of(frame), frame->status);
    }
    for (uint32_t i = atomic_load(&sock->imms_taken); i != events->landed; i++) {
        struct trl_tcp_imm imm = sock->stream.imm_ring[i % TRL_TCP_IMM_RING];
        up->landed(&link->base, imm.imm, imm.size);
    }
    trl_tcp_sock_resume(sock, events);

    if (events->requested && on_open(sock, events->requested))
        trl_tcp_link_fail(link);
    else if (events->broken)
        on_sock_broken(sock);
}

int trl_tcp_deliver(struct trl_tcp_rail *rail)
{
    int count = 0;
    for (; count < SOCKS_PER_POLL; count++) {
        struct trl_tcp_events events;
        struct trl_tcp_sock *sock = trl_tcp_evq_pop(&rail->evq, &events);
        if (!sock)
            break;
        deliver_events(sock, &events);
    }
    return count;
}
