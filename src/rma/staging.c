/* SPDX-License-Identifier: Apache-2.0 */
/* Hands bounce buffers to fragments in turn. No peer holds more than a share, so one that stalls
 * cannot stop the others. */
#include "rma/frag.h"

#define PEER_SHARE 4

static struct trl_staging *staging_of(const struct trl_frag *frag)
{
    return &frag->peer->core->rma->staging[frag->served];
}

static bool within_share(const struct trl_frag *frag)
{
    uint64_t limit = trl_bounce_pool_limit(&staging_of(frag)->pool, frag->peer->core->ctx.now);
    return frag->peer->rma->bounces[frag->served] < trl_max(limit / PEER_SHARE, 1);
}

/* Takes the next free buffer, if the fragment's rail and device both reach it. */
static bool assign(struct trl_frag *frag)
{
    struct trl_bounce *bounce =
        trl_list_first(&staging_of(frag)->pool.free, struct trl_bounce, entry);
    if (!bounce || !trl_view_is_direct(&bounce->view, frag->path) ||
        trl_arena_needs_pin(bounce->view.arena, frag->view.arena->mem.device))
        return false;
    frag->bounce = bounce;
    trl_list_remove(&bounce->entry);
    frag->peer->rma->bounces[frag->served]++;
    return true;
}

/* Whether a buffer has to come back from another peer first, which may be stalled. */
static bool depends_on_others(const struct trl_frag *frag)
{
    const struct trl_bounce_pool *pool = &staging_of(frag)->pool;
    return !frag->peer->rma->bounces[frag->served] && trl_list_empty(&pool->free) &&
           pool->count >= trl_bounce_pool_limit(pool, frag->peer->core->ctx.now);
}

int trl_staging_take(struct trl_frag *frag)
{
    struct trl_staging *staging = staging_of(frag);
    if (trl_list_empty(&staging->waiting) && within_share(frag) && assign(frag))
        return TRL_OK;
    if (frag->route & TRL_ROUTE_PACKED && depends_on_others(frag))
        return trl_fail(TRL_ELIMIT, "other peers hold all staging buffers; raise stage_limit");
    trl_frag_set_state(frag, TRL_FRAG_STARVED);
    trl_list_append(&staging->waiting, &frag->entry);
    frag->peer->core->rma->staging_due = true;
    return TRL_EAGAIN;
}

void trl_staging_give(struct trl_frag *frag)
{
    struct trl_staging *staging = staging_of(frag);
    trl_list_prepend(&staging->pool.free, &frag->bounce->entry);
    frag->bounce = NULL;
    frag->peer->rma->bounces[frag->served]--;
    frag->peer->core->rma->staging_due |= !trl_list_empty(&staging->waiting);
}

static struct trl_frag *next_in_line(struct trl_staging *staging)
{
    trl_list_each (frag, &staging->waiting, struct trl_frag, entry)
        if (within_share(frag))
            return frag;
    return NULL;
}

static void end_wait(struct trl_frag *frag, int status)
{
    trl_list_remove(&frag->entry);
    trl_frag_set_state(frag, TRL_FRAG_RUNNING);
    trl_frag_step_done(frag, status);
}

/* Does one thing that the next free buffer lacks, which may be to exist. Drops the lock. */
static int prepare(struct trl_bounce_pool *pool, const struct trl_slot *slot,
                   struct trl_device device, int64_t now)
{
    struct trl_bounce *bounce = trl_list_first(&pool->free, struct trl_bounce, entry);
    if (!bounce)
        return trl_bounce_pool_grow(pool, now);
    struct trl_arena *arena = bounce->view.arena;
    if (trl_arena_needs_pin(arena, device))
        return trl_arena_pin(pool->memory, arena, device);
    /* The limit that made the rail refuse the slab may have passed. */
    if (arena->direct & trl_bit(slot->index) || !trl_arena_retry(pool->memory, arena, slot->index))
        return TRL_OK;
    return trl_fail(TRL_ELIMIT, "cannot register a staging buffer: %s: %s", slot->name,
                    trl_last_error());
}

void trl_staging_supply(struct trl_control_job *job)
{
    struct trl_staging *staging = trl_container(job, struct trl_staging, supply);
    struct trl_frag *frag = next_in_line(staging);
    if (!frag)
        return;
    struct trl_core *core = frag->peer->core;
    const struct trl_slot *slot = frag->path->slot;
    struct trl_device device = frag->view.arena->mem.device;
    int status = prepare(&staging->pool, slot, device, core->ctx.now);
    core->rma->staging_due = true;
    /* That fragment may have gone meanwhile, so a failure goes to one with the same needs. */
    frag = status && status != TRL_EAGAIN ? next_in_line(staging) : NULL;
    if (frag && frag->path->slot == slot && trl_device_equal(frag->view.arena->mem.device, device))
        end_wait(frag, status);
}

static void feed(struct trl_rma *rma, struct trl_staging *staging)
{
    struct trl_context *ctx = &rma->core->ctx;
    struct trl_bounce_pool *pool = &staging->pool;
    struct trl_runner *runner = pool->memory->runner;
    struct trl_frag *frag;
    while ((frag = next_in_line(staging)) && assign(frag))
        end_wait(frag, TRL_OK);
    if (frag &&
        (!trl_list_empty(&pool->free) || pool->count < trl_bounce_pool_limit(pool, ctx->now))) {
        int status = runner->submit(runner, pool->memory, &staging->supply);
        if (status) {
            rma->staging_due = true;
            end_wait(frag, status);
        }
    }
    /* Without the timer, the next buffer to come back does as well. */
    if (!trl_list_empty(&staging->waiting) && pool->capped_until > ctx->now)
        trl_timer_set(&ctx->timers, &rma->staging_retry, pool->capped_until);
}

void trl_staging_feed(struct trl_rma *rma)
{
    rma->staging_due = false;
    trl_small_copies_feed(rma);
    for (size_t i = 0; i < TRL_COUNT(rma->staging); i++)
        feed(rma, &rma->staging[i]);
}

void trl_staging_retry(struct trl_timer *timer)
{
    trl_container(timer, struct trl_rma, staging_retry)->staging_due = true;
}
