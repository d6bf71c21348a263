/* SPDX-License-Identifier: Apache-2.0 */
/* Two GPUs with a NIC each. The client keeps to the first, and the server to the second. */
#include "nics.h"
#include "stand_in.h"

/* Returns whether the bytes were staged. */
static bool arrive_by(struct side *s, int nic)
{
    struct trl_node_opts opts =
        TRL_INIT(trl_node_opts, .rails = "verbs,tcp", .near = s->client ? "cuda:0" : "cuda:1");
    expect_ok(trl_node_open(&opts, &s->node));
    defer(node_close, s->node);
    side_connect(s);
    await_active(s->peer, s->client ? 0 : nic);
    uint32_t flags = move_both_ways(s, pair_new(s, SIZE, POOL));
    expect(softnic("get received 1/mlx5_%d", nic) >= (int64_t)SIZE);
    expect_eq(softnic("get received 0/mlx5_1"), 0);
    return flags & TRL_RESULT_STAGED;
}

CASE(near_nics_pair_unless_only_a_far_one_is_cabled, .start = APART)
{
    stand_in.pci[1] = "0000:81:00.0";
    load_topology(TOPOLOGY_FILE);
    start(s);
    expect(!arrive_by(s, 1));
    expect_eq(warnings_with("stages all memory"), 0);

    start(s);
    steer(s, "set * rail_only=1");
    int64_t began = now();
    expect(arrive_by(s, 0));
    figure_time("finding the far NIC", now() - began);
    expect_eq(warnings_with("stages all memory"), !s->client);
}
