/* SPDX-License-Identifier: Apache-2.0 */
/* What every op has: options, a deadline, one end and a result. Its class supplies the rest. */
#pragma once

#include "op/core.h"

/* How long an op that has failed, or a grant that is revoked, waits for the peer to let go of the
 * memory. After that the link is reset, which makes its other ops repeat their fragments. */
#define TRL_DRAIN_MAX (100 * TRL_MSEC)

struct trl_queue {
    struct trl_core *core;
    struct trl_inbox inbox;
    uint64_t refs;
    bool released;
    bool of_service;
};

enum trl_op_type {
    TRL_OP_READ,
    TRL_OP_WRITE,
    TRL_OP_NOTIFY,
    TRL_OP_SEND,
    TRL_OP_RECV,
    TRL_OP_SERVICE, /* a service's own, with no peer */
    TRL_OP_REVOKE,
    TRL_OP_WATCH,
};

extern const char *const trl_op_type_names[];

enum trl_op_state {
    TRL_OP_LAZY, /* it is on none of the lists below, and has no class or timer yet */
    TRL_OP_RUNNING,
    TRL_OP_DRAINING, /* it has failed, and something may still touch its memory */
    TRL_OP_ENDED,
};

struct trl_op_class {
    enum trl_op_type type;
    size_t size; /* of the struct that begins with the op */
    /* What it waits for, if that is not the peer's speed; else NULL. Optional. */
    const char *(*obstacle)(const struct trl_op *op);
    /* Whether it is moving bytes, or queued behind ops that are, and how many it has moved.
     * Optional. */
    bool (*progress)(const struct trl_op *op, uint64_t *moved, uint64_t *total);
    /* Its stream has reached it. */
    void (*resume)(struct trl_op *op);
    /* It has failed, and must stop using its memory. True if that takes a while: the class then
     * ends it. With `force` it may reset links, and has to have stopped once they have closed. */
    bool (*withdraw)(struct trl_op *op, bool force);
    /* It is about to end, or to be scrapped, and gives back all that it holds. */
    void (*release)(struct trl_op *op);
};

struct trl_op {
    /* The result, which is all that an op has if it ends in its post. */
    struct trl_list entry; /* in whichever queue it waits */
    struct trl_core *core;
    struct trl_queue *queue;
    void *user;
    uint64_t size, tag, rails;
    int status;
    uint8_t type, state;
    uint8_t holds; /* by a handle, and by a message that was too large for it */
    bool staged;

    /* With these, all that a lazy op has. */
    struct trl_peer *peer;
    struct trl_region *region; /* or NULL; it may be gone once the op has left its list */
    struct trl_view view;
    int64_t timeout;
    int64_t began; /* 0 unless it is timed or traced */
    bool timed, sample;
    bool by_default; /* it has the node's timeout, which counts from its last progress */

    bool swept;
    bool reported;    /* the user has learnt of its failure, or asked for it */
    bool overdue;     /* it is forced because draining took too long, so nobody counts on its end */
    bool uncounted;   /* it is left out of the counters and the trace */
    bool lost_region; /* its first failure was the release of its region */
    uint32_t flags;
    const struct trl_op_class *class;
    struct trl_list peer_entry, region_entry;
    struct trl_timer timer;
    void *mark;       /* on the stream that it waits for */
    uint64_t touched; /* writes that may have reached the peer */

    /* Set where they come into use. */
    struct trl_list mark_entry;
    void *stream;  /* of the mark */
    char *message; /* with `status` */
};

/* op.c. `opts` is of full size, and `peer` may be NULL. The caller fills in the rest of the class's
 * struct, and follows with trl_op_launched or trl_op_scrap. */
int trl_op_new(struct trl_core *core, struct trl_peer *peer, const struct trl_op_class *class,
               const struct trl_op_opts *opts, struct trl_region *region,
               const struct trl_view *view, struct trl_op **out);
/* Half of that, for plain options: a lazy op, or NULL if memory ran out. Its owner either ends it,
 * or enrols it before the next sweep, and before anything else that could concern it. */
struct trl_op *trl_op_new_lazy(struct trl_core *core, struct trl_peer *peer,
                               const struct trl_op_class *class, const struct trl_op_opts *opts,
                               struct trl_region *region, const struct trl_view *view);
/* The other half. The caller goes on as after trl_op_new, and follows with trl_op_watch. */
void trl_op_enrol(struct trl_op *op, const struct trl_op_class *class);
/* It has succeeded. */
void trl_op_end_lazy(struct trl_op *op, const struct trl_slot *slot, uint64_t tag, uint64_t size);
void trl_op_scrap(struct trl_op *op);
void trl_op_launched(struct trl_op *op, struct trl_op **handle);
void trl_op_end(struct trl_op *op);
/* Records a failure, unless it has one, and leaves the op alone. */
void trl_op_set_status(struct trl_op *op, int status, const char *message);
/* It has done its job, whatever has happened to it since. */
void trl_op_clear_status(struct trl_op *op);
/* The op ends once nothing touches its memory, which takes TRL_DRAIN_MAX at most. */
void trl_op_fail(struct trl_op *op, int status, const char *message);
void trl_op_failf(struct trl_op *op, int status, const char *format, ...) TRL_PRINTF(3);
/* The same, but it has ended once the node has run its deferred work. */
void trl_op_abort(struct trl_op *op, int status, const char *message);
void trl_op_cancel_by_user(struct trl_op *op);
/* For one that has failed, and uses neither its memory nor its peer while it waits to end. */
void trl_op_leave_peer(struct trl_op *op);
void trl_ops_evict(struct trl_region *region, bool force);
void trl_ops_init_peer(struct trl_peer *peer);
/* The peer's links have closed. */
void trl_ops_end_peer(struct trl_peer *peer);

/* Whether an op with these options needs nothing but its bytes. */
static inline bool trl_op_is_plain(const struct trl_core *core, const struct trl_op_opts *opts)
{
    return trl_likely(!opts->flags && opts->timeout_ns >= TRL_FOREVER) &&
           (!opts->queue || trl_likely(opts->queue->core == core));
}

/* watch.c */
int trl_watch_post(struct trl_peer *peer, struct trl_op_opts opts, struct trl_op **handle);

/* stream_wait.c */
int trl_stream_wait_begin(struct trl_op *op, void *stream);
void trl_stream_wait_end(struct trl_op *op);
int trl_stream_waits_poll(struct trl_core *core);

/* queue.c */
void trl_op_publish(struct trl_op *op);
/* Room for an op that is to end in its post, or NULL. */
static inline struct trl_op *trl_op_alloc_result(struct trl_core *core)
{
    return trl_freelist_get(&core->freelist, offsetof(struct trl_op, peer));
}
/* The whole life of such an op, which is plain and has succeeded. */
void trl_op_at_once(struct trl_op *op, struct trl_peer *peer, enum trl_op_type type,
                    const struct trl_op_opts *opts, const struct trl_slot *slot, uint64_t tag,
                    uint64_t size, struct trl_op **handle);
void trl_op_drop(struct trl_op *op);
/* The status of an op that has ended, with its message in trl_last_error(). */
int trl_op_result(const struct trl_op *op, struct trl_result *result);
/* The same for its user, who thereby learns of a failure. */
int trl_op_report(struct trl_op *op, struct trl_result *result);
int trl_queue_new(struct trl_core *core, struct trl_queue **out);
/* Returns how many it took. Only the last can be a failure. */
int trl_queue_take(struct trl_queue *queue, struct trl_result *results, int count);
void trl_queue_drop(struct trl_queue *queue);
void trl_queue_unref(struct trl_queue *queue);

/* deadline.c. Ops up to this size, and with at least this timeout, may go untimed. */
#define TRL_SAMPLED_MAX (64 * TRL_KIB)
#define TRL_SAMPLED_TIMEOUT TRL_SEC
void trl_op_stamp(struct trl_op *op);
/* Sees to the deadline of an op that outlives its post. */
void trl_op_watch(struct trl_op *op);
void trl_op_timer_fired(struct trl_timer *timer);
/* Gives timers to the untimed ops that are still running. */
void trl_ops_sweep(struct trl_core *core);

static inline int64_t trl_op_timeout(const struct trl_core *core, const struct trl_op_opts *opts)
{
    return opts->timeout_ns ? opts->timeout_ns : core->ctx.settings.timeout;
}

/* Whether an op of this size that is posted now can leave its timer to the next sweep. */
static inline bool trl_op_may_be_lazy(const struct trl_core *core, const struct trl_op_opts *opts,
                                      uint64_t size)
{
    return trl_likely(core->flooded) && trl_likely(core->sweep.place) &&
           trl_likely(size <= TRL_SAMPLED_MAX) &&
           trl_likely((uint64_t)trl_op_timeout(core, opts) >= TRL_SAMPLED_TIMEOUT);
}

/* The most that it may move. */
static inline uint64_t trl_op_extent(const struct trl_op *op)
{
    return op->type == TRL_OP_RECV ? op->view.size : op->size;
}
