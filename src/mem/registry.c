/* SPDX-License-Identifier: Apache-2.0 */
/* Regions, and the arenas and pools that they come from. Arenas are found by address only while
 * their owner vouches for them, so memory that was unmapped and mapped again is never mistaken. */
#include <search.h>
#include <stdlib.h>

#include "mem/region.h"

#define POOL_KEEP (256 * TRL_MIB)

/* Ranges that overlap compare equal. An arena begins with its range. */
static int compare_ranges(const void *left, const void *right)
{
    const struct trl_mem *a = left, *b = right;
    if ((uintptr_t)a->addr + a->size <= (uintptr_t)b->addr)
        return -1;
    return (uintptr_t)b->addr + b->size <= (uintptr_t)a->addr;
}

static struct trl_arena *find_overlap(void *const *tree, void *addr, uint64_t size)
{
    struct trl_mem range = {.addr = addr, .size = size};
    struct trl_arena **found = (struct trl_arena **)tfind(&range, tree, compare_ranges);
    return found ? *found : NULL;
}

static bool holds(const struct trl_arena *arena, const char *addr, uint64_t size)
{
    return arena && trl_within((uintptr_t)addr - (uintptr_t)arena->mem.addr, size, arena->mem.size);
}

void trl_memory_init(struct trl_memory *memory, const struct trl_settings *settings,
                     void (*evict)(struct trl_region *region, bool force))
{
    memory->settings = settings;
    memory->evict = evict;
    memory->runner = &trl_in_place;
    trl_list_init(&memory->arenas);
    trl_list_init(&memory->pools);
    trl_list_init(&memory->trash);
}

int trl_memory_open(struct trl_memory *memory)
{
    struct trl_mem nowhere = {.fd = -1};
    int status = trl_arena_create(memory, &nowhere, true, false, &memory->anywhere);
    if (status)
        return status;
    trl_arena_adopt(memory, memory->anywhere);
    return trl_copy_engines_open(&memory->copy_engines, nowhere.device, &trl_in_place);
}

struct trl_arena *trl_registry_find(struct trl_memory *memory, void *addr, uint64_t size)
{
    struct trl_arena *arena = find_overlap(&memory->hooked, addr, 1);
    if (!holds(arena, addr, size))
        arena = find_overlap(&memory->slabs, addr, 1);
    return holds(arena, addr, size) ? arena : NULL;
}

int trl_registry_hook(struct trl_memory *memory, struct trl_arena *arena)
{
    struct trl_arena **found = (struct trl_arena **)tsearch(arena, &memory->hooked, compare_ranges);
    if (!found)
        return trl_fail_memory();
    if (*found != arena)
        return trl_fail(TRL_EINVAL, "the arena at %p overlaps the one at %p; remove that first",
                        (void *)arena->mem.addr, (void *)(*found)->mem.addr);
    arena->refs++;
    return TRL_OK;
}

void trl_region_drain(struct trl_region *region)
{
    region->draining = true;
    region->memory->evict(region, false);
}

/* Nothing touches the memory once the node has run its deferred work. */
static void retire(struct trl_region *region)
{
    struct trl_arena *arena = region->view.arena;
    if (!arena)
        return;
    region->memory->evict(region, true);
    trl_list_remove(&region->arena_entry);
    region->view.arena = NULL;
    trl_arena_unref(region->memory, arena);
}

static void retire_within(struct trl_arena *host, const struct trl_mem *range)
{
    trl_list_each (region, &host->regions, struct trl_region, arena_entry) {
        struct trl_mem own = {.addr = region->view.addr, .size = region->view.size};
        if (&host->mem == range || !compare_ranges(range, &own))
            retire(region);
    }
}

int trl_registry_unhook(struct trl_memory *memory, void *addr)
{
    struct trl_arena *arena = find_overlap(&memory->hooked, addr, 1);
    if (!arena || arena->mem.addr != addr)
        return trl_fail(TRL_EINVAL, "no arena begins at %p; give the address that was added", addr);
    tdelete(arena, &memory->hooked, compare_ranges);
    /* A region that came before the arena, or reaches into the next, has an arena of its own. */
    trl_list_each (host, &memory->arenas, struct trl_arena, entry)
        if (!compare_ranges(&arena->mem, &host->mem))
            retire_within(host, &arena->mem);
    trl_arena_unref(memory, arena);
    return TRL_OK;
}

static struct trl_arena_pool *pool_for(struct trl_memory *memory, struct trl_device device,
                                       bool no_pin)
{
    trl_list_each (pool, &memory->pools, struct trl_arena_pool, entry)
        if (trl_device_equal(pool->device, device) && pool->no_pin == no_pin)
            return pool;
    struct trl_arena_pool *pool = malloc(sizeof(*pool));
    if (pool) {
        pool->device = device;
        pool->no_pin = no_pin;
        trl_pool_init(&pool->pool);
        trl_list_append(&memory->pools, &pool->entry);
    }
    return pool;
}

int trl_registry_add_slab(struct trl_memory *memory, struct trl_arena *slab, bool no_pin)
{
    slab->pool = pool_for(memory, slab->mem.device, no_pin);
    if (!slab->pool || !tsearch(slab, &memory->slabs, compare_ranges))
        return trl_fail_memory();
    int status = trl_pool_add(&slab->pool->pool, slab, slab->mem.size);
    if (status)
        tdelete(slab, &memory->slabs, compare_ranges);
    else
        slab->refs++;
    return status;
}

static void drop_slab(struct trl_memory *memory, struct trl_arena *slab)
{
    tdelete(slab, &memory->slabs, compare_ranges);
    trl_arena_unref(memory, slab);
}

void trl_registry_shed(struct trl_memory *memory)
{
    trl_list_each (pool, &memory->pools, struct trl_arena_pool, entry)
        for (struct trl_arena *slab; (slab = trl_pool_shed(&pool->pool));)
            drop_slab(memory, slab);
}

static void empty_trash(struct trl_memory *memory)
{
    trl_list_each (arena, &memory->trash, struct trl_arena, entry) {
        trl_list_remove(&arena->entry);
        trl_arena_destroy(memory, arena);
    }
}

void trl_memory_close(struct trl_memory *memory)
{
    trl_registry_shed(memory);
    empty_trash(memory);
    trl_list_each (arena, &memory->arenas, struct trl_arena, entry)
        trl_arena_deregister(memory, arena);
    for (unsigned i = 0; i < memory->domain_count; i++)
        memory->domains[i].rail = NULL;
    trl_copy_engines_close(&memory->copy_engines);
}

void trl_memory_free(struct trl_memory *memory)
{
    trl_registry_shed(memory);
    while (memory->hooked)
        trl_registry_unhook(memory, (*(struct trl_arena **)memory->hooked)->mem.addr);
    trl_list_each (pool, &memory->pools, struct trl_arena_pool, entry)
        free(pool);
    trl_list_init(&memory->pools);
    if (memory->anywhere)
        trl_arena_unref(memory, memory->anywhere);
    empty_trash(memory);
}

int trl_region_create(struct trl_memory *memory, struct trl_arena *arena, void *addr, uint64_t size,
                      uint32_t flags, struct trl_region **out)
{
    struct trl_region *region = malloc(sizeof(*region));
    if (!region)
        return trl_fail_memory();
    *region = (struct trl_region){
        .memory = memory,
        .view = {arena, addr, size},
        .refs = 1,
        .device = arena->mem.device,
        .read_only = flags & TRL_REGION_READ_ONLY || arena->mem.read_only,
    };
    trl_list_init(&region->ops);
    trl_list_init(&region->grants);
    trl_list_append(&arena->regions, &region->arena_entry);
    arena->refs++;
    *out = region;
    return TRL_OK;
}

static void give_extent(struct trl_memory *memory, struct trl_extent *extent)
{
    struct trl_arena *slab = extent->slab;
    /* A slab that a rail refused is not kept, so that the next allocation tries again. */
    uint64_t keep = memory->closing || slab->refused ? 0 : POOL_KEEP;
    if (trl_pool_give(&slab->pool->pool, extent, keep))
        drop_slab(memory, slab);
}

int trl_region_take(struct trl_memory *memory, struct trl_device device, uint64_t size,
                    uint32_t flags, uint64_t *slab_size, struct trl_region **out)
{
    struct trl_arena_pool *pool = pool_for(memory, device, flags & TRL_REGION_NO_PIN);
    struct trl_extent *extent;
    if (!pool)
        return trl_fail_memory();
    *slab_size = trl_pool_slab_size(&pool->pool, size);
    int status = trl_pool_take(&pool->pool, size, &extent);
    if (status)
        return status;
    struct trl_arena *slab = extent->slab;
    status = trl_region_create(memory, slab, slab->mem.addr + extent->offset, size, flags, out);
    if (status) {
        give_extent(memory, extent);
        return status;
    }
    (*out)->extent = extent;
    trl_list_remove(&(*out)->arena_entry);
    if (trl_mem_is_host(&slab->mem) && slab->mem.fd >= 0)
        trl_fork_add(&slab->forks, &slab->mem, &(*out)->forks, extent->offset, size);
    return TRL_OK;
}

void trl_region_free(struct trl_region *region)
{
    retire(region);
    if (region->extent) {
        struct trl_arena *slab = region->extent->slab;
        retire_within(slab,
                      &(struct trl_mem){.addr = region->view.addr, .size = region->view.size});
        if (region->device.kind == TRL_MEM_HOST && slab->mem.fd >= 0)
            trl_fork_remove(&slab->forks, &region->forks);
        give_extent(region->memory, region->extent);
    }
    trl_region_unref(region);
}

void trl_region_unref(struct trl_region *region)
{
    if (!--region->refs)
        free(region);
}

TRL_HOT int trl_region_check(const struct trl_region *region, const struct trl_memory *memory,
                             bool write)
{
    if (trl_unlikely(!region))
        return trl_fail(TRL_EINVAL, "the region is NULL; register or allocate one");
    if (trl_unlikely(region->memory != memory))
        return trl_fail(TRL_EINVAL,
                        "the region belongs to another node; register it with this one");
    if (trl_unlikely(!region->view.arena || region->draining))
        return trl_fail(TRL_EINVAL, "the region's arena was removed or freed; release the region");
    if (trl_unlikely(write && region->read_only))
        return trl_fail(TRL_EACCESS, "the region is read-only, and so can only be a source");
    return TRL_OK;
}
