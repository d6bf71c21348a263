/* SPDX-License-Identifier: Apache-2.0 */
/* Turns work into chains of requests on a link's queue pairs, and tells of its end. */
#include <arpa/inet.h>

#include "rail/verbs/verbs.h"

#define SIGNAL_BYTES (128 * TRL_KIB)
#define CHAIN_MIN (VERBS_CHAIN / 2)
#define SOFT_BURST (256 * TRL_KIB)
/* Adaptive routing spreads a plain write, but not one with an immediate. So where there may be
 * any, past this size the immediate follows in a send. */
#define IMMEDIATE_WRITE_MAX (8 * TRL_KIB)

/* In trl_work.scratch: the queue's `posted` after the work's last request. */
enum {
    WORK_END
};

struct batch {
    struct trl_work *const *next, *const *end;
};

/* Requests that go behind one doorbell. */
struct chain {
    struct verbs_queue *queue;
    struct verbs_port *port;
    uint64_t count, room;
};

int trl_verbs_ring(struct verbs_queue *queue, struct ibv_send_wr *first)
{
    struct ibv_send_wr *refused;
    int error = ibv_post_send(queue->qp, first, &refused);
    if (trl_unlikely(error))
        return trl_fail_errno(error, "cannot post to a queue pair of %s", queue->link->port->name);
    if (queue->awaited > queue->completed)
        verbs_activate(queue->link);
    return TRL_OK;
}

static struct ibv_send_wr *add_request(struct chain *chain, enum ibv_wr_opcode opcode)
{
    struct ibv_send_wr *request = &chain->port->chain[chain->count];
    request->wr_id = verbs_next_request_id(chain->queue);
    request->next = request + 1;
    request->sg_list = chain->port->chain_sges[chain->count++];
    request->num_sge = 1;
    request->opcode = opcode;
    request->send_flags = 0;
    return request;
}

static uint32_t lkey_of(const struct trl_work *work)
{
    return ((const struct verbs_reg *)work->local.reg)->mr->lkey;
}

static bool sends_immediate_apart(const struct verbs_queue *queue, const struct trl_work *work)
{
    return work->opcode == TRL_WORK_WRITE_IMM && work->bytes > IMMEDIATE_WRITE_MAX &&
           queue->link->port->adaptive && queue->inline_max >= sizeof(uint32_t);
}

static enum ibv_wr_opcode opcode_of(const struct verbs_queue *queue, const struct trl_work *work)
{
    if (work->opcode == TRL_WORK_READ)
        return IBV_WR_RDMA_READ;
    bool plain = work->opcode == TRL_WORK_WRITE || sends_immediate_apart(queue, work);
    return plain ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* A further request leaves room for a proof before it, and an immediate and a proof after. */
static bool has_room(const struct chain *chain)
{
    return chain->count + 4 <= chain->room;
}

/* Adds requests until the work ends or the chain is full, and returns their size. Blocks that
 * adjoin at the peer share a request. This runs for every page, so all that it can is read once. */
static uint64_t add_blocks(struct chain *chain)
{
    struct verbs_queue *queue = chain->queue;
    const struct trl_work *work = queue->posting;
    const struct trl_block *block = work->blocks + queue->block, *end = work->blocks + work->count;
    enum ibv_wr_opcode opcode = opcode_of(queue, work);
    bool read = opcode == IBV_WR_RDMA_READ;
    int sge_max = (int)(read ? chain->port->read_sges : chain->port->write_sges);
    /* The CPU copies inline data, so it must be able to read the source. */
    bool copies = !read && trl_mem_is_host(work->local.mem) && !work->local.mem->truncatable;
    uint64_t inline_max = copies ? queue->inline_max : 0;
    uint64_t local = (uintptr_t)work->local.addr, remote = work->key.base, total = 0;
    uint32_t lkey = lkey_of(work), rkey = (uint32_t)work->key.id, imm = htonl(work->imm);
    do {
        struct ibv_send_wr *request = add_request(chain, opcode);
        uint64_t start = block->remote, size = 0;
        int count = 0;
        do {
            request->sg_list[count++] =
                (struct ibv_sge){local + block->local, (uint32_t)block->size, lkey};
            size += block->size;
        } while (++block != end && block->remote == start + size && count < sge_max);
        request->num_sge = count;
        request->send_flags = size <= inline_max ? IBV_SEND_INLINE : 0;
        request->imm_data = imm;
        request->wr.rdma.remote_addr = remote + start;
        request->wr.rdma.rkey = rkey;
        total += size;
    } while (block != end && has_room(chain));
    queue->block = (uint32_t)(block - work->blocks);
    queue->burst += read ? 0 : total;
    return total;
}

static void add_immediate(struct chain *chain, const struct trl_work *work)
{
    uint32_t *size = &chain->port->chain_sizes[chain->count];
    struct ibv_send_wr *request = add_request(chain, IBV_WR_SEND_WITH_IMM);
    *size = (uint32_t)work->bytes;
    *request->sg_list = (struct ibv_sge){(uintptr_t)size, sizeof(*size), 0};
    request->send_flags = IBV_SEND_INLINE;
    request->imm_data = htonl(work->imm);
}

/*
 * PCIe lets no read pass a write, so a NIC that has read a byte has delivered what it wrote before.
 * After a write, the peer's NIC is asked for any byte; or, to flush, for one of the destination. To
 * flush a read, this NIC sends a byte of the destination back, once the read has ended.
 */
static void add_proof(struct chain *chain, struct trl_work *work)
{
    const struct verbs_terms *peer = &chain->queue->link->peer;
    const struct ibv_mr *sink = chain->port->sink_mr;
    const struct trl_block *last = &work->blocks[work->count - 1];
    bool read = work->opcode == TRL_WORK_READ;
    struct ibv_send_wr *request = add_request(chain, read ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ);
    work->scratch[WORK_END] = chain->queue->posted;
    *request->sg_list = (struct ibv_sge){(uintptr_t)sink->addr, 1, sink->lkey};
    if (read) {
        *request->sg_list = (struct ibv_sge){
            (uintptr_t)work->local.addr + last->local + last->size - 1, 1, lkey_of(work)};
        request->send_flags = IBV_SEND_FENCE;
        request->wr.rdma.remote_addr = peer->sink_addr;
        request->wr.rdma.rkey = peer->sink_rkey;
    } else if (work->flush) {
        request->wr.rdma.remote_addr = work->key.base + last->remote + last->size - 1;
        request->wr.rdma.rkey = (uint32_t)work->key.id;
    } else {
        request->wr.rdma.remote_addr = peer->sink_addr + 1;
        request->wr.rdma.rkey = peer->proof_rkey;
    }
}

/* Whether the proof of the later work also serves the earlier. */
static bool shares_proof(const struct trl_work *earlier, const struct trl_work *later)
{
    bool read = earlier->opcode == TRL_WORK_READ;
    if (!earlier->flush && !later->flush)
        return true;
    return earlier->flush == later->flush && read == (later->opcode == TRL_WORK_READ) &&
           (read ? earlier->local.reg == later->local.reg : earlier->key.id == later->key.id);
}

/* Whether there is a work to make requests from. */
static bool take_work(struct verbs_queue *queue, struct batch *batch)
{
    if (!queue->posting && batch->next != batch->end) {
        queue->posting = *batch->next++;
        queue->block = 0;
        queue->in_flight += queue->posting->bytes;
    }
    return queue->posting != NULL;
}

/* Returns the work, if that was its last request. */
static struct trl_work *end_work(struct chain *chain)
{
    struct verbs_queue *queue = chain->queue;
    struct trl_work *work = queue->posting;
    if (queue->block < work->count)
        return NULL;
    if (sends_immediate_apart(queue, work))
        add_immediate(chain, work);
    work->scratch[WORK_END] = queue->posted;
    trl_list_append(&queue->works, &work->entry);
    queue->posting = NULL;
    return work;
}

/*
 * Posts up to `room` requests behind one doorbell. The last is signalled, and so is the end of a
 * work with many bytes before it, so that the core can refill its window meanwhile; if there are
 * other queue pairs, the chain ends there. Work is done only at a signal, so one proof before each
 * serves all that has ended since the last.
 */
static int post_chain(struct verbs_queue *queue, struct batch *batch, uint64_t room)
{
    struct chain chain = {queue, queue->link->port, 0, room};
    struct trl_work *unproved = NULL;
    uint64_t unsignalled = 0;
    bool more;
    if (queue->posted == queue->completed)
        queue->burst = 0;
    do {
        unsignalled += add_blocks(&chain);
        struct trl_work *ended = end_work(&chain);
        if (ended && (ended->prove || ended->flush))
            unproved = ended;
        bool full = ended && unsignalled >= SIGNAL_BYTES;
        more =
            has_room(&chain) && !(full && queue->link->queue_count > 2) && take_work(queue, batch);
        if (more && !full && (!unproved || shares_proof(unproved, queue->posting)))
            continue;
        if (unproved)
            add_proof(&chain, unproved);
        chain.port->chain[chain.count - 1].send_flags |= IBV_SEND_SIGNALED;
        unproved = NULL;
        unsignalled = 0;
    } while (more);
    chain.port->chain[chain.count - 1].next = NULL;
    queue->awaited = queue->posted;
    return trl_verbs_ring(queue, chain.port->chain);
}

/*
 * A nearly full queue is left to drain, rather than topped up with a doorbell for each request.
 * Soft-RoCE sends from the core that rings, so a doorbell amid a long burst of writes makes
 * packets pass each other, and be sent again. There the queue is left to empty.
 */
static uint64_t room_of(const struct verbs_queue *queue)
{
    uint64_t room = VERBS_WORK_DEPTH - (queue->posted - queue->completed);
    if (queue->link->port->software && queue->burst >= SOFT_BURST && room < VERBS_WORK_DEPTH)
        return 0;
    return room < CHAIN_MIN || *queue->link->failure ? 0 : trl_min(room, VERBS_CHAIN);
}

/* A work that has begun goes on. A new one goes where the fewest bytes wait. */
static struct verbs_queue *choose_queue(struct verbs_link *link, const struct batch *batch)
{
    struct verbs_queue *best = NULL;
    verbs_each_queue (queue, link, 1) {
        if (!room_of(queue))
            continue;
        if (queue->posting)
            return queue;
        if (!best || queue->in_flight < best->in_flight)
            best = queue;
    }
    return batch->next != batch->end ? best : NULL;
}

int trl_verbs_post(struct trl_link *base, struct trl_work *const *work, int count)
{
    struct verbs_link *link = verbs_link_of(base);
    struct batch batch = {work, work + count};
    if (trl_unlikely(link->state != VERBS_READY)) {
        link->wait = VERBS_WAIT_ROOM;
        return 0;
    }
    for (int i = 0; i < count; i++)
        if (trl_unlikely(!work[i]->local.reg || work[i]->bytes > link->port->message_max))
            return trl_fail(TRL_EINVAL, "work for %s must be registered and at most %u bytes",
                            link->port->name, link->port->message_max);
    link->exposed = true;
    int status = TRL_OK;
    for (struct verbs_queue *queue; !status && (queue = choose_queue(link, &batch));)
        if (take_work(queue, &batch))
            status = post_chain(queue, &batch, room_of(queue));
    return status ? status : (int)(batch.next - work);
}

/* The oldest work, if it has succeeded. */
static struct trl_work *finished_work(const struct verbs_queue *queue)
{
    struct trl_work *work = trl_list_first(&queue->works, struct trl_work, entry);
    return work && work->scratch[WORK_END] <= queue->completed ? work : NULL;
}

bool trl_verbs_work_is_due(const struct verbs_queue *queue)
{
    return finished_work(queue) || (queue->posting && room_of(queue));
}

/* The peer serves requests in order, so the work before the refused one has its bytes, but may lack
 * its proof. That is left for the core to send again. */
static void report_failure(struct verbs_queue *queue)
{
    struct trl_work *refused = queue->posting;
    trl_list_each (work, &queue->works, struct trl_work, entry) {
        if (work->scratch[WORK_END] > queue->refused) {
            refused = work;
            break;
        }
    }
    /* The rest stays the rail's until the link is closed, but is never looked at again. */
    trl_list_init(&queue->works);
    queue->posting = NULL;
    if (queue->denied && refused) {
        trl_list_init(&refused->entry);
        queue->link->base.rail->env->up->done(&queue->link->base, refused, TRL_EREVOKED);
    }
}

int trl_verbs_report_work(struct verbs_queue *queue)
{
    struct verbs_link *link = queue->link;
    int events = 0;
    while (queue->posting && room_of(queue))
        if (post_chain(queue, &(struct batch){0}, room_of(queue)))
            trl_verbs_break(link, "%s", trl_last_error());
    for (struct trl_work *work; (work = finished_work(queue)); events++) {
        trl_list_remove(&work->entry);
        queue->in_flight -= work->bytes;
        link->base.rail->env->up->done(&link->base, work, TRL_OK);
    }
    if (trl_unlikely(*link->failure))
        report_failure(queue);
    return events;
}
