/* SPDX-License-Identifier: Apache-2.0 */
/* Reads, writes and notifications, from the post to the end. */
#include <inttypes.h>
#include <string.h>

#include "rma/frag.h"

static TRL_COLD int fail_range(const struct trl_xfer *xfer, const struct trl_transfer *transfer,
                               bool local, uint64_t end, uint64_t limit)
{
    const char *what = local ? "region" : "grant";
    for (size_t i = 0; transfer->blocks && i < transfer->block_count; i++) {
        const struct trl_block *block = &transfer->blocks[i];
        uint64_t offset = local ? block->local : block->remote;
        if (!trl_within(offset, block->size, limit))
            return trl_fail(TRL_ERANGE,
                            "block %zu (offset %" PRIu64 ", size %" PRIu64
                            ") lies outside the %s, which has %" PRIu64 " bytes",
                            i, offset, block->size, what, limit);
    }
    return trl_fail(TRL_ERANGE,
                    "%s up to byte %" PRIu64 ", outside the %s, which has %" PRIu64 " bytes",
                    xfer->plan ? "the blocks reach" : "the whole source reaches", end, what, limit);
}

static uint64_t end_of(uint64_t offset, uint64_t size)
{
    return size > UINT64_MAX - offset ? UINT64_MAX : offset + size;
}

static int take_blocks(struct trl_xfer *xfer, const struct trl_transfer *transfer,
                       uint64_t grant_size)
{
    uint64_t local_end, remote_end;
    if (transfer->plan && (transfer->blocks || transfer->block_count))
        return trl_fail(TRL_EINVAL, "the transfer has both blocks and a plan; give one");
    if (transfer->plan) {
        xfer->plan = transfer->plan;
        atomic_fetch_add(&xfer->plan->refs, 1);
    } else if (transfer->blocks && transfer->block_count == 1) {
        xfer->one = *transfer->blocks;
    } else if (transfer->blocks || transfer->block_count) {
        int status = trl_plan_make(&xfer->op.core->freelist, transfer->blocks,
                                   transfer->block_count, &xfer->plan);
        if (status)
            return status;
    } else if (transfer->flags & TRL_TRANSFER_WHOLE) {
        xfer->one = (struct trl_block){.size = xfer->op.type == TRL_OP_WRITE ? xfer->op.view.size
                                                                             : grant_size};
    } else {
        return trl_fail(TRL_EINVAL, "the transfer has no blocks; give a list or a plan, or set "
                                    "TRL_TRANSFER_WHOLE to move all of the source");
    }
    if (xfer->plan) {
        xfer->op.size = xfer->plan->given_bytes;
        xfer->todo =
            (struct trl_cursor){xfer->plan->blocks, xfer->plan->blocks + xfer->plan->count, 0};
        local_end = xfer->plan->local_end;
        remote_end = xfer->plan->remote_end;
    } else {
        xfer->op.size = xfer->one.size;
        xfer->todo = (struct trl_cursor){&xfer->one, &xfer->one + (xfer->op.size != 0), 0};
        local_end = end_of(xfer->one.local, xfer->op.size);
        remote_end = end_of(xfer->one.remote, xfer->op.size);
    }
    if (trl_unlikely(local_end > xfer->op.view.size))
        return fail_range(xfer, transfer, true, local_end, xfer->op.view.size);
    if (trl_unlikely(remote_end > grant_size))
        return fail_range(xfer, transfer, false, remote_end, grant_size);
    xfer->op.view.size = local_end;
    xfer->total = xfer->op.size;
    return TRL_OK;
}

TRL_HOT int trl_xfer_take(struct trl_xfer *xfer, const struct trl_transfer *transfer)
{
    struct trl_ticket ticket;
    if (trl_unlikely(transfer->flags & ~(uint32_t)TRL_TRANSFER_WHOLE))
        return trl_fail(TRL_EINVAL,
                        "unknown transfer flags %#x; the only one is TRL_TRANSFER_WHOLE",
                        transfer->flags);
    int status = trl_ticket_read(transfer->ticket, transfer->ticket_size, &ticket);
    if (trl_unlikely(status))
        return status;
    xfer->incarnation = ticket.incarnation;
    xfer->grant = ticket.grant;
    xfer->remote_kind = ticket.kind;
    xfer->scattered = ticket.flags & TRL_TICKET_SCATTERED;
    xfer->preferred = transfer->rails;
    xfer->may_read = ticket.access & TRL_READ;
    xfer->source_pooled = xfer->op.type == TRL_OP_READ ? ticket.flags & TRL_TICKET_POOLED
                                                       : trl_view_is_pooled(&xfer->op.view);
    status = trl_ticket_check_peer(xfer);
    if (trl_unlikely(status))
        return status;
    bool write = xfer->op.type == TRL_OP_WRITE;
    if (trl_unlikely(!(ticket.access & (write ? TRL_WRITE : TRL_READ))))
        return trl_fail(TRL_EACCESS, "the grant does not allow %s; ask for one with %s",
                        write ? "writing" : "reading", write ? "TRL_WRITE" : "TRL_READ");
    return take_blocks(xfer, transfer, ticket.size);
}

int trl_xfer_take_notice(struct trl_xfer *xfer, struct trl_notice *notice, uint64_t topic)
{
    size_t size = notice->size;
    if (size > TRL_NOTIFY_LONG_MAX)
        return trl_fail(TRL_ELIMIT,
                        "a notification has at most %u bytes (16 MiB), not %zu; use a channel",
                        TRL_NOTIFY_LONG_MAX, size);
    if (size && !notice->payload)
        return trl_fail(TRL_EINVAL, "the notification is NULL, but its size is %zu", size);
    bool copied = size > TRL_INLINE_MAX;
    xfer->notify = copied ? notice->copy : trl_freelist_get(&xfer->op.core->freelist, size);
    if (!xfer->notify)
        return trl_fail_memory();
    if (size && !copied)
        memcpy(xfer->notify, notice->payload, size);
    notice->copy = NULL;
    xfer->notify_size = (uint32_t)size;
    xfer->notify_sent = 0;
    xfer->topic = topic;
    return TRL_OK;
}

/* ---- The class ------------------------------------------------------------------------------ */

TRL_HOT void trl_xfer_init(struct trl_xfer *xfer, void (*landed)(struct trl_xfer *xfer))
{
    xfer->state = TRL_XFER_NEW;
    xfer->remote_kind = 0;
    xfer->moves_inline = xfer->source_pooled = xfer->may_read = xfer->stage_source = false;
    xfer->unpacked = xfer->unannounced = xfer->flushed = xfer->scattered = false;
    xfer->group = NULL;
    xfer->total = xfer->op.size;
    xfer->notify_size = 0;
    xfer->notify = NULL;
    xfer->landed = landed;
    xfer->rkey = NULL;
    xfer->plan = NULL;
    xfer->incarnation = xfer->grant = xfer->moved = 0;
    xfer->paths = xfer->preferred = xfer->recalled = 0;
    xfer->todo = (struct trl_cursor){0};
    trl_list_init(&xfer->frags);
    trl_list_init(&xfer->redo);
}

void trl_xfer_notify_and_end(struct trl_xfer *xfer)
{
    if (xfer->notify)
        trl_inline_start(xfer);
    else
        trl_op_end(&xfer->op);
}

const char *trl_xfer_obstacle(const struct trl_op *op)
{
    const struct trl_xfer *xfer = trl_xfer_of(op);
    bool due = xfer->state == TRL_XFER_MOVED || !op->size || xfer->moves_inline;
    if (xfer->notify && due && xfer->state != TRL_XFER_INLINE &&
        !trl_notification_fits(op->peer, xfer->notify_size))
        return "the peer has not read what was sent before it";
    return NULL;
}

bool trl_xfer_progress(const struct trl_op *op, uint64_t *moved, uint64_t *total)
{
    const struct trl_xfer *xfer = trl_xfer_of(op);
    *moved = xfer->moved;
    *total = op->size;
    if (xfer->notify_size > TRL_INLINE_MAX && xfer->notify_sent)
        return true;
    return !op->mark && op->size && !xfer->moves_inline &&
           (xfer->state == TRL_XFER_NEW || xfer->state == TRL_XFER_MOVING);
}

/* A notification waits for its stream in its queue, so that no later one overtakes it. */
static void resume(struct trl_op *op)
{
    if (op->type == TRL_OP_NOTIFY)
        trl_conn_mark_dirty(&op->peer->conn);
    else
        trl_xfer_ready(trl_xfer_of(op));
}

bool trl_xfer_withdraw(struct trl_op *op, bool force)
{
    struct trl_xfer *xfer = trl_xfer_of(op);
    trl_list_each (frag, &xfer->frags, struct trl_frag, owner_entry) {
        if (frag->state == TRL_FRAG_COPYING && !force)
            continue;
        if (!trl_frag_is_out(frag)) {
            trl_frag_detach(frag);
            trl_frag_free(op->core, frag);
        } else if (force && !trl_frag_orphan(frag)) {
            if (op->overdue)
                trl_path_reset(frag->path);
            else
                trl_path_break(frag->path, NULL);
        }
    }
    return !trl_list_empty(&xfer->frags);
}

TRL_HOT void trl_xfer_release(struct trl_op *op)
{
    struct trl_xfer *xfer = trl_xfer_of(op);
    struct trl_core *core = op->core;
    if (xfer->state == TRL_XFER_INLINE)
        trl_inline_release(xfer);
    if (xfer->rkey)
        trl_rkey_put(op->peer, xfer->rkey, false);
    if (xfer->plan)
        trl_plan_unref(&core->freelist, xfer->plan);
    trl_list_each (frag, &xfer->redo, struct trl_frag, owner_entry)
        trl_frag_free(core, frag);
    if (trl_unlikely(xfer->notify_size > TRL_INLINE_MAX))
        free(xfer->notify);
    else
        trl_freelist_put(&core->freelist, xfer->notify);
}

#define CLASS(type)                                                                                \
    [type] = {type,   sizeof(struct trl_xfer), trl_xfer_obstacle, trl_xfer_progress,               \
              resume, trl_xfer_withdraw,       trl_xfer_release}
static const struct trl_op_class classes[] = {CLASS(TRL_OP_READ), CLASS(TRL_OP_WRITE),
                                              CLASS(TRL_OP_NOTIFY)};

/* ---- Posting -------------------------------------------------------------------------------- */

/* A small one need not wait for the scheduler, unless others do. */
static inline void start(struct trl_xfer *xfer)
{
    struct trl_peer *peer = xfer->op.peer;
    bool clear = trl_list_empty(&peer->rma->ready[0]) && trl_stream_has_room(&peer->conn);
    if (xfer->op.mark && xfer->op.type != TRL_OP_NOTIFY)
        return;
    if (xfer->op.type == TRL_OP_NOTIFY || (clear && trl_inline_suits(xfer)))
        trl_inline_start(xfer);
    else if (!clear || !trl_sched_whole(xfer))
        trl_xfer_ready(xfer);
}

int trl_transfer_post(struct trl_peer *peer, enum trl_op_type type,
                      const struct trl_transfer *transfer, struct trl_notice *notice,
                      const struct trl_op_opts *opts, struct trl_op **handle)
{
    struct trl_core *core = peer->core;
    struct trl_region *region = transfer->region;
    bool moves = type != TRL_OP_NOTIFY;
    int status = trl_conn_check(&peer->conn);
    if (!status && moves)
        status = trl_region_check(region, &core->memory, type == TRL_OP_READ);
    struct trl_view nothing = {core->memory.anywhere, NULL, 0};
    struct trl_op *op;
    if (!status)
        status = trl_op_new(core, peer, &classes[type], opts, region,
                            moves ? &region->view : &nothing, &op);
    if (trl_unlikely(status))
        return status;

    struct trl_xfer *xfer = trl_xfer_of(op);
    trl_xfer_init(xfer, trl_xfer_notify_and_end);
    if (moves)
        status = trl_xfer_take(xfer, transfer);
    if (!status && (!moves || notice->payload || notice->size))
        status = trl_xfer_take_notice(xfer, notice, opts->topic);
    if (trl_unlikely(status)) {
        trl_op_scrap(op);
        return status;
    }
    bool bulk = op->size > TRL_SMALL_MAX;
    start(xfer);
    trl_op_launched(op, handle);
    /* Small ones wait for the deferred work, where a burst of them shares a doorbell. */
    if (bulk)
        trl_sched_start(peer);
    return TRL_OK;
}

void trl_xfer_write_message(struct trl_xfer *xfer, uint32_t grant, unsigned kind, bool unannounced,
                            void (*when_landed)(struct trl_xfer *xfer))
{
    trl_xfer_init(xfer, when_landed);
    if (!xfer->op.size) {
        when_landed(xfer);
        return;
    }
    xfer->grant = grant;
    xfer->remote_kind = (uint8_t)kind;
    xfer->unannounced = unannounced;
    xfer->one = (struct trl_block){.size = xfer->op.size};
    xfer->todo = (struct trl_cursor){&xfer->one, &xfer->one + 1, 0};
    /* The keys follow unasked, and must find their entry. */
    int status = trl_rkey_get(xfer);
    if (status)
        trl_op_fail(&xfer->op, status, trl_last_error());
    else
        trl_xfer_ready(xfer);
}
