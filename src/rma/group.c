/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One op that stands for many transfers. Each member is an op of its own that no user sees, with a
 * region, a ticket and fragments. The group has the deadline, the stream, the notification and the
 * result, and ends after its last member.
 *
 * A fenced write is a group too. Where a CPU lands its bytes, the target pulls each fragment under
 * a lease, which starts when the request reaches it and which it checks before each copy. A group
 * that fails without the target's word ends its keys, and then waits out the last lease.
 */
#include "rma/frag.h"

struct member {
    struct trl_xfer xfer;
    struct trl_list entry;
};

static struct trl_group *group_of(const struct trl_op *op)
{
    return trl_container(op, struct trl_group, xfer.op);
}

/* ---- Failing -------------------------------------------------------------------------------- */

/* True if it has to wait. It then leaves its peer and its region, which may go sooner. */
static bool await_leases(struct trl_group *group)
{
    struct trl_op *op = &group->xfer.op;
    struct trl_context *ctx = &op->core->ctx;
    if (ctx->now >= group->leased_until || ctx->stopped ||
        trl_timer_set(&ctx->timers, &op->timer, group->leased_until))
        return false;
    trl_op_leave_peer(op);
    trl_list_move(&op->core->rma->fenced, &op->entry);
    return true;
}

static bool withdraw(struct trl_op *op, bool force)
{
    struct trl_group *group = group_of(op);
    group->withdrawing = true;
    trl_list_each (member, &group->members, struct member, entry) {
        member->xfer.op.overdue = op->overdue;
        (force ? trl_op_abort : trl_op_fail)(&member->xfer.op, op->status, "");
    }
    group->withdrawing = false;
    return !trl_list_empty(&group->members) || await_leases(group);
}

/* A member may fail in a rail's upcall, or in a walk of a list that has its siblings on it. */
static void fail_soon(struct trl_group *group, const struct trl_op *member)
{
    struct trl_op *op = &group->xfer.op;
    if (op->status)
        return;
    trl_op_set_status(op, member->status, member->message ? member->message : "");
    trl_list_move(&op->peer->rma->failing, &op->entry);
    trl_conn_mark_dirty(&op->peer->conn);
}

void trl_groups_fail(struct trl_peer *peer)
{
    for (struct trl_op *op; (op = trl_list_first(&peer->rma->failing, struct trl_op, entry));)
        trl_op_fail(op, op->status, "");
}

void trl_rma_stop(struct trl_core *core)
{
    trl_list_each (op, &core->rma->fenced, struct trl_op, entry)
        trl_op_end(op);
}

/* ---- Members -------------------------------------------------------------------------------- */

static bool withdraw_member(struct trl_op *op, bool force)
{
    fail_soon(trl_xfer_of(op)->group, op);
    return trl_xfer_withdraw(op, force);
}

static void member_landed(struct trl_xfer *xfer)
{
    trl_op_end(&xfer->op);
}

static void release_member(struct trl_op *member)
{
    struct trl_xfer *xfer = trl_xfer_of(member);
    struct trl_group *group = xfer->group;
    struct trl_op *op = &group->xfer.op;
    trl_xfer_release(member);
    trl_list_remove(&trl_container(xfer, struct member, xfer)->entry);
    op->rails |= member->rails;
    op->staged |= member->staged;
    op->touched += member->touched;
    group->xfer.moved += member->status ? xfer->moved : member->size;
    if (member->status)
        fail_soon(group, member);
    if (group->lease && xfer->recalled && member->status) {
        trl_core_read_clock(op->core);
        group->leased_until =
            trl_until(op->core->ctx.now, group->lease + group->lease / TRL_DRIFT_SHARE);
    }
    if (!trl_list_empty(&group->members) || group->withdrawing)
        return;
    if (!op->status) {
        trl_xfer_set_state(&group->xfer, TRL_XFER_MOVED);
        group->xfer.landed(&group->xfer);
    } else if (op->state == TRL_OP_DRAINING && !await_leases(group)) {
        trl_op_end(op);
    }
}

#define MEMBER(kind)                                                                               \
    [kind] = {.type = (kind),                                                                      \
              .size = sizeof(struct member),                                                       \
              .withdraw = withdraw_member,                                                         \
              .release = release_member}
static const struct trl_op_class member_classes[] = {MEMBER(TRL_OP_READ), MEMBER(TRL_OP_WRITE)};

static int add_member(struct trl_group *group, const struct trl_transfer *transfer)
{
    struct trl_op *op = &group->xfer.op, *made;
    struct trl_op_opts opts = {.flags = op->flags & (TRL_OP_CHECKSUM | TRL_OP_FENCED),
                               .timeout_ns = TRL_FOREVER};
    int status = trl_region_check(transfer->region, &op->core->memory, op->type == TRL_OP_READ);
    if (!status)
        status = trl_op_new(op->core, op->peer, &member_classes[op->type], &opts, transfer->region,
                            &transfer->region->view, &made);
    if (status)
        return status;
    struct member *member = trl_container(made, struct member, xfer.op);
    made->reported = made->uncounted = true;
    trl_xfer_init(&member->xfer, member_landed);
    member->xfer.group = group;
    trl_list_append(&group->members, &member->entry);
    status = trl_xfer_take(&member->xfer, transfer);
    if (!status && __builtin_add_overflow(op->size, made->size, &op->size))
        status = trl_fail(TRL_ERANGE, "the transfers add up to more than 2^64 bytes");
    if (status || !made->size)
        trl_op_scrap(made);
    else
        trl_op_drop(made);
    return status;
}

/* ---- The group ------------------------------------------------------------------------------ */

static bool progress(const struct trl_op *op, uint64_t *moved, uint64_t *total)
{
    bool moving = trl_xfer_progress(op, moved, total);
    trl_list_each (member, &group_of(op)->members, struct member, entry)
        *moved += member->xfer.moved;
    return moving;
}

static void start(struct trl_op *op)
{
    struct trl_group *group = group_of(op);
    if (op->status)
        return;
    trl_xfer_set_state(&group->xfer, TRL_XFER_MOVING);
    group->uncut = op->size;
    trl_list_each (member, &group->members, struct member, entry) {
        member->xfer.total = op->size;
        trl_xfer_ready(&member->xfer);
    }
    if (trl_list_empty(&group->members)) {
        trl_xfer_set_state(&group->xfer, TRL_XFER_MOVED);
        group->xfer.landed(&group->xfer);
    }
}

/* Only a group that is scrapped still has members. */
static void release(struct trl_op *op)
{
    struct trl_group *group = group_of(op);
    group->withdrawing = true;
    trl_list_each (member, &group->members, struct member, entry) {
        member->xfer.op.holds++;
        trl_op_scrap(&member->xfer.op);
    }
    trl_xfer_release(op);
}

#define GROUP(type)                                                                                \
    [type] = {type, sizeof(struct trl_group), trl_xfer_obstacle, progress, start, withdraw, release}
static const struct trl_op_class classes[] = {GROUP(TRL_OP_READ), GROUP(TRL_OP_WRITE)};

/* The region whose GPU has the op's stream. The group is among its ops, so it outlasts the mark. */
static struct trl_region *stream_region(const struct trl_transfer *transfers, size_t count,
                                        const struct trl_memory *memory)
{
    for (size_t i = 0; i < count; i++)
        if (!trl_region_check(transfers[i].region, memory, false) &&
            !trl_view_is_host(&transfers[i].region->view))
            return transfers[i].region;
    return NULL;
}

int trl_group_post(struct trl_peer *peer, enum trl_op_type type,
                   const struct trl_transfer *transfers, size_t count, struct trl_notice *notice,
                   const struct trl_op_opts *opts, struct trl_op **handle)
{
    struct trl_core *core = peer->core;
    struct trl_region *region =
        opts->flags & TRL_OP_AFTER_STREAM ? stream_region(transfers, count, &core->memory) : NULL;
    struct trl_view nothing = {core->memory.anywhere, NULL, 0};
    struct trl_op *op;
    int status = trl_conn_check(&peer->conn);
    if (!status)
        status = trl_op_new(core, peer, &classes[type], opts, region,
                            region ? &region->view : &nothing, &op);
    if (status)
        return status;

    struct trl_group *group = group_of(op);
    trl_xfer_init(&group->xfer, trl_xfer_notify_and_end);
    trl_list_init(&group->members);
    group->lease = op->flags & TRL_OP_FENCED ? core->ctx.settings.link_timeout : 0;
    group->leased_until = 0;
    group->batched = count > 1;
    group->withdrawing = true; /* a member that is scrapped ends nothing */
    for (size_t i = 0; !status && i < count; i++) {
        status = add_member(group, &transfers[i]);
        if (status && count > 1)
            trl_error_set("transfer %zu: %s", i, trl_last_error());
    }
    if (!status && (notice->payload || notice->size))
        status = trl_xfer_take_notice(&group->xfer, notice, opts->topic);
    if (status) {
        trl_op_scrap(op);
        return status;
    }
    group->withdrawing = false;
    if (!op->mark)
        start(op);
    trl_op_launched(op, handle);
    trl_sched_start(peer);
    return TRL_OK;
}
