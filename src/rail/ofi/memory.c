/* SPDX-License-Identifier: Apache-2.0 */
/* Registers host and device memory, once for all links, and exports keys. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "mem/dma.h"
#include "rail/ofi/ofi.h"
#include "rail/verbs/verbs.h"

#define KEY_ATTEMPTS 64
#define HOLD_ATTEMPTS 8

/* ---- The provider's registrations ----------------------------------------------------------- */

/* Keys are random, since whoever reaches an endpoint can try one. Short ones may collide. */
static int register_with_key(const struct ofi_rail *rail, struct fid_domain *domain,
                             struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr)
{
    size_t bits = 8 * rail->info->domain_attr->mr_key_size;
    int code = -FI_ENOKEY;
    if (ofi_needs(rail, FI_MR_PROV_KEY))
        return fi_mr_regattr(domain, attr, flags, mr);
    for (int i = 0; i < KEY_ATTEMPTS && code == -FI_ENOKEY; i++) {
        if (trl_random(&attr->requested_key, sizeof(attr->requested_key)))
            return -FI_EIO;
        attr->requested_key >>= bits && bits < 64 ? 64 - bits : 1;
        code = fi_mr_regattr(domain, attr, flags, mr);
    }
    return code;
}

static int make_mr(const struct ofi_rail *rail, struct fid_domain *domain, struct trl_device device,
                   const struct trl_dma *dma, uint64_t access, struct fid_mr **mr)
{
    union {
        char bytes[sizeof(struct fi_mr_attr) + OFI_GROWTH];
        struct fi_mr_attr attr;
    } request = {{0}};
    struct fi_mr_attr *attr = &request.attr;
    struct iovec range = {dma->addr, dma->size};
    struct ofi_dmabuf dmabuf = {dma->dmabuf_fd, dma->dmabuf_offset, dma->size,
                                (void *)(uintptr_t)(dma->iova - dma->dmabuf_offset)};
    bool by_dmabuf = dma->dmabuf_fd >= 0;
    attr->mr_iov = by_dmabuf ? (const void *)&dmabuf : &range;
    attr->iov_count = 1;
    attr->access = access;
    if (device.kind == TRL_MEM_CUDA) {
        attr->iface = FI_HMEM_CUDA;
        attr->device.cuda = device.index;
    }
    struct fid_mr *made = NULL;
    int code = register_with_key(rail, domain, attr, by_dmabuf ? OFI_MR_DMABUF : 0, &made);
    if (code == -FI_ENOMEM && by_dmabuf)
        return trl_dma_fail_bar1(dma);
    if ((code == -FI_ENOMEM || code == -EPERM) && rail->pins)
        return trl_verbs_fail_locking(-code, "cannot register %llu bytes",
                                      (unsigned long long)dma->size);
    if (code)
        return trl_fi_fail(code, "cannot register %llu bytes", (unsigned long long)dma->size);
    *mr = made;
    return TRL_OK;
}

static int make_host_mr(const struct ofi_rail *rail, struct fid_domain *domain, void *addr,
                        uint64_t size, uint64_t access, struct fid_mr **mr)
{
    struct trl_dma dma = {.dmabuf_fd = -1, .addr = addr, .size = size};
    return make_mr(rail, domain, (struct trl_device){TRL_MEM_HOST, 0}, &dma, access, mr);
}

/* Closes the registration if it fails. */
static int bind_mr(const struct ofi_ep_set *eps, struct fid_mr **mr)
{
    if (!ofi_needs(eps->rail, FI_MR_ENDPOINT))
        return TRL_OK;
    int code = fi_mr_bind(*mr, &eps->endpoints[OFI_DATA]->fid, 0);
    if (!code)
        code = fi_mr_enable(*mr);
    if (code)
        trl_ofi_deregister(mr);
    return code ? trl_fi_fail(code, "cannot bind a registration to the endpoint") : TRL_OK;
}

int trl_ofi_register(struct ofi_ep_set *eps, char *addr, uint64_t size, uint64_t access,
                     struct fid_mr **mr)
{
    int status = make_host_mr(eps->rail, eps->domain, addr, size, access, mr);
    return status || !(access & FI_REMOTE_WRITE) ? status : bind_mr(eps, mr);
}

void trl_ofi_deregister(struct fid_mr **mr)
{
    if (*mr)
        fi_close(&(*mr)->fid);
    *mr = NULL;
}

/* ---- Regions -------------------------------------------------------------------------------- */

static int try_dma(struct ofi_rail *rail, struct fid_domain *domain, struct ofi_reg *reg,
                   const struct trl_dma *dma)
{
    uint64_t access =
        FI_WRITE | FI_REMOTE_READ | (reg->mem->read_only ? 0 : FI_READ | FI_REMOTE_WRITE);
    if (dma->dmabuf_fd >= 0 && trl_fi.api < FI_VERSION(1, 20))
        return trl_fail(TRL_ENOTSUP, "it needs libfabric 1.20");
    reg->iova = dma->iova;
    reg->start = dma->dmabuf_fd >= 0 ? (char *)(uintptr_t)dma->iova : dma->addr;
    return make_mr(rail, domain, reg->mem->device, dma, access, &reg->mr);
}

static int try_each_dma(struct ofi_rail *rail, struct fid_domain *domain, struct ofi_reg *reg,
                        const struct trl_mem *mem)
{
    char causes[TRL_ERROR_MAX / 2] = "";
    for (unsigned attempt = 0;; attempt++) {
        struct trl_dma dma;
        int status = trl_dma_get(mem, attempt, &dma);
        if (status == TRL_EAGAIN)
            break;
        if (status && status != TRL_ENOTSUP)
            return status;
        if (!status) {
            status = try_dma(rail, domain, reg, &dma);
            if (!status || (status == TRL_ELIMIT && (trl_mem_is_host(mem) || dma.dmabuf_fd >= 0)))
                return status;
            trl_error_set("%s: %s", dma.method, trl_last_error());
        }
        size_t used = strlen(causes);
        snprintf(causes + used, sizeof(causes) - used, "%s%s", used ? "; " : "", trl_last_error());
    }
    return trl_fail(TRL_ENOTSUP, "the provider cannot reach this memory (%s); %s", causes,
                    trl_mem_is_host(mem)
                        ? "use anonymous memory, or a private mapping"
                        : "GPUDirect needs NVIDIA's open kernel modules or a peer-memory module");
}

/* Called with the rail's mutex, which it drops while a NIC pins the memory. The registration stays
 * closed if it needs endpoints and there are none. */
static int open_reg(struct ofi_rail *rail, struct ofi_reg *reg, const struct trl_mem *mem)
{
    int status = TRL_OK;
    if (rail->domain) {
        reg->opening = true;
        pthread_mutex_unlock(&rail->mutex);
        status = try_each_dma(rail, rail->domain, reg, mem);
        pthread_mutex_lock(&rail->mutex);
        reg->opening = false;
        pthread_cond_broadcast(&rail->opened);
    } else if (rail->bound) {
        status = try_each_dma(rail, rail->bound->domain, reg, mem);
    }
    if (ofi_binds(rail) && !rail->bound)
        trl_ofi_deregister(&reg->mr);
    else if (!status && ofi_binds(rail))
        status = bind_mr(rail->bound, &reg->mr);
    if (reg->mr) {
        reg->key = fi_mr_key(reg->mr);
        reg->desc = fi_mr_desc(reg->mr);
        reg->state = OFI_REG_OPEN;
    }
    return status;
}

static int check_memory(const struct ofi_rail *rail, const struct trl_mem *mem)
{
    bool native = rail->base.nic.flags & TRL_RAIL_NATIVE_RDMA;
    if (mem->truncatable && !native)
        return trl_fail(TRL_ENOTSUP, "the memory may map a file, and the provider's copies would "
                                     "crash if that were truncated; use trl_region_alloc");
    if (trl_mem_is_host(mem))
        return TRL_OK;
    if (!rail->base.env->settings->gpudirect)
        return trl_fail(TRL_ENOTSUP, "the setting gpudirect is 0");
    if (rail->traits.copies_with_cuda)
        return trl_fail(TRL_ENOTSUP,
                        "the provider would reach GPU memory by CUDA copies, which "
                        "can deadlock with a kernel; %s",
                        ofi_provider_is(rail->info, "cxi")
                            ? "install GDRCopy, and a libfabric that was built with it"
                            : "GPUDirect needs an instance type that has it, and NVIDIA's open "
                              "kernel modules");
    if (mem->device.kind == TRL_MEM_CUDA && !(rail->info->caps & FI_HMEM))
        return trl_fail(TRL_ENOTSUP, "the provider has no NIC that reaches GPU memory, or this "
                                     "libfabric was built without CUDA");
    return TRL_OK;
}

int trl_ofi_reg(struct trl_rail *base, const struct trl_mem *mem, void **out)
{
    struct ofi_rail *rail = ofi_rail_of(base);
    int status = check_memory(rail, mem);
    if (status || !rail->address.rdma)
        return status;
    struct ofi_reg *reg = calloc(1, sizeof(*reg));
    if (!reg)
        return trl_fail_memory();
    reg->mem = mem;
    reg->state = OFI_REG_CLOSED;
    /* Only the user knows how it was exported, and a new key needs it again. */
    if (mem->dmabufs->adopted && !mem->dmabufs->kept)
        mem->dmabufs->kept = true;
    pthread_mutex_lock(&rail->mutex);
    status = open_reg(rail, reg, mem);
    if (!status)
        trl_list_append(reg->mr ? &rail->regs : &rail->closed_regs, &reg->entry);
    pthread_mutex_unlock(&rail->mutex);
    if (status)
        free(reg);
    else
        *out = reg;
    return status;
}

void trl_ofi_dereg(struct trl_rail *base, void *handle)
{
    struct ofi_rail *rail = ofi_rail_of(base);
    struct ofi_reg *reg = handle;
    pthread_mutex_lock(&rail->mutex);
    while (reg->opening)
        pthread_cond_wait(&rail->opened, &rail->mutex);
    trl_list_unlink(&reg->entry);
    if (ofi_binds(rail))
        trl_ofi_deregister(&reg->mr);
    pthread_mutex_unlock(&rail->mutex);
    trl_ofi_deregister(&reg->mr);
    free(reg);
}

/* A silent peer may yet use the key, and a NIC that hands it straight out again would let it in. So
 * a registration that allows no remote access takes it. */
static void hold_key(struct ofi_rail *rail, uint64_t key)
{
    struct fid_mr *tries[HOLD_ATTEMPTS] = {0};
    for (size_t i = 0; i < HOLD_ATTEMPTS; i++) {
        make_host_mr(rail, rail->domain, rail->sink, 1, FI_RECV, &tries[i]);
        if (!tries[i])
            break;
        if (fi_mr_key(tries[i]) != key)
            continue;
        struct fid_mr **place = &rail->held_keys[rail->held_count++ % OFI_HELD_KEYS];
        struct fid_mr *oldest = *place;
        *place = tries[i];
        tries[i] = oldest;
        break;
    }
    for (size_t i = 0; i < HOLD_ATTEMPTS; i++)
        trl_ofi_deregister(&tries[i]);
}

void trl_ofi_regs_close(struct ofi_rail *rail, enum ofi_reg_state state)
{
    trl_list_each (reg, &rail->regs, struct ofi_reg, entry) {
        if (reg->state < state)
            continue;
        trl_ofi_deregister(&reg->mr);
        /* Other providers' keys are random, or have a sequence number. */
        if (rail->keys_fence && !ofi_binds(rail))
            hold_key(rail, reg->key);
        trl_list_move(&rail->closed_regs, &reg->entry);
        reg->state = OFI_REG_CLOSED;
        reg->epoch++;
    }
}

int trl_ofi_regs_renew(struct ofi_rail *rail)
{
    int status = TRL_OK;
    struct ofi_reg *reg;
    trl_assert_unlocked();
    pthread_mutex_lock(&rail->mutex);
    while (!status && rail->bound &&
           (reg = trl_list_first(&rail->closed_regs, struct ofi_reg, entry))) {
        struct trl_mem mem = *reg->mem;
        struct trl_dmabufs dmabufs = {.forbidden = mem.dmabufs->forbidden};
        if (!mem.dmabufs->kept)
            mem.dmabufs = &dmabufs;
        status = open_reg(rail, reg, &mem);
        trl_dmabufs_close(&dmabufs);
        if (reg->mr)
            trl_list_move(&rail->regs, &reg->entry);
    }
    pthread_mutex_unlock(&rail->mutex);
    return status ? trl_fail(status, "cannot register a region again after a reset: %s",
                             trl_last_error())
                  : TRL_OK;
}

/* ---- Keys ----------------------------------------------------------------------------------- */

int trl_ofi_key_export(struct trl_link *base, const struct trl_span *span, unsigned access,
                       bool lasting, struct trl_key *key, void **handle)
{
    struct ofi_link *link = ofi_link_of(base);
    struct ofi_rail *rail = link->rail;
    struct ofi_reg *reg = span->reg;
    (void)lasting;
    *handle = NULL;
    *key = (struct trl_key){0};
    if (!link->joined)
        return ofi_fail_unjoined();
    /* The next link waits for the new key. */
    if (trl_unlikely(reg && reg->state != OFI_REG_OPEN))
        ofi_break(link, NULL);
    if (trl_unlikely(link->halted))
        return TRL_OK;
    struct ofi_export *exported = trl_freelist_get(&rail->freelist, sizeof(*exported));
    if (!exported)
        return trl_fail_memory();
    if (reg) {
        *exported = (struct ofi_export){.reg = reg, .epoch = reg->epoch};
        key->id = reg->key;
        key->base = ofi_needs(rail, FI_MR_VIRT_ADDR) ? (uintptr_t)ofi_translate(reg, span->addr)
                                                     : (uintptr_t)span->addr - reg->iova;
    } else {
        *exported = (struct ofi_export){.id = key->id = ++link->last_key,
                                        .addr = span->addr,
                                        .size = span->size,
                                        .set = span->set,
                                        .access = access};
        if (trl_map_put(&link->keys, exported->id, exported)) {
            trl_freelist_put(&rail->freelist, exported);
            return trl_fail_memory();
        }
    }
    trl_list_append(&link->exports, &exported->entry);
    *handle = exported;
    return TRL_OK;
}

void trl_ofi_key_limit(void *handle, int64_t until)
{
    struct ofi_export *exported = handle;
    if (exported)
        exported->until = until;
}

bool trl_ofi_key_invalidate(struct trl_link *base, void *handle)
{
    struct ofi_link *link = ofi_link_of(base);
    struct ofi_export *exported = handle;
    if (!exported)
        return true;
    bool by_cpu = !exported->reg;
    if (by_cpu)
        trl_map_remove(&link->keys, exported->id);
    trl_list_unlink(&exported->entry);
    trl_freelist_put(&link->rail->freelist, exported);
    return by_cpu;
}
