/* SPDX-License-Identifier: Apache-2.0 */
/* The data path: posting to the rings, and polling them. */
#include "lib.h"

/* The entry of that number, with the list's elements that are not empty. The caller holds the
 * lock. */
static struct sn_wqe *begin(struct ibv_context *context, struct queue *queue, uint64_t number,
                            uint64_t wr_id, const struct ibv_sge *sges, int count, const char *name)
{
    struct sn_ring *ring = queue->ring;
    if (number - ring->tail - queue->retired >= ring->depth)
        misuse(context,
               "a %s queue of %u overflowed; an entry is free once its completion, or a "
               "later one, has been polled",
               name, ring->depth);
    if (count < 0 || (uint32_t)count > queue->sge_max)
        misuse(context, "%d scatter elements on a %s queue that takes %u", count, name,
               queue->sge_max);
    struct sn_wqe *wqe = sn_entry(ring, number);
    *wqe = (struct sn_wqe){.wr_id = wr_id};
    for (int i = 0; i < count; i++) {
        if (sges[i].length)
            wqe->sges[wqe->count++] = sges[i];
        wqe->length += sges[i].length;
    }
    return wqe;
}

/* The CPU copies, so GPU memory faults here as it does in a real provider. */
static void copy_inline(struct qp *qp, const struct ibv_send_wr *wr, struct sn_wqe *wqe)
{
    for (int i = 0; i < wr->num_sge && (!i || about(qp->base.context)->mlx5); i++) {
        const struct ibv_sge *sge = &wr->sg_list[i];
        if (wr->opcode == IBV_WR_RDMA_READ || wqe->length + sge->length > qp->cap.max_inline_data)
            misuse(qp->base.context, "inline data in a read, or over the queue's %u bytes",
                   qp->cap.max_inline_data);
        if (sge->length)
            memcpy((char *)wqe->sges + wqe->length, (void *)sge->addr, sge->length);
        wqe->length += sge->length;
    }
}

/* Returns the number of the next request. */
static uint64_t lock_sends(struct qp *qp)
{
    abort_if_misused(qp->base.context);
    if (!qp->may_send)
        misuse(qp->base.context, "a send was posted before the queue pair was ready to send");
    pthread_mutex_lock(&qp->send.lock);
    return qp->send.ring->head;
}

/* As with a real provider, the NIC learns of a whole chain at once. */
static void ring_and_unlock(struct qp *qp, uint64_t end)
{
    uint64_t first = atomic_exchange(&qp->send.ring->head, end);
    if (qp->discards)
        discard_requests(qp, first, end);
    pthread_mutex_unlock(&qp->send.lock);
    if (!qp->discards)
        ring_bell(qp->base.context, qp->bell);
}

static int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct qp *qp = (struct qp *)base;
    uint64_t next = lock_sends(qp);
    for (; wr && wr->opcode <= IBV_WR_RDMA_READ; wr = wr->next) {
        bool copied = wr->send_flags & IBV_SEND_INLINE;
        struct sn_wqe *wqe = begin(base->context, &qp->send, next++, wr->wr_id, wr->sg_list,
                                   copied ? 0 : wr->num_sge, "send");
        wqe->opcode = wr->opcode;
        wqe->flags = wr->send_flags;
        wqe->imm = wr->imm_data;
        wqe->remote_addr = wr->wr.rdma.remote_addr;
        wqe->rkey = wr->wr.rdma.rkey;
        if (copied)
            copy_inline(qp, wr, wqe);
    }
    ring_and_unlock(qp, next);
    if (wr)
        *bad = wr;
    return wr ? EINVAL : 0;
}

static int bind_mw(struct ibv_qp *base, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct qp *qp = (struct qp *)base;
    const struct ibv_mw_bind_info *info = &bind->bind_info;
    if (about(base->context)->mlx5 && info->length > 2 * TRL_GIB)
        return EOPNOTSUPP;
    uint64_t next = lock_sends(qp);
    struct sn_wqe *wqe = begin(base->context, &qp->send, next, bind->wr_id, NULL, 0, "send");
    wqe->opcode = IBV_WR_BIND_MW;
    wqe->flags = bind->send_flags;
    wqe->rkey = mw->rkey = ibv_inc_rkey(mw->rkey);
    wqe->remote_addr = info->addr;
    wqe->length = info->length;
    wqe->bind_lkey = info->length ? info->mr->lkey : 0;
    wqe->bind_access = info->mw_access_flags;
    ring_and_unlock(qp, next + 1);
    return 0;
}

static void post_receives(struct ibv_context *context, struct queue *queue,
                          const struct ibv_recv_wr *wr)
{
    abort_if_misused(context);
    pthread_mutex_lock(&queue->lock);
    for (; wr; wr = wr->next) {
        begin(context, queue, queue->ring->head, wr->wr_id, wr->sg_list, wr->num_sge, "receive");
        queue->ring->head++;
    }
    pthread_mutex_unlock(&queue->lock);
}

static int post_recv(struct ibv_qp *base, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    struct qp *qp = (struct qp *)base;
    (void)bad;
    if (!qp->recv.ring || !qp->may_receive)
        misuse(base->context, "a receive was posted to a queue pair that %s",
               qp->recv.ring ? "is in the reset state" : "has no receive queue of its own");
    post_receives(base->context, &qp->recv, wr);
    if (qp->recv.ring->flushing)
        ring_bell(base->context, qp->bell);
    return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    (void)bad;
    post_receives(srq->context, &((struct srq *)srq)->queue, wr);
    return 0;
}

static void retire(struct sn_cqe *cqe)
{
    struct qp *qp = (struct qp *)cqe->qp;
    if (qp && cqe->retires)
        qp->send.retired = cqe->retires;
    else if (qp)
        (qp->base.srq ? &((struct srq *)qp->base.srq)->queue : &qp->recv)->retired++;
    cqe->qp = 0;
}

static int poll_ring(struct ibv_cq *cq, struct sn_ring *ring, int capacity, struct ibv_wc *wcs)
{
    int count = 0;
    for (; count < capacity && ring->tail != ring->head; ring->tail++) {
        struct sn_cqe *cqe = sn_entry(ring, ring->tail);
        await_copies(cq->context, cqe->copies);
        if (cqe->scatter_size)
            memcpy((void *)cqe->scatter_addr, cqe->scatter, cqe->scatter_size);
        retire(cqe);
        wcs[count++] = cqe->wc;
    }
    return count;
}

static int poll_cq(struct ibv_cq *base, int capacity, struct ibv_wc *wcs)
{
    struct cq *cq = (struct cq *)base;
    pthread_mutex_lock(&cq->queue.lock);
    int count = poll_ring(base, cq->queue.ring, capacity, wcs);
    if (cq->discarded)
        count += poll_ring(base, cq->discarded, capacity - count, wcs + count);
    pthread_mutex_unlock(&cq->queue.lock);
    abort_if_misused(base->context);
    return count;
}

/* mlx5 erases a destroyed queue pair's completions. Other providers leave them to be polled. */
void forget_completions(struct ibv_cq *cq, struct qp *qp)
{
    struct queue *queue = &((struct cq *)cq)->queue;
    bool discarded = qp->discards && cq == qp->base.send_cq;
    struct sn_ring *ring = discarded ? ((struct cq *)cq)->discarded : queue->ring;
    pthread_mutex_lock(&queue->lock);
    uint64_t kept = ring->head;
    for (uint64_t at = kept; at-- > ring->tail;) {
        struct sn_cqe *cqe = sn_entry(ring, at);
        bool its = cqe->qp == (uintptr_t)qp;
        if (its)
            retire(cqe);
        if (!its || !about(cq->context)->mlx5)
            memmove(sn_entry(ring, --kept), cqe, sizeof(*cqe));
    }
    ring->tail = kept;
    pthread_mutex_unlock(&queue->lock);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    atomic_uint *armed = &((struct cq *)cq)->queue.ring->armed;
    if (solicited_only)
        atomic_compare_exchange_strong(armed, &(unsigned){SN_UNARMED}, SN_ARMED_SOLICITED);
    else
        *armed = SN_ARMED;
    return 0;
}

void add_data_path(struct ibv_context_ops *ops)
{
    *ops = (struct ibv_context_ops){.alloc_mw = alloc_mw,
                                    .bind_mw = bind_mw,
                                    .dealloc_mw = dealloc_mw,
                                    .poll_cq = poll_cq,
                                    .req_notify_cq = req_notify_cq,
                                    .post_srq_recv = post_srq_recv,
                                    .post_send = post_send,
                                    .post_recv = post_recv};
}
