/* SPDX-License-Identifier: Apache-2.0 */
/* What an application does with CUDA on its own: it allocates, and it runs kernels on streams. */
#pragma once

#include "data.h"
#include "mem/cuda/driver.h"

struct cu_allocation {
    int type, handle_types, location_type, device;
    void *unused;
    uint64_t flags;
};

#define APP_CALLS(X)                                                                               \
    TRL_CUDA_CALLS(X)                                                                              \
    X(cuCtxGetCurrent, , void **context)                                                           \
    X(cuMemAllocAsync, , char **addr, size_t size, void *stream)                                   \
    X(cuMemAllocManaged, , char **addr, size_t size, unsigned flags)                               \
    X(cuMemCreate, , uint64_t *handle, size_t size, const struct cu_allocation *how, uint64_t)     \
    X(cuMemcpyDtoD, _v2, void *to, const void *from, size_t size)                                  \
    X(cuStreamQuery, , void *stream)                                                               \
    X(cuStreamBeginCapture, _v2, void *stream, int mode)                                           \
    X(cuStreamEndCapture, , void *stream, void **graph)

extern struct app_calls {
    APP_CALLS(TRL_CUDA_DECLARE)
} cu;

#define expect_cuda(call) expect_eq(call, CU_OK)

/* Opens this side's node on cuda:0 and makes its primary context current, or skips the case. */
void app_start(struct side *s);
/* The same, and connects the sides. */
void app_connect(struct side *s);

enum origin {
    MALLOC,
    VMM,         /* many physical segments behind one range, as PyTorch's expandable segments */
    VMM_PRIVATE, /* the same, but not exportable */
    STREAM_POOL,
    MANAGED,
    PINNED_HOST,
};

#define SEGMENT (2 * MIB)

/* It lasts as long as the process. VMM memory is followed by a reserved, unmapped segment. */
char *app_alloc(enum origin origin, uint64_t size);
/* A region that is released when the case ends. */
struct buffer *app_register(trl_node *node, char *addr, uint64_t size);
/* Both at once, at an odd address inside the allocation. */
struct buffer *app_buffer(struct side *s, enum origin origin, uint64_t size);

/* A stream whose kernels wait at a latch. */
struct latch {
    void *stream;
    volatile int *open;
};

/* NULL is the legacy default stream. */
struct latch *latch_new(void *stream);
void *stream_new(void);
/* Closes the latch, and queues a kernel that copies once it opens. */
void latch_copy(struct latch *latch, char *to, const char *from, uint64_t size);
bool latch_is_holding(const struct latch *latch);
/* Returns once the stream is idle. */
void latch_open(struct latch *latch);
/* The op must wait for the latch, and succeed once this has opened it. */
void finish_after_latch(struct latch *latch, trl_op *op);
