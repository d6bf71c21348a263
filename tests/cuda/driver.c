/* SPDX-License-Identifier: Apache-2.0 */
/* GPU memory is a file that is mapped twice: once where it faults, and once for copies and NICs. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mem/emulated.h"
#include "stand_in.h"

#define GPUS 2
#define ILLEGAL_ADDRESS 700

#define DECLARE(name, version, ...) int name##version(__VA_ARGS__);
TRL_CUDA_CALLS(DECLARE)

struct stand_in stand_in = {
    .attributes = {[CU_DEVICE_MAJOR] = 9,
                   [CU_DEVICE_USES_HOST_POINTERS] = 1,
                   [CU_DEVICE_RDMA] = 1,
                   [CU_DEVICE_RDMA_ORDERING] = CU_ORDERED_FOR_OWNER,
                   [CU_DEVICE_DMA_BUF] = 1},
    .pci = {"0000:01:00.0", "0000:02:00.0"},
    .nvlink = true,
};

static struct mapping {
    char *addr, *alias;
    size_t size; /* 0 if the entry is free */
    int fd, device;
    unsigned readers; /* bit n: GPU n may reach it */
    bool vmm, imported;
} mappings[64];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* A context is the address of its GPU's number. */
static int contexts[GPUS] = {0, 1};
static _Thread_local int *stack[8];
static _Thread_local unsigned depth;

static struct mapping *find(const void *addr)
{
    struct mapping *found = NULL;
    pthread_mutex_lock(&lock);
    for (struct mapping *it = mappings; it < mappings + TRL_COUNT(mappings); it++)
        if ((uintptr_t)addr - (uintptr_t)it->addr < it->size)
            found = it;
    pthread_mutex_unlock(&lock);
    return found;
}

static int add(struct mapping value)
{
    value.alias = mmap(NULL, value.size, PROT_READ | PROT_WRITE, MAP_SHARED, value.fd, 0);
    pthread_mutex_lock(&lock);
    struct mapping *it = mappings;
    while (it->size)
        if (++it == mappings + TRL_COUNT(mappings))
            abort();
    *it = value;
    pthread_mutex_unlock(&lock);
    return CU_OK;
}

static char *reserve(size_t size)
{
    return mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static char *allocate(int device, size_t size, bool vmm)
{
    struct mapping value = {.addr = reserve(size),
                            .size = size,
                            .fd = memfd_create("stand-in-cuda", MFD_CLOEXEC),
                            .device = device,
                            .readers = 1U << device,
                            .vmm = vmm};
    if (ftruncate(value.fd, (off_t)size))
        abort();
    add(value);
    return value.addr;
}

char *stand_in_vmm(int device, size_t size)
{
    return allocate(device, size, true);
}

/* ---- Devices and contexts ------------------------------------------------------------------- */

/* With copies that end at once, these have nothing to do. */
#define SUCCEED(name, ...)                                                                         \
    int name(__VA_ARGS__)                                                                          \
    {                                                                                              \
        return CU_OK;                                                                              \
    }
SUCCEED(cuInit, unsigned flags)
SUCCEED(cuDeviceGetName, char *name, int capacity, int device)
SUCCEED(cuDeviceTotalMem_v2, size_t *size, int device)
SUCCEED(cuCtxGetStreamPriorityRange, int *least, int *greatest)
SUCCEED(cuThreadExchangeStreamCaptureMode, int *mode)
SUCCEED(cuMemHostRegister_v2, void *addr, size_t size, unsigned flags)
SUCCEED(cuMemHostUnregister, void *addr)
SUCCEED(cuMemRelease, uint64_t handle)
SUCCEED(cuStreamCreateWithPriority, void **stream, unsigned flags, int priority)
SUCCEED(cuStreamSynchronize, void *stream)

/* An event is the number of queries that will still find it pending. */
int cuEventCreate(void **event, unsigned flags)
{
    *event = calloc(1, sizeof(unsigned));
    return *event ? CU_OK : CU_INVALID_VALUE;
}

int cuEventDestroy_v2(void *event)
{
    free(event);
    return CU_OK;
}

int cuEventRecord(void *event, void *stream)
{
    *(unsigned *)event = stand_in.pending_queries;
    return CU_OK;
}

int cuEventQuery(void *event)
{
    unsigned *left = event;
    if (!*left)
        return CU_OK;
    --*left;
    return CU_NOT_READY;
}

int cuEventSynchronize(void *event)
{
    *(unsigned *)event = 0;
    return CU_OK;
}

int cuDeviceGetCount(int *count)
{
    *count = GPUS;
    return CU_OK;
}

int cuDeviceGet(int *device, int index)
{
    *device = index;
    return CU_OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    *value = stand_in.attributes[attribute];
    return CU_OK;
}

int cuDeviceGetP2PAttribute(int *value, int attribute, int from, int to)
{
    *value = stand_in.nvlink;
    return attribute == CU_PEER_ATOMICS ? CU_OK : CU_INVALID_VALUE;
}

int cuDeviceGetPCIBusId(char *text, int capacity, int device)
{
    snprintf(text, (size_t)capacity, "%s", stand_in.pci[device]);
    return CU_OK;
}

int cuDeviceGetByPCIBusId(int *device, const char *text)
{
    *device = !strcmp(text, stand_in.pci[1]);
    return strcmp(text, stand_in.pci[*device]) ? CU_INVALID_VALUE : CU_OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    *context = &contexts[device];
    return CU_OK;
}

int cuCtxPushCurrent_v2(void *context)
{
    stack[depth++] = context;
    return CU_OK;
}

int cuCtxPopCurrent_v2(void **context)
{
    *context = stack[--depth];
    return CU_OK;
}

int cuCtxGetFlags(unsigned *flags)
{
    *flags = stand_in.flags;
    return CU_OK;
}

int cuCtxSetFlags(unsigned flags)
{
    if (stand_in.fixed_flags)
        return CU_INVALID_VALUE;
    stand_in.flags = flags;
    return CU_OK;
}

/* ---- Memory --------------------------------------------------------------------------------- */

int cuPointerGetAttribute(void *value, int attribute, const void *addr)
{
    const struct mapping *it = find(addr);
    if (!it)
        return CU_INVALID_VALUE;
    const int values[CU_POINTER_POOL + 1] = {[CU_POINTER_MEMORY_TYPE] = CU_MEMORY_DEVICE,
                                             [CU_POINTER_ON_DEVICE] = 1,
                                             [CU_POINTER_ORDINAL] = it->device,
                                             [CU_POINTER_IS_RDMA_CAPABLE] = 1,
                                             [CU_POINTER_ACCESS] = CU_ACCESS_READ_WRITE};
    memcpy(value, &values[attribute], sizeof(int));
    return CU_OK;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, const void *addr)
{
    for (unsigned i = 0; i < count; i++)
        cuPointerGetAttribute(values[i], attributes[i], addr);
    return CU_OK;
}

int cuPointerSetAttribute(const void *value, int attribute, const void *addr)
{
    if (attribute != CU_POINTER_SYNC_MEMOPS || find(addr)->vmm)
        return CU_INVALID_VALUE;
    stand_in.synchronised++;
    return CU_OK;
}

int cuMemGetAddressRange_v2(char **base, size_t *size, const void *addr)
{
    *base = find(addr)->addr;
    *size = find(addr)->size;
    return CU_OK;
}

int cuMemAlloc_v2(char **addr, size_t size)
{
    *addr = allocate(*stack[depth - 1], size, false);
    return CU_OK;
}

int cuMemUnmap(void *addr, size_t size)
{
    struct mapping *it = find(addr);
    munmap(it->alias, it->size);
    if (!it->imported)
        close(it->fd);
    pthread_mutex_lock(&lock);
    it->size = 0;
    pthread_mutex_unlock(&lock);
    return CU_OK;
}

int cuMemAddressFree(void *addr, size_t size)
{
    return munmap(addr, size) ? CU_INVALID_VALUE : CU_OK;
}

int cuMemFree_v2(void *addr)
{
    size_t size = find(addr)->size;
    cuMemUnmap(addr, size);
    return cuMemAddressFree(addr, size);
}

int cuMemHostAlloc(void **addr, size_t size, unsigned flags)
{
    *addr = malloc(size);
    return *addr ? CU_OK : CU_OUT_OF_MEMORY;
}

int cuMemFreeHost(void *addr)
{
    free(addr);
    return CU_OK;
}

/* NULL if the current GPU may not reach it. */
static char *resolve(const char *addr)
{
    const struct mapping *it = find(addr);
    if (!it)
        return (char *)addr;
    return it->readers & 1U << *stack[depth - 1] ? it->alias + (addr - it->addr) : NULL;
}

int cuMemcpyAsync(void *to, const void *from, size_t size, void *stream)
{
    to = resolve(to);
    from = resolve(from);
    if (!to || !from)
        return ILLEGAL_ADDRESS;
    memcpy(to, from, size);
    return CU_OK;
}

int cuMemcpyBatchAsync(char **to, char **from, size_t *sizes, size_t count,
                       struct cu_copy_attributes *attributes, size_t *firsts,
                       size_t attribute_count, size_t *failed, void *stream)
{
    int result =
        attribute_count == 1 && !*firsts && attributes->source_order ? CU_OK : CU_INVALID_VALUE;
    stand_in.batched += (unsigned)count;
    for (size_t i = 0; !result && i < count; i++)
        result = cuMemcpyAsync(to[i], from[i], sizes[i], stream);
    return result;
}

/* ---- Other processes, and NICs. A handle is a descriptor. ----------------------------------- */

int cuMemRetainAllocationHandle(uint64_t *handle, void *addr)
{
    *handle = (uint64_t)find(addr)->fd;
    return find(addr)->vmm ? CU_OK : CU_INVALID_VALUE;
}

int cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags)
{
    *fd = fcntl((int)handle, F_DUPFD_CLOEXEC, 0);
    return CU_OK;
}

int cuMemImportFromShareableHandle(uint64_t *handle, intptr_t fd, int type)
{
    *handle = (uint64_t)fd;
    return CU_OK;
}

int cuMemAddressReserve(char **addr, size_t size, size_t align, void *hint, uint64_t flags)
{
    *addr = reserve(size);
    return CU_OK;
}

int cuMemMap(void *addr, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
    return add((struct mapping){
        .addr = addr, .size = size, .fd = (int)handle, .vmm = true, .imported = true});
}

int cuMemSetAccess(void *addr, size_t size, const struct cu_access *access, size_t count)
{
    if (stand_in.no_peer_access && !access->device)
        return CU_INVALID_VALUE;
    find(addr)->readers |= 1U << access->device;
    return CU_OK;
}

int stand_in_export(const char *addr, size_t size)
{
    const struct mapping *it = find(addr);
    struct trl_emulated_export contents = {TRL_EMULATED_EXPORT,
                                           (uintptr_t)(it->alias + (addr - it->addr)), size};
    int fd = memfd_create("stand-in-dma-buf", MFD_CLOEXEC);
    return write(fd, &contents, sizeof(contents)) < 0 ? -1 : fd;
}

int cuMemGetHandleForAddressRange(int *fd, void *addr, size_t size, int type, uint64_t flags)
{
    if (flags && !stand_in.attributes[CU_DEVICE_HOST_ATOMICS])
        return CU_INVALID_VALUE;
    stand_in.exports[flags]++;
    *fd = stand_in_export(addr, size);
    return *fd < 0 ? CU_OUT_OF_MEMORY : CU_OK;
}
