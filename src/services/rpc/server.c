/* SPDX-License-Identifier: Apache-2.0 */
/* The server's side of an RPC, which admits a call, runs its handler and delivers the reply. */
#include "base/os.h"
#include "base/state.h"
#include "services/rpc/rpc.h"

/* A queued reply no longer counts towards max_bytes, so the queue needs a limit of its own. */
#define REPLY_BACKLOG_MAX (512 * TRL_MIB)
#define SMALL_REPLY_MAX (4 * TRL_KIB)

static void set_state(struct trl_call *call, enum trl_call_state state)
{
    static const unsigned moves[] = {
        [TRL_CALL_EARLY] = TRL_TO(TRL_CALL_ARRIVING) | TRL_TO(TRL_CALL_DROPPED),
        [TRL_CALL_ARRIVING] =
            TRL_TO(TRL_CALL_QUEUED) | TRL_TO(TRL_CALL_HANDLED) | TRL_TO(TRL_CALL_DROPPED),
        [TRL_CALL_QUEUED] = TRL_TO(TRL_CALL_HANDLED) | TRL_TO(TRL_CALL_DROPPED),
        [TRL_CALL_DROPPED] = 0,
        [TRL_CALL_HANDLED] = TRL_TO(TRL_CALL_ANSWERED),
        [TRL_CALL_ANSWERED] = 0,
    };
    trl_state_move(call->state, state, moves);
}

static void unref(struct trl_call *call)
{
    struct trl_rpc *rpc = call->rpc;
    if (--call->refs)
        return;
    trl_exchange_remove(&call->exchange);
    trl_parcel_release(call->request.parcel);
    trl_client_refund(rpc, call->client, call->request.bytes);
    pthread_cond_broadcast(&rpc->service.changed);
    free(call->outcome.message);
    free(call->early);
    free(call);
}

static void stop_watching(struct trl_call *call)
{
    if (call->watch.handle)
        trl_service_op_end(&call->watch, &(struct trl_outcome){0});
}

static void refuse(struct trl_session *session, uint64_t id, struct trl_error error, bool handled)
{
    uint32_t kind = TRL_FRAME_REPLY | (handled ? 0 : TRL_FRAME_UNTOUCHED);
    trl_frame_send_control(session, kind, id, error);
}

static void end_delivery(struct trl_call *call, bool staged)
{
    struct trl_outcome *outcome = &call->outcome;
    outcome->result = (struct trl_result){.status = outcome->result.status,
                                          .flags = staged ? TRL_RESULT_STAGED : 0};
    for (size_t i = 0; i < call->reply.count; i++)
        outcome->result.size += call->reply.sources[i].tensor.size;
    trl_exchange_remove(&call->exchange);
    trl_outbound_release(&call->reply, true, !outcome->result.status);
    trl_service_op_end(&call->delivery, outcome);
    unref(call);
}

static void end_callback(struct trl_call *call)
{
    struct trl_rpc *rpc = call->rpc;
    trl_service_lock(&rpc->service);
    rpc->callbacks--;
    pthread_cond_broadcast(&rpc->service.changed);
    unref(call);
    trl_service_unlock(&rpc->service, TRL_OK);
}

static void run_cancelled(struct trl_callback *callback)
{
    struct trl_call *call = trl_container(callback, struct trl_call, callback);
    call->served->method.cancelled(call->served->method.user, call);
    end_callback(call);
}

/* No handler will see the attachments, so the placement gets its buffers back. */
static void run_unplace(struct trl_callback *callback)
{
    struct trl_call *call = trl_container(callback, struct trl_call, callback);
    const struct trl_placement *placement = &call->served->placer.placement;
    const struct trl_parcel *parcel = call->request.parcel;
    for (size_t i = 0; i < parcel->count; i++)
        if (parcel->attachments[i].size && !parcel->pooled[i])
            placement->unplace(placement->user, &parcel->attachments[i]);
    end_callback(call);
}

static void queue_callback(struct trl_call *call, void (*run)(struct trl_callback *callback))
{
    call->refs++;
    call->rpc->callbacks++;
    call->callback.run = run;
    trl_list_append(&call->rpc->service.callbacks, &call->callback.entry);
}

void trl_call_stop(struct trl_call *call, struct trl_error error, bool reply)
{
    struct trl_rpc *rpc = call->rpc;
    bool first = trl_outcome_fail(&call->outcome, error);
    if (reply && call->exchange.session)
        refuse(call->exchange.session, call->exchange.id, trl_outcome_error(&call->outcome),
               call->state >= TRL_CALL_HANDLED);
    trl_exchange_remove(&call->exchange);
    stop_watching(call);
    if (call->state == TRL_CALL_ANSWERED) {
        end_delivery(call, false);
    } else if (call->state == TRL_CALL_HANDLED) {
        pthread_cond_broadcast(&rpc->service.changed);
        if (first && call->served->method.cancelled)
            queue_callback(call, run_cancelled);
    } else if (call->request.pending) {
        trl_inbound_cancel(&call->request);
    } else {
        if (call->state == TRL_CALL_QUEUED)
            trl_workers_dequeue(call);
        trl_list_remove(&call->entry);
        set_state(call, TRL_CALL_DROPPED);
        if (call->request.parcel && call->served->placer.placement.unplace)
            queue_callback(call, run_unplace);
        unref(call);
    }
}

void trl_on_receipt(struct trl_call *call, bool staged)
{
    if (call->state == TRL_CALL_ANSWERED)
        end_delivery(call, staged);
}

/* A deadline gets no reply, since the caller times it too, and knows more of the cause. */
static void on_watch(struct trl_service_op *op, struct trl_error error)
{
    bool late = error.status == TRL_EDEADLINE;
    if (late)
        error.message = "the caller's deadline has passed";
    trl_call_stop(trl_container(op, struct trl_call, watch), error, !late);
}

void trl_call_handle(struct trl_call *call)
{
    struct trl_service *service = &call->rpc->service;
    const struct trl_method *method = &call->served->method;
    set_state(call, TRL_CALL_HANDLED);
    trl_service_unlock(service, TRL_OK);
    method->handler(method->user, call);
    trl_service_lock(service);
}

static void on_arrived(struct trl_inbound *request)
{
    struct trl_call *call = trl_container(request, struct trl_call, request);
    if (call->outcome.result.status) {
        trl_call_stop(call, trl_outcome_error(&call->outcome), true);
    } else if (call->served->method.flags & TRL_METHOD_INLINE) {
        trl_call_handle(call);
    } else {
        int status = trl_workers_enqueue(call);
        if (status)
            trl_call_stop(call, TRL_ERROR_OF(status), true);
        else
            set_state(call, TRL_CALL_QUEUED);
    }
}

static void dispatch(struct trl_call *call, struct trl_reader frame)
{
    struct trl_wire_call wire = {0};
    char name[TRL_NAME_MAX + 1];
    trl_read_into(&frame, &wire, sizeof(wire));
    trl_read_into(&frame, name, wire.name_size);
    name[wire.name_size] = '\0';
    set_state(call, TRL_CALL_ARRIVING);
    call->served = trl_rpc_find(call->rpc, name);
    if (call->served)
        trl_inbound_start(&call->request, &call->exchange, frame, &call->served->placer,
                          call->served->name, 0);
    else
        trl_call_stop(call, TRL_ERRORF(TRL_ENOMETHOD, "no such method: \"%.256s\"", name), true);
}

void trl_calls_take_early(struct trl_rpc *rpc)
{
    for (struct trl_call *call; (call = trl_list_first(&rpc->early, struct trl_call, entry));) {
        trl_list_remove(&call->entry);
        call->refs++;
        dispatch(call, (struct trl_reader){call->early, call->early + call->early_size});
        unref(call); /* NOLINT(clang-analyzer-unix.Malloc): it cannot follow the count */
    }
}

static int admit(struct trl_session *session, uint64_t id, int64_t timeout, uint64_t bytes,
                 struct trl_call **out)
{
    struct trl_rpc *rpc = trl_rpc_of(session);
    struct trl_client *client = NULL;
    if (rpc->draining)
        return trl_fail(TRL_ESTOPPED, "the server is stopping, and takes no new calls");
    struct trl_call *call = malloc(sizeof(*call));
    int status =
        call ? trl_client_charge(rpc, session->peer_id, bytes, &client) : trl_fail_memory();
    if (status) {
        free(call);
        return status;
    }
    *call = (struct trl_call){
        .rpc = rpc,
        .refs = 1,
        .watch.signal = on_watch,
        .client = client,
        .request = {.bytes = bytes, .outcome = &call->outcome, .done = on_arrived},
    };
    trl_list_init(&call->entry);
    status = trl_exchange_add(session, TRL_THEIRS, &call->exchange, id);
    if (!status)
        status = trl_service_op_begin(session->service, &call->watch,
                                      &TRL_INIT(trl_op_opts, .timeout_ns = timeout), NULL, NULL);
    if (status)
        unref(call);
    else
        *out = call;
    return status;
}

bool trl_on_call(struct trl_session *session, uint64_t id, struct trl_reader *frame)
{
    struct trl_rpc *rpc = trl_rpc_of(session);
    struct trl_reader payload = *frame;
    struct trl_wire_call wire;
    struct trl_call *call = NULL;
    uint64_t bytes;
    bool granted;
    if (!trl_read_into(&payload, &wire, sizeof(wire)) || wire.name_size > TRL_NAME_MAX ||
        wire.timeout < TRL_FOREVER || !trl_read_bytes(&payload, wire.name_size) ||
        !trl_inbound_measure(payload, &bytes, &granted) ||
        trl_map_get(&session->ids[TRL_THEIRS], id))
        return false;
    int status = admit(session, id, wire.timeout, bytes, &call);
    if (status) {
        refuse(session, id, TRL_ERROR_OF(status), false);
    } else if (rpc->started) {
        dispatch(call, *frame);
    } else {
        call->early_size = (size_t)(frame->end - frame->at);
        call->early = malloc(call->early_size);
        trl_list_append(&rpc->early, &call->entry);
        if (call->early)
            memcpy(call->early, frame->at, call->early_size);
        else
            trl_call_stop(call, TRL_ERROR_OF(trl_fail_memory()), true);
    }
    return true;
}

static void on_delivery(struct trl_service_op *op, struct trl_error error)
{
    struct trl_call *call = trl_container(op, struct trl_call, delivery);
    if (error.status || call->outcome.result.status) {
        trl_call_stop(call, error, true);
        return;
    }
    int status = trl_outbound_send(&call->reply, call->exchange.session, call->op_flags);
    if (status)
        trl_call_stop(call, TRL_ERROR_OF(status), true);
    else if (!call->reply.granted)
        end_delivery(call, false);
}

static int begin_delivery(struct trl_call *call, const struct trl_payload *payload,
                          int reply_status, int code, const struct trl_op_opts *given, trl_op **op)
{
    struct trl_service *service = &call->rpc->service;
    uint32_t kind = TRL_FRAME_REPLY | trl_frame_staging(&call->outcome);
    struct trl_op_opts opts;
    if (service->closing)
        return trl_fail(TRL_ESTOPPED, "the RPC service has closed");
    int status = trl_import(trl_op_opts, &opts, given);
    if (!status)
        status = trl_outbound_init(service, &call->reply, payload,
                                   (struct trl_frame_head){kind, reply_status, call->exchange.id},
                                   code, 0);
    if (status)
        return status;
    if (call->exchange.session && call->exchange.session->backlog > REPLY_BACKLOG_MAX &&
        (call->reply.count || call->reply.frame->size > SMALL_REPLY_MAX))
        return trl_fail(TRL_EOVERLOADED, "overloaded: 512 MiB of replies wait to be sent to this "
                                         "caller; make fewer calls at once");
    /* A reply with only a body is sent at once, and needs no op unless the user asks for one. */
    if (!op && !given && !call->reply.count)
        return TRL_OK;
    if (!opts.timeout_ns && call->watch.deadline != TRL_NEVER)
        opts.timeout_ns = (int64_t)trl_max((uint64_t)trl_call_time_left(call), TRL_SEC);
    call->op_flags = opts.flags;
    call->delivery.signal = on_delivery;
    return trl_service_op_begin(service, &call->delivery, &opts, call->reply.region, op);
}

static int answer(struct trl_call *call, const struct trl_payload *payload, int reply_status,
                  int code, const struct trl_op_opts *opts, trl_op **op)
{
    struct trl_rpc *rpc = call->rpc;
    int status = trl_service_enter(&rpc->service);
    if (status)
        return status;
    if (call->state != TRL_CALL_HANDLED)
        return trl_service_unlock(&rpc->service,
                                  trl_fail(TRL_EINVAL, "the call is answered already"));
    set_state(call, TRL_CALL_ANSWERED);
    status = begin_delivery(call, payload, reply_status, code, opts, op);
    if (call->delivery.handle) {
        stop_watching(call);
        if (!call->delivery.awaits_stream || call->outcome.result.status)
            on_delivery(&call->delivery, TRL_NO_ERROR);
        return trl_rpc_unlock(rpc, TRL_OK);
    }
    struct trl_error error = TRL_ERROR_OF(status);
    if (call->exchange.session && status)
        refuse(call->exchange.session, call->exchange.id, error, true);
    else if (call->exchange.session)
        trl_outbound_send(&call->reply, call->exchange.session, 0);
    trl_outbound_release(&call->reply, false, true);
    trl_exchange_remove(&call->exchange);
    stop_watching(call);
    unref(call);
    return trl_rpc_unlock(rpc, trl_error_raise(error));
}

int trl_call_reply(trl_call *call, const struct trl_payload *payload,
                   const struct trl_op_opts *opts, trl_op **op)
{
    return call ? answer(call, payload, TRL_OK, 0, opts, op) : trl_fail_null("the call");
}

int trl_call_fail(trl_call *call, int code, const char *text)
{
    struct trl_payload payload =
        TRL_INIT(trl_payload, .body = text, .body_size = text ? strnlen(text, TRL_BODY_MAX) : 0);
    return call ? answer(call, &payload, TRL_EREMOTE, code, NULL, NULL) : trl_fail_null("the call");
}

trl_parcel *trl_call_request(const trl_call *call)
{
    return call ? call->request.parcel : NULL;
}

uint64_t trl_call_peer_id(const trl_call *call)
{
    return call ? call->client->peer_id : 0;
}

int64_t trl_call_time_left(const trl_call *call)
{
    if (!call || call->watch.deadline == TRL_NEVER)
        return TRL_FOREVER;
    int64_t left = call->watch.deadline - trl_now();
    return left > 0 ? left : 0;
}

int trl_call_wait(trl_call *call, int64_t timeout_ns)
{
    int64_t until;
    int status =
        call ? trl_rpc_enter_until(call->rpc, timeout_ns, &until) : trl_fail_null("the call");
    if (status)
        return status;
    struct trl_service *service = &call->rpc->service;
    while (!call->outcome.result.status && trl_service_wait(service, &service->changed, until))
        continue;
    status = trl_error_raise(trl_outcome_error(&call->outcome));
    return trl_service_unlock(service,
                              status ? status : trl_fail(TRL_EAGAIN, "the caller still waits"));
}
