/* SPDX-License-Identifier: Apache-2.0 */
/* The receiver's side of the rendezvous, which requests a batch of keys and fetches the values. */
#include <inttypes.h>

#include "base/state.h"
#include "services/rendezvous/rendezvous.h"

/* A copy within the node pauses this often, so that the rails are polled and a cancel is seen. */
#define COPY_SLICE (16 * TRL_MIB)

static void set_key_state(struct trl_key_recv *recv, enum trl_key_recv_state state)
{
    static const unsigned moves[] = {
        [TRL_KEY_REQUESTED] = TRL_TO(TRL_KEY_OFFERED) | TRL_TO(TRL_KEY_ENDED),
        [TRL_KEY_OFFERED] = TRL_TO(TRL_KEY_ENDED),
        [TRL_KEY_ENDED] = 0,
    };
    trl_state_move(recv->state, state, moves);
}

static void set_batch_state(struct trl_batch *batch, enum trl_batch_state state)
{
    static const unsigned moves[] = {
        [TRL_BATCH_NEW] = TRL_TO(TRL_BATCH_STARTED) | TRL_TO(TRL_BATCH_STOPPING),
        [TRL_BATCH_STARTED] = TRL_TO(TRL_BATCH_STOPPING),
        [TRL_BATCH_STOPPING] = 0,
    };
    trl_state_move(batch->state, state, moves);
}

static void unref_batch(struct trl_batch *batch)
{
    if (--batch->left)
        return;
    trl_list_remove(&batch->entry);
    trl_step_unref(batch->step);
    trl_buf_ref_put(&batch->kept);
    trl_service_op_end(&batch->op, &batch->outcome);
    free(batch);
}

static size_t index_of(const struct trl_key_recv *recv)
{
    return (size_t)(recv - recv->batch->recvs);
}

static void on_unplaced(struct trl_sink *sink)
{
    unref_batch(trl_container(sink, struct trl_key_recv, sink)->batch);
}

static void end_key(struct trl_key_recv *recv, struct trl_error error)
{
    struct trl_batch *batch = recv->batch;
    struct trl_exchange exchange = recv->exchange;
    int status = error.status;
    set_key_state(recv, TRL_KEY_ENDED);
    trl_outcome_fail(&batch->outcome, error);
    trl_list_remove(&recv->entry);
    trl_exchange_remove(&recv->exchange);
    uint32_t kind = status ? TRL_FRAME_WITHDRAWN : TRL_FRAME_TAKEN;
    kind |= recv->sink.staged ? TRL_FRAME_STAGED : 0;
    if (exchange.session)
        trl_frame_send_control(exchange.session, kind, exchange.id, TRL_NO_ERROR);
    else if (recv->waiter && status)
        trl_key_waiter_withdraw(recv->waiter);
    else if (recv->waiter)
        trl_value_end(recv->waiter->value, TRL_NO_ERROR);
    /* Releasing the region that the op was begun with would cancel the other keys. */
    if (recv->sink.buf.temporary && recv->sink.buf.region &&
        recv->sink.buf.region == batch->region) {
        batch->kept = recv->sink.buf;
        recv->sink.buf.region = NULL;
    }
    batch->left += trl_sink_close(&recv->sink, !status, on_unplaced);

    recv->tensor.flags |=
        (status ? 0 : TRL_TENSOR_RECEIVED) | (recv->sink.pooled ? TRL_TENSOR_OWNED : 0);
    /* The tensor now has the value's size, so a retry with it would overrun the destination. */
    if (status == TRL_ETOOBIG && !(recv->tensor.flags & TRL_TENSOR_OWNED))
        recv->tensor.data = recv->tensor.region = NULL;
    if (!status || status == TRL_ETOOBIG)
        trl_export(batch->tensors + index_of(recv) * batch->stride, batch->stride, &recv->tensor,
                   sizeof(recv->tensor));
    unref_batch(batch);
}

/* Ends the key now, or once its read or its placement has returned. */
static void interrupt(struct trl_key_recv *recv, struct trl_error error)
{
    if (!recv->sink.read && !recv->placing) {
        end_key(recv, error);
        return;
    }
    trl_outcome_fail(&recv->batch->outcome, error);
    recv->status = recv->status ? recv->status : error.status;
    trl_op_cancel(recv->sink.read);
}

void trl_key_recv_abort(struct trl_key_recv *recv, struct trl_error error)
{
    trl_exchange_remove(&recv->exchange);
    interrupt(recv, error);
}

void trl_batch_stop(struct trl_batch *batch, struct trl_error error)
{
    trl_list_remove(&batch->entry);
    if (batch->state == TRL_BATCH_STOPPING)
        return;
    set_batch_state(batch, TRL_BATCH_STOPPING);
    trl_outcome_fail(&batch->outcome, error);
    batch->left++;
    for (size_t i = 0; i < batch->count; i++)
        if (batch->recvs[i].state != TRL_KEY_ENDED)
            interrupt(&batch->recvs[i], error);
    unref_batch(batch);
}

static int describe(struct trl_key_recv *recv, const struct trl_tensor *value)
{
    struct trl_tensor *tensor = &recv->tensor;
    if (recv->typed && value->size <= recv->room) {
        int status = trl_tensor_check_fit(value, tensor, recv->key);
        if (status)
            return status;
    }
    tensor->flags |= value->flags & TRL_TENSOR_DEAD;
    tensor->dtype = value->dtype;
    tensor->ndim = value->ndim;
    tensor->size = value->size;
    memcpy(tensor->shape, value->shape, sizeof(tensor->shape));
    if (value->size <= recv->room)
        return TRL_OK;
    return trl_fail(TRL_ETOOBIG,
                    "\"%.256s\" has %" PRIu64 " bytes and its destination %" PRIu64
                    "; it stays for a larger one",
                    recv->key, value->size, recv->room);
}

static int place(struct trl_key_recv *recv)
{
    struct trl_batch *batch = recv->batch;
    recv->placing = true;
    int status = trl_sink_place(&batch->rendezvous->service, &recv->sink, &batch->placer, recv->key,
                                index_of(recv));
    recv->placing = false;
    return recv->status ? recv->status : status;
}

static void on_read(struct trl_event *event, const struct trl_result *result,
                    struct trl_error error)
{
    struct trl_key_recv *recv = trl_container(event, struct trl_key_recv, sink.event);
    error = trl_sink_end_read(&recv->sink, result, error, &recv->batch->outcome);
    /* A sender that revokes its value follows with a frame that says why, which ends the key. */
    if (recv->status)
        end_key(recv, TRL_ERROR(recv->status, error.message));
    else if (result->status != TRL_EREVOKED)
        end_key(recv, error);
}

bool trl_on_offer(struct trl_key_recv *recv, int size_status, struct trl_reader *frame)
{
    struct trl_batch *batch = recv->batch;
    struct trl_tensor_desc desc;
    if (recv->state != TRL_KEY_REQUESTED || !trl_tensor_desc_read(frame, &desc) ||
        (size_status && desc.tensor.size <= recv->room))
        return false;
    set_key_state(recv, TRL_KEY_OFFERED);
    int status = describe(recv, &desc.tensor);
    if (!status)
        status = place(recv);
    if (!status)
        status = trl_sink_fill(recv->exchange.session, &recv->sink, &desc, batch->op_flags,
                               &batch->outcome);
    if (status != TRL_EAGAIN)
        end_key(recv, TRL_ERROR_OF(status));
    return true;
}

void trl_key_recv_matched(struct trl_key_recv *recv, const struct trl_tensor *value)
{
    int status = describe(recv, value);
    if (status) {
        end_key(recv, TRL_ERROR_OF(status));
        return;
    }
    trl_list_append(&recv->batch->copies, &recv->entry);
    trl_service_op_wake(&recv->batch->op);
}

static void copy_slice(struct trl_key_recv *recv)
{
    int status = place(recv);
    uint64_t size = trl_min(recv->tensor.size - recv->copied, COPY_SLICE);
    if (!status && size) {
        const struct trl_buf_ref *from = &recv->waiter->value->source.buf, *to = &recv->sink.buf;
        struct trl_node *node = recv->batch->rendezvous->service.node;
        struct trl_block block = {to->offset + recv->copied, from->offset + recv->copied, size};
        trl_lock(node);
        status = trl_leave(node, trl_node_copy_between(node, to->region, from->region, &block, 1));
        recv->copied += size;
        recv->batch->outcome.result.size += size;
    }
    if (status || recv->copied == recv->tensor.size)
        end_key(recv, TRL_ERROR_OF(status));
}

static int request(struct trl_key_recv *recv, struct trl_session *session)
{
    struct trl_batch *batch = recv->batch;
    struct trl_wire_request body = {batch->step->id, recv->room, TRL_FOREVER};
    if (!session)
        return trl_key_waiter_add(batch->rendezvous, NULL, 0, recv, body, recv->key);
    body.timeout = trl_service_op_time_left(&batch->op);
    /* The node never reuses an op's id, so this one is unique too. */
    uint64_t id = batch->op.id * TRL_TENSORS_MAX + index_of(recv);
    size_t length = strlen(recv->key);
    struct trl_frame *frame;
    int status = trl_frame_new((struct trl_frame_head){TRL_FRAME_REQUEST, TRL_OK, id},
                               sizeof(body) + length, &frame);
    if (status)
        return status;
    trl_frame_put(frame, &body, sizeof(body));
    trl_frame_put(frame, recv->key, length);
    status = trl_exchange_add(session, TRL_OURS, &recv->exchange, id);
    if (status)
        free(frame);
    else
        trl_frame_send(session, frame, batch->op_flags);
    return status;
}

static void advance(struct trl_batch *batch)
{
    struct trl_session *session = NULL;
    batch->left++;
    if (batch->state == TRL_BATCH_NEW) {
        set_batch_state(batch, TRL_BATCH_STARTED);
        int status = batch->peer_id
                         ? trl_session_get(&batch->rendezvous->service, batch->peer_id, &session)
                         : 0;
        for (size_t i = 0; !status && i < batch->count; i++)
            status = request(&batch->recvs[i], session);
        if (status)
            trl_batch_stop(batch, TRL_ERROR_OF(status));
    } else if (!trl_list_empty(&batch->copies)) {
        copy_slice(trl_container(batch->copies.next, struct trl_key_recv, entry));
        if (!trl_list_empty(&batch->copies))
            trl_service_op_wake(&batch->op);
    }
    unref_batch(batch); /* NOLINT(clang-analyzer-unix.Malloc): it cannot follow the count */
}

/* Names the first key that is still missing. */
static int fail_deadline(const struct trl_batch *batch)
{
    const struct trl_key_recv *late = batch->recvs;
    while (late->state == TRL_KEY_ENDED && late < &batch->recvs[batch->count - 1])
        late++;
    return trl_fail(
        TRL_EDEADLINE, "\"%.256s\" of step %" PRIu64 " had not %s by the receive's deadline",
        late->key, batch->step->id, late->state == TRL_KEY_REQUESTED ? "been sent" : "arrived");
}

static void on_signal(struct trl_service_op *op, struct trl_error error)
{
    struct trl_batch *batch = trl_container(op, struct trl_batch, op);
    if (error.status == TRL_EDEADLINE)
        trl_batch_stop(batch, TRL_ERROR_OF(fail_deadline(batch)));
    else if (error.status)
        trl_batch_stop(batch, error);
    else if (batch->state != TRL_BATCH_STOPPING)
        advance(batch);
}

static int init_recv(struct trl_batch *batch, size_t index, const struct trl_receive *receive)
{
    struct trl_key_recv *recv = &batch->recvs[index];
    struct trl_tensor *tensor = &recv->tensor;
    int status = trl_tensor_import(receive->tensors, index, tensor);
    if (status)
        return status;
    recv->batch = batch;
    recv->sink = (struct trl_sink){.event = {on_read}, .tensor = tensor};
    recv->room = UINT64_MAX;
    trl_list_init(&recv->entry);
    tensor->flags &= tensor->region ? TRL_TENSOR_OWNED : 0;
    if (!tensor->data && !tensor->region)
        return TRL_OK;
    recv->typed = receive->flags & TRL_RECEIVE_TYPED && tensor->dtype.bits;
    status = recv->typed ? trl_tensor_check_shape(tensor, true) : TRL_OK;
    if (!status)
        status = trl_buf_ref_get(&batch->rendezvous->service, tensor, true, &recv->sink.buf);
    if (!status && !tensor->size && tensor->region)
        tensor->size = trl_region_size(tensor->region) - recv->sink.buf.offset;
    recv->room = tensor->size;
    return status;
}

static int new_batch(const struct trl_receive *receive, struct trl_batch **out)
{
    size_t names_size = 0, count = receive->count;
    if (receive->flags & ~(uint32_t)TRL_RECEIVE_TYPED)
        return trl_fail(TRL_EINVAL, "unknown receive flags %#x; the only one is TRL_RECEIVE_TYPED",
                        receive->flags);
    if (count > TRL_TENSORS_MAX)
        return trl_fail(TRL_ELIMIT, "a receive has at most %d keys, not %zu; split it",
                        TRL_TENSORS_MAX, count);
    if (!count || !receive->keys || !receive->tensors)
        return trl_fail(TRL_EINVAL, "the receive needs keys, tensors, and a count of at least 1");
    for (size_t i = 0; i < count; i++) {
        int status = trl_name_check(receive->keys[i], "key");
        if (status)
            return status;
        names_size += strlen(receive->keys[i]) + 1;
    }
    struct trl_batch *batch =
        calloc(1, sizeof(*batch) + count * sizeof(batch->recvs[0]) + names_size);
    if (!batch)
        return trl_fail_memory();
    char *names = (char *)&batch->recvs[count];
    for (size_t i = 0; i < count; i++) {
        batch->recvs[i].key = names;
        names = stpcpy(names, receive->keys[i]) + 1;
    }
    batch->op.signal = on_signal;
    batch->count = batch->left = count;
    batch->peer_id = trl_peer_id(receive->peer);
    batch->tensors = (char *)receive->tensors;
    batch->stride = receive->tensors->struct_size;
    trl_list_init(&batch->copies);
    *out = batch;
    return TRL_OK;
}

static int begin_batch(struct trl_batch *batch, const struct trl_receive *receive,
                       const struct trl_op_opts *opts, trl_op **op)
{
    struct trl_rendezvous *rendezvous = batch->rendezvous;
    trl_region *region = NULL;
    int status = trl_placer_init(&batch->placer, receive->placement);
    for (size_t i = 0; !status && i < batch->count; i++) {
        status = init_recv(batch, i, receive);
        region = trl_stream_region(region, &batch->recvs[i].sink.buf);
    }
    if (!status)
        status = trl_step_get(rendezvous, receive->step, &batch->step);
    if (status)
        return status;
    if (receive->peer)
        status = trl_session_admit(&rendezvous->service, receive->peer);
    if (!status)
        status = trl_service_op_begin(&rendezvous->service, &batch->op, opts, region, op);
    if (status) {
        trl_step_unref(batch->step);
        return status;
    }
    batch->op_flags = opts->flags;
    batch->region = region;
    trl_list_append(&batch->step->batches, &batch->entry);
    /* A struct that is used again must not claim to have arrived. */
    for (size_t i = 0; batch->stride >= offsetof(struct trl_tensor, dtype) && i < batch->count; i++)
        ((struct trl_tensor *)(batch->tensors + i * batch->stride))->flags &= ~TRL_TENSOR_RECEIVED;
    if (!batch->op.awaits_stream)
        advance(batch);
    return TRL_OK;
}

int trl_rendezvous_recv(trl_rendezvous *rendezvous, const struct trl_receive *given,
                        const struct trl_op_opts *given_opts, trl_op **op)
{
    struct trl_receive receive;
    struct trl_op_opts opts;
    struct trl_batch *batch = NULL;
    if (!rendezvous || !given)
        return trl_fail_null("the rendezvous and the receive");
    int status = trl_import(trl_receive, &receive, given);
    if (!status)
        status = trl_import(trl_op_opts, &opts, given_opts);
    if (!status)
        status = new_batch(&receive, &batch);
    if (!status)
        status = trl_service_enter(&rendezvous->service);
    if (status) {
        free(batch);
        return status;
    }
    batch->rendezvous = rendezvous;
    status = begin_batch(batch, &receive, &opts, op);
    for (size_t i = 0; status && i < batch->count; i++)
        trl_buf_ref_put(&batch->recvs[i].sink.buf);
    if (status)
        free(batch);
    return trl_service_unlock(&rendezvous->service, status);
}
