/* SPDX-License-Identifier: Apache-2.0 */
/* Parses and names devices, and keeps one copy engine for each. */
#include "mem/mem.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "mem/kinds.h"
#include "mem/mapped.h"
#include "mem/prefetch.h"

const struct trl_mem_kind *trl_mem_kinds[TRL_MEM_KINDS] = {
    [TRL_MEM_HOST] = &trl_mem_host,
    [TRL_MEM_CUDA] = &trl_mem_cuda,
    [TRL_MEM_EMULATED] = &trl_mem_emulated,
};

struct trl_copy_engine_entry {
    struct trl_copy_engine_entry *next;
    struct trl_device device;
    struct trl_copy_engine *engine;
};

/* Reads "" or ":N". */
static bool parse_index(const char *text, uint16_t *index)
{
    *index = 0;
    if (!*text)
        return true;
    size_t digits = strspn(text + 1, "0123456789");
    if (*text != ':' || !digits || digits > 4 || text[1 + digits])
        return false;
    *index = (uint16_t)strtoul(text + 1, NULL, 10);
    return true;
}

int trl_device_parse(const char *text, struct trl_device *device)
{
    for (unsigned kind = 0; kind < TRL_MEM_KINDS; kind++) {
        const char *name = trl_mem_kinds[kind]->name;
        size_t length = strlen(name);
        uint16_t index = 0;
        if (strncmp(text, name, length) != 0)
            continue;
        if (trl_mem_kinds[kind]->count ? parse_index(text + length, &index) : !text[length]) {
            *device = (struct trl_device){(uint16_t)kind, index};
            return TRL_OK;
        }
    }
    return trl_fail(TRL_EINVAL, "unknown device \"%.64s\"; use cpu, cuda:N or emulated", text);
}

void trl_device_text(struct trl_device device, char *text, size_t capacity)
{
    const struct trl_mem_kind *kind = trl_mem_kinds[device.kind];
    if (kind->count)
        snprintf(text, capacity, "%s:%u", kind->name, device.index);
    else
        snprintf(text, capacity, "%s", kind->name);
}

int trl_mem_identify(int maps, void *addr, uint64_t size, bool brief, struct trl_mem *mem)
{
    if (size > (uint64_t)INT64_MAX || (uintptr_t)addr > (uint64_t)INT64_MAX - size)
        return trl_fail(TRL_EFAULT, "the %" PRIu64 " bytes at %p are not mapped", size, addr);
    /* The host comes last: a device's addresses are mapped too, though without access. */
    for (unsigned kind = TRL_MEM_KINDS - 1; kind != TRL_MEM_HOST; kind--) {
        int status = trl_mem_kinds[kind]->identify(addr, size, mem);
        if (status != TRL_EAGAIN)
            return status;
    }
    if (trl_maps_are_plain(maps, addr, size)) {
        *mem = (struct trl_mem){.fd = -1, .addr = addr, .size = size};
        return TRL_OK;
    }
    int status = trl_mem_host.identify(addr, size, mem);
    if (!status)
        mem->truncatable = trl_maps_have_file(maps, addr, size, brief);
    return status;
}

void trl_copy_now(const struct trl_copy *copy, char *local, char *other)
{
    uint64_t packed = 0;
    for (uint32_t i = 0; i < copy->count; i++) {
        const struct trl_block *block = &copy->blocks[i];
        if (i + TRL_PREFETCH_BLOCKS < copy->count) {
            const struct trl_block *ahead = block + TRL_PREFETCH_BLOCKS;
            trl_prefetch_block(local + ahead->local, ahead->size);
        }
        char *near = local + block->local;
        char *far = other + (copy->packed ? packed : block->remote);
        memmove(copy->to_local ? near : far, copy->to_local ? far : near, block->size);
        packed += block->size;
    }
}

int trl_stateless_copy_engine_open(unsigned index, struct trl_copy_engine **engine)
{
    (void)index;
    static max_align_t stateless;
    *engine = (struct trl_copy_engine *)&stateless;
    return TRL_OK;
}

void trl_stateless_copy_engine_close(struct trl_copy_engine *engine)
{
    (void)engine;
}

static struct trl_copy_engine_entry *find_copy_engine(const struct trl_copy_engines *set,
                                                      struct trl_device device)
{
    struct trl_copy_engine_entry *entry = set->first;
    while (entry && !trl_device_equal(entry->device, device))
        entry = entry->next;
    return entry;
}

/* If two threads race, the first copy engine stays in use, since marks and copies belong to it. */
int trl_copy_engines_open(struct trl_copy_engines *set, struct trl_device device,
                          struct trl_runner *runner)
{
    if (find_copy_engine(set, device))
        return TRL_OK;
    struct trl_copy_engine_entry *entry = calloc(1, sizeof(*entry)), **end = &set->first;
    if (!entry)
        return trl_fail_memory();
    runner->unlock(runner);
    int status = trl_mem_kinds[device.kind]->copy_engine_open(device.index, &entry->engine);
    runner->lock(runner);
    if (status) {
        free(entry);
        return status;
    }
    while (*end)
        end = &(*end)->next;
    entry->device = device;
    *end = entry;
    return TRL_OK;
}

int trl_copy_engines_get(struct trl_copy_engines *set, struct trl_device device,
                         struct trl_copy_engine **engine)
{
    assert(device.kind != TRL_MEM_CUDA || trl_mutexes_held <= 0 || find_copy_engine(set, device));
    int status = trl_copy_engines_open(set, device, &trl_in_place);
    if (!status)
        *engine = find_copy_engine(set, device)->engine;
    return status;
}

void trl_copy_engines_close(struct trl_copy_engines *set)
{
    while (set->first) {
        struct trl_copy_engine_entry *entry = set->first;
        set->first = entry->next;
        trl_mem_kinds[entry->device.kind]->copy_engine_close(entry->engine);
        free(entry);
    }
}
