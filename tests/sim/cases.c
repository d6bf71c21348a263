/* SPDX-License-Identifier: Apache-2.0 */
/* Scripted cases, on two hosts with four RDMA rails whose delays are exact. Each host has two PCI
 * switches, with a GPU and two of the NICs under each. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <tensorrail/topology.h>

#include "cases.h"

#define SIZE SCRIPTED_SIZE
#define SKIPPED 77

void start_hosts(int gpu, int far_gpu)
{
    struct trl_rail_pace pace = {.frag_min = TRL_KIB,
                                 .frag_max = 4 * TRL_KIB,
                                 .window = TRL_MIB,
                                 .blocks = 8,
                                 .concurrency = 1};
    struct trl_rail_caps caps = {.flags = TRL_RAIL_PINS | TRL_RAIL_EARLY_ACK,
                                 .kinds = 1U << TRL_MEM_HOST,
                                 .numa_node = -1,
                                 .packet_max = 4096,
                                 .eager_max = 256,
                                 .host = pace,
                                 .device = pace};
    world.scripted = true;
    world.slot_max = SIZE;
    world.settings.nap = TRL_MSEC;
    world.channel_count = 2;
    world.settings.link_timeout = world.settings.linger = TRL_SEC;
    world.settings.peer_timeout = world.settings.timeout = 60 * TRL_SEC;
    world.models[CONTROL] =
        (struct model){TRL_RAIL_TCP, {.packet_max = 65536}, 50 * TRL_USEC, 1000, .depth = 1024};
    for (; world.model_count < RAILS; world.model_count++)
        world.models[world.model_count] = (struct model){TRL_RAIL_VERBS, caps, LATENCY, 10000, 256};
    for (; world.host_count < 2; world.host_count++) {
        struct host *host = &world.hosts[world.host_count];
        host->gpu = world.host_count ? far_gpu : gpu;
        memset(host->has, true, RAILS);
        node_start(host);
    }
}

struct end *connect_hosts(void)
{
    connect_nodes(world.hosts[0].node, world.hosts[1].node, 30 * TRL_SEC);
    run_for(TRL_SEC);
    struct connection *newest = trl_list_first(&world.connections, struct connection, entry);
    check(connection_is_up(newest), "the hosts did not connect");
    return newest->ends;
}

struct op *newest_op(void)
{
    return trl_container(world.ops.prev, struct op, entry);
}

uint64_t await(const struct op *op)
{
    for (int64_t limit = world.now + 10 * TRL_SEC; !op->ended && world.now < limit;)
        run_for(LATENCY / 20);
    check(op->ended && !op->result.status, "%s %u did not succeed", op_names[op->type], op->name);
    return op->result.rails;
}

/* ---- Advertised receives -------------------------------------------------------------------- */

/* Posts the receives, and a round trip later their sends. All must end after that many one-way
 * trips. */
static void expect_trips(struct end *end, unsigned count, uint64_t size, int64_t trips)
{
    struct op *recvs[8];
    for (unsigned i = 0; i < count; i++) {
        post_recv(end->far, 0, i % 2, SIZE, true);
        recvs[i] = newest_op();
    }
    run_for(2 * LATENCY);
    int64_t sent_at = world.now;
    for (unsigned i = 0; i < count; i++)
        post_send(end, 0, i % 2, size, true);
    for (unsigned i = 0; i < count; i++) {
        await(recvs[i]);
        int64_t took = world.now - sent_at;
        check(took >= trips * LATENCY && took < trips * LATENCY + LATENCY / 2,
              "a receive ended %.2f one-way trips after its send, not %" PRId64,
              (double)took / LATENCY, trips);
    }
    run_for(4 * LATENCY);
}

static void half_a_round_trip(void)
{
    start_hosts(NO_GPU, NO_GPU);
    struct end *end = connect_hosts();
    expect_trips(end, 1, SIZE, 3);
    world.advertise_odds = 1;
    expect_trips(end, 1, SIZE, 1);
    expect_trips(end, 8, SIZE / 2, 1);
    expect_trips(end, 8, 8, 1);
    world.ready_sends = true;
    expect_trips(end, 1, SIZE, 1);
    expect_trips(end, 8, SIZE / 4, 1);
    world.ready_sends = false;

    /* An eager message crosses two RTRs. It gets the first receive, and the second says RTR
     * again. */
    post_send(end, 0, 0, 200, true);
    post_recv(end->far, 0, 0, SIZE, true);
    struct op *first = newest_op();
    post_recv(end->far, 0, 0, SIZE, true);
    struct op *second = newest_op();
    await(first);
    run_for(2 * LATENCY);
    post_send(end, 0, 0, SIZE / 4, true);
    run_for(LATENCY + LATENCY / 2);
    check(second->ended, "a receive was not advertised again after a message had crossed its RTR");
    await(newest_op());
}

/* The sender cannot tell that the message which crossed the first RTR was on another channel, since
 * it has closed that. So it ignores the RTR, and must ignore the next too. */
static void ignored_rtr(void)
{
    start_hosts(NO_GPU, NO_GPU);
    struct end *end = connect_hosts();
    post_recv(end->far, 1, 0, SIZE, true);
    post_send(end, 1, 0, 100, true);
    close_channel(end, 1);
    world.advertise_odds = 1;
    post_recv(end->far, 0, 0, SIZE, true);
    struct op *first = newest_op();
    run_for(2 * LATENCY);
    post_recv(end->far, 0, 0, SIZE, true);
    run_for(2 * LATENCY);
    post_send(end, 0, 0, SIZE, true);
    await(first);
}

/* ---- The choice of rails -------------------------------------------------------------------- */

static void peers_spread(void)
{
    uint64_t rails[2] = {0};
    start_hosts(NO_GPU, NO_GPU);
    for (unsigned i = 0; i < RAILS; i++) {
        struct end *ends = connect_hosts();
        for (unsigned side = 0; side < 2; side++) {
            post_send(&ends[side], 0, 0, 100, true);
            post_recv(ends[side].far, 0, 0, SIZE, true);
            rails[side] |= await(newest_op());
        }
    }
    check(rails[0] == 0xf && rails[1] == 0xf,
          "the messages of four peers took the rails %#" PRIx64 ", and their replies %#" PRIx64,
          rails[0], rails[1]);
}

static void load_topology(void)
{
    trl_topology *topology;
    setenv("HWLOC_XMLFILE", TOPOLOGY_FILE, 1);
    check(!trl_topology_open(NULL, &topology), "no topology: %s", trl_last_error());
    if (!trl_topology_gpu_count(topology)) {
        puts("skipped: hwloc is not installed");
        exit(SKIPPED);
    }
    trl_topology_close(topology);
}

/* The seed decides which ends stage the bytes, and so whether they are written or pulled. */
static void expect_rails(struct end *end, uint64_t expected)
{
    uint64_t rails = 0;
    for (unsigned round = 0; round < 4; round++) {
        post_transfer(end, TRL_OP_WRITE, true);
        rails |= await(newest_op());
        post_transfer(end, TRL_OP_READ, true);
        rails |= await(newest_op());
        world.advertise_odds = round % 2;
        post_recv(end->far, 0, 0, SIZE, true);
        const struct op *recv = newest_op();
        run_for(2 * LATENCY);
        post_send(end, 0, 0, SIZE, true);
        rails |= await(newest_op()) | await(recv);
    }
    check(rails == expected, "the bytes took the rails %#" PRIx64 ", not %#" PRIx64, rails,
          expected);
    for (unsigned i = 0; i < world.host_count; i++)
        check(world.hosts[i].described <= 1, "a GPU was looked up more than once");
}

static void cut_for_a_minute(unsigned network)
{
    struct host *host = &world.hosts[0];
    world.excuses.rail_trouble = true;
    host->cut_until[network] = world.now + 60 * TRL_SEC;
    trl_list_each (link, &host->node->rails[network]->links, struct link, rail_entry)
        link_kill(link, false);
    run_for(5 * TRL_SEC);
}

static void near_rails(void)
{
    /* Where no path is near at both ends, the end that posts has its way. */
    static const struct {
        int gpu, far_gpu;
        uint64_t rails;
    } pairs[] = {{0, 0, 0x3}, {1, 1, 0xc}, {NO_GPU, 1, 0xc},     {1, NO_GPU, 0xc},
                 {0, 1, 0x3}, {1, 0, 0xc}, {NO_GPU, NO_GPU, 0xf}};
    size_t i = world.seed % TRL_COUNT(pairs);
    load_topology();
    for (unsigned host = 0; host < 2; host++)
        world.hosts[host].refusing = one_in(4) ? 0xf : 0;
    start_hosts(pairs[i].gpu, pairs[i].far_gpu);
    expect_rails(connect_hosts(), pairs[i].rails);
}

/* A NIC that cannot register the memory gets none of its bytes while another can. */
static void refusing_rails(void)
{
    static const struct {
        int far_gpu;
        unsigned refusing, far_refusing;
        uint64_t rails;
    } pairs[] = {{0, 0xc, 0xc, 0x3},
                 {0, 0x1, 0, 0x2},
                 {0, 0, 0x2, 0x1},
                 {1, 0, 0x3, 0xc},
                 {1, 0xc, 0x3, 0x3}};
    size_t i = world.seed % TRL_COUNT(pairs);
    load_topology();
    world.hosts[0].refusing = pairs[i].refusing;
    world.hosts[1].refusing = pairs[i].far_refusing;
    start_hosts(0, pairs[i].far_gpu);
    expect_rails(connect_hosts(), pairs[i].rails);
}

static void near_rails_fail(void)
{
    load_topology();
    start_hosts(0, 0);
    struct end *end = connect_hosts();
    cut_for_a_minute(0);
    expect_rails(end, 0x2);
    cut_for_a_minute(1);
    expect_rails(end, 0xc);
    run_for(120 * TRL_SEC);
    expect_rails(end, 0x3);
}

/* As for the list "verbs:first,verbs": a NIC that is named stays, and the rest are the GPU's. */
static void near_with_a_list(void)
{
    static const uint8_t entries[RAILS] = {0, 1, 1, 1};
    load_topology();
    start_hosts(1, NO_GPU);
    struct node *node = world.hosts[0].node;
    const struct trl_slot *slots = node->base.core.ctx.slots;
    enter(node);
    check(!trl_rails_keep_near(&node->base.core, entries, "cuda:0"), "%s", trl_last_error());
    leave(node);
    check(slots[0].rail && !slots[1].rail && slots[2].rail && slots[3].rail &&
              strstr(slots[1].reason, "nearer to cuda:0"),
          "`near` did not keep the named NIC and the GPU's own");
}

void (*case_named(const char *name))(void)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"half_a_round_trip", half_a_round_trip},
                 {"ignored_rtr", ignored_rtr},
                 {"peers_spread", peers_spread},
                 {"slow_tcp", slow_tcp},
                 {"slow_rdma", slow_rdma},
                 {"congestion", congestion},
                 {"only_link", only_link},
                 {"black_hole", black_hole},
                 {"lost_control", lost_control},
                 {"silent_peer", silent_peer},
                 {"only_good_nic", only_good_nic},
                 {"reset_before_rts", reset_before_rts},
                 {"queued_behind_revoke", queued_behind_revoke},
                 {"unbind", unbind},
                 {"stray_signal", stray_signal},
                 {"ending", ending},
                 {"near_rails", near_rails},
                 {"near_rails_fail", near_rails_fail},
                 {"refusing_rails", refusing_rails},
                 {"near_with_a_list", near_with_a_list},
                 {"failover", bound_failover},
                 {"death", bound_death},
                 {"stalled_peer", bound_stalled_peer},
                 {"unequal_rails", bound_unequal_rails}};
    for (size_t i = 0; i < TRL_COUNT(cases); i++)
        if (!strcmp(name, cases[i].name))
            return cases[i].run;
    return NULL;
}
