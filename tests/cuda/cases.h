/* SPDX-License-Identifier: Apache-2.0 */
/* What the cases on the simulated CUDA driver share. */
#pragma once

#include "data.h"
#include "stand_in.h"

#define SIZE (2 * MIB)
#define ALL_ACCESS (&TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE))

static inline void release_buffer(void *buffer)
{
    buffer_release(buffer);
}

static inline struct buffer *vmm_buffer(struct side *s, int device)
{
    struct buffer *buffer = scratch(sizeof(*buffer));
    *buffer = (struct buffer){.addr = stand_in_vmm(device, SIZE), .size = SIZE};
    expect_ok(trl_region_register(s->node, buffer->addr, SIZE, NULL, &buffer->region));
    defer(release_buffer, buffer);
    return buffer;
}

static inline struct buffer_pair *connect_and_grant(struct side *s)
{
    side_connect(s);
    return pair_grant(vmm_buffer(s, 0), s->client ? NULL : ALL_ACCESS);
}
