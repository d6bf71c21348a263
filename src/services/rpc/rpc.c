/* SPDX-License-Identifier: Apache-2.0 */
/* Opens and closes the RPC service, keeps its methods, and dispatches its frames. */
#include "services/rpc/rpc.h"

#include <inttypes.h>
#include <search.h>

#include "base/os.h"

#define WORKERS_BY_DEFAULT 16
#define WORKERS_MAX 4096
#define CALLS_BY_DEFAULT 4096
#define BYTES_BY_DEFAULT (16 * TRL_GIB)

static bool on_frame(struct trl_session *session, struct trl_reader *frame)
{
    struct trl_frame_head head;
    if (!trl_read_into(frame, &head, sizeof(head)))
        return false;
    uint32_t kind = head.kind & ~TRL_FRAME_FLAGS;
    if (kind == TRL_FRAME_CALL)
        return trl_on_call(session, head.id, frame);
    /* Both structs begin with their exchange. It is gone if this frame crossed our last one. */
    void *exchange =
        trl_map_get(&session->ids[kind == TRL_FRAME_REPLY ? TRL_OURS : TRL_THEIRS], head.id);
    switch (kind) {
    case TRL_FRAME_REPLY:
        return !exchange || trl_on_reply(exchange, head, frame);
    case TRL_FRAME_CANCEL:
        if (exchange)
            trl_call_stop(exchange,
                          head.status == TRL_EDEADLINE
                              ? TRL_ERROR(TRL_EDEADLINE, "the caller's deadline has passed")
                              : TRL_ERROR(TRL_ECANCELLED, "the caller has cancelled the call"),
                          false);
        return true;
    case TRL_FRAME_RECEIPT:
        if (exchange)
            trl_on_receipt(exchange, head.kind & TRL_FRAME_STAGED);
        return true;
    default:
        return false;
    }
}

static void abort_exchange(struct trl_exchange *exchange, struct trl_error error)
{
    if (exchange->side == TRL_OURS)
        trl_caller_abort(exchange, error);
    else
        trl_call_stop((struct trl_call *)exchange, error, true);
}

static const struct trl_service_class service_class = {.frame = on_frame,
                                                       .abort_exchange = abort_exchange};

static void free_rpc(struct trl_rpc *rpc)
{
    tdestroy(rpc->methods, free);
    trl_map_free(&rpc->clients);
    pthread_cond_destroy(&rpc->work);
    free(rpc);
}

int trl_rpc_unlock(struct trl_rpc *rpc, int status)
{
    bool last = rpc->closed && !rpc->calls;
    trl_service_unlock(&rpc->service, status);
    if (last) {
        trl_service_destroy(&rpc->service);
        free_rpc(rpc);
    }
    return status;
}

int trl_rpc_open(trl_node *node, const struct trl_rpc_opts *given, trl_rpc **out)
{
    struct trl_rpc_opts opts;
    if (!node || !out)
        return trl_fail_null("the node and the result");
    int status = trl_import(trl_rpc_opts, &opts, given);
    if (status)
        return status;
    if (opts.flags)
        return trl_fail(TRL_EINVAL, "unknown RPC flags %#x; leave them 0", opts.flags);
    if (opts.workers > WORKERS_MAX)
        return trl_fail(TRL_ELIMIT, "a server has at most %d workers; defer replies instead",
                        WORKERS_MAX);
    opts.workers = opts.workers ? opts.workers : WORKERS_BY_DEFAULT;
    opts.max_calls = opts.max_calls ? opts.max_calls : CALLS_BY_DEFAULT;
    opts.max_bytes = opts.max_bytes ? opts.max_bytes : BYTES_BY_DEFAULT;
    struct trl_rpc *rpc = calloc(1, sizeof(*rpc) + opts.workers * sizeof(pthread_t));
    if (!rpc)
        return trl_fail_memory();
    rpc->opts = opts;
    trl_cond_init(&rpc->work);
    trl_list_init(&rpc->early);
    trl_list_init(&rpc->turns);
    status = trl_service_open(&rpc->service, node, TRL_SERVICE_RPC, &service_class);
    if (status)
        free_rpc(rpc);
    else
        *out = rpc;
    return status;
}

int trl_rpc_enter_until(struct trl_rpc *rpc, int64_t timeout_ns, int64_t *until)
{
    if (timeout_ns < TRL_FOREVER)
        return trl_fail_timeout();
    *until = trl_until(trl_now(), timeout_ns);
    return trl_service_enter(&rpc->service);
}

static bool is_drained(struct trl_rpc *rpc)
{
    return !rpc->calls && !trl_service_has_backlog(&rpc->service);
}

int trl_rpc_drain(trl_rpc *rpc, int64_t timeout_ns)
{
    int64_t until;
    int status = rpc ? trl_rpc_enter_until(rpc, timeout_ns, &until) : trl_fail_null("the service");
    if (status)
        return status;
    rpc->draining = true;
    while (!is_drained(rpc) && trl_service_wait(&rpc->service, &rpc->service.changed, until))
        continue;
    if (!is_drained(rpc))
        status = trl_fail(TRL_EAGAIN, "%" PRIu64 " calls are still in progress", rpc->calls);
    return trl_service_unlock(&rpc->service, status);
}

void trl_rpc_close(trl_rpc *rpc)
{
    if (!rpc || trl_service_enter(&rpc->service))
        return;
    trl_service_close(&rpc->service, TRL_ERROR(TRL_ESTOPPED, "the RPC service has closed"));
    trl_workers_stop(rpc);
    while (rpc->callbacks)
        trl_service_wait(&rpc->service, &rpc->service.changed, TRL_NEVER);
    rpc->closed = true;
    trl_rpc_unlock(rpc, TRL_OK);
}

const struct trl_method_entry *trl_rpc_find(struct trl_rpc *rpc, const char *name)
{
    struct trl_method_entry **found =
        (struct trl_method_entry **)tfind((const void *)&name, &rpc->methods, trl_name_compare);
    return found ? *found : NULL;
}

static int new_entry(const struct trl_method *given, struct trl_method_entry **out)
{
    struct trl_method_entry served;
    int status = trl_import(trl_method, &served.method, given);
    if (!status)
        status = trl_name_check(served.method.name, "method's name");
    if (!status)
        status = trl_placer_init(&served.placer, served.method.placement);
    if (status)
        return status;
    if (served.method.flags & ~(uint32_t)TRL_METHOD_INLINE)
        return trl_fail(TRL_EINVAL, "unknown method flags %#x", served.method.flags);
    if (!served.method.handler)
        return trl_fail(TRL_EINVAL, "the method has no handler");
    size_t size = strlen(served.method.name) + 1;
    *out = malloc(sizeof(served) + size);
    if (!*out)
        return trl_fail_memory();
    served.name = memcpy(*out + 1, served.method.name, size);
    **out = served;
    return TRL_OK;
}

int trl_rpc_serve(trl_rpc *rpc, const struct trl_method *method)
{
    struct trl_method_entry *served = NULL;
    int status =
        rpc && method ? new_entry(method, &served) : trl_fail_null("the service and the method");
    if (!status)
        status = trl_service_enter(&rpc->service);
    if (!status) {
        if (trl_rpc_find(rpc, served->name))
            status = trl_fail(TRL_EINVAL, "the method \"%.256s\" is served already", served->name);
        else if (!tsearch(served, &rpc->methods, trl_name_compare))
            status = trl_fail_memory();
        trl_service_unlock(&rpc->service, status);
    }
    if (status)
        free(served);
    return status;
}

static void on_start(struct trl_service_op *op, struct trl_error error)
{
    struct trl_rpc *rpc = trl_container(op, struct trl_rpc, starter);
    trl_service_op_end(op, &(struct trl_outcome){0});
    rpc->started = !error.status;
    if (rpc->started)
        trl_calls_take_early(rpc);
}

int trl_rpc_start(trl_rpc *rpc)
{
    int status = rpc ? trl_service_enter(&rpc->service) : trl_fail_null("the service");
    if (status)
        return status;
    if (!rpc->started && !rpc->starter.handle) {
        rpc->starter.signal = on_start;
        status =
            trl_service_op_begin(&rpc->service, &rpc->starter,
                                 &TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER), NULL, NULL);
        if (!status)
            trl_service_op_wake(&rpc->starter);
    }
    return trl_service_unlock(&rpc->service, status);
}
