/* SPDX-License-Identifier: Apache-2.0 */
/* The program's own blocking copies into registered memory. */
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
