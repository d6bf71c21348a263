/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Steps that need the peer's CPU. It may be asked to pull a write from here, to stage a read in
 * memory that the rail can reach, or to sum what a fragment has moved. A request lives on one link,
 * and both sides forget it when that closes.
 */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

/* How long the pulls of a batch wait for the next one. */
#define BATCH_WAIT (2 * TRL_MSEC)

static int export_key(struct trl_frag *frag, const struct trl_view *view, struct trl_key *key)
{
    struct trl_path *path = frag->path;
    struct trl_span span = trl_view_span(view, path);
    int status =
        trl_path_ops(path)->key_export(path->link, &span, TRL_READ, false, key, &frag->key_handle);
    frag->exported = !status;
    return status;
}

/* Only ever after the peer's word that it has finished, or when the link has closed. */
void trl_remote_release(struct trl_frag *frag)
{
    struct trl_path *path = frag->path;
    struct trl_rma_peer *rma = frag->peer->rma;
    if (frag->exported && path->link)
        trl_path_ops(path)->key_invalidate(path->link, frag->key_handle);
    frag->exported = false;
    if (frag->state == TRL_FRAG_REMOTE) {
        trl_map_remove(frag->served ? &rma->staged : &rma->requests, frag->request);
        trl_frag_set_state(frag, TRL_FRAG_RUNNING);
    } else if (!frag->served && path->link) {
        struct trl_wire_release *release =
            trl_stream_put(path->conn, TRL_RECORD_RELEASE, 0, sizeof(*release));
        if (release)
            release->request = frag->request;
    }
    frag->request = 0;
}

/* ---- The side that asks --------------------------------------------------------------------- */

static void write_blocks(const struct trl_frag *frag, char *to)
{
    uint64_t packed = 0;
    for (uint32_t i = 0; i < frag->count; i++) {
        const struct trl_block *block = &frag->blocks[i];
        struct trl_block theirs = {block->remote, frag->bounce ? packed : block->local,
                                   block->size};
        memcpy(to + i * sizeof(theirs), &theirs, sizeof(theirs));
        packed += block->size;
    }
}

static int compare_sums(const struct trl_frag *frag)
{
    if (frag->peer_sum == frag->copy.sum)
        return TRL_OK;
    return trl_fail(TRL_ECHECKSUM,
                    "checksum mismatch in %" PRIu64 " bytes from local offset %" PRIu64
                    ", over %s with %s; the memory changed during the transfer, or the "
                    "network or a device damaged it",
                    frag->bytes, frag->blocks->local, frag->path->slot->name,
                    frag->peer->conn.name);
}

static unsigned flags_of(const struct trl_frag *frag, enum trl_step step)
{
    bool more = step == TRL_STEP_PULL && !frag->last && !frag->bounce &&
                trl_xfer_is_launched_whole(frag->xfer, frag->path);
    return (frag->route & TRL_STEP_CHECK ? TRL_WIRE_CHECKSUM : 0) |
           (frag->batched ? TRL_WIRE_BATCH : 0) | (more ? TRL_WIRE_MORE : 0) |
           (frag->route & TRL_ROUTE_PACKED ? TRL_WIRE_PACK : 0);
}

int trl_remote_send(struct trl_frag *frag, enum trl_step step)
{
    if (step == TRL_STEP_CHECK && frag->route & TRL_STEP_PULL)
        return compare_sums(frag); /* the peer's came with the pull's result */
    struct trl_rma_peer *rma = frag->peer->rma;
    const struct trl_view *source = frag->bounce ? &frag->bounce->view : &frag->view;
    struct trl_key key = {0};
    int status = trl_map_put(&rma->requests, ++rma->last_request, frag);
    if (status)
        return status;
    frag->request = rma->last_request;
    trl_frag_set_state(frag, TRL_FRAG_REMOTE);
    status = step == TRL_STEP_PULL ? export_key(frag, source, &key) : TRL_OK;
    if (status) {
        trl_remote_release(frag);
        return status;
    }
    unsigned type = step == TRL_STEP_PULL    ? TRL_RECORD_PULL
                    : step == TRL_STEP_STAGE ? TRL_RECORD_STAGE
                                             : TRL_RECORD_CHECK;
    bool known = false;
    uint32_t list = step == TRL_STEP_PULL ? trl_list_cache_choose(frag, &known) : 0;
    struct trl_wire_remote *request =
        trl_stream_put(&frag->peer->conn, type, flags_of(frag, step),
                       sizeof(*request) + (known ? 0 : frag->count * sizeof(struct trl_block)));
    if (!request)
        return TRL_EAGAIN; /* the connection's end takes it back */
    request->request = frag->request;
    request->grant = frag->xfer->grant;
    request->link = trl_path_wire(frag->path);
    request->id = key.id;
    request->base = key.base;
    request->kind = trl_view_kind(source);
    request->list = list;
    request->lease = step == TRL_STEP_PULL ? frag->lease : 0;
    if (!known)
        write_blocks(frag, (char *)(request + 1));
    frag->xfer->op.touched += step == TRL_STEP_PULL;
    return TRL_EAGAIN;
}

static int result_failure(struct trl_frag *frag, const struct trl_wire_result *result)
{
    struct trl_xfer *xfer = frag->xfer;
    if (xfer && trl_frag_step(frag) == TRL_STEP_PULL && !(result->head.flags & TRL_WIRE_TOUCHED))
        xfer->op.touched--;
    if (xfer && xfer->op.type == TRL_OP_SEND && result->status == TRL_EREVOKED)
        return trl_rkey_failure(xfer, TRL_EREVOKED);
    return trl_conn_failure(&frag->peer->conn, result->status, trl_wire_tail(result),
                            trl_wire_tail_size(result));
}

void trl_on_result(struct trl_peer *peer, const struct trl_wire_result *result)
{
    struct trl_frag *frag = trl_map_get(&peer->rma->requests, result->request);
    if (!frag)
        return;
    enum trl_step step = trl_frag_step(frag);
    trl_remote_release(frag);
    frag->remote_staged |= (result->head.flags & TRL_WIRE_STAGED) != 0;
    int status = result->status ? result_failure(frag, result) : TRL_OK;
    if (!status && step == TRL_STEP_STAGE) {
        frag->request = result->request; /* to release the peer's buffer by */
        frag->work.key = (struct trl_key){result->id, result->base};
    } else if (!status && step == TRL_STEP_PULL) {
        frag->peer_sum = result->id;
        trl_path_moved(frag->path);
    } else if (!status) {
        frag->peer_sum = result->id;
        status = compare_sums(frag);
    }
    trl_frag_step_done(frag, status);
}

/* ---- The side that serves ------------------------------------------------------------------- */

static void send_result(struct trl_peer *peer, uint64_t request, int status, const char *message,
                        unsigned flags, struct trl_key key)
{
    struct trl_wire_result *result = trl_stream_put_text(&peer->conn, TRL_RECORD_RESULT, flags,
                                                         sizeof(*result), status ? message : NULL);
    if (result) {
        result->request = request;
        result->id = key.id;
        result->base = key.base;
        result->status = status;
    }
}

/* From here on the fragment has a copy of the bytes, and no more to do with the grant. */
int trl_remote_hold(struct trl_frag *frag)
{
    struct trl_peer *peer = frag->peer;
    struct trl_key key;
    if (trl_map_get(&peer->rma->staged, frag->request))
        return trl_fail(TRL_EPROTO, "the request's number is in use");
    int status = export_key(frag, &frag->bounce->view, &key);
    if (!status)
        status = trl_map_put(&peer->rma->staged, frag->request, frag);
    if (status)
        return status;
    trl_frag_set_state(frag, TRL_FRAG_REMOTE);
    frag->grant = NULL;
    trl_list_remove(&frag->owner_entry);
    send_result(peer, frag->request, TRL_OK, NULL, TRL_WIRE_STAGED, key);
    return TRL_EAGAIN;
}

void trl_on_release(struct trl_peer *peer, const struct trl_wire_release *release)
{
    struct trl_frag *frag = trl_map_get(&peer->rma->staged, release->request);
    if (frag) {
        trl_frag_detach(frag);
        trl_frag_free(peer->core, frag);
    }
}

void trl_remote_answer(struct trl_frag *frag, int status, const char *message)
{
    struct trl_peer *peer = frag->peer;
    struct trl_path *path = frag->path;
    struct trl_grant *grant = frag->grant;
    uint64_t bytes = frag->bytes;
    bool pulled = frag->route & TRL_STEP_POST, staged = frag->route & TRL_STEP_BOUNCE;
    if (!grant || grant->state != TRL_GRANT_OPEN) {
        status = TRL_EREVOKED;
        message = "the grant was revoked or has expired; get a new ticket";
    }
    struct trl_key sum = {!status && frag->route & TRL_STEP_DIGEST ? frag->copy.sum : 0, 0};
    send_result(peer, frag->request, status, message,
                (staged ? TRL_WIRE_STAGED : 0) | (status != TRL_ENOTSUP ? TRL_WIRE_TOUCHED : 0),
                sum);
    trl_frag_detach(frag);
    trl_frag_free(peer->core, frag);
    if (!status && pulled && grant->landed)
        grant->landed(grant->op, path, bytes,
                      staged ? trl_route_reason(&grant->view, path, true, TRL_MEM_KINDS) : NULL,
                      false);
    else if (grant)
        trl_grant_review(grant);
}

static TRL_COLD int fail_outside(const struct trl_block *block)
{
    return trl_fail(TRL_ERANGE, "%" PRIu64 " bytes at offset %" PRIu64 " lie outside the grant",
                    block->size, block->local);
}

static int check_ranges(const struct trl_frag *frag, const struct trl_range_set *set)
{
    for (uint32_t i = 0; i < frag->count; i++)
        if (!trl_reaches(set, frag->view.size, frag->blocks[i].local, frag->blocks[i].size))
            return fail_outside(&frag->blocks[i]);
    return TRL_OK;
}

static int take_blocks(struct trl_frag *frag, const struct trl_wire_remote *request)
{
    size_t size = trl_wire_tail_size(request);
    struct trl_block *blocks = &frag->one;
    frag->count = (uint32_t)(size / sizeof(*blocks));
    if (frag->count > 1)
        blocks = frag->owned = trl_freelist_get(&frag->peer->core->freelist, size);
    if (!blocks)
        return trl_fail_memory();
    frag->blocks = memcpy(blocks, trl_wire_tail(request), size);
    for (uint32_t i = 0; i < frag->count; i++)
        if (trl_unlikely(!blocks[i].size ||
                         !trl_within(blocks[i].local, blocks[i].size, frag->view.size) ||
                         __builtin_add_overflow(frag->bytes, blocks[i].size, &frag->bytes)))
            return fail_outside(&blocks[i]);
    return TRL_OK;
}

static int use_cached(struct trl_frag *frag, struct trl_plan *plan)
{
    if (plan->local_end > frag->view.size)
        return trl_fail(TRL_ERANGE, "the blocks reach up to byte %" PRIu64 ", outside the grant",
                        plan->local_end);
    atomic_fetch_add(&plan->refs, 1);
    frag->plan = plan;
    frag->blocks = plan->blocks;
    frag->count = (uint32_t)plan->count;
    frag->bytes = plan->bytes;
    return TRL_OK;
}

static int serve(struct trl_path *path, const struct trl_wire_remote *request,
                 struct trl_plan *cached)
{
    struct trl_peer *peer = trl_peer_of(path->conn);
    struct trl_grant *grant;
    /* Sums of a byte at a time would tell all of the memory, so a check counts as a read. */
    int status = trl_grant_find(
        peer, request->grant, request->head.type == TRL_RECORD_PULL ? TRL_WRITE : TRL_READ, &grant);
    if (status)
        return status;
    struct trl_frag *frag = trl_frag_new(path, NULL, &grant->view);
    if (!frag)
        return trl_fail_memory();
    status = cached ? use_cached(frag, cached) : take_blocks(frag, request);
    if (!status && grant->scatter)
        status = check_ranges(frag, grant->scatter->set);
    if (!status)
        status = trl_route_serve(frag, request);
    if (status) {
        trl_frag_detach(frag);
        trl_frag_free(peer->core, frag);
        return status;
    }
    if (request->lease) {
        trl_core_read_clock(peer->core);
        /* A GPU copy may queue after its launch, so it is given half of the lease for that. */
        int64_t lease = trl_view_is_host(&frag->view) ? request->lease : request->lease / 2;
        frag->lease = trl_until(peer->core->ctx.now, lease);
    }
    frag->batched = request->head.flags & TRL_WIRE_BATCH;
    frag->steps = frag->route & ~TRL_ROUTE_PACKED;
    frag->work.key = (struct trl_key){request->id, request->base};
    frag->request = request->request;
    frag->grant = grant;
    trl_list_append(&grant->frags, &frag->owner_entry);
    trl_frag_run(frag);
    return TRL_OK;
}

void trl_remote_end_batch(struct trl_timer *timer)
{
    trl_conn_mark_dirty(&trl_container(timer, struct trl_rma_peer, batch_timer)->peer->conn);
}

/* The rail gets a batch's pulls together, so that they share a kernel. */
static void follow_batch(struct trl_peer *peer, bool more)
{
    struct trl_context *ctx = &peer->core->ctx;
    if (more)
        trl_timer_set(&ctx->timers, &peer->rma->batch_timer, ctx->now + BATCH_WAIT);
    else
        trl_timer_unset(&ctx->timers, &peer->rma->batch_timer);
    trl_conn_mark_dirty(&peer->conn);
}

void trl_on_remote(struct trl_peer *peer, const struct trl_wire_remote *request)
{
    struct trl_path *path = trl_path_find(&peer->conn, request->link);
    size_t size = trl_wire_tail_size(request);
    bool few = size <= TRL_BATCH_BLOCKS_MAX * sizeof(struct trl_block);
    uint32_t most =
        2 * (few && request->head.flags & TRL_WIRE_BATCH ? TRL_TRANSFERS_MAX : TRL_PATH_FRAGS_MAX);
    if (!request->request || request->lease < 0 || (!size && !request->list) ||
        size % sizeof(struct trl_block) ||
        size > TRL_REMOTE_BLOCKS_MAX * sizeof(struct trl_block) ||
        (path && trl_rma_path(path)->served_count >= most)) {
        trl_conn_violation(&peer->conn, "sent a malformed request, or too many");
        return;
    }
    if (request->head.flags & TRL_WIRE_BATCH)
        follow_batch(peer, request->head.flags & TRL_WIRE_MORE);
    /* The peer counts on its list being cached, even if the link has closed. */
    struct trl_plan *cached = request->list ? trl_list_cache_take(peer, request) : NULL;
    int status = path && (cached || !request->list) ? serve(path, request, cached) : TRL_OK;
    if (status)
        send_result(peer, request->request, status, trl_last_error(), 0, (struct trl_key){0});
}
