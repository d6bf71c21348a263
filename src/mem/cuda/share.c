/* SPDX-License-Identifier: Apache-2.0 */
/* GPU memory between processes: an IPC handle for cudaMalloc's, descriptors for VMM memory. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "mem/cuda/gpu.h"
#include "mem/topology/tree.h"

#define SEGMENT_MAX (UINT64_C(1) << 40)

/* The blob. A share with descriptors has one size for each, and a share without has the handle. */
struct description {
    uint64_t offset; /* of the shared bytes in the allocation, or in the first segment */
    char pci[32];    /* of the GPU that holds them */
    union {
        struct cu_ipc_handle handle;
        uint64_t sizes[TRL_SHARE_FDS];
    };
};

_Static_assert(sizeof(struct description) <= sizeof(((struct trl_share *)0)->blob), "it must fit");

/* A peer's memory, mapped here. */
struct import {
    struct trl_list entry; /* only an IPC handle's import is listed */
    struct cu_ipc_handle handle;
    char pci[32];
    unsigned index, users;
    char *base;
    size_t size;
    size_t reserved; /* the address range under VMM segments */
};

/* A handle may be open only once in a context, however many regions and nodes use it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct trl_list imports = {&imports, &imports};

static uint32_t description_size(unsigned fd_count)
{
    return (uint32_t)(offsetof(struct description, sizes) +
                      (fd_count ? fd_count * sizeof(uint64_t) : sizeof(struct cu_ipc_handle)));
}

static int export_handle(const struct trl_mem *mem, struct description *description)
{
    char *base = NULL;
    size_t size = 0;
    int result = trl_cu.cuMemGetAddressRange(&base, &size, mem->addr);
    if (!result)
        result = trl_cu.cuIpcGetMemHandle(&description->handle, base);
    if (result)
        return trl_fail(TRL_ENOTSUP, "CUDA IPC cannot share this memory: %s",
                        trl_cuda_text(result));
    description->offset = (uint64_t)(mem->addr - base);
    return TRL_OK;
}

static int export_segment(char *addr, char **base, size_t *size, int *fd)
{
    uint64_t handle = 0;
    int result = trl_cu.cuMemGetAddressRange(base, size, addr);
    if (!result)
        result = trl_cu.cuMemRetainAllocationHandle(&handle, addr);
    if (!result) {
        result = trl_cu.cuMemExportToShareableHandle(fd, handle, CU_HANDLE_FD, 0);
        trl_cu.cuMemRelease(handle);
    }
    if (result)
        return trl_fail(TRL_ENOTSUP,
                        "cannot export this VMM memory: %s; create it with "
                        "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
                        trl_cuda_text(result));
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return TRL_OK;
}

static int export_segments(const struct trl_mem *mem, struct description *description,
                           struct trl_share *share)
{
    for (char *at = mem->addr; at < mem->addr + mem->size;) {
        if (share->fd_count == TRL_SHARE_FDS)
            return trl_fail(
                TRL_ENOTSUP,
                "cannot share VMM memory of more than %d segments; register it in parts",
                TRL_SHARE_FDS);
        char *base = NULL;
        size_t size = 0;
        int status = export_segment(at, &base, &size, &share->fds[share->fd_count]);
        if (status)
            return status;
        if (!share->fd_count)
            description->offset = (uint64_t)(at - base);
        description->sizes[share->fd_count++] = size;
        at = base + size;
    }
    return TRL_OK;
}

int trl_cuda_share(const struct trl_mem *mem, struct trl_share *share)
{
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(mem->device.index, &guard);
    if (status)
        return status;
    struct description description = {.sizes = {0}};
    share->fd_count = 0;
    trl_cu.cuDeviceGetPCIBusId(description.pci, sizeof(description.pci), guard.gpu->device);
    enum trl_cuda_origin origin = trl_cuda_origin_of(mem->addr);
    if (origin == TRL_CUDA_PLAIN)
        status = export_handle(mem, &description);
    else if (origin == TRL_CUDA_VMM)
        status = export_segments(mem, &description, share);
    else
        status = trl_fail(TRL_ENOTSUP, "other processes cannot map %s memory; use cudaMalloc",
                          origin == TRL_CUDA_POOL ? "stream-ordered pool" : "managed");
    trl_gpu_leave(&guard);
    if (status) {
        while (share->fd_count)
            close(share->fds[--share->fd_count]);
        return status;
    }
    share->kind = TRL_MEM_CUDA;
    share->size = mem->size;
    share->blob_size = description_size(share->fd_count);
    memcpy(share->blob, &description, share->blob_size);
    return TRL_OK;
}

static void release(struct import *import)
{
    if (--import->users)
        return;
    if (import->reserved) {
        if (import->size)
            trl_cu.cuMemUnmap(import->base, import->size);
        trl_cu.cuMemAddressFree(import->base, import->reserved);
    } else if (import->base) {
        trl_cu.cuIpcCloseMemHandle(import->base);
    }
    trl_list_remove(&import->entry);
    free(import);
}

static int open_handle(struct import *import, const struct cu_ipc_handle *handle)
{
    char *base = NULL, *start = NULL;
    size_t size = 0;
    int result = trl_cu.cuIpcOpenMemHandle(&base, *handle, CU_IPC_ENABLE_PEER_ACCESS);
    if (result)
        return result;
    import->base = base;
    result = trl_cu.cuMemGetAddressRange(&start, &size, base);
    if (result)
        return result;
    import->size = size - (size_t)(base - start);
    import->handle = *handle;
    trl_list_append(&imports, &import->entry);
    return CU_OK;
}

static int allow_reading(const struct import *import, unsigned index)
{
    struct cu_access access = {CU_LOCATION_DEVICE, (int)index, CU_ACCESS_READ};
    return trl_cu.cuMemSetAccess(import->base, import->size, &access, 1);
}

static int map_segments(struct import *import, const struct trl_share *share, const uint64_t *sizes)
{
    size_t total = 0;
    for (unsigned i = 0; i < share->fd_count; i++) {
        if (!sizes[i] || sizes[i] > SEGMENT_MAX)
            return CU_INVALID_VALUE;
        total += sizes[i];
    }
    char *base = NULL;
    int result = trl_cu.cuMemAddressReserve(&base, total, 0, NULL, 0);
    if (result)
        return result;
    import->base = base;
    import->reserved = total;
    for (unsigned i = 0; i < share->fd_count; i++) {
        uint64_t handle = 0;
        result = trl_cu.cuMemImportFromShareableHandle(&handle, share->fds[i], CU_HANDLE_FD);
        if (result)
            return result;
        /* This refuses a size that the segment does not have. The mapping keeps it alive. */
        result = trl_cu.cuMemMap(base + import->size, sizes[i], 0, handle, 0);
        trl_cu.cuMemRelease(handle);
        if (result)
            return result;
        import->size += sizes[i];
    }
    return allow_reading(import, import->index);
}

static int fail_mapping(unsigned index, int result)
{
    return trl_fail(TRL_ENOTSUP,
                    "cuda:%u cannot map the peer's memory: %s; that takes another process, on "
                    "the same GPU or one with peer access",
                    index, trl_cuda_text(result));
}

/* The driver allows reads across host bridges, but many CPUs serve them slowly. NCCL makes none
 * either. */
static int check_distance(const struct trl_gpu *gpu, unsigned index, const char *pci)
{
    int owner = 0;
    if (!gpu->far_peers || trl_cu.cuDeviceGetByPCIBusId(&owner, pci) || owner >= TRL_GPUS_MAX ||
        !(gpu->far_peers & trl_bit((unsigned)owner)))
        return TRL_OK;
    return trl_fail(TRL_ENOTSUP,
                    "cuda:%u and the peer's GPU, cuda:%d, share no NVLink or PCI host bridge",
                    index, owner);
}

static int acquire(const struct trl_share *share, const struct description *description,
                   unsigned index, struct import **out)
{
    trl_list_each (known, &imports, struct import, entry) {
        if (!share->fd_count && known->index == index &&
            !memcmp(&known->handle, &description->handle, sizeof(known->handle))) {
            known->users++;
            *out = known;
            return TRL_OK;
        }
    }
    struct import *import = malloc(sizeof(*import));
    if (!import)
        return trl_fail_memory();
    *import = (struct import){.index = index, .users = 1};
    memcpy(import->pci, description->pci, sizeof(import->pci));
    trl_list_init(&import->entry);
    int result = share->fd_count ? map_segments(import, share, description->sizes)
                                 : open_handle(import, &description->handle);
    if (result) {
        release(import);
        return fail_mapping(index, result);
    }
    *out = import;
    return TRL_OK;
}

int trl_cuda_attach(const struct trl_share *share, unsigned index, struct trl_mem *mem)
{
    if (share->kind != TRL_MEM_CUDA || share->fd_count > TRL_SHARE_FDS ||
        share->blob_size != description_size(share->fd_count))
        return trl_fail(TRL_ENOTSUP, "the peer's description of its memory is malformed");
    struct description description = {.sizes = {0}};
    memcpy(&description, share->blob, share->blob_size);
    description.pci[sizeof(description.pci) - 1] = '\0';
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(index, &guard);
    if (status)
        return status;

    struct import *import = NULL;
    pthread_mutex_lock(&lock);
    status = check_distance(guard.gpu, index, description.pci);
    if (!status)
        status = acquire(share, &description, index, &import);
    if (!status && !trl_within(description.offset, share->size, import->size)) {
        release(import);
        status = trl_fail(TRL_ENOTSUP, "the peer's GPU memory is smaller than it claims");
    }
    pthread_mutex_unlock(&lock);
    trl_gpu_leave(&guard);
    if (status)
        return status;
    *mem = trl_cuda_mem(index, import->base + description.offset, share->size);
    mem->read_only = true;
    mem->priv = import;
    return TRL_OK;
}

/* A mapping of VMM memory is the whole process's, so a further GPU needs only access to it. */
int trl_cuda_reattach(const struct trl_mem *attached, unsigned index, struct trl_mem *mem)
{
    struct import *import = attached->priv;
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(index, &guard);
    if (status)
        return status;
    pthread_mutex_lock(&lock);
    status = check_distance(guard.gpu, index, import->pci);
    int result = status ? CU_OK : allow_reading(import, index);
    if (result)
        status = fail_mapping(index, result);
    if (!status) {
        import->users++;
        *mem = *attached;
        mem->device.index = (uint16_t)index;
    }
    pthread_mutex_unlock(&lock);
    trl_gpu_leave(&guard);
    return status;
}

void trl_cuda_detach(struct trl_mem *mem)
{
    struct trl_gpu_guard guard;
    if (trl_gpu_enter(mem->device.index, &guard))
        return;
    pthread_mutex_lock(&lock);
    release(mem->priv);
    pthread_mutex_unlock(&lock);
    trl_gpu_leave(&guard);
}
