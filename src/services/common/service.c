/* SPDX-License-Identifier: Apache-2.0 */
/* Opens, locks and closes a service, and takes its events from the node. */
#include "services/common/service.h"

#include "base/lock.h"
#include "base/log.h"
#include "base/os.h"

void trl_service_lock(struct trl_service *service)
{
    if (pthread_mutex_trylock(&service->mutex)) {
        trl_report_contention(); /* its holder may be waiting for the node's lock */
        pthread_mutex_lock(&service->mutex);
    }
    trl_log_holds++;
}

int trl_service_unlock(struct trl_service *service, int status)
{
    struct trl_list callbacks;
    trl_list_init(&callbacks);
    trl_list_splice(&callbacks, &service->callbacks);
    trl_log_holds--;
    pthread_mutex_unlock(&service->mutex);
    if (trl_unlikely(!trl_list_empty(&callbacks))) {
        struct trl_error error = TRL_ERROR_OF(status);
        trl_list_each (callback, &callbacks, struct trl_callback, entry)
            callback->run(callback);
        trl_error_raise(error);
    }
    trl_log_flush();
    return status;
}

bool trl_service_wait(struct trl_service *service, pthread_cond_t *cond, int64_t until)
{
    if (trl_now() >= until)
        return false;
    if (!trl_list_empty(&service->callbacks)) {
        trl_service_unlock(service, TRL_OK);
        trl_service_lock(service);
        return true;
    }
    trl_cond_wait_until(cond, &service->mutex, until);
    return true;
}

bool trl_service_has_backlog(const struct trl_service *service)
{
    trl_list_each (session, &service->sessions, struct trl_session, entry)
        if (session->backlog)
            return true;
    return false;
}

static void on_ended(void *context, const struct trl_result *result)
{
    struct trl_event *event = result->user;
    trl_service_lock(context);
    event->fire(event, result, TRL_ERROR_OF(result->status));
    trl_service_unlock(context, TRL_OK);
}

static int on_incoming(void *context, uint64_t peer_id)
{
    struct trl_session *session;
    trl_service_lock(context);
    return trl_service_unlock(context, trl_session_get(context, peer_id, &session));
}

static void on_signal(void *context, uint64_t op_id, int status)
{
    struct trl_service *service = context;
    trl_service_lock(service);
    struct trl_service_op *op = trl_map_get(&service->op_ids, op_id);
    if (op) {
        op->awaits_stream = false;
        op->signal(op, TRL_ERROR_OF(status));
    }
    trl_service_unlock(service, TRL_OK);
}

static const struct trl_dispatcher_hooks hooks = {on_ended, on_incoming, on_signal};

int trl_service_open(struct trl_service *service, trl_node *node, uint64_t channel_id,
                     const struct trl_service_class *class)
{
    *service = (struct trl_service){.generation = trl_generation, .class = class, .node = node};
    pthread_mutex_init(&service->mutex, NULL);
    trl_cond_init(&service->changed);
    trl_list_init(&service->sessions);
    trl_list_init(&service->ops);
    trl_list_init(&service->callbacks);
    trl_service_lock(service);
    int status = trl_service_unlock(
        service, trl_dispatcher_open(node, channel_id, &hooks, service, &service->dispatcher));
    if (status)
        trl_service_destroy(service);
    return status;
}

/* Peers wait for the frames that abort their exchanges, and closing a channel would cancel them. */
static void flush_aborts(struct trl_service *service, struct trl_error error)
{
    int64_t until = trl_now() + service->node->core.ctx.settings.linger;
    do {
        trl_list_each (session, &service->sessions, struct trl_session, entry)
            trl_session_abort(session, error);
    } while (trl_service_has_backlog(service) &&
             trl_service_wait(service, &service->changed, until));
}

void trl_service_close(struct trl_service *service, struct trl_error error)
{
    struct trl_list failed;
    service->closing = true;
    trl_list_init(&failed);
    /* A signal may end any number of ops, so the list cannot simply be walked. */
    for (struct trl_service_op *op;
         (op = trl_list_first(&service->ops, struct trl_service_op, entry));) {
        trl_list_move(&failed, &op->entry);
        op->signal(op, error);
    }
    trl_list_splice(&service->ops, &failed);
    while (!trl_list_empty(&service->ops))
        trl_service_wait(service, &service->changed, TRL_NEVER);
    flush_aborts(service, error);
    while (!trl_list_empty(&service->sessions))
        trl_session_end(trl_container(service->sessions.next, struct trl_session, entry), error);
    while (service->session_count)
        trl_service_wait(service, &service->changed, TRL_NEVER);
    trl_service_unlock(service, TRL_OK);
    trl_dispatcher_close(service->dispatcher);
    trl_service_lock(service);
}

void trl_service_destroy(struct trl_service *service)
{
    trl_map_free(&service->session_ids);
    trl_map_free(&service->op_ids);
    pthread_cond_destroy(&service->changed);
    pthread_mutex_destroy(&service->mutex);
}
