/* SPDX-License-Identifier: Apache-2.0 */
/* How pages are staged, and the program's own blocking copies into registered memory. */
#include <limits.h>

#include "cases.h"

#define BLOCKING_SYNC 4U

CASE(copies_into_vmm_memory_are_synchronous_by_the_context, .start = ALONE)
{
    stand_in.flags = BLOCKING_SYNC;
    s->node = node_new(s);
    s->device = "cuda:0";
    buffer_new(s, SIZE, POOL);
    expect(stand_in.synchronised);
    expect_eq(stand_in.flags, BLOCKING_SYNC);
    vmm_buffer(s, 0);
    expect_eq(stand_in.flags, BLOCKING_SYNC | CU_CONTEXT_SYNC_MEMOPS);
}

CASE(copies_that_cannot_be_synchronous_draw_one_warning, .start = ALONE)
{
    stand_in.fixed_flags = true;
    warnings_keep();
    s->node = node_new(s);
    vmm_buffer(s, 0);
    vmm_buffer(s, 0);
    expect_eq(warnings_with("cudaMemcpy"), 1);
}

static void expect_staged(struct side *s, int generation, uint64_t page, bool by_kernel)
{
    size_t count = 16 * MIB / page;
    stand_in.attributes[CU_DEVICE_MAJOR] = generation;
    s->rails = "tcp";
    s->device = "cuda:0";
    s->settings = "stage_size=8M tcp_streams=1";
    side_connect(s);
    struct buffer_pair *pair = pair_new(s, 2 * count * page, POOL);
    EACH_DIRECTION (way)
        move_checked(s, pair, way, shuffled_blocks(count, page, 2 * page), count, NULL);
    expect_eq(stand_in.gathers != 0, by_kernel);
}

CASE(copies_of_large_pages_take_no_multiprocessor, .start = APART)
{
    expect_staged(s, 9, 16 * KIB, false);
}

CASE(copies_of_small_pages_take_a_kernel, .start = APART)
{
    expect_staged(s, 9, 8 * KIB, true);
}

CASE(copies_on_other_generations_take_a_kernel, .start = APART)
{
    expect_staged(s, 12, 16 * KIB, true);
}

#define FRAGMENTS 32

/* Writes that many fragments of shuffled pages, which fit the window all at once. */
static void write_while_busy(struct side *s, uint64_t page, bool local_in_order)
{
    size_t count = FRAGMENTS * (128 * KIB / page);
    stand_in.pending_queries = 2 * FRAGMENTS;
    s->rails = "tcp";
    s->device = "cuda:0";
    s->settings = "stage_size=128K tcp_streams=1";
    side_connect(s);
    struct buffer_pair *pair = pair_new(s, 2 * count * page, POOL);
    struct trl_block *blocks = shuffled_blocks(count, page, 2 * page);
    for (size_t i = 0; local_in_order && i < count; i++)
        blocks[i].local = i * page;
    /* The first write waits for its bounce buffers to be made. */
    for (int i = 0; i < 2; i++) {
        stand_in.gathers = stand_in.batched = 0;
        move_checked(s, pair, WRITE, blocks, count, NULL);
    }
}

CASE(copies_that_wait_for_a_busy_gpu_share_a_kernel, .start = APART)
{
    write_while_busy(s, 4 * KIB, false);
    if (s->client)
        expect(stand_in.gathers && stand_in.gathers <= FRAGMENTS / 2);
}

CASE(copies_of_pages_that_follow_one_another_here_are_one_range, .start = APART)
{
    write_while_busy(s, 16 * KIB, true);
    expect_eq(stand_in.batched, s->client ? 0 : FRAGMENTS * 8);
}

/* No query finds the owner's first kernel ended, so the later pages are held back behind it. */
CASE(copies_that_are_held_back_do_not_land_after_a_revoke, .start = APART)
{
    size_t count = FRAGMENTS * 32;
    write_while_busy(s, 4 * KIB, false);
    struct buffer_pair *pair = pair_new(s, count * 8 * KIB, POOL);
    stand_in.pending_queries = s->client ? 0 : UINT_MAX;
    stand_in.gathers = 0;
    meet();
    if (s->client) {
        struct trl_transfer what =
            transfer_of(pair, shuffled_blocks(count, 4 * KIB, 8 * KIB), count);
        expect_status(transfer(s->peer, WRITE, &what, NULL), TRL_EREVOKED);
    } else {
        eventually(stand_in.gathers);
        nap(MOMENT);
        stand_in.pending_queries = 0;
        pair_revoke(pair);
        fill(pair->buffer, MARKER_SEED);
    }
    expect_healthy(s);
    expect_pattern(pair->buffer, s->client ? CLIENT_SEED : MARKER_SEED);
}
