/* SPDX-License-Identifier: Apache-2.0 */
/* A stand-in for libcuda, with two GPUs of any kind. It copies at once. */
#pragma once

#include "mem/cuda/driver.h"

/* A case changes it before the first use of a GPU. It starts as two H100s on NVLink. */
extern struct stand_in {
    int attributes[128]; /* by enum cu_device_attribute */
    const char *pci[2];
    bool nvlink;
    bool no_peer_access;      /* the first GPU cannot map what another process has shared */
    bool fixed_flags;         /* as before CUDA 12.1 */
    unsigned flags;           /* of both contexts */
    unsigned exports[2];      /* of dma-bufs: the usual kind, and those over PCIe */
    unsigned synchronised;    /* times that an allocation's copies were made synchronous */
    unsigned pending_queries; /* that find each event pending, as on a busy GPU */
    _Atomic unsigned batched; /* ranges given to cuMemcpyBatchAsync */
    _Atomic unsigned gathers; /* launches of that kernel */
} stand_in;

/* Like cuMemCreate, cuMemMap and cuMemSetAccess together. It lasts as long as the process. */
char *stand_in_vmm(int device, size_t size);
/* A dma-buf, as the program would export it. */
int stand_in_export(const char *addr, size_t size);
