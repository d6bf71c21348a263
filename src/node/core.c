/* SPDX-License-Identifier: Apache-2.0 */
/* The core's life, and the two halves of a turn: polling, and the deferred work. */
#include "node/core.h"

static void evict(struct trl_region *region, bool force)
{
    trl_recvs_enrol_all(trl_core_of(region));
    trl_grants_evict(region, force);
    trl_ops_evict(region, force);
}

static void sweep(struct trl_timer *timer)
{
    struct trl_core *core = trl_container(timer, struct trl_core, sweep);
    trl_recvs_enrol_all(core);
    trl_ops_sweep(core);
}

void trl_core_cancel(struct trl_op *op)
{
    if (op->state == TRL_OP_LAZY)
        trl_recvs_enrol_all(op->core);
    trl_op_cancel_by_user(op);
}

int trl_core_init(struct trl_core *core, const struct trl_core_hooks *hooks)
{
    core->hooks = hooks;
    core->ctx.up = &trl_peer_upcalls;
    trl_list_init(&core->ctx.dirty);
    core->sweep.fire = sweep;
    trl_list_init(&core->unswept);
    trl_list_init(&core->lazy_channels);
    trl_list_init(&core->stream_waits);
    trl_list_init(&core->peers);
    trl_list_init(&core->counted);
    trl_list_init(&core->services);
    trl_inbox_init(&core->arrivals);
    trl_memory_init(&core->memory, &core->ctx.settings, evict);
    return trl_rma_open(core);
}

int trl_core_add_rail(struct trl_core *core, const char *name, enum trl_rail_type type, bool named,
                      struct trl_rail *rail, const char *reason)
{
    struct trl_context *ctx = &core->ctx;
    if (ctx->slot_count == TRL_RAILS_MAX) {
        if (rail)
            rail->ops->close(rail);
        return trl_fail(TRL_ELIMIT, "a node has at most %d rails; name the ones to use",
                        TRL_RAILS_MAX);
    }
    struct trl_slot *slot = &ctx->slots[ctx->slot_count];
    *slot =
        (struct trl_slot){.rail = rail, .type = type, .index = ctx->slot_count++, .named = named};
    trl_text_copy(slot->name, sizeof(slot->name), name, sizeof(slot->name));
    if (!rail)
        trl_text_copy(slot->reason, sizeof(slot->reason), reason, TRL_ERROR_MAX);
    return TRL_OK;
}

void trl_core_close_rail(struct trl_slot *slot, const char *reason)
{
    slot->rail->ops->close(slot->rail);
    slot->rail = NULL;
    trl_text_copy(slot->reason, sizeof(slot->reason), reason, TRL_ERROR_MAX);
}

int trl_core_open(struct trl_core *core)
{
    core->memory.domain_count = core->ctx.slot_count;
    for (unsigned i = 0; i < core->ctx.slot_count; i++) {
        const struct trl_slot *slot = &core->ctx.slots[i];
        struct trl_rail *rail = slot->rail;
        if (rail)
            core->memory.domains[i] = (struct trl_domain){.rail = rail,
                                                          .name = slot->name,
                                                          .pci = rail->nic.pci_path,
                                                          .type = slot->type,
                                                          .kinds = rail->caps.kinds,
                                                          .pins = rail->caps.flags & TRL_RAIL_PINS,
                                                          .data_direct = rail->nic.data_direct,
                                                          .named = slot->named,
                                                          .far = slot->far,
                                                          .numa_node = rail->caps.numa_node,
                                                          .reg = rail->ops->reg,
                                                          .dereg = rail->ops->dereg};
    }
    int status = core->hooks->random(core, &core->ctx.incarnation);
    return status ? status : trl_memory_open(&core->memory);
}

TRL_HOT int trl_core_poll(struct trl_core *core)
{
    int events = 0;
    for (unsigned i = 0; i < core->ctx.slot_count; i++)
        if (core->ctx.slots[i].links)
            events += core->ctx.slots[i].rail->ops->poll(core->ctx.slots[i].rail);
    if (trl_unlikely(trl_rma_is_copying(core->rma)))
        events += trl_rma_poll_copies(core->rma);
    if (trl_unlikely(!trl_list_empty(&core->stream_waits)))
        events += trl_stream_waits_poll(core);
    return events;
}

static __attribute__((noinline)) void run_deferred(struct trl_core *core)
{
    struct trl_context *ctx = &core->ctx;
    while (trl_unlikely(trl_timers_next(&ctx->timers) <= ctx->now))
        trl_timers_fire(&ctx->timers);
    while (core->rma->staging_due || !trl_list_empty(&ctx->dirty)) {
        if (core->rma->staging_due)
            trl_staging_feed(core->rma);
        else
            trl_peer_progress(trl_list_first(&ctx->dirty, struct trl_peer, conn.dirty));
    }
}

TRL_HOT void trl_core_run_deferred(struct trl_core *core)
{
    if (trl_core_has_deferred(core))
        run_deferred(core);
    core->ctx.urgent = false;
}

enum trl_arm_result trl_core_arm(struct trl_core *core)
{
    trl_core_end_flood(core); /* `now` will grow stale */
    bool busy = trl_rma_is_copying(core->rma) || !trl_list_empty(&core->stream_waits);
    for (unsigned i = 0; i < core->ctx.slot_count; i++)
        if (core->ctx.slots[i].links)
            busy |= core->ctx.slots[i].rail->ops->arm(core->ctx.slots[i].rail) == TRL_RAIL_BUSY;
    return busy ? TRL_RAIL_BUSY : TRL_RAIL_ASLEEP;
}

bool trl_core_offloaded(const struct trl_core *core)
{
    for (unsigned i = 0; i < core->ctx.slot_count; i++)
        if (core->ctx.slots[i].links && core->ctx.slots[i].rail->offloaded)
            return true;
    return false;
}

void trl_core_stop(struct trl_core *core)
{
    core->ctx.stopped = core->ctx.wake = core->memory.closing = true;
    trl_list_each (peer, &core->peers, struct trl_peer, entry) {
        trl_conn_fail(&peer->conn, TRL_ESTOPPED, "the node has stopped");
        trl_conn_mark_dirty(&peer->conn); /* it may be waiting for its links to stop */
    }
    trl_services_stop(core);
    trl_core_run_deferred(core);
    trl_rma_stop(core);
    for (struct trl_peer *peer; (peer = trl_peer_accept(core));)
        trl_peer_drop(peer);
}

static void close_all(struct trl_core *core)
{
    trl_rma_close(core);
    trl_memory_close(&core->memory);
    for (unsigned i = 0; i < core->ctx.slot_count; i++)
        if (core->ctx.slots[i].rail)
            trl_core_close_rail(&core->ctx.slots[i], "the node has closed");
    trl_freelist_empty(&core->freelist);
}

/* No op is left that this could hold up. */
void trl_core_close(struct trl_core *core)
{
    TRL_SLOW_UNDER_LOCK(close_all(core));
}

void trl_core_free(struct trl_core *core)
{
    trl_memory_free(&core->memory);
    trl_rma_free(core);
    trl_map_free(&core->peer_ids);
    trl_timers_free(&core->ctx.timers);
    free(core->trace);
    trl_freelist_empty(&core->freelist);
}
