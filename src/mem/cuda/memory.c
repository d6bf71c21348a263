/* SPDX-License-Identifier: Apache-2.0 */
/* The CUDA kind: recognising, allocating and pinning memory. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/list.h"
#include "base/log.h"
#include "mem/cuda/gpu.h"

/* The GPU that owns an address, or -1. Pinned host memory has none. Needs no context. */
static int owner_of(const char *addr)
{
    unsigned type = 0, managed = 0;
    int ordinal = -1;
    int attributes[] = {CU_POINTER_MEMORY_TYPE, CU_POINTER_IS_MANAGED, CU_POINTER_ORDINAL};
    void *values[] = {&type, &managed, &ordinal};
    if (trl_cu.cuPointerGetAttributes(TRL_COUNT(values), attributes, values, addr))
        return -1;
    return type == CU_MEMORY_DEVICE || managed ? ordinal : -1;
}

uint64_t trl_cuda_pointer_attribute(const char *addr, enum cu_pointer_attribute attribute)
{
    uint64_t value = 0;
    return trl_cu.cuPointerGetAttribute(&value, (int)attribute, addr) ? 0 : value;
}

enum trl_cuda_origin trl_cuda_origin_of(char *addr)
{
    if (trl_cuda_pointer_attribute(addr, CU_POINTER_IS_MANAGED))
        return TRL_CUDA_MANAGED;
    if (trl_cuda_pointer_attribute(addr, CU_POINTER_POOL))
        return TRL_CUDA_POOL;
    uint64_t handle = 0;
    if (trl_cu.cuMemRetainAllocationHandle(&handle, addr))
        return TRL_CUDA_PLAIN;
    trl_cu.cuMemRelease(handle);
    return TRL_CUDA_VMM;
}

/* A kernel that strays ends every user of the context, so all of the range is checked. */
static int check_range(struct trl_mem *mem)
{
    bool vmm = trl_cuda_origin_of(mem->addr) == TRL_CUDA_VMM;
    char *at = mem->addr;
    do {
        if ((at != mem->addr && !vmm) || owner_of(at) != mem->device.index)
            return trl_fail(TRL_EFAULT,
                            "only %td of the %" PRIu64 " bytes at %p are allocated on cuda:%u; "
                            "check the address and the size",
                            at - mem->addr, mem->size, (void *)mem->addr, mem->device.index);
        char *base = NULL;
        size_t size = 0;
        uint64_t access =
            vmm ? trl_cuda_pointer_attribute(at, CU_POINTER_ACCESS) : CU_ACCESS_READ_WRITE;
        if (!access || !trl_cuda_pointer_attribute(at, CU_POINTER_ON_DEVICE) ||
            trl_cu.cuMemGetAddressRange(&base, &size, at) || base + size <= at)
            return trl_fail(TRL_EFAULT, "the primary context of cuda:%u cannot reach %p; %s",
                            mem->device.index, (void *)at,
                            vmm ? "call cuMemSetAccess first" : "allocate it in that context");
        mem->read_only |= access == CU_ACCESS_READ;
        at = base + size;
    } while (at < mem->addr + mem->size);
    return TRL_OK;
}

static bool set_context_flag(unsigned flag)
{
    unsigned flags = 0;
    if (trl_cu.cuCtxGetFlags(&flags))
        return false;
    return flags & flag || (trl_cu.cuCtxSetFlags && !trl_cu.cuCtxSetFlags(flags | flag));
}

/* Otherwise cudaMemcpy may return before a NIC, or a copy on another stream, would see its bytes.
 * VMM memory has no such attribute of its own, so there the whole context gets it. */
static void make_copies_synchronous(const struct trl_mem *mem)
{
    static atomic_bool warned;
    if (trl_cu.cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_SYNC_MEMOPS, mem->addr) &&
        !set_context_flag(CU_CONTEXT_SYNC_MEMOPS) && !atomic_exchange(&warned, true))
        trl_log(TRL_LOG_WARN,
                "cudaMemcpy into VMM memory on cuda:%u may return before a transfer would see its "
                "bytes; install NVIDIA's driver 530 or later, or post with TRL_OP_AFTER_STREAM",
                mem->device.index);
}

static int cuda_identify(void *addr, uint64_t size, struct trl_mem *mem)
{
    int index = trl_cuda_present() ? owner_of(addr) : -1;
    if (index < 0)
        return TRL_EAGAIN;
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter((unsigned)index, &guard);
    if (status)
        return status;
    struct trl_mem found = trl_cuda_mem((unsigned)index, addr, size);
    status = check_range(&found);
    if (!status)
        make_copies_synchronous(&found);
    trl_gpu_leave(&guard);
    if (!status)
        *mem = found;
    return status;
}

static int cuda_alloc(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem)
{
    (void)numa_node;
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(index, &guard);
    if (status)
        return status;
    char *addr = NULL;
    int result = trl_cu.cuMemAlloc(&addr, size);
    if (!result) {
        *mem = trl_cuda_mem(index, addr, size);
        make_copies_synchronous(mem);
    }
    trl_gpu_leave(&guard);
    if (result == CU_OUT_OF_MEMORY)
        return trl_fail(TRL_ENOMEM,
                        "cuda:%u has no room for %" PRIu64 " bytes; nvidia-smi shows what uses it",
                        index, size);
    return trl_cuda_check(result, "cannot allocate GPU memory");
}

static void cuda_free(struct trl_mem *mem)
{
    struct trl_gpu_guard guard;
    if (trl_gpu_enter(mem->device.index, &guard))
        return;
    trl_cu.cuMemFree(mem->addr);
    trl_gpu_leave(&guard);
}

static int cuda_store(const struct trl_mem *mem, char *to, const void *from, uint64_t size)
{
    trl_assert_unlocked();
    if (!size)
        return TRL_OK;
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(mem->device.index, &guard);
    if (status)
        return status;
    void *stream = guard.gpu->streams[TRL_GPU_BLOCKING];
    int result = trl_cu.cuMemcpyAsync(to, from, size, stream);
    if (!result)
        result = trl_cu.cuStreamSynchronize(stream);
    trl_gpu_leave(&guard);
    return trl_cuda_check(result, "cannot copy between the host and the GPU");
}

/* The driver tells the direction from the addresses. */
static int cuda_load(const struct trl_mem *mem, void *to, const char *from, uint64_t size)
{
    return cuda_store(mem, to, from, size);
}

/* The driver pins a range once for all GPUs and keeps no count. */
struct pin {
    struct trl_list entry;
    char *addr;
    uint64_t size;
    unsigned users;
};

static pthread_mutex_t pins_lock = PTHREAD_MUTEX_INITIALIZER;
static struct trl_list pins = {&pins, &pins};

static struct pin *find_pin(const struct trl_mem *host)
{
    trl_list_each (pin, &pins, struct pin, entry)
        if (trl_covers(pin->addr, pin->size, host->addr, host->size))
            return pin;
    return NULL;
}

static int add_pin(const struct trl_mem *host)
{
    struct pin *pin = find_pin(host);
    if (pin) {
        pin->users++;
        return TRL_OK;
    }
    pin = malloc(sizeof(*pin));
    if (!pin)
        return trl_fail_memory();
    int result = trl_cu.cuMemHostRegister(host->addr, host->size, CU_HOST_PORTABLE_MAPPED);
    if (result) {
        free(pin);
        if (result == CU_ALREADY_PINNED) /* by the caller, who will undo it too */
            return TRL_OK;
        return trl_cuda_check(result, "cannot pin host memory for the GPU");
    }
    *pin = (struct pin){.addr = host->addr, .size = host->size, .users = 1};
    trl_list_append(&pins, &pin->entry);
    return TRL_OK;
}

static int cuda_pin(unsigned index, const struct trl_mem *host)
{
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(index, &guard);
    if (status)
        return status;
    if (trl_gpu_attribute(guard.gpu->device, CU_DEVICE_USES_HOST_POINTERS)) {
        pthread_mutex_lock(&pins_lock);
        status = add_pin(host);
        pthread_mutex_unlock(&pins_lock);
    } else {
        status = trl_fail(TRL_ENOTSUP, "cuda:%u cannot reach host memory by its address", index);
    }
    trl_gpu_leave(&guard);
    return status;
}

static void cuda_unpin(unsigned index, const struct trl_mem *host)
{
    pthread_mutex_lock(&pins_lock);
    struct pin *pin = find_pin(host);
    if (pin && !--pin->users) {
        struct trl_gpu_guard guard;
        if (!trl_gpu_enter(index, &guard)) {
            trl_cu.cuMemHostUnregister(pin->addr);
            trl_gpu_leave(&guard);
        }
        trl_list_remove(&pin->entry);
        free(pin);
    }
    pthread_mutex_unlock(&pins_lock);
}

const struct trl_mem_kind trl_mem_cuda = {
    .name = "cuda",
    .identify = cuda_identify,
    .alloc = cuda_alloc,
    .free = cuda_free,
    .store = cuda_store,
    .load = cuda_load,
    .dma = trl_cuda_dma,
    .dma_pcie = trl_cuda_dma_pcie,
    .needs_flush = trl_cuda_needs_flush,
    .share = trl_cuda_share,
    .attach = trl_cuda_attach,
    .reattach = trl_cuda_reattach,
    .detach = trl_cuda_detach,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .copy_engine_open = trl_cuda_copy_engine_open,
    .copy_engine_close = trl_cuda_copy_engine_close,
    .copy_start = trl_cuda_copy_start,
    .copy_test = trl_cuda_copy_test,
    .mark = trl_cuda_mark,
    .mark_test = trl_cuda_mark_test,
    .mark_free = trl_cuda_mark_free,
    .count = trl_cuda_start,
    .describe = trl_cuda_describe,
};
