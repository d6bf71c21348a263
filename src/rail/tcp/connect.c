/* SPDX-License-Identifier: Apache-2.0 */
/* Opens and closes links and their sockets. Only the side that offers ever dials, so one open port
 * is enough. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <openssl/crypto.h>

#include "base/error.h"
#include "base/interface.h"
#include "base/log.h"
#include "base/os.h"
#include "rail/tcp/link.h"

#define BULK_RETRY TRL_SEC

enum fit {
    FIT_ROUTED = 1,
    FIT_HANDSHAKE,
    FIT_SUBNET
};

struct dial {
    struct trl_watch watch;
    struct trl_list entry;
    struct trl_tcp_link *link;
    unsigned sock_id;
};

/* ---- Routes --------------------------------------------------------------------------------- */

/* Finds the address to dial. Returns how well it suits this rail, as an enum fit, or a failure. */
static int resolve_route(const struct trl_tcp_rail *rail, const struct trl_route *route,
                         struct trl_endpoint *to)
{
    const struct trl_endpoint *bound = &rail->bound;
    char text[TRL_ENDPOINT_TEXT], bound_text[TRL_ENDPOINT_TEXT];
    memcpy(to, route->address->bytes, sizeof(*to));
    if (route->address->size != sizeof(*to) ||
        (to->version && to->version != 4 && to->version != 6))
        return trl_fail(TRL_EPROTO, "the peer's TCP rail has a malformed address");
    bool named = to->version != 0;
    if (named)
        to->scope = bound->version ? bound->scope : route->endpoint.scope;
    else
        *to = route->endpoint;

    bool loopback = trl_endpoint_is_loopback(to);
    if (named && (loopback || trl_endpoint_is_wildcard(to)) &&
        !trl_endpoint_is_loopback(&route->endpoint))
        return trl_fail(TRL_ECONNECT,
                        "the peer's TCP rail is on loopback (%s), and the peer is "
                        "not; name another interface there",
                        trl_endpoint_text(to, text));
    if (!bound->version)
        return named ? FIT_ROUTED : FIT_HANDSHAKE;
    if (bound->version != to->version || (trl_endpoint_is_loopback(bound) && !loopback))
        return trl_fail(TRL_ECONNECT, "%s cannot be reached from %s; name another interface",
                        trl_endpoint_text(to, text), trl_endpoint_text(bound, bound_text));
    return trl_endpoint_same_subnet(bound, to, rail->prefix_bits) ? FIT_SUBNET : FIT_ROUTED;
}

int trl_tcp_reach(struct trl_rail *base, const struct trl_route *route)
{
    struct trl_endpoint to;
    return resolve_route(trl_tcp_rail_of(base), route, &to);
}

bool trl_tcp_port(struct trl_rail *base, const struct trl_route *route, struct trl_endpoint *port)
{
    memcpy(port, route->address->bytes, sizeof(*port));
    return port->version && resolve_route(trl_tcp_rail_of(base), route, port) > 0;
}

/* The routing table picks the NIC, whatever address a socket has. Binding the device instead would
 * lose what arrives at the other NIC, which by default answers ARP for this one too. */
static void check_route(struct trl_tcp_rail *rail, const struct trl_endpoint *to)
{
    char taken[IF_NAMESIZE], text[TRL_ENDPOINT_TEXT];
    if (!*rail->interface || !trl_interface_detour(rail->interface, &rail->bound, to, taken))
        return;
    trl_log(TRL_LOG_WARN,
            "tcp:%s sends nothing through %s, since the route to %s takes %s; give each NIC its "
            "own subnet, or a source routing rule and arp_filter=1",
            rail->interface, rail->interface, trl_endpoint_text(to, text), taken);
    size_t used = strlen(rail->base.detail);
    snprintf(rail->base.detail + used, sizeof(rail->base.detail) - used, "; routed through %s",
             taken);
    *rail->interface = 0;
}

/* ---- Sockets -------------------------------------------------------------------------------- */

static int open_sock(struct trl_tcp_link *link, unsigned sock_id)
{
    struct trl_tcp_rail *rail = link->rail;
    struct trl_tcp_engine **engine = &rail->polled;
    if (sock_id >= TRL_TCP_BULK) {
        uint64_t workers =
            trl_min((uint64_t)rail->base.env->settings->workers, TRL_TCP_WORKERS_MAX);
        engine = &rail->workers[(link->first_worker + sock_id - TRL_TCP_BULK) % workers];
    }
    if (!*engine) {
        int status = trl_tcp_engine_open(&rail->evq, true, engine);
        if (status)
            return status;
        trl_thread_keep_near((*engine)->thread, rail->base.caps.numa_node);
    }
    link->socks[sock_id] = trl_tcp_sock_open(*engine, &link->keys);
    if (!link->socks[sock_id])
        return trl_fail_memory();
    link->socks[sock_id]->link = link;
    link->socks[sock_id]->ready = sock_id == TRL_TCP_POLLED; /* it queues until it has a socket */
    return TRL_OK;
}

static int attach_packets(struct trl_tcp_link *link, int fd)
{
    struct trl_loop *loop = &link->rail->polled->loop;
    struct trl_endpoint remote;
    trl_net_remote(fd, &remote);
    check_route(link->rail, &remote);
    link->packets.fd = fd;
    if (link->dials)
        return trl_loop_add(loop, &link->packets, EPOLLIN);
    link->verified = true;
    int status = trl_framer_send(&link->framer, fd, &link->offer, sizeof(link->offer), NULL, 0);
    /* Its first event tells the core that it can send. */
    return status ? status : trl_loop_add(loop, &link->packets, EPOLLIN | EPOLLOUT);
}

static bool is_local(int fd)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof(address);
    struct trl_endpoint local, remote;
    getsockname(fd, (struct sockaddr *)&address, &size);
    if (!trl_endpoint_from(&local, (struct sockaddr *)&address))
        return false;
    trl_net_remote(fd, &remote);
    return trl_endpoint_is_loopback(&remote) || trl_endpoint_same_subnet(&local, &remote, 128);
}

static void send_open(struct trl_tcp_sock *sock, struct trl_tcp_frame *frame, unsigned sock_id)
{
    frame->header = (struct trl_tcp_header){.type = TRL_TCP_OPEN, .imm = sock_id - TRL_TCP_BULK};
    trl_tcp_sock_queue(sock, frame);
    trl_tcp_sock_kick(sock);
}

/* Takes `fd`, whatever happens. */
static int attach(struct trl_tcp_link *link, unsigned sock_id, int fd)
{
    static const char unpaced[] = "reno"; /* always built in, and open to every user */
    bool local = is_local(fd);
    /* Within a host nothing is congested, and pacing, such as BBR's, only costs CPU. */
    if (local)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, unpaced, sizeof(unpaced) - 1);
    trl_net_keep_alive(fd, link->rail->base.env->settings->peer_timeout);
    if (sock_id == TRL_TCP_PACKETS)
        return attach_packets(link, fd);
    int status = link->socks[sock_id] ? TRL_OK : open_sock(link, sock_id);
    if (status)
        trl_net_close(fd);
    else
        trl_tcp_sock_attach(link->socks[sock_id], fd, !local);
    return status;
}

/* Handles a socket that could not be opened. This makes upcalls. */
static void on_open_error(struct trl_tcp_link *link, unsigned sock_id)
{
    if (sock_id < TRL_TCP_BULK)
        trl_tcp_link_fail(link);
    else
        trl_tcp_bulk_postpone(link, sock_id);
}

static int greet(const struct trl_tcp_link *link, unsigned sock_id, int fd)
{
    struct trl_greeting greeting = trl_greeting_for(TRL_PURPOSE_TCP_RAIL);
    struct trl_tcp_hello hello = {link->answer, sock_id};
    memcpy(greeting.body, &hello, sizeof(hello));
    /* A new socket has room for it. */
    ssize_t sent = send(fd, &greeting, sizeof(greeting), MSG_NOSIGNAL);
    if (sent != sizeof(greeting))
        return trl_fail_errno(sent < 0 ? errno : ENOBUFS, "cannot greet the peer's TCP rail");
    return TRL_OK;
}

/* Returns the dial's descriptor. */
static int dial_end(struct dial *dial)
{
    int fd = dial->watch.fd;
    trl_loop_remove(&dial->link->rail->polled->loop, &dial->watch);
    trl_list_remove(&dial->entry);
    free(dial);
    return fd;
}

static void dial_ready(struct trl_watch *watch, uint32_t events)
{
    struct dial *dial = trl_container(watch, struct dial, watch);
    struct trl_tcp_link *link = dial->link;
    unsigned sock_id = dial->sock_id;
    int fd = dial_end(dial);
    (void)events;
    int status = trl_net_dialled(fd, &link->to);
    if (!status)
        status = greet(link, sock_id, fd);
    if (status)
        trl_net_close(fd);
    if (status || attach(link, sock_id, fd))
        on_open_error(link, sock_id);
}

static int dial_start(struct trl_tcp_link *link, unsigned sock_id)
{
    struct trl_tcp_rail *rail = link->rail;
    int fd = trl_net_dial(&link->to, rail->bound.version ? &rail->bound : NULL);
    if (fd < 0)
        return fd;
    struct dial *dial = malloc(sizeof(*dial));
    if (dial)
        *dial = (struct dial){.watch = {fd, dial_ready}, .link = link, .sock_id = sock_id};
    int status =
        dial ? trl_loop_add(&rail->polled->loop, &dial->watch, EPOLLOUT) : trl_fail_memory();
    if (status) {
        trl_net_close(fd);
        free(dial);
        return status;
    }
    trl_list_append(&link->dialling, &dial->entry);
    return TRL_OK;
}

static uint64_t bulk_bit(unsigned sock_id)
{
    return UINT64_C(1) << (sock_id - TRL_TCP_BULK) % TRL_TCP_BULK_MAX;
}

void trl_tcp_bulk_postpone(struct trl_tcp_link *link, unsigned sock_id)
{
    trl_log(link->retry_at ? TRL_LOG_DEBUG : TRL_LOG_WARN,
            "tcp: a link goes on with fewer streams, and slower: %s", trl_last_error());
    link->retry_at = trl_now() + BULK_RETRY;
    link->to_dial |= link->dials ? bulk_bit(sock_id) : 0;
    if (link->socks[sock_id])
        trl_tcp_sock_close(link->socks[sock_id]);
    link->socks[sock_id] = NULL;
}

void trl_tcp_bulk_open(struct trl_tcp_link *link, unsigned sock_id)
{
    if (link->retry_at && trl_now() < link->retry_at)
        return;
    link->to_dial &= ~bulk_bit(sock_id);
    if (link->socks[sock_id])
        return;
    if (open_sock(link, sock_id) || (link->dials && dial_start(link, sock_id)))
        trl_tcp_bulk_postpone(link, sock_id);
    else if (!link->dials)
        send_open(link->socks[TRL_TCP_POLLED], &link->socks[sock_id]->open_request, sock_id);
}

static void admit(struct trl_tcp_link *link, unsigned sock_id, int fd)
{
    if (attach(link, sock_id, fd)) {
        on_open_error(link, sock_id);
        return;
    }
    link->accepted[sock_id] = true;
    if (sock_id >= TRL_TCP_BULK) {
        send_open(link->socks[sock_id], &link->socks[sock_id]->open_ack, sock_id);
        trl_tcp_link_add_sock(link->socks[sock_id]);
    }
}

void trl_tcp_accept(void *context, int fd, const struct trl_greeting *greeting)
{
    struct trl_tcp_rail *rail = context;
    struct trl_tcp_hello hello;
    memcpy(&hello, greeting->body, sizeof(hello));
    trl_list_each (link, &rail->answered, struct trl_tcp_link, entry) {
        if (CRYPTO_memcmp(&hello.cookie, &link->answer, sizeof(hello.cookie)))
            continue;
        if (link->broken || hello.sock_id >= TRL_TCP_BULK + link->bulk ||
            link->accepted[hello.sock_id])
            break;
        admit(link, hello.sock_id, fd);
        return;
    }
    trl_net_close(fd);
}

/* ---- Links ---------------------------------------------------------------------------------- */

static int link_open(struct trl_tcp_rail *rail, bool dials, struct trl_tcp_link **made)
{
    struct trl_tcp_link *link = calloc(1, sizeof(*link));
    if (!link)
        return trl_fail_memory();
    link->base.rail = &rail->base;
    link->rail = rail;
    link->dials = dials;
    link->bulk = rail->bulk;
    link->first_worker = rail->next_worker++ % TRL_TCP_WORKERS_MAX;
    link->packets = (struct trl_watch){-1, trl_tcp_packets_ready};
    trl_list_init(&link->entry);
    trl_list_init(&link->dialling);
    trl_tcp_keys_init(&link->keys);
    int status = trl_random(dials ? &link->offer : &link->answer, sizeof(link->offer));
    if (!status)
        status = open_sock(link, TRL_TCP_POLLED);
    if (status)
        trl_tcp_disconnect(&link->base);
    else
        *made = link;
    return status;
}

static void put_params(struct trl_blob *blob, struct trl_tcp_cookie cookie, unsigned bulk)
{
    struct trl_tcp_params params = {cookie, bulk};
    blob->size = sizeof(params);
    memcpy(blob->bytes, &params, sizeof(params));
}

static int get_params(const struct trl_blob *blob, unsigned most, struct trl_tcp_params *params)
{
    memcpy(params, blob->bytes, sizeof(*params));
    if (blob->size != sizeof(*params) || !params->bulk || params->bulk > most)
        return trl_fail(TRL_EPROTO, "the peer's parameters for a TCP link are malformed");
    return TRL_OK;
}

int trl_tcp_offer(struct trl_rail *base, const struct trl_route *route, struct trl_blob *offer,
                  struct trl_link **made)
{
    struct trl_tcp_rail *rail = trl_tcp_rail_of(base);
    struct trl_tcp_link *link = NULL;
    struct trl_endpoint to;
    int fit = resolve_route(rail, route, &to);
    int status = fit < 0 ? fit : link_open(rail, true, &link);
    if (status)
        return status;
    link->to = to;
    put_params(offer, link->offer, link->bulk);
    *made = &link->base;
    return TRL_OK;
}

int trl_tcp_answer(struct trl_rail *base, const struct trl_route *route,
                   const struct trl_blob *offer, struct trl_blob *answer, struct trl_link **made)
{
    struct trl_tcp_rail *rail = trl_tcp_rail_of(base);
    struct trl_tcp_link *link = NULL;
    struct trl_tcp_params params;
    (void)route;
    int status = get_params(offer, TRL_TCP_BULK_MAX, &params);
    if (!status)
        status = link_open(rail, false, &link);
    if (status)
        return status;
    link->offer = params.cookie;
    link->bulk = (unsigned)trl_min(link->bulk, params.bulk);
    trl_list_prepend(&rail->answered, &link->entry);
    put_params(answer, link->answer, link->bulk);
    *made = &link->base;
    return TRL_OK;
}

int trl_tcp_join(struct trl_link *base, const struct trl_blob *answer)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    struct trl_tcp_params params;
    int status = get_params(answer, link->bulk, &params);
    if (status)
        return status;
    link->answer = params.cookie;
    link->bulk = params.bulk;
    status = dial_start(link, TRL_TCP_PACKETS);
    return status ? status : dial_start(link, TRL_TCP_POLLED);
}

void trl_tcp_disconnect(struct trl_link *base)
{
    struct trl_tcp_link *link = trl_tcp_link_of(base);
    struct trl_tcp_rail *rail = link->rail;
    /* The polled socket closes first, since its queue may hold frames that live in the others. */
    for (unsigned sock_id = TRL_TCP_POLLED; sock_id < TRL_TCP_SOCKETS; sock_id++) {
        struct trl_tcp_sock *sock = link->socks[sock_id];
        if (!sock)
            continue;
        rail->base.offloaded -= sock->engine->threaded ? sock->works : 0;
        trl_tcp_sock_close(sock);
    }
    trl_list_each (dial, &link->dialling, struct dial, entry)
        trl_net_close(dial_end(dial));
    if (link->packets.fd >= 0) {
        trl_loop_remove(&rail->polled->loop, &link->packets);
        trl_net_close(link->packets.fd);
    }
    if (rail->hot == link)
        rail->hot = NULL;
    trl_list_remove(&link->entry);
    trl_framer_free(&link->framer);
    trl_tcp_keys_free(&link->keys);
    free(link);
}
