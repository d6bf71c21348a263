/* SPDX-License-Identifier: Apache-2.0 */
/* GPUs of each kind, on the software NIC. */
#include <dirent.h>

#include "cases.h"
#include "softnic.h"

#define NICS 4
#define ORDERED_FOR_ALL 200

static const struct trl_block whole = {0, 0, SIZE};

static void reset_nics(void *unused)
{
    (void)unused;
    softnic("reset");
}

/* `properties` are for all NICs, until the case ends. */
static void start(struct side *s, const char *properties)
{
    if (!softnic_present())
        skip_case("it needs the software NIC");
    if (s->client) {
        softnic("reset");
        if (properties)
            softnic("set * %s", properties);
        defer(reset_nics, NULL);
    }
    s->node = node_new(s);
}

static void make_coherent(void)
{
    stand_in.attributes[CU_DEVICE_HOST_ATOMICS] = 1;
    stand_in.attributes[CU_DEVICE_USES_HOST_PAGE_TABLES] = 1;
    stand_in.attributes[CU_DEVICE_RDMA_ORDERING] = ORDERED_FOR_ALL;
}

static struct trl_region_info describe(const struct buffer *buffer)
{
    struct trl_region_info info = TRL_INIT(trl_region_info);
    expect_ok(trl_region_describe(buffer->region, &info));
    return info;
}

/* Returns the rails that the bytes took. */
static uint64_t move_directly(struct side *s, struct buffer_pair *pair)
{
    uint64_t rails = 0;
    EACH_DIRECTION (way) {
        struct trl_result result = move_checked(s, pair, way, &whole, 1, NULL);
        expect(!(result.flags & TRL_RESULT_STAGED));
        rails |= result.rails;
    }
    return rails;
}

/* ---- Flushes -------------------------------------------------------------------------------- */

CASE(rdma_flushes_are_reported_for_each_kind_of_gpu, .start = ALONE)
{
    static const struct {
        const char *name;
        int major, ordering, host_atomics, host_page_tables;
        bool flush;
    } gpus[] = {
        {"V100", 7, 0, 0, 0, true},
        {"A100", 8, CU_ORDERED_FOR_OWNER, 0, 0, true},
        {"H100", 9, CU_ORDERED_FOR_OWNER, 0, 0, false},
        {"H100 that promises no order", 9, 0, 0, 0, true},
        {"B200", 10, CU_ORDERED_FOR_OWNER, 0, 0, false},
        {"GH200", 9, ORDERED_FOR_ALL, 1, 1, true},
        {"GB200", 10, ORDERED_FOR_ALL, 1, 1, true},
        {"GB200 without address translation", 10, ORDERED_FOR_ALL, 1, 0, true},
        {"GB200 without all host atomics", 10, ORDERED_FOR_ALL, 0, 1, true},
    };
    for (size_t i = 0; i < COUNT(gpus); i++) {
        struct trl_device_info info = TRL_INIT(trl_device_info);
        note("%s", gpus[i].name);
        stand_in.attributes[CU_DEVICE_MAJOR] = gpus[i].major;
        stand_in.attributes[CU_DEVICE_RDMA_ORDERING] = gpus[i].ordering;
        stand_in.attributes[CU_DEVICE_HOST_ATOMICS] = gpus[i].host_atomics;
        stand_in.attributes[CU_DEVICE_USES_HOST_PAGE_TABLES] = gpus[i].host_page_tables;
        expect_ok(trl_device_describe(0, &info));
        expect_text(info.detail, gpus[i].flush ? "need a flush" : "need no flush");
    }
}

CASE(rdma_bytes_are_fresh_on_ampere, .start = APART)
{
    stand_in.attributes[CU_DEVICE_MAJOR] = 8;
    start(s, "gpu_flush=1");
    move_directly(s, connect_and_grant(s));
}

CASE(rdma_bytes_are_fresh_beside_grace, .start = APART)
{
    make_coherent();
    start(s, "gpu_flush=1");
    move_directly(s, connect_and_grant(s));
}

CASE(rdma_needs_no_flush_on_hopper, .start = APART)
{
    start(s, NULL);
    move_directly(s, connect_and_grant(s));
    expect_eq(softnic("get flushes"), 0);
}

/* ---- Registration --------------------------------------------------------------------------- */

static unsigned open_descriptors(void)
{
    unsigned count = 0;
    DIR *folder = opendir("/proc/self/fd");
    expect(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

CASE(rdma_ports_share_one_export, .start = ALONE)
{
    start(s, "bar1=4194304");
    expect_eq(describe(vmm_buffer(s, 0)).direct_rails, (1U << NICS) - 1);
    unsigned before = open_descriptors();
    expect_eq(describe(vmm_buffer(s, 0)).direct_rails, (1U << NICS) - 1);
    expect_eq(stand_in.exports[0], 2);
    expect_eq(open_descriptors(), before + 1); /* the stand-in's own */
}

CASE(rdma_names_a_full_bar1_and_stages, .start = APART)
{
    warnings_keep();
    start(s, "bar1=1048576");
    struct buffer_pair *pair = connect_and_grant(s);
    expect_text(describe(pair->buffer).reason, "BAR1");
    expect(warnings_with("BAR1"));
    expect(move_checked(s, pair, WRITE, &whole, 1, NULL).flags & TRL_RESULT_STAGED);
}

CASE(rdma_avoids_nics_that_refuse_the_memory, .start = APART)
{
    start(s, "far=refuse");
    if (s->client)
        softnic("set mlx5_2 far=no");
    expect_eq(move_directly(s, connect_and_grant(s)), 1U << 2);
}

/* ---- Beside shm ----------------------------------------------------------------------------- */

#define SHM 1U /* the first rail */

static void expect_move_to_nics(struct side *s, enum direction way)
{
    struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
    s->rails = "shm,verbs,tcp";
    stand_in.no_peer_access = true;
    start(s, NULL);
    struct buffer_pair *pair = connect_and_grant(s);
    expect(move_checked(s, pair, way, &whole, 1, NULL).flags & TRL_RESULT_STAGED);
    eventually(!trl_peer_rail(s->peer, 0, &info) && info.state == TRL_RAIL_STANDBY);
    expect_text(info.reason, "stage");
    meet();
    expect(!(move_directly(s, pair) & SHM));
}

CASE(rdma_replaces_shm_when_the_dialler_cannot_map, .start = APART)
{
    expect_move_to_nics(s, READ);
}

CASE(rdma_replaces_shm_when_the_other_side_cannot_map, .start = APART)
{
    expect_move_to_nics(s, WRITE);
}

CASE(rdma_leaves_shm_alone_if_it_has_mapped_before, .start = APART)
{
    s->rails = "shm,verbs";
    start(s, NULL);
    expect_eq(move_directly(s, connect_and_grant(s)), SHM);
    stand_in.no_peer_access = true;
    struct buffer_pair *pair = pair_grant(vmm_buffer(s, 0), s->client ? NULL : ALL_ACCESS);
    EACH_DIRECTION (way)
        expect_eq(move_checked(s, pair, way, &whole, 1, NULL).rails, SHM);
    expect_eq(softnic("get sends"), 0);
}

CASE(rdma_leaves_shm_alone_if_it_would_stage_too, .start = APART, .settings = "gpudirect=0")
{
    s->rails = "shm,verbs";
    stand_in.no_peer_access = true;
    start(s, NULL);
    struct buffer_pair *pair = connect_and_grant(s);
    EACH_DIRECTION (way)
        expect_eq(move_checked(s, pair, way, &whole, 1, NULL).rails, SHM);
    expect_eq(softnic("get sends"), 0);
}

/* ---- Data Direct, on two NICs --------------------------------------------------------------- */

CASE(data_direct_takes_the_gpus_own_nic_over_pcie, .start = APART)
{
    struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
    load_topology(TOPOLOGY_FILE);
    make_coherent();
    stand_in.pci[0] = "0001:12:00.0";
    start(s, NULL);
    expect_ok(trl_node_rail(s->node, 1, &info));
    expect_text(info.detail, "Data Direct");
    expect_text(info.pci_path, "/0001:11:00.0");
    expect_eq(move_directly(s, connect_and_grant(s)), 1U << 1);
    expect_eq(softnic("get data_direct"), 4);
    expect_eq(stand_in.exports[1], 1);
    expect_eq(stand_in.exports[0], 0);
}

CASE(data_direct_is_flushed_on_any_gpu, .start = APART)
{
    start(s, NULL);
    move_directly(s, connect_and_grant(s));
    expect_eq(softnic("get data_direct"), 4);
}

CASE(data_direct_leaves_host_memory_alone, .start = APART)
{
    start(s, NULL);
    side_connect(s);
    move_directly(s, pair_new(s, SIZE, POOL));
    expect_eq(softnic("get data_direct") + softnic("get flushes"), 0);
}
