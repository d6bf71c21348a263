/* SPDX-License-Identifier: Apache-2.0 */
/* A node's life, and what its user looks at whenever the lock is free. */
#include <stdio.h>

#include "base/log.h"
#include "net.h"
#include "rma/frag.h"

static int draw_random(struct trl_core *core, uint64_t *value)
{
    (void)core;
    *value = below(UINT64_MAX);
    return TRL_OK;
}

static const struct trl_core_hooks hooks = {
    .random = draw_random,
    .clock = trl_now,
    .redial = connection_redial,
    .parted = connection_parted,
};

static void hear_record(struct trl_conn *conn, const struct trl_record *record)
{
    enum sabotage sabotage = world.options.sabotage;
    if (sabotage == SABOTAGE_DRAIN && record->type == TRL_RECORD_GRANT_END) {
        struct trl_wire_grant *drained =
            trl_stream_put(conn, TRL_RECORD_DRAINED, 0, sizeof(*drained));
        if (drained)
            drained->grant = ((const struct trl_wire_grant *)record)->grant;
    }
    if (!(sabotage == SABOTAGE_CREDIT && record->type == TRL_RECORD_CREDIT) &&
        !(sabotage == SABOTAGE_ASK && record->type == TRL_RECORD_DRAINED))
        trl_peer_upcalls.record(conn, record);
}

bool is_running(const struct node *node)
{
    return node && node->alive && node->paused_until <= world.now && !node->service_locked;
}

struct node *any_node(void)
{
    struct node *node = world.hosts[below(world.host_count)].node;
    return is_running(node) ? node : NULL;
}

void enter(struct node *node)
{
    node->called = true;
    if (world.depth++)
        return;
    ops_check_deadlines(node);
    world.current = node;
    if (one_in(2)) { /* as if in a flood of ops */
        node->base.core.untimed = 4;
        node->base.core.flooded = true;
        node->base.core.ctx.now = world.now;
    }
}

/* Taking a result is a call too, and may end further ops. */
void observe(struct node *node)
{
    world.current = node;
    world.depth = 1;
    do {
        node->called = false;
        connections_observe(node);
        ops_observe(node);
        grants_observe(node);
        if (!node->service_locked)
            jobs_observe(node);
        if (!node->lazy)
            notifications_read(node);
    } while (node->called);
    trl_log_flush();
    world.current = NULL;
    world.depth = 0;
    threads_check(node);
}

void leave(struct node *node)
{
    if (!--world.depth)
        observe(node);
}

void enter_core(struct node *node)
{
    enter(node);
    trl_enter(&node->base);
}

void leave_core(struct node *node)
{
    trl_leave(&node->base, TRL_OK);
    leave(node);
}

static void add_rails(struct node *node)
{
    for (unsigned i = 0; i < world.model_count; i++) {
        char name[24];
        snprintf(name, sizeof(name), "network%u", i);
        if (node->host->has[i])
            node->rails[i] = rail_open(node, i);
        else if (one_in(2))
            continue;
        trl_core_add_rail(&node->base.core, name, world.models[i].type, one_in(2),
                          node->rails[i] ? &node->rails[i]->base : NULL,
                          "this host has no such device");
    }
    node->rails[CONTROL] = rail_open(node, CONTROL);
}

void node_start(struct host *host)
{
    struct node *node = host->node = keep(sizeof(*node));
    struct trl_core *core = &node->base.core;
    node->host = host;
    node->name = ++world.serial;
    struct trl_list *lists[] = {&node->regions, &node->released, &node->grants,
                                &node->running, &node->finished, &node->jobs};
    for (size_t i = 0; i < TRL_COUNT(lists); i++)
        trl_list_init(lists[i]);
    check(!trl_node_init(&node->base, &hooks), "a node is not made");
    node->base.refs = 1; /* so that it never frees itself */
    static struct trl_conn_upcalls upcalls;
    upcalls = trl_peer_upcalls;
    upcalls.record = hear_record;
    core->ctx.up = &upcalls;
    core->ctx.settings = world.settings;
    core->ctx.settings.checksum = !world.scripted && one_in(10);
    bool large = one_in(4); /* so that a bounce pool has more than one slab */
    core->ctx.settings.stage_size = large ? TRL_MIB : 64 * TRL_KIB;
    core->ctx.settings.stage_limit = core->ctx.settings.stage_size << below(large ? 3 : 5);
    add_rails(node);
    trace("node %u starts on host %td", node->name, host - world.hosts);

    enter(node);
    node->alive = !trl_core_open(core) && !trl_queue_create(&node->base, &node->queue);
    if (node->alive) {
        check(!trl_node_start(&node->base), "a node did not start: %s", trl_last_error());
        leave(node);
        if (world.options.services)
            services_open(node);
        return;
    }
    check(world.excuses.starved, "a node did not open: %s", trl_last_error());
    trl_core_close(core);
    trl_core_free(core);
    world.current = NULL;
    world.depth = 0;
    node_start(host);
}

static void release_handles(struct node *node)
{
    ops_release(node);
    regions_release(node);
    connections_release(node);
}

/* A killed process frees nothing, but its core is taken apart too, to look for leaks. */
void node_stop(struct node *node, bool kill)
{
    struct trl_core *core = &node->base.core;
    while (node->service_locked)
        run_next();
    trace("node %u %s", node->name, kill ? "is killed" : "stops");
    node->killed = kill;
    node->closing = true;
    bool services_first = !kill && one_in(2);
    if (world.options.services && services_first)
        services_close(node);
    while (node->service_locked)
        run_next();
    enter_core(node);
    node->alive = node->lazy = false;
    trl_core_stop(core);
    trl_progress_halt(&node->base);
    trl_node_await_halt(&node->base, TRL_FOREVER);
    trl_control_threads_finish(&node->base);
    leave_core(node);
    if (world.options.services && !services_first)
        services_close(node);
    check(trl_list_empty(&node->running), "an op outlived its node");

    bool handles_first = one_in(2);
    if (handles_first)
        release_handles(node);
    enter_core(node);
    trl_core_close(core);
    leave_core(node);
    if (!handles_first)
        release_handles(node);
    trl_queue_release(node->queue);
    check(node->base.refs == 1, "a handle has leaked");
    trl_core_free(core);
}
