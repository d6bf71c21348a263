/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The part of the CUDA driver's ABI that the library uses, declared here so that building needs no
 * toolkit. Handles and device addresses are plain pointers, which the ABI passes alike.
 */
#pragma once

#include "base/util.h"

enum cu_result {
    CU_OK = 0,
    CU_INVALID_VALUE = 1,
    CU_OUT_OF_MEMORY = 2,
    CU_NOT_INITIALIZED = 3,
    CU_STUB_LIBRARY = 34,
    CU_NO_DEVICE = 100,
    CU_NOT_READY = 600,
    CU_ALREADY_PINNED = 712,
    CU_DRIVER_MISMATCH = 803,
};

enum cu_device_attribute {
    CU_DEVICE_MAJOR = 75,
    CU_DEVICE_MINOR = 76,
    CU_DEVICE_HOST_ATOMICS = 86,
    CU_DEVICE_USES_HOST_POINTERS = 91,
    CU_DEVICE_USES_HOST_PAGE_TABLES = 100,
    CU_DEVICE_RDMA = 116,
    CU_DEVICE_RDMA_ORDERING = 118,
    CU_DEVICE_DMA_BUF = 124,
};

enum cu_pointer_attribute {
    CU_POINTER_MEMORY_TYPE = 2,
    CU_POINTER_ON_DEVICE = 3,
    CU_POINTER_SYNC_MEMOPS = 6,
    CU_POINTER_IS_MANAGED = 8,
    CU_POINTER_ORDINAL = 9,
    CU_POINTER_IS_RDMA_CAPABLE = 15,
    CU_POINTER_ACCESS = 16,
    CU_POINTER_POOL = 17,
};

#define CU_ACCESS_READ 1U
#define CU_ACCESS_READ_WRITE 3U
#define CU_CAPTURE_RELAXED 2
#define CU_CONTEXT_SYNC_MEMOPS 0x80U
#define CU_COPY_IN_STREAM_ORDER 1
#define CU_DMA_BUF_OVER_PCIE 1U
#define CU_EVENT_NO_TIMING 2U
#define CU_HANDLE_DMA_BUF 1
#define CU_HANDLE_FD 1
#define CU_HOST_PORTABLE_MAPPED 3U
#define CU_IPC_ENABLE_PEER_ACCESS 1U
#define CU_LOCATION_DEVICE 1
#define CU_MEMORY_DEVICE 2U
#define CU_ORDERED_FOR_OWNER 100
#define CU_PEER_ATOMICS 3
#define CU_STREAM_NON_BLOCKING 1U
#define CU_STREAM_PER_THREAD 2U /* the highest handle that names a default stream */

struct cu_ipc_handle {
    char bytes[64];
};

struct cu_access {
    int location_type, device;
    unsigned flags;
};

struct cu_copy_attributes {
    int source_order;
    int source_hint[2], target_hint[2];
    unsigned flags;
};

#define TRL_CUDA_CALLS(X)                                                                          \
    X(cuInit, , unsigned flags)                                                                    \
    X(cuGetErrorString, , int result, const char **text)                                           \
    X(cuDeviceGetCount, , int *count)                                                              \
    X(cuDeviceGet, , int *device, int index)                                                       \
    X(cuDeviceGetAttribute, , int *value, int attribute, int device)                               \
    X(cuDeviceGetP2PAttribute, , int *value, int attribute, int from, int to)                      \
    X(cuDeviceGetByPCIBusId, , int *device, const char *text)                                      \
    X(cuDeviceGetName, , char *name, int capacity, int device)                                     \
    X(cuDeviceGetPCIBusId, , char *text, int capacity, int device)                                 \
    X(cuDeviceTotalMem, _v2, size_t *size, int device)                                             \
    X(cuDevicePrimaryCtxRetain, , void **context, int device)                                      \
    X(cuDevicePrimaryCtxRelease, _v2, int device)                                                  \
    X(cuDevicePrimaryCtxGetState, , int device, unsigned *flags, int *active)                      \
    X(cuCtxPushCurrent, _v2, void *context)                                                        \
    X(cuCtxPopCurrent, _v2, void **context)                                                        \
    X(cuCtxGetFlags, , unsigned *flags)                                                            \
    X(cuCtxGetStreamPriorityRange, , int *least, int *greatest)                                    \
    X(cuThreadExchangeStreamCaptureMode, , int *mode)                                              \
    X(cuPointerGetAttribute, , void *value, int attribute, const void *addr)                       \
    X(cuPointerGetAttributes, , unsigned count, int *attributes, void **values, const void *addr)  \
    X(cuPointerSetAttribute, , const void *value, int attribute, const void *addr)                 \
    X(cuMemGetAddressRange, _v2, char **base, size_t *size, const void *addr)                      \
    X(cuMemAlloc, _v2, char **addr, size_t size)                                                   \
    X(cuMemFree, _v2, void *addr)                                                                  \
    X(cuMemHostAlloc, , void **addr, size_t size, unsigned flags)                                  \
    X(cuMemFreeHost, , void *addr)                                                                 \
    X(cuMemHostRegister, _v2, void *addr, size_t size, unsigned flags)                             \
    X(cuMemHostUnregister, , void *addr)                                                           \
    X(cuMemcpyAsync, , void *to, const void *from, size_t size, void *stream)                      \
    X(cuIpcGetMemHandle, , struct cu_ipc_handle *handle, void *addr)                               \
    X(cuIpcOpenMemHandle, _v2, char **addr, struct cu_ipc_handle handle, unsigned flags)           \
    X(cuIpcCloseMemHandle, , void *addr)                                                           \
    X(cuMemRetainAllocationHandle, , uint64_t *handle, void *addr)                                 \
    X(cuMemRelease, , uint64_t handle)                                                             \
    X(cuMemExportToShareableHandle, , int *fd, uint64_t handle, int type, uint64_t flags)          \
    X(cuMemImportFromShareableHandle, , uint64_t *handle, intptr_t fd, int type)                   \
    X(cuMemAddressReserve, , char **addr, size_t size, size_t align, void *hint, uint64_t flags)   \
    X(cuMemAddressFree, , void *addr, size_t size)                                                 \
    X(cuMemMap, , void *addr, size_t size, size_t offset, uint64_t handle, uint64_t flags)         \
    X(cuMemUnmap, , void *addr, size_t size)                                                       \
    X(cuMemSetAccess, , void *addr, size_t size, const struct cu_access *access, size_t count)     \
    X(cuStreamCreateWithPriority, , void **stream, unsigned flags, int priority)                   \
    X(cuStreamGetCtx, , void *stream, void **context)                                              \
    X(cuStreamIsCapturing, , void *stream, int *status)                                            \
    X(cuStreamSynchronize, , void *stream)                                                         \
    X(cuEventCreate, , void **event, unsigned flags)                                               \
    X(cuEventDestroy, _v2, void *event)                                                            \
    X(cuEventRecord, , void *event, void *stream)                                                  \
    X(cuEventQuery, , void *event)                                                                 \
    X(cuEventSynchronize, , void *event)                                                           \
    X(cuModuleLoadData, , void **module, const void *image)                                        \
    X(cuModuleGetFunction, , void **function, void *module, const char *name)                      \
    X(cuLaunchKernel, , void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,         \
      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size, void *stream,    \
      void **arguments, void **extra)

struct trl_cuda_driver {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `name` */
#define TRL_CUDA_DECLARE(name, version, ...) int (*name)(__VA_ARGS__);
    TRL_CUDA_CALLS(TRL_CUDA_DECLARE)
    /* NULL before CUDA 11.7. */
    int (*cuMemGetHandleForAddressRange)(int *fd, void *addr, size_t size, int type,
                                         uint64_t flags);
    /* NULL before CUDA 12.1. */
    int (*cuCtxSetFlags)(unsigned flags);
    /* NULL before CUDA 12.8. CUDA 13 keeps this form under the plain name. */
    int (*cuMemcpyBatchAsync)(char **to, char **from, size_t *sizes, size_t count,
                              struct cu_copy_attributes *attributes, size_t *firsts,
                              size_t attribute_count, size_t *failed, void *stream);
};

/* Usable once either of the next two functions has succeeded. */
extern struct trl_cuda_driver trl_cu;

/* Whether the process has loaded the driver already. It may not have been initialised. */
bool trl_cuda_present(void);
/* Loads and initialises the driver, and returns the number of GPUs: at least one. */
int trl_cuda_start(void);

const char *trl_cuda_text(int result);
/* TRL_OK for CU_OK; else fails with "<what>: <the driver's reason>". */
int trl_cuda_check(int result, const char *what);
