/* SPDX-License-Identifier: Apache-2.0 */
/* Allocates GPU memory and runs kernels through the CUDA driver, as an application would. */
#include "app.h"

#include <dlfcn.h>

#include "latched.ptx.h"

#define ALLOCATION_PINNED 1
#define ATTACH_GLOBAL 1U
#define ODD_OFFSET 1021
#define RDMA_CAPABLE 0x100
#define THREADS 1024

struct app_calls cu;
static void *latched_copy;

static void bind_call(void *library, const char *name, void *slot)
{
    void *symbol = dlsym(library, name);
    if (!symbol)
        fail_case("the driver lacks %s", name);
    memcpy(slot, (void *)&symbol, sizeof(symbol));
}

void app_start(struct side *s)
{
    s->device = "cuda:0";
    s->node = node_new(s);

    void *library = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL, *module = NULL;
    expect(library);
#define BIND(name, version, ...) bind_call(library, #name #version, (void *)&cu.name);
    APP_CALLS(BIND)
    int device = 0;
    expect_cuda(cu.cuDeviceGet(&device, 0));
    expect_cuda(cu.cuDevicePrimaryCtxRetain(&context, device));
    expect_cuda(cu.cuCtxPushCurrent(context));
    expect_cuda(cu.cuModuleLoadData(&module, latched_ptx));
    expect_cuda(cu.cuModuleGetFunction(&latched_copy, module, "latched_copy"));
}

void app_connect(struct side *s)
{
    app_start(s);
    side_connect(s);
}

static char *map_segments(uint64_t size, int handle_types)
{
    struct cu_allocation how = {ALLOCATION_PINNED, handle_types, CU_LOCATION_DEVICE, 0, NULL,
                                RDMA_CAPABLE};
    char *addr = NULL;
    size = trl_round_up(size, SEGMENT);
    expect_cuda(cu.cuMemAddressReserve(&addr, size + SEGMENT, 0, NULL, 0));
    for (uint64_t at = 0; at < size; at += SEGMENT) {
        uint64_t handle = 0;
        expect_cuda(cu.cuMemCreate(&handle, SEGMENT, &how, 0));
        expect_cuda(cu.cuMemMap(addr + at, SEGMENT, 0, handle, 0));
        expect_cuda(cu.cuMemRelease(handle));
    }
    struct cu_access access = {CU_LOCATION_DEVICE, 0, CU_ACCESS_READ_WRITE};
    expect_cuda(cu.cuMemSetAccess(addr, size, &access, 1));
    return addr;
}

char *app_alloc(enum origin origin, uint64_t size)
{
    char *addr = NULL;
    switch (origin) {
    case MALLOC:
        expect_cuda(cu.cuMemAlloc(&addr, size));
        break;
    case VMM:
    case VMM_PRIVATE:
        addr = map_segments(size, origin == VMM ? CU_HANDLE_FD : 0);
        break;
    case STREAM_POOL:
        expect_cuda(cu.cuMemAllocAsync(&addr, size, NULL));
        expect_cuda(cu.cuStreamSynchronize(NULL));
        break;
    case MANAGED:
        expect_cuda(cu.cuMemAllocManaged(&addr, size, ATTACH_GLOBAL));
        break;
    case PINNED_HOST:
        expect_cuda(cu.cuMemHostAlloc((void **)&addr, size, CU_HOST_PORTABLE_MAPPED));
        break;
    }
    return addr;
}

static void release_buffer(void *buffer)
{
    buffer_release(buffer);
}

struct buffer *app_register(trl_node *node, char *addr, uint64_t size)
{
    struct buffer *buffer = scratch(sizeof(*buffer));
    *buffer = (struct buffer){.addr = addr, .size = size};
    expect_ok(trl_region_register(node, addr, size, NULL, &buffer->region));
    defer(release_buffer, buffer);
    return buffer;
}

struct buffer *app_buffer(struct side *s, enum origin origin, uint64_t size)
{
    return app_register(s->node, app_alloc(origin, ODD_OFFSET + size) + ODD_OFFSET, size);
}

void *stream_new(void)
{
    void *stream = NULL;
    expect_cuda(cu.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

struct latch *latch_new(void *stream)
{
    struct latch *latch = scratch(sizeof(*latch));
    *latch = (struct latch){stream, (volatile int *)app_alloc(PINNED_HOST, sizeof(int))};
    return latch;
}

void latch_copy(struct latch *latch, char *to, const char *from, uint64_t size)
{
    void *arguments[] = {(void *)&latch->open, (void *)&to, (void *)&from, &size};
    *latch->open = 0;
    expect_cuda(
        cu.cuLaunchKernel(latched_copy, 1, 1, 1, THREADS, 1, 1, 0, latch->stream, arguments, NULL));
}

bool latch_is_holding(const struct latch *latch)
{
    return cu.cuStreamQuery(latch->stream) == CU_NOT_READY;
}

void latch_open(struct latch *latch)
{
    *latch->open = 1;
    expect_cuda(cu.cuStreamSynchronize(latch->stream));
}

void finish_after_latch(struct latch *latch, trl_op *op)
{
    expect_status(trl_op_wait(op, MOMENT, NULL), TRL_EAGAIN);
    expect(latch_is_holding(latch));
    latch_open(latch);
    expect_ok(trl_op_finish(op, NULL));
}
