/* SPDX-License-Identifier: Apache-2.0 */
/* Registering GPU memory makes the program's own blocking copies end before they return. */
#include "app.h"

/* A copy within the GPU normally returns long before it ends. */
static void expect_synchronous_copies(struct side *s, enum origin origin)
{
    uint64_t half = 256 * MIB;
    unsigned before = 0, after = 0;
    app_start(s);
    char *addr = app_alloc(origin, 2 * half);
    expect_cuda(cu.cuCtxGetFlags(&before));
    app_register(s->node, addr, 2 * half);
    for (int i = 0; i < 8; i++) {
        expect_cuda(cu.cuMemcpyDtoD(addr, addr + half, half));
        expect_cuda(cu.cuStreamQuery(NULL));
    }
    expect_cuda(cu.cuCtxGetFlags(&after));
    expect_eq(after, origin == MALLOC ? before : before | CU_CONTEXT_SYNC_MEMOPS);
}

CASE(copies_into_malloc_memory_end_before_they_return, .start = ALONE)
{
    expect_synchronous_copies(s, MALLOC);
}

CASE(copies_into_vmm_memory_end_before_they_return, .start = ALONE)
{
    expect_synchronous_copies(s, VMM);
}

CASE(synchronous_copies_leave_the_librarys_own_unblocked, .start = ALONE)
{
    app_start(s);
    struct buffer *buffer = app_buffer(s, VMM, MIB);
    char *other = app_alloc(MALLOC, 2 * KIB);
    struct latch *latch = latch_new(NULL);
    latch_copy(latch, other, other + KIB, KIB);
    fill(buffer, CLIENT_SEED);
    expect_pattern(buffer, CLIENT_SEED);
    expect(latch_is_holding(latch));
    latch_open(latch);
}
