/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The RDMA protocol: work becomes the provider's reads and writes.
 *
 * Completion data may be as small as four bytes, and not every provider tells the target a write's
 * length. So the immediate and the length go in an announcement that travels beside the write, and
 * the write carries that announcement's number. Without completion data, the announcement follows
 * the write's completion.
 */
#include <string.h>

#include "rail/ofi/ofi.h"

struct announcement {
    uint64_t bytes;
    uint32_t imm;
    uint32_t landed; /* else wait for the write's completion data */
};

static bool announce(struct ofi_link *link, struct trl_work *work, bool landed)
{
    struct ofi_lane *lane = &link->lanes[OFI_REQUESTS];
    struct ofi_progress *progress = ofi_progress_of(work);
    struct announcement announcement = {work->bytes, work->imm, landed};
    if (work->opcode != TRL_WORK_WRITE_IMM || progress->announced)
        return true;
    char *slot = trl_ofi_lane_claim(lane);
    if (!slot)
        return false;
    progress->announced = true;
    progress->announcement = lane->filled;
    memcpy(slot, &announcement, sizeof(announcement));
    trl_ofi_lane_commit(lane, sizeof(announcement));
    return true;
}

/* Finds the descriptor of the work's local memory, where the provider wants one. */
static int find_descriptor(struct ofi_link *link, struct trl_work *work, void **desc)
{
    const struct ofi_reg *reg = ofi_reg_of(&work->local);
    struct ofi_progress *progress = ofi_progress_of(work);
    if (!reg->mr && !progress->mr &&
        (ofi_needs(link->rail, FI_MR_LOCAL) || reg->device.kind == TRL_MEM_CUDA)) {
        uint64_t first = UINT64_MAX, end = 0;
        for (uint32_t i = 0; i < work->count; i++) {
            first = trl_min(first, work->blocks[i].local);
            end = trl_max(end, work->blocks[i].local + work->blocks[i].size);
        }
        int status =
            trl_ofi_register(link->rail, reg, ofi_translate(reg, work->local.addr + first),
                             end - first, work->opcode == TRL_WORK_READ ? FI_READ : FI_WRITE,
                             &link->site, OFI_DATA, &progress->mr);
        if (status)
            return status;
    }
    struct fid_mr *mr = reg->mr ? reg->mr : progress->mr;
    *desc = mr ? fi_mr_desc(mr) : NULL;
    return TRL_OK;
}

/* Posts the work's next few blocks as one operation. */
static bool post_blocks(struct ofi_link *link, struct trl_work *work, void *desc)
{
    const struct ofi_reg *reg = ofi_reg_of(&work->local);
    struct ofi_progress *progress = ofi_progress_of(work);
    struct ofi_op *op = link->free_rma;
    struct iovec local[OFI_IOV_MAX];
    struct fi_rma_iov remote[OFI_IOV_MAX];
    void *descs[OFI_IOV_MAX];
    size_t count = trl_min(link->rail->iov_max, work->count - progress->issued.block), bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const struct trl_block *block = &work->blocks[progress->issued.block + i];
        local[i] = (struct iovec){ofi_translate(reg, work->local.addr + block->local), block->size};
        remote[i] = (struct fi_rma_iov){work->key.base + block->remote, block->size, work->key.id};
        descs[i] = desc;
        bytes += block->size;
    }
    struct fi_msg_rma message = {local,  descs, count, link->site.peers[OFI_DATA],
                                 remote, count, op,    progress->announcement};
    uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    if (progress->announced)
        flags |= FI_REMOTE_CQ_DATA;
    /* The CPU copies what goes inline, so it must be host memory. */
    if (reg->device.kind == TRL_MEM_HOST && bytes <= link->rail->info->tx_attr->inject_size)
        flags |= FI_INJECT;
    struct fid_ep *endpoint = link->site.endpoints[OFI_DATA];
    bool read = work->opcode == TRL_WORK_READ;
    ssize_t code = read ? fi_readmsg(endpoint, &message, FI_COMPLETION)
                        : fi_writemsg(endpoint, &message, flags);
    if (!trl_ofi_accepted(link, code, read ? "a read" : "a write"))
        return false;
    link->free_rma = op->next_free;
    link->outstanding++;
    op->work = work;
    progress->pending++;
    progress->issued.block += (uint32_t)count;
    return true;
}

void trl_ofi_rma_issue(struct ofi_link *link)
{
    trl_list_each (work, &link->queued, struct trl_work, entry) {
        void *desc = NULL;
        if (find_descriptor(link, work, &desc)) {
            trl_ofi_break(link, trl_last_error());
            return;
        }
        if (link->rail->completion_data && !announce(link, work, false))
            return;
        while (ofi_progress_of(work)->issued.block < work->count)
            if (!link->free_rma || !post_blocks(link, work, desc))
                return;
        trl_list_move(&link->flying, &work->entry);
    }
}

void trl_ofi_rma_completed(struct ofi_link *link, struct ofi_op *op)
{
    struct ofi_progress *progress = ofi_progress_of(op->work);
    if (!--progress->pending && progress->issued.block == op->work->count)
        trl_list_move(&link->finished, &op->work->entry);
    op->next_free = link->free_rma;
    link->free_rma = op;
}

void trl_ofi_rma_written(struct ofi_link *link, uint64_t data)
{
    struct ofi_lane *lane = &link->lanes[OFI_REQUESTS];
    if ((uint32_t)data - lane->consumed < OFI_SLOTS)
        lane->in[data % OFI_SLOTS].written = true;
    else
        trl_ofi_break(link, "a write arrived that was never announced");
}

int trl_ofi_rma_serve(struct ofi_link *link)
{
    const struct trl_upcalls *up = link->base.rail->env->up;
    struct ofi_lane *lane = &link->lanes[OFI_REQUESTS];
    struct announcement announcement;
    int events = 0;
    size_t size;
    for (const char *data; (data = trl_ofi_lane_peek(lane, &size)); events++) {
        if (size != sizeof(announcement)) {
            trl_ofi_break(link, "a malformed announcement arrived");
            break;
        }
        memcpy(&announcement, data, size);
        if (!announcement.landed && !lane->in[lane->consumed % OFI_SLOTS].written)
            break;
        trl_ofi_lane_consume(lane);
        up->landed(&link->base, announcement.imm, announcement.bytes);
    }
    trl_list_each (work, &link->finished, struct trl_work, entry) {
        if (!announce(link, work, true))
            break;
        trl_ofi_deregister(&ofi_progress_of(work)->mr);
        trl_list_remove(&work->entry);
        up->done(&link->base, work, TRL_OK);
        events++;
    }
    return events;
}
