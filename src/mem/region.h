/* SPDX-License-Identifier: Apache-2.0 */
/* A node's memory: arenas are registered with its rails, and regions lie in arenas. */
#pragma once

#include "base/control.h"
#include "base/error.h"
#include "base/settings.h"
#include "mem/dma.h"
#include "mem/fork.h"
#include "mem/pool.h"

struct trl_rail;

/* What registering memory needs to know of a rail. */
struct trl_domain {
    struct trl_rail *rail; /* NULL if it is unusable or closed */
    const char *name;
    const char *pci; /* empty if it is unknown */
    unsigned type;
    uint32_t kinds; /* bit n: it can reach memory of kind n */
    bool pins;
    bool data_direct; /* its writes to a GPU and its completions have no mutual order */
    bool named;       /* by the user, so that its failures are errors and not fallbacks */
    bool far;         /* it gets only the bounce buffers that it asks for */
    int numa_node;
    int (*reg)(struct trl_rail *rail, const struct trl_mem *mem, void **reg);
    void (*dereg)(struct trl_rail *rail, void *reg);
};

struct trl_arena_pool {
    struct trl_list entry;
    struct trl_device device;
    bool no_pin;
    struct trl_pool pool;
};

struct trl_arena {
    struct trl_mem mem;
    uint64_t direct; /* bit n: rail n reaches it without staging */
    uint64_t near;   /* bit n: no NIC is nearer to its device than rail n */
    bool owned;      /* the memory goes with it */
    bool refused;    /* a rail hit a limit, which `reason` names */
    bool needs_flush;
    int pinned[TRL_MEM_KINDS]; /* by kind: the device that pinned it, plus 1 */
    unsigned refs;
    struct trl_list entry;
    struct trl_list regions; /* that were registered inside it, as opposed to allocated */
    struct trl_arena_pool *pool;
    struct trl_fork_slab forks;
    struct trl_dmabufs dmabufs;  /* open only while it is being registered */
    char reason[TRL_REASON_MAX]; /* why a rail that could be direct is not */
    void *regs[];                /* by rail */
};

/* A range within an arena. */
struct trl_view {
    struct trl_arena *arena;
    char *addr;
    uint64_t size;
};

struct trl_region {
    struct trl_memory *memory;
    struct trl_view view; /* with no arena once that was removed */
    struct trl_device device;
    bool read_only;
    bool draining;               /* it is about to go, and takes no new op or grant */
    unsigned refs;               /* the handle, and services that have yet to find it gone */
    struct trl_extent *extent;   /* if it was allocated */
    struct trl_fork_range forks; /* if that is on the host */
    struct trl_list arena_entry;
    struct trl_list ops, grants; /* kept by the layers above */
};

struct trl_memory {
    const struct trl_settings *settings;
    /* Ends the region's ops and grants: at once if `force`, and else with their peers' help. */
    void (*evict)(struct trl_region *region, bool force);
    struct trl_runner *runner;
    bool closing; /* pools keep nothing in reserve */

    void *hooked, *slabs; /* search trees of arenas */
    struct trl_list arenas, pools;
    struct trl_list trash;      /* arenas to be destroyed with no lock held */
    struct trl_arena *anywhere; /* stands for host memory that was never registered */
    struct trl_copy_engines copy_engines;

    _Atomic uint64_t near[64]; /* by GPU, as in an arena; 0 until it is known */
    unsigned domain_count;
    struct trl_domain domains[TRL_RAILS_MAX];
};

static inline bool trl_view_is_host(const struct trl_view *view)
{
    return trl_mem_is_host(&view->arena->mem);
}

/* Whether this process's own code may touch it. Else that takes trl_view_load or trl_view_store. */
static inline bool trl_view_is_plain(const struct trl_view *view)
{
    return trl_view_is_host(view) && !view->arena->mem.truncatable;
}

static inline bool trl_view_is_pooled(const struct trl_view *view)
{
    return view->arena->mem.fd >= 0;
}

static inline unsigned trl_view_kind(const struct trl_view *view)
{
    return view->arena->mem.device.kind;
}

/* These two wait for a device, so under the lock they are for host memory alone. */
static inline int trl_view_store(const struct trl_view *view, uint64_t offset, const void *from,
                                 uint64_t size)
{
    const struct trl_mem *mem = &view->arena->mem;
    if (trl_unlikely(size && !trl_view_is_plain(view)))
        return trl_kind_of(mem)->store(mem, view->addr + offset, from, size);
    if (size)
        trl_copy_small(view->addr + offset, from, size);
    return TRL_OK;
}

static inline int trl_view_load(const struct trl_view *view, uint64_t offset, void *to,
                                uint64_t size)
{
    const struct trl_mem *mem = &view->arena->mem;
    if (trl_unlikely(size && !trl_view_is_plain(view)))
        return trl_kind_of(mem)->load(mem, to, view->addr + offset, size);
    if (size)
        trl_copy_small(to, view->addr + offset, size);
    return TRL_OK;
}

static inline bool trl_arena_needs_pin(const struct trl_arena *arena, struct trl_device device)
{
    return trl_mem_kinds[device.kind]->pin && !arena->pinned[device.kind];
}

/* arena.c. These three may take long, and need no lock. `strict` makes a limit that a named rail
 * hits on host memory an error, where otherwise the memory would be staged. The arena takes over
 * any dma-bufs that `mem` has. */
int trl_arena_create(struct trl_memory *memory, const struct trl_mem *mem, bool no_pin, bool strict,
                     struct trl_arena **out);
int trl_arena_allocate(struct trl_memory *memory, struct trl_device device, uint64_t size,
                       bool no_pin, bool strict, struct trl_arena **out);
void trl_arena_destroy(const struct trl_memory *memory, struct trl_arena *arena);
/* Gives a new arena to the node, with one reference. */
void trl_arena_adopt(struct trl_memory *memory, struct trl_arena *arena);
void trl_arena_unref(struct trl_memory *memory, struct trl_arena *arena);
void trl_arena_deregister(const struct trl_memory *memory, struct trl_arena *arena);
/* These two are for the memory's jobs, and drop the lock. The first registers it with a rail that
 * refused it before, and the second lets the device's copy engine reach a host arena. */
int trl_arena_retry(const struct trl_memory *memory, struct trl_arena *arena, unsigned rail);
int trl_arena_pin(const struct trl_memory *memory, struct trl_arena *arena,
                  struct trl_device device);
/* The NUMA node of the NICs, or -1 if it is unknown or they have several. */
int trl_memory_numa_node(const struct trl_memory *memory);

/* near.c. The first call for a GPU reads the PCI tree, which takes long and needs no lock. */
int trl_memory_near(struct trl_memory *memory, struct trl_device device, uint64_t *near);

/* registry.c */
void trl_memory_init(struct trl_memory *memory, const struct trl_settings *settings,
                     void (*evict)(struct trl_region *region, bool force));
/* After the domains have been filled in. */
int trl_memory_open(struct trl_memory *memory);
/* Deregisters everything, since the rails are about to close. Regions stay valid. */
void trl_memory_close(struct trl_memory *memory);
void trl_memory_free(struct trl_memory *memory);
/* The hooked arena or pool slab that holds all of the range. */
struct trl_arena *trl_registry_find(struct trl_memory *memory, void *addr, uint64_t size);
/* These two add a reference. */
int trl_registry_hook(struct trl_memory *memory, struct trl_arena *arena);
int trl_registry_add_slab(struct trl_memory *memory, struct trl_arena *slab, bool no_pin);
int trl_registry_unhook(struct trl_memory *memory, void *addr);
/* Lets the pools' empty slabs go. */
void trl_registry_shed(struct trl_memory *memory);
/* TRL_EAGAIN asks for a slab of `*slab_size` bytes. */
int trl_region_take(struct trl_memory *memory, struct trl_device device, uint64_t size,
                    uint32_t flags, uint64_t *slab_size, struct trl_region **out);
int trl_region_create(struct trl_memory *memory, struct trl_arena *arena, void *addr, uint64_t size,
                      uint32_t flags, struct trl_region **out);
/* Asks the region's ops and grants to end. Freeing it forces those that have not. */
void trl_region_drain(struct trl_region *region);
void trl_region_free(struct trl_region *region);
void trl_region_unref(struct trl_region *region);
/* Whether the region may be used on this node, and written if `write`. */
int trl_region_check(const struct trl_region *region, const struct trl_memory *memory, bool write);

static inline bool trl_region_is_idle(const struct trl_region *region)
{
    return trl_list_empty(&region->ops) && trl_list_empty(&region->grants);
}
