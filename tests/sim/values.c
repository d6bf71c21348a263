/* SPDX-License-Identifier: Apache-2.0 */
/* The rendezvous: each value is consumed once, in its key's order, none passes for one that was
 * lost, and aborts reach every node. */
#include <inttypes.h>

#include "jobs.h"
#include "services/rendezvous/rendezvous.h"

#define KEYS 2

static const char *const keys[KEYS] = {"weights", "gradient"};

void values_forget_gaps(struct node *node)
{
    trl_list_each (gap, &node->rendezvous->gaps, struct trl_value, gap_entry)
        trl_value_free(gap);
}

static uint64_t bit_of(uint64_t step)
{
    return trl_bit((unsigned)trl_min(step, 63));
}

static bool is_over(const struct job *job)
{
    return job->result.status == TRL_EABORTED && world.steps_over & bit_of(job->step);
}

static struct node *source_of(const struct job *want)
{
    return want->end ? want->end->far->node : want->node;
}

static bool may_be_consumed(const struct job *value)
{
    return !value->result.status || value->result.flags & TRL_RESULT_REMOTE_TOUCHED;
}

static bool judge_value(struct job *job)
{
    require(job, !job->consumed || may_be_consumed(job),
            "was consumed, though it failed untouched");
    if (job->result.status)
        world.steps_withdrawn |= bit_of(job->step);
    return is_over(job);
}

static bool judge_want(struct job *job);

/* A receive that fails puts its value back, behind whatever has been taken since. */
static void check_order(const struct job *job, const struct attachment *attachment)
{
    trl_list_each (other, &world.jobs, struct job, entry)
        if (other->judge == judge_want && other->step == job->step &&
            (!other->ended || other->result.status))
            return;
    trl_list_each (other, &world.jobs, struct job, entry)
        for (const struct attachment *at = other->attachment;
             at != other->attachment + other->count; at++)
            if (at->value && other->node == job->node && other->end == job->end &&
                other->step == job->step && at->key == attachment->key && at != attachment)
                require(job,
                        (other == job ? at < attachment : other->name < job->name) ==
                            (at->value->name < attachment->value->name),
                        "got a value out of order with receive %u", other->name);
}

static bool shares_source(const struct job *want, const struct job *value)
{
    return want->judge == judge_want && source_of(want) == value->node && want->step == value->step;
}

/* How many of the key's gaps the receive has reported, or may have held as `taker` got its
 * value. */
static unsigned gaps_taken(const struct job *want, const struct job *taker, unsigned key)
{
    unsigned count = 0;
    for (unsigned i = 0; i < want->count; i++)
        count += want->attachment[i].key == key && !(want->tensors[i].flags & TRL_TENSOR_RECEIVED);
    if (!want->ended || want->end != taker->end || want->ended_by >= taker->name)
        return count;
    return count && (want->told || world.excuses.starved || world.past_excuses.starved);
}

static void check_gaps(const struct job *job, const struct job *value)
{
    unsigned key = value->attachment->key, lost = 0, taken = 0;
    trl_list_each (other, &world.jobs, struct job, entry) {
        if (shares_source(other, value))
            taken += gaps_taken(other, job, key);
        lost += other->judge == judge_value && other->node == value->node &&
                other->step == value->step && other->attachment->key == key &&
                other->name < value->name && other->result.status == TRL_EDEADLINE &&
                !may_be_consumed(other);
    }
    require(job, lost <= taken, "got value %u, which passed for one that was lost", value->name);
}

static void take_value(struct job *job, struct attachment *attachment,
                       const struct trl_tensor *tensor)
{
    struct job *value = attachment->value = job_named(tensor->dtype.lanes);
    require(job,
            value->judge == judge_value && value->node == source_of(job) &&
                value->step == job->step && value->attachment->key == attachment->key,
            "got a value that was not for it");
    require(value, !value->consumed, "was consumed twice");
    require(value, may_be_consumed(value), "was consumed, though it failed untouched");
    value->consumed = true;
    /* Unless its destination's region has been released since. */
    if (attachment->slot || !attachment->size)
        tensor_verify(job, tensor, value->attachment);
    if (tensor->flags & TRL_TENSOR_OWNED)
        trl_region_release(tensor->region);
    check_order(job, attachment);
    check_gaps(job, value);
}

static bool judge_want(struct job *job)
{
    bool too_big = false;
    job->told = job->result.status && strstr(trl_last_error(), "is missing");
    job->ended_by = world.job_count;
    for (unsigned i = 0; i < job->count; i++) {
        const struct trl_tensor *tensor = &job->tensors[i];
        too_big |= job->attachment[i].size && tensor->size > job->attachment[i].size;
        if (tensor->flags & TRL_TENSOR_RECEIVED)
            take_value(job, &job->attachment[i], tensor);
        else
            require(job, job->result.status, "succeeded without one of its values");
    }
    /* It may hear of a gap before the lost value's op ends; values_check_delivery counts gaps. */
    if (job->result.status == TRL_ECANCELLED)
        return job->told || world.steps_withdrawn & bit_of(job->step) ||
               world.steps_over & bit_of(job->step);
    return is_over(job) || (job->result.status == TRL_ETOOBIG && too_big);
}

void post_value(struct node *node, uint64_t step, bool sure)
{
    struct job *job = job_new(node, NULL, "value", judge_value);
    job->step = step;
    job->attachment->key = sure ? 0 : (unsigned)below(KEYS);
    bool ready = job_add_source(job);
    struct trl_op_opts opts = job_options(job, sure, true);
    enter(node);
    job_posted(job, ready ? trl_rendezvous_send(node->rendezvous, step, keys[job->attachment->key],
                                                job->tensors, &opts, &job->handle)
                          : TRL_ENOMEM);
}

void post_want(struct node *node, struct end *end, uint64_t step, bool sure)
{
    struct job *job = job_new(node, end, "receive", judge_want);
    const char *names[ATTACHMENT_MAX];
    bool ready = true;
    job->step = step;
    for (uint64_t i = 0, count = sure || !one_in(3) ? 1 : ATTACHMENT_MAX; ready && i < count; i++) {
        job->attachment[i].key = sure ? 0 : (unsigned)below(KEYS);
        names[i] = keys[job->attachment[i].key];
        uint64_t room = sure || !one_in(8) ? UINT64_MAX : any_scale(4096);
        ready = job_add_destination(job, one_in(2) ? room : 0);
    }
    struct trl_receive receive =
        TRL_INIT(trl_receive, .peer = end ? end->peer : NULL, .step = step, .keys = names,
                 .count = job->count, .tensors = job->tensors);
    receive.placement = one_in(2) ? &placement : NULL;
    struct trl_op_opts opts = job_options(job, sure, false);
    enter(node);
    job_posted(job, ready ? trl_rendezvous_recv(node->rendezvous, &receive, &opts, &job->handle)
                          : TRL_ENOMEM);
}

/* Mostly the newest. */
static uint64_t any_step(void)
{
    return world.last_step + !one_in(8);
}

void act_value(void)
{
    struct node *node = any_node();
    if (node)
        post_value(node, any_step(), false);
}

void act_want(struct end *end)
{
    uint64_t step = any_step();
    post_want(end->node, one_in(6) ? NULL : end, step, false);
}

void act_finish_step(void)
{
    struct node *node = any_node();
    bool aborts = one_in(2);
    if (!node)
        return;
    uint64_t step = ++world.last_step;
    trace("node %u %s step %" PRIu64, node->name, aborts ? "aborts" : "ends", step);
    world.steps_over |= bit_of(step);
    enter(node);
    int status = aborts ? trl_rendezvous_abort(node->rendezvous, step, "for a test")
                        : trl_rendezvous_end(node->rendezvous, step);
    check(!status || world.excuses.starved, "%s", trl_last_error());
    if (!status && step < 63)
        *(aborts ? &node->steps_aborted : &node->steps_ended) |= bit_of(step);
    leave(node);
}

static bool should_have_ended(const struct job *job)
{
    const struct node *source = source_of(job);
    uint64_t over = job->node->steps_aborted | job->node->steps_ended;
    if ((over | source->steps_aborted | source->steps_ended) & bit_of(job->step))
        return true;
    if (job->judge != judge_want || job->count > 1)
        return job->end && job->end->parted;
    trl_list_each (value, &source->jobs, struct job, node_entry)
        if (value->judge == judge_value && value->step == job->step &&
            value->attachment->key == job->attachment->key)
            return true;
    return job->end && job->end->parted;
}

const char *values_unrest(void)
{
    trl_list_each (job, &world.jobs, struct job, entry) {
        if (job->ended || (job->judge != judge_value && job->judge != judge_want))
            continue;
        if (should_have_ended(job))
            return "a value or a receive waits, though it has a match or its step is over";
    }
    return NULL;
}

/* A batch that still waits for one key has not shown the others yet. */
static bool is_shown(const struct job *value)
{
    trl_list_each (job, &world.jobs, struct job, entry)
        for (unsigned i = 0; job->judge == judge_want && i < job->count; i++)
            if (job->tensors[i].flags & TRL_TENSOR_RECEIVED &&
                job->tensors[i].dtype.lanes == value->name)
                return true;
    return false;
}

/* A gap is reported again if the word that it was taken is lost with the connection. */
static bool has_lost_enough(const struct job *want)
{
    int spare = 0;
    trl_list_each (job, &world.jobs, struct job, entry) {
        if (job->step != want->step)
            continue;
        spare += job->judge == judge_value && job->node == source_of(want) &&
                 (!job->ended || job->result.status);
        spare -= job->told && source_of(job) == source_of(want) &&
                 !(job->end && (job->end->parted || job->end->far->parted));
    }
    return spare >= 0;
}

void values_check_delivery(void)
{
    trl_list_each (job, &world.jobs, struct job, entry) {
        if (job->judge == judge_value && job->ended && !job->result.status)
            require(job, is_shown(job), "succeeded, and nobody received it");
        require(job, !job->told || has_lost_enough(job), "was told of a gap that there was not");
    }
}
