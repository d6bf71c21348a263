/* SPDX-License-Identifier: Apache-2.0 */
/* Opens and closes the model exchange, and dispatches its frames and ticks. */
#include "services/model/publisher.h"
#include "services/model/puller.h"

static bool on_frame(struct trl_session *session, struct trl_reader *frame)
{
    static bool (*const openers[])(struct trl_session *, uint64_t,
                                   struct trl_reader *) = {[TRL_MODEL_OPEN] = trl_on_open,
                                                           [TRL_MODEL_JOIN] = trl_on_join,
                                                           [TRL_MODEL_FOLLOW] = trl_on_follow};
    struct trl_frame_head head;
    if (!trl_read_into(frame, &head, sizeof(head)) || head.kind > TRL_MODEL_BYE)
        return false;
    struct trl_talk *talk =
        trl_map_get(&session->ids[head.kind <= TRL_MODEL_CLOSE ? TRL_THEIRS : TRL_OURS], head.id);
    if (head.kind < TRL_COUNT(openers))
        return !talk && openers[head.kind](session, head.id, frame);
    if (!talk) /* the frame crossed this side's last one */
        return true;
    talk->heard = trl_now();
    if (head.kind != TRL_MODEL_CLOSE && head.kind != TRL_MODEL_END)
        return talk->hear && talk->hear(talk, head.kind, frame);
    struct trl_error error = head.kind == TRL_MODEL_CLOSE
                                 ? TRL_NO_ERROR
                                 : TRL_ERROR_OF(trl_frame_failure(session, head.status, frame));
    trl_exchange_remove(&talk->exchange);
    talk->ended(talk, error);
    return true;
}

static void abort_exchange(struct trl_exchange *exchange, struct trl_error error)
{
    struct trl_talk *talk = trl_container(exchange, struct trl_talk, exchange);
    if (exchange->side == TRL_THEIRS && exchange->session->service->closing)
        trl_talk_leave(talk, error);
    trl_exchange_remove(exchange);
    talk->ended(talk, error);
}

static const struct trl_service_class service_class = {.frame = on_frame,
                                                       .abort_exchange = abort_exchange};

static void on_tick(struct trl_service_op *op, struct trl_error error)
{
    struct trl_models *models = trl_container(op, struct trl_models, ticker);
    trl_model_op_end(op, TRL_NO_ERROR);
    if (error.status != TRL_EDEADLINE)
        return;
    bool pulls = trl_puller_tick(models);
    if (trl_publisher_tick(models) || pulls)
        trl_ticker_arm(models);
}

int trl_models_open(trl_node *node, trl_models **out)
{
    if (!node || !out)
        return trl_fail_null("the node and the result");
    struct trl_models *models = malloc(sizeof(*models));
    if (!models)
        return trl_fail_memory();
    /* Ids start from the clock, since a peer may still answer this node's earlier service. */
    *models =
        (struct trl_models){.refs = 1, .last_id = (uint64_t)trl_now(), .ticker.signal = on_tick};
    trl_cond_init(&models->work);
    trl_list_init(&models->jobs);
    trl_list_init(&models->names);
    trl_list_init(&models->parked);
    trl_list_init(&models->pulls);
    trl_list_init(&models->catalogs);
    trl_list_init(&models->dialled);
    int status = trl_service_open(&models->service, node, TRL_SERVICE_MODEL, &service_class);
    if (status) {
        pthread_cond_destroy(&models->work);
        free(models);
    } else {
        *out = models;
    }
    return status;
}

void trl_models_close(trl_models *models)
{
    if (!models || trl_service_enter(&models->service))
        return;
    struct trl_service *service = &models->service;
    struct trl_error error = TRL_ERROR(TRL_ESTOPPED, "the model exchange has closed");
    service->closing = true;
    trl_list_each (session, &service->sessions, struct trl_session, entry) {
        const struct trl_contact *contact = trl_contact_of(session, false);
        if (contact && contact->asks)
            trl_frame_send_control(session, TRL_MODEL_BYE, 0, TRL_NO_ERROR);
    }
    trl_puller_stop(models, error);
    trl_publisher_stop(models);
    while (models->pending)
        trl_service_wait(service, &service->changed, TRL_NEVER);
    trl_jobs_stop(models);
    trl_sharers_release(models);
    trl_service_close(service, error);
    trl_publisher_free(models);
    trl_models_unref(models);
}
