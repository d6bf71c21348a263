/* SPDX-License-Identifier: Apache-2.0 */
/* Memory that the application got from CUDA, in each of the ways that there are. */
#include <dlfcn.h>

#include "app.h"
#include "services.h"

#define SIZE (9 * MIB + 5)
#define ALL_ACCESS (&TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE))

/* Blocks of every alignment and of very unequal sizes, in another order at each end. */
static size_t ragged_blocks(unsigned size_bits, struct trl_block **list)
{
    enum {
        MOST = 20000
    };
    struct trl_block *blocks = *list = scratch(MOST * sizeof(*blocks));
    uint64_t dice = size_bits, low = 0, high = SIZE;
    size_t count = 0;
    for (; count < MOST; count++) {
        uint64_t size = 1 + draw(&dice, UINT64_C(1) << draw(&dice, size_bits + 1));
        uint64_t gap = draw(&dice, 19), other_gap = draw(&dice, 19);
        if (low + gap + size > SIZE || other_gap + size > high)
            break;
        high -= other_gap + size;
        blocks[count] = (struct trl_block){low + gap, high, size};
        low += gap + size;
    }
    return count;
}

static void move_memory(struct side *s, enum origin origin, bool mappable)
{
    app_connect(s);
    struct buffer_pair *pair =
        pair_grant(app_buffer(s, origin, SIZE), s->client ? NULL : ALL_ACCESS);
    expect_on_device(pair->buffer->region, origin == PINNED_HOST ? "cpu" : "cuda:0");
    EACH_DIRECTION (way) {
        struct trl_block whole = {0, 0, SIZE};
        struct trl_result result = move_checked(s, pair, way, &whole, 1, NULL);
        if (origin != PINNED_HOST)
            expect_eq(!(result.flags & TRL_RESULT_STAGED), mappable && !strcmp(s->rails, "shm"));
        for (unsigned size_bits = 6; size_bits <= 22; size_bits += 8) {
            struct trl_block *blocks = NULL;
            size_t count = ragged_blocks(size_bits, &blocks);
            move_checked(s, pair, way, blocks, count, NULL);
        }
    }
}

CASE(malloc_memory_moves, .start = APART)
{
    move_memory(s, MALLOC, true);
}

CASE(vmm_memory_moves, .start = APART)
{
    move_memory(s, VMM, true);
}

CASE(private_vmm_memory_is_staged, .start = APART)
{
    move_memory(s, VMM_PRIVATE, false);
}

CASE(stream_pool_memory_is_staged, .start = APART)
{
    move_memory(s, STREAM_POOL, false);
}

CASE(managed_memory_is_staged, .start = APART)
{
    move_memory(s, MANAGED, false);
}

CASE(pinned_memory_is_host_memory, .start = APART)
{
    move_memory(s, PINNED_HOST, false);
}

CASE(regions_in_one_allocation_outlive_each_other, .start = APART)
{
    app_connect(s);
    char *addr = app_alloc(MALLOC, 2 * MIB);
    struct trl_block whole = {0, 0, MIB};
    struct buffer_pair *halves[2];
    for (size_t i = 0; i < COUNT(halves); i++) {
        halves[i] =
            pair_grant(app_register(s->node, addr + i * MIB, MIB), s->client ? NULL : ALL_ACCESS);
        EACH_DIRECTION (way)
            move_checked(s, halves[i], way, &whole, 1, NULL);
    }
    meet();
    buffer_release(halves[0]->buffer);
    EACH_DIRECTION (way)
        move_checked(s, halves[1], way, &whole, 1, NULL);
}

CASE(a_reused_address_is_new_memory, .start = APART)
{
    app_connect(s);
    struct trl_block whole = {0, 0, 4 * MIB};
    for (int round = 0; round < 3; round++) {
        struct buffer *buffer = app_register(s->node, app_alloc(MALLOC, whole.size), whole.size);
        struct buffer_pair *pair = pair_grant(buffer, s->client ? NULL : ALL_ACCESS);
        EACH_DIRECTION (way)
            move_checked(s, pair, way, &whole, 1, NULL);
        meet();
        buffer_release(buffer);
        expect_cuda(cu.cuMemFree(buffer->addr));
    }
}

CASE(two_nodes_share_one_process, .start = ALONE)
{
    app_start(s);
    trl_node *other = node_new(s);
    trl_peer *peer = NULL;
    expect_ok(trl_node_start(other));
    expect_ok(trl_connect(s->node, trl_node_address(other), PATIENCE, &peer));
    for (enum origin origin = MALLOC; origin <= VMM; origin++) {
        struct buffer *far = app_register(other, app_alloc(origin, SIZE), SIZE);
        struct buffer_pair pair = {.buffer = app_buffer(s, origin, SIZE)};
        expect_ok(trl_grant_create(far->region, ALL_ACCESS, &pair.grant));
        pair.ticket = ticket_of(pair.grant);
        EACH_DIRECTION (way) {
            fill(pair.buffer, CLIENT_SEED);
            fill(far, SERVER_SEED);
            expect_ok(transfer_block(peer, way, &pair, (struct trl_block){0, 0, SIZE}));
            expect_pattern(far, way == WRITE ? CLIENT_SEED : SERVER_SEED);
            expect_pattern(pair.buffer, way == WRITE ? CLIENT_SEED : SERVER_SEED);
        }
        pair_revoke(&pair);
    }
    trl_peer_release(peer);
}

CASE(unallocated_ranges_are_refused, .start = ALONE)
{
    app_start(s);
    trl_region *region = NULL;
    char *plain = app_alloc(MALLOC, 4 * MIB), *mapped = app_alloc(VMM, 2 * SEGMENT);
    expect_error(trl_region_register(s->node, plain + 1, 4 * MIB, NULL, &region), TRL_EFAULT,
                 "allocated");
    expect_error(trl_region_register(s->node, mapped, 2 * SEGMENT + 1, NULL, &region), TRL_EFAULT,
                 "allocated");
    expect_status(trl_region_register(s->node, mapped + 2 * SEGMENT, 1, NULL, &region), TRL_EFAULT);
    expect_cuda(cu.cuMemFree(plain));
    expect_status(trl_region_register(s->node, plain, 1, NULL, &region), TRL_EFAULT);
    expect_error(
        trl_region_alloc(s->node, 1, &TRL_INIT(trl_region_opts, .device = "cuda:999"), &region),
        TRL_ENOTSUP, "no cuda:999");
}

CASE(the_threads_context_is_left_alone, .start = APART)
{
    app_connect(s);
    void *context = NULL;
    expect_cuda(cu.cuCtxPopCurrent(&context));
    expect_healthy(s);
    expect_cuda(cu.cuCtxGetCurrent(&context));
    expect(!context);
}

CASE(host_transfers_never_load_the_driver, .start = APART)
{
    s->device = "cpu";
    side_connect(s);
    struct trl_block whole = {0, 0, MIB};
    move_checked(s, pair_new(s, MIB, PLAIN), WRITE, &whole, 1, NULL);
    expect(!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
    if (trl_device_count() < 0)
        skip_case("%s", trl_last_error());
}
