/* SPDX-License-Identifier: Apache-2.0 */
/* RPC: each call is handled at most once, and its caller gets what the handler answered. */
#include "jobs.h"

#define BODY_MAX (10 * TRL_KIB)
#define CALLS_MAX 8

static const char placing[] = "placing", pooling[] = "pooling", unknown[] = "unknown";

static void verify_parcel(const struct job *job, const trl_parcel *parcel, const struct job *from)
{
    size_t size, count;
    const char *body = trl_parcel_body(parcel, &size);
    const struct trl_tensor *tensors = trl_parcel_attachments(parcel, &count);
    require(job,
            count == from->count && size == sizeof(from->name) + from->body_size &&
                !memcmp(body, &from->name, sizeof(from->name)) &&
                !memcmp(body + sizeof(from->name), from->body, from->body_size),
            "brought another body than was sent");
    for (size_t i = 0; i < count; i++)
        tensor_verify(job, &tensors[i], &from->attachment[i]);
}

/* The body is the job's name and random bytes. False if there is no memory. */
static bool make_payload(struct job *job, struct trl_payload *payload)
{
    static char body[sizeof(job->name) + BODY_MAX];
    bool ready = true;
    for (uint64_t count = below(ATTACHMENT_MAX + 1); ready && job->count < count;)
        ready = job_add_source(job);
    job->body = any_bytes();
    job->body_size = any_scale(BODY_MAX) - 1;
    memcpy(mempcpy(body, &job->name, sizeof(job->name)), job->body, job->body_size);
    *payload = TRL_INIT(trl_payload, .body = body, .body_size = sizeof(job->name) + job->body_size,
                        .attachments = job->tensors, .attachment_count = job->count);
    return ready;
}

/* A reply shares the fate of its call, which the caller's side judges. */
static bool judge_reply(struct job *job)
{
    const struct job *call = job->reply;
    return call->ended || call->cancelled || world.now >= call->deadline;
}

static void answer(struct job *call)
{
    struct node *node = call->end->far->node;
    struct trl_payload payload;
    trl_call *handle = call->call;
    call->call = NULL;
    enter(node);
    if (one_in(8)) {
        call->code = 1 + (int)below(100);
        trl_call_fail(handle, call->code, "for a test");
        leave(node);
        return;
    }
    struct job *job = call->reply = job_new(node, call->end->far, "reply", judge_reply);
    job->reply = call;
    make_payload(job, &payload);
    struct trl_op_opts opts = job_options(job, world.calm, true);
    job_posted(job, trl_call_reply(handle, &payload, &opts, &job->handle));
}

static void handle(void *user, trl_call *call)
{
    unsigned name;
    memcpy(&name, trl_parcel_body(trl_call_request(call), NULL), sizeof(name));
    struct job *job = job_named(name);
    trace("node %u handles call %u", world.current->name, name);
    require(job, job->method == user && job->end->far->node == world.current,
            "reached another method");
    require(job, !job->handled, "was handled twice");
    require(job, !job->ended || job->result.flags & TRL_RESULT_REMOTE_TOUCHED,
            "was handled, though it failed untouched");
    job->handled = true;
    job->call = call;
    verify_parcel(job, trl_call_request(call), job);
    if (world.calm || one_in(2))
        answer(job);
}

static void cancelled(void *user, trl_call *call)
{
    (void)user;
    trl_list_each (job, &world.jobs, struct job, entry)
        if (job->call == call && one_in(2))
            answer(job);
}

void calls_serve(struct node *node)
{
    struct trl_method methods[] = {
        TRL_INIT(trl_method, TRL_METHOD_INLINE, placing, handle, cancelled, (void *)placing,
                 &placement),
        TRL_INIT(trl_method, TRL_METHOD_INLINE, pooling, handle, NULL, (void *)pooling, NULL),
    };
    while (trl_rpc_open(&node->base, &TRL_INIT(trl_rpc_opts, .max_calls = CALLS_MAX), &node->rpc))
        check(world.excuses.starved, "no RPC: %s", trl_last_error());
    for (size_t i = 0; i < TRL_COUNT(methods); i++)
        while (trl_rpc_serve(node->rpc, &methods[i]))
            check(world.excuses.starved, "no method: %s", trl_last_error());
    while (trl_rpc_start(node->rpc))
        check(world.excuses.starved, "no start: %s", trl_last_error());
}

static bool judge_call(struct job *job)
{
    int status = job->result.status;
    const struct job *reply = job->reply;
    require(job, !status || !job->handled || job->result.flags & TRL_RESULT_REMOTE_TOUCHED,
            "was handled, though it failed untouched");
    require(job, !job->parcel == (status && status != TRL_EREMOTE), "has the wrong kind of reply");
    require(job, status || reply, "succeeded with no answer");
    if (!status)
        verify_parcel(job, job->parcel, reply);
    int code = trl_parcel_code(job->parcel);
    trl_parcel_release(job->parcel);
    if (status == TRL_EREMOTE)
        return code && code == job->code;
    if (status == TRL_ENOMETHOD)
        return job->method == unknown;
    if (status == TRL_EOVERLOADED)
        return !job->handled && !job->sure;
    /* The reply's own deadline or cancelling reaches the caller, perhaps before the reply ends. */
    if (reply && !reply->ended)
        return (status == TRL_EDEADLINE || status == TRL_ECANCELLED) &&
               (reply->cancelled || world.now >= reply->deadline);
    return reply && reply->result.status &&
           (status == reply->result.status || status == TRL_ECANCELLED);
}

void post_call(struct end *end, bool sure)
{
    struct job *job = job_new(end->node, end, "call", judge_call);
    struct trl_payload payload;
    bool ready = make_payload(job, &payload);
    job->method = one_in(2) ? placing : sure || !one_in(8) ? pooling : unknown;
    struct trl_request request = TRL_INIT(trl_request, .peer = end->peer, .method = job->method,
                                          .payload = &payload, .reply = &job->parcel);
    request.placement = one_in(2) ? &placement : NULL;
    struct trl_op_opts opts = job_options(job, sure, true);
    enter(end->node);
    job_posted(job,
               ready ? trl_rpc_call(end->node->rpc, &request, &opts, &job->handle) : TRL_ENOMEM);
}

void act_call(struct end *end)
{
    post_call(end, false);
}

void act_answer(void)
{
    trl_list_each (job, &world.jobs, struct job, entry)
        if (job->call && is_running(job->end->far->node) && one_in(2))
            answer(job);
}

void calls_answer_all(struct node *node)
{
    trl_list_each (job, &world.jobs, struct job, entry)
        if (job->call && job->end->far->node == node)
            answer(job);
}

const char *calls_unrest(void)
{
    act_answer();
    trl_list_each (job, &world.jobs, struct job, entry)
        if (job->call || (!job->ended && (job->judge == judge_call || job->judge == judge_reply)))
            return "a call or a reply has not ended";
    return NULL;
}
