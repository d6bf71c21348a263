/* SPDX-License-Identifier: Apache-2.0 */
/* What the rendezvous's and RPC's ops have in common: tensors, placement, deadlines and one end. */
#include "jobs.h"

#include <inttypes.h>

#include "mem/kinds.h"

#define TENSOR_MAX (12 * TRL_KIB)

/* The owner of slots that a placement has chosen. */
static struct job placed = {.noun = "placement"};

struct job *job_new(struct node *node, struct end *end, const char *noun,
                    bool (*judge)(struct job *job))
{
    struct job *job = keep(sizeof(*job));
    *job = (struct job){.name = ++world.job_count, .noun = noun, .node = node, .end = end};
    job->judge = judge;
    trl_list_init(&job->node_entry);
    trl_list_append(&world.jobs, &job->entry);
    return job;
}

struct job *job_named(unsigned name)
{
    trl_list_each (job, &world.jobs, struct job, entry)
        if (job->name == name)
            return job;
    fail("something arrived that nobody sent");
}

static struct slot *hand_over(struct job *job, struct node *node, enum trl_access access,
                              struct trl_tensor *tensor)
{
    struct slot *slot = slot_take(node, tensor->size);
    if (!slot)
        return NULL;
    slot->job = job;
    slot->job_access = access;
    slot->pinned = job == &placed || one_in(4);
    tensor->data = slot->addr;
    tensor->region = slot->pinned && one_in(2) ? NULL : slot->region->handle;
    return slot;
}

static bool add_attachment(struct job *job, enum trl_access access, struct trl_tensor tensor)
{
    struct attachment *attachment = &job->attachment[job->count];
    attachment->size = tensor.size;
    attachment->dead = tensor.flags & TRL_TENSOR_DEAD;
    if (tensor.size && !(attachment->slot = hand_over(job, job->node, access, &tensor)))
        return false;
    attachment->fill = attachment->slot ? attachment->slot->fill : "";
    job->tensors[job->count++] = tensor;
    return true;
}

/* The job's name travels in a field of the dtype that plain bytes do not use. */
bool job_add_source(struct job *job)
{
    struct trl_tensor tensor = TRL_INIT(trl_tensor, .dtype.lanes = (uint16_t)job->name);
    if (one_in(16))
        tensor.flags = TRL_TENSOR_DEAD;
    else
        tensor.size = one_in(2) ? below(TENSOR_MAX) : any_scale(TENSOR_MAX) - 1;
    return add_attachment(job, TRL_READ, tensor);
}

bool job_add_destination(struct job *job, uint64_t size)
{
    return add_attachment(job, TRL_WRITE, TRL_INIT(trl_tensor, .size = trl_min(size, TENSOR_MAX)));
}

static struct slot *slot_at(struct node *node, const void *addr)
{
    trl_list_each (region, &node->regions, struct region, entry)
        if (trl_covers(region->addr, region->size, addr, 1))
            return &region->slots[(uint64_t)((const char *)addr - region->addr) /
                                  region->slots->size];
    return NULL;
}

static int place(void *user, const char *name, size_t index, struct trl_tensor *tensor)
{
    (void)user, (void)name, (void)index;
    return one_in(4) || hand_over(&placed, world.current, TRL_WRITE, tensor) ? TRL_OK : TRL_ENOMEM;
}

static void unplace(void *user, const struct trl_tensor *tensor)
{
    struct slot *slot = slot_at(world.current, tensor->data);
    (void)user;
    check(slot && slot->job == &placed, "room was given back that had not been chosen");
    slot_give(slot);
}

const struct trl_placement placement = {sizeof(placement), 0, place, unplace, NULL, "emulated"};

void tensor_verify(const struct job *job, const struct trl_tensor *tensor,
                   const struct attachment *from)
{
    require(job, tensor->size == from->size && !(tensor->flags & TRL_TENSOR_DEAD) == !from->dead,
            "got a tensor of %" PRIu64 " bytes for one of %" PRIu64, tensor->size, from->size);
    if (!tensor->size)
        return;
    struct slot *slot = slot_at(world.current, tensor->data);
    require(job, !memcmp(memory_bytes(tensor->data), from->fill, from->size),
            "got the wrong bytes");
    require(job, !slot || !slot->unflushed, "got a tensor before the device could see it");
    if (slot && slot->job == &placed)
        slot_give(slot);
}

struct trl_op_opts job_options(struct job *job, bool sure, bool stream)
{
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER);
    struct slot *slot = job->attachment->slot;
    job->sure = sure;
    job->deadline = job->ends_by = TRL_NEVER;
    if (!sure && one_in(3)) {
        opts.timeout_ns = any_duration();
        job->deadline = world.now + opts.timeout_ns;
        job->ends_by = job->deadline + GRACE;
    }
    opts.flags = one_in(8) ? TRL_OP_CHECKSUM : 0;
    if (stream && slot && slot->region->device && one_in(3)) {
        opts.flags |= TRL_OP_AFTER_STREAM;
        opts.stream = slot;
        slot->ready_at = world.now + any_duration() / 16;
    }
    return opts;
}

static bool is_parting(const struct end *end)
{
    return end &&
           (end->parted || end->far->parted || end->connection->hung_up || end->peer->conn.status);
}

/* Whether any peer of the node may have taken a value with it. */
static bool has_lost_peer(const struct node *node)
{
    trl_list_each (connection, &world.connections, struct connection, entry)
        EACH_END (end, connection)
            if (end->node == node && end->peer_id && is_parting(end))
                return true;
    return false;
}

static bool has_common_cause(const struct job *job, const struct excuses *excuses)
{
    int status = job->result.status;
    bool stopping = job->node->closing || (job->end && job->end->far->node->closing);
    bool lost = job->end ? is_parting(job->end) : has_lost_peer(job->node);
    switch (status) {
    case TRL_EDEADLINE:
        return world.now >= job->deadline || lost;
    case TRL_ECANCELLED:
        return job->cancelled || stopping || lost || excuses->released;
    case TRL_ESTOPPED:
        return stopping;
    case TRL_EPEERLOST:
    case TRL_ECONNECT:
        return lost;
    case TRL_EINVAL:
        return excuses->released;
    case TRL_ECHECKSUM:
        return excuses->damaged;
    case TRL_EFAULT:
        return excuses->unmapped;
    default:
        return (status == TRL_ENOMEM || status == TRL_ELIMIT) && excuses->starved;
    }
}

static void conclude(struct job *job)
{
    char message[TRL_ERROR_MAX];
    int status = job->result.status;
    trl_keep_error(message, sizeof(message));
    trace("%s %u ends: %s", job->noun, job->name, status ? message : "ok");
    job->ended = true;
    digest((uint64_t)status);
    /* A batch ends with its first failure, which may be from before the recovery. */
    require(job,
            job->judge(job) || !status || has_common_cause(job, &world.excuses) ||
                (!job->sure && has_common_cause(job, &world.past_excuses)),
            "failed for no reason: %s: %s", trl_status_name(status), message);
    (*(status ? &totals.failed : &totals.succeeded))++;
    for (struct attachment *attachment = job->attachment;
         attachment != job->attachment + job->count; attachment++) {
        if (attachment->slot && attachment->slot->job_access == TRL_READ)
            slot_verify(attachment->slot, "after it was sent");
        if (attachment->slot)
            slot_give(attachment->slot);
        attachment->slot = NULL;
    }
}

void job_posted(struct job *job, int status)
{
    trace("node %u posts %s %u to node %u: step %" PRIu64 ", key %u, %u tensors from %" PRIu64
          " bytes",
          job->node->name, job->noun, job->name, job->end ? job->end->far->node->name : 0,
          job->step, job->attachment->key, job->count, job->attachment->size);
    job->result.status = status;
    if (status)
        conclude(job);
    else
        trl_list_append(&job->node->jobs, &job->node_entry);
    leave(job->node);
}

void jobs_observe(struct node *node)
{
    if (world.options.sabotage == SABOTAGE_GAP && node->rendezvous && !node->closing &&
        !node->base.pumps)
        values_forget_gaps(node);
    trl_list_each (job, &node->jobs, struct job, node_entry) {
        if (job->handle->state != TRL_OP_ENDED)
            continue;
        trl_op_result(job->handle, &job->result);
        trl_list_remove(&job->node_entry);
        conclude(job);
        trl_op_release(job->handle);
        node->called = true;
    }
}

void jobs_check_deadlines(struct node *node)
{
    trl_list_each (job, &node->jobs, struct job, node_entry)
        require(job,
                job->handle->state == TRL_OP_ENDED ||
                    world.now <= later(job->ends_by, node->paused_until + GRACE),
                "has outlived its deadline or its cancelling");
}

void job_lose_slot(struct slot *slot)
{
    for (struct attachment *attachment = slot->job->attachment;
         attachment != slot->job->attachment + ATTACHMENT_MAX; attachment++)
        attachment->slot = attachment->slot == slot ? NULL : attachment->slot;
    slot_give(slot);
}

void act_cancel_job(void)
{
    struct node *node = any_node();
    struct job *chosen = NULL;
    unsigned seen = 0;
    if (!node)
        return;
    trl_list_each (job, &node->jobs, struct job, node_entry)
        if (one_in(++seen))
            chosen = job;
    if (!chosen)
        return;
    trace("node %u cancels %s %u", node->name, chosen->noun, chosen->name);
    chosen->cancelled = true;
    chosen->ends_by = trl_sooner(chosen->ends_by, world.now + GRACE);
    enter(node);
    trl_op_cancel(chosen->handle);
    leave(node);
}

void services_open(struct node *node)
{
    enter(node);
    while (trl_rendezvous_open(&node->base, NULL, &node->rendezvous))
        check(world.excuses.starved, "no rendezvous: %s", trl_last_error());
    calls_serve(node);
    leave(node);
}

void services_close(struct node *node)
{
    trace("node %u closes its services", node->name);
    int64_t closed_by = world.now + 2 * (world.settings.linger + GRACE);
    enter(node);
    trl_rendezvous_close(node->rendezvous);
    trl_rpc_close(node->rpc);
    check(world.now <= closed_by, "the services of node %u were slow to close", node->name);
    leave(node);
    calls_answer_all(node);
    check(trl_list_empty(&node->jobs), "an op outlived its service");
}

const char *services_unrest(void)
{
    const char *why = calls_unrest();
    return why ? why : values_unrest();
}

void services_exercise(struct end *end)
{
    uint64_t step = ++world.last_step + 1;
    post_call(end, true);
    post_want(end->node, end, step, true);
    post_value(end->far->node, step, true);
    world.last_step++;
}
