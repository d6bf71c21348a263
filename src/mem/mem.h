/* SPDX-License-Identifier: Apache-2.0 */
/* Kinds of memory. Whatever differs between the host, a GPU and the emulated device is here. */
#pragma once

#include <tensorrail/tensorrail.h>

#include "base/control.h"
#include "base/os.h"

/* These numbers cross the wire. */
enum trl_mem_id {
    TRL_MEM_HOST,
    TRL_MEM_CUDA,
    TRL_MEM_EMULATED,
    TRL_MEM_KINDS
};

struct trl_device {
    uint16_t kind; /* enum trl_mem_id */
    uint16_t index;
};

/* A range of this process's address space. Only host memory may be dereferenced. */
struct TRL_BY_NAME trl_mem {
    struct trl_device device;
    bool read_only;
    bool truncatable; /* it may map a file, so only the kernel may touch it; see mapped.h */
    int fd;           /* the sealed memfd behind all of it, for host memory from `alloc`; else -1 */
    char *addr;
    uint64_t size;
    void *priv;                  /* the kind's own */
    struct trl_dmabufs *dmabufs; /* its arena's; see dma.h */
};

/* One way for a NIC to reach memory. Work requests always use the memory's own address. */
struct trl_dma {
    const char *method; /* for people: "dma-buf", "peer-memory", "pinned" */
    int dmabuf_fd;      /* if not -1, register this at `dmabuf_offset` */
    uint64_t dmabuf_offset;
    void *addr;          /* else register this address */
    uint64_t iova, size; /* the range to register; it covers the memory and may be wider */
};

#define TRL_SHARE_FDS 250

/* What another process on this host needs in order to map memory. */
struct trl_share {
    uint16_t kind;
    uint16_t fd_count;
    uint32_t blob_size;
    uint64_t size;
    int fds[TRL_SHARE_FDS];
    uint8_t blob[4096];
};

/* A copy of a block list between `local`, which is on the copy engine's device, and `other`. */
struct TRL_BY_NAME trl_copy {
    char *local;                    /* block.local counts from here */
    char *other;                    /* block.remote counts from here */
    const struct trl_block *blocks; /* valid until the copy has ended */
    /* If not 0, the blocks may come again: the same `list` and `count` are the same blocks. */
    uint64_t list;
    uint32_t count;
    bool to_local : 1;
    bool truncatable : 1; /* as `local` is */
    bool packed : 1;      /* ignore block.remote: the blocks lie end to end in `other` */
    /* `other` is host memory that `pin` has seen; else it is from this kind's `attach`. */
    bool other_host : 1;
    /* Copy nothing, and leave a checksum of the blocks of `local` in `sum`. It depends on their
     * bytes, sizes and order alone, and is the same for every kind. */
    bool digest : 1;
    /* Others like it follow, and all may start as one at the engine's next `copy_test`. */
    bool batched : 1;
    /* If not 0, nothing of it starts from this time on, by trl_now: it fails with TRL_EDEADLINE. */
    int64_t until;
    uint64_t sum;
    void *token; /* the copy engine's own, like `next` */
    struct trl_copy *next;
};

static inline bool trl_has_lapsed(int64_t until)
{
    return trl_unlikely(until) && trl_now() >= until;
}

#define trl_fail_lease() trl_fail(TRL_EDEADLINE, "the lease of a fenced write ran out")

/* Asynchronous copies for one device. One thread at a time uses it, not always the same one. */
struct trl_copy_engine;

/*
 * Optional slots are NULL. Every slot is thread-safe, leaves the thread's GPU context as it found
 * it, and never waits for the caller's own GPU work. Failures go through trl_fail.
 */
struct trl_mem_kind {
    const char *name; /* as users write it */

    /* Whether the range is this kind's: TRL_OK fills `mem`, TRL_EAGAIN means that it is not. It
     * never loads or starts a driver that the process is not using. Needs no undoing. */
    int (*identify)(void *addr, uint64_t size, struct trl_mem *mem);
    /* `size` is a multiple of 2 MiB. `numa_node` is -1 for none in particular. */
    int (*alloc)(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem);
    void (*free)(struct trl_mem *mem);
    /* Blocking copies from and to any host memory; complete on the device when they return. */
    int (*store)(const struct trl_mem *mem, char *to, const void *from, uint64_t size);
    int (*load)(const struct trl_mem *mem, void *to, const char *from, uint64_t size);

    /* The ways for a NIC to reach it, best first from attempt 0. TRL_ENOTSUP: try the next one.
     * TRL_EAGAIN: there are no more. Only the first may be a dma-buf, which the caller closes. */
    int (*dma)(const struct trl_mem *mem, unsigned attempt, struct trl_dma *dma);
    /* Optional. A dma-buf that leads over PCIe, where the first way leads through the CPU's own
     * link to the device. TRL_EAGAIN: there is no such link. */
    int (*dma_pcie)(const struct trl_mem *mem, struct trl_dma *dma);
    /* Optional. Whether a kernel may miss a NIC's writes until a read has followed them. */
    bool (*needs_flush)(const struct trl_mem *mem);

    /* The caller of `share`, and of `attach`, closes the descriptors. Both give TRL_ENOTSUP where
     * it cannot be done. `attach` trusts nothing in `share`, and maps it for reading by device
     * `index`, with mem->addr at the first byte of what was shared. */
    int (*share)(const struct trl_mem *mem, struct trl_share *share);
    int (*attach)(const struct trl_share *share, unsigned index, struct trl_mem *mem);
    /* Optional. Maps for a further device what `attach` has mapped, without the descriptors. */
    int (*reattach)(const struct trl_mem *attached, unsigned index, struct trl_mem *mem);
    void (*detach)(struct trl_mem *mem);

    /* Optional. Lets every device of the kind reach host memory, at the same address. */
    int (*pin)(unsigned index, const struct trl_mem *host);
    void (*unpin)(unsigned index, const struct trl_mem *host);

    int (*copy_engine_open)(unsigned index, struct trl_copy_engine **engine);
    /* No copy may be running. */
    void (*copy_engine_close)(struct trl_copy_engine *engine);
    /* Takes any number of copies, and allocates only to exceed its earlier peak. */
    int (*copy_start)(struct trl_copy_engine *engine, struct trl_copy *copy);
    /* TRL_EAGAIN while it runs, unless `wait`. Any other result ends the copy. */
    int (*copy_test)(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait);

    /* Marks the present end of the caller's stream, unless no work can be queued there. `mark_test`
     * gives TRL_EAGAIN until the stream has passed it. A mark may be freed at any time. */
    int (*mark)(struct trl_copy_engine *engine, void *stream, void **mark);
    int (*mark_test)(struct trl_copy_engine *engine, void *mark);
    void (*mark_free)(struct trl_copy_engine *engine, void *mark);

    /* Optional: trl_device_count and trl_device_describe, the latter on a full-size struct. */
    int (*count)(void);
    int (*describe)(unsigned index, struct trl_device_info *info);
};

/* Only the simulator and the fuzzers change it. */
extern const struct trl_mem_kind *trl_mem_kinds[TRL_MEM_KINDS];

static inline const struct trl_mem_kind *trl_kind_of(const struct trl_mem *mem)
{
    return trl_mem_kinds[mem->device.kind];
}

static inline bool trl_mem_is_host(const struct trl_mem *mem)
{
    return mem->device.kind == TRL_MEM_HOST;
}

/* Whether a kernel may miss a NIC's writes to it until a read has followed them. */
static inline bool trl_mem_needs_flush(const struct trl_mem *mem, bool forced)
{
    const struct trl_mem_kind *kind = trl_kind_of(mem);
    return !trl_mem_is_host(mem) && (forced || (kind->needs_flush && kind->needs_flush(mem)));
}

static inline bool trl_device_equal(struct trl_device a, struct trl_device b)
{
    return a.kind == b.kind && a.index == b.index;
}

/* "cpu", "cuda" (device 0), "cuda:N" or "emulated". */
int trl_device_parse(const char *text, struct trl_device *device);
void trl_device_text(struct trl_device device, char *text, size_t capacity);
/* Finds the kind of the caller's memory. Fails if it is not mapped. `maps` and `brief` are as in
 * mapped.h. */
int trl_mem_identify(int maps, void *addr, uint64_t size, bool brief, struct trl_mem *mem);

/* One copy engine for each device. A zeroed set is empty. */
struct trl_copy_engines {
    struct trl_copy_engine_entry *first;
};
/* Opens the device's, unlocked, unless the set has it. A GPU's must be opened so. */
int trl_copy_engines_open(struct trl_copy_engines *set, struct trl_device device,
                          struct trl_runner *runner);
int trl_copy_engines_get(struct trl_copy_engines *set, struct trl_device device,
                         struct trl_copy_engine **engine);
void trl_copy_engines_close(struct trl_copy_engines *set);
