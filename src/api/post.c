/* SPDX-License-Identifier: Apache-2.0 */
/* Posting ops: transfers, notifications and messages. */
#include "node/node.h"

/* Larger ops gain nothing from sharing a packet. */
#define BURST_SIZE_MAX (64 * TRL_KIB)

/* Options of this release's size are used where they lie. Others are imported into `copy`. */
static inline int import_options(const struct trl_op_opts **opts, struct trl_op_opts *copy)
{
    static const struct trl_op_opts defaults;
    const struct trl_op_opts *given = *opts;
    if (given && trl_unlikely(given->struct_size != sizeof(*copy))) {
        *opts = copy;
        return trl_import(trl_op_opts, copy, given);
    }
    *opts = given ? given : &defaults;
    return TRL_OK;
}

static inline int begin(struct trl_node *node, const struct trl_op_opts **opts,
                        struct trl_op_opts *copy)
{
    int status = import_options(opts, copy);
    return trl_unlikely(status) ? status : trl_enter_briefly(node);
}

static inline int finish(struct trl_node *node, int status, bool small, struct trl_op **handle)
{
    if (!trl_list_empty(&node->core.ctx.dirty))
        node->burst = small ? node->burst + 1 : 0;
    node->unpolled++;
    node->refs += !status && handle;
    return trl_leave(node, status);
}

/* A fenced write is a group even if it is alone, since only a group waits for leases. */
static inline int post_one(struct trl_peer *peer, enum trl_op_type type,
                           const struct trl_transfer *transfer, struct trl_notice *notice,
                           const struct trl_op_opts *opts, struct trl_op **op)
{
    if (trl_unlikely(opts->flags & TRL_OP_FENCED) && type == TRL_OP_WRITE)
        return trl_group_post(peer, type, transfer, 1, notice, opts, op);
    return trl_transfer_post(peer, type, transfer, notice, opts, op);
}

/* What a post has made without the lock. */
struct prepared {
    struct trl_transfer *transfers;
    size_t count; /* of them, whose plans are held */
    struct trl_notice notice;
};

static bool has_list(const struct trl_transfer *transfer)
{
    return !transfer->plan && transfer->blocks && transfer->block_count > 1;
}

/* Leaves a reference in `plan`, unless that stays NULL. `same` is the plan of the same list. */
static int make_plan(struct trl_transfer *transfer, struct trl_plan *same)
{
    struct trl_plan *plan = same ? same : transfer->plan;
    if (plan)
        atomic_fetch_add(&plan->refs, 1);
    if (!has_list(transfer))
        return TRL_OK;
    int status =
        plan ? TRL_OK : trl_plan_make(NULL, transfer->blocks, transfer->block_count, &plan);
    transfer->plan = plan;
    transfer->blocks = NULL;
    transfer->block_count = 0;
    return status;
}

static int drop_overlap(struct trl_transfer *transfer, enum trl_op_type type)
{
    struct trl_plan *merged = transfer->plan;
    int status = trl_plan_drop_overlap(merged, type == TRL_OP_READ, &transfer->plan);
    if (!status)
        trl_plan_release(merged);
    return status;
}

static int make_plans(struct prepared *prepared, size_t count, enum trl_op_type type, bool checked)
{
    struct trl_transfer before = {0};
    int status = TRL_OK;
    while (!status && prepared->count < count) {
        struct trl_transfer *transfer = &prepared->transfers[prepared->count++], given = *transfer;
        /* Layers of a KV cache share one list, which is then worth caching at the peer. */
        bool repeats = has_list(&given) && has_list(&before) && given.blocks == before.blocks &&
                       given.block_count == before.block_count;
        status = make_plan(transfer, repeats ? transfer[-1].plan : NULL);
        bool shared = prepared->count < count && transfer[1].blocks == given.blocks;
        if (!status && has_list(&given) && !repeats && !shared)
            transfer->plan->serial = 0;
        if (!status && checked && transfer->plan)
            status = drop_overlap(transfer, type);
        if (status && count > 1)
            trl_error_set("transfer %zu: %s", prepared->count - 1, trl_last_error());
        before = given;
    }
    return status;
}

/* The general way, which takes long lists and long notifications outside the lock. */
static int post_prepared(struct trl_peer *peer, enum trl_op_type type, struct prepared prepared,
                         size_t count, bool group, const struct trl_op_opts *opts,
                         struct trl_op **op)
{
    struct trl_node *node = trl_node_of(peer->core);
    struct trl_notice *notice = &prepared.notice;
    struct trl_op_opts copy;
    int status = import_options(&opts, &copy);
    if (!status)
        status = make_plans(&prepared, count, type,
                            opts->flags & TRL_OP_CHECKSUM || peer->conn.checksum);
    if (notice->payload && notice->size > TRL_INLINE_MAX && notice->size <= TRL_NOTIFY_LONG_MAX &&
        (notice->copy = malloc(notice->size)))
        memcpy(notice->copy, notice->payload, notice->size);
    if (!status)
        status = trl_enter(node);
    if (!status) {
        status = group ? trl_group_post(peer, type, prepared.transfers, count, notice, opts, op)
                       : post_one(peer, type, prepared.transfers, notice, opts, op);
        status = finish(node, status, false, op);
    }
    while (prepared.count)
        trl_plan_release(prepared.transfers[--prepared.count].plan);
    free(notice->copy);
    return status;
}

static int post(struct trl_peer *peer, enum trl_op_type type, const struct trl_transfer *transfer,
                const struct trl_op_opts *opts, struct trl_op **op)
{
    struct trl_node *node = trl_node_of(peer->core);
    struct trl_notice notice = {transfer->notify, transfer->notify_size, NULL};
    struct trl_op_opts copy;
    if (trl_unlikely(notice.size > TRL_INLINE_MAX ||
                     (transfer->plan ? transfer->plan->count : transfer->block_count) >
                         TRL_LOCKED_BLOCKS_MAX)) {
        struct trl_transfer own = *transfer;
        return post_prepared(peer, type, (struct prepared){&own, 0, notice}, 1, false, opts, op);
    }
    int status = begin(node, &opts, &copy);
    if (trl_unlikely(status))
        return status;
    status = post_one(peer, type, transfer, &notice, opts, op);
    return finish(node, status, trl_list_empty(&peer->rma->ready[1]), op);
}

static int post_transfer(struct trl_peer *peer, enum trl_op_type type,
                         const struct trl_transfer *given, const struct trl_op_opts *opts,
                         struct trl_op **op)
{
    struct trl_transfer copy;
    if (trl_unlikely(given->struct_size != sizeof(*given))) {
        int status = trl_import(trl_transfer, &copy, given);
        if (status)
            return status;
        given = &copy;
    }
    return post(peer, type, given, opts, op);
}

static int import_transfers(struct trl_transfer *to, const struct trl_transfer *given, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        int status = trl_array_import(&to[i], sizeof(*to), given, i, "trl_transfer");
        if (status)
            return status;
        if (to[i].struct_size != given->struct_size)
            return trl_fail(TRL_EINVAL,
                            "transfer %zu has another struct_size than the first; make each with "
                            "TRL_INIT(trl_transfer, ...)",
                            i);
        if (to[i].notify || to[i].notify_size)
            return trl_fail(TRL_EINVAL,
                            "transfer %zu has a notification; pass the op's as an argument", i);
    }
    return TRL_OK;
}

static int post_many(struct trl_peer *peer, enum trl_op_type type, const struct trl_transfer *given,
                     size_t count, struct trl_notice notice, const struct trl_op_opts *opts,
                     struct trl_op **op)
{
    if (count > TRL_TRANSFERS_MAX)
        return trl_fail(TRL_ELIMIT, "an op has at most %u transfers, not %zu; split it",
                        TRL_TRANSFERS_MAX, count);
    struct trl_transfer *transfers = malloc((count + 1) * sizeof(*transfers));
    int status = transfers ? import_transfers(transfers, given, count) : trl_fail_memory();
    if (!status)
        status = post_prepared(peer, type, (struct prepared){transfers, 0, notice}, count, true,
                               opts, op);
    free(transfers);
    return status;
}

int trl_write_many(trl_peer *peer, const struct trl_transfer *transfers, size_t count,
                   const void *notify, size_t notify_size, const struct trl_op_opts *opts,
                   trl_op **op)
{
    if (!peer || (count && !transfers))
        return trl_fail_null("the peer and the transfers");
    return post_many(peer, TRL_OP_WRITE, transfers, count,
                     (struct trl_notice){notify, notify_size, NULL}, opts, op);
}

int trl_read_many(trl_peer *peer, const struct trl_transfer *transfers, size_t count,
                  const void *notify, size_t notify_size, const struct trl_op_opts *opts,
                  trl_op **op)
{
    if (!peer || (count && !transfers))
        return trl_fail_null("the peer and the transfers");
    return post_many(peer, TRL_OP_READ, transfers, count,
                     (struct trl_notice){notify, notify_size, NULL}, opts, op);
}

int trl_write(trl_peer *peer, const struct trl_transfer *transfer, const struct trl_op_opts *opts,
              trl_op **op)
{
    if (trl_unlikely(!peer || !transfer))
        return trl_fail_null("the peer and the transfer");
    return post_transfer(peer, TRL_OP_WRITE, transfer, opts, op);
}

int trl_read(trl_peer *peer, const struct trl_transfer *transfer, const struct trl_op_opts *opts,
             trl_op **op)
{
    if (trl_unlikely(!peer || !transfer))
        return trl_fail_null("the peer and the transfer");
    return post_transfer(peer, TRL_OP_READ, transfer, opts, op);
}

int trl_notify(trl_peer *peer, const void *payload, size_t size, const struct trl_op_opts *opts,
               trl_op **op)
{
    struct trl_transfer transfer = TRL_INIT(trl_transfer, .notify = payload, .notify_size = size);
    return peer ? post(peer, TRL_OP_NOTIFY, &transfer, opts, op) : trl_fail_null("the peer");
}

int trl_plan_create(const struct trl_block *blocks, size_t count, trl_plan **plan)
{
    return plan ? trl_plan_make(NULL, blocks, count, plan) : trl_fail_null("the result");
}

int trl_plan_create_strided(const struct trl_strided_block *blocks, size_t count, trl_plan **plan)
{
    return plan ? trl_plan_make_strided(blocks, count, plan) : trl_fail_null("the result");
}

void trl_plan_release(trl_plan *plan)
{
    if (plan)
        trl_plan_unref(NULL, plan);
}

int trl_channel_open(trl_peer *peer, uint64_t id, trl_channel **channel)
{
    if (!peer || !channel)
        return trl_fail_null("the peer and the result");
    if (id >= TRL_CHANNEL_RESERVED)
        return trl_fail(TRL_EINVAL, "channel ids from 2^63 up are reserved; choose a lower one");
    struct trl_node *node = trl_node_of(peer->core);
    int status = trl_enter(node);
    return status ? status : trl_leave_with_handle(node, trl_peer_open_channel(peer, id, channel));
}

static void give_up(struct trl_channel *channel, bool keep)
{
    struct trl_node *node = channel ? trl_node_of(channel->peer->core) : NULL;
    if (!node || trl_enter(node))
        return;
    trl_peer_close_channel(channel, keep);
    trl_leave_released(node);
}

void trl_channel_close(trl_channel *channel)
{
    give_up(channel, false);
}

void trl_channel_release(trl_channel *channel)
{
    give_up(channel, true);
}

static __attribute__((noinline)) int send_in_full(trl_channel *channel, uint64_t tag,
                                                  trl_region *region, const void *data,
                                                  uint64_t size, const struct trl_op_opts *opts,
                                                  trl_op **op)
{
    struct trl_node *node = trl_node_of(channel->peer->core);
    int status = trl_send_post(channel, tag, region, data, size, opts, op);
    return finish(node, status, size <= BURST_SIZE_MAX, op);
}

int trl_send(trl_channel *channel, uint64_t tag, trl_region *region, const void *data,
             uint64_t size, const struct trl_op_opts *opts, trl_op **op)
{
    if (trl_unlikely(!channel))
        return trl_fail_null("the channel");
    struct trl_node *node = trl_node_of(channel->peer->core);
    struct trl_op_opts copy;
    int status = begin(node, &opts, &copy);
    if (trl_unlikely(status))
        return status;
    if (trl_unlikely(!trl_send_at_once(channel, tag, region, data, size, opts, !node->burst, op)))
        return send_in_full(channel, tag, region, data, size, opts, op);
    node->refs += op != NULL;
    node->burst++;
    /* Amid a burst the deferred work waits, so leaving is only unlocking, unless a poll is due or a
     * thread must be woken. */
    if (node->burst <= TRL_BURST_EAGER || trl_unlikely(node->burst >= TRL_BURST_MAX) ||
        trl_unlikely(node->sleepers || !trl_list_empty(&node->waiters)))
        return trl_leave(node, TRL_OK);
    trl_unlock(node);
    return TRL_OK;
}

static __attribute__((noinline)) int recv_in_full(trl_channel *channel, uint64_t tag,
                                                  trl_region *region, void *data, uint64_t capacity,
                                                  const struct trl_op_opts *opts, trl_op **op)
{
    struct trl_node *node = trl_node_of(channel->peer->core);
    int status = trl_recv_post(channel, tag, region, data, capacity, opts, op);
    node->refs += !status && op;
    return trl_leave(node, status);
}

int trl_recv(trl_channel *channel, uint64_t tag, trl_region *region, void *data, uint64_t capacity,
             const struct trl_op_opts *opts, trl_op **op)
{
    if (trl_unlikely(!channel))
        return trl_fail_null("the channel");
    struct trl_node *node = trl_node_of(channel->peer->core);
    struct trl_op_opts copy;
    int status = begin(node, &opts, &copy);
    if (trl_unlikely(status))
        return status;
    if (trl_unlikely(++node->unpolled >= TRL_UNPOLLED_MAX) ||
        trl_unlikely(!trl_recv_post_lazily(channel, tag, region, data, capacity, opts, op)))
        return recv_in_full(channel, tag, region, data, capacity, opts, op);
    node->refs += op != NULL;
    trl_unlock(node);
    return TRL_OK;
}
