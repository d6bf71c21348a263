/* SPDX-License-Identifier: Apache-2.0 */
/* The time bounds of docs/reference/promises.md that need one fault on an otherwise healthy
 * cluster. Those of deadlines, revokes, connecting and closing are checked in every run. */
#include "net.h"

#define RESUMED_WITHIN TRL_SEC
#define ROUND 8

static struct end *connect_to(unsigned host)
{
    connect_nodes(world.hosts[0].node, world.hosts[host].node, 30 * TRL_SEC);
    run_for(TRL_SEC);
    return trl_list_first(&world.connections, struct connection, entry)->ends;
}

static void post_round(struct end *end)
{
    for (unsigned i = 0; i < ROUND; i++)
        post_transfer(end, one_in(2) ? TRL_OP_READ : TRL_OP_WRITE, true);
    post_notify(end, any_scale(TRL_NOTIFY_MAX), true);
}

static bool has_ops(const struct end *end)
{
    trl_list_each (op, &end->node->running, struct op, node_entry)
        if (op->end == end)
            return true;
    return false;
}

/* Returns how long they took. */
static int64_t finish_ops(const struct end *end, int64_t bound, const char *when)
{
    int64_t began = world.now;
    while (has_ops(end)) {
        run_next();
        check(world.now - began <= bound, "ops took over %.0f ms %s", (double)bound / TRL_MSEC,
              when);
    }
    return world.now - began;
}

void bound_failover(void)
{
    scenario_plain_cluster(2);
    struct end *end = &connect_to(1)[below(2)];
    post_round(end);
    run_for((int64_t)any_scale(200 * TRL_USEC));
    const struct trl_path *path = end->peer->conn.stream_path;
    struct link *link = trl_container(path->link, struct link, base);
    world.excuses.rail_trouble = true;
    end->node->host->cut_until[link->rail->network] = TRL_NEVER;
    link_kill(link, one_in(2));
    post_round(end);
    finish_ops(end, RESUMED_WITHIN, "when a rail was cut");
}

void bound_death(void)
{
    scenario_plain_cluster(2);
    struct end *end = &connect_to(1)[below(2)];
    struct host *far = end->far->node->host;
    /* Only the side that dialled learns that the address refuses it. */
    int64_t bound = GRACE + (end->peer->conn.dialled ? 0 : world.settings.link_timeout);
    post_round(end);
    /* A fenced write cannot tell a death from a pause, and waits out its lease. */
    bool fenced = false;
    trl_list_each (op, &end->node->running, struct op, node_entry)
        fenced |= op->fenced;
    bound += fenced ? world.settings.link_timeout + world.settings.link_timeout / 8 : 0;
    post_recv(end, 0, 0, world.slot_max, true);
    run_for((int64_t)any_scale(200 * TRL_USEC));
    node_stop(far->node, true);
    node_start(far);
    finish_ops(end, bound, "after their peer was killed");
}

void bound_stalled_peer(void)
{
    scenario_plain_cluster(3);
    /* The peer may hold a quarter of the bounce buffers, and that must not be the only one. */
    struct trl_settings *settings = &world.hosts[0].node->base.core.ctx.settings;
    settings->stage_limit = 4 * settings->stage_size;
    struct end *stalled = connect_to(1), *other = connect_to(2);
    for (unsigned i = 0; i < 4; i++)
        post_round(stalled);
    run_for((int64_t)any_scale(200 * TRL_USEC));
    stalled->far->node->paused_until = world.now + 10 * TRL_SEC;
    for (unsigned i = 0; i < 4; i++) {
        post_round(other);
        finish_ops(other, GRACE, "while another peer was stalled");
    }
    run_for(11 * TRL_SEC);
}

/* Rails of 1 and 3 Gbit/s. */
void bound_unequal_rails(void)
{
    const struct trl_rail_pace pace = {.frag_min = 64 * TRL_KIB,
                                       .frag_max = 64 * TRL_KIB,
                                       .window = 256 * TRL_KIB,
                                       .blocks = 64,
                                       .concurrency = 1};
    const struct trl_rail_caps caps = {.flags = TRL_RAIL_SOFT,
                                       .kinds = 1U << TRL_MEM_HOST,
                                       .numa_node = -1,
                                       .packet_max = 4096,
                                       .host = pace,
                                       .device = pace};
    world.scripted = true;
    world.slot_max = TRL_MIB;
    world.models[world.model_count++] = (struct model){TRL_RAIL_TCP, caps, 10 * TRL_USEC, 125, 256};
    world.models[world.model_count++] = (struct model){TRL_RAIL_TCP, caps, 10 * TRL_USEC, 375, 256};
    scenario_plain_cluster(2);
    struct end *end = connect_to(1);
    for (unsigned i = 0; i < ROUND; i++) {
        post_recv(end->far, 0, 0, TRL_MIB, true);
        post_send(end, 0, 0, TRL_MIB, true);
    }
    int64_t took = finish_ops(end, TRL_SEC, "on two rails");
    double share = (double)(ROUND * TRL_MIB * TRL_USEC) / (double)took / (125 + 375);
    check(share >= 0.9, "two unequal rails carried %.0f%% of their sum", 100 * share);
}
