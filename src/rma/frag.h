/* SPDX-License-Identifier: Apache-2.0 */
/* What the files of this folder share: the fragments that transfers are cut into, and cached
 * rkeys. */
#pragma once

#include "rma/rma.h"

#define TRL_PATH_FRAGS_MAX 256
/* A batch that shares a launch may have more, if they have at most this many blocks each. */
#define TRL_BATCH_BLOCKS_MAX 1024
/* Two clocks run at two rates, which differ by less than this share. */
#define TRL_DRIFT_SHARE 16
/* Below this, a fragment's time says more about latency than about the rate. */
#define TRL_RATE_MIN (64 * TRL_KIB)

struct trl_rma_path {
    struct trl_list frags;   /* ours, and those that we serve */
    struct trl_list pending; /* fragments that the rail has yet to take */
    struct trl_list keys;    /* that grants have exported on its link */
    uint32_t own_count, served_count;
    uint32_t packed_count; /* of our own */
    uint64_t in_flight;    /* bytes of our own fragments */
    uint64_t bulk;         /* those of them that are not of small transfers */
    uint64_t used_at;      /* in turns */
    struct {
        int64_t since, time;
        uint64_t bytes;
    } rate;
};

static inline struct trl_rma_path *trl_rma_path(const struct trl_path *path)
{
    return &trl_peer_of(path->conn)->rma->paths[path->index];
}

/* A rail that counts no bytes shows progress only by ending fragments, so their size and number
 * follow its measured rate. */
static inline bool trl_path_is_paced(const struct trl_path *path)
{
    return !trl_path_ops(path)->progress && !trl_path_has(path, TRL_RAIL_PULL_ONLY);
}

/* What the path moves in that time, at its measured rate. */
static inline uint64_t trl_path_bytes_in(const struct trl_path *path, int64_t time)
{
    const struct trl_rma_path *load = trl_rma_path(path);
    return load->rate.bytes / (uint64_t)(load->rate.time / TRL_MSEC + 1) *
           (uint64_t)(time / TRL_MSEC);
}

/* A NIC lands a write at once or never. A CPU may pause first, so it pulls a fenced one. */
static inline bool trl_xfer_is_leased(const struct trl_xfer *xfer, const struct trl_path *path)
{
    return trl_unlikely(xfer->op.flags & TRL_OP_FENCED) &&
           !(path->slot->rail->nic.flags & TRL_RAIL_NATIVE_RDMA);
}

/* What a fenced write may have in flight on the path, so that none of it outlasts its lease in a
 * queue. UINT64_MAX for any other transfer, and where the peer copies from this side's memory. */
static inline uint64_t trl_xfer_lease_window(const struct trl_xfer *xfer,
                                             const struct trl_path *path)
{
    if (trl_likely(!trl_xfer_is_leased(xfer, path)) || trl_path_has(path, TRL_RAIL_PULL_ONLY))
        return UINT64_MAX;
    return trl_max(trl_path_bytes_in(path, xfer->op.core->ctx.settings.link_timeout / 4), TRL_MIB);
}

/* The keys of one of a peer's grants. */
struct trl_rkey {
    uint64_t grant;
    uint64_t refs;  /* transfers and fragments */
    uint64_t frags; /* the fragments among them */
    int status;     /* why it cannot be used */
    bool once;      /* it is a receive's */
    bool owes_drained;
    bool asked_for_ranges;
    struct trl_list ranges_entry; /* while that question waits its turn */
    struct trl_range_map *map;    /* of a scattered grant */
    char *message;
    struct trl_list entry, waiting;
    struct trl_path_key {
        uint32_t epoch; /* of the link that it was asked for */
        bool known, staged, flush, packs, far;
        struct trl_key key;
        int64_t asked_at, until; /* by this side's clock; `until` is 0 if the grant never expires */
    } keys[];                    /* by path */
};

/* A fragment runs its steps from the lowest bit up. */
enum trl_step {
    TRL_STEP_BOUNCE = 1U << 0,  /* get a bounce buffer */
    TRL_STEP_GATHER = 1U << 1,  /* fill it */
    TRL_STEP_PULL = 1U << 2,    /* have the peer read from here */
    TRL_STEP_STAGE = 1U << 3,   /* have the peer fill a bounce buffer of its own */
    TRL_STEP_POST = 1U << 4,    /* give work to the rail */
    TRL_STEP_SCATTER = 1U << 5, /* empty the bounce buffer */
    TRL_STEP_DIGEST = 1U << 6,  /* sum this side's bytes */
    TRL_STEP_CHECK = 1U << 7,   /* compare with the peer's sum */
    TRL_STEP_HOLD = 1U << 8,    /* keep the bounce buffer until the peer has read it */
    /* Not a step. Both ends are host memory on one host, and their CPUs take turns at a few small
     * bounce buffers, which stay in the cache. */
    TRL_ROUTE_PACKED = 1U << 9,
};

/* What it waits for. */
enum trl_frag_state {
    TRL_FRAG_RUNNING,
    TRL_FRAG_STARVED, /* a bounce buffer */
    TRL_FRAG_COPYING,
    TRL_FRAG_PENDING, /* room on the rail */
    TRL_FRAG_POSTED,
    TRL_FRAG_REMOTE, /* the peer's result, or its release */
};

/*
 * Part of one block, or a run of whole ones, on one link. It is a transfer's, or serves a peer's
 * request. An orphan has lost its transfer or grant, touches their memory no more, and only waits
 * for the rail or the peer to finish with it.
 */
struct trl_frag {
    struct trl_path *path;
    struct trl_peer *peer;
    struct trl_xfer *xfer;
    struct trl_grant *grant; /* that it serves */
    uint16_t route, steps;   /* all its steps, and those that are left */
    uint8_t state;
    bool served, exported, remote_staged, orphan, writes, bulk;
    bool batched, last; /* as its group is; and it has that group's last bytes */
    struct trl_list path_entry, owner_entry;
    struct trl_list entry; /* while it waits for a bounce buffer, a copy engine or the rail */
    struct trl_view view;
    const struct trl_block *blocks;
    uint32_t count;
    uint64_t bytes;
    struct trl_plan *plan; /* that has its blocks, if the transfer does not keep it alive */
    struct trl_block *owned, *packed; /* blocks that go with the fragment */
    struct trl_rkey *rkey;
    struct trl_bounce *bounce;
    uint64_t request;
    int64_t lease; /* of a fenced write: its length here, or its end where it is served; else 0 */

    /* Set where they come into use. */
    uint64_t peer_sum;
    void *key_handle;
    struct trl_block one, packed_one;
    struct trl_copy_engine *engine;
    struct trl_cursor rest; /* its blocks as cut; on the redo list, what is left of them */
    struct trl_copy copy;
    struct trl_work work;
};

static inline enum trl_step trl_frag_step(const struct trl_frag *frag)
{
    return (enum trl_step)(frag->steps & -frag->steps);
}

static inline void trl_frag_set_state(struct trl_frag *frag, enum trl_frag_state state)
{
    static const unsigned moves[] = {
        [TRL_FRAG_RUNNING] = TRL_TO(TRL_FRAG_STARVED) | TRL_TO(TRL_FRAG_COPYING) |
                             TRL_TO(TRL_FRAG_PENDING) | TRL_TO(TRL_FRAG_REMOTE),
        [TRL_FRAG_STARVED] = TRL_TO(TRL_FRAG_RUNNING),
        [TRL_FRAG_COPYING] = TRL_TO(TRL_FRAG_RUNNING),
        [TRL_FRAG_PENDING] = TRL_TO(TRL_FRAG_POSTED),
        [TRL_FRAG_POSTED] = TRL_TO(TRL_FRAG_RUNNING),
        [TRL_FRAG_REMOTE] = TRL_TO(TRL_FRAG_RUNNING),
    };
    trl_state_move(frag->state, state, moves);
}

/* Whether the rail or the peer is working on it. */
static inline bool trl_frag_is_out(const struct trl_frag *frag)
{
    return frag->state == TRL_FRAG_POSTED || frag->state == TRL_FRAG_REMOTE;
}

static inline void trl_xfer_set_state(struct trl_xfer *xfer, enum trl_xfer_state state)
{
    static const unsigned moves[] = {
        [TRL_XFER_NEW] = TRL_TO(TRL_XFER_MOVING) | TRL_TO(TRL_XFER_INLINE),
        [TRL_XFER_MOVING] = TRL_TO(TRL_XFER_MOVED),
        [TRL_XFER_MOVED] = TRL_TO(TRL_XFER_INLINE),
        [TRL_XFER_INLINE] = 0,
    };
    trl_state_move(xfer->state, state, moves);
}

/* Transfers up to this size have a queue of their own, so they never wait behind bulk. */
#define TRL_SMALL_MAX (256 * TRL_KIB)

/* Queues a transfer that has bytes to cut. */
static inline void trl_xfer_ready(struct trl_xfer *xfer)
{
    struct trl_peer *peer = xfer->op.peer;
    trl_list_move(&peer->rma->ready[xfer->total > TRL_SMALL_MAX], &xfer->op.entry);
    trl_conn_mark_dirty(&peer->conn);
}

/* Whether a write that has failed, or has been repeated, may yet land on top of this transfer. An
 * orphan holds up only those that would start after it. */
static inline bool trl_xfer_must_wait(const struct trl_xfer *xfer)
{
    const struct trl_peer *peer = xfer->op.peer;
    return trl_conn_is_resetting(&peer->conn) ||
           peer->rma->inlined.answered < peer->rma->inlined.abandoned ||
           (peer->rma->orphan_writes && xfer->state == TRL_XFER_NEW &&
            xfer->op.type != TRL_OP_READ);
}

static inline bool trl_view_is_direct(const struct trl_view *view, const struct trl_path *path)
{
    return view->arena->direct & trl_bit(path->slot->index);
}

/* A peer maps pool memory, and only the kernel may touch a mapped file. */
static inline bool trl_view_gains_by_packing(const struct trl_view *view)
{
    return trl_view_is_plain(view) && !trl_view_is_pooled(view);
}

static inline struct trl_span trl_view_span(const struct trl_view *view,
                                            const struct trl_path *path)
{
    return (struct trl_span){&view->arena->mem, view->arena->regs[path->slot->index], view->addr,
                             view->size, NULL};
}

/* Whether the transfer's fragments on the path are copies on a GPU that can share one launch. */
static inline bool trl_xfer_is_launched_whole(const struct trl_xfer *xfer,
                                              const struct trl_path *path)
{
    return xfer->group && xfer->group->batched && trl_path_has(path, TRL_RAIL_PULL_ONLY) &&
           !trl_view_is_host(&xfer->op.view) && xfer->remote_kind == trl_view_kind(&xfer->op.view);
}

/* transfer.c */
void trl_xfer_init(struct trl_xfer *xfer, void (*landed)(struct trl_xfer *xfer));
/* Checks and takes the ticket and the blocks. */
int trl_xfer_take(struct trl_xfer *xfer, const struct trl_transfer *transfer);
int trl_xfer_take_notice(struct trl_xfer *xfer, struct trl_notice *notice, uint64_t topic);
void trl_xfer_notify_and_end(struct trl_xfer *xfer);
const char *trl_xfer_obstacle(const struct trl_op *op);

/* group.c */
void trl_groups_fail(struct trl_peer *peer);

/* range_map.c. Asks for the grant's ranges, unless that has been done. */
bool trl_scatter_is_known(struct trl_peer *peer, struct trl_rkey *rkey);
/* An answer has come, for whichever grant, and makes room for the next question. */
void trl_scatter_answered(struct trl_peer *peer);
/* True if that has made them known. */
bool trl_scatter_learn(struct trl_peer *peer, struct trl_rkey *rkey,
                       const struct trl_wire_ranges *answer);
uint32_t trl_scatter_count(const struct trl_range_map *map);
uint64_t trl_scatter_mean_size(const struct trl_range_map *map);
/* Whether the transfer's blocks lie in those ranges. */
int trl_scatter_check(const struct trl_xfer *xfer);
/* How many of the next `limit` bytes make at most `pieces` blocks in the span; and how many those
 * are. */
uint64_t trl_scatter_fit(const struct trl_range_map *map, struct trl_cursor from, uint64_t limit,
                         uint32_t *pieces);
/* Turns the fragment's `rest` into blocks of the span, in `owned`. */
void trl_scatter_translate(const struct trl_range_map *map, struct trl_frag *frag);

/* scatter.c */
void trl_on_ranges_request(struct trl_peer *peer, const struct trl_wire_ranges_request *request);

/* ticket.c. Whether the transfer's ticket is from its peer, as far as is known yet. */
int trl_ticket_check_peer(const struct trl_xfer *xfer);

/* route.c: the steps that a fragment needs, and how large it may be. */
bool trl_route_writes_by_key(const struct trl_path *path);
unsigned trl_route_choose(const struct trl_xfer *xfer, const struct trl_path *path);
void trl_route_limits(const struct trl_xfer *xfer, const struct trl_path *path, unsigned route,
                      uint64_t *bytes, uint32_t *blocks);
/* For a fragment that serves the request. Fails if the peer has to ask in another way. */
int trl_route_serve(struct trl_frag *frag, const struct trl_wire_remote *request);
/* The fragment has failed. True if its transfer has another route, which it takes from now on. */
bool trl_route_fall_back(struct trl_frag *frag, int status);
/* A rail that only pulls has ended a work. If it cannot map the peer's device memory and never
 * could, and a NIC reaches this side's, the connection moves to the NICs. */
void trl_route_pulled(const struct trl_frag *frag, int status);
void trl_on_prefer_nics(struct trl_peer *peer, const struct trl_wire_prefer_nics *record);

static inline const struct trl_rail_pace *trl_path_pace(const struct trl_path *path, bool device)
{
    return device ? &trl_path_caps(path)->device : &trl_path_caps(path)->host;
}

/* sched.c */
void trl_sched_run(struct trl_peer *peer);
/* Starts a small transfer of one block, if all it needs is to be given to a rail. */
bool trl_sched_whole(struct trl_xfer *xfer);
void trl_sched_post(struct trl_path *path);
/* Both: cuts what can be cut, and posts it. */
void trl_sched_start(struct trl_peer *peer);

/* inline.c */
bool trl_inline_suits(const struct trl_xfer *xfer);
void trl_inline_start(struct trl_xfer *xfer);
void trl_inline_pump(struct trl_peer *peer);
/* For a transfer that ends in the state TRL_XFER_INLINE. */
void trl_inline_release(struct trl_xfer *xfer);
void trl_on_inline(struct trl_peer *peer, const struct trl_wire_inline *request);
void trl_on_done(struct trl_peer *peer, const struct trl_wire_done *done);

/* notification.c. Each holds credit from its post until the peer's user has taken it. */
bool trl_notification_fits(const struct trl_peer *peer, size_t size);
void trl_notification_spend(struct trl_peer *peer, size_t size);
/* Keeps one that has come, unless `status` is a failure already. Returns the status. */
int trl_notification_add(struct trl_peer *peer, uint64_t topic, const void *payload, size_t size,
                         int status);
void trl_on_notify_part(struct trl_peer *peer, const struct trl_wire_notify_part *part);
void trl_notification_drop_partial(struct trl_peer *peer);
void trl_notifications_free(struct trl_rma *rma);
void trl_on_notify_credit(struct trl_peer *peer, const struct trl_wire_notify_credit *credit);

/* rkey.c */
int trl_rkey_get(struct trl_xfer *xfer);
/* Whether every active path's key is known. If not, the transfer now waits for them. */
bool trl_rkey_await(struct trl_xfer *xfer);
/* Fails with the reason why the transfer cannot use its grant. */
int trl_rkey_failure(const struct trl_xfer *xfer, int status);
/* After a link has closed. */
void trl_rkeys_sweep(struct trl_peer *peer);
void trl_on_key(struct trl_peer *peer, const struct trl_wire_key *key);
void trl_on_ranges(struct trl_peer *peer, const struct trl_wire_ranges *answer);
void trl_on_grant_end(struct trl_peer *peer, const struct trl_wire_grant *end);

/* Whether the grant may have expired since the key came, so that its owner must be asked again. */
static inline bool trl_key_is_stale(struct trl_core *core, const struct trl_path_key *key)
{
    if (trl_likely(!key->until))
        return false;
    trl_core_read_clock(core);
    return core->ctx.now >= key->until;
}

/* grant.c. The grant, if the peer may use it with that access. */
int trl_grant_find(struct trl_peer *peer, uint64_t id, unsigned access, struct trl_grant **out);
/* A draining grant has lost a key or a fragment, and may be done. */
void trl_grant_review(struct trl_grant *grant);

/* key.c. The grant has begun to drain. `idle` is as for trl_grant_end. */
void trl_keys_retire(struct trl_grant *grant, bool idle);
/* Tells the rails of its new lifetime. */
void trl_keys_limit(const struct trl_grant *grant);
/* Has the device end the keys that peers still hold. False if it cannot end them all. */
bool trl_keys_invalidate_pending(struct trl_grant *grant);
/* Resets the links of TRL_RAIL_SHARED rails that hold its keys. True if there are any. */
bool trl_keys_reset_shared(struct trl_grant *grant);
/* Parts the grant from its keys, and resets each link that could still use one. */
void trl_keys_end(struct trl_grant *grant, bool idle);
void trl_keys_forget_link(struct trl_path *path);
void trl_on_key_request(struct trl_peer *peer, const struct trl_wire_key_request *request);
void trl_on_drained(struct trl_peer *peer, const struct trl_wire_grant *drained);

/* frag.c. With no transfer, it serves a request. */
struct trl_frag *trl_frag_new(struct trl_path *path, struct trl_xfer *xfer,
                              const struct trl_view *view);
/* Runs steps until one has to wait. */
void trl_frag_run(struct trl_frag *frag);
/* The same for one whose only step is TRL_STEP_POST, which then cannot fail. */
void trl_frag_post(struct trl_frag *frag);
/* The step that waited has ended. A failure's message is in trl_last_error(). */
void trl_frag_step_done(struct trl_frag *frag, int status);
/* Takes it off its path, and gives back all that it holds but its own memory. It waits for a copy
 * that is running, so only force or a closed link brings such a fragment here. */
void trl_frag_detach(struct trl_frag *frag);
void trl_frag_free(struct trl_core *core, struct trl_frag *frag);
/* For one that is out: makes it an orphan, if it can be kept from its owner's memory. */
bool trl_frag_orphan(struct trl_frag *frag);
void trl_orphans_check(struct trl_timer *timer);
/* Gives back to their transfers the fragments that wait to use the keys, which are about to end. */
void trl_frags_withhold(struct trl_peer *peer, const struct trl_rkey *rkey);
/* The path's link has closed. Returns whether we had fragments in flight on it. */
bool trl_frags_recall(struct trl_path *path);

/* remote.c: the steps that need the peer, and its side of them. A step that waits gives
 * TRL_EAGAIN. */
int trl_remote_send(struct trl_frag *frag, enum trl_step step);
int trl_remote_hold(struct trl_frag *frag);
/* Ends the fragment's request, and whatever either side has exported for it. */
void trl_remote_release(struct trl_frag *frag);
/* Sends the result of a fragment that serves, and frees it. */
void trl_remote_answer(struct trl_frag *frag, int status, const char *message);
void trl_on_remote(struct trl_peer *peer, const struct trl_wire_remote *request);
void trl_remote_end_batch(struct trl_timer *timer);
void trl_on_result(struct trl_peer *peer, const struct trl_wire_result *result);
void trl_on_release(struct trl_peer *peer, const struct trl_wire_release *release);

/* list_cache.c. A number that, with their count, names the fragment's blocks if they may come
 * again; or 0. */
uint64_t trl_frag_list(const struct trl_frag *frag);
/* The place in the peer's cache for a pull's blocks, or 0 for none. `known` if it has them
 * already. */
uint32_t trl_list_cache_choose(const struct trl_frag *frag, bool *known);
/* The blocks of a request that names a place. NULL if the connection has failed. */
struct trl_plan *trl_list_cache_take(struct trl_peer *peer, const struct trl_wire_remote *request);
void trl_list_cache_free(struct trl_peer *peer);

/* small_copy.c */
int trl_small_copies_poll(struct trl_rma *rma);
void trl_small_copies_feed(struct trl_rma *rma);
void trl_small_copies_supply(struct trl_control_job *job);

/* staging.c */
int trl_staging_take(struct trl_frag *frag);
void trl_staging_give(struct trl_frag *frag);
void trl_staging_supply(struct trl_control_job *job);
void trl_staging_retry(struct trl_timer *timer);
