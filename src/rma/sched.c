/* SPDX-License-Identifier: Apache-2.0 */
/* Cuts transfers into fragments, chooses a path for each, and feeds the rails. */
#include "rma/frag.h"

#define POST_BATCH 32
#define RATE_STALE TRL_SEC
#define PACKED_IN_FLIGHT 6

/* Work that a rail cannot call back should drain, even on a congested link, before a cancel or a
 * revoke resets that. Small transfers are not held back, and do not count against that limit. */
static inline bool has_room_for_bulk(const struct trl_path *path, bool device)
{
    const struct trl_rma_path *load = trl_rma_path(path);
    return load->in_flight < trl_path_pace(path, device)->window &&
           (!trl_path_is_paced(path) ||
            load->bulk < trl_max(trl_path_bytes_in(path, TRL_DRAIN_MAX / 2), 2 * TRL_RATE_MIN));
}

/* How long the path takes for so many bytes, in nanoseconds. An unmeasured one counts as fast. */
static double time_for(const struct trl_rma_path *load, uint64_t bytes, int64_t now)
{
    if (!load->in_flight && now - load->rate.since > RATE_STALE)
        return 0;
    return (double)bytes * (double)(load->rate.time + 1000) / (double)(load->rate.bytes + 10000);
}

/* The active paths that the user prefers, or else that suit the memory best. Those are direct at as
 * many ends as any is, and among them their NICs are nearest to it: at both ends if any are, else
 * here, else there. */
static uint64_t best_paths(const struct trl_xfer *xfer)
{
    const struct trl_conn *conn = &xfer->op.peer->conn;
    const struct trl_view *view = &xfer->op.view;
    uint64_t best = 0;
    int best_rank = 0;
    for (uint64_t left = conn->active; left; left &= left - 1) {
        const struct trl_path *path = trl_first_path(conn, left);
        const struct trl_path_key *key = xfer->rkey ? &xfer->rkey->keys[path->index] : NULL;
        int direct = trl_view_is_direct(view, path) + !(key && key->staged);
        bool here = view->arena->near & trl_bit(path->slot->index), there = !(key && key->far);
        bool preferred = xfer->preferred & trl_bit(path->slot->index);
        int rank = 16 * preferred + 4 * direct + 2 * here + there;
        if (rank > best_rank) {
            best = 0;
            best_rank = rank;
        }
        if (rank == best_rank)
            best |= trl_bit(path->index);
    }
    return best;
}

/* Each fragment goes where it would end first, so unequal rails add up and end together. */
static __attribute__((noinline)) struct trl_path *soonest_path(const struct trl_xfer *xfer,
                                                               bool device)
{
    const struct trl_conn *conn = &xfer->op.peer->conn;
    uint64_t bytes = trl_min(xfer->op.size, trl_path_pace(conn->stream_path, device)->frag_max);
    struct trl_path *best = NULL;
    double soonest = 0;
    for (uint64_t left = best_paths(xfer); left; left &= left - 1) {
        struct trl_path *path = trl_first_path(conn, left);
        const struct trl_rma_path *load = trl_rma_path(path);
        uint64_t ahead = load->in_flight;
        /* A path that is held below its window would otherwise always beat a slower one. */
        if (xfer->total > TRL_SMALL_MAX && !has_room_for_bulk(path, device))
            ahead = trl_max(ahead, trl_path_pace(path, device)->window);
        double time =
            bytes < TRL_RATE_MIN ? (double)ahead : time_for(load, ahead + bytes, conn->ctx->now);
        if (!best || time < soonest ||
            (time == soonest && load->used_at < trl_rma_path(best)->used_at)) {
            best = path;
            soonest = time;
        }
    }
    return best;
}

static bool has_few_blocks(const struct trl_xfer *xfer)
{
    size_t ranges = xfer->scattered ? trl_scatter_count(xfer->rkey->map) : 0;
    return (xfer->plan ? xfer->plan->count : 1) + ranges <= TRL_BATCH_BLOCKS_MAX;
}

/* NULL if the path that suits it has no room. */
static inline struct trl_path *choose_path(const struct trl_xfer *xfer, bool small)
{
    const struct trl_conn *conn = &xfer->op.peer->conn;
    bool device = !trl_view_is_host(&xfer->op.view);
    struct trl_path *path =
        conn->active & (conn->active - 1) ? soonest_path(xfer, device) : conn->stream_path;
    const struct trl_rma_path *load = trl_rma_path(path);
    if (load->own_count >= TRL_PATH_FRAGS_MAX - (small ? 0 : TRL_PATH_FRAGS_MAX / 8) &&
        (load->own_count >= TRL_TRANSFERS_MAX || !has_few_blocks(xfer) ||
         !trl_xfer_is_launched_whole(xfer, path)))
        return NULL;
    if (load->in_flight >= trl_xfer_lease_window(xfer, path))
        return NULL;
    if (trl_unlikely(load->packed_count >= PACKED_IN_FLIGHT) &&
        trl_route_choose(xfer, path) & TRL_ROUTE_PACKED)
        return NULL;
    return small || has_room_for_bulk(path, device) ? path : NULL;
}

/* Takes whole blocks, and returns how many. A GPU copies a plan faster than this could walk it. */
static uint32_t cut_run(struct trl_frag *frag, struct trl_cursor *from, uint64_t limit,
                        uint32_t most)
{
    const struct trl_plan *plan = frag->xfer->plan;
    uint64_t left = (uint64_t)(from->end - from->at), count = 0, bytes = 0;
    if (plan && left > 1 && left == plan->count && left <= most && plan->bytes <= limit) {
        count = left;
        bytes = plan->bytes;
    }
    while (count < trl_min(left, most) && from->at[count].size <= limit - bytes)
        bytes += from->at[count++].size;
    from->at += count;
    frag->bytes = bytes;
    return (uint32_t)count;
}

static inline void cut(struct trl_frag *frag, struct trl_cursor *from, uint64_t limit,
                       uint32_t most)
{
    const struct trl_block *first = from->at;
    uint32_t count = from->offset ? 0 : cut_run(frag, from, limit, most);
    frag->blocks = count > 1 ? first : &frag->one;
    frag->count = count > 1 ? count : 1;
    frag->one = *first;
    if (count)
        return;
    frag->bytes = trl_min(first->size - from->offset, limit);
    frag->one =
        (struct trl_block){first->local + from->offset, first->remote + from->offset, frag->bytes};
    from->offset += frag->bytes;
    if (from->offset == first->size)
        *from = (struct trl_cursor){first + 1, from->end, 0};
}

static TRL_HOT void charge(struct trl_frag *frag, unsigned route)
{
    struct trl_rma_path *load = trl_rma_path(frag->path);
    frag->route = (uint16_t)route;
    frag->steps = (uint16_t)(route & ~TRL_ROUTE_PACKED);
    load->packed_count += (route & TRL_ROUTE_PACKED) != 0;
    if (!load->in_flight)
        load->rate.since = frag->peer->core->ctx.now;
    frag->bulk = frag->xfer->total > TRL_SMALL_MAX;
    load->in_flight += frag->bytes;
    load->bulk += frag->bulk ? frag->bytes : 0;
    load->used_at = ++frag->peer->rma->turn;
}

/* The same for a scattered grant, whose ranges may cut the blocks further. */
static bool cut_scattered(struct trl_frag *frag, struct trl_cursor *from, uint64_t limit,
                          uint32_t most)
{
    const struct trl_range_map *map = frag->rkey->map;
    limit = trl_scatter_fit(map, *from, limit, &most);
    frag->owned = trl_freelist_get(&frag->peer->core->freelist, most * sizeof(*frag->owned));
    if (!frag->owned)
        return false;
    cut(frag, from, limit, most);
    frag->rest = (struct trl_cursor){frag->blocks, frag->blocks + frag->count, 0};
    trl_scatter_translate(map, frag);
    return true;
}

static void join_group(struct trl_frag *frag, struct trl_group *group)
{
    group->uncut -= trl_min(group->uncut, frag->bytes);
    frag->batched = group->batched;
    frag->last = !group->uncut;
    frag->lease = group->lease;
}

static void start_frag(struct trl_xfer *xfer, struct trl_frag *frag)
{
    unsigned route = trl_route_choose(xfer, frag->path);
    uint64_t limit;
    uint32_t most;
    trl_route_limits(xfer, frag->path, route, &limit, &most);
    struct trl_frag *old = trl_list_first(&xfer->redo, struct trl_frag, owner_entry);
    struct trl_cursor *from = old ? &old->rest : &xfer->todo;
    if (!xfer->scattered) {
        cut(frag, from, limit, most);
    } else if (!cut_scattered(frag, from, limit, most)) {
        trl_op_fail(&xfer->op, TRL_ENOMEM, "out of memory");
        return;
    }
    if (xfer->group)
        join_group(frag, xfer->group);
    if (old && old->rest.at == old->rest.end) {
        trl_list_remove(&old->owner_entry);
        trl_frag_free(xfer->op.core, old);
    }
    if (xfer->todo.at == xfer->todo.end && trl_list_empty(&xfer->redo))
        trl_list_remove(&xfer->op.entry);
    charge(frag, route);
    struct trl_conn *conn = frag->path->conn;
    trl_frag_run(frag);
    /* The peer empties this buffer while the next is filled. */
    if (route & TRL_ROUTE_PACKED)
        trl_stream_flush(conn);
}

static bool needs_keys(const struct trl_xfer *xfer)
{
    return xfer->op.type == TRL_OP_READ || xfer->scattered ||
           trl_route_writes_by_key(xfer->op.peer->conn.stream_path);
}

/* The post has done this for a long list, unless the peer asked for checksums only afterwards. */
static int drop_overlap(struct trl_xfer *xfer)
{
    struct trl_plan *plan;
    int status;
    TRL_SLOW_UNDER_LOCK(status =
                            trl_plan_drop_overlap(xfer->plan, xfer->op.type == TRL_OP_READ, &plan));
    if (status)
        return status;
    trl_plan_unref(&xfer->op.core->freelist, xfer->plan);
    xfer->plan = plan;
    xfer->todo = (struct trl_cursor){plan->blocks, plan->blocks + plan->count, 0};
    return TRL_OK;
}

static int prepare(struct trl_xfer *xfer)
{
    int status = TRL_OK;
    if (xfer->state == TRL_XFER_NEW) {
        trl_xfer_set_state(xfer, TRL_XFER_MOVING);
        if (xfer->plan && trl_xfer_is_checked(xfer))
            status = drop_overlap(xfer);
    }
    if (!status && !xfer->rkey && needs_keys(xfer))
        status = trl_rkey_get(xfer);
    if (!status && xfer->rkey && xfer->rkey->status)
        status = trl_rkey_failure(xfer, xfer->rkey->status);
    return status;
}

/* False if the transfer is still at the head of its queue, and can do no more for now. */
static bool step(struct trl_xfer *xfer, bool small)
{
    bool posted = xfer->state == TRL_XFER_NEW && xfer->op.type != TRL_OP_SEND;
    int status = posted ? trl_ticket_check_peer(xfer) : TRL_OK;
    if (!status && posted && trl_inline_suits(xfer)) {
        trl_inline_start(xfer);
        return true;
    }
    if (!status && trl_xfer_must_wait(xfer))
        return false;
    if (!status)
        status = prepare(xfer);
    if (trl_unlikely(status)) {
        trl_op_fail(&xfer->op, status, trl_last_error());
        return true;
    }
    if (needs_keys(xfer) && !trl_rkey_await(xfer))
        return true;
    if (xfer->scattered && trl_scatter_check(xfer)) {
        trl_op_fail(&xfer->op, TRL_ERANGE, trl_last_error());
        return true;
    }
    struct trl_path *path = choose_path(xfer, small);
    if (!path)
        return false;
    struct trl_frag *frag = trl_frag_new(path, xfer, &xfer->op.view);
    if (frag)
        start_frag(xfer, frag);
    else
        trl_op_fail(&xfer->op, TRL_ENOMEM, "out of memory");
    return true;
}

void trl_sched_run(struct trl_peer *peer)
{
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned i = 0; i < TRL_COUNT(peer->rma->ready); i++) {
            struct trl_op *op = trl_list_first(&peer->rma->ready[i], struct trl_op, entry);
            if (op && trl_stream_has_room(&peer->conn))
                moved |= step(trl_xfer_of(op), i == 0);
        }
    }
}

void trl_sched_post(struct trl_path *path)
{
    struct trl_list *pending = &trl_rma_path(path)->pending;
    while (!trl_list_empty(pending) && !path->broken) {
        struct trl_work *batch[POST_BATCH];
        int count = 0;
        trl_list_each (frag, pending, struct trl_frag, entry) {
            batch[count++] = &frag->work;
            if (count == POST_BATCH)
                break;
        }
        int taken = trl_path_post(path, batch, count);
        for (int i = 0; i < taken && i < count; i++) {
            struct trl_frag *frag = trl_container(batch[i], struct trl_frag, work);
            trl_list_remove(&frag->entry);
            trl_frag_set_state(frag, TRL_FRAG_POSTED);
            if (frag->work.opcode != TRL_WORK_READ)
                frag->xfer->op.touched++;
        }
        if (taken < count)
            return;
    }
}

void trl_sched_start(struct trl_peer *peer)
{
    trl_sched_run(peer);
    for (uint64_t left = peer->conn.active; left; left &= left - 1)
        trl_sched_post(trl_first_path(&peer->conn, left));
}

TRL_HOT bool trl_sched_whole(struct trl_xfer *xfer)
{
    struct trl_peer *peer = xfer->op.peer;
    if (xfer->plan || xfer->scattered || xfer->op.size > TRL_SAMPLED_MAX ||
        trl_xfer_must_wait(xfer))
        return false;
    struct trl_rkey *rkey = xfer->rkey = trl_map_get(&peer->rma->rkeys, xfer->grant);
    if (!rkey)
        return false;
    rkey->refs++;
    struct trl_path *path = choose_path(xfer, true);
    const struct trl_path_key *key = path ? &rkey->keys[path->index] : NULL;
    if (!path || rkey->status || key->epoch != path->epoch || !key->known ||
        trl_key_is_stale(peer->core, key) || trl_route_choose(xfer, path) != TRL_STEP_POST ||
        xfer->op.size > trl_path_pace(path, !trl_view_is_host(&xfer->op.view))->frag_min)
        return false;
    struct trl_frag *frag = trl_frag_new(path, xfer, &xfer->op.view);
    if (!frag)
        return false;
    trl_xfer_set_state(xfer, TRL_XFER_MOVING);
    frag->one = *xfer->todo.at++;
    frag->blocks = &frag->one;
    frag->count = 1;
    frag->bytes = xfer->op.size;
    charge(frag, TRL_STEP_POST);
    trl_frag_post(frag);
    return true;
}
