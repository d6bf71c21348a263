/* SPDX-License-Identifier: Apache-2.0 */
/* Host memory. Where it is a file's mapping, `priv` is the start of that mapping. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "mem/kinds.h"
#include "mem/mapped.h"
#include "mem/memfd.h"

#define NUMA_NODES 1024
/* A larger allocation may be sparse, and gets its pages as they are touched. */
#define COMMIT_MAX TRL_GIB

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* The kernel reads the signal set before it finds the request invalid, so nothing changes. */
static bool is_readable(const char *addr)
{
    const char *word = addr - (uintptr_t)addr % sizeof(uint64_t);
    return !syscall(SYS_rt_sigprocmask, -1, word, NULL, sizeof(uint64_t)) || errno != EFAULT;
}

static int host_identify(void *addr, uint64_t size, struct trl_mem *mem)
{
    /* This flushes nothing. It walks the range's mappings, not its pages, and fails at a hole. */
    struct trl_pages pages = trl_pages_of(addr, size, (uint64_t)getpagesize());
    if (size && syscall(SYS_msync, pages.addr, pages.size, MS_ASYNC) && errno == ENOMEM)
        return trl_fail(TRL_EFAULT,
                        "the %" PRIu64 " bytes at %p are not all mapped; check the address and "
                        "the size",
                        size, addr);
    /* Addresses that a GPU has freed, or only reserved, are mapped without access. */
    if (size && !(is_readable(addr) && is_readable((char *)addr + size - 1)))
        return trl_fail(TRL_EFAULT,
                        "the %" PRIu64 " bytes at %p are neither readable nor allocated on a GPU; "
                        "check the address and the size",
                        size, addr);
    *mem = (struct trl_mem){.fd = -1, .addr = addr, .size = size};
    return TRL_OK;
}

/* Only a preference: containers often forbid the call, and a full node must spill over. */
static void prefer_node(char *addr, uint64_t size, int node)
{
    unsigned long mask[NUMA_NODES / LONG_BIT] = {0};
    if (node < 0 || node >= NUMA_NODES)
        return;
    mask[node / LONG_BIT] = 1UL << (node % LONG_BIT);
    syscall(SYS_mbind, addr, size, MPOL_PREFERRED, mask, NUMA_NODES + 1UL, 0U);
}

/*
 * Most systems give shared memory no huge pages on a fault, but from Linux 6.1 do on this request,
 * which needs one page to start from. That is also faster than 512 faults, here and in each peer.
 */
static void commit_huge_pages(char *addr, uint64_t size)
{
    for (uint64_t at = 0; at < size; at += TRL_HUGE_PAGE) {
        addr[at] = 0;
        if (madvise(addr + at, TRL_HUGE_PAGE, MADV_COLLAPSE))
            return;
    }
}

/* Where a sandbox forbids memory files. The shm rail cannot work there, so nobody would map it. */
static int alloc_private(uint64_t size, int numa_node, struct trl_mem *mem)
{
    char *addr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (addr == MAP_FAILED)
        return trl_fail_errno(errno, "cannot allocate %" PRIu64 " bytes", size);
    prefer_node(addr, size, numa_node);
    *mem = (struct trl_mem){.fd = -1, .addr = addr, .size = size};
    return TRL_OK;
}

static int host_alloc(unsigned index, uint64_t size, int numa_node, struct trl_mem *mem)
{
    (void)index;
    char *addr = NULL;
    int fd = trl_memfd_create("tensorrail", size, &addr);
    if (fd == TRL_ESYSTEM)
        return alloc_private(size, numa_node, mem);
    if (fd < 0)
        return fd;
    prefer_node(addr, size, numa_node);
    if (size <= COMMIT_MAX)
        commit_huge_pages(addr, size);
    *mem = (struct trl_mem){.fd = fd, .addr = addr, .size = size, .priv = addr};
    return TRL_OK;
}

static void host_free(struct trl_mem *mem)
{
    munmap(mem->addr, mem->size);
    if (mem->fd >= 0)
        close(mem->fd);
}

static int host_store(const struct trl_mem *mem, char *to, const void *from, uint64_t size)
{
    if (mem->truncatable)
        return trl_mapped_store(to, from, size);
    if (size)
        memmove(to, from, size);
    return TRL_OK;
}

static int host_load(const struct trl_mem *mem, void *to, const char *from, uint64_t size)
{
    return mem->truncatable ? trl_mapped_load(to, from, size) : host_store(mem, to, from, size);
}

static int host_dma(const struct trl_mem *mem, unsigned attempt, struct trl_dma *dma)
{
    if (attempt)
        return TRL_EAGAIN;
    *dma = (struct trl_dma){.method = "pinned",
                            .dmabuf_fd = -1,
                            .addr = mem->addr,
                            .iova = (uintptr_t)mem->addr,
                            .size = mem->size};
    return TRL_OK;
}

static int host_share(const struct trl_mem *mem, struct trl_share *share)
{
    if (mem->fd < 0)
        return trl_fail(TRL_ENOTSUP, "peers can map host memory only if trl_region_alloc made it");
    return trl_memfd_share(mem->fd, (uint64_t)(mem->addr - (char *)mem->priv), mem, share);
}

static int host_attach(const struct trl_share *share, unsigned index, struct trl_mem *mem)
{
    (void)index;
    uint64_t offset = 0;
    char *base = NULL;
    int status = trl_memfd_check(share, TRL_MEM_HOST, &offset);
    if (!status)
        status = trl_memfd_map(share->fds[0], offset + share->size, PROT_READ, &base);
    if (status)
        return status;
    *mem = (struct trl_mem){
        .read_only = true, .fd = -1, .addr = base + offset, .size = share->size, .priv = base};
    return TRL_OK;
}

static void host_detach(struct trl_mem *mem)
{
    munmap(mem->priv, (size_t)(mem->addr - (char *)mem->priv) + mem->size);
}

static int copy_mapped(struct trl_copy *copy)
{
    if (copy->digest)
        return trl_digest_mapped(copy->local, copy->blocks, copy->count, &copy->sum);
    int status = TRL_OK;
    for (uint64_t i = 0, packed = 0; !status && i < copy->count; packed += copy->blocks[i++].size) {
        const struct trl_block *block = &copy->blocks[i];
        char *near = copy->local + block->local;
        char *far = copy->other + (copy->packed ? packed : block->remote);
        status = copy->to_local ? trl_mapped_store_until(near, far, block->size, copy->until)
                                : trl_mapped_load(far, near, block->size);
    }
    return status;
}

static int host_copy_start(struct trl_copy_engine *engine, struct trl_copy *copy)
{
    (void)engine;
    if (copy->truncatable || copy->until)
        return copy_mapped(copy);
    if (copy->digest)
        copy->sum = trl_digest_now(copy->local, copy->blocks, copy->count);
    else
        trl_copy_now(copy, copy->local, copy->other);
    return TRL_OK;
}

static int host_copy_test(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait)
{
    (void)engine, (void)copy, (void)wait;
    return TRL_OK;
}

const struct trl_mem_kind trl_mem_host = {
    .name = "cpu",
    .identify = host_identify,
    .alloc = host_alloc,
    .free = host_free,
    .store = host_store,
    .load = host_load,
    .dma = host_dma,
    .share = host_share,
    .attach = host_attach,
    .detach = host_detach,
    .copy_engine_open = trl_stateless_copy_engine_open,
    .copy_engine_close = trl_stateless_copy_engine_close,
    .copy_start = host_copy_start,
    .copy_test = host_copy_test,
    .mark = trl_stream_mark,
    .mark_test = trl_stream_mark_test,
    .mark_free = trl_stream_mark_free,
};
