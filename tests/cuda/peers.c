/* SPDX-License-Identifier: Apache-2.0 */
/* Two GPUs on one host. The server's memory is on the first. */
#include "cases.h"

static void expect_read(struct side *s, struct buffer_pair *pair, int device, bool staged)
{
    struct trl_block whole = {0, 0, SIZE};
    if (s->client)
        pair->buffer = vmm_buffer(s, device);
    expect_eq(!!(move_checked(s, pair, READ, &whole, 1, NULL).flags & TRL_RESULT_STAGED), staged);
}

CASE(peer_memory_is_mapped_for_each_gpu, .start = APART)
{
    struct buffer_pair *pair = connect_and_grant(s);
    expect_read(s, pair, 0, false);
    expect_read(s, pair, 1, false);
}

CASE(peer_memory_is_mapped_after_another_gpu_has_failed, .start = APART)
{
    stand_in.no_peer_access = true;
    struct buffer_pair *pair = connect_and_grant(s);
    struct buffer_pair *again = pair_grant(pair->buffer, s->client ? NULL : ALL_ACCESS);
    expect_read(s, pair, 0, true);
    expect_read(s, again, 1, false);
}

static void expect_access(struct side *s, const char *pci, bool nvlink, bool staged)
{
    load_topology(TOPOLOGY_FILE);
    stand_in.pci[1] = pci;
    stand_in.nvlink = nvlink;
    expect_read(s, connect_and_grant(s), 1, staged);
}

CASE(peer_access_stays_behind_a_host_bridge, .start = APART)
{
    expect_access(s, "0000:02:00.0", false, false);
}

CASE(peer_access_does_not_cross_host_bridges, .start = APART)
{
    expect_access(s, "0000:81:00.0", false, true);
}

CASE(peer_access_takes_nvlink_anywhere, .start = APART)
{
    expect_access(s, "0000:81:00.0", true, false);
}

CASE(peer_layers_share_one_launch, .start = APART)
{
    enum {
        LAYERS = 300,
        PAGES = 16
    };
    const uint64_t page = 256, layer = PAGES * page;
    side_connect(s);
    struct buffer *buffer = vmm_buffer(s, 0);
    struct trl_block *blocks = scratch(sizeof(*blocks) * LAYERS * PAGES);
    const struct trl_block *order = shuffled_blocks(PAGES, page, page);
    struct trl_transfer *transfers = scratch(LAYERS * sizeof(*transfers));
    for (size_t i = 0; i < (size_t)LAYERS * PAGES; i++)
        blocks[i] = (struct trl_block){order[i % PAGES].local + i / PAGES * layer,
                                       order[i % PAGES].remote + i / PAGES * layer, page};
    for (size_t i = 0; i < LAYERS; i++)
        transfers[i] = transfer_of(pair_grant(buffer, s->client ? NULL : ALL_ACCESS),
                                   blocks + i * PAGES, PAGES);
    EACH_DIRECTION (way) {
        /* The first round learns the keys, and a busy machine may split any other. */
        bool source = s->client == (way == WRITE), once = false;
        for (int round = 0; !once; round++) {
            expect(round < 50);
            fill(buffer, source ? CLIENT_SEED : MARKER_SEED);
            stand_in.gathers = 0;
            trl_op *op = NULL;
            meet();
            if (s->client) {
                expect_ok((way == WRITE ? trl_write_many : trl_read_many)(
                    s->peer, transfers, LAYERS, NULL, 0, NULL, &op));
                expect_ok(trl_op_finish(op, NULL));
            }
            meet();
            if (source) {
                hear(&once, sizeof(once));
                continue;
            }
            once = stand_in.gathers == 1;
            expect_landed(buffer, SIZE, way, blocks, (size_t)LAYERS * PAGES, CLIENT_SEED,
                          MARKER_SEED);
            tell(&once, sizeof(once));
        }
    }
}
