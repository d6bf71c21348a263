/* SPDX-License-Identifier: Apache-2.0 */
/* Taking in memory, copying it and giving it back. Each can take seconds, so it steps out of the
 * lock. */
#include <inttypes.h>

#include "mem/kinds.h"
#include "node/node.h"

#define BOUNCE_SIZE (4 * TRL_MIB)

static int check_device(const struct trl_region_request *request, const struct trl_mem *mem)
{
    char named[32], found[32];
    if (!request->names_device || trl_device_equal(request->device, mem->device))
        return TRL_OK;
    trl_device_text(request->device, named, sizeof(named));
    trl_device_text(mem->device, found, sizeof(found));
    return trl_fail(TRL_EINVAL, "the memory at %p is on the device %s, not %s", (void *)mem->addr,
                    found, named);
}

/* Before the device has a region, so that no transfer waits for it. */
static int open_copy_engine(struct trl_node *node, struct trl_device device)
{
    int status = trl_core_check(&node->core);
    if (!status)
        status = trl_copy_engines_open(&node->core.memory.copy_engines, device,
                                       node->core.memory.runner);
    return status ? status : trl_core_check(&node->core);
}

/* The caller has the arena's one reference. */
static int register_arena(struct trl_node *node, void *addr, uint64_t size,
                          const struct trl_region_request *request, struct trl_arena **arena)
{
    struct trl_mem mem;
    struct trl_dmabufs dmabufs = {0};
    bool no_pin = request->flags & TRL_REGION_NO_PIN;
    trl_step_out(node);
    int status = trl_mem_identify(node->maps, addr, size, no_pin, &mem);
    if (!status)
        status = check_device(request, &mem);
    if (!status && request->flags & TRL_REGION_DMABUF && !trl_mem_is_host(&mem) &&
        node->core.ctx.settings.dmabuf)
        status = trl_dmabufs_adopt(&dmabufs, &mem, request->dmabuf_fd, request->dmabuf_offset);
    if (!status) {
        mem.read_only |= (request->flags & TRL_REGION_READ_ONLY) != 0;
        mem.dmabufs = &dmabufs;
        status = trl_arena_create(&node->core.memory, &mem, no_pin, true, arena);
    }
    trl_dmabufs_close(&dmabufs);
    trl_step_in(node);
    if (!status)
        trl_arena_adopt(&node->core.memory, *arena);
    return status;
}

int trl_node_register(struct trl_node *node, void *addr, uint64_t size,
                      const struct trl_region_request *request, struct trl_region **region)
{
    struct trl_core *core = &node->core;
    struct trl_arena *arena = trl_registry_find(&core->memory, addr, size);
    int status = arena ? check_device(request, &arena->mem) : TRL_OK;
    if (!arena && !size)
        arena = core->memory.anywhere;
    if (arena)
        arena->refs++;
    else
        status = register_arena(node, addr, size, request, &arena);
    if (!status)
        status = open_copy_engine(node, arena->mem.device);
    if (!status)
        status = trl_region_create(&core->memory, arena, addr, size, request->flags, region);
    if (arena)
        trl_arena_unref(&core->memory, arena);
    return status;
}

static int add_slab(struct trl_node *node, const struct trl_region_request *request, uint64_t size)
{
    struct trl_core *core = &node->core;
    bool no_pin = request->flags & TRL_REGION_NO_PIN;
    struct trl_arena *slab;
    trl_step_out(node);
    int status = trl_arena_allocate(&core->memory, request->device, size, no_pin, true, &slab);
    trl_step_in(node);
    if (status)
        return status;
    trl_arena_adopt(&core->memory, slab);
    status = open_copy_engine(node, request->device);
    if (!status)
        status = trl_registry_add_slab(&core->memory, slab, no_pin);
    trl_arena_unref(&core->memory, slab);
    return status;
}

int trl_node_allocate(struct trl_node *node, uint64_t size,
                      const struct trl_region_request *request, struct trl_region **region)
{
    struct trl_core *core = &node->core;
    int status = trl_core_check(core);
    for (bool short_of_memory = false; !status;) {
        uint64_t slab_size;
        status = trl_region_take(&core->memory, request->device, size, request->flags, &slab_size,
                                 region);
        if (status != TRL_EAGAIN)
            return status;
        status =
            add_slab(node, request,
                     short_of_memory ? trl_round_up(trl_max(size, 1), 2 * TRL_MIB) : slab_size);
        /* What the pools keep in reserve must not be the reason for a failure. */
        if ((status == TRL_ENOMEM || status == TRL_ELIMIT) && !short_of_memory) {
            short_of_memory = true;
            trl_registry_shed(&core->memory);
            trl_empty_trash(node);
            status = trl_core_check(core);
        }
    }
    return status;
}

/*
 * A readers-writer lock on addresses, for copies that run without the node's lock. They share their
 * ranges, and giving memory back excludes them. Turns are in order of arrival, so neither starves.
 */
struct range {
    struct trl_list entry;
    const char *addr;
    uint64_t size;
    bool exclusive;
};

static bool must_wait(const struct trl_node *node, const struct range *range)
{
    trl_list_each (other, &node->ranges, struct range, entry) {
        if (other == range)
            break;
        if (other->exclusive != range->exclusive &&
            ((uintptr_t)other->addr - (uintptr_t)range->addr < range->size ||
             (uintptr_t)range->addr - (uintptr_t)other->addr < other->size))
            return true;
    }
    return false;
}

/* It may drop the node's lock. */
static void await_turn(struct trl_node *node, const struct range *range)
{
    node->refs++;
    while (must_wait(node, range))
        trl_futex_cond_wait(node, &node->changed, TRL_NEVER);
    node->refs--;
}

static void lock_range(struct trl_node *node, struct range *range)
{
    trl_list_append(&node->ranges, &range->entry);
    await_turn(node, range);
}

static void unlock_range(struct trl_node *node, struct range *range)
{
    trl_list_remove(&range->entry);
    trl_futex_cond_broadcast(&node->changed);
}

static bool is_idle(const void *region)
{
    return trl_region_is_idle(region);
}

static bool are_all_idle(const void *arena)
{
    trl_list_each (region, &((struct trl_arena *)arena)->regions, struct trl_region, arena_entry)
        if (!trl_region_is_idle(region))
            return false;
    return true;
}

void trl_node_release_region(struct trl_node *node, struct trl_region *region)
{
    struct range range = {.addr = region->view.addr, .size = region->view.size, .exclusive = true};
    lock_range(node, &range);
    trl_region_drain(region);
    trl_wait_for_drain(node, is_idle, region);
    trl_region_free(region);
    unlock_range(node, &range);
}

static int check_within(const struct trl_view *view, uint64_t offset, uint64_t size)
{
    if (trl_within(offset, size, view->size))
        return TRL_OK;
    return trl_fail(TRL_ERANGE,
                    "%" PRIu64 " bytes at offset %" PRIu64
                    " lie outside the region, which has %" PRIu64,
                    size, offset, view->size);
}

static int copy_unlocked(struct trl_region *region, uint64_t offset, void *host, uint64_t size,
                         bool store)
{
    struct trl_node *node = trl_node_of(trl_core_of(region));
    struct trl_view view = region->view;
    int status = trl_region_check(region, region->memory, store);
    if (!status)
        status = check_within(&view, offset, size);
    if (status)
        return status;
    trl_step_out(node);
    status = store ? trl_view_store(&view, offset, host, size)
                   : trl_view_load(&view, offset, host, size);
    trl_step_in(node);
    return status;
}

int trl_node_copy(struct trl_region *region, uint64_t offset, void *host, uint64_t size, bool store)
{
    struct trl_node *node = trl_node_of(trl_core_of(region));
    int status = trl_enter(node);
    if (status)
        return status;
    struct range range = {.addr = region->view.addr, .size = region->view.size};
    region->refs++;
    lock_range(node, &range);
    status = copy_unlocked(region, offset, host, size, store);
    unlock_range(node, &range);
    trl_region_unref(region);
    return trl_leave(node, status);
}

static int bounce(const struct trl_view *to, const struct trl_view *from, struct trl_block block)
{
    char *buffer = malloc(trl_min(block.size, BOUNCE_SIZE));
    int status = buffer ? TRL_OK : trl_fail_memory();
    for (uint64_t at = 0; !status && at < block.size; at += BOUNCE_SIZE) {
        uint64_t size = trl_min(block.size - at, BOUNCE_SIZE);
        status = trl_view_load(from, block.remote + at, buffer, size);
        if (!status)
            status = trl_view_store(to, block.local + at, buffer, size);
    }
    free(buffer);
    return status;
}

/* The copy engine is shared, so it is asked under the lock. */
static int copy_on_device(struct trl_node *node, const struct trl_mem *mem, struct trl_copy *copy)
{
    struct trl_copy_engine *engine;
    int status = trl_copy_engines_get(&node->core.memory.copy_engines, mem->device, &engine);
    if (!status)
        status = trl_kind_of(mem)->copy_start(engine, copy);
    if (status)
        return status;
    while ((status = trl_kind_of(mem)->copy_test(engine, copy, false)) == TRL_EAGAIN) {
        trl_step_out(node);
        trl_thread_yield();
        trl_step_in(node);
    }
    return status;
}

static int copy_block(const struct trl_view *to, const struct trl_view *from,
                      struct trl_block block)
{
    if (trl_view_is_plain(from))
        return trl_view_store(to, block.local, from->addr + block.remote, block.size);
    if (trl_view_is_plain(to) || (trl_view_is_host(to) && trl_view_is_host(from)))
        return trl_view_load(from, block.remote, to->addr + block.local, block.size);
    return bounce(to, from, block);
}

static int copy_views(struct trl_node *node, struct trl_view to, struct trl_view from,
                      const struct trl_block *blocks, uint32_t count)
{
    struct trl_copy copy = {
        .local = to.addr, .other = from.addr, .blocks = blocks, .count = count, .to_local = true};
    int status = TRL_OK;
    if (!trl_view_is_host(&to) && trl_device_equal(to.arena->mem.device, from.arena->mem.device))
        return copy_on_device(node, &to.arena->mem, &copy);
    trl_step_out(node);
    for (uint32_t i = 0; !status && i < count; i++)
        status = copy_block(&to, &from, blocks[i]);
    trl_step_in(node);
    return status;
}

int trl_node_copy_between(struct trl_node *node, struct trl_region *to, struct trl_region *from,
                          const struct trl_block *blocks, uint32_t count)
{
    struct range target = {.addr = to->view.addr, .size = to->view.size};
    struct range source = {.addr = from->view.addr, .size = from->view.size};
    /* Both queue at once, or a release that covers both could come between them. */
    trl_list_append(&node->ranges, &target.entry);
    lock_range(node, &source);
    await_turn(node, &target);
    int status = trl_core_check(&node->core);
    if (!status)
        status = trl_region_check(to, to->memory, true);
    if (!status)
        status = trl_region_check(from, to->memory, false);
    if (!status)
        status = copy_views(node, to->view, from->view, blocks, count);
    unlock_range(node, &source);
    unlock_range(node, &target);
    return status;
}

static int checksum(struct trl_node *node, struct trl_region *region, struct trl_copy *copy)
{
    int status = trl_region_check(region, region->memory, false);
    for (uint32_t i = 0; !status && i < copy->count; i++)
        status = check_within(&region->view, copy->blocks[i].local, copy->blocks[i].size);
    if (status)
        return status;
    const struct trl_mem *mem = &region->view.arena->mem;
    if (!trl_mem_is_host(mem))
        return copy_on_device(node, mem, copy);
    bool plain = trl_view_is_plain(&region->view);
    trl_step_out(node);
    if (plain)
        copy->sum = trl_digest_now(copy->local, copy->blocks, copy->count);
    else
        status = trl_digest_mapped(copy->local, copy->blocks, copy->count, &copy->sum);
    trl_step_in(node);
    return status;
}

int trl_node_checksum(struct trl_region *region, const struct trl_block *blocks, uint32_t count,
                      uint64_t *sum)
{
    struct trl_node *node = trl_node_of(trl_core_of(region));
    int status = trl_enter(node);
    if (status)
        return status;
    struct range range = {.addr = region->view.addr, .size = region->view.size};
    struct trl_copy copy = {
        .local = region->view.addr, .blocks = blocks, .count = count, .digest = true};
    region->refs++;
    lock_range(node, &range);
    status = checksum(node, region, &copy);
    unlock_range(node, &range);
    trl_region_unref(region);
    if (!status)
        *sum = copy.sum;
    return trl_leave(node, status);
}

int trl_node_add_arena(struct trl_node *node, void *addr, uint64_t size,
                       const struct trl_region_request *request)
{
    struct trl_arena *arena = NULL;
    int status = trl_core_check(&node->core);
    if (!status)
        status = register_arena(node, addr, size, request, &arena);
    if (!status) {
        status = open_copy_engine(node, arena->mem.device);
        if (!status)
            status = trl_registry_hook(&node->core.memory, arena);
        trl_arena_unref(&node->core.memory, arena);
    }
    return status;
}

int trl_node_remove_arena(struct trl_node *node, void *addr)
{
    struct trl_arena *arena = trl_registry_find(&node->core.memory, addr, 1);
    struct range range = {.addr = addr, .size = arena ? arena->mem.size : 0, .exclusive = true};
    bool hooked = arena && !arena->pool && arena->mem.addr == addr;
    if (hooked)
        arena->refs++;
    lock_range(node, &range);
    if (hooked) {
        trl_list_each (region, &arena->regions, struct trl_region, arena_entry)
            trl_region_drain(region);
        trl_wait_for_drain(node, are_all_idle, arena);
        trl_arena_unref(&node->core.memory, arena);
    }
    int status = trl_registry_unhook(&node->core.memory, addr);
    unlock_range(node, &range);
    return status;
}
