/* SPDX-License-Identifier: Apache-2.0 */
/* The layouts of DLPack 1.x, and of the unversioned form before it. */
#ifndef TRL_PYTHON_DLPACK_H
#define TRL_PYTHON_DLPACK_H

#include <tensorrail/tensor.h>

#define DL_LEGACY "dltensor"
#define DL_VERSIONED "dltensor_versioned"

enum dl_device_type {
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_CUDA_HOST = 3,
    DL_OTHER = 12, /* stands for emulated memory */
    DL_CUDA_MANAGED = 13,
};

enum dl_flags {
    DL_READ_ONLY = 1U << 0,
    DL_COPIED = 1U << 1,
    DL_PADDED = 1U << 2, /* elements of under a byte take a whole one */
};

struct dl_device {
    int32_t type, index;
};

struct dl_tensor {
    void *data;
    struct dl_device device;
    int32_t ndim;
    struct trl_dtype dtype;
    int64_t *shape, *strides;
    uint64_t offset;
};

struct dl_legacy {
    struct dl_tensor tensor;
    void *owner;
    void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    struct dl_tensor tensor;
};

#endif
