/* SPDX-License-Identifier: Apache-2.0 */
/* Opens and closes the rendezvous, and dispatches the frames that it receives. */
#include "services/rendezvous/rendezvous.h"

#define REQUESTS_BY_DEFAULT 262144

static bool on_frame(struct trl_session *session, struct trl_reader *frame)
{
    struct trl_frame_head head;
    char reason[TRL_ERROR_MAX];
    if (!trl_read_into(frame, &head, sizeof(head)))
        return false;
    /* Both structs begin with their exchange. It is gone if this frame crossed our last one. */
    struct trl_key_recv *recv = trl_map_get(&session->ids[TRL_OURS], head.id);
    struct trl_key_waiter *waiter = trl_map_get(&session->ids[TRL_THEIRS], head.id);
    switch (head.kind & ~TRL_FRAME_FLAGS) {
    case TRL_FRAME_REQUEST:
        return trl_on_request(session, head.id, frame);
    case TRL_FRAME_OFFER:
        /* Our withdrawal may have been lost when this node last closed the service. */
        if (!recv)
            trl_frame_send_control(session, TRL_FRAME_WITHDRAWN, head.id, TRL_NO_ERROR);
        return !recv || trl_on_offer(recv, head.status, frame);
    case TRL_FRAME_REFUSAL:
        if (recv)
            trl_key_recv_abort(recv, TRL_ERROR_OF(trl_frame_failure(session, head.status, frame)));
        return true;
    case TRL_FRAME_GAP:
        trl_on_gap(session, head.id, recv,
                   TRL_ERROR_OF(trl_frame_failure(session, head.status, frame)));
        return true;
    case TRL_FRAME_TAKEN:
        if (!waiter || !waiter->value)
            return !waiter;
        waiter->value->staged = head.kind & TRL_FRAME_STAGED;
        trl_value_end(waiter->value, TRL_NO_ERROR);
        return true;
    case TRL_FRAME_WITHDRAWN:
        if (waiter)
            trl_key_waiter_withdraw(waiter);
        return true;
    case TRL_FRAME_ABORT:
        trl_text_copy(reason, sizeof(reason), frame->at, (size_t)(frame->end - frame->at));
        trl_step_abort(trl_rendezvous_of(session), head.id, reason);
        return true;
    default:
        return false;
    }
}

/* A value that was offered to a lost peer may have been consumed, so it is not offered again. */
static void abort_exchange(struct trl_exchange *exchange, struct trl_error error)
{
    struct trl_key_waiter *waiter = (struct trl_key_waiter *)exchange;
    if (exchange->side == TRL_OURS)
        trl_key_recv_abort((struct trl_key_recv *)exchange, error);
    else if (waiter->value && !waiter->value->loss)
        trl_value_lose(waiter->value, error);
    else if (waiter->value)
        trl_key_waiter_withdraw(waiter);
    else
        trl_key_waiter_refuse(waiter, error);
}

static const struct trl_service_class service_class = {trl_steps_send_aborts, on_frame,
                                                       abort_exchange};

int trl_rendezvous_open(trl_node *node, const struct trl_rendezvous_opts *given,
                        trl_rendezvous **out)
{
    struct trl_rendezvous_opts opts;
    if (!node || !out)
        return trl_fail_null("the node and the result");
    int status = trl_import(trl_rendezvous_opts, &opts, given);
    if (status)
        return status;
    if (opts.flags)
        return trl_fail(TRL_EINVAL, "unknown rendezvous flags %#x; leave them 0", opts.flags);
    struct trl_rendezvous *rendezvous = calloc(1, sizeof(*rendezvous));
    if (!rendezvous)
        return trl_fail_memory();
    rendezvous->max_requests = opts.max_requests ? opts.max_requests : REQUESTS_BY_DEFAULT;
    trl_list_init(&rendezvous->aborted);
    trl_list_init(&rendezvous->gaps);
    status = trl_service_open(&rendezvous->service, node, TRL_SERVICE_RENDEZVOUS, &service_class);
    if (status)
        free(rendezvous);
    else
        *out = rendezvous;
    return status;
}

void trl_rendezvous_close(trl_rendezvous *rendezvous)
{
    if (!rendezvous || trl_service_enter(&rendezvous->service))
        return;
    trl_service_close(
        &rendezvous->service,
        TRL_ERROR(TRL_ECANCELLED, "the op was cancelled, since the rendezvous closed"));
    trl_steps_free(rendezvous);
    trl_service_unlock(&rendezvous->service, TRL_OK);
    trl_service_destroy(&rendezvous->service);
    free(rendezvous);
}

int trl_rendezvous_abort(trl_rendezvous *rendezvous, uint64_t step, const char *reason)
{
    int status =
        rendezvous ? trl_service_enter(&rendezvous->service) : trl_fail_null("the rendezvous");
    if (status)
        return status;
    return trl_service_unlock(
        &rendezvous->service,
        trl_step_abort(rendezvous, step, reason ? reason : "no reason was given"));
}

int trl_rendezvous_end(trl_rendezvous *rendezvous, uint64_t step)
{
    int status =
        rendezvous ? trl_service_enter(&rendezvous->service) : trl_fail_null("the rendezvous");
    return status ? status
                  : trl_service_unlock(&rendezvous->service, trl_step_end(rendezvous, step));
}
