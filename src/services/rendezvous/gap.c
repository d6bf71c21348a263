/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A value that is lost leaves a gap in its key's queue, so that the next one cannot pass for it. A
 * gap is reserved like a value, and is consumed once a receive has taken it as its failure.
 */
#include <inttypes.h>

#include "base/log.h"
#include "services/rendezvous/rendezvous.h"

/* This bounds the memory of steps that are never ended. A run of gaps counts as one. */
#define GAPS_MAX 65536

void trl_gap_unlist(struct trl_value *gap)
{
    gap->rendezvous->gap_count -= !trl_list_empty(&gap->gap_entry);
    trl_list_remove(&gap->gap_entry);
}

static void forget_oldest(struct trl_rendezvous *rendezvous)
{
    struct trl_value *gap = trl_container(rendezvous->gaps.next, struct trl_value, gap_entry);
    trl_log(TRL_LOG_WARN,
            "over %d lost values wait to be reported, so no receive will learn of the oldest, in "
            "\"%.256s\" of step %" PRIu64 "; end the steps that are over",
            GAPS_MAX, gap->key->name, gap->key->step->id);
    trl_value_free(gap);
}

/* A value that is reserved may come back, and must then find its place between the two. */
static bool is_reserved_between(const struct trl_value *first, const struct trl_value *last)
{
    trl_list_each (reserved, &first->key->reserved, struct trl_value, entry)
        if (first->op.id < reserved->op.id && reserved->op.id < last->op.id)
            return true;
    return false;
}

void trl_gap_keep(struct trl_value *gap)
{
    struct trl_rendezvous *rendezvous = gap->rendezvous;
    struct trl_value *before = gap->entry.prev == &gap->key->values
                                   ? NULL
                                   : trl_container(gap->entry.prev, struct trl_value, entry);
    if (before && before->loss == gap->loss && !is_reserved_between(before, gap)) {
        before->run += gap->run;
        trl_list_move(&rendezvous->gaps, &before->gap_entry);
        trl_value_free(gap);
        return;
    }
    trl_list_append(&rendezvous->gaps, &gap->gap_entry);
    if (++rendezvous->gap_count > GAPS_MAX)
        forget_oldest(rendezvous);
}

static const char *cause_of(int loss)
{
    switch (loss) {
    case TRL_EDEADLINE:
        return "its send passed its deadline; give that a longer one";
    case TRL_EPEERLOST:
        return "a receiver was lost while reading it";
    case TRL_EINVAL:
    case TRL_ECANCELLED:
        return "its region was released; wait for the send first";
    case TRL_EFAULT:
        return "its memory is no longer mapped";
    default:
        return trl_status_name(loss);
    }
}

/* The status is never TRL_EDEADLINE, after which a receiver would simply ask again. */
static void report(struct trl_value *gap)
{
    struct trl_key_waiter *waiter = gap->waiter;
    struct trl_key_recv *recv = waiter->recv;
    struct trl_error error =
        TRL_ERRORF(gap->loss == TRL_EFAULT ? TRL_EFAULT : TRL_ECANCELLED,
                   "a value of \"%.128s\" in step %" PRIu64
                   " is missing, and the next receive gets the one after it: %s",
                   gap->key->name, gap->key->step->id, cause_of(gap->loss));
    if (!recv) {
        trl_frame_send_control(waiter->exchange.session, TRL_FRAME_GAP, waiter->exchange.id, error);
        return;
    }
    bool reported = trl_outcome_fail(&recv->batch->outcome, error);
    trl_key_waiter_refuse(waiter, error);
    if (reported)
        trl_value_free(gap);
    else
        trl_value_requeue(gap);
}

void trl_gap_report(struct trl_value *gap, struct trl_key_waiter *waiter)
{
    if (gap->run > 1) {
        struct trl_value *first = malloc(sizeof(*first));
        if (!first) {
            trl_key_waiter_refuse(waiter, TRL_ERROR_OF(trl_fail_memory()));
            return;
        }
        gap->run--;
        gap->key->refs++;
        *first = *gap;
        first->run = 1;
        trl_list_init(&first->entry);
        trl_list_init(&first->gap_entry);
        gap = first;
    }
    trl_gap_unlist(gap);
    trl_value_reserve(gap, waiter);
    report(gap);
}

void trl_value_lose(struct trl_value *value, struct trl_error error)
{
    if (value->rendezvous->service.closing) {
        trl_value_end(value, error);
        return;
    }
    trl_value_end_send(value, error);
    value->loss = error.status;
    value->run = 1;
    if (value->waiter)
        report(value);
    else
        trl_gap_keep(value);
}

/* A receive reports only its first failure, so any further gap stays for the next one. */
void trl_on_gap(struct trl_session *session, uint64_t id, struct trl_key_recv *recv,
                struct trl_error error)
{
    bool reported = recv && trl_outcome_fail(&recv->batch->outcome, error);
    if (recv)
        trl_key_recv_abort(recv, error);
    trl_frame_send_control(session, reported ? TRL_FRAME_TAKEN : TRL_FRAME_WITHDRAWN, id,
                           TRL_NO_ERROR);
}
