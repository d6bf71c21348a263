/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What surrounds the core: the lock, the threads, the clock and the sockets of the handshake.
 * Every public function enters the node, calls the core, and leaves.
 */
#pragma once

#include <pthread.h>
#include <string.h>

#include "base/abi.h"
#include "base/listener.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/os.h"
#include "node/core.h"
#include "node/task_name.h"

#define TRL_KEY_SIZE 32
#define TRL_TOKEN_DIGITS 32
/* The first posts in a row go out at once. The rest wait for a poll, and share packets. */
#define TRL_BURST_EAGER 4
#define TRL_BURST_MAX 256
/* A thread that only posts is made to poll after this many, and so keeps up the service. It is
 * more than a poll brings in, so that a receiver that has fallen behind catches up. */
#define TRL_UNPOLLED_MAX 2048

/* What proves the right to connect. */
struct trl_credential {
    enum {
        TRL_BY_NOTHING,
        TRL_BY_TOKEN,
        TRL_BY_SECRET
    } kind;
    uint8_t key[TRL_KEY_SIZE];
};

struct trl_node {
    struct trl_lock lock;
    unsigned generation; /* of the process */
    uint64_t refs;       /* handles, and calls that have dropped the lock */
    unsigned unlocked;   /* calls that use the rails without the lock */
    unsigned burst;      /* small posts with something to send, since the last poll */
    unsigned unpolled;   /* all posts since then */

    struct trl_list waiters;
    struct trl_waiter *driver; /* the waiter that polls; with none, the progress thread does */
    _Atomic uint64_t polls;    /* by the user's threads */
    unsigned run;              /* polls between two looks at the clock */
    unsigned sleepers;         /* on the loop */
    int64_t sleep_until, dispatched_at;
    pthread_t thread;
    bool started, parked, thread_running;
    bool halted; /* the stop is complete */
    struct trl_futex_cond nap, halting, pumped, changed;

    struct trl_runner runner;
    struct trl_list control_threads;

    struct trl_list ranges; /* that are being copied or given back; see memory.c */
    unsigned pumps;         /* threads that are running the services */

    struct trl_metrics_file *metrics_file;

    int maps; /* for trl_mem_identify */
    struct trl_loop loop;
    struct trl_listener *listener;
    struct trl_rail_env env;
    struct trl_rail control_rail;
    char *scratch; /* for reading control links */
    struct trl_list callers;
    unsigned caller_count;
    struct trl_credential credential;
    struct trl_task_name task; /* zeros outside a cluster */
    uint64_t entropy[32];
    unsigned entropy_left;
    char address[TRL_HOST_MAX + TRL_ENDPOINT_TEXT];
    struct trl_core core;
};

static inline struct trl_node *trl_node_of(const struct trl_core *core)
{
    return trl_container(core, struct trl_node, core);
}

/* node.c. Readies a zeroed one, and opens nothing. */
int trl_node_init(struct trl_node *node, const struct trl_core_hooks *core_hooks);
int trl_node_create(const struct trl_node_opts *opts, struct trl_node **out);
void trl_node_halt(struct trl_node *node);
int trl_node_await_halt(struct trl_node *node, int64_t timeout_ns);
/* Halts and closes a node that has been entered, and leaves it. */
void trl_node_shut_down(struct trl_node *node);

/* memory.c. All but the copy are called under the lock, and may drop it meanwhile. */
struct trl_region_request {
    uint32_t flags;
    bool names_device;
    struct trl_device device;
    int dmabuf_fd; /* with TRL_REGION_DMABUF */
    uint64_t dmabuf_offset;
};

int trl_node_register(struct trl_node *node, void *addr, uint64_t size,
                      const struct trl_region_request *request, struct trl_region **region);
int trl_node_allocate(struct trl_node *node, uint64_t size,
                      const struct trl_region_request *request, struct trl_region **region);
void trl_node_release_region(struct trl_node *node, struct trl_region *region);
/* Each block's `local` is in `to`. The caller holds a reference to each region. */
int trl_node_copy_between(struct trl_node *node, struct trl_region *to, struct trl_region *from,
                          const struct trl_block *blocks, uint32_t count);
int trl_node_add_arena(struct trl_node *node, void *addr, uint64_t size,
                       const struct trl_region_request *request);
int trl_node_remove_arena(struct trl_node *node, void *addr);
int trl_node_checksum(struct trl_region *region, const struct trl_block *blocks, uint32_t count,
                      uint64_t *sum);
int trl_node_copy(struct trl_region *region, uint64_t offset, void *host, uint64_t size,
                  bool store);

/* metrics.c and trace.c. These take the lock themselves. */
int trl_metrics_print(struct trl_node *node, bool by_peer, bool named, char **out);

/* metrics_file.c. Under the lock, which the first drops. They do nothing without the setting. */
int trl_metrics_file_open(struct trl_node *node);
void trl_metrics_file_close(struct trl_node *node);
int trl_trace_begin(struct trl_node *node, uint32_t capacity);
int trl_trace_end(struct trl_node *node, const char *path);

/* lock.c */
extern unsigned trl_generation;
void trl_watch_forks(void);

static TRL_HOT void trl_lock(struct trl_node *node)
{
    trl_lock_take(&node->lock);
}

static TRL_HOT void trl_unlock(struct trl_node *node)
{
    trl_lock_drop(&node->lock);
}

/* Takes the lock and leaves the clock as it is. Fails in a forked child. */
static inline int trl_enter_briefly(struct trl_node *node)
{
    if (trl_unlikely(node->generation != trl_generation))
        return trl_fail_forked();
    if (trl_unlikely(!trl_lock_take_biased(&node->lock)))
        trl_lock_take_and_bias(&node->lock);
    return TRL_OK;
}

static inline int trl_enter(struct trl_node *node)
{
    int status = trl_enter_briefly(node);
    if (trl_likely(!status))
        node->core.ctx.now = trl_now();
    return status;
}

/* Runs the deferred work, tells whoever must know, drops the lock, and frees a node that has no
 * refs. Returns `status`, with trl_last_error() as it was. */
int trl_leave(struct trl_node *node, int status);
/* The same for a call that has made a handle, if `status` is TRL_OK. */
static inline int trl_leave_with_handle(struct trl_node *node, int status)
{
    node->refs += !status;
    return trl_leave(node, status);
}
/* The same for a call that has released one. */
static inline void trl_leave_released(struct trl_node *node)
{
    node->refs--;
    trl_leave(node, TRL_OK);
}
/* Around slow work that needs the rails to stay open, but not the lock. */
void trl_step_out(struct trl_node *node);
void trl_step_in(struct trl_node *node);
void trl_empty_trash(struct trl_node *node);
/* Drops the lock meanwhile, and may return early. */
void trl_futex_cond_wait(struct trl_node *node, struct trl_futex_cond *cond, int64_t until);

/* progress.c */
static inline bool trl_poll_is_due(const struct trl_node *node)
{
    return node->burst >= TRL_BURST_MAX || node->unpolled >= TRL_UNPOLLED_MAX;
}

typedef bool trl_condition_fn(const void *subject);
/* Drives the rails until the condition holds. TRL_EAGAIN, with no message, if time runs out. */
int trl_wait(struct trl_node *node, trl_condition_fn *condition, const void *subject,
             int64_t timeout_ns);
/* The same for a condition that holds within TRL_DRAIN_MAX. It runs no service and no log sink,
 * since the caller may hold their locks. */
void trl_wait_for_drain(struct trl_node *node, trl_condition_fn *condition, const void *subject);
/* Ends the grant, with its peers' help if they answer, and frees it. */
void trl_revoke_and_wait(struct trl_node *node, struct trl_grant *grant);
/* This thread's own wait does not count, since a log sink may have been called from it. */
bool trl_others_wait(struct trl_node *node);
int trl_progress_start(struct trl_node *node);
/* After the core has stopped: wakes every thread, and ends the progress thread. */
void trl_progress_halt(struct trl_node *node);
/* Before the lock is dropped. */
void trl_progress_publish(struct trl_node *node);

/* control_thread.c */
void trl_control_threads_init(struct trl_node *node);
/* Waits for every job, and ends the control threads. Drops the lock meanwhile. */
void trl_control_threads_finish(struct trl_node *node);

/* address.c. Opens the listener, and writes the address up to its token. `listen` may be NULL. */
int trl_address_listen(struct trl_node *node, const char *listen);

/* rails.c. `near` may be NULL. */
int trl_rails_open(struct trl_node *node, const char *list, const char *near);

/* pump.c. Opening starts the node, and the hooks may run before it returns. */
int trl_dispatcher_open(struct trl_node *node, uint64_t channel_id,
                        const struct trl_dispatcher_hooks *hooks, void *context,
                        struct trl_dispatcher **out);
/* No hook runs once this has returned, so a hook must not call it. */
void trl_dispatcher_close(struct trl_dispatcher *dispatcher);
/* Called under the lock, which it drops around each hook. */
void trl_services_pump(struct trl_node *node);
/* This thread does not count, since a log sink may have been called from a service. */
bool trl_others_pump(const struct trl_node *node);

/* near.c. Ports with the same number in `entries` came from one entry of the rail list. */
int trl_rails_keep_near(struct trl_core *core, const uint8_t *entries, const char *near);

/* inbox.c */
void trl_inbox_changed(struct trl_inbox *inbox);
int trl_inbox_fd(struct trl_inbox *inbox);
void trl_inbox_close(struct trl_inbox *inbox);
