/* SPDX-License-Identifier: Apache-2.0 */
/* Keeps the table of steps and their keys, and aborts and ends steps. */
#include <inttypes.h>
#include <search.h>

#include "base/log.h"
#include "services/rendezvous/rendezvous.h"

/* Past this many, the oldest aborted step counts as ended, so that none is kept for ever. */
#define ABORTED_MAX 4096
#define REASON_MAX 400

static int check_live(const struct trl_rendezvous *rendezvous, const struct trl_step_table *step,
                      uint64_t id)
{
    if (step && step->reason)
        return trl_fail(TRL_EABORTED, "step %" PRIu64 " was aborted: %s", id, step->reason);
    if (trl_tombstones_contain(&rendezvous->tombstones, id))
        return trl_fail(TRL_EABORTED, "step %" PRIu64 " has ended; use a new one", id);
    return TRL_OK;
}

int trl_step_get(struct trl_rendezvous *rendezvous, uint64_t id, struct trl_step_table **out)
{
    struct trl_step_table *step = trl_map_get(&rendezvous->steps, id);
    int status = check_live(rendezvous, step, id);
    if (status)
        return status;
    if (!step) {
        step = calloc(1, sizeof(*step));
        status = step ? trl_map_put(&rendezvous->steps, id, step) : trl_fail_memory();
        if (status) {
            free(step);
            return status;
        }
        step->rendezvous = rendezvous;
        step->id = id;
        trl_list_init(&step->key_list);
        trl_list_init(&step->batches);
        trl_list_init(&step->aborted);
    }
    step->refs++;
    *out = step;
    return TRL_OK;
}

void trl_step_unref(struct trl_step_table *step)
{
    if (--step->refs)
        return;
    trl_map_remove(&step->rendezvous->steps, step->id);
    free(step->reason);
    free(step);
}

static struct trl_key_queue *add_key(struct trl_step_table *step, const char *name)
{
    size_t size = strlen(name) + 1;
    struct trl_key_queue *key = malloc(sizeof(*key) + size);
    if (!key)
        return NULL;
    *key = (struct trl_key_queue){.name = memcpy(key + 1, name, size), .step = step};
    if (!tsearch(key, &step->keys, trl_name_compare)) {
        free(key);
        return NULL;
    }
    trl_list_init(&key->values);
    trl_list_init(&key->reserved);
    trl_list_init(&key->waiters);
    trl_list_append(&step->key_list, &key->entry);
    step->refs++;
    return key;
}

int trl_key_get(struct trl_rendezvous *rendezvous, uint64_t id, const char *name,
                struct trl_key_queue **out)
{
    struct trl_step_table *step;
    int status = trl_step_get(rendezvous, id, &step);
    if (status)
        return status;
    struct trl_key_queue **found =
        (struct trl_key_queue **)tfind((const void *)&name, &step->keys, trl_name_compare);
    *out = found ? *found : add_key(step, name);
    trl_step_unref(step);
    if (!*out)
        return trl_fail_memory();
    (*out)->refs++;
    return TRL_OK;
}

void trl_key_unref(struct trl_key_queue *key)
{
    if (--key->refs)
        return;
    tdelete(key, &key->step->keys, trl_name_compare);
    trl_list_remove(&key->entry);
    trl_step_unref(key->step);
    free(key);
}

/* One warning replaces one from each send. A reserved value's receiver gets it, or the error. */
static void warn_of_unreceived(const struct trl_step_table *step, const char *message)
{
    size_t count = 0;
    trl_list_each (key, &step->key_list, struct trl_key_queue, entry)
        trl_list_each (value, &key->values, struct trl_value, entry)
            count += !value->loss;
    if (count)
        trl_log(TRL_LOG_WARN, "nobody received %zu of a step's values: %s", count, message);
}

/* The step has been aborted or ended, so nothing is added to it meanwhile. */
static void fail_all(struct trl_step_table *step)
{
    struct trl_key_queue *key;
    struct trl_batch *batch;
    struct trl_error error = TRL_ERROR_OF(check_live(step->rendezvous, step, step->id));
    step->refs++;
    warn_of_unreceived(step, error.message);
    while ((batch = trl_list_first(&step->batches, struct trl_batch, entry)))
        trl_batch_stop(batch, error);
    while ((key = trl_list_first(&step->key_list, struct trl_key_queue, entry))) {
        struct trl_key_waiter *waiter = trl_list_first(&key->waiters, struct trl_key_waiter, entry);
        struct trl_list *values = trl_list_empty(&key->reserved) ? &key->values : &key->reserved;
        if (waiter)
            trl_key_waiter_refuse(waiter, error);
        else
            trl_value_end(trl_container(values->next, struct trl_value, entry), error);
    }
    trl_step_unref(step);
}

static void send_abort(struct trl_session *session, const struct trl_step_table *step)
{
    trl_frame_send_control(session, TRL_FRAME_ABORT, step->id,
                           TRL_ERROR(TRL_EABORTED, step->reason));
}

void trl_steps_send_aborts(struct trl_session *session)
{
    trl_list_each (step, &trl_rendezvous_of(session)->aborted, struct trl_step_table, aborted)
        send_abort(session, step);
}

static void forget_abort(struct trl_step_table *step)
{
    trl_list_remove(&step->aborted);
    step->rendezvous->aborted_count--;
    trl_step_unref(step);
}

int trl_step_abort(struct trl_rendezvous *rendezvous, uint64_t id, const char *reason)
{
    char text[REASON_MAX];
    struct trl_step_table *step;
    trl_text_copy(text, sizeof(text), reason, sizeof(text));
    int status = trl_step_get(rendezvous, id, &step);
    if (status)
        return status == TRL_EABORTED ? TRL_OK : status;
    step->reason = strdup(text);
    if (!step->reason) {
        trl_step_unref(step);
        return trl_fail_memory();
    }
    trl_list_append(&rendezvous->aborted, &step->aborted);
    /* Peers must hear the reason before they see its consequences. A peer that has only sent values
     * so far has no session yet, and is told as that opens. */
    trl_list_each (session, &rendezvous->service.sessions, struct trl_session, entry)
        send_abort(session, step);
    trl_sessions_open_all(&rendezvous->service);
    fail_all(step);
    if (++rendezvous->aborted_count > ABORTED_MAX)
        trl_step_end(rendezvous,
                     trl_container(rendezvous->aborted.next, struct trl_step_table, aborted)->id);
    return TRL_OK;
}

int trl_step_end(struct trl_rendezvous *rendezvous, uint64_t id)
{
    struct trl_step_table *step = trl_map_get(&rendezvous->steps, id);
    int status = trl_tombstones_add(&rendezvous->tombstones, id);
    if (!status && step && !trl_list_empty(&step->aborted))
        forget_abort(step);
    else if (!status && step)
        fail_all(step);
    return status;
}

void trl_steps_free(struct trl_rendezvous *rendezvous)
{
    trl_list_each (gap, &rendezvous->gaps, struct trl_value, gap_entry)
        trl_value_free(gap);
    trl_list_each (step, &rendezvous->aborted, struct trl_step_table, aborted)
        forget_abort(step);
    trl_map_free(&rendezvous->steps);
    free(rendezvous->tombstones.ranges);
}
