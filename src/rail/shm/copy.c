/* SPDX-License-Identifier: Apache-2.0 */
/* Moving a peer's host memory here: from a mapping of it, or with process_vm_readv. */
#include <errno.h>
#include <string.h>
#include <sys/uio.h>

#include "mem/mapped.h"
#include "mem/prefetch.h"
#include "rail/shm/bypass.h"
#include "rail/shm/shm.h"

#define BLOCKS_PER_CALL 255

/*
 * The first part of each call fetches the peer's canary. One call reads one address space, so a
 * process that has taken over a dead peer's pid is found out, with no second call and no race.
 * Returns 0 or an errno, and adds to `landed` the bytes that it stored.
 */
static int read_process(const struct trl_shm_process *process, struct iovec *local, unsigned count,
                        struct iovec *remote, unsigned runs, uint64_t bytes, uint64_t *landed)
{
    uint64_t canary = ~process->canary;
    local[0] = (struct iovec){&canary, sizeof(canary)};
    remote[0] = (struct iovec){trl_shm_remote_ptr(process->canary_addr), sizeof(canary)};
    ssize_t moved = process_vm_readv(process->pid, local, count, remote, runs, 0);
    local[0].iov_base = NULL;
    *landed += moved > 0 ? (uint64_t)moved - trl_min((uint64_t)moved, sizeof(canary)) : 0;
    if (moved < 0 && errno != EFAULT)
        return errno;
    if (canary != process->canary)
        return ESRCH;
    return (uint64_t)moved == sizeof(canary) + bytes ? 0 : EFAULT;
}

int trl_shm_probe(const struct trl_shm_process *process)
{
    struct iovec local, remote;
    uint64_t landed = 0;
    return read_process(process, &local, 1, &remote, 1, 0, &landed);
}

static int status_of(int error)
{
    switch (error) {
    case 0:
        return TRL_OK;
    case EFAULT:
        return TRL_EFAULT;
    case ESRCH:
        return TRL_EPEERLOST;
    case EPERM:  /* the peer has changed its user, or made itself undumpable */
    case ENOSYS: /* or a seccomp filter has come */
        return TRL_ENOTSUP;
    case ENOMEM:
        return TRL_ENOMEM;
    default:
        return TRL_ESYSTEM;
    }
}

static int copy_from_process(struct trl_work *work, const struct trl_shm_process *process,
                             uint64_t *landed)
{
    struct iovec local[1 + BLOCKS_PER_CALL], remote[1 + BLOCKS_PER_CALL];
    int error = 0;
    for (uint32_t at = 0; !error && at < work->count;) {
        unsigned count = 1, runs = 1;
        uint64_t bytes = 0;
        for (; count < TRL_COUNT(local) && at < work->count; count++, at++) {
            const struct trl_block *block = &work->blocks[at];
            local[count] = (struct iovec){work->local.addr + block->local, block->size};
            /* The kernel pins each remote entry apart, while a local one is nearly free. */
            if (count > 1 && block->remote == block[-1].remote + block[-1].size)
                remote[runs - 1].iov_len += block->size;
            else
                remote[runs++] =
                    (struct iovec){trl_shm_remote_ptr(work->key.base + block->remote), block->size};
            bytes += block->size;
        }
        if (trl_has_lapsed(work->until))
            return TRL_EDEADLINE;
        if (work->until && trl_shm_recheck_key(work))
            break;
        error = read_process(process, local, count, remote, runs, bytes, landed);
    }
    return status_of(error);
}

/* memcpy bypasses the cache only for sizes far above a fragment, as it cannot see the whole op. */
static void copy_from_mapping(const struct trl_work *work, const char *base, bool bypass)
{
    for (uint32_t i = 0; i < work->count; i++) {
        const struct trl_block *block = &work->blocks[i];
        if (i + TRL_PREFETCH_BLOCKS < work->count) {
            const struct trl_block *ahead = block + TRL_PREFETCH_BLOCKS;
            trl_prefetch_block(base + ahead->remote, ahead->size);
            if (!bypass || ahead->size < TRL_BYPASS_MIN)
                trl_prefetch_block(work->local.addr + ahead->local, ahead->size);
        }
        if (bypass && block->size >= TRL_BYPASS_MIN)
            trl_bypass_copy(work->local.addr + block->local, base + block->remote, block->size);
        else
            memcpy(work->local.addr + block->local, base + block->remote, block->size);
    }
    if (bypass)
        trl_bypass_end();
}

/* The kernel survives a truncated file, and a pause cannot cut its copy in two. */
static int copy_by_kernel(struct trl_work *work, const char *base)
{
    int status = TRL_OK;
    for (uint32_t i = 0; !status && i < work->count && !trl_shm_recheck_key(work); i++) {
        const struct trl_block *block = &work->blocks[i];
        status = trl_mapped_store_until(work->local.addr + block->local, base + block->remote,
                                        block->size, work->until);
    }
    return status;
}

/* Once a lease has ended, not even zeros may land. */
static int store_zeros(const struct trl_work *work, char *to, uint64_t size)
{
    static char zeros[TRL_MIB]; /* not const, to stay out of the file */
    const struct trl_mem *mem = work->local.mem;
    if (work->until && trl_mem_is_host(mem))
        return trl_mapped_store_until(to, zeros, size, work->until);
    return trl_has_lapsed(work->until) ? TRL_EDEADLINE
                                       : trl_kind_of(mem)->store(mem, to, zeros, size);
}

static void erase(const struct trl_work *work, uint64_t bytes)
{
    for (const struct trl_block *block = work->blocks; bytes; block++) {
        for (uint64_t at = 0, size; at < block->size && bytes; at += size, bytes -= size) {
            size = trl_min(trl_min(block->size - at, bytes), TRL_MIB);
            if (store_zeros(work, work->local.addr + block->local + at, size))
                return;
        }
    }
}

int trl_shm_copied(struct trl_work *work, int status, uint64_t landed)
{
    int key_status = trl_shm_recheck_key(work);
    if (trl_likely(!key_status))
        return status;
    TRL_SLOW_UNDER_LOCK(erase(work, landed));
    return key_status;
}

static int copy(struct trl_work *work, uint64_t *landed)
{
    const struct trl_shm_read *read = trl_shm_read_of(work);
    const struct trl_shm_link *link = read->link;
    bool by_kernel = work->local.mem->truncatable || work->until;
    /* From a mapping, the kernel's copy takes a call for each block. */
    if (!read->source.share || (by_kernel && work->count > 1 &&
                                !(atomic_load(&link->own->refusals) & TRL_SHM_NO_PTRACE))) {
        int status = copy_from_process(work, &link->process, landed);
        if (status != TRL_ENOTSUP || !read->source.share)
            return status;
    }
    *landed = work->bytes;
    if (by_kernel)
        return copy_by_kernel(work, read->source.base);
    copy_from_mapping(work, read->source.base, read->host.stream);
    return TRL_OK;
}

void trl_shm_copy(struct trl_work *work)
{
    uint64_t landed = 0;
    /* The key may have been invalidated while the read waited for a worker. */
    int status = trl_shm_recheck_key(work);
    if (!status)
        status = copy(work, &landed);
    trl_shm_read_of(work)->host.status = trl_shm_copied(work, status, landed);
}
