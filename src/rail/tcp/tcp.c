/* SPDX-License-Identifier: Apache-2.0 */
/* The TCP rail's driver: opens a rail, states its capabilities, and polls it. */
#include "rail/tcp/tcp.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/interface.h"
#include "rail/tcp/link.h"

/* Polls that read only the hot socket, between two that ask epoll about the rest. */
#define HOT_POLLS 3
#define INLINE_MAX (8 * TRL_KIB)
#define FRAG_MIN (512 * TRL_KIB)
#define FRAG_MAX (2 * TRL_MIB)

static int tcp_key_export(struct trl_link *link, const struct trl_span *span, unsigned access,
                          bool lasting, struct trl_key *key, void **handle)
{
    struct trl_tcp_key *made = NULL;
    (void)lasting;
    if (span->mem && !trl_mem_is_host(span->mem))
        return trl_fail(TRL_ENOTSUP, "TCP reaches only host memory");
    int status = trl_tcp_key_make(&trl_tcp_link_of(link)->keys, span, access, &made);
    if (status)
        return status;
    *key = (struct trl_key){.id = atomic_load_explicit(&made->id, memory_order_relaxed)};
    *handle = made;
    return TRL_OK;
}

static void tcp_key_limit(void *handle, int64_t until)
{
    atomic_store(&((struct trl_tcp_key *)handle)->until, until);
}

static bool tcp_key_invalidate(struct trl_link *link, void *handle)
{
    trl_tcp_key_end(&trl_tcp_link_of(link)->keys, handle);
    return true;
}

static int poll_all(struct trl_tcp_rail *rail)
{
    int events = trl_loop_dispatch(&rail->polled->loop);
    rail->hot_polls = events ? 0 : HOT_POLLS;
    return events;
}

static int run_socks(struct trl_tcp_rail *rail)
{
    int moved = trl_tcp_engine_run(rail->polled);
    return moved + trl_tcp_deliver(rail);
}

static int tcp_poll(struct trl_rail *base)
{
    struct trl_tcp_rail *rail = trl_tcp_rail_of(base);
    int events;
    if (rail->hot && rail->hot_polls) {
        rail->hot_polls--;
        events = trl_tcp_read_packets(rail->hot);
    } else {
        events = poll_all(rail);
    }
    return events + run_socks(rail);
}

static void loop_ready(struct trl_watch *watch, uint32_t events)
{
    struct trl_tcp_rail *rail = trl_container(watch, struct trl_tcp_rail, loop_watch);
    (void)events;
    poll_all(rail);
    run_socks(rail);
}

static enum trl_arm_result tcp_arm(struct trl_rail *base)
{
    struct trl_tcp_rail *rail = trl_tcp_rail_of(base);
    bool busy = atomic_load(&rail->evq.pending) || !trl_list_empty(&rail->polled->runnable);
    return busy ? TRL_RAIL_BUSY : TRL_RAIL_ASLEEP;
}

static void tcp_close(struct trl_rail *base)
{
    struct trl_tcp_rail *rail = trl_tcp_rail_of(base);
    if (rail->listener == base->env->listener)
        trl_listener_serve(rail->listener, TRL_PURPOSE_TCP_RAIL, NULL, NULL);
    else
        trl_listener_close(rail->listener);
    for (unsigned i = 0; i < TRL_TCP_WORKERS_MAX; i++)
        if (rail->workers[i])
            trl_tcp_engine_close(rail->workers[i]);
    if (rail->polled) {
        trl_loop_remove(base->env->loop, &rail->loop_watch);
        trl_tcp_engine_close(rail->polled);
    }
    pthread_mutex_destroy(&rail->evq.lock);
    free(rail);
}

static const struct trl_rail_ops ops = {
    .close = tcp_close,
    .reach = trl_tcp_reach,
    .port = trl_tcp_port,
    .offer = trl_tcp_offer,
    .answer = trl_tcp_answer,
    .join = trl_tcp_join,
    .disconnect = trl_tcp_disconnect,
    .key_export = tcp_key_export,
    .key_limit = tcp_key_limit,
    .key_invalidate = tcp_key_invalidate,
    .send = trl_tcp_send,
    .post = trl_tcp_post,
    .detach = trl_tcp_detach,
    .progress = trl_tcp_progress,
    .poll = tcp_poll,
    .arm = tcp_arm,
};

static void describe(struct trl_tcp_rail *rail)
{
    const struct trl_settings *settings = rail->base.env->settings;
    struct trl_rail_pace pace = {
        .frag_min = FRAG_MIN,
        .frag_max = FRAG_MAX,
        .window = rail->bulk * (uint64_t)settings->tcp_window,
        .blocks = TRL_TCP_BLOCKS,
        .concurrency = rail->bulk,
    };
    rail->base.caps = (struct trl_rail_caps){
        .flags = TRL_RAIL_SOFT | TRL_RAIL_LEASES,
        .kinds = 1U << TRL_MEM_HOST,
        .packet_max = TRL_FRAME_MAX,
        .eager_max = 32 * TRL_KIB,
        .inline_max = INLINE_MAX,
        .pool_write_max = INLINE_MAX,
        .pool_read_max = INLINE_MAX,
        .host = pace,
        .device = pace,
        .numa_node = -1,
    };
    rail->base.address.size = sizeof(rail->bound);
    memcpy(rail->base.address.bytes, &rail->bound, sizeof(rail->bound));

    char text[TRL_ENDPOINT_TEXT];
    snprintf(rail->base.detail, sizeof(rail->base.detail), "%s; bulk streams: %u, workers: %u",
             rail->bound.version ? trl_endpoint_text(&rail->bound, text) : "the node's own port",
             rail->bulk, (unsigned)settings->workers);
}

/* Rails pair by subnet, and every link-local address is in the same one. */
static int find_address(struct trl_tcp_rail *rail, const char *interface)
{
    int status = trl_interface_address(interface, &rail->bound, &rail->prefix_bits);
    if (status || !trl_endpoint_is_link_local(&rail->bound))
        return status;
    return trl_fail(TRL_ENOTSUP,
                    "the interface %s has only a link-local address; give it another, or listen "
                    "on it and use plain tcp",
                    interface);
}

static int start(struct trl_tcp_rail *rail, const char *interface)
{
    const struct trl_rail_env *env = rail->base.env;
    int status = trl_tcp_engine_open(&rail->evq, false, &rail->polled);
    if (status)
        return status;
    rail->loop_watch = (struct trl_watch){rail->polled->loop.epoll_fd, loop_ready};
    status = trl_loop_add(env->loop, &rail->loop_watch, EPOLLIN);
    if (!status && interface)
        status = find_address(rail, interface);
    if (!status && interface)
        status = trl_listener_open(env->loop, &rail->bound, &rail->listener);
    if (status)
        return status;
    if (!interface)
        rail->listener = env->listener;
    trl_listener_serve(rail->listener, TRL_PURPOSE_TCP_RAIL, trl_tcp_accept, rail);
    describe(rail);
    if (!interface)
        return TRL_OK;
    trl_listener_serve(rail->listener, TRL_PURPOSE_HANDSHAKE, env->redialled, env->node);
    snprintf(rail->interface, sizeof(rail->interface), "%s", interface);
    rail->base.caps.numa_node = trl_nic_locate(&rail->base.nic, "net", interface);
    return TRL_OK;
}

static struct trl_rail *open_rail(const struct trl_rail_env *env, const char *interface)
{
    const struct trl_settings *settings = env->settings;
    struct trl_tcp_rail *rail = calloc(1, sizeof(*rail));
    if (!rail) {
        (void)trl_fail_memory();
        return NULL;
    }
    rail->base.ops = &ops;
    rail->base.env = env;
    rail->bulk = (unsigned)trl_min(
        (uint64_t)(settings->tcp_streams ? settings->tcp_streams : settings->workers),
        TRL_TCP_BULK_MAX);
    trl_list_init(&rail->answered);
    trl_tcp_evq_init(&rail->evq, env->loop);
    if (!start(rail, interface))
        return &rail->base;
    tcp_close(&rail->base);
    return NULL;
}

static void tcp_open(const struct trl_rail_env *env, const char *selector, trl_rail_found_fn *found,
                     void *context)
{
    char name[sizeof(((struct trl_rail_info *)0)->name)];
    snprintf(name, sizeof(name), "tcp%s%s", selector ? ":" : "", selector ? selector : "");
    found(context, name, open_rail(env, selector));
}

const struct trl_rail_driver trl_rail_tcp = {"tcp", TRL_RAIL_TCP, tcp_open};
