/* SPDX-License-Identifier: Apache-2.0 */
/* Random ops. Each is recorded with enough to judge its end. */
#include <inttypes.h>
#include <string.h>

#include "node.h"

#define BLOCKS_MAX 40
#define RECENT_GRANTS 12

const char *const op_names[] = {"read", "write", "notification", "send", "receive"};

static struct op *op_new(struct end *end, enum trl_op_type type, struct slot *local)
{
    struct op *op = keep(sizeof(*op));
    *op = (struct op){.name = ++world.serial, .type = type, .end = end, .local = local};
    op->posted_at = world.now;
    if (local) {
        local->op = op;
        op->source = local->fill;
    }
    return op;
}

static struct trl_op_opts any_options(struct op *op, bool sure)
{
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .user = op, .timeout_ns = TRL_FOREVER);
    if (!sure && one_in(2))
        opts.timeout_ns = one_in(3) ? 0 : any_duration();
    if (world.by_default)
        opts.timeout_ns = 0;
    int64_t timeout = opts.timeout_ns ? opts.timeout_ns : world.settings.timeout;
    op->deadline = timeout == TRL_FOREVER ? TRL_NEVER : world.now + timeout;
    op->ends_by = timeout == TRL_FOREVER ? TRL_NEVER : op->deadline + FORCED_WITHIN;
    op->by_default = !opts.timeout_ns;
    op->queued = one_in(2);
    opts.queue = op->queued ? op->end->node->queue : NULL;
    if (op->type == TRL_OP_RECV && one_in(world.advertise_odds))
        opts.flags |= TRL_OP_ADVERTISE;
    if (world.scripted)
        return opts;
    if (op->type != TRL_OP_RECV && one_in(8))
        opts.flags |= TRL_OP_CHECKSUM;
    if (op->type == TRL_OP_SEND && one_in(4))
        opts.flags |= TRL_OP_CONFIRM;
    if (op->local && op->local->region->device && one_in(4)) {
        opts.flags |= TRL_OP_AFTER_STREAM;
        opts.stream = op->local;
        op->local->ready_at = world.now + any_duration() / 16;
    }
    return opts;
}

static struct trl_op **any_handle(struct op *op)
{
    return op->queued && one_in(4) ? NULL : &op->handle;
}

static void posted(struct op *op, int status)
{
    struct node *node = op->end->node;
    trace("node %u posts %s %u to node %u: %" PRIu64 " bytes of %s memory, grant %u, channel %u, "
          "tag %d: %s",
          node->name, op_names[op->type], op->name, op->end->far->node->name, op->size,
          op->local && op->local->region->device ? "device" : "host",
          op->grant ? op->grant->name : 0, op->channel, (int)op->tag, trl_status_name(status));
    if (status) {
        check(may_fail(op, status) || (op->end->peer && trl_conn_check(&op->end->peer->conn)),
              "%s %u was refused for no reason: %s", op_names[op->type], op->name,
              trl_last_error());
        op_return_slots(op);
    } else {
        trl_list_append(&world.ops, &op->entry);
        trl_list_append(&node->running, &op->node_entry);
    }
    leave(node);
}

static void add_notification(struct op *op, uint64_t size, struct trl_transfer *transfer)
{
    static char payload[TRL_NOTIFY_MAX];
    op->notify = any_bytes();
    op->notify_size = (uint32_t)trl_max(size, sizeof(op->name));
    memcpy(payload, op->notify, op->notify_size);
    memcpy(payload, &op->name, sizeof(op->name));
    transfer->notify = payload;
    transfer->notify_size = op->notify_size;
}

void post_notify(struct end *end, uint64_t size, bool sure)
{
    struct op *op = op_new(end, TRL_OP_NOTIFY, NULL);
    struct trl_transfer transfer = TRL_INIT(trl_transfer, .flags = 0);
    struct trl_op_opts opts = any_options(op, sure);
    add_notification(op, size, &transfer);
    enter(end->node);
    posted(op, trl_notify(end->peer, transfer.notify, transfer.notify_size, &opts, any_handle(op)));
}

/* A failed write may land late, and only its own connection orders the next one after it. */
static bool is_free_for(const struct slot *slot, const struct end *end, enum trl_op_type type)
{
    return !slot->visitor &&
           (!slot->taint || (slot->taint == end->connection && type == TRL_OP_WRITE));
}

/* Mostly one that will work, and best of all one where a failed write may land. */
static struct slot *any_target(struct end *end, enum trl_op_type type, struct grant **out)
{
    struct slot *chosen = NULL;
    unsigned weight = 0, recent = 0;
    trl_list_each (grant, &world.grants, struct grant, entry) {
        bool good = grant->node == end->far->node && !grant->ended &&
                    (!grant->bound || grant->bound == end->far);
        for (struct slot *slot = grant->slots; slot != grant->slots + grant->slot_count; slot++) {
            unsigned own = !good ? 1 : slot->taint ? 256 : 32;
            if ((grant->ended || is_free_for(slot, end, type)) && below(weight += own) < own) {
                chosen = slot;
                *out = grant;
            }
        }
        if (++recent == RECENT_GRANTS)
            break;
    }
    return below(weight + 16) < 16 ? NULL : chosen;
}

/* No two overlap at either end. */
static void cut_blocks(struct op *op, uint64_t local_size, uint64_t remote_size)
{
    uint64_t room = trl_min(local_size, remote_size);
    uint64_t span = one_in(3) ? any_scale(room) : 1 + below(room);
    size_t count = one_in(2) ? 1 : any_scale(trl_min(span, BLOCKS_MAX));
    uint64_t cell = span / count, local = below(local_size - span + 1);
    uint64_t remote = below(remote_size - span + 1);
    op->blocks = keep(count * sizeof(*op->blocks));
    op->block_count = count;
    for (size_t i = 0; i < count; i++) {
        struct trl_block *block = &op->blocks[i], *other = &op->blocks[one_in(2) ? below(i) : i];
        *block = (struct trl_block){local + i * cell, 0, one_in(4) ? below(cell) : cell};
        block->size = one_in(32) ? 0 : block->size;
        block->remote = other->remote;
        other->remote = remote + i * cell;
        op->size += block->size;
    }
}

/* Adds a block that counts from the grant's first slot, as its holder must give it. */
static size_t add_block(struct trl_block *to, const struct grant *grant, struct trl_block block)
{
    uint64_t before =
        block.remote < grant->pivot ? trl_min(block.size, grant->pivot - block.remote) : 0;
    size_t count = 0;
    if (block.remote < grant->pivot)
        to[count++] = (struct trl_block){block.local,
                                         grant->ticket.size - grant->pivot + block.remote, before};
    if (!count || before < block.size)
        to[count++] = (struct trl_block){block.local + before, block.remote + before - grant->pivot,
                                         block.size - before};
    return count;
}

static void describe(struct op *op, const struct slot *remote, struct trl_transfer *transfer)
{
    static struct trl_block blocks[BLOCKS_MAX + 1];
    const struct slot *local = op->local;
    uint64_t whole = op->type == TRL_OP_WRITE ? local->region->size : op->grant->ticket.size;
    if (!local->offset && remote == op->grant->slots && !op->grant->pivot &&
        whole <= trl_min(local->size, remote->size)) {
        op->blocks = keep(sizeof(*op->blocks));
        op->block_count = 1;
        op->size = op->blocks->size = whole;
        return;
    }
    cut_blocks(op, local->size, remote->size);
    for (size_t i = 0; i < op->block_count; i++) {
        struct trl_block block = op->blocks[i];
        block.local += local->offset;
        block.remote += remote->offset - op->grant->slots->offset;
        transfer->block_count += add_block(blocks + transfer->block_count, op->grant, block);
    }
    transfer->blocks = blocks;
}

/* The same blocks as several transfers of one op. */
static int post_many(struct op *op, struct trl_transfer transfer, const struct trl_op_opts *opts)
{
    struct trl_transfer transfers[BLOCKS_MAX + 1];
    size_t count = 0;
    for (size_t at = 0; at < transfer.block_count; at += transfers[count++].block_count) {
        transfers[count] = transfer;
        transfers[count].notify = NULL;
        transfers[count].notify_size = 0;
        transfers[count].blocks += at;
        transfers[count].block_count = any_scale(transfer.block_count - at);
    }
    return (op->type == TRL_OP_READ ? trl_read_many : trl_write_many)(
        op->end->peer, transfers, count, transfer.notify, transfer.notify_size, opts,
        any_handle(op));
}

static void visit(struct op *op, struct slot *remote)
{
    op->remote = remote;
    remote->visitor = op;
    remote->unflushed = 0;
    for (size_t i = 0; i < op->block_count && op->type == TRL_OP_READ; i++)
        memcpy(op->local->expected + op->blocks[i].local, remote->expected + op->blocks[i].remote,
               op->blocks[i].size);
}

void post_transfer(struct end *end, enum trl_op_type type, bool sure)
{
    struct slot *local = slot_take(end->node, 0);
    if (!local)
        return;
    struct op *op = op_new(end, type, local);
    struct slot *remote = sure ? NULL : any_target(end, type, &op->grant);
    if (!remote && is_running(end->far->node)) {
        op->grant = grant_create(end->far->node, 0, TRL_READ | TRL_WRITE, NULL, 0);
        remote = op->grant ? op->grant->slots : NULL;
    }
    if (!remote) {
        slot_give(local);
        return;
    }
    struct trl_transfer transfer =
        TRL_INIT(trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = local->region->handle,
                 .ticket = &op->grant->ticket, .ticket_size = sizeof(op->grant->ticket));
    struct trl_op_opts opts = any_options(op, sure);
    describe(op, remote, &transfer);
    if (!op->grant->ended)
        visit(op, remote);
    if (one_in(3))
        add_notification(op, any_scale(TRL_NOTIFY_MAX), &transfer);
    /* A fence does not hold back an earlier write that failed. */
    op->fenced = type == TRL_OP_WRITE && op->size && !world.scripted && !remote->taint && one_in(4);
    opts.flags |= op->fenced ? TRL_OP_FENCED : 0;
    enter(end->node);
    if (transfer.blocks && op->size && !world.scripted && one_in(4)) {
        op->many = true;
        posted(op, post_many(op, transfer, &opts));
        return;
    }
    if (transfer.blocks && one_in(4) &&
        !trl_plan_create(transfer.blocks, transfer.block_count, &transfer.plan)) {
        transfer.blocks = NULL;
        transfer.block_count = 0;
    }
    int status =
        (type == TRL_OP_READ ? trl_read : trl_write)(end->peer, &transfer, &opts, any_handle(op));
    trl_plan_release(transfer.plan);
    posted(op, status);
}

static void post_message(struct end *end, enum trl_op_type type, unsigned channel, uint64_t tag,
                         uint64_t size, bool sure)
{
    struct trl_channel *handle = channel_of(end, channel);
    struct slot *local = handle ? slot_take(end->node, size) : NULL;
    if (!local)
        return;
    struct op *op = op_new(end, type, local);
    op->channel = channel;
    op->tag = tag;
    op->size = size;
    op->plain = !local->region->device && !world.scripted && one_in(4);
    struct trl_region *region = op->plain ? NULL : local->region->handle;
    struct trl_op_opts opts = any_options(op, sure);
    struct trl_op **out = any_handle(op);
    enter(end->node);
    if (type == TRL_OP_SEND && world.ready_sends && !opts.stream &&
        (world.scripted || !one_in(4))) {
        struct trl_op_opts ready = opts;
        ready.flags |= TRL_OP_READY;
        int status = trl_send(handle, tag, region, local->addr, size, &ready, out);
        if (status != TRL_EAGAIN && status != TRL_ETOOBIG) {
            op->ready = true;
            op->unconfirmed = !(opts.flags & TRL_OP_CONFIRM);
            posted(op, status);
            return;
        }
    }
    posted(op, type == TRL_OP_SEND ? trl_send(handle, tag, region, local->addr, size, &opts, out)
                                   : trl_recv(handle, tag, region, local->addr, size, &opts, out));
}

/* A message is known by its size, which no other in its direction and channel has. */
void post_send(struct end *end, unsigned channel, uint64_t tag, uint64_t size, bool sure)
{
    while (find_send(end, channel, size))
        size = size > TRL_KIB ? size - 1 - below(64) : size + 1 + below(64);
    post_message(end, TRL_OP_SEND, channel, tag, size, sure);
}

void post_recv(struct end *end, unsigned channel, uint64_t tag, uint64_t capacity, bool sure)
{
    post_message(end, TRL_OP_RECV, channel, tag, capacity, sure);
}

void expect_cancelled(struct op *op)
{
    op->ends_by = trl_sooner(end_due(op), world.now + FORCED_WITHIN);
    op->cancelled = true;
}

void cancel(struct op *op)
{
    struct node *node = op->end->node;
    trace("node %u cancels %s %u", node->name, op_names[op->type], op->name);
    expect_cancelled(op);
    enter(node);
    trl_op_cancel(op->handle);
    leave(node);
}

/* The user's thread takes the rails over from the progress thread, for a poll or for a while. */
void wait_for(struct op *op)
{
    struct node *node = op->end->node;
    int64_t timeout = one_in(2) ? 0 : any_duration() / 16, until = world.now + timeout;
    trace("node %u waits for %s %u", node->name, op_names[op->type], op->name);
    op->awaited = true;
    enter(node);
    for (uint64_t polls = timeout ? 1 : any_scale(20); polls; polls--)
        trl_op_wait(op->handle, timeout, NULL);
    check(op->handle->state == TRL_OP_ENDED || world.now >= until, "a wait ended early");
    check(world.now <= (op->ended ? trl_sooner(op->ended_at, until) : until) + PROMPTLY,
          "a wait sleeps through its timeout, or its op's end");
    op->awaited = false;
    leave(node);
}
