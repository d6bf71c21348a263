/* SPDX-License-Identifier: Apache-2.0 */
/* Opens GPU memory to a NIC. */
#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "mem/cuda/gpu.h"

enum way {
    DMA_BUF,
    PEER_MEMORY,
    DMA_BUF_OVER_PCIE
};

static int export_dma_buf(const struct trl_gpu *gpu, uint64_t flags, struct trl_dma *dma)
{
    if (!trl_cu.cuMemGetHandleForAddressRange || !trl_gpu_attribute(gpu->device, CU_DEVICE_DMA_BUF))
        return trl_fail(TRL_ENOTSUP, "the GPU's driver has no dma-buf support, which takes "
                                     "NVIDIA's open kernel modules and Linux 5.12");
    int result = trl_cu.cuMemGetHandleForAddressRange(&dma->dmabuf_fd, dma->addr, dma->size,
                                                      CU_HANDLE_DMA_BUF, flags);
    if (result)
        return trl_fail(TRL_ENOTSUP, "cannot export this GPU memory as a dma-buf: %s",
                        trl_cuda_text(result));
    fcntl(dma->dmabuf_fd, F_SETFD, FD_CLOEXEC);
    return TRL_OK;
}

static int check_rdma_capable(char *addr)
{
    static const char *const cures[] = {
        [TRL_CUDA_PLAIN] = "this GPU does not have it",
        [TRL_CUDA_VMM] = "set gpuDirectRDMACapable in cuMemCreate",
        [TRL_CUDA_POOL] = "use cudaMalloc instead of a stream-ordered pool",
        [TRL_CUDA_MANAGED] = "use cudaMalloc instead of managed memory",
    };
    if (trl_cuda_pointer_attribute(addr, CU_POINTER_IS_RDMA_CAPABLE))
        return TRL_OK;
    return trl_fail(TRL_ENOTSUP, "GPUDirect RDMA cannot reach this memory: %s",
                    cures[trl_cuda_origin_of(addr)]);
}

static int open_way(const struct trl_mem *mem, enum way way, struct trl_dma *out)
{
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(mem->device.index, &guard);
    if (status)
        return status;
    struct trl_pages pages = trl_pages_of(mem->addr, mem->size, (uint64_t)getpagesize());
    struct trl_dma dma = {.method = way == PEER_MEMORY ? "peer-memory" : "dma-buf",
                          .dmabuf_fd = -1,
                          .addr = pages.addr,
                          .iova = (uintptr_t)pages.addr,
                          .size = pages.size};
    if (way == PEER_MEMORY)
        status = check_rdma_capable(mem->addr);
    else
        status = export_dma_buf(guard.gpu, way == DMA_BUF ? 0 : CU_DMA_BUF_OVER_PCIE, &dma);
    if (!status)
        *out = dma;
    trl_gpu_leave(&guard);
    return status;
}

int trl_cuda_dma(const struct trl_mem *mem, unsigned attempt, struct trl_dma *dma)
{
    return attempt > 1 ? TRL_EAGAIN : open_way(mem, attempt ? PEER_MEMORY : DMA_BUF, dma);
}

int trl_cuda_dma_pcie(const struct trl_mem *mem, struct trl_dma *dma)
{
    const struct trl_gpu *gpu = NULL;
    int status = trl_gpu_get(mem->device.index, &gpu);
    if (status)
        return status;
    return trl_gpu_is_coherent(gpu->device) ? open_way(mem, DMA_BUF_OVER_PCIE, dma) : TRL_EAGAIN;
}

bool trl_cuda_needs_flush(const struct trl_mem *mem)
{
    const struct trl_gpu *gpu = NULL;
    return trl_gpu_get(mem->device.index, &gpu) || trl_gpu_needs_flush(gpu->device);
}
