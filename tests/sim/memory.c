/* SPDX-License-Identifier: Apache-2.0 */
/* The kinds of memory, in place of src/mem's. The device's addresses fault when the CPU touches
 * them, its copies and streams take virtual time, and every access is checked against its owner. */
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <string.h>

#include "mem/kinds.h"
#include "node.h"
#include "rma/frag.h"

#define DEVICE_BIT ((uintptr_t)1 << 62)
#define NOISE (2 * TRL_MIB)
#define SLAB (2 * TRL_MIB)

static uint64_t noise[NOISE / sizeof(uint64_t)];

struct slab {
    struct trl_list entry;
    struct node *node;
    char *bytes;
};

static struct trl_list lent = {&lent, &lent}, spare = {&spare, &spare};

static const struct trl_mem_kind host_kind, gpu_kind, device_kind;

void memory_init(void)
{
    trl_mem_kinds[TRL_MEM_HOST] = &host_kind;
    trl_mem_kinds[TRL_MEM_CUDA] = &gpu_kind;
    trl_mem_kinds[TRL_MEM_EMULATED] = &device_kind;
    for (size_t i = 0; i < TRL_COUNT(noise); i++)
        noise[i] = below(UINT64_MAX);
}

const char *any_bytes(void)
{
    return (const char *)noise + below(NOISE / 2);
}

char *memory_address(char *bytes, bool on_device)
{
    return (char *)((uintptr_t)bytes | (on_device ? DEVICE_BIT : 0));
}

char *memory_bytes(char *addr)
{
    return (char *)((uintptr_t)addr & ~DEVICE_BIT);
}

/* The core's own copies go past `touch`, but not past the address sanitizer. */
void memory_forbid(struct slot *slot)
{
    ASAN_POISON_MEMORY_REGION(slot->bytes, slot->size);
}

void memory_permit(struct slot *slot)
{
    ASAN_UNPOISON_MEMORY_REGION(slot->bytes, slot->size);
}

static bool is_in_use(const struct trl_bounce_pool *pool, const char *addr, uint64_t size)
{
    trl_list_each (bounce, &pool->free, struct trl_bounce, entry)
        if (trl_covers(bounce->view.addr, bounce->view.size, addr, size))
            return false;
    return true;
}

static void touch_slot(struct slot *slot, enum trl_access access)
{
    const struct op *op = slot->op ? slot->op : slot->visitor;
    unsigned node = slot->region->node->name;
    check(slot->op || slot->grant || slot->job,
          "a returned or revoked buffer of node %u was touched", node);
    check(world.now >= slot->ready_at, "a buffer of node %u was touched ahead of its stream", node);
    bool filling = slot->op ? op->type == TRL_OP_READ || op->type == TRL_OP_RECV
                            : slot->taint || (op && op->type == TRL_OP_WRITE);
    check(access == TRL_READ || filling || (slot->job && slot->job_access == TRL_WRITE),
          "a buffer of node %u was touched by a write that no running op accounts for", node);
}

static bool is_staging(const struct node *node, const char *addr)
{
    trl_list_each (arena, &node->base.core.memory.arenas, struct trl_arena, entry)
        if (trl_covers(arena->mem.addr, arena->mem.size, addr, 1))
            return false;
    trl_list_each (slab, &lent, struct slab, entry)
        if (slab->node == node && trl_covers(slab->bytes, SLAB, addr, 1))
            return true;
    return false;
}

static bool is_free_in(const struct trl_pool *pool, const char *addr, uint64_t size)
{
    for (size_t i = 0; i < TRL_COUNT(pool->bins); i++) {
        trl_list_each (extent, &pool->bins[i], struct trl_extent, bin) {
            const char *start = ((const struct trl_arena *)extent->slab)->mem.addr + extent->offset;
            if (addr < start + extent->size && start < addr + size)
                return true;
        }
    }
    return false;
}

/* The user's own regions have been ruled out. */
static bool is_pooled_by_service(const struct node *node, const char *addr, uint64_t size)
{
    trl_list_each (arena, &node->base.core.memory.arenas, struct trl_arena, entry)
        if (arena->pool && trl_covers(arena->mem.addr, arena->mem.size, addr, size))
            return !is_free_in(&arena->pool->pool, addr, size);
    return false;
}

/* The services send their frames from the heap, which only the address sanitizer can watch. */
static bool is_heap(const struct node *node, const char *addr)
{
    trl_list_each (region, &node->released, struct region, entry)
        if (trl_covers(region->addr, region->size, addr, 1))
            return false;
    const struct trl_list *lists[] = {&lent, &spare};
    for (size_t i = 0; i < TRL_COUNT(lists); i++)
        trl_list_each (slab, lists[i], struct slab, entry)
            if (trl_covers(slab->bytes, SLAB, memory_bytes((char *)addr), 1))
                return false;
    return true;
}

char *touch(struct node *node, const char *addr, uint64_t size, enum trl_access access, unsigned by)
{
    trl_list_each (region, &node->regions, struct region, entry) {
        if (!trl_covers(region->addr, region->size, addr, size))
            continue;
        struct slot *slot = &region->slots[(uint64_t)(addr - region->addr) / region->slots->size];
        check(trl_covers(slot->addr, slot->size, addr, size), "an access runs past its buffer");
        touch_slot(slot, access);
        if (access == TRL_WRITE && region->device)
            slot->unflushed |= by;
        return slot->bytes + (addr - slot->addr);
    }
    if (world.options.services && (is_pooled_by_service(node, addr, size) || is_heap(node, addr)))
        return memory_bytes((char *)addr);
    check(is_staging(node, addr), "a released buffer of node %u was touched", node->name);
    check(is_in_use(&node->base.core.rma->staging[0].pool, addr, size) &&
              is_in_use(&node->base.core.rma->staging[1].pool, addr, size),
          "a returned bounce buffer of node %u was touched", node->name);
    return (char *)addr;
}

/* ---- Slabs ---------------------------------------------------------------------------------- */

/* Slabs are kept from seed to seed, since mapping one would cost more than the rest of a seed. */
static int allocate(enum trl_mem_id kind, uint64_t size, struct trl_mem *mem)
{
    if (allocation_fails())
        return TRL_ENOMEM;
    check(size == SLAB, "the scenario needs a larger slab than there is");
    struct slab *slab = trl_list_first(&spare, struct slab, entry);
    if (!slab) {
        slab = heap_get(sizeof(*slab) + SLAB);
        slab->bytes = (char *)(slab + 1);
        trl_list_init(&slab->entry);
    } else {
        heap_blocks++;
    }
    trl_list_move(&lent, &slab->entry);
    slab->node = world.current;
    *mem = (struct trl_mem){.device = {(uint16_t)kind, 0},
                            .fd = -1,
                            .addr = memory_address(slab->bytes, kind != TRL_MEM_HOST),
                            .size = size,
                            .priv = slab};
    return TRL_OK;
}

static int host_alloc(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem)
{
    (void)index, (void)numa_node;
    return allocate(TRL_MEM_HOST, size, mem);
}

static int device_alloc(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem)
{
    (void)index, (void)numa_node;
    return allocate(TRL_MEM_EMULATED, size, mem);
}

static void release(struct trl_mem *mem)
{
    struct slab *slab = mem->priv;
    ASAN_UNPOISON_MEMORY_REGION(slab->bytes, SLAB);
    trl_list_remove(&slab->entry);
    trl_list_prepend(&spare, &slab->entry);
    heap_blocks--;
}

/* ---- Copies and streams --------------------------------------------------------------------- */

static int store(const struct trl_mem *mem, char *to, const void *from, uint64_t size)
{
    (void)mem;
    trl_assert_unlocked();
    if (allocation_fails())
        return TRL_ENOMEM;
    memcpy(touch(world.current, to, size, TRL_WRITE, 0), from, size);
    return TRL_OK;
}

static int load(const struct trl_mem *mem, void *to, const char *from, uint64_t size)
{
    (void)mem;
    trl_assert_unlocked();
    if (allocation_fails())
        return TRL_ENOMEM;
    memcpy(to, touch(world.current, from, size, TRL_READ, 0), size);
    return TRL_OK;
}

static void carry_out(struct trl_copy *copy)
{
    char *local = NULL, *other = NULL;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < copy->count; bytes += copy->blocks[i++].size) {
        const struct trl_block *block = &copy->blocks[i];
        uint64_t at = copy->packed ? bytes : block->remote;
        local = touch(world.current, copy->local + block->local, block->size,
                      copy->to_local ? TRL_WRITE : TRL_READ, 0) -
                block->local;
        if (!copy->digest)
            other = touch(world.current, copy->other + at, block->size,
                          copy->to_local ? TRL_READ : TRL_WRITE, 0) -
                    at;
    }
    if (copy->digest)
        copy->sum = trl_digest_now(local, copy->blocks, copy->count);
    else
        trl_copy_now(copy, local, other);
}

static int host_copy_start(struct trl_copy_engine *engine, struct trl_copy *copy)
{
    (void)engine;
    if (trl_has_lapsed(copy->until))
        return trl_fail_lease();
    carry_out(copy);
    return TRL_OK;
}

static int host_copy_test(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait)
{
    (void)engine, (void)copy, (void)wait;
    return TRL_OK;
}

/* A token or a mark holds the time at which it ends. */
static int hold_time(int64_t when, void **out)
{
    int64_t *time = malloc(sizeof(*time));
    if (!time)
        return TRL_ENOMEM;
    *time = when;
    *out = time;
    return TRL_OK;
}

static int device_copy_start(struct trl_copy_engine *engine, struct trl_copy *copy)
{
    (void)engine;
    int64_t *idle_at = &world.current->copy_engine_idle_at;
    *idle_at = later(*idle_at, world.now) + TRL_USEC * (int64_t)any_scale(1000);
    return hold_time(*idle_at, &copy->token);
}

static int mark_test(struct trl_copy_engine *engine, void *mark)
{
    (void)engine;
    if (*(const int64_t *)mark > world.now)
        return TRL_EAGAIN;
    return allocation_fails() ? TRL_ENOMEM : TRL_OK;
}

static int device_copy_test(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait)
{
    if (wait)
        trl_assert_unlocked();
    int status = wait ? TRL_OK : mark_test(engine, copy->token);
    if (status != TRL_EAGAIN)
        free(copy->token);
    if (!status && trl_has_lapsed(copy->until))
        return trl_fail_lease();
    if (!status)
        carry_out(copy);
    return status;
}

static int mark(struct trl_copy_engine *engine, void *stream, void **out)
{
    (void)engine;
    return hold_time(((const struct slot *)stream)->ready_at, out);
}

static void mark_free(struct trl_copy_engine *engine, void *held)
{
    (void)engine;
    free(held);
}

int64_t memory_next(struct node *node)
{
    int64_t next = TRL_NEVER;
    trl_list_each (frag, &node->base.core.rma->copying, struct trl_frag, entry)
        next = trl_sooner(next, *(const int64_t *)frag->copy.token);
    trl_list_each (copy, &node->base.core.rma->small.running, struct trl_small_copy, entry)
        next = trl_sooner(next, *(const int64_t *)copy->device.token);
    trl_list_each (op, &node->base.core.stream_waits, struct trl_op, mark_entry)
        next = trl_sooner(next, *(const int64_t *)op->mark);
    return next;
}

static int pin(unsigned index, const struct trl_mem *mem)
{
    (void)index, (void)mem;
    if (allocation_fails())
        return TRL_ENOMEM;
    heap_blocks++;
    return TRL_OK;
}

static void unpin(unsigned index, const struct trl_mem *mem)
{
    (void)index, (void)mem;
    heap_blocks--;
}

static bool needs_flush(const struct trl_mem *mem)
{
    (void)mem;
    return true;
}

static int describe(unsigned index, struct trl_device_info *info)
{
    struct host *host = world.current->host;
    (void)index;
    host->described++;
    snprintf(info->pci, sizeof(info->pci), "0000:%02x:00.0", (uint8_t)(1 + host->gpu));
    return TRL_OK;
}

/* The device is asked first, and answers for the host too, so that /proc is never read. */
static int identify(void *addr, uint64_t size, struct trl_mem *mem)
{
    *mem = (struct trl_mem){.fd = -1, .addr = addr, .size = size};
    mem->device.kind = memory_bytes(addr) == addr ? TRL_MEM_HOST : TRL_MEM_EMULATED;
    return TRL_OK;
}

static const struct trl_mem_kind host_kind = {
    .name = "cpu",
    .alloc = host_alloc,
    .free = release,
    .copy_engine_open = trl_stateless_copy_engine_open,
    .copy_engine_close = trl_stateless_copy_engine_close,
    .copy_start = host_copy_start,
    .copy_test = host_copy_test,
};

static int count(void)
{
    return 1;
}

/* Only so that `near` can name the device. */
static const struct trl_mem_kind gpu_kind = {.name = "cuda", .count = count, .describe = describe};

static const struct trl_mem_kind device_kind = {
    .name = "emulated",
    .describe = describe,
    .identify = identify,
    .alloc = device_alloc,
    .free = release,
    .store = store,
    .load = load,
    .needs_flush = needs_flush,
    .pin = pin,
    .unpin = unpin,
    .copy_engine_open = trl_stateless_copy_engine_open,
    .copy_engine_close = trl_stateless_copy_engine_close,
    .copy_start = device_copy_start,
    .copy_test = device_copy_test,
    .mark = mark,
    .mark_test = mark_test,
    .mark_free = mark_free,
};
