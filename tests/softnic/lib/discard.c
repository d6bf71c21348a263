/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A NIC with no data path, for timing what a program's own core does. A queue pair that carries
 * RDMA is posted to as usual, but in a ring that the fabric never sees, and its doorbell completes
 * each request at once.
 */
#include "lib.h"

struct sn_ring *private_ring_like(const struct sn_ring *model)
{
    struct sn_ring *ring = calloc(1, sizeof(*ring) + (size_t)model->depth * model->stride);
    if (!ring)
        abort();
    ring->depth = model->depth;
    ring->stride = model->stride;
    return ring;
}

void discard_requests(struct qp *qp, uint64_t first, uint64_t end)
{
    struct cq *cq = (struct cq *)qp->base.send_cq;
    pthread_mutex_lock(&cq->queue.lock);
    uint64_t head = cq->discarded->head;
    for (uint64_t number = first; number < end; number++) {
        const struct sn_wqe *wqe = sn_entry(qp->send.ring, number);
        if (qp->signal_all || (wqe->flags & IBV_SEND_SIGNALED))
            *(struct sn_cqe *)sn_entry(cq->discarded, head++) = (struct sn_cqe){
                .wc = {.wr_id = wqe->wr_id,
                       .opcode =
                           wqe->opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE,
                       .byte_len = (uint32_t)wqe->length,
                       .qp_num = qp->base.qp_num},
                .qp = (uintptr_t)qp,
                .retires = number + 1};
    }
    cq->discarded->head = head;
    pthread_mutex_unlock(&cq->queue.lock);
}
