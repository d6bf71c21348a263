/* SPDX-License-Identifier: Apache-2.0 */
/* Registering host and device memory. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/log.h"
#include "mem/dma.h"
#include "rail/verbs/verbs.h"

int trl_verbs_fail_locking(int error, const char *format, ...)
{
    char what[TRL_REASON_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(what, sizeof(what), format, args);
    va_end(args);

    struct rlimit limit;
    /* EPERM is how the kernel reports a limit of 0. */
    if (getrlimit(RLIMIT_MEMLOCK, &limit) ||
        (error != ENOMEM && (error != EPERM || limit.rlim_cur)))
        return trl_fail_errno(error, "%s", what);
    if (limit.rlim_cur == RLIM_INFINITY)
        return trl_fail(
            TRL_ELIMIT,
            "%s: memlock is unlimited, so the limit is free memory, the NIC's tables or "
            "the cgroup's rdma.max; see dmesg",
            what);
    return trl_fail(TRL_ELIMIT,
                    "%s: the memlock limit is %llu KiB; raise it with `ulimit -l unlimited` "
                    "(systemd: LimitMEMLOCK=infinity; Docker: --ulimit memlock=-1), or grant "
                    "CAP_IPC_LOCK",
                    what, (unsigned long long)(limit.rlim_cur / TRL_KIB));
}

static unsigned access_for(const struct verbs_port *port, const struct trl_mem *mem)
{
    const struct trl_settings *settings = port->rail.env->settings;
    unsigned access = IBV_ACCESS_REMOTE_READ;
    if (!mem->read_only)
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    /* Relaxed writes may pass each other, but never a read or the completion of an immediate,
     * and nothing here polls the payload. Memory that needs a flush is on another PCIe path
     * than those completions and relies on the order of the flush's read, so it stays strict. */
    bool flushed = trl_mem_needs_flush(mem, settings->force_flush);
    return flushed || !settings->verbs_relaxed_ordering ? access
                                                        : access | IBV_ACCESS_RELAXED_ORDERING;
}

/* Returns 0 or an errno. */
static int register_dma(const struct verbs_port *port, const struct trl_dma *dma, unsigned access,
                        struct verbs_reg *reg)
{
    if (dma->dmabuf_fd >= 0) {
        /* The kernel allows no windows on these. */
        errno = EOPNOTSUPP;
        if (trl_ibv.reg_dmabuf_mr)
            reg->mr = trl_ibv.reg_dmabuf_mr(port->pd, dma->dmabuf_offset, dma->size, dma->iova,
                                            dma->dmabuf_fd, (int)access);
        return reg->mr ? 0 : errno;
    }
    if (port->windows) {
        reg->mr =
            trl_ibv.reg_mr(port->pd, dma->addr, dma->size, dma->iova, access | IBV_ACCESS_MW_BIND);
        reg->bindable = reg->mr != NULL;
        /* The right to bind pins the pages for writing, which a read-only mapping refuses. */
        if (reg->mr || errno == ENOMEM)
            return reg->mr ? 0 : ENOMEM;
    }
    reg->mr = trl_ibv.reg_mr(port->pd, dma->addr, dma->size, dma->iova, access);
    return reg->mr ? 0 : errno;
}

void trl_verbs_find_data_direct(struct verbs_port *port)
{
    struct trl_rail *rail = &port->rail;
    char path[sizeof(rail->nic.pci_path)];
    size_t root = (size_t)snprintf(path, sizeof(path), "%s", trl_rdma_sysfs());
    if (!port->mlx5 || !trl_ibv.mlx5_data_direct_path || root >= sizeof(path) ||
        trl_ibv.mlx5_data_direct_path(port->context, path + root, sizeof(path) - root))
        return;
    rail->nic.data_direct = true;
    memcpy(rail->nic.pci_path, path, sizeof(path));
    size_t used = strlen(rail->detail);
    snprintf(rail->detail + used, sizeof(rail->detail) - used, ", Data Direct");
}

/* It reaches only the GPUs that share its PCIe switch. Its writes are always flushed, and so are
 * never relaxed. */
static int register_data_direct(const struct verbs_port *port, const struct trl_mem *mem,
                                unsigned access, struct verbs_reg *reg)
{
    struct trl_dma dma;
    int status = trl_dma_get_pcie(mem, &dma);
    if (status)
        return status;
    if (dma.dmabuf_fd < 0)
        return trl_fail(TRL_ENOTSUP, "the memory has no dma-buf");
    reg->mr = trl_ibv.mlx5_reg_dmabuf_mr(
        port->pd, dma.dmabuf_offset, dma.size, dma.iova, dma.dmabuf_fd,
        (int)(access & ~IBV_ACCESS_RELAXED_ORDERING), TRL_MLX5_ACCESS_DATA_DIRECT);
    if (reg->mr)
        return TRL_OK;
    return errno == ENOMEM ? trl_dma_fail_bar1(&dma) : trl_fail_errno(errno, "it refused the GPU");
}

static int fail_host(const struct verbs_port *port, const struct trl_mem *mem, int error)
{
    if (error == EFAULT || error == EOPNOTSUPP)
        return trl_fail(TRL_ENOTSUP,
                        "the kernel cannot pin this mapping, which may be a shared file, a device "
                        "or read-only; use anonymous memory, or a private mapping");
    if (mem->size > port->device.max_mr_size)
        return trl_fail(TRL_ELIMIT, "%s registers at most %llu bytes at once; use smaller regions",
                        port->name, (unsigned long long)port->device.max_mr_size);
    return trl_verbs_fail_locking(error, "cannot register %llu bytes with %s",
                                  (unsigned long long)mem->size, port->name);
}

static int register_memory(const struct verbs_port *port, const struct trl_mem *mem,
                           struct verbs_reg *reg)
{
    unsigned access = access_for(port, mem);
    if (port->rail.nic.data_direct && !trl_mem_is_host(mem)) {
        int status = register_data_direct(port, mem, access, reg);
        if (!status)
            return TRL_OK;
        trl_log(status == TRL_ELIMIT ? TRL_LOG_WARN : TRL_LOG_INFO,
                "%s cannot use Data Direct for this memory, and tries the way through the CPU: %s",
                port->name, trl_last_error());
    }
    char causes[TRL_ERROR_MAX / 2] = "";
    for (unsigned attempt = 0;; attempt++) {
        struct trl_dma dma;
        int status = trl_dma_get(mem, attempt, &dma);
        if (status == TRL_EAGAIN)
            break;
        if (status && status != TRL_ENOTSUP)
            return status;
        if (!status) {
            int error = register_dma(port, &dma, access, reg);
            if (reg->mr)
                return TRL_OK;
            /* The other rails can still carry the memory. */
            if (error == EIO || error == ENODEV)
                return trl_fail(TRL_ENOTSUP, "%s has failed; see dmesg, then open the node again",
                                port->name);
            if (trl_mem_is_host(mem))
                return fail_host(port, mem, error);
            if (error == ENOMEM && dma.dmabuf_fd >= 0)
                return trl_dma_fail_bar1(&dma);
            char text[64];
            if (error == ENOMEM)
                trl_verbs_fail_locking(error, "%s", dma.method);
            else
                trl_error_set("%s: %s", dma.method, strerror_r(error, text, sizeof(text)));
        }
        size_t used = strlen(causes);
        snprintf(causes + used, sizeof(causes) - used, "%s%s", used ? "; " : "", trl_last_error());
    }
    return trl_fail(TRL_ENOTSUP,
                    "%s cannot register this device memory (%s); GPUDirect needs NVIDIA's open "
                    "kernel modules or nvidia-peermem",
                    port->name, causes);
}

int trl_verbs_reg(struct trl_rail *rail, const struct trl_mem *mem, void **out)
{
    if (!trl_mem_is_host(mem) && !rail->env->settings->gpudirect)
        return trl_fail(TRL_ENOTSUP, "the setting gpudirect is 0");
    struct verbs_reg *reg = calloc(1, sizeof(*reg));
    if (!reg)
        return trl_fail_memory();
    int status = register_memory(verbs_port_of(rail), mem, reg);
    if (status) {
        free(reg);
        return status;
    }
    *out = reg;
    return TRL_OK;
}

void trl_verbs_dereg(struct trl_rail *rail, void *handle)
{
    struct verbs_reg *reg = handle;
    (void)rail;
    trl_verbs_await_windows(reg);
    trl_ibv.dereg_mr(reg->mr);
    free(reg);
}
