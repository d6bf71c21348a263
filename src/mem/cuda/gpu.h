/* SPDX-License-Identifier: Apache-2.0 */
/* What the files of the CUDA kind share. */
#pragma once

#include "mem/cuda/driver.h"
#include "mem/kinds.h"

#define TRL_KERNEL_CURE "check that the driver's libnvidia-ptxjitcompiler is installed"

/* Each kind of copy has a stream of its own, so that none waits behind another. */
enum trl_gpu_stream {
    TRL_GPU_TO_HOST,
    TRL_GPU_FROM_HOST,
    TRL_GPU_DEVICE,
    TRL_GPU_BLOCKING,
    TRL_GPU_STREAMS
};

/* A GPU in use. It is made once, never changes, and lasts as long as the process. */
struct trl_gpu {
    int device;
    bool batches_copies; /* with cuMemcpyBatchAsync */
    void *context;       /* the primary one, which the CUDA runtime and the frameworks use too */
    /* All nodes share these. A context has few hardware queues, and a stream that lands on the
     * same one as the caller's waits for the caller's kernels. */
    void *streams[TRL_GPU_STREAMS];
    void *gather, *digest; /* the kernels; NULL if the driver could not compile them */
    uint64_t far_peers;    /* bit n: it reaches device n only across PCI host bridges */
};

int trl_gpu_get(unsigned index, const struct trl_gpu **gpu);
/* 0 where the driver does not know the attribute. */
int trl_gpu_attribute(int device, enum cu_device_attribute attribute);
/* Whether it has a cache-coherent link to the CPU besides PCIe, as beside a Grace CPU. */
bool trl_gpu_is_coherent(int device);
/* Whether its kernels may miss a NIC's writes until a read has followed them. */
bool trl_gpu_needs_flush(int device);

/* Keeps a GPU's context current on this thread, from trl_gpu_enter to trl_gpu_leave. */
struct trl_gpu_guard {
    const struct trl_gpu *gpu;
    int capture_mode;
};
int trl_gpu_enter(unsigned index, struct trl_gpu_guard *guard);
void trl_gpu_leave(struct trl_gpu_guard *guard);

/* Records the event at the present end of one of the caller's streams. */
int trl_cuda_record(void *event, void *stream);

enum trl_cuda_origin {
    TRL_CUDA_PLAIN,   /* cudaMalloc */
    TRL_CUDA_VMM,     /* cuMemMap */
    TRL_CUDA_POOL,    /* cudaMallocAsync */
    TRL_CUDA_MANAGED, /* cudaMallocManaged */
};
/* Attributes differ in width, and one that does not apply reads as 0. */
uint64_t trl_cuda_pointer_attribute(const char *addr, enum cu_pointer_attribute attribute);
/* Where device memory came from. The GPU's context must be current. */
enum trl_cuda_origin trl_cuda_origin_of(char *addr);

static inline struct trl_mem trl_cuda_mem(unsigned index, char *addr, uint64_t size)
{
    return (struct trl_mem){
        .device = {TRL_MEM_CUDA, (uint16_t)index}, .fd = -1, .addr = addr, .size = size};
}

/* Slots of the kind; see mem.h. */
int trl_cuda_describe(unsigned index, struct trl_device_info *info);

int trl_cuda_dma(const struct trl_mem *mem, unsigned attempt, struct trl_dma *dma);
int trl_cuda_dma_pcie(const struct trl_mem *mem, struct trl_dma *dma);
bool trl_cuda_needs_flush(const struct trl_mem *mem);

int trl_cuda_share(const struct trl_mem *mem, struct trl_share *share);
int trl_cuda_attach(const struct trl_share *share, unsigned index, struct trl_mem *mem);
int trl_cuda_reattach(const struct trl_mem *attached, unsigned index, struct trl_mem *mem);
void trl_cuda_detach(struct trl_mem *mem);

int trl_cuda_copy_engine_open(unsigned index, struct trl_copy_engine **engine);
void trl_cuda_copy_engine_close(struct trl_copy_engine *engine);
int trl_cuda_copy_start(struct trl_copy_engine *engine, struct trl_copy *copy);
int trl_cuda_copy_test(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait);
int trl_cuda_mark(struct trl_copy_engine *engine, void *stream, void **mark);
int trl_cuda_mark_test(struct trl_copy_engine *engine, void *mark);
void trl_cuda_mark_free(struct trl_copy_engine *engine, void *mark);
