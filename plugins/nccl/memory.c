/* SPDX-License-Identifier: Apache-2.0 */
/* Registered memory. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

#define LINE_WORDS 16 /* in an LL128 line, whose last word is its flag */

/* A registration with the rails, shared by all the memories that lie inside it. */
struct pin {
    struct pin *next;
    trl_region *region;
    struct memory *memories;
};

static bool covers(const struct memory *outer, const struct memory *inner)
{
    uintptr_t offset = (uintptr_t)inner->addr - (uintptr_t)outer->addr;
    return outer->on_host == inner->on_host && offset <= outer->size &&
           inner->size <= outer->size - offset;
}

/* Only a memory that is still registered shows that the pin's pages are still the ones there. */
static struct pin *find_pin(const struct memory *memory)
{
    for (struct pin *pin = memory->device->pins; pin; pin = pin->next)
        for (const struct memory *other = pin->memories; other; other = other->next)
            if (covers(other, memory))
                return pin;
    return NULL;
}

static nccl_result check_reach(const struct memory *memory, trl_region *region)
{
    struct trl_region_info info = TRL_INIT(trl_region_info);
    int status = trl_region_describe(region, &info);
    if (status)
        return fail_call(status, "cannot register memory");
    bool direct =
        __builtin_popcountll(info.direct_rails) == trl_node_rail_count(memory->device->node);
    if (memory->size && !direct && strcmp(info.device, "cpu") != 0)
        return fail(NCCL_SYSTEM_ERROR, "%s cannot reach the %zu bytes at %p on %s: %s",
                    memory->device->name, memory->size, (void *)memory->addr, info.device,
                    info.reason);
    return NCCL_OK;
}

/* It can take seconds, so it runs without the lock. */
static nccl_result make_pin(const struct memory *memory, const struct trl_region_opts *opts,
                            struct pin **out)
{
    struct pin *pin = calloc(1, sizeof(*pin));
    if (!pin)
        return fail_memory();
    int status =
        trl_region_register(memory->device->node, memory->addr, memory->size, opts, &pin->region);
    nccl_result result =
        status ? fail_call(status, "cannot register memory") : check_reach(memory, pin->region);
    if (!result) {
        *out = pin;
        return NCCL_OK;
    }
    trl_region_release(pin->region);
    free(pin);
    return result;
}

static void join_pin(struct memory *memory, struct pin *pin)
{
    if (!pin->memories) {
        pin->next = memory->device->pins;
        memory->device->pins = pin;
    }
    memory->pin = pin;
    memory->region = pin->region;
    memory->next = pin->memories;
    pin->memories = memory;
}

static nccl_result add(void *comm, void *data, size_t size, int type,
                       const struct trl_region_opts *opts, void **out)
{
    struct device *device = ((struct comm *)comm)->device;
    *out = NULL;
    if (type != NCCL_HOST && !(type == NCCL_CUDA && device->gpudirect))
        return fail(NCCL_INVALID_USAGE, "%s does not offer memory of type %d", device->name, type);
    struct memory *memory = calloc(1, sizeof(*memory));
    if (!memory)
        return fail_memory();
    *memory = (struct memory){.device = device,
                              .addr = data,
                              .size = size,
                              .on_host = type == NCCL_HOST,
                              .holds_flags = is_flag_buffer_size(size)};
    device_lock(device);
    struct pin *pin = find_pin(memory);
    if (!pin) {
        device_unlock(device);
        nccl_result result = make_pin(memory, opts, &pin);
        if (result) {
            free(memory);
            return result;
        }
        device_lock(device);
    }
    join_pin(memory, pin);
    device_unlock(device);
    *out = memory;
    return NCCL_OK;
}

nccl_result memory_register(void *comm, void *data, size_t size, int type, void **out)
{
    return add(comm, data, size, type, NULL, out);
}

/* NCCL chose how to export it: on Grace, its dma-buf leads over PCIe where the NIC needs that. */
nccl_result memory_register_dmabuf(void *comm, void *data, size_t size, int type, uint64_t offset,
                                   int fd, void **out)
{
    struct trl_region_opts opts =
        TRL_INIT(trl_region_opts, .flags = fd < 0 ? 0 : TRL_REGION_DMABUF, .dmabuf_fd = fd,
                 .dmabuf_offset = offset + (uintptr_t)data % (uintptr_t)getpagesize());
    return add(comm, data, size, type, &opts, out);
}

/* Returns the pin's region if this was its last memory. */
static trl_region *leave_pin(const struct memory *memory)
{
    struct pin *pin = memory->pin, **pin_link = &memory->device->pins;
    struct memory **link = &pin->memories;
    while (*link != memory)
        link = &(*link)->next;
    *link = memory->next;
    if (pin->memories)
        return NULL;
    while (*pin_link != pin)
        pin_link = &(*pin_link)->next;
    *pin_link = pin->next;
    free(pin);
    return memory->region;
}

nccl_result memory_deregister(void *comm, void *handle)
{
    struct memory *memory = handle;
    (void)comm;
    if (!memory)
        return NCCL_OK;
    struct device *device = memory->device;
    device_lock(device);
    /* Requests are left only after an abort. */
    for (uint32_t i = 0; memory->users && i < device->capacity; i++)
        if (device->comms[i] && requests_use(device->comms[i], memory))
            comm_drain(device->comms[i]);
    trl_region_release(memory->shadow);
    trl_region *region = leave_pin(memory);
    free(memory);
    /* Deregistering can take long. The region outlives its node, should that close meanwhile. */
    device_leave(device);
    trl_region_release(region);
    return NCCL_OK;
}

size_t memory_room(const struct device *device, const struct memory *memory, const void *data)
{
    if (!memory || memory->device != device)
        return 0;
    uintptr_t offset = (uintptr_t)data - (uintptr_t)memory->addr;
    return offset < memory->size ? memory->size - offset : 0;
}

nccl_result fail_outside(const void *data, size_t size)
{
    return fail(NCCL_INVALID_ARGUMENT, "the %zu bytes at %p lie outside their registration", size,
                data);
}

/* LL keeps a flag beside its data in each word, so words are stored whole. Neither memcpy nor the
 * kernel's copy from a socket promises that, or any order. */
void memory_reveal(char *to, const char *from, size_t size)
{
    size_t words = (uintptr_t)to % sizeof(uint64_t) ? 0 : size / sizeof(uint64_t);
    for (size_t i = 0; i < words; i++) {
        uint64_t word;
        memcpy(&word, from + i * sizeof(word), sizeof(word));
        if (i % LINE_WORDS == LINE_WORDS - 1)
            __atomic_store_n((uint64_t *)to + i, word, __ATOMIC_RELEASE);
        else
            __atomic_store_n((uint64_t *)to + i, word, __ATOMIC_RELAXED);
    }
    size_t copied = words * sizeof(uint64_t);
    memcpy(to + copied, from + copied, size - copied);
}
