/* SPDX-License-Identifier: Apache-2.0 */
/* Runs a fragment through its steps. */
#include "rma/frag.h"

#define RATE_MEMORY (200 * TRL_MSEC)
/* In link timeouts. Orphans hold bounce buffers and hold up writes, so they may not wait for
 * ever. */
#define ORPHAN_PATIENCE 4
#define LEASE_GROWTH_MAX 64

/* ---- Making and ending ---------------------------------------------------------------------- */

TRL_HOT struct trl_frag *trl_frag_new(struct trl_path *path, struct trl_xfer *xfer,
                                      const struct trl_view *view)
{
    struct trl_peer *peer = trl_peer_of(path->conn);
    struct trl_rma_path *load = trl_rma_path(path);
    struct trl_frag *frag = trl_freelist_get(&peer->core->freelist, sizeof(*frag));
    if (trl_unlikely(!frag))
        return NULL;
    frag->path = path;
    frag->peer = peer;
    frag->xfer = xfer;
    frag->grant = NULL;
    frag->route = frag->steps = 0;
    frag->state = TRL_FRAG_RUNNING;
    frag->served = !xfer;
    frag->exported = frag->remote_staged = frag->orphan = frag->writes = frag->bulk = false;
    frag->batched = frag->last = false;
    frag->lease = 0;
    frag->view = *view;
    frag->blocks = frag->owned = frag->packed = NULL;
    frag->count = 0;
    frag->bytes = frag->request = 0;
    frag->plan = NULL;
    frag->bounce = NULL;
    frag->rkey = xfer ? xfer->rkey : NULL;
    if (frag->rkey) {
        frag->rkey->refs++;
        frag->rkey->frags++;
    }
    trl_list_init(&frag->entry);
    trl_list_init(&frag->owner_entry);
    trl_list_append(&load->frags, &frag->path_entry);
    if (xfer)
        trl_list_append(&xfer->frags, &frag->owner_entry);
    (*(xfer ? &load->own_count : &load->served_count))++;
    peer->rma->frag_count++;
    return frag;
}

static const struct trl_mem_kind *kind_of(const struct trl_frag *frag)
{
    return trl_kind_of(&frag->view.arena->mem);
}

TRL_HOT void trl_frag_detach(struct trl_frag *frag)
{
    struct trl_peer *peer = frag->peer;
    struct trl_rma_peer *rma = peer->rma;
    struct trl_rma_path *load = trl_rma_path(frag->path);
    if (trl_unlikely(frag->state == TRL_FRAG_COPYING))
        TRL_SLOW_UNDER_LOCK(kind_of(frag)->copy_test(frag->engine, &frag->copy, true));
    if (frag->request)
        trl_remote_release(frag);
    if (frag->bounce)
        trl_staging_give(frag);
    if (frag->rkey)
        trl_rkey_put(peer, frag->rkey, true);
    if (trl_unlikely(frag->orphan) && !frag->served) {
        rma->orphans--;
        rma->orphan_writes -= frag->writes;
    }
    trl_list_unlink(&frag->entry);
    trl_list_unlink(&frag->path_entry);
    trl_list_remove(&frag->owner_entry);
    (*(frag->served ? &load->served_count : &load->own_count))--;
    load->in_flight -= frag->served ? 0 : frag->bytes;
    load->packed_count -= !frag->served && frag->route & TRL_ROUTE_PACKED;
    load->bulk -= frag->bulk ? frag->bytes : 0;
    /* Only what waits for room, or for an orphan, can go on now. */
    if (--rma->frag_count || frag->orphan || !trl_list_empty(&rma->ready[0]) ||
        !trl_list_empty(&rma->ready[1]))
        trl_conn_mark_dirty(&peer->conn);
}

TRL_HOT void trl_frag_free(struct trl_core *core, struct trl_frag *frag)
{
    if (frag->plan)
        trl_plan_unref(&core->freelist, frag->plan);
    trl_freelist_put(&core->freelist, frag->packed);
    trl_freelist_put(&core->freelist, frag->owned);
    trl_freelist_put(&core->freelist, frag);
}

/* After one of its fragments has gone: ends the transfer, or takes it on to what is left. */
static inline void review(struct trl_xfer *xfer)
{
    if (!xfer->op.status && (xfer->todo.at != xfer->todo.end || !trl_list_empty(&xfer->redo))) {
        if (trl_list_empty(&xfer->op.entry))
            trl_xfer_ready(xfer);
    } else if (trl_list_empty(&xfer->frags) && xfer->op.status) {
        trl_op_end(&xfer->op);
    } else if (trl_list_empty(&xfer->frags)) {
        trl_xfer_set_state(xfer, TRL_XFER_MOVED);
        xfer->landed(xfer);
    }
}

/* Returns the fragment to its transfer, to be cut and sent again. */
static void redo(struct trl_frag *frag)
{
    trl_frag_detach(frag);
    if (!frag->xfer->scattered)
        frag->rest = (struct trl_cursor){frag->blocks, frag->blocks + frag->count, 0};
    trl_list_append(&frag->xfer->redo, &frag->owner_entry);
    review(frag->xfer);
}

static inline void measure(struct trl_rma_path *load, uint64_t bytes, int64_t now)
{
    if (bytes < TRL_RATE_MIN)
        return;
    load->rate.bytes += bytes;
    load->rate.time += now - load->rate.since;
    load->rate.since = now;
    while (load->rate.time > RATE_MEMORY) {
        load->rate.bytes /= 2;
        load->rate.time /= 2;
    }
}

static inline void account(const struct trl_frag *frag)
{
    struct trl_xfer *xfer = frag->xfer;
    const struct trl_path *path = frag->path;
    bool read = xfer->op.type == TRL_OP_READ;
    bool staged = frag->route & (TRL_STEP_BOUNCE | TRL_STEP_STAGE) || frag->remote_staged;
    xfer->op.staged |= staged;
    xfer->op.rails |= trl_bit(path->slot->index);
    xfer->paths |= trl_bit(path->index);
    xfer->moved += frag->bytes;
    trl_peer_count(frag->peer, path->slot, !read, frag->bytes,
                   staged ? trl_route_reason(&frag->view, path, read, xfer->remote_kind) : NULL);
    measure(trl_rma_path(path), frag->bytes, path->conn->ctx->now);
}

/* Ends a fragment that neither the rail nor the peer is working on. */
static TRL_HOT void finish(struct trl_frag *frag, int status, const char *message)
{
    struct trl_xfer *xfer = frag->xfer;
    if (frag->served) {
        trl_remote_answer(frag, status, message);
        return;
    }
    if (trl_likely(xfer && !status && !frag->steps))
        account(frag);
    if (trl_unlikely(status) && xfer)
        trl_op_set_status(&xfer->op, status, message);
    trl_frag_detach(frag);
    trl_frag_free(frag->peer->core, frag);
    if (trl_unlikely(status) && xfer)
        trl_op_fail(&xfer->op, status, "");
    else if (xfer)
        review(xfer);
}

/* ---- Steps ---------------------------------------------------------------------------------- */

static int start_copy(struct trl_frag *frag, enum trl_step step)
{
    struct trl_core *core = frag->peer->core;
    struct trl_device device = frag->view.arena->mem.device;
    bool digest = step == TRL_STEP_DIGEST;
    frag->copy =
        (struct trl_copy){.local = frag->view.addr,
                          .other = digest ? NULL : frag->bounce->view.addr,
                          .blocks = frag->blocks,
                          .count = frag->count,
                          .to_local = step == TRL_STEP_SCATTER,
                          .packed = true,
                          .other_host = true,
                          .truncatable = frag->view.arena->mem.truncatable,
                          .digest = digest,
                          .batched = frag->batched,
                          .until = frag->served && step == TRL_STEP_SCATTER ? frag->lease : 0};
    int status = trl_copy_engines_get(&core->memory.copy_engines, device, &frag->engine);
    if (!status)
        status = kind_of(frag)->copy_start(frag->engine, &frag->copy);
    if (status)
        return status;
    if (device.kind == TRL_MEM_HOST)
        return kind_of(frag)->copy_test(frag->engine, &frag->copy, true);
    trl_frag_set_state(frag, TRL_FRAG_COPYING);
    trl_list_append(&core->rma->copying, &frag->entry);
    return TRL_EAGAIN;
}

int trl_rma_poll_copies(struct trl_rma *rma)
{
    int events = trl_small_copies_poll(rma);
    /* A copy engine's copies of one direction end in order, so later ones are not worth asking
     * about. */
    const struct trl_copy_engine *busy[3] = {0};
    /* Ending one fragment can take others off the list. */
    struct trl_list untested;
    trl_list_init(&untested);
    trl_list_splice(&untested, &rma->copying);
    for (struct trl_frag *frag; (frag = trl_list_first(&untested, struct trl_frag, entry));) {
        unsigned direction = frag->copy.digest ? 2 : frag->copy.to_local;
        int status = frag->engine == busy[direction]
                         ? TRL_EAGAIN
                         : kind_of(frag)->copy_test(frag->engine, &frag->copy, false);
        trl_list_remove(&frag->entry);
        if (status == TRL_EAGAIN) {
            busy[direction] = frag->engine;
            trl_list_append(&rma->copying, &frag->entry);
        } else {
            events++;
            trl_frag_set_state(frag, TRL_FRAG_RUNNING);
            trl_frag_step_done(frag, status);
        }
    }
    return events;
}

/* In a bounce buffer the blocks lie end to end. */
static __attribute__((noinline)) int pack_blocks(struct trl_frag *frag, bool local, bool remote)
{
    struct trl_work *work = &frag->work;
    struct trl_block *packed = &frag->packed_one;
    work->blocks = packed;
    work->count = 1;
    if (local && remote) {
        *packed = (struct trl_block){0, 0, frag->bytes};
        return TRL_OK;
    }
    if (frag->count > 1) {
        work->blocks = packed = frag->packed =
            trl_freelist_get(&frag->peer->core->freelist, frag->count * sizeof(*packed));
        if (!packed)
            return trl_fail_memory();
        work->count = frag->count;
    }
    uint64_t offset = 0;
    for (uint32_t i = 0; i < frag->count; offset += frag->blocks[i++].size) {
        packed[i] = frag->blocks[i];
        *(local ? &packed[i].local : &packed[i].remote) = offset;
    }
    return TRL_OK;
}

/* One write that is all of a message tells its receive the size. Any other needs the RTS. */
static uint32_t immediate_of(const struct trl_frag *frag, const struct trl_path_key *key)
{
    struct trl_xfer *xfer = frag->xfer;
    xfer->flushed |= key->flush;
    if (xfer->unannounced && frag->bytes == xfer->op.size && trl_xfer_is_counted(xfer))
        return (uint32_t)xfer->grant | TRL_IMM_WHOLE;
    if (xfer->unannounced)
        trl_stream_hurry(&frag->peer->conn);
    xfer->unannounced = false;
    return (uint32_t)xfer->grant;
}

static TRL_HOT void aim_at_grant(struct trl_frag *frag)
{
    struct trl_xfer *xfer = frag->xfer;
    const struct trl_path_key *key = &frag->rkey->keys[frag->path->index];
    frag->work.key = key->key;
    if (xfer->op.type == TRL_OP_READ)
        return;
    frag->work.opcode = xfer->op.type == TRL_OP_SEND ? TRL_WORK_WRITE_IMM : TRL_WORK_WRITE;
    frag->work.imm = xfer->op.type == TRL_OP_SEND ? immediate_of(frag, key) : 0;
    /* What follows a write's end, such as its notification, may take another NIC. */
    frag->work.prove = trl_path_has(frag->path, TRL_RAIL_EARLY_ACK);
    frag->work.flush = key->flush;
}

static TRL_HOT int prepare_work(struct trl_frag *frag)
{
    struct trl_work *work = &frag->work;
    bool remote_packed = frag->route & TRL_STEP_STAGE;
    work->opcode = TRL_WORK_READ;
    work->imm = 0;
    work->prove = false;
    work->batched = frag->batched;
    work->until = frag->served && !frag->bounce ? frag->lease : 0;
    work->flush = !frag->bounce && trl_view_needs_flush(&frag->view, frag->path);
    work->local = trl_view_span(frag->bounce ? &frag->bounce->view : &frag->view, frag->path);
    work->blocks = frag->blocks;
    work->count = frag->count;
    work->bytes = frag->bytes;
    work->list = trl_frag_list(frag);
    if (work->list)
        work->reach = (frag->xfer ? frag->xfer->plan : frag->plan)->remote_end;
    if (frag->xfer && !remote_packed)
        aim_at_grant(frag);
    int status =
        frag->bounce || remote_packed ? pack_blocks(frag, frag->bounce, remote_packed) : TRL_OK;
    if (status)
        return status;
    trl_frag_set_state(frag, TRL_FRAG_PENDING);
    trl_list_append(&trl_rma_path(frag->path)->pending, &frag->entry);
    trl_conn_mark_dirty(&frag->peer->conn);
    return TRL_EAGAIN;
}

static inline int start_step(struct trl_frag *frag, enum trl_step step)
{
    switch (step) {
    case TRL_STEP_BOUNCE:
        return trl_staging_take(frag);
    case TRL_STEP_POST:
        return prepare_work(frag);
    case TRL_STEP_PULL:
    case TRL_STEP_STAGE:
    case TRL_STEP_CHECK:
        return trl_remote_send(frag, step);
    case TRL_STEP_HOLD:
        return trl_remote_hold(frag);
    default:
        return start_copy(frag, step);
    }
}

static bool is_wanted(const struct trl_frag *frag)
{
    return frag->xfer ? !frag->xfer->op.status
                      : frag->grant && frag->grant->state == TRL_GRANT_OPEN;
}

/* A lease of that length has run out at the target, so the link may be too slow for it. False if it
 * was the longest that there is. */
static bool extend_lease(struct trl_group *group, int64_t lapsed)
{
    if (lapsed / LEASE_GROWTH_MAX >= group->xfer.op.core->ctx.settings.link_timeout)
        return false;
    if (lapsed == group->lease)
        group->lease *= 2;
    return true;
}

static TRL_COLD void fail(struct trl_frag *frag, int status, const char *message)
{
    const struct trl_xfer *xfer = frag->xfer;
    bool lapsed = status == TRL_EDEADLINE && xfer && frag->lease;
    if (lapsed ? extend_lease(xfer->group, frag->lease) : xfer && trl_route_fall_back(frag, status))
        redo(frag);
    else
        finish(frag, status,
               lapsed ? "a fenced write's fragment outlasted its longest lease, so the link is too "
                        "slow; raise link_timeout"
                      : message);
}

void trl_frag_run(struct trl_frag *frag)
{
    for (; frag->steps && is_wanted(frag); frag->steps &= frag->steps - 1) {
        int status = start_step(frag, trl_frag_step(frag));
        if (trl_unlikely(status && status != TRL_EAGAIN))
            fail(frag, status, trl_last_error());
        if (status)
            return;
    }
    finish(frag, TRL_OK, NULL);
}

TRL_HOT void trl_frag_post(struct trl_frag *frag)
{
    prepare_work(frag);
}

TRL_HOT void trl_frag_step_done(struct trl_frag *frag, int status)
{
    if (trl_unlikely(status)) {
        fail(frag, status, trl_last_error());
        return;
    }
    frag->steps &= frag->steps - 1;
    trl_frag_run(frag);
}

static TRL_COLD int work_failure(const struct trl_frag *frag, int status)
{
    if (status == TRL_EFAULT)
        return trl_fail(status, "registered memory is no longer mapped, here or at the peer; "
                                "release a region before unmapping it or truncating its file");
    if (status == TRL_EDEADLINE)
        return trl_fail_lease();
    if (status == TRL_ENOTSUP)
        return trl_fail(status, "the source's memory cannot be mapped, even when staged");
    if (frag->xfer)
        return trl_rkey_failure(frag->xfer, TRL_EREVOKED);
    return trl_fail(TRL_ECANCELLED, "the source was withdrawn");
}

/* A NIC's refusal may be stray, so it counts only for a transfer that is on its second link. The
 * first time the link is reset, and the key's owner is asked again. */
static bool doubts_refusal(const struct trl_frag *frag)
{
    return !trl_path_has(frag->path, TRL_RAIL_SOFT) &&
           !(frag->xfer && frag->xfer->recalled & trl_bit(frag->path->slot->index));
}

void trl_rma_work_done(struct trl_link *link, struct trl_work *work, int status)
{
    struct trl_frag *frag = trl_container(work, struct trl_frag, work);
    struct trl_path *path = link->owner;
    if (trl_unlikely(status == TRL_EREVOKED) && doubts_refusal(frag)) {
        trl_path_break(path, "the peer refused a key, which ends an RDMA connection");
        return;
    }
    trl_path_work_done(path);
    if (trl_path_has(path, TRL_RAIL_PULL_ONLY))
        trl_route_pulled(frag, status);
    trl_frag_set_state(frag, TRL_FRAG_RUNNING);
    if (!frag->served && frag->request)
        trl_remote_release(frag);
    if (trl_unlikely(status))
        status = work_failure(frag, status);
    if (trl_likely(!status && frag->steps == TRL_STEP_POST)) {
        frag->steps = 0;
        finish(frag, TRL_OK, NULL);
    } else {
        trl_frag_step_done(frag, status);
    }
}

/* ---- Giving up ------------------------------------------------------------------------------ */

static bool let_go_of_memory(struct trl_frag *frag)
{
    const struct trl_path *path = frag->path;
    const struct trl_rail_ops *ops = trl_path_ops(path);
    /* A fenced write must not go on from its bounce buffer either. */
    bool fenced = frag->xfer && frag->lease;
    if (frag->bounce && !fenced)
        return true;
    if (frag->state == TRL_FRAG_POSTED)
        return !fenced && ops->detach && ops->detach(path->link, &frag->work);
    if (trl_frag_step(frag) != TRL_STEP_PULL)
        return true;
    if (!frag->exported || !trl_path_has(path, TRL_RAIL_SOFT))
        return false;
    frag->exported = false;
    return ops->key_invalidate(path->link, frag->key_handle);
}

static int watch_orphans(struct trl_peer *peer, int64_t from)
{
    struct trl_context *ctx = &peer->core->ctx;
    return trl_timer_set(&ctx->timers, &peer->rma->orphan_timer,
                         from + ORPHAN_PATIENCE * ctx->settings.link_timeout);
}

bool trl_frag_orphan(struct trl_frag *frag)
{
    struct trl_peer *peer = frag->peer;
    struct trl_xfer *xfer = frag->xfer;
    if (frag->path->broken ||
        (xfer && !peer->rma->orphans && watch_orphans(peer, peer->core->ctx.now)) ||
        !let_go_of_memory(frag))
        return false;
    if (xfer) {
        frag->writes = xfer->op.type != TRL_OP_READ && trl_frag_step(frag) != TRL_STEP_CHECK;
        xfer->recalled |= trl_bit(frag->path->slot->index);
        frag->plan = xfer->plan;
        if (frag->plan)
            atomic_fetch_add(&frag->plan->refs, 1);
        peer->rma->orphans++;
        peer->rma->orphan_writes += frag->writes;
    }
    frag->orphan = true;
    frag->xfer = NULL;
    frag->grant = NULL;
    trl_list_remove(&frag->owner_entry);
    return true;
}

void trl_orphans_check(struct trl_timer *timer)
{
    struct trl_peer *peer = trl_container(timer, struct trl_rma_peer, orphan_timer)->peer;
    const struct trl_context *ctx = &peer->core->ctx;
    if (!peer->rma->orphans)
        return;
    if (ctx->now - peer->conn.moved_at < ORPHAN_PATIENCE * ctx->settings.link_timeout) {
        watch_orphans(peer, peer->conn.moved_at);
        return;
    }
    trl_each_path (path, &peer->conn)
        trl_list_each (frag, &trl_rma_path(path)->frags, struct trl_frag, path_entry)
            if (frag->orphan && !frag->served)
                trl_path_reset(path);
}

void trl_frags_withhold(struct trl_peer *peer, const struct trl_rkey *rkey)
{
    trl_each_path (path, &peer->conn)
        trl_list_each (frag, &trl_rma_path(path)->frags, struct trl_frag, path_entry)
            if (frag->rkey == rkey && frag->xfer &&
                (frag->state == TRL_FRAG_STARVED || frag->state == TRL_FRAG_PENDING))
                redo(frag);
}

bool trl_frags_recall(struct trl_path *path)
{
    struct trl_rma_path *load = trl_rma_path(path);
    struct trl_peer *peer = trl_peer_of(path->conn);
    bool any = load->own_count != 0;
    for (struct trl_frag *frag;
         (frag = trl_list_first(&load->frags, struct trl_frag, path_entry));) {
        struct trl_grant *grant = frag->grant;
        if (frag->xfer) {
            if (!frag->xfer->op.status && !peer->conn.status)
                trl_peer_count_retry(peer, path->slot);
            frag->xfer->recalled |= trl_bit(path->slot->index);
            redo(frag);
            continue;
        }
        trl_frag_detach(frag);
        trl_frag_free(peer->core, frag);
        if (grant)
            trl_grant_review(grant);
    }
    return any;
}
