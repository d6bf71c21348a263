/* SPDX-License-Identifier: Apache-2.0 */
/* The ofi rail on the software NIC's EFA and Slingshot hosts. The script `run` chooses the host. */
#include <stdio.h>
#include <unistd.h>

#include "faults.h"
#include "softnic.h"

#define SIZE (256 * KIB)
#define WHOLE ((struct trl_block){0, 0, SIZE})
#define ALL_ACCESS (&TRL_INIT(trl_grant_opts, .access = ALL))
/* A busy machine must not make a well peer look silent. */
#define CALM "link_timeout=30"

enum host {
    CLIENT_HOST,
    SERVER_HOST,
    OTHER_HOST
};

/* Restores the fabric, gives its NICs these properties, and puts each side on its host. */
static void start(struct side *s, const char *properties)
{
    if (!softnic_present())
        skip_case("it needs the software NIC");
    move_to_host(s->client ? CLIENT_HOST : SERVER_HOST);
    if (s->client)
        softnic("reset");
    if (s->client && properties)
        softnic("set * %s", properties);
    meet();
}

static bool is_slingshot(const struct side *s)
{
    return strstr(node_rail(s->node, 0).name, "cxi");
}

static void await_all_rails(trl_node *node, trl_peer *peer)
{
    for (int i = 0; i < trl_node_rail_count(node); i++)
        eventually(rail_of(peer, i).state == TRL_RAIL_ACTIVE);
}

static void join(struct side *s, const char *properties)
{
    start(s, properties);
    side_connect(s);
    await_all_rails(s->node, s->peer);
    meet();
}

/* ---- What a host shows ---------------------------------------------------------------------- */

/* NICS says how many the host has, and IN_ORDER whether they can serve LL128. */
CASE(host_type_gives_auto_its_fabric, .start = APART)
{
    const char *nics = getenv("NICS"), *in_order = getenv("IN_ORDER");
    uint64_t guids[TRL_RAILS_MAX] = {0}, theirs[TRL_RAILS_MAX];
    int count = 0;
    expect(nics && in_order);
    start(s, NULL);
    s->rails = "auto";
    s->node = node_new(s);
    for (int i = 0; i < trl_node_rail_count(s->node); i++) {
        struct trl_rail_info info = node_rail(s->node, i);
        note("%s: %s", info.name, info.reason);
        if (!strncmp(info.name, "verbs", 5))
            expect_eq(info.state, TRL_RAIL_UNUSABLE);
        if (strncmp(info.name, "ofi", 3) != 0)
            continue;
        expect_eq(info.state, TRL_RAIL_STANDBY);
        expect_eq(info.flags,
                  TRL_RAIL_NATIVE_RDMA | (*in_order == '1' ? TRL_RAIL_IN_ORDER_128 : 0));
        expect_text(info.pci_path, "/devices/pci0000:");
        expect_text(info.detail, "GPU memory");
        expect(info.speed_mbps >= 100000 && info.guid);
        guids[count++] = info.guid;
    }
    expect_eq(count, strtol(nics, NULL, 10));
    expect(guids[0] != guids[count - 1]);
    tell(guids, sizeof(guids));
    hear(theirs, sizeof(theirs));
    expect(!memcmp(guids, theirs, sizeof(guids))); /* both sides are under one kernel */
}

/* ---- The data path -------------------------------------------------------------------------- */

static void exchange_messages(struct side *s, trl_channel *channel, struct buffer *buffer)
{
    for (uint64_t i = 0; i < 100; i++) {
        struct trl_result result = TRL_INIT(trl_result, .status = 0);
        trl_op *op = NULL;
        expect_ok(s->client ? trl_send(channel, i, buffer->region, buffer->addr, SIZE, NULL, &op)
                            : trl_recv(channel, i, buffer->region, buffer->addr, SIZE,
                                       &TRL_INIT(trl_op_opts, .flags = TRL_OP_ADVERTISE), &op));
        expect_ok(trl_op_finish(op, &result));
        expect(!(result.flags & TRL_RESULT_STAGED));
    }
}

CASE(nic_moves_gpu_memory_with_no_call_but_the_post, .start = APART, .settings = CALM)
{
    static const char *const counters[] = {"registrations", "endpoints_made", "addresses",
                                           "lookups",       "cuda_calls",     "emulated"};
    int64_t before[COUNT(counters)];
    s->device = "emulated";
    join(s, NULL);
    struct buffer_pair *pair = pair_new(s, SIZE, POOL);
    trl_channel *channel = channel_new(s, 1);
    for (size_t i = 0; i < COUNT(counters); i++)
        before[i] = i < 3 ? softnic("get %s", counters[i]) : 0;
    meet();
    expect(!(move_both_ways(s, pair) & TRL_RESULT_STAGED));
    fill(pair->buffer, s->client ? MARKER_SEED : SERVER_SEED);
    meet();
    exchange_messages(s, channel, pair->buffer);
    expect_pattern(pair->buffer, MARKER_SEED);
    pair_revoke(pair);
    meet();
    for (size_t i = 0; i < COUNT(counters); i++) {
        note("%s", counters[i]);
        expect_eq(softnic("get %s", counters[i]), before[i]);
    }
    expect(softnic("get dma_bufs") && softnic("get flushes"));
    expect(is_slingshot(s) || (softnic("get write_immediates") && softnic("get low_latency")));
    expect(run_shell("! ls -l /proc/%d/fd | grep -q dma-buf", getpid()));
    expect_eq(resets_of(s->node, s->peer), 0);
}

static void expect_staged(struct side *s, const char *properties, const char *detail,
                          const char *reason)
{
    struct trl_region_info info = TRL_INIT(trl_region_info, .direct_rails = 0);
    s->device = "emulated";
    join(s, properties);
    struct buffer_pair *pair = pair_new(s, SIZE, POOL);
    uint32_t flags = move_both_ways(s, pair);
    expect(!s->client || flags & TRL_RESULT_STAGED);
    expect_ok(trl_region_describe(pair->buffer->region, &info));
    expect_text(info.reason, reason);
    expect_text(node_rail(s->node, 0).detail, detail);
    expect(!strstr(node_rail(s->node, 0).detail, "GPU memory"));
    expect_eq(softnic("get cuda_calls"), 0);
}

CASE(efa_without_rdma_write_stages, .start = APART)
{
    expect_staged(s, "rdma=read", "send/receive", "only host memory");
    expect_eq(node_rail(s->node, 0).flags, 0);
}

CASE(efa_with_emulated_rdma_says_so, .start = APART, .settings = "ofi_rdma=1")
{
    expect_staged(s, "rdma=none", "emulated RDMA", "only host memory");
    expect_eq(node_rail(s->node, 0).flags, 0);
}

CASE(efa_without_gpudirect_stages, .start = APART)
{
    expect_staged(s, "peer_memory=0 dma_buf=0", "RDMA", "CUDA copies");
}

CASE(cxi_without_gdrcopy_stages, .start = APART)
{
    expect_staged(s, "gdrcopy=0", "RDMA", "GDRCopy");
}

CASE(efa_before_efa_direct_is_native_too, .start = APART, .settings = CALM)
{
    s->device = "emulated";
    join(s, "libfabric=1.22");
    expect_text(node_rail(s->node, 0).detail, "efa; RDMA, GPU memory");
    expect(!(move_both_ways(s, pair_new(s, SIZE, POOL)) & TRL_RESULT_STAGED));
    expect_eq(softnic("get emulated") + softnic("get cuda_calls"), 0);
}

/* ---- Errors --------------------------------------------------------------------------------- */

static void expect_refusal(struct side *s, const char *word)
{
    s->node = node_new(s);
    expect_ok(trl_node_start(s->node));
    swap_addresses(s->node, s->address);
    if (s->client)
        expect_error(trl_connect(s->node, s->address, PATIENCE, &s->peer), TRL_ECONNECT, word);
    meet();
}

CASE(efa_names_the_security_group_when_the_nic_gives_up, .start = APART)
{
    start(s, "security_group=1 give_up=20ms");
    expect_refusal(s, "security group");
}

CASE(efa_names_the_security_group_when_a_link_stays_silent, .start = APART,
     .settings = "link_timeout=50ms")
{
    start(s, "security_group=1");
    expect_refusal(s, "security group");
}

CASE(cxi_joins_two_steps_of_a_job, .start = APART)
{
    setenv("SLINGSHOT_VNIS", s->client ? "21,40" : "22,40", 1);
    join(s, NULL);
    expect_healthy(s);
}

CASE(cxi_names_vnis_that_differ, .start = APART)
{
    setenv("SLINGSHOT_VNIS", s->client ? "21,40" : "22,40", 1);
    s->settings = s->client ? "ofi_vni=21" : "";
    start(s, NULL);
    expect_refusal(s, "the VNI 40, and this node 21");
}

/* ---- Stopping one link ---------------------------------------------------------------------- */

/* A further node in this process, which writes to one of this side's buffers. */
struct visitor {
    trl_node *node;
    trl_peer *peer;
    struct buffer *target;
    struct buffer_pair source;
};

static void end_grant(void *grant)
{
    trl_grant_revoke(grant);
}

static void write_as(struct visitor *visitor, uint64_t seed)
{
    fill(visitor->source.buffer, seed);
    expect_ok(transfer_block(visitor->peer, WRITE, &visitor->source, WHOLE));
    expect_pattern(visitor->target, seed);
}

static struct visitor *visit(struct side *s, struct buffer *target)
{
    struct visitor *visitor = scratch(sizeof(*visitor));
    struct side own = *s;
    trl_grant *grant = NULL;
    move_to_host(OTHER_HOST);
    own.node = visitor->node = node_new(s);
    expect_ok(trl_connect(own.node, trl_node_address(s->node), PATIENCE, &visitor->peer));
    defer(peer_release, visitor->peer);
    await_all_rails(own.node, visitor->peer);
    expect_ok(trl_grant_create(target->region, ALL_ACCESS, &grant));
    defer(end_grant, grant);
    visitor->target = target;
    visitor->source =
        (struct buffer_pair){.buffer = buffer_new(&own, SIZE, PLAIN), .ticket = ticket_of(grant)};
    write_as(visitor, CLIENT_SEED);
    return visitor;
}

CASE(nic_changes_no_key_when_a_peer_leaves, .start = APART, .settings = CALM)
{
    join(s, NULL);
    struct buffer_pair *pair = pair_new(s, SIZE, PLAIN);
    move_both_ways(s, pair);
    struct visitor *holder = s->client ? NULL : visit(s, pair->buffer);
    meet();
    int64_t registrations = softnic("get registrations");
    meet();
    if (s->client) {
        trl_node_stop(s->node);
        return;
    }
    eventually(trl_peer_wait(s->peer, 0) == TRL_EPEERLOST);
    write_as(holder, MARKER_SEED);
    expect_eq(resets_of(holder->node, holder->peer), 0);
    expect_eq(softnic("get registrations"), registrations);
}

CASE(nic_shuts_out_a_silent_peer_by_its_key, .start = APART, .settings = CALM)
{
    join(s, NULL);
    struct buffer_pair *pair = pair_new(s, SIZE, PLAIN);
    move_both_ways(s, pair);
    if (!s->client) {
        struct visitor *holder = visit(s, pair->buffer);
        struct visitor *bystander = visit(s, buffer_new(s, SIZE, PLAIN));
        int64_t endpoints = softnic("get endpoints_made"), began = now();
        pause_other();
        pair_revoke(pair);
        figure_time("the revoke", now() - began);
        write_as(holder, MARKER_SEED);
        write_as(bystander, MARKER_SEED);
        expect(resets_of(holder->node, holder->peer));
        expect_eq(resets_of(bystander->node, bystander->peer), 0);
        expect_eq(softnic("get endpoints_made"), endpoints);
        resume_other();
    }
    meet();
    if (s->client)
        expect_status(transfer_block(s->peer, WRITE, pair, WHOLE), TRL_EREVOKED);
    meet();
    if (!s->client)
        expect_pattern(pair->buffer, MARKER_SEED);
    expect_healthy(s);
}

CASE(nic_obeys_dmabuf_when_it_changes_a_key, .start = APART, .settings = CALM " dmabuf=0")
{
    s->device = "emulated";
    join(s, NULL);
    struct buffer_pair *pair = pair_new(s, SIZE, PLAIN);
    move_both_ways(s, pair);
    if (!s->client) {
        struct visitor *holder = visit(s, pair->buffer);
        pause_other();
        pair_revoke(pair);
        write_as(holder, MARKER_SEED);
        expect(resets_of(holder->node, holder->peer));
        expect_eq(softnic("get dma_bufs"), 0);
        resume_other();
    }
    expect_healthy(s);
}

CASE(nic_fails_only_the_link_of_a_failed_op, .start = APART, .settings = CALM)
{
    join(s, "give_up=20ms");
    struct buffer_pair *pair = pair_new(s, SIZE, PLAIN);
    move_both_ways(s, pair);
    if (s->client) {
        struct visitor *bystander = visit(s, buffer_new(s, SIZE, PLAIN));
        struct trl_transfer what = transfer_of(pair, &WHOLE, 1);
        trl_op *op = NULL;
        softnic("blackout %d/* forever", SERVER_HOST);
        expect_ok(trl_write(s->peer, &what, NULL, &op));
        eventually(resets_of(s->node, s->peer));
        write_as(bystander, MARKER_SEED);
        softnic("blackout %d/* 0", SERVER_HOST);
        expect_ok(trl_op_finish(op, NULL));
        expect_eq(resets_of(bystander->node, bystander->peer), 0);
    }
    expect_healthy(s);
}

/* Where the close blocks, the node must answer calls while it does. */
static void cancel_a_write_that_is_stuck(struct side *s, bool blocks)
{
    struct buffer_pair *pair = pair_new(s, SIZE, PLAIN);
    move_both_ways(s, pair);
    if (s->client) {
        struct visitor *bystander = visit(s, buffer_new(s, SIZE, PLAIN));
        struct trl_transfer what = transfer_of(pair, &WHOLE, 1);
        int64_t endpoints = softnic("get endpoints"), made = softnic("get endpoints_made");
        trl_op *op = NULL;
        softnic("blackout %d/* forever", SERVER_HOST);
        expect_ok(trl_write(s->peer, &what, NULL, &op));
        nap(MOMENT);
        int64_t began = now();
        trl_op_cancel(op);
        if (blocks) {
            eventually(softnic("get blocked_closes"));
            expect_status(trl_op_wait(op, 0, NULL), TRL_EAGAIN);
            softnic("blackout %d/* 0", SERVER_HOST);
        }
        expect_status(trl_op_finish(op, NULL), TRL_ECANCELLED);
        figure_time("the cancel", now() - began);
        softnic("blackout %d/* 0", SERVER_HOST);
        write_as(bystander, MARKER_SEED);
        await_all_rails(s->node, s->peer);
        expect(softnic("get endpoints_made") > made);
        eventually(softnic("get endpoints") == endpoints);
    }
    expect_healthy(s);
}

CASE(nic_replaces_its_endpoints_for_a_stuck_write, .start = APART, .settings = CALM)
{
    join(s, "give_up=forever");
    cancel_a_write_that_is_stuck(s, is_slingshot(s));
}

CASE(efa_before_efa_direct_closes_off_the_lock, .start = APART, .settings = CALM)
{
    join(s, "libfabric=1.22 give_up=forever");
    cancel_a_write_that_is_stuck(s, true);
}

/* ---- Many peers ----------------------------------------------------------------------------- */

#define PEERS_OF_NODE 16

/* The software NIC turns registered memory into shared memory. */
static int64_t bytes_held(void)
{
    return census_take().bytes + softnic("get registered %d", getpid());
}

static void time_polls(struct side *s, size_t peers)
{
    const int polls = 100000;
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    trl_queue *queue = queue_new(s);
    int64_t least = INT64_MAX;
    for (int round = 0; s->figures && round < 10; round++) {
        int64_t began = now();
        for (int i = 0; i < polls; i++)
            trl_queue_poll(queue, &result, 1, 0);
        least = -longer(-least, began - now());
    }
    figure("a poll with %zu peers: %" PRId64 " ns", peers, least / polls);
}

static void use(struct side *one, struct buffer_pair *pair)
{
    trl_channel *channel = channel_new(one, 1);
    struct buffer *buffer = pair->buffer;
    for (int turn = 0; turn < 8; turn++) {
        uint64_t size = turn % 2 ? SIZE : KIB;
        expect_ok(one->client == turn / 4
                      ? send_now(channel, 1, buffer->region, buffer->addr, size)
                      : recv_now(channel, 1, buffer->region, buffer->addr, size, NULL));
    }
    move_both_ways(one, pair);
}

/* Each peer has moved messages and bulk data both ways before it falls idle. */
CASE(crowd_shares_two_endpoints_on_each_rail, .start = APART, .settings = CALM)
{
    const size_t count = scaled(s, 1024);
    need_descriptors(8 * (unsigned)count + 256);
    join(s, NULL);
    int rails = trl_node_rail_count(s->node);
    expect(count && rails);
    struct buffer_pair *pair = pair_new(s, SIZE, PLAIN);
    trl_peer **peers = scratch(count * sizeof(trl_peer *));
    struct side one = *s;
    use(s, pair);
    if (!s->client)
        time_polls(s, 1);
    int64_t before = bytes_held();
    for (size_t i = 0; i < count; i++) {
        if (s->client && i % PEERS_OF_NODE == 0) {
            move_to_host(OTHER_HOST + (unsigned)i / PEERS_OF_NODE);
            one.node = node_new(s);
            pair->buffer = buffer_new(&one, SIZE, PLAIN);
        }
        peers[i] = one.peer = peer_new(s, one.node);
        await_all_rails(one.node, one.peer);
        use(&one, pair);
    }
    if (!s->client) {
        int64_t each = (bytes_held() - before) / (int64_t)count / rails;
        figure("each of %zu idle peers on each of %d rails: %" PRId64 " bytes", count, rails, each);
        expect(each <= (int64_t)(64 * KIB));
        expect_eq(softnic("get endpoints %d/*", SERVER_HOST), 2 * rails);
        expect_eq(softnic("get queues %d/*", SERVER_HOST), rails);
        time_polls(s, count + 1);
    }
    meet();
    for (size_t i = 0; i < count; i++)
        expect_eq(resets_of(one.node, peers[i]), 0);
}
