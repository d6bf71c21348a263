/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Grants, at their owner. Ending one asks each peer to stop using its keys, and resets the links
 * only of a peer that does not answer in time.
 */
#include <inttypes.h>

#include "rma/frag.h"

/* A receive's grant has a 31-bit id, which fits an RDMA immediate. */
#define GRANT_BIT (UINT64_C(1) << 63)

static void set_state(struct trl_grant *grant, enum trl_grant_state state)
{
    static const unsigned moves[] = {
        [TRL_GRANT_OPEN] = TRL_TO(TRL_GRANT_DRAINING),
        [TRL_GRANT_DRAINING] = TRL_TO(TRL_GRANT_ENDED),
        [TRL_GRANT_ENDED] = 0,
    };
    trl_state_move(grant->state, state, moves);
}

/* ---- Making --------------------------------------------------------------------------------- */

static void on_timer(struct trl_timer *timer);

static int create(struct trl_core *core, uint64_t id, const struct trl_view *view, unsigned access,
                  struct trl_peer *peer, struct trl_grant **out)
{
    struct trl_grant *grant = trl_freelist_get(&core->freelist, sizeof(*grant));
    if (!grant)
        return trl_fail_memory();
    int status = trl_map_put(&core->rma->grants, id, grant);
    if (status) {
        trl_freelist_put(&core->freelist, grant);
        return status;
    }
    *grant = (struct trl_grant){.core = core,
                                .id = id,
                                .view = *view,
                                .access = (uint8_t)access,
                                .kind = (uint8_t)trl_view_kind(view),
                                .pooled = trl_view_is_pooled(view),
                                .peer = peer,
                                .timer.fire = on_timer};
    trl_list_init(&grant->region_entry);
    trl_list_init(&grant->peer_entry);
    trl_list_init(&grant->keys);
    trl_list_init(&grant->frags);
    if (peer)
        trl_list_append(&peer->rma->grants, &grant->peer_entry);
    *out = grant;
    return TRL_OK;
}

static int check_options(const struct trl_region *region, const struct trl_grant_opts *opts)
{
    if (opts->access & ~(uint32_t)(TRL_READ | TRL_WRITE))
        return trl_fail(TRL_EINVAL, "unknown access flags %#x; use TRL_READ and TRL_WRITE",
                        opts->access);
    if (opts->peer && opts->peer->core != trl_core_of(region))
        return trl_fail(TRL_EINVAL, "the peer belongs to another node than the region");
    int status = trl_region_check(region, region->memory, opts->access & TRL_WRITE);
    if (!status && !trl_within(opts->offset, opts->size, region->view.size))
        return trl_fail(TRL_ERANGE,
                        "a grant of %" PRIu64 " bytes at offset %" PRIu64
                        " lies outside the region, which has %" PRIu64,
                        opts->size, opts->offset, region->view.size);
    return !status && opts->peer ? trl_conn_check(&opts->peer->conn) : status;
}

int trl_grant_make(struct trl_region *region, const struct trl_grant_opts *opts,
                   struct trl_grant **out)
{
    struct trl_core *core = trl_core_of(region);
    uint64_t id = 0;
    int status = check_options(region, opts);
    while (!status && (!id || trl_map_get(&core->rma->grants, id))) {
        status = core->hooks->random(core, &id);
        id |= GRANT_BIT;
    }
    if (status)
        return status;
    struct trl_view view = region->view;
    view.addr = opts->offset ? view.addr + opts->offset : view.addr;
    view.size = opts->size ? opts->size : view.size - opts->offset;
    struct trl_grant *grant;
    status = create(core, id, &view, opts->access ? opts->access : TRL_READ, opts->peer, &grant);
    if (status)
        return status;
    trl_list_append(&region->grants, &grant->region_entry);
    status = trl_grant_set_lifetime(grant, opts->lifetime_ns);
    if (status)
        trl_grant_free(grant, true);
    else
        *out = grant;
    return status;
}

int trl_grant_make_scattered(struct trl_region *region, struct trl_scatter *scatter,
                             struct trl_grant_opts opts, struct trl_grant **out)
{
    opts.offset = scatter->span.offset;
    opts.size = scatter->span.size;
    int status = trl_grant_make(region, &opts, out);
    if (!status && scatter->count > 1)
        (*out)->scatter = scatter;
    else
        free(scatter);
    return status;
}

int trl_grant_for_receive(struct trl_op *recv, uint64_t size, struct trl_grant **out)
{
    struct trl_rma *rma = recv->core->rma;
    do
        rma->last_receive_grant = rma->last_receive_grant % (TRL_IMM_WHOLE - 1) + 1;
    while (trl_map_get(&rma->grants, rma->last_receive_grant));
    struct trl_view view = {recv->view.arena, recv->view.addr, size};
    int status = create(recv->core, rma->last_receive_grant, &view, TRL_WRITE, recv->peer, out);
    if (!status) {
        (*out)->op = recv;
        (*out)->brief = true;
        (*out)->owner_flushes = recv->flags & TRL_OP_NO_FLUSH;
    }
    return status;
}

/* After a pause of this process, requests are read before timers fire. */
static bool is_open(const struct trl_grant *grant)
{
    if (trl_unlikely(grant->expires))
        trl_core_read_clock(grant->core);
    return grant->state == TRL_GRANT_OPEN &&
           (!grant->expires || grant->core->ctx.now < grant->expires);
}

int trl_grant_set_lifetime(struct trl_grant *grant, int64_t lifetime)
{
    struct trl_context *ctx = &grant->core->ctx;
    if (lifetime < TRL_FOREVER)
        return trl_fail(TRL_EINVAL, "the grant's lifetime is negative; use 0 for no end");
    if (!is_open(grant))
        return trl_fail(TRL_EREVOKED, "the grant has expired or ended; make a new one");
    int64_t expires = lifetime > 0 ? trl_until(ctx->now, lifetime) : TRL_NEVER;
    if (expires == TRL_NEVER)
        trl_timer_unset(&ctx->timers, &grant->timer);
    else if (trl_timer_set(&ctx->timers, &grant->timer, expires))
        return trl_fail_memory();
    grant->expires = expires == TRL_NEVER ? 0 : expires;
    trl_keys_limit(grant);
    return TRL_OK;
}

int trl_grant_find(struct trl_peer *peer, uint64_t id, unsigned access, struct trl_grant **out)
{
    struct trl_grant *grant = trl_map_get(&peer->core->rma->grants, id);
    if (trl_unlikely(!grant || !is_open(grant)))
        return trl_fail(TRL_EREVOKED, "the grant was revoked or has expired; get a new ticket");
    if (trl_unlikely(grant->peer && grant->peer != peer))
        return trl_fail(TRL_EACCESS, "the grant is bound to another peer");
    if (trl_unlikely(access & ~grant->access))
        return trl_fail(TRL_EACCESS, "the grant does not allow %s",
                        access & TRL_WRITE ? "writing" : "reading");
    *out = grant;
    return TRL_OK;
}

/* ---- Ending --------------------------------------------------------------------------------- */

static void stop_serving(struct trl_grant *grant, bool force)
{
    trl_list_each (frag, &grant->frags, struct trl_frag, owner_entry) {
        if (trl_frag_is_out(frag) && trl_frag_orphan(frag))
            continue;
        if ((trl_frag_is_out(frag) || frag->state == TRL_FRAG_COPYING) && !force)
            continue;
        frag->grant = NULL;
        trl_list_remove(&frag->owner_entry);
        if (trl_frag_is_out(frag))
            trl_path_break(frag->path, NULL);
        else
            trl_remote_answer(frag, TRL_EREVOKED, NULL);
    }
}

static void close_to_peers(struct trl_grant *grant, bool idle)
{
    set_state(grant, TRL_GRANT_DRAINING);
    stop_serving(grant, false);
    trl_keys_retire(grant, idle);
}

static bool has_drained(const struct trl_grant *grant)
{
    return trl_list_empty(&grant->keys) && trl_list_empty(&grant->frags);
}

static void finish(struct trl_grant *grant)
{
    struct trl_core *core = grant->core;
    set_state(grant, TRL_GRANT_ENDED);
    trl_map_remove(&core->rma->grants, grant->id);
    trl_timer_unset(&core->ctx.timers, &grant->timer);
    trl_list_remove(&grant->region_entry);
    trl_list_remove(&grant->peer_entry);
    grant->peer = NULL;
    grant->view.arena = NULL;
    core->ctx.wake = true;
    if (grant->op)
        trl_op_end(grant->op); /* which frees the grant */
}

void trl_grant_review(struct trl_grant *grant)
{
    if (grant->state == TRL_GRANT_DRAINING && has_drained(grant))
        finish(grant);
}

void trl_grant_end(struct trl_grant *grant, bool idle)
{
    if (grant->state == TRL_GRANT_ENDED)
        return;
    if (grant->state == TRL_GRANT_OPEN)
        close_to_peers(grant, idle);
    stop_serving(grant, true);
    trl_keys_end(grant, idle);
    finish(grant);
}

/* True if there are such links. The grant is reviewed as each closes. */
static bool reset_shared_links(struct trl_grant *grant)
{
    bool any = trl_keys_reset_shared(grant);
    trl_list_each (frag, &grant->frags, struct trl_frag, owner_entry) {
        if (trl_frag_is_out(frag) && trl_path_has(frag->path, TRL_RAIL_SHARED)) {
            trl_path_reset(frag->path);
            any = true;
        }
    }
    return any;
}

/* When a peer stays silent, its keys that the device can end are ended before a link is reset. */
static void on_timer(struct trl_timer *timer)
{
    struct trl_grant *grant = trl_container(timer, struct trl_grant, timer);
    struct trl_context *ctx = &grant->core->ctx;
    if (grant->state == TRL_GRANT_OPEN) {
        trl_grant_drain(grant);
        return;
    }
    bool waits = reset_shared_links(grant) ||
                 (trl_list_empty(&grant->frags) && trl_keys_invalidate_pending(grant));
    if (!waits || trl_timer_set(&ctx->timers, timer, ctx->now + TRL_DRAIN_MAX))
        trl_grant_end(grant, false);
}

bool trl_grant_drain(struct trl_grant *grant)
{
    struct trl_context *ctx = &grant->core->ctx;
    if (grant->state != TRL_GRANT_OPEN)
        return grant->state == TRL_GRANT_DRAINING;
    close_to_peers(grant, false);
    if (!has_drained(grant) &&
        !trl_timer_set(&ctx->timers, &grant->timer, ctx->now + TRL_DRAIN_MAX))
        return true;
    /* The caller learns of the end from the result. */
    struct trl_op *op = grant->op;
    grant->op = NULL;
    trl_grant_end(grant, false);
    grant->op = op;
    return false;
}

void trl_grant_free(struct trl_grant *grant, bool idle)
{
    grant->op = NULL;
    trl_grant_end(grant, idle);
    free(grant->scatter);
    trl_freelist_put(&grant->core->freelist, grant);
}

void trl_grants_evict(struct trl_region *region, bool force)
{
    trl_list_each (grant, &region->grants, struct trl_grant, region_entry) {
        if (force)
            trl_grant_end(grant, false);
        else
            trl_grant_drain(grant);
    }
}

/* ---- Revoking as an op ---------------------------------------------------------------------- */

struct revoke {
    struct trl_op op;
    struct trl_grant *grant;
};

/* A cancel or a deadline only cuts the waiting short. */
static bool withdraw_revoke(struct trl_op *op, bool force)
{
    (void)force;
    trl_op_clear_status(op);
    return false;
}

static void release_revoke(struct trl_op *op)
{
    trl_grant_free(trl_container(op, struct revoke, op)->grant, false);
}

int trl_revoke_post(struct trl_grant *grant, const struct trl_op_opts *opts, struct trl_op **handle)
{
    static const struct trl_op_class class = {.type = TRL_OP_REVOKE,
                                              .size = sizeof(struct revoke),
                                              .withdraw = withdraw_revoke,
                                              .release = release_revoke};
    struct trl_view nothing = {grant->core->memory.anywhere, NULL, 0};
    struct trl_op *op;
    if (opts->flags)
        return trl_fail(TRL_EINVAL, "a revoke takes no op flags; leave them 0");
    int status = trl_op_new(grant->core, NULL, &class, opts, NULL, &nothing, &op);
    if (status)
        return status;
    trl_container(op, struct revoke, op)->grant = grant;
    grant->op = op;
    if (!trl_grant_drain(grant))
        trl_op_end(op);
    trl_op_launched(op, handle);
    return TRL_OK;
}
