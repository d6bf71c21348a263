/* SPDX-License-Identifier: Apache-2.0 */
/* The sender's side of the rendezvous, which queues values and matches them with waiters. */
#include "base/os.h"
#include "services/rendezvous/rendezvous.h"

static void free_waiter(struct trl_key_waiter *waiter)
{
    if (waiter->value)
        waiter->value->waiter = NULL;
    if (waiter->recv)
        waiter->recv->waiter = NULL;
    trl_exchange_remove(&waiter->exchange);
    trl_list_remove(&waiter->entry);
    trl_key_unref(waiter->key);
    free(waiter);
}

void trl_key_waiter_refuse(struct trl_key_waiter *waiter, struct trl_error error)
{
    struct trl_key_recv *recv = waiter->recv;
    struct trl_exchange exchange = waiter->exchange;
    free_waiter(waiter);
    if (recv)
        trl_key_recv_abort(recv, error);
    else
        trl_frame_send_control(exchange.session, TRL_FRAME_REFUSAL, exchange.id, error);
}

void trl_value_end_send(struct trl_value *value, struct trl_error error)
{
    struct trl_outcome outcome = {0};
    const struct trl_key_waiter *waiter = value->waiter;
    outcome.result.size = value->source.tensor.size;
    outcome.result.flags = (waiter && !waiter->recv ? TRL_RESULT_REMOTE_TOUCHED : 0) |
                           (value->staged ? TRL_RESULT_STAGED : 0);
    trl_outcome_fail(&outcome, error);
    trl_source_revoke(&value->source, !error.status);
    trl_source_release(&value->source, true);
    trl_service_op_end(&value->op, &outcome);
}

void trl_value_end(struct trl_value *value, struct trl_error error)
{
    struct trl_key_waiter *waiter = value->waiter;
    if (!value->loss)
        trl_value_end_send(value, error);
    if (waiter && error.status == TRL_EABORTED)
        trl_key_waiter_refuse(waiter, error);
    else if (waiter && error.status)
        trl_key_waiter_refuse(
            waiter, TRL_ERRORF(TRL_ECANCELLED, "the value was withdrawn: %s", error.message));
    else if (waiter)
        free_waiter(waiter);
    trl_value_free(value);
}

void trl_value_free(struct trl_value *value)
{
    trl_gap_unlist(value);
    trl_list_remove(&value->entry);
    trl_key_unref(value->key);
    free(value);
}

void trl_value_reserve(struct trl_value *value, struct trl_key_waiter *waiter)
{
    trl_list_remove(&waiter->entry);
    trl_list_move(&waiter->key->reserved, &value->entry);
    waiter->value = value;
    value->waiter = waiter;
}

void trl_value_requeue(struct trl_value *value)
{
    struct trl_list *values = &value->key->values, *next = values->next;
    while (next != values && trl_container(next, struct trl_value, entry)->op.id < value->op.id)
        next = next->next;
    trl_list_move(next, &value->entry);
    trl_source_revoke(&value->source, true);
    if (value->loss)
        trl_gap_keep(value);
}

static int send_offer(struct trl_key_waiter *waiter, struct trl_value *value, int size_status)
{
    struct trl_session *session = waiter->exchange.session;
    struct trl_frame *frame;
    int status =
        trl_frame_new((struct trl_frame_head){TRL_FRAME_OFFER, size_status, waiter->exchange.id},
                      trl_sources_room(&value->source, 1), &frame);
    if (status)
        return status;
    if (size_status)
        trl_source_describe(&value->source, frame);
    else
        status = trl_sources_put(session, &value->source, 1, value->op_flags, frame);
    if (status)
        free(frame);
    else
        trl_frame_send(session, frame, value->op_flags);
    return status;
}

static void pair(struct trl_key_waiter *waiter, struct trl_value *value)
{
    struct trl_key_recv *recv = waiter->recv;
    int size_status = value->source.tensor.size > waiter->room ? TRL_ETOOBIG : TRL_OK;
    int status = recv ? TRL_OK : send_offer(waiter, value, size_status);
    if (status == TRL_EINVAL || status == TRL_EFAULT || status == TRL_ESYSTEM) {
        trl_value_lose(value, TRL_ERROR_OF(status)); /* its memory has gone */
        return;
    }
    if (status) {
        trl_key_waiter_refuse(waiter, TRL_ERROR_OF(status));
        return;
    }
    if (size_status)
        free_waiter(waiter);
    else
        trl_value_reserve(value, waiter);
    if (recv)
        trl_key_recv_matched(recv, &value->source.tensor);
}

/* Takes over a reference to the key. */
static void match(struct trl_key_queue *key)
{
    struct trl_value *value;
    struct trl_key_waiter *waiter;
    while (!key->step->rendezvous->service.closing &&
           (value = trl_list_first(&key->values, struct trl_value, entry)) &&
           !value->op.awaits_stream &&
           (waiter = trl_list_first(&key->waiters, struct trl_key_waiter, entry))) {
        /* A stalled receiver withdraws no request, and would keep the value from others. */
        if (waiter->deadline != TRL_NEVER && waiter->deadline <= trl_now())
            trl_key_waiter_refuse(
                waiter,
                TRL_ERRORF(TRL_EDEADLINE, "\"%.256s\" had not been sent by the receive's deadline",
                           key->name));
        else if (value->loss)
            trl_gap_report(value, waiter);
        else
            pair(waiter, value);
    }
    trl_key_unref(key);
}

void trl_key_waiter_withdraw(struct trl_key_waiter *waiter)
{
    struct trl_key_queue *key = waiter->key;
    struct trl_value *value = waiter->value;
    key->refs++;
    free_waiter(waiter);
    if (value)
        trl_value_requeue(value);
    /* In a step that is being failed, nothing may match. */
    const struct trl_step_table *step = key->step;
    if (step->reason || trl_tombstones_contain(&step->rendezvous->tombstones, step->id))
        trl_key_unref(key);
    else
        match(key);
}

int trl_key_waiter_add(struct trl_rendezvous *rendezvous, struct trl_session *session, uint64_t id,
                       struct trl_key_recv *recv, struct trl_wire_request request, const char *name)
{
    struct trl_key_waiter *waiter = malloc(sizeof(*waiter));
    if (!waiter)
        return trl_fail_memory();
    *waiter = (struct trl_key_waiter){
        .recv = recv, .room = request.room, .deadline = trl_until(trl_now(), request.timeout)};
    int status = trl_key_get(rendezvous, request.step, name, &waiter->key);
    if (status) {
        free(waiter);
        return status;
    }
    trl_list_append(&waiter->key->waiters, &waiter->entry);
    status = session ? trl_exchange_add(session, TRL_THEIRS, &waiter->exchange, id) : TRL_OK;
    if (status) {
        free_waiter(waiter);
        return status;
    }
    if (recv)
        recv->waiter = waiter;
    waiter->key->refs++;
    match(waiter->key);
    return TRL_OK;
}

bool trl_on_request(struct trl_session *session, uint64_t id, struct trl_reader *frame)
{
    struct trl_rendezvous *rendezvous = trl_rendezvous_of(session);
    struct trl_wire_request request;
    char name[TRL_NAME_MAX + 1] = "";
    if (!trl_read_into(frame, &request, sizeof(request)) || frame->end - frame->at > TRL_NAME_MAX ||
        trl_map_get(&session->ids[TRL_THEIRS], id))
        return false;
    memcpy(name, frame->at, (size_t)(frame->end - frame->at));
    int status;
    if (session->ids[TRL_THEIRS].count >= rendezvous->max_requests)
        status = trl_fail(TRL_EOVERLOADED, "overloaded: as many of your receives wait here as "
                                           "max_requests allows; try again later");
    else
        status = trl_key_waiter_add(rendezvous, session, id, NULL, request, name);
    if (status)
        trl_frame_send_control(session, TRL_FRAME_REFUSAL, id, TRL_ERROR_OF(status));
    return true;
}

static void on_signal(struct trl_service_op *op, struct trl_error error)
{
    struct trl_value *value = trl_container(op, struct trl_value, op);
    struct trl_key_queue *key = value->key;
    key->refs++;
    /* A cancel leaves no gap, since its sender means the next value to take the place. */
    if (error.status == TRL_ECANCELLED && !trl_service_op_lost_region(op))
        trl_value_end(value, error);
    else if (error.status == TRL_EDEADLINE)
        trl_value_lose(value, TRL_ERRORF(TRL_EDEADLINE,
                                         "nobody received \"%.256s\" before the send's deadline",
                                         key->name));
    else if (error.status)
        trl_value_lose(value, error);
    match(key);
}

static int add_value(struct trl_rendezvous *rendezvous, struct trl_value *value, uint64_t step,
                     const char *name, const struct trl_op_opts *opts, trl_op **op)
{
    int status = trl_key_get(rendezvous, step, name, &value->key);
    if (status)
        return status;
    value->op.signal = on_signal;
    value->rendezvous = rendezvous;
    value->waiter = NULL;
    value->staged = false;
    value->loss = TRL_OK;
    trl_list_init(&value->gap_entry);
    value->op_flags = opts->flags;
    status =
        trl_service_op_begin(&rendezvous->service, &value->op, opts, value->source.buf.region, op);
    if (status) {
        trl_key_unref(value->key);
        return status;
    }
    trl_list_append(&value->key->values, &value->entry);
    value->key->refs++;
    match(value->key);
    return TRL_OK;
}

int trl_rendezvous_send(trl_rendezvous *rendezvous, uint64_t step, const char *key,
                        const struct trl_tensor *tensor, const struct trl_op_opts *given,
                        trl_op **op)
{
    struct trl_op_opts opts;
    if (!rendezvous || !tensor)
        return trl_fail_null("the rendezvous and the tensor");
    int status = trl_name_check(key, "key");
    if (!status)
        status = trl_import(trl_op_opts, &opts, given);
    if (!status)
        status = trl_service_enter(&rendezvous->service);
    if (status)
        return status;
    struct trl_value *value = malloc(sizeof(*value));
    status = value ? trl_source_init(&rendezvous->service, tensor, 0, &value->source)
                   : trl_fail_memory();
    if (!status)
        status = add_value(rendezvous, value, step, key, &opts, op);
    if (status && value) {
        trl_source_release(&value->source, false);
        free(value);
    }
    return trl_service_unlock(&rendezvous->service, status);
}
