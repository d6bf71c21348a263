/* SPDX-License-Identifier: Apache-2.0 */
/* GPUs: their contexts, their streams and the kernels. */
#include "mem/cuda/gpu.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/error.h"
#include "base/log.h"
#include "gather.ptx.h"
#include "mem/topology/tree.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct trl_gpu gpus[TRL_GPUS_MAX];
static atomic_bool ready[TRL_GPUS_MAX];

int trl_gpu_attribute(int device, enum cu_device_attribute attribute)
{
    int value = 0;
    return trl_cu.cuDeviceGetAttribute(&value, (int)attribute, device) ? 0 : value;
}

bool trl_gpu_is_coherent(int device)
{
    return trl_gpu_attribute(device, CU_DEVICE_HOST_ATOMICS) ||
           trl_gpu_attribute(device, CU_DEVICE_USES_HOST_PAGE_TABLES);
}

/* The driver's word is not enough. NCCL flushes before Hopper whatever it says. A coherent GPU
 * claims full ordering, though a NIC's bytes and their notification may take different links. */
bool trl_gpu_needs_flush(int device)
{
    return trl_gpu_attribute(device, CU_DEVICE_MAJOR) < 9 || trl_gpu_is_coherent(device) ||
           trl_gpu_attribute(device, CU_DEVICE_RDMA_ORDERING) < CU_ORDERED_FOR_OWNER;
}

static int find_device(unsigned index, int *device)
{
    int count = trl_cuda_start();
    if (count < 0)
        return count;
    if (index >= (unsigned)count)
        return trl_fail(TRL_ENOTSUP,
                        "there is no cuda:%u: the last GPU that this process sees is cuda:%d; "
                        "check CUDA_VISIBLE_DEVICES",
                        index, count - 1);
    return trl_cuda_check(trl_cu.cuDeviceGet(device, (int)index), "cannot find the GPU");
}

static int push_context(const struct trl_gpu *gpu, struct trl_gpu_guard *guard)
{
    int result = trl_cu.cuCtxPushCurrent(gpu->context);
    if (result)
        return trl_cuda_check(result, "cannot use the GPU");
    /* Otherwise a mere event query here ruins a graph that any thread is capturing. */
    *guard = (struct trl_gpu_guard){gpu, CU_CAPTURE_RELAXED};
    trl_cu.cuThreadExchangeStreamCaptureMode(&guard->capture_mode);
    return TRL_OK;
}

void trl_gpu_leave(struct trl_gpu_guard *guard)
{
    void *context = NULL;
    trl_cu.cuThreadExchangeStreamCaptureMode(&guard->capture_mode);
    trl_cu.cuCtxPopCurrent(&context);
}

/* The highest priority lets a copy take the next free multiprocessor from a running kernel. */
static int create_streams(struct trl_gpu *gpu)
{
    int least = 0, greatest = 0;
    int result = trl_cu.cuCtxGetStreamPriorityRange(&least, &greatest);
    for (int i = 0; !result && i < TRL_GPU_STREAMS; i++)
        if (!gpu->streams[i])
            result = trl_cu.cuStreamCreateWithPriority(&gpu->streams[i], CU_STREAM_NON_BLOCKING,
                                                       greatest);
    return trl_cuda_check(result, "cannot create a CUDA stream");
}

static void load_kernels(struct trl_gpu *gpu, unsigned index)
{
    void *module = NULL, *gather = NULL, *digest = NULL;
    int result = trl_cu.cuModuleLoadData(&module, gather_ptx);
    if (!result)
        result = trl_cu.cuModuleGetFunction(&gather, module, "trl_gather");
    if (!result)
        result = trl_cu.cuModuleGetFunction(&digest, module, "trl_digest");
    if (result) {
        trl_log(TRL_LOG_WARN,
                "cuda:%u copies block lists one block at a time and makes no checksums, since its "
                "kernels did not load: %s; " TRL_KERNEL_CURE,
                index, trl_cuda_text(result));
        return;
    }
    gpu->gather = gather;
    gpu->digest = digest;
}

/* The branch of the GPU's PCI host bridge, or -1. */
static int host_bridge_of(const struct trl_topology *topology, int device)
{
    char bus[32] = "";
    int at =
        trl_cu.cuDeviceGetPCIBusId(bus, sizeof(bus), device) ? -1 : trl_tree_find(topology, bus);
    while (at >= 0 && *topology->branches[at].pci)
        at = topology->branches[at].parent;
    return at;
}

/* Only NVLink carries atomics between GPUs. What the driver or the tree does not tell is near. */
static uint64_t find_far_peers(int device)
{
    struct trl_topology *topology = NULL;
    uint64_t far = 0;
    int count = 0;
    trl_cu.cuDeviceGetCount(&count);
    for (int other = 0; other < count && other < TRL_GPUS_MAX; other++) {
        int atomics = 0;
        if (other == device ||
            trl_cu.cuDeviceGetP2PAttribute(&atomics, CU_PEER_ATOMICS, device, other) || atomics)
            continue;
        if (!topology && trl_topology_open(NULL, &topology))
            break;
        int ours = host_bridge_of(topology, device), theirs = host_bridge_of(topology, other);
        if (ours >= 0 && theirs >= 0 && ours != theirs)
            far |= trl_bit((unsigned)other);
    }
    trl_topology_close(topology);
    return far;
}

/* After a failure, another call carries on from where this one stopped. */
static int open_gpu(struct trl_gpu *gpu, unsigned index, int device)
{
    gpu->device = device;
    gpu->far_peers = find_far_peers(device);
    /* It has been run only on Hopper, and vLLM's users report hangs with it on Blackwell. */
    gpu->batches_copies =
        trl_cu.cuMemcpyBatchAsync && trl_gpu_attribute(device, CU_DEVICE_MAJOR) == 9;
    int result = gpu->context ? CU_OK : trl_cu.cuDevicePrimaryCtxRetain(&gpu->context, device);
    if (result)
        return trl_cuda_check(result, "cannot open the GPU");
    struct trl_gpu_guard guard;
    int status = push_context(gpu, &guard);
    if (status)
        return status;
    status = create_streams(gpu);
    if (!status)
        load_kernels(gpu, index);
    trl_gpu_leave(&guard);
    return status;
}

int trl_gpu_get(unsigned index, const struct trl_gpu **gpu)
{
    if (trl_unlikely(index >= TRL_GPUS_MAX || !atomic_load(&ready[index]))) {
        int device = 0, status = find_device(index, &device);
        if (status)
            return status;
        if (index >= TRL_GPUS_MAX)
            return trl_fail(TRL_ELIMIT, "only the first %d GPUs can be used", TRL_GPUS_MAX);
        pthread_mutex_lock(&lock);
        if (!atomic_load(&ready[index])) {
            status = open_gpu(&gpus[index], index, device);
            atomic_store(&ready[index], !status);
        }
        pthread_mutex_unlock(&lock);
        if (status)
            return status;
    }
    *gpu = &gpus[index];
    return TRL_OK;
}

int trl_gpu_enter(unsigned index, struct trl_gpu_guard *guard)
{
    const struct trl_gpu *gpu = NULL;
    int status = trl_gpu_get(index, &gpu);
    return status ? status : push_context(gpu, guard);
}

/* Makes no context, which would cost hundreds of megabytes on each GPU. */
int trl_cuda_describe(unsigned index, struct trl_device_info *info)
{
    int device = 0, status = find_device(index, &device);
    if (status)
        return status;
    char model[sizeof(info->model)] = "", bus[32] = "";
    size_t memory = 0;
    int result = trl_cu.cuDeviceGetName(model, sizeof(model), device);
    if (!result)
        result = trl_cu.cuDeviceGetPCIBusId(bus, sizeof(bus), device);
    if (!result)
        result = trl_cu.cuDeviceTotalMem(&memory, device);
    if (result)
        return trl_cuda_check(result, "cannot describe the GPU");

    const char *rdma = "no GPUDirect RDMA";
    if (trl_gpu_attribute(device, CU_DEVICE_DMA_BUF))
        rdma = "GPUDirect RDMA by dma-buf";
    else if (trl_gpu_attribute(device, CU_DEVICE_RDMA))
        rdma = "GPUDirect RDMA by nvidia-peermem only";
    info->memory = memory;
    snprintf(info->device, sizeof(info->device), "cuda:%u", index);
    trl_text_copy(info->model, sizeof(info->model), model, sizeof(model));
    snprintf(info->pci, sizeof(info->pci), "%s", bus);
    snprintf(info->detail, sizeof(info->detail), "PCI %s, compute %d.%d, %s, RDMA writes need %s",
             bus, trl_gpu_attribute(device, CU_DEVICE_MAJOR),
             trl_gpu_attribute(device, CU_DEVICE_MINOR), rdma,
             trl_gpu_needs_flush(device) ? "a flush" : "no flush");
    return TRL_OK;
}
