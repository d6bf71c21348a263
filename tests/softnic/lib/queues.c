/* SPDX-License-Identifier: Apache-2.0 */
/* Making, changing and destroying queues. */
#include "lib.h"

static void open_queue(struct queue *queue, uint64_t ring, uint32_t sge_max)
{
    queue->ring = ring ? (void *)(arena + ring) : NULL;
    queue->sge_max = sge_max;
    pthread_mutex_init(&queue->lock, NULL);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    if (comp_vector < 0 || comp_vector >= context->num_comp_vectors)
        return refuse(NULL, EINVAL);
    struct cq *cq = calloc(1, sizeof(*cq));
    if (!cq)
        return NULL;
    struct sn_message message = {.op = SN_CREATE_CQ,
                                 .handle = channel ? ((struct channel *)channel)->handle : 0,
                                 .cookie = (uintptr_t)cq,
                                 .queue.cap.max_recv_wr = (uint32_t)cqe};
    cq->base = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    int error = call(context, &message);
    if (error)
        return refuse(cq, error);
    cq->base.handle = message.handle;
    open_queue(&cq->queue, message.queue.recv_ring, 0);
    if (about(context)->discard)
        cq->discarded = private_ring_like(cq->queue.ring);
    return &cq->base;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    int error = destroy(cq->context, cq->handle, &((struct cq *)cq)->acked);
    free(((struct cq *)cq)->discarded);
    free(cq);
    return error;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    const struct ibv_srq_attr *attr = &srq_init_attr->attr;
    struct srq *srq = calloc(1, sizeof(*srq));
    if (!srq)
        return NULL;
    struct sn_message message = {
        .op = SN_CREATE_SRQ,
        .handle = pd->handle,
        .cookie = (uintptr_t)srq,
        .queue.cap = {.max_recv_wr = attr->max_wr, .max_recv_sge = attr->max_sge}};
    srq->base = (struct ibv_srq){
        .context = pd->context, .srq_context = srq_init_attr->srq_context, .pd = pd};
    int error = call(pd->context, &message);
    if (error)
        return refuse(srq, error);
    srq->base.handle = message.handle;
    open_queue(&srq->queue, message.queue.recv_ring, attr->max_sge);
    return &srq->base;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask)
{
    struct sn_message message = {.op = SN_SRQ_LIMIT,
                                 .handle = srq->handle,
                                 .queue = {.limit = srq_attr->srq_limit, .set_limit = true}};
    return srq_attr_mask == IBV_SRQ_LIMIT ? call(srq->context, &message) : EINVAL;
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr)
{
    const struct queue *queue = &((struct srq *)srq)->queue;
    struct sn_message message = {.op = SN_SRQ_LIMIT, .handle = srq->handle};
    int error = call(srq->context, &message);
    *srq_attr = (struct ibv_srq_attr){queue->ring->depth, queue->sge_max, message.queue.limit};
    return error;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    int error = destroy(srq->context, srq->handle, &((struct srq *)srq)->acked);
    free(srq);
    return error;
}

struct ibv_qp *sn_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init, bool no_scatter)
{
    int before = errno;
    if (init->qp_type != IBV_QPT_RC || !init->send_cq || !init->recv_cq)
        return refuse(NULL, init->qp_type == IBV_QPT_RC ? EINVAL : EOPNOTSUPP);
    struct qp *qp = calloc(1, sizeof(*qp));
    if (!qp)
        return NULL;
    struct sn_message message = {.op = SN_CREATE_QP,
                                 .handle = pd->handle,
                                 .cookie = (uintptr_t)qp,
                                 .queue = {.cap = init->cap,
                                           .send_cq = init->send_cq->handle,
                                           .recv_cq = init->recv_cq->handle,
                                           .srq = init->srq ? init->srq->handle : 0,
                                           .signal_all = init->sq_sig_all,
                                           .no_scatter = no_scatter}};
    qp->base = (struct ibv_qp){.context = pd->context,
                               .qp_context = init->qp_context,
                               .pd = pd,
                               .send_cq = init->send_cq,
                               .recv_cq = init->recv_cq,
                               .srq = init->srq,
                               .qp_type = IBV_QPT_RC};
    int error = call(pd->context, &message);
    if (error) /* below 0 from a provider that does not set errno */
        return refuse(qp, error < 0 ? before : error);
    qp->base.handle = message.handle;
    qp->base.qp_num = message.number;
    qp->cap = init->cap = message.queue.cap;
    qp->bell = message.queue.bell;
    qp->signal_all = init->sq_sig_all;
    open_queue(&qp->send, message.queue.send_ring, qp->cap.max_send_sge);
    open_queue(&qp->recv, message.queue.recv_ring, qp->cap.max_recv_sge);
    return &qp->base;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    return sn_create_qp(pd, qp_init_attr, false);
}

/* No queue pair has the ibv_wr_* interface. */
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    (void)qp;
    return NULL;
}

static void forget_all_completions(struct qp *qp)
{
    forget_completions(qp->base.send_cq, qp);
    if (qp->base.recv_cq != qp->base.send_cq)
        forget_completions(qp->base.recv_cq, qp);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct qp *own = (struct qp *)qp;
    struct sn_message message = {
        .op = SN_MODIFY_QP, .handle = qp->handle, .number = (uint32_t)attr_mask, .qp_attr = *attr};
    int error = call(qp->context, &message);
    if (error || !(attr_mask & IBV_QP_STATE))
        return error;
    await_copies(qp->context, message.value);
    qp->state = attr->qp_state;
    if (about(qp->context)->discard && !own->discards && (attr_mask & IBV_QP_ACCESS_FLAGS) &&
        attr->qp_access_flags) {
        own->discards = true;
        own->send.ring = private_ring_like(own->send.ring);
    }
    own->may_send = qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR;
    own->may_receive = qp->state != IBV_QPS_RESET;
    if (qp->state == IBV_QPS_RESET) {
        forget_all_completions(own);
        own->send.retired = own->send.ring->head;
    }
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    const struct qp *own = (struct qp *)qp;
    struct sn_message message = {.op = SN_QUERY_QP, .handle = qp->handle};
    (void)attr_mask;
    int error = call(qp->context, &message);
    if (error)
        return error;
    *attr = message.qp_attr;
    *init_attr = (struct ibv_qp_init_attr){qp->qp_context, qp->send_cq, qp->recv_cq,    qp->srq,
                                           own->cap,       qp->qp_type, own->signal_all};
    return 0;
}

static int exchange_ece(struct ibv_qp *qp, struct ibv_ece *ece, bool set)
{
    struct sn_message message = {.op = SN_ECE, .handle = qp->handle, .number = set, .ece = *ece};
    errno = call(qp->context, &message);
    if (!errno)
        *ece = message.ece;
    return errno;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return exchange_ece(qp, ece, false);
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return exchange_ece(qp, ece, true);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    int error = destroy(qp->context, qp->handle, &((struct qp *)qp)->acked);
    forget_all_completions((struct qp *)qp);
    if (((struct qp *)qp)->discards)
        free(((struct qp *)qp)->send.ring);
    free(qp);
    return error;
}
