/* SPDX-License-Identifier: Apache-2.0 */
/* Which workers have which version. */
#include "services/model/publisher.h"

/* For one connection. Past it, the one that has been quiet for longest is forgotten. */
#define WORKERS_MAX 1024

struct waiter {
    struct trl_service_op op;
    struct trl_list entry;
    uint64_t version;
    size_t count;
};

static int64_t version_of(const struct trl_worker_record *worker)
{
    return worker->run == worker->name->run ? worker->version : -1;
}

/* Counts the workers that have at least that version, and describes the first `capacity`. */
static size_t list_workers(struct trl_name *name, int64_t least, struct trl_worker *out,
                           size_t capacity)
{
    uint32_t stride = capacity ? out->struct_size : 0;
    size_t count = 0;
    trl_list_each (session, &name->models->service.sessions, struct trl_session, entry) {
        struct trl_contact *contact = trl_contact_of(session, false);
        if (!contact)
            continue;
        trl_list_each (worker, &contact->workers, struct trl_worker_record, entry) {
            if (worker->name != name || version_of(worker) < least || count++ >= capacity)
                continue;
            struct trl_worker info = {.peer_id = session->peer_id, .version = version_of(worker)};
            memcpy(info.label, worker->label, sizeof(info.label));
            trl_export((char *)out + (count - 1) * stride, stride, &info, sizeof(info));
        }
    }
    return count;
}

static void end_waiter(struct trl_service_op *op, struct trl_error error)
{
    struct waiter *waiter = trl_container(op, struct waiter, op);
    trl_list_remove(&waiter->entry);
    trl_model_op_end(op, error);
    free(waiter);
}

static void check_waiters(struct trl_name *name)
{
    trl_list_each (waiter, &name->waiters, struct waiter, entry)
        if (list_workers(name, (int64_t)waiter->version, NULL, 0) >= waiter->count)
            end_waiter(&waiter->op, TRL_NO_ERROR);
}

static struct trl_worker_record *record_of(struct trl_contact *contact, const struct trl_hold *hold)
{
    trl_list_each (worker, &contact->workers, struct trl_worker_record, entry)
        if (worker->name == hold->version->name && !strcmp(worker->label, hold->request.label))
            return worker;
    struct trl_worker_record *worker;
    if (contact->worker_count == WORKERS_MAX) {
        worker = trl_container(contact->workers.next, struct trl_worker_record, entry);
        trl_list_remove(&worker->entry);
    } else if ((worker = malloc(sizeof(*worker)))) {
        contact->worker_count++;
    } else {
        return NULL;
    }
    *worker = (struct trl_worker_record){.name = hold->version->name, .version = -1};
    memcpy(worker->label, hold->request.label, strlen(hold->request.label));
    trl_list_init(&worker->entry);
    return worker;
}

void trl_ledger_note(const struct trl_hold *hold, bool applied)
{
    struct trl_contact *contact = trl_contact_of(hold->talk.exchange.session, true);
    struct trl_worker_record *worker = contact ? record_of(contact, hold) : NULL;
    if (!worker)
        return;
    trl_list_move(&contact->workers, &worker->entry);
    if (!applied)
        return;
    worker->run = hold->version->run;
    worker->version = (int64_t)hold->version->number;
    check_waiters(hold->version->name);
}

int trl_model_workers(trl_models *models, const char *text, struct trl_worker *workers,
                      size_t capacity)
{
    int status = capacity ? trl_export_check(workers, "trl_worker") : TRL_OK;
    if (!status)
        status = trl_name_enter(models, &text);
    if (status)
        return status;
    struct trl_name *name = trl_name_get(models, text, false);
    size_t count = name ? list_workers(name, -1, workers, capacity) : 0;
    trl_service_unlock(&models->service, TRL_OK);
    return (int)count;
}

int trl_model_await(trl_models *models, const char *text, uint64_t version, size_t count,
                    const struct trl_op_opts *opts, trl_op **op)
{
    int status = version > INT64_MAX ? trl_fail(TRL_EINVAL, "a version is below 2^63")
                                     : trl_name_enter(models, &text);
    if (status)
        return status;
    struct trl_name *name = trl_name_get(models, text, true);
    struct waiter *waiter = name ? malloc(sizeof(*waiter)) : NULL;
    if (!waiter)
        return trl_service_unlock(&models->service, trl_fail_memory());
    *waiter = (struct waiter){.op.signal = end_waiter, .version = version, .count = count};
    status = trl_model_op_begin(models, &waiter->op, opts, 0, op);
    if (status) {
        free(waiter);
    } else {
        trl_list_append(&name->waiters, &waiter->entry);
        check_waiters(name);
    }
    return trl_service_unlock(&models->service, status);
}
