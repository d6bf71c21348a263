/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A device for machines that have none. Its memory is one file mapped twice: everyone else sees an
 * address that faults when touched, and only this file and the NIC use the alias. It is as strict
 * as a GPU: copies end later than they start, and reach only host memory that was pinned.
 */
#include "mem/emulated.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "mem/kinds.h"
#include "mem/memfd.h"

struct mapping {
    struct trl_list entry;
    char *addr, *alias;
    uint64_t size;
    int fd; /* -1 unless it was allocated here */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct trl_list on_device = {&on_device, &on_device};
static struct trl_list pinned = {&pinned, &pinned};

static int remember(struct trl_list *list, struct mapping value, struct mapping **mapping)
{
    *mapping = malloc(sizeof(value));
    if (!*mapping)
        return trl_fail_memory();
    **mapping = value;
    pthread_mutex_lock(&lock);
    trl_list_prepend(list, &(*mapping)->entry);
    pthread_mutex_unlock(&lock);
    return TRL_OK;
}

static struct mapping *find(struct trl_list *list, const char *addr, uint64_t size)
{
    struct mapping *found = NULL;
    pthread_mutex_lock(&lock);
    trl_list_each (mapping, list, struct mapping, entry) {
        if (trl_covers(mapping->addr, mapping->size, addr, trl_max(size, 1))) {
            found = mapping;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static char *alias_of(const struct mapping *mapping, const char *addr)
{
    return mapping->alias + (addr - mapping->addr);
}

static struct trl_mem part_of(struct mapping *mapping, char *addr, uint64_t size)
{
    return (struct trl_mem){.device = {TRL_MEM_EMULATED, 0},
                            .read_only = mapping->fd < 0,
                            .fd = -1,
                            .addr = addr,
                            .size = size,
                            .priv = mapping};
}

static int emulated_identify(void *addr, uint64_t size, struct trl_mem *mem)
{
    struct mapping *mapping = find(&on_device, addr, 1);
    if (!mapping)
        return TRL_EAGAIN;
    if (!trl_covers(mapping->addr, mapping->size, addr, size))
        return trl_fail(TRL_EFAULT, "the %" PRIu64 " bytes at %p run past their allocation", size,
                        addr);
    *mem = part_of(mapping, addr, size);
    return TRL_OK;
}

/* Adds the untouchable view of `file` to a mapping that has its alias, which a failure unmaps. */
static int publish(int file, struct mapping value, struct mapping **mapping)
{
    int status = trl_memfd_map(file, value.size, PROT_NONE, &value.addr);
    if (!status) {
        status = remember(&on_device, value, mapping);
        if (status)
            munmap(value.addr, value.size);
    }
    if (status)
        munmap(value.alias, value.size);
    return status;
}

static int emulated_alloc(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem)
{
    (void)index, (void)numa_node;
    struct mapping value = {.size = size}, *mapping = NULL;
    value.fd = trl_memfd_create("tensorrail-emulated", size, &value.alias);
    if (value.fd < 0)
        return value.fd;
    int status = publish(value.fd, value, &mapping);
    if (status) {
        close(value.fd);
        return status;
    }
    *mem = part_of(mapping, mapping->addr, size);
    return TRL_OK;
}

static void emulated_release(struct trl_mem *mem)
{
    struct mapping *mapping = mem->priv;
    pthread_mutex_lock(&lock);
    trl_list_remove(&mapping->entry);
    pthread_mutex_unlock(&lock);
    munmap(mapping->addr, mapping->size);
    munmap(mapping->alias, mapping->size);
    if (mapping->fd >= 0)
        close(mapping->fd);
    free(mapping);
}

static int emulated_store(const struct trl_mem *mem, char *to, const void *from, uint64_t size)
{
    trl_assert_unlocked();
    if (size)
        memcpy(alias_of(mem->priv, to), from, size);
    return TRL_OK;
}

static int emulated_load(const struct trl_mem *mem, void *to, const char *from, uint64_t size)
{
    trl_assert_unlocked();
    if (size)
        memcpy(to, alias_of(mem->priv, from), size);
    return TRL_OK;
}

static int export_dma_buf(struct trl_dma *dma)
{
    struct trl_emulated_export contents = {TRL_EMULATED_EXPORT, (uintptr_t)dma->addr, dma->size};
    int fd = memfd_create("tensorrail-emulated-dma-buf", MFD_CLOEXEC);
    if (fd < 0 || write(fd, &contents, sizeof(contents)) < 0) {
        int status = trl_fail_errno(errno, "cannot export emulated memory");
        if (fd >= 0)
            close(fd);
        return status;
    }
    dma->method = "dma-buf";
    dma->dmabuf_fd = fd;
    return TRL_OK;
}

static int emulated_dma(const struct trl_mem *mem, unsigned attempt, struct trl_dma *dma)
{
    /* Only the software NIC understands the export, and it sets this variable. */
    unsigned exports = getenv("TRL_EMULATED_DMA_BUF") != NULL;
    if (attempt > exports)
        return TRL_EAGAIN;
    struct trl_pages pages = trl_pages_of(mem->addr, mem->size, (uint64_t)getpagesize());
    *dma = (struct trl_dma){.method = "alias",
                            .dmabuf_fd = -1,
                            .addr = alias_of(mem->priv, pages.addr),
                            .iova = (uintptr_t)pages.addr,
                            .size = pages.size};
    return attempt < exports ? export_dma_buf(dma) : TRL_OK;
}

static bool emulated_needs_flush(const struct trl_mem *mem)
{
    (void)mem;
    return true;
}

static int emulated_share(const struct trl_mem *mem, struct trl_share *share)
{
    const struct mapping *mapping = mem->priv;
    if (mapping->fd < 0)
        return trl_fail(TRL_ENOTSUP, "a peer's memory cannot be passed on");
    return trl_memfd_share(mapping->fd, (uint64_t)(mem->addr - mapping->addr), mem, share);
}

static int emulated_attach(const struct trl_share *share, unsigned index, struct trl_mem *mem)
{
    (void)index;
    uint64_t offset = 0;
    int status = trl_memfd_check(share, TRL_MEM_EMULATED, &offset);
    if (status)
        return status;
    struct mapping value = {.size = offset + share->size, .fd = -1}, *mapping = NULL;
    status = trl_memfd_map(share->fds[0], value.size, PROT_READ, &value.alias);
    if (!status)
        status = publish(share->fds[0], value, &mapping);
    if (!status)
        *mem = part_of(mapping, mapping->addr + offset, share->size);
    return status;
}

static int emulated_pin(unsigned index, const struct trl_mem *host)
{
    (void)index;
    struct mapping value = {.addr = host->addr, .alias = host->addr, .size = host->size, .fd = -1};
    struct mapping *mapping = NULL;
    return remember(&pinned, value, &mapping);
}

static void emulated_unpin(unsigned index, const struct trl_mem *host)
{
    (void)index;
    pthread_mutex_lock(&lock);
    trl_list_each (mapping, &pinned, struct mapping, entry) {
        if (mapping->addr == host->addr && mapping->size == host->size) {
            trl_list_remove(&mapping->entry);
            free(mapping);
            break;
        }
    }
    pthread_mutex_unlock(&lock);
}

/* Finds the alias of one side's base, if one mapping holds all of that side's blocks. */
static int resolve(const struct trl_copy *copy, bool local, char **alias)
{
    uint64_t first = UINT64_MAX, end = 0;
    for (uint32_t i = 0; i < copy->count; i++) {
        const struct trl_block *block = &copy->blocks[i];
        uint64_t offset = local ? block->local : copy->packed ? end : block->remote;
        first = trl_min(first, offset);
        end = trl_max(end, offset + block->size);
    }
    bool host = !local && copy->other_host;
    char *base = local ? copy->local : copy->other;
    struct mapping *mapping = find(host ? &pinned : &on_device, base + first, end - first);
    if (!mapping)
        return trl_fail(TRL_EFAULT, "the emulated device cannot reach %p, which is not %s",
                        (void *)(base + first), host ? "pinned" : "its memory");
    *alias = alias_of(mapping, base);
    return TRL_OK;
}

static int emulated_copy_start(struct trl_copy_engine *engine, struct trl_copy *copy)
{
    copy->token = engine;
    return TRL_OK;
}

static int emulated_copy_test(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait)
{
    (void)engine;
    if (wait)
        trl_assert_unlocked();
    /* The first poll always comes too early. */
    bool early = copy->token && !wait;
    copy->token = NULL;
    if (early)
        return TRL_EAGAIN;
    if (trl_has_lapsed(copy->until))
        return trl_fail_lease();
    char *local = NULL, *other = NULL;
    int status = copy->count ? resolve(copy, true, &local) : TRL_OK;
    if (!status && copy->digest)
        copy->sum = trl_digest_now(local, copy->blocks, copy->count);
    if (status || copy->digest || !copy->count)
        return status;
    status = resolve(copy, false, &other);
    if (!status)
        trl_copy_now(copy, local, other);
    return status;
}

const struct trl_mem_kind trl_mem_emulated = {
    .name = "emulated",
    .identify = emulated_identify,
    .alloc = emulated_alloc,
    .free = emulated_release,
    .store = emulated_store,
    .load = emulated_load,
    .dma = emulated_dma,
    .needs_flush = emulated_needs_flush,
    .share = emulated_share,
    .attach = emulated_attach,
    .detach = emulated_release,
    .pin = emulated_pin,
    .unpin = emulated_unpin,
    .copy_engine_open = trl_stateless_copy_engine_open,
    .copy_engine_close = trl_stateless_copy_engine_close,
    .copy_start = emulated_copy_start,
    .copy_test = emulated_copy_test,
    .mark = trl_stream_mark,
    .mark_test = trl_stream_mark_test,
    .mark_free = trl_stream_mark_free,
};
