/* SPDX-License-Identifier: Apache-2.0 */
/* Holds the end of each op, and each notification, to the promises of the public header. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "node.h"

#define require(op, condition, format, ...)                                                        \
    check(condition, "%s %u " format, op_names[(op)->type], (op)->name, ##__VA_ARGS__)

bool has_landed(const struct op *op)
{
    for (const struct trl_block *block = op->blocks; block != op->blocks + op->block_count; block++)
        if (memcmp(op->remote->bytes + block->remote, op->source + block->local, block->size) != 0)
            return false;
    return true;
}

static bool is_notifying_read(const struct op *op)
{
    return op->type == TRL_OP_READ && op->size && op->notify;
}

struct op *find_send(const struct end *end, unsigned channel, uint64_t size)
{
    trl_list_each (op, &world.ops, struct op, entry)
        if (op->type == TRL_OP_SEND && op->end == end && op->channel == channel && op->size == size)
            return op;
    return NULL;
}

/* Its sender hears of a receive's failure before the receive has drained. */
static bool is_receive_failing(const struct end *end, unsigned channel)
{
    trl_list_each (op, &end->node->running, struct op, node_entry)
        if (op->type == TRL_OP_RECV && op->end == end && op->channel == channel &&
            (op->cancelled || world.now >= op->deadline || world.excuses.starved))
            return true;
    return false;
}

bool may_fail(const struct op *op, int status)
{
    const struct end *end = op->end, *far = end->far;
    const struct grant *grant = op->grant;
    if (end->parted && status == end->status)
        return true;
    switch (status) {
    case TRL_EDEADLINE:
        return world.now >= op->deadline;
    case TRL_ECANCELLED:
        return op->cancelled || op->lost_region ||
               (op->type >= TRL_OP_SEND &&
                (far->channels[op->channel].closed || far->channels[op->channel].dropped ||
                 is_receive_failing(far, op->channel)));
    case TRL_EREVOKED:
        return grant &&
               (grant->ended || world.now >= trl_sooner(grant->revoked_at, grant->expires_at));
    case TRL_ESTALE:
        return grant && grant->node != far->node;
    case TRL_EACCESS:
        return grant &&
               ((grant->bound && grant->bound != far) ||
                !(grant->ticket.access & (op->type == TRL_OP_READ ? TRL_READ : TRL_WRITE)));
    case TRL_ETOOBIG:
        return op->type == TRL_OP_RECV && op->result.size > op->size &&
               find_send(far, op->channel, op->result.size);
    case TRL_ECHECKSUM:
        return world.excuses.damaged;
    case TRL_EFAULT:
        return world.excuses.unmapped;
    case TRL_ENOMEM:
    case TRL_ELIMIT: /* a ready send has the keys that its receive got when it was posted */
        return world.excuses.starved || (op->ready && world.past_excuses.starved);
    default:
        return false;
    }
}

static void judge_transfer(const struct op *op)
{
    const struct grant *grant = op->grant;
    struct slot *remote = op->remote;
    require(op,
            grant->node == op->end->far->node && (!grant->bound || grant->bound == op->end->far),
            "succeeded with a grant that was not for it");
    require(op, remote || op->moved, "succeeded through a revoked grant");
    require(op, op->posted_at < grant->expires_at, "succeeded through a grant that had expired");
    if (op->type == TRL_OP_READ || !remote || !op->size)
        return;
    require(op, remote->taint || !remote->unflushed, "succeeded before the device could see it");
    if (remote->taint)
        memcpy(remote->expected, remote->bytes, remote->size);
    remote->taint = NULL;
    for (const struct trl_block *block = op->blocks; block != op->blocks + op->block_count; block++)
        memcpy(remote->expected + block->remote, op->source + block->local, block->size);
}

static bool accepts(const struct op *recv, const struct op *send)
{
    return recv->tag == TRL_ANY_TAG || recv->tag == send->tag;
}

/* A receive loses its place while a message that is too large for it comes first. */
static bool may_have_waited(const struct op *recv)
{
    trl_list_each (op, &world.ops, struct op, entry)
        if (op->type == TRL_OP_SEND && op->end == recv->end->far && op->channel == recv->channel &&
            op->size > recv->size && accepts(recv, op))
            return true;
    return false;
}

/* Ops are named in the order of their posting. */
static void check_order(const struct op *older, const struct op *newer)
{
    require(older,
            older->match->name < newer->match->name || !accepts(older, newer->match) ||
                may_have_waited(older),
            "got send %u, out of order with receive %u, which got send %u", older->match->name,
            newer->name, newer->match->name);
}

static bool may_have_arrived(const struct op *send)
{
    return !send->result.status || send->result.flags & TRL_RESULT_REMOTE_TOUCHED;
}

static void judge_recv(struct op *op)
{
    struct op *send = op->match = find_send(op->end->far, op->channel, op->result.size);
    require(op, send && send->size <= op->size && accepts(op, send) && op->result.tag == send->tag,
            "got a message that was not sent to it");
    require(send, !send->match, "arrived twice");
    require(send, may_have_arrived(send), "arrived, though it failed without touching the peer");
    send->match = op;
    memcpy(op->local->expected, send->source, send->size);
    trl_list_each (other, &world.ops, struct op, entry)
        if (other->type == TRL_OP_RECV && other->match && other != op && other->end == op->end &&
            other->channel == op->channel)
            check_order(other->name < op->name ? other : op, other->name < op->name ? op : other);
}

static void judge_success(struct op *op)
{
    if (op->type == TRL_OP_RECV)
        judge_recv(op);
    else
        require(op, op->result.size == op->size, "moved %" PRIu64 " bytes", op->result.size);
    if (op->grant)
        judge_transfer(op);
    require(op, !op->local || !op->local->unflushed, "succeeded before the device could see it");
    require(op, op->result.rails || !op->result.size, "does not say which rails it took");
    totals.succeeded++;
    totals.bytes += op->result.size;
}

/* Each byte is the buffer's own, or one that the grant held, or erased. */
static void check_nothing_leaked(const struct op *op)
{
    const struct slot *local = op->local;
    for (uint64_t i = 0; i < local->size && !world.excuses.damaged && !world.past_excuses.damaged;
         i++)
        require(op,
                !local->bytes[i] || local->bytes[i] == local->fill[i] ||
                    local->bytes[i] == local->expected[i],
                "failed, and holds bytes that were stored after the grant had ended");
}

static void judge_failure(struct op *op)
{
    require(op, may_fail(op, op->result.status), "failed for no reason: %s: %s",
            trl_status_name(op->result.status), trl_last_error());
    require(op, op->type != TRL_OP_SEND || !op->match || may_have_arrived(op),
            "arrived, though it failed without touching the peer");
    require(op, !is_notifying_read(op) || !op->notified, "failed, though it has notified");
    if (op->type == TRL_OP_READ && op->local)
        check_nothing_leaked(op);
    if (op->type >= TRL_OP_SEND && op->result.status != TRL_ETOOBIG)
        op->end->channels[op->channel].dropped = true;
    if (op->type == TRL_OP_RECV && op->result.status != TRL_ETOOBIG)
        op->end->channels[op->channel].receive_failed = true;
    bool touched =
        op->type == TRL_OP_WRITE && op->remote && op->result.flags & TRL_RESULT_REMOTE_TOUCHED;
    if (touched && op->fenced && !op->end->node->base.core.ctx.stopped)
        memcpy(op->remote->expected, op->remote->bytes, op->remote->size);
    else if (touched)
        op->remote->taint = op->end->connection;
    totals.failed++;
}

void op_return_slots(struct op *op)
{
    if (op->local)
        slot_give(op->local);
    if (op->remote)
        op->remote->visitor = NULL;
    op->local = op->remote = NULL;
}

static void judge(struct op *op, const struct trl_result *result)
{
    char what[64];
    int status = result->status;
    trace("%s %u ends: %s%s", op_names[op->type], op->name, status ? trl_last_error() : "ok",
          result->flags & TRL_RESULT_REMOTE_TOUCHED ? " (touched)" : "");
    require(op, !op->ended, "ended twice");
    op->ended = true;
    op->ended_at = world.now;
    op->end->node->called = true;
    op->result = *result;
    digest(op->name);
    digest((uint64_t)status);
    if (status)
        judge_failure(op);
    else
        judge_success(op);

    snprintf(what, sizeof(what), "after %s %u", op_names[op->type], op->name);
    bool filled = op->type == TRL_OP_READ || (op->type == TRL_OP_RECV && status != TRL_ETOOBIG);
    if (op->local && !(status && filled))
        slot_verify(op->local, what);
    if (op->remote && !op->remote->taint)
        slot_verify(op->remote, what);
    op_return_slots(op);
    trl_list_move(&op->end->node->finished, &op->node_entry);
}

static void release(struct op *op)
{
    struct trl_result result;
    trl_list_remove(&op->node_entry);
    if (!op->handle)
        return;
    require(op, trl_op_result(op->handle, &result) == op->result.status, "changed after its end");
    trl_op_release(op->handle);
    op->handle = NULL;
}

void ops_observe(struct node *node)
{
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    struct op *oldest = trl_list_first(&node->finished, struct op, node_entry);
    if (oldest && !oldest->awaited && one_in(4))
        release(oldest);
    while (!trl_list_empty(&node->queue->inbox.items) &&
           trl_queue_poll(node->queue, &result, 1, 0) > 0)
        judge(result.user, &result);
    trl_list_each (op, &node->running, struct op, node_entry) {
        if (!op->handle || op->handle->state != TRL_OP_ENDED)
            continue;
        require(op, !op->queued || !trl_list_empty(&node->queue->inbox.items),
                "ended, and its queue did not hear of it");
        if (op->queued)
            continue;
        trl_op_wait(op->handle, 0, &result);
        judge(op, &result);
    }
}

void ops_release(struct node *node)
{
    trl_list_each (op, &node->finished, struct op, node_entry)
        release(op);
}

int64_t end_due(const struct op *op)
{
    if (!op->by_default || op->cancelled)
        return op->ends_by;
    return later(op->ends_by, op->end->moved_at + world.settings.timeout + FORCED_WITHIN);
}

static int64_t lease_of(const struct op *op)
{
    return op->fenced ? 4 * world.settings.link_timeout + world.settings.link_timeout / 4 : 0;
}

void ops_check_deadlines(struct node *node)
{
    jobs_check_deadlines(node);
    trl_list_each (op, &node->running, struct op, node_entry)
        require(op,
                world.now - lease_of(op) <= later(end_due(op), node->paused_until + FORCED_WITHIN),
                "has outlived its deadline or its cancelling");
}

static struct op *find_op(unsigned name)
{
    trl_list_each (op, &world.ops, struct op, entry)
        if (op->name == name)
            return op;
    fail("a notification came that nobody sent");
}

void notifications_read(struct node *node)
{
    static char payload[TRL_NOTIFY_MAX];
    uint64_t peer_id;
    while (trl_notification_first(&node->base.core, 0)) {
        int size = trl_next_notification(&node->base, payload, sizeof(payload), &peer_id, 0);
        check(size > 0, "no notification: %s", trl_last_error());
        node->called = true;
        unsigned name;
        memcpy(&name, payload, sizeof(name));
        struct op *op = find_op(name);
        const struct end *far = op->end->far;
        trace("node %u is notified of %s %u", node->name, op_names[op->type], op->name);
        require(op, op->notify && !op->notified, "notified twice, or unasked");
        require(op, !is_notifying_read(op) || !op->result.status, "failed, and then notified");
        op->notified = true;
        require(op,
                far->node == node && far->peer_id == peer_id && (uint32_t)size == op->notify_size &&
                    !memcmp(payload + sizeof(name), op->notify + sizeof(name), size - sizeof(name)),
                "sent another notification than the one that came");
        if (op->type == TRL_OP_WRITE && op->remote)
            require(op, has_landed(op) && (op->remote->taint || !op->remote->unflushed),
                    "notified before its bytes were there");
    }
}

/* A ready send is lost if its receive fails meanwhile, which the receiver is told. */
static bool is_undelivered(const struct op *op)
{
    if (op->unconfirmed && op->end->far->channels[op->channel].receive_failed)
        return false;
    return op->ended && !op->result.status &&
           ((op->type == TRL_OP_SEND && !op->match) || (op->notify && !op->notified));
}

/* A large send succeeds only with its receive, so it is never lost. */
static bool may_be_eager(const struct op *send)
{
    for (unsigned i = 0; i < world.model_count; i++)
        if (send->size <=
            trl_max(world.models[i].caps.eager_max, world.models[i].caps.plain_eager_max))
            return true;
    return false;
}

/* What does not wait for the peer can be lost, but only with its channel or its connection. */
void ops_check_delivery(void)
{
    trl_list_each (op, &world.ops, struct op, entry) {
        const struct end *far = op->end->far;
        bool parted = !connection_is_up(far->connection);
        if (is_undelivered(op) && op->type == TRL_OP_SEND)
            require(op, may_be_eager(op) && (parted || far->channels[op->channel].closed),
                    "succeeded, and never arrived");
        else if (is_undelivered(op))
            require(op, is_notifying_read(op) && (parted || world.past_excuses.starved),
                    "succeeded, and its notification never came");
    }
}

void ops_check_losses(void)
{
    trl_list_each (op, &world.ops, struct op, entry)
        require(op,
                !is_undelivered(op) || op->end->node->told_of_loss ||
                    op->end->far->node->told_of_loss || world.past_excuses.starved,
                "succeeded, never arrived, and nobody was told");
}
