/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Keys for peers. A grant gets a type 1 memory window, so that revoking it needs nothing of a
 * silent peer and disturbs no other grant. A control thread binds and unbinds them, on the port's
 * queue pair to itself.
 *
 * Only 8 bits of a window's key change from one bind to the next, and a freed window's other bits
 * are handed out again. A paused peer must never find that its old key works once more. So a link
 * keeps its windows until it closes, and retires each before its keys would repeat.
 */
#include <errno.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"
#include "base/os.h"
#include "base/state.h"
#include "rail/verbs/verbs.h"

#define WINDOWS_MAX 4096              /* of one link */
#define WINDOW_USES 127               /* binding and unbinding take a key each */
#define WINDOW_SIZE_MAX (2 * TRL_GIB) /* mlx5's limit */
#define LOOPBACK_DEPTH 4

enum window_state {
    UNBOUND,
    BINDING,
    BOUND, /* or the bind failed, and the peer has the registration's key */
    UNBINDING,
    FREEING, /* its link has closed */
};

struct window {
    struct trl_list entry, queue_entry;
    enum window_state state;
    struct verbs_link *link;
    struct trl_key *key;
    struct trl_span span;
    unsigned access, uses;

    /* The control thread's. */
    struct ibv_mw *mw;
    bool bound;
};

static int submit(struct verbs_port *port)
{
    struct trl_runner *runner = port->rail.env->runner;
    return runner->submit(runner, &port->window_job, &port->window_job);
}

static void set_state(struct window *window, enum window_state state)
{
    static const unsigned moves[] = {
        [UNBOUND] = TRL_TO(BINDING) | TRL_TO(FREEING),
        [BINDING] = TRL_TO(BOUND) | TRL_TO(UNBINDING) | TRL_TO(FREEING),
        [BOUND] = TRL_TO(UNBINDING) | TRL_TO(FREEING),
        [UNBINDING] = TRL_TO(UNBOUND) | TRL_TO(FREEING),
        [FREEING] = 0,
    };
    trl_state_move(window->state, state, moves);
    if (state != UNBOUND && state != BOUND) {
        trl_list_move(&window->link->port->window_queue, &window->queue_entry);
        submit(window->link->port);
    }
}

/* ---- The slots ------------------------------------------------------------------------------ */

static struct window *take_window(struct verbs_link *link)
{
    struct window *window = trl_list_first(&link->spare_windows, struct window, entry);
    if (!window && link->window_count < WINDOWS_MAX && !submit(link->port)) {
        window = calloc(1, sizeof(*window));
        if (!window)
            return NULL;
        trl_list_init(&window->entry);
        trl_list_init(&window->queue_entry);
        window->link = link;
        link->window_count++;
    }
    if (window)
        trl_list_move(&link->windows, &window->entry);
    return window;
}

int trl_verbs_key_export(struct trl_link *base, const struct trl_span *span, unsigned access,
                         bool lasting, struct trl_key *key, void **handle)
{
    struct verbs_link *link = verbs_link_of(base);
    struct verbs_reg *reg = span->reg;
    if (!reg)
        return trl_fail(TRL_ENOTSUP, "the memory is not registered with %s", link->port->name);
    if (link->state < VERBS_ANSWERED)
        return trl_fail(TRL_EPROTO, "the peer uses an RDMA link that is not connected yet");
    link->exposed = true;
    *key = (struct trl_key){reg->mr->rkey, (uintptr_t)span->addr};
    bool narrow = lasting && reg->bindable && span->size <= WINDOW_SIZE_MAX;
    struct window *window = narrow ? take_window(link) : NULL;
    *handle = window;
    if (!window)
        return TRL_OK;
    window->key = key;
    window->span = *span;
    window->access = (access & TRL_READ ? IBV_ACCESS_REMOTE_READ : 0) |
                     (access & TRL_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);
    window->uses++;
    atomic_fetch_add(&reg->windows, 1);
    set_state(window, BINDING);
    return TRL_KEY_PENDING;
}

bool trl_verbs_key_invalidate(struct trl_link *base, void *handle)
{
    (void)base;
    if (handle)
        set_state(handle, UNBINDING);
    return false;
}

void trl_verbs_free_windows(struct verbs_link *link)
{
    trl_list_splice(&link->windows, &link->spare_windows);
    trl_list_each (window, &link->windows, struct window, entry)
        set_state(window, FREEING);
}

void trl_verbs_await_windows(struct verbs_reg *reg)
{
    for (unsigned count; (count = atomic_load(&reg->windows));)
        trl_futex_wait(&reg->windows, count, TRL_NEVER);
}

/* ---- Unlocked ------------------------------------------------------------------------------- */

void trl_verbs_loopback_close(struct verbs_port *port)
{
    if (port->loopback)
        trl_ibv.destroy_qp(port->loopback);
    if (port->loopback_cq)
        trl_ibv.destroy_cq(port->loopback_cq);
    port->loopback = NULL;
    port->loopback_cq = NULL;
}

static int open_loopback(struct verbs_port *port, const struct verbs_path *path)
{
    port->loopback_cq = trl_ibv.create_cq(port->context, LOOPBACK_DEPTH, NULL, NULL, 0);
    if (!port->loopback_cq)
        return trl_verbs_fail_locking(errno, "cannot create a completion queue on %s", port->name);
    struct ibv_qp_init_attr init = {
        .send_cq = port->loopback_cq,
        .recv_cq = port->loopback_cq,
        .cap = {.max_send_wr = LOOPBACK_DEPTH,
                .max_recv_wr = 1,
                .max_send_sge = 1,
                .max_recv_sge = 1},
    };
    int status = trl_verbs_qp_create(port, &init, 0, &port->loopback);
    return status ? status
                  : trl_verbs_qp_connect(port, port->loopback, path, 0, port->loopback->qp_num, 0);
}

static int await_bind(struct verbs_port *port)
{
    int64_t start = trl_now(), waited = 0;
    struct ibv_wc wc;
    int count;
    /* The last poll follows the last look at the clock, in case this thread was held up. */
    while (!(count = ibv_poll_cq(port->loopback_cq, 1, &wc)) &&
           waited < port->rail.env->settings->link_timeout) {
        sched_yield();
        waited = trl_now() - start;
    }
    if (count == 1 && wc.status == IBV_WC_SUCCESS)
        return TRL_OK;
    return trl_fail(TRL_ESYSTEM, "cannot bind a memory window on %s: %s", port->name,
                    count == 1 ? trl_ibv.wc_status_str(wc.status) : "no completion came");
}

static void free_mw(struct window *window)
{
    if (window->mw)
        ibv_dealloc_mw(window->mw);
    window->mw = NULL;
    window->bound = false;
}

/* An unbind names the region too, since Soft-RoCE's provider reads it. After a failure nobody knows
 * the window's state, so it is freed. */
static int change(struct verbs_port *port, struct window *window, const struct verbs_path *path,
                  bool bind)
{
    const struct verbs_reg *reg = window->span.reg;
    struct ibv_mw_bind request = {.send_flags = IBV_SEND_SIGNALED, .bind_info.mr = reg->mr};
    if (bind)
        request.bind_info = (struct ibv_mw_bind_info){reg->mr, (uintptr_t)window->span.addr,
                                                      window->span.size, window->access};
    trl_assert_unlocked();
    if (!window->mw)
        window->mw = ibv_alloc_mw(port->pd, IBV_MW_TYPE_1);
    if (!window->mw)
        return trl_fail_errno(errno, "cannot allocate a memory window on %s", port->name);
    int status = port->loopback ? TRL_OK : open_loopback(port, path);
    int error = status ? 0 : ibv_bind_mw(port->loopback, window->mw, &request);
    if (!status)
        status = error ? trl_fail_errno(error, "cannot bind a memory window on %s", port->name)
                       : await_bind(port);
    window->bound = bind;
    if (status) {
        trl_verbs_loopback_close(port);
        free_mw(window);
    }
    return status;
}

/* True if the peer's key has stopped working. Soft-RoCE checks a packet's key and then copies it,
 * and an unbind on another core does not wait for that. The barrier waits for every soft interrupt
 * that is running. */
static bool unbind(struct verbs_port *port, struct window *window, const struct verbs_path *path)
{
    return window->bound && !change(port, window, path, false) &&
           (!port->software || !syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0));
}

static void leave_registration(struct window *window)
{
    struct verbs_reg *reg = window->span.reg;
    window->span.reg = NULL;
    if (reg && atomic_fetch_sub(&reg->windows, 1) == 1)
        trl_futex_wake(&reg->windows, 1);
}

/* ---- The job -------------------------------------------------------------------------------- */

static void serve(struct verbs_port *port, struct window *window)
{
    const struct trl_upcalls *up = port->rail.env->up;
    struct verbs_choice first = {0};
    struct verbs_path path = trl_verbs_path(port, &port->address, first, &port->address, first, 0);
    enum window_state state = window->state;
    verbs_unlock(port);
    if (state == BINDING && change(port, window, &path, true))
        trl_log(TRL_LOG_WARN, "%s; the peer gets the key of the whole region", trl_last_error());
    bool shut = state == UNBINDING && unbind(port, window, &path);
    if (state == FREEING)
        free_mw(window);
    if (state != BINDING)
        leave_registration(window);
    verbs_lock(port);

    if (state == FREEING) {
        free(window);
    } else if (window->state == BINDING) {
        set_state(window, BOUND);
        window->key->id = window->bound ? window->mw->rkey : window->key->id;
        up->key_exported(window->key);
    } else if (window->state == state) {
        set_state(window, UNBOUND);
        if (window->uses < WINDOW_USES)
            trl_list_move(&window->link->spare_windows, &window->entry);
        up->key_invalidated(window->key, shut);
    }
}

void trl_verbs_serve_windows(struct trl_control_job *job)
{
    struct verbs_port *port = trl_container(job, struct verbs_port, window_job);
    for (;;) {
        struct window *window = trl_list_first(&port->window_queue, struct window, queue_entry);
        if (port->loopback_stale) {
            port->loopback_stale = false;
            verbs_unlock(port);
            trl_verbs_loopback_close(port);
            verbs_lock(port);
        } else if (window) {
            trl_list_remove(&window->queue_entry);
            serve(port, window);
        } else {
            return;
        }
    }
}

/* A queue pair keeps its entry of the GID table from being used again. */
void trl_verbs_loopback_expire(struct verbs_port *port)
{
    port->loopback_stale = port->windows;
    if (port->windows)
        submit(port);
}
