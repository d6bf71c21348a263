/* SPDX-License-Identifier: Apache-2.0 */
#include "core/core.h"

#include <stdio.h>

#include "core/service.h"

static void on_writable(struct trl_link *link)
{
    trl_peer_touch(((struct trl_path *)link->owner)->peer);
}

static void on_failed(struct trl_link *link, const char *reason)
{
    trl_path_break(link->owner, reason);
}

const struct trl_upcalls trl_core_upcalls = {
    .packet = trl_packet_receive,
    .writable = on_writable,
    .done = trl_on_work_done,
    .landed = trl_on_landed,
    .failed = on_failed,
};

void trl_core_init(struct trl_core *core, const struct trl_core_hooks *hooks)
{
    core->hooks = hooks;
    trl_list_init(&core->dirty);
    trl_list_init(&core->copying);
    trl_list_init(&core->gated);
    trl_list_init(&core->peers);
    trl_list_init(&core->counted);
    trl_list_init(&core->services);
    trl_list_init(&core->registry.arenas);
    trl_list_init(&core->registry.pools);
    trl_list_init(&core->registry.trash);
    trl_inbox_init(&core->arrivals);
    trl_inbox_init(&core->notes);
    trl_stocks_init(core);
}

int trl_core_add_rail(struct trl_core *core, const char *name, enum trl_rail_type type, bool named,
                      struct trl_rail *rail)
{
    if (core->port_count == TRL_RAILS_MAX) {
        if (rail)
            rail->ops->close(rail);
        return trl_fail(TRL_ELIMIT, "a node has at most %d rails; name the ones to use",
                        TRL_RAILS_MAX);
    }
    struct trl_port *port = &core->ports[core->port_count];
    *port = (struct trl_port){.rail = rail, .type = type, .index = core->port_count++};
    port->named = named;
    trl_text_copy(port->name, sizeof(port->name), name, sizeof(port->name));
    if (!rail)
        trl_keep_error(port->reason, sizeof(port->reason));
    return TRL_OK;
}

int trl_core_open(struct trl_core *core)
{
    int status = core->hooks->random(core, &core->incarnation);
    return status ? status : trl_registry_open(core);
}

TRL_HOT int trl_core_poll(struct trl_core *core)
{
    int events = 0;
    for (unsigned i = 0; i < core->port_count; i++)
        if (core->ports[i].links)
            events += core->ports[i].rail->ops->poll(core->ports[i].rail);
    if (trl_unlikely(!trl_list_empty(&core->copying)))
        events += trl_pieces_poll_copies(core);
    if (trl_unlikely(!trl_list_empty(&core->gated)))
        events += trl_gates_poll(core);
    return events;
}

static __attribute__((noinline)) void settle(struct trl_core *core)
{
    while (trl_unlikely(trl_timers_next(&core->timers) <= core->now))
        trl_timers_fire(&core->timers);
    while (core->hungry || !trl_list_empty(&core->dirty)) {
        if (core->hungry)
            trl_stocks_feed(core);
        else
            trl_peer_serve(trl_list_first(&core->dirty, struct trl_peer, dirty));
    }
}

TRL_HOT void trl_core_settle(struct trl_core *core)
{
    if (trl_timers_next(&core->timers) <= core->now || core->hungry ||
        !trl_list_empty(&core->dirty))
        settle(core);
    core->urgent = false;
}

enum trl_rail_mood trl_core_arm(struct trl_core *core)
{
    trl_core_end_flood(core); /* `now` will grow stale */
    bool busy = !trl_list_empty(&core->copying) || !trl_list_empty(&core->gated);
    for (unsigned i = 0; i < core->port_count; i++)
        if (core->ports[i].links)
            busy |= core->ports[i].rail->ops->arm(core->ports[i].rail) == TRL_RAIL_BUSY;
    return busy ? TRL_RAIL_BUSY : TRL_RAIL_ASLEEP;
}

bool trl_core_offloaded(const struct trl_core *core)
{
    for (unsigned i = 0; i < core->port_count; i++)
        if (core->ports[i].links && core->ports[i].rail->offloaded)
            return true;
    return false;
}

void trl_core_stop(struct trl_core *core)
{
    core->stopped = core->news = true;
    trl_list_each (peer, &core->peers, struct trl_peer, entry)
        trl_peer_doom(peer, trl_core_check(core));
    trl_services_stop(core);
    trl_core_settle(core);
    for (struct trl_peer *peer; (peer = trl_peer_accept(core));)
        trl_peer_drop(peer);
}

static void empty_trash(struct trl_core *core)
{
    trl_list_each (arena, &core->registry.trash, struct trl_arena, entry) {
        trl_list_remove(&arena->entry);
        trl_arena_destroy(core, arena);
    }
}

void trl_core_close(struct trl_core *core)
{
    trl_stocks_free(core);
    trl_registry_shed(core);
    empty_trash(core);
    trl_list_each (arena, &core->registry.arenas, struct trl_arena, entry)
        trl_arena_deregister(core, arena);
    for (unsigned i = 0; i < core->port_count; i++) {
        struct trl_port *port = &core->ports[i];
        if (port->rail) {
            port->rail->ops->close(port->rail);
            port->rail = NULL;
            snprintf(port->reason, sizeof(port->reason), "the node has closed");
        }
    }
    trl_copiers_close(&core->copiers);
    trl_notes_free(core);
    trl_freelist_empty(&core->freelist);
}

void trl_core_free(struct trl_core *core)
{
    trl_registry_free(core);
    empty_trash(core);
    trl_map_free(&core->peer_ids);
    trl_map_free(&core->grants);
    trl_timers_free(&core->timers);
    free(core->trace);
    trl_freelist_empty(&core->freelist);
}
