/* SPDX-License-Identifier: Apache-2.0 */
/* What goes wrong with networks and processes. */
#include "net.h"

/* Returns when it ends. A few outlast the peer timeout. */
static int64_t begin_fault(void)
{
    int64_t duration = one_in(2) ? any_duration() : (int64_t)below(4 * world.settings.link_timeout);
    if (one_in(16))
        duration = (int64_t)below(2 * world.settings.peer_timeout);
    totals.faults++;
    world.excuses.rail_trouble = true;
    world.faults_end = later(world.faults_end, world.now + duration);
    return world.now + duration;
}

static void cut(unsigned network)
{
    struct host *host = &world.hosts[below(world.host_count)];
    bool silently = one_in(2);
    trace("network %u is cut at node %u", network, host->node->name);
    host->cut_until[network] = later(host->cut_until[network], begin_fault());
    if (host->node->rails[network])
        trl_list_each (link, &host->node->rails[network]->links, struct link, rail_entry)
            link_kill(link, silently);
}

static void stall(unsigned network)
{
    struct host *host = &world.hosts[below(world.host_count)];
    trace("network %u stalls at node %u", network, host->node->name);
    host->stalled_until[network] = later(host->stalled_until[network], begin_fault());
}

void fault_cut(void)
{
    cut((unsigned)below(world.model_count));
}

void fault_stall(void)
{
    stall((unsigned)below(world.model_count));
}

/* Mostly one that has work. */
static struct link *any_link(void)
{
    struct link *chosen = NULL;
    unsigned weight = 0;
    trl_list_each (link, &world.links, struct link, entry) {
        unsigned own = link->work_out ? 8 : 1;
        if (!link->closed && link->rail->network != CONTROL && below(weight += own) < own)
            chosen = link;
    }
    totals.faults += chosen != NULL;
    world.excuses.rail_trouble = true;
    return chosen;
}

void fault_kill_link(void)
{
    struct link *link = any_link();
    if (link && one_in(4)) {
        trace("link %u goes deaf", link->name);
        link->deaf = true;
    } else if (link) {
        link_kill(link, one_in(2));
    }
}

/* A rail that reads with its own CPU has no network for its work to get stuck in. */
void fault_jam_link(void)
{
    struct link *link = any_link();
    if (!link || link->rail->base.caps.flags & TRL_RAIL_PULL_ONLY)
        return;
    trace("link %u jams", link->name);
    link->jammed = true;
}

void fault_control(void)
{
    world.excuses.cut_off = true;
    if (one_in(2))
        cut(CONTROL);
    else
        stall(CONTROL);
}

void fault_pause(void)
{
    struct node *node = any_node();
    if (!node)
        return;
    ops_check_deadlines(node);
    /* The time of an untimed op runs from its sweep, which a pause would put off. */
    struct trl_core *core = &node->base.core;
    enter_core(node);
    core->sweep.fire(&core->sweep);
    leave_core(node);
    node->paused_until = begin_fault();
    trace("node %u is paused for %.6f s", node->name,
          (double)(node->paused_until - world.now) / TRL_SEC);
    world.paused_for += node->paused_until - world.now;
    world.excuses.cut_off |= world.paused_for >= world.settings.peer_timeout / 2;
}

/* A stop, a kill, or a host that vanishes without closing its sockets. */
void fault_restart(void)
{
    struct node *node = any_node();
    if (!node)
        return;
    bool kill = one_in(2);
    if (kill && one_in(2))
        trl_list_each (link, &world.links, struct link, entry)
            if (link->rail->node == node && !link->closed)
                link_kill(link, true);
    totals.faults++;
    node_stop(node, kill);
    node_start(node->host);
}
