/* SPDX-License-Identifier: Apache-2.0 */
/* The message buffers that all links of an endpoint set share. */
#include <stdlib.h>
#include <sys/mman.h>

#include "rail/ofi/ofi.h"

#define SENDS_IN_A_SLAB 256
/* A NIC refuses a message until a buffer is posted. A software provider leaves it queued. */
#define NIC_RECEIVES 128
#define SOFTWARE_RECEIVES 64

struct slab {
    struct trl_list entry;
    char *addr;
    size_t size;
    struct fid_mr *mr;
    unsigned count;
    struct ofi_op ops[];
};

static void free_slab(struct slab *slab)
{
    trl_ofi_deregister(&slab->mr);
    if (slab->addr != MAP_FAILED)
        munmap(slab->addr, slab->size);
    free(slab);
}

static int make_slab(struct ofi_ep_set *eps, enum ofi_op_kind kind, enum ofi_role role,
                     unsigned count, struct slab **out)
{
    const struct ofi_rail *rail = eps->rail;
    struct slab *slab = calloc(1, sizeof(*slab) + count * sizeof(slab->ops[0]));
    if (!slab)
        return trl_fail_memory();
    /* Receives take turns, so they would all be touched in the end. Sends reuse the latest. */
    int populate = kind == OFI_OP_RECV && !rail->needs_shm_lock ? MAP_POPULATE : 0;
    slab->count = count;
    slab->size = (size_t)count * rail->buffer_size;
    slab->addr = mmap(NULL, slab->size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | populate, -1, 0);
    int status = slab->addr == MAP_FAILED ? trl_fail_memory() : TRL_OK;
    if (!status) {
        madvise(slab->addr, slab->size, MADV_DONTFORK);
        madvise(slab->addr, slab->size, MADV_NOHUGEPAGE);
    }
    if (!status && rail->pins)
        status = trl_ofi_register(eps, slab->addr, slab->size,
                                  kind == OFI_OP_RECV ? FI_RECV : FI_SEND, &slab->mr);
    if (status) {
        free_slab(slab);
        return status;
    }
    for (unsigned i = 0; i < count; i++)
        slab->ops[i] = (struct ofi_op){.kind = kind,
                                       .role = role,
                                       .buffer = slab->addr + (size_t)i * rail->buffer_size,
                                       .desc = slab->mr ? fi_mr_desc(slab->mr) : NULL};
    *out = slab;
    return TRL_OK;
}

static void adopt(struct ofi_ep_set *eps, struct slab *slab)
{
    bool sends = slab->ops->kind == OFI_OP_SEND;
    trl_list_append(&eps->slabs, &slab->entry);
    for (unsigned i = 0; i < slab->count; i++)
        trl_list_append(sends ? &eps->free_sends : &eps->unposted, &slab->ops[i].entry);
    eps->send_count += sends ? slab->count : 0;
    eps->free_count += sends ? slab->count : 0;
}

/* If it fails, links go on with the buffers that there are. */
static void grow(struct trl_control_job *job)
{
    struct ofi_ep_set *eps = trl_container(job, struct ofi_ep_set, grow);
    struct slab *slab;
    if (eps->state != OFI_SET_OPEN || eps->free_count > eps->send_count / 2)
        return;
    ofi_unlock(eps->rail);
    int status = make_slab(eps, OFI_OP_SEND, OFI_DATA, SENDS_IN_A_SLAB, &slab);
    ofi_lock(eps->rail);
    if (status)
        eps->cannot_grow = true;
    else
        adopt(eps, slab);
}

int trl_ofi_buffers_open(struct ofi_ep_set *eps)
{
    const struct ofi_rail *rail = eps->rail;
    unsigned receives =
        (unsigned)trl_min(rail->pins ? NIC_RECEIVES : SOFTWARE_RECEIVES, rail->info->rx_attr->size);
    struct slab *slab;
    trl_control_job_init(&eps->grow, grow);
    int status = make_slab(eps, OFI_OP_SEND, OFI_DATA, SENDS_IN_A_SLAB, &slab);
    for (unsigned role = 0; !status; role++) {
        adopt(eps, slab);
        if (role == rail->address.endpoints)
            return trl_ofi_receives_post(eps);
        status = make_slab(eps, OFI_OP_RECV, role, receives, &slab);
    }
    return status;
}

void trl_ofi_buffers_free(struct ofi_ep_set *eps)
{
    trl_list_each (slab, &eps->slabs, struct slab, entry)
        free_slab(slab);
}

void trl_ofi_buffers_trim(struct ofi_ep_set *eps)
{
    trl_list_each (slab, &eps->slabs, struct slab, entry)
        if (slab->ops->kind == OFI_OP_SEND && !slab->mr && eps->free_count == eps->send_count)
            madvise(slab->addr, slab->size, MADV_DONTNEED);
}

int trl_ofi_receives_post(struct ofi_ep_set *eps)
{
    trl_list_each (op, &eps->unposted, struct ofi_op, entry) {
        ssize_t code = fi_recv(eps->endpoints[op->role], op->buffer, eps->rail->buffer_size,
                               op->desc, FI_ADDR_UNSPEC, op);
        if (code)
            return code == -FI_EAGAIN ? TRL_OK : trl_fi_fail(code, "cannot post a receive");
        trl_list_unlink(&op->entry);
    }
    return TRL_OK;
}

/* Sends to a silent peer keep their buffers, so half are kept for flows that hold none. */
struct ofi_op *trl_ofi_buffer_next(struct ofi_link *link, const struct ofi_flow *flow)
{
    struct ofi_ep_set *eps = link->eps;
    if (trl_likely(eps->free_count > eps->send_count / 2))
        return trl_list_first(&eps->free_sends, struct ofi_op, entry);
    if (eps->send_count < OFI_SENDS_MAX && !eps->cannot_grow)
        ofi_submit(link->rail, &eps->grow);
    link->refused |= !flow->held && !eps->free_count;
    return flow->held ? NULL : trl_list_first(&eps->free_sends, struct ofi_op, entry);
}

struct ofi_op *trl_ofi_buffer_take(struct ofi_link *link, struct ofi_flow *flow)
{
    struct ofi_op *op = trl_container(link->eps->free_sends.next, struct ofi_op, entry);
    trl_list_move(&flow->unsent, &op->entry);
    op->link = link;
    op->flow = flow;
    flow->held++;
    link->eps->free_count--;
    return op;
}

void trl_ofi_buffer_give(struct ofi_op *op)
{
    struct ofi_ep_set *eps = op->link->eps;
    trl_list_remove(&op->entry);
    trl_list_prepend(&eps->free_sends, &op->entry);
    op->flow->held--;
    eps->free_count++;
}
