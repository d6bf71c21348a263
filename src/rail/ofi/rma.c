/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The RDMA protocol: work becomes the provider's reads and writes.
 *
 * Completion data may be as small as four bytes, and not every provider tells the target a write's
 * length. So the immediate and the length go in a message that travels beside the write, and the
 * write names the link and that message. Without completion data, the message follows the write's
 * completion.
 */
#include <string.h>

#include "rail/ofi/ofi.h"

#define NUMBER_BITS (32 - OFI_ID_BITS)
#define NUMBER_MASK ((1U << NUMBER_BITS) - 1)

struct imm_msg {
    uint64_t bytes;
    uint32_t imm;
    uint32_t landed; /* else wait for the write's completion data */
};

static bool send_imm(struct ofi_link *link, struct trl_work *work, bool landed)
{
    struct ofi_work_state *state = ofi_work_state_of(work);
    struct imm_msg imm_msg = {work->bytes, work->imm, landed};
    if (work->opcode != TRL_WORK_WRITE_IMM || state->imm_sent)
        return true;
    char *slot = trl_ofi_flow_claim(link, OFI_REQUESTS);
    if (!slot)
        return false;
    state->imm_sent = true;
    state->imm_msg = link->flows[OFI_REQUESTS].sent;
    memcpy(slot, &imm_msg, sizeof(imm_msg));
    trl_ofi_flow_commit(link, OFI_REQUESTS, sizeof(imm_msg));
    return true;
}

/* RMA to a silent peer stays in the send queue, so half of it is kept for links with no RMA yet. */
static bool has_room(const struct ofi_link *link)
{
    return !link->rma_count || (link->rma_count < OFI_RMA_DEPTH &&
                                link->eps->rmas < link->rail->info->tx_attr->size / 2);
}

static bool post_message(struct ofi_link *link, struct trl_work *work, struct fi_msg_rma *message,
                         bool read, uint64_t flags)
{
    struct fid_ep *endpoint = link->eps->endpoints[OFI_DATA];
    if (!has_room(link))
        return false;
    struct ofi_op *op = message->context = trl_freelist_get(&link->rail->freelist, sizeof(*op));
    if (!op) {
        ofi_break(link, "out of memory");
        return false;
    }
    op->kind = OFI_OP_RMA;
    op->link = link;
    op->work = work;
    message->addr = link->peer->addresses[OFI_DATA];
    ssize_t code =
        read ? fi_readmsg(endpoint, message, FI_COMPLETION)
             : fi_writemsg(endpoint, message, FI_COMPLETION | FI_DELIVERY_COMPLETE | flags);
    if (!ofi_accepted(link, code, read ? "a read" : "a write")) {
        trl_freelist_put(&link->rail->freelist, op);
        return false;
    }
    trl_list_append(&link->rmas, &op->entry);
    link->rma_count++;
    link->eps->rmas++;
    ((struct ofi_reg *)work->local.reg)->rmas++;
    ofi_work_state_of(work)->pending++;
    return true;
}

/* Has the NIC that wrote the work's last byte read it: the peer's after a write, and this side's
 * after a read. PCIe lets no read pass a write. */
static bool post_flush(struct ofi_link *link, struct trl_work *work)
{
    const struct ofi_reg *reg = work->local.reg;
    const struct trl_block *last = &work->blocks[work->count - 1];
    bool read = work->opcode == TRL_WORK_READ;
    void *desc = read ? reg->desc : fi_mr_desc(link->eps->sink_mr);
    struct iovec local = {link->rail->sink, 1};
    struct fi_rma_iov remote = {work->key.base + last->remote + last->size - 1, 1, work->key.id};
    if (read) {
        local.iov_base = ofi_translate(reg, work->local.addr + last->local + last->size - 1);
        remote = (struct fi_rma_iov){link->theirs.sink.base, 1, link->theirs.sink.id};
    }
    struct fi_msg_rma message = {&local, &desc, 1, .rma_iov = &remote, .rma_iov_count = 1};
    return ofi_work_state_of(work)->flushed = post_message(link, work, &message, !read, 0);
}

/* Posts the work's next few blocks as one operation. */
static bool post_blocks(struct ofi_link *link, struct trl_work *work)
{
    const struct ofi_reg *reg = work->local.reg;
    struct ofi_work_state *state = ofi_work_state_of(work);
    struct iovec local[OFI_IOV_MAX];
    struct fi_rma_iov remote[OFI_IOV_MAX];
    void *descs[OFI_IOV_MAX];
    size_t count = trl_min(link->rail->iov_max, work->count - state->issued.block);
    for (size_t i = 0; i < count; i++) {
        const struct trl_block *block = &work->blocks[state->issued.block + i];
        local[i] = (struct iovec){ofi_translate(reg, work->local.addr + block->local), block->size};
        remote[i] = (struct fi_rma_iov){work->key.base + block->remote, block->size, work->key.id};
        descs[i] = reg->desc;
    }
    struct fi_msg_rma message = {local,
                                 descs,
                                 count,
                                 .rma_iov = remote,
                                 .rma_iov_count = count,
                                 .data = link->theirs.id << NUMBER_BITS |
                                         (state->imm_msg & NUMBER_MASK)};
    if (!post_message(link, work, &message, work->opcode == TRL_WORK_READ,
                      state->imm_sent ? FI_REMOTE_CQ_DATA : 0))
        return false;
    state->issued.block += (uint32_t)count;
    return true;
}

void trl_ofi_rma_issue(struct ofi_link *link)
{
    trl_list_each (work, &link->queued, struct trl_work, entry) {
        const struct ofi_reg *reg = work->local.reg;
        const struct ofi_work_state *state = ofi_work_state_of(work);
        if (trl_unlikely(reg->state != OFI_REG_OPEN)) {
            link->refused = true;
            return;
        }
        if (link->rail->completion_data && !send_imm(link, work, false))
            return;
        if (state->issued.block == work->count && !post_flush(link, work))
            return;
        while (state->issued.block < work->count)
            if (!post_blocks(link, work))
                return;
        trl_list_move(&link->in_flight, &work->entry);
    }
}

void trl_ofi_rma_completed(struct ofi_op *op, bool failed)
{
    struct ofi_link *link = op->link;
    struct trl_work *work = op->work;
    struct ofi_reg *reg = work->local.reg;
    struct ofi_work_state *state = ofi_work_state_of(work);
    link->may_land |= failed && !(link->rail->base.nic.flags & TRL_RAIL_NATIVE_RDMA);
    link->rma_count--;
    link->eps->rmas--;
    reg->rmas--;
    ofi_rekey_if_drained(link->rail, reg);
    trl_list_unlink(&op->entry);
    trl_freelist_put(&link->rail->freelist, op);
    if (--state->pending || state->issued.block < work->count)
        return;
    trl_list_remove(&work->entry);
    if (work->flush && !state->flushed)
        trl_list_prepend(&link->queued, &work->entry);
    else
        trl_list_append(&link->finished, &work->entry);
}

void trl_ofi_rma_written(struct ofi_ep_set *eps, uint64_t data)
{
    struct ofi_link *link = trl_map_get(&eps->ids, (uint32_t)data >> NUMBER_BITS);
    if (!link || !link->joined)
        return;
    ofi_activate(link);
    if (((data - link->flows[OFI_REQUESTS].consumed) & NUMBER_MASK) < OFI_WINDOW)
        link->written |= trl_bit(data % OFI_WINDOW);
    else
        ofi_break(link, "a write arrived that was never announced");
}

bool trl_ofi_rma_take_imm(struct ofi_link *link, const char *data, size_t size)
{
    uint64_t bit = trl_bit(link->flows[OFI_REQUESTS].consumed % OFI_WINDOW);
    struct imm_msg imm_msg;
    if (size != sizeof(imm_msg)) {
        ofi_break(link, "a malformed immediate arrived");
        return true;
    }
    memcpy(&imm_msg, data, size);
    if (!imm_msg.landed && !(link->written & bit))
        return false;
    link->written &= ~bit;
    ofi_up(link)->landed(&link->base, imm_msg.imm, imm_msg.bytes);
    return true;
}

int trl_ofi_rma_report(struct ofi_link *link)
{
    int events = 0;
    trl_list_each (work, &link->finished, struct trl_work, entry) {
        if (!send_imm(link, work, true))
            break;
        trl_list_remove(&work->entry);
        ofi_up(link)->done(&link->base, work, TRL_OK);
        events++;
    }
    return events;
}
