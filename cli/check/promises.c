/* SPDX-License-Identifier: Apache-2.0 */
/* Checks of how ops end, and of who may touch the memory afterwards. */
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "check/check.h"

#define NOTIFICATIONS 48
#define DEPTH 4
#define PARTS 16
#define IDLE_DEADLINE (20 * TRL_MSEC)
#define LATENESS_MAX (250 * TRL_MSEC)
#define TRIES 5

/* Gives a stray write the time to land. */
static void await_stray_writes(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 20 * TRL_MSEC}, NULL);
}

/* ---- Notifications -------------------------------------------------------------------------- */

/* Round `number`, from 1. With a size of 0 nothing is written, and no notification may come. */
static int notify_round(struct trl_trial *trial, uint64_t number, uint64_t size)
{
    struct trl_block block = {0, trial->span - size, size};
    struct trl_check_range target = {trial->grant.offset + block.remote, size};
    struct trl_trial_transfer move = {.blocks = &block, .count = 1, .notify = &number};
    if (trl_trial_fill(trial, TRL_NEAR, (struct trl_check_range){0, size}) ||
        trl_trial_send(trial, trl_trial_request("notified", target)) ||
        (size && trl_trial_execute(trial, &move, TRL_OK)))
        return -1;
    json_t *answer = trl_trial_receive(trial);
    if (!answer)
        return -1;
    const json_t *payload = json_object_get(answer, "payload");
    uint64_t got = (uint64_t)json_integer_value(payload);
    int status;
    if (!payload)
        status = size ? trl_cli_fail("a write succeeded, but its notification never came") : 0;
    else if (got != number)
        status = trl_cli_fail("a notification %s",
                              got && got < number ? "came twice" : "had the wrong payload");
    else
        status = trl_trial_verify(trial, TRL_FAR, target, answer, "when the notification came");
    json_decref(answer);
    return status;
}

int trl_check_notify(struct trl_trial *trial)
{
    for (uint64_t i = 0; i < NOTIFICATIONS; i++)
        if (notify_round(trial, i + 1, trial->span >> (i * 7 % 20)))
            return -1;
    if (notify_round(trial, NOTIFICATIONS + 1, 0))
        return -1;
    return trl_trial_compare(trial, "after the writes");
}

/* ---- Revoking ------------------------------------------------------------------------------- */

/* Keeps writes in flight until they are refused, or the target says that it has revoked. */
static int write_until_reclaimed(struct trl_trial *trial, struct trl_check_range range)
{
    uint64_t part = range.size / DEPTH;
    int64_t give_up = trl_cli_now() + trial->agent->talk.timeout_ns;
    trl_op *ops[DEPTH] = {0};
    int status = 0;
    for (uint64_t i = 0, last = UINT64_MAX; i < DEPTH || i - DEPTH < last; i++) {
        struct trl_block block = {i % DEPTH * part, i % DEPTH * part, part};
        trl_op **op = &ops[i % DEPTH];
        int ending = *op ? trl_trial_finish(trial, *op, NULL) : TRL_OK;
        char word;
        *op = NULL;
        if (!ending && i < last)
            ending = trl_trial_post(trial,
                                    &(struct trl_trial_transfer){.blocks = &block, .count = 1}, op);
        if (ending && !status)
            status = trl_trial_expect(ending, TRL_EREVOKED, "a write in flight");
        if (i == 2 * DEPTH && !ending && !status)
            status = trl_trial_send(trial, trl_trial_renewal(trial, "reclaim", TRL_FAR, range));
        if (i < last && (ending || status || trl_cli_now() > give_up ||
                         trl_next_notification(trial->agent->node, &word, 1, NULL, 0) >= 0))
            last = i + 1;
    }
    if (status || !trial->asked)
        return status ? -1 : trl_cli_fail("the writes stopped before the grant was revoked");
    json_t *answer = trl_trial_receive(trial);
    status = answer ? 0 : -1;
    json_decref(answer);
    return status;
}

int trl_check_revoke(struct trl_trial *trial)
{
    uint64_t half = trial->span / 2;
    struct trl_check_range revoked = {TRL_CHECK_GUARD, half},
                           spared = {TRL_CHECK_GUARD + half, half};
    struct trl_block block = {0, 0, half}, little = {0, 0, 64};
    struct trl_far_grant other;
    if (trl_trial_grant(trial, 1, spared, TRL_WRITE, &other))
        return -1;
    for (int round = 0; round < 3; round++) {
        if (trl_trial_grant(trial, 0, revoked, TRL_READ | TRL_WRITE, &trial->grant) ||
            write_until_reclaimed(trial, revoked))
            return -1;
        for (int read = 0; read < 2; read++) {
            if (trl_trial_execute(trial, &(struct trl_trial_transfer){read, &little, .count = 1},
                                  TRL_EREVOKED))
                return trl_cli_fail("after the revoke, %s", trl_cli_error());
        }
        /* A read that fails leaves any bytes in its destination. */
        if (trl_trial_fill(trial, TRL_NEAR, (struct trl_check_range){0, half}))
            return -1;
        if (trl_trial_execute(
                trial, &(struct trl_trial_transfer){false, &block, 1, .grant = &other}, TRL_OK))
            return trl_cli_fail("through another grant, %s", trl_cli_error());
        await_stray_writes();
        if (trl_trial_compare(trial, "after the revoke"))
            return -1;
        /* The target's notification may have come after the refusals. */
        char word;
        trl_next_notification(trial->agent->node, &word, 1, NULL, 0);
    }
    return 0;
}

/* ---- Deadlines and cancelling --------------------------------------------------------------- */

struct batch {
    bool read;
    int ending; /* TRL_EDEADLINE or TRL_ECANCELLED, for the odd parts; the even ones must succeed */
    int64_t delay_ns;
    trl_op *ops[PARTS];
    bool touched[PARTS]; /* the target's bytes are unknown */
    unsigned cut;
};

static struct trl_block part_of(const struct trl_trial *trial, size_t index)
{
    uint64_t size = trial->span / PARTS;
    return (struct trl_block){index * size, index * size, size};
}

/* Reuses the part's local memory as soon as its op has ended. */
static int collect(struct trl_trial *trial, struct batch *batch, size_t index)
{
    struct trl_block block = part_of(trial, index);
    struct trl_result result = {.struct_size = sizeof(result)};
    int status = trl_trial_finish(trial, batch->ops[index], &result);
    batch->ops[index] = NULL;
    if (trl_trial_expect(status, status && index % 2 ? batch->ending : TRL_OK,
                         index % 2 ? "an op that was cut short" : "an op beside one cut short"))
        return -1;
    if (!status)
        trl_trial_mirror(trial, &(struct trl_trial_transfer){batch->read, &block, .count = 1});
    batch->cut += status != TRL_OK;
    batch->touched[index] = !batch->read && result.flags & TRL_RESULT_REMOTE_TOUCHED;
    if (!status && batch->read)
        return 0;
    return trl_trial_fill(trial, TRL_NEAR, (struct trl_check_range){block.local, block.size});
}

static int run_batch(struct trl_trial *trial, struct batch *batch)
{
    int status = 0;
    for (size_t i = 0; !status && i < PARTS; i++) {
        struct trl_block block = part_of(trial, i);
        struct trl_trial_transfer move = {batch->read, &block, .count = 1};
        if (i % 2 && batch->ending == TRL_EDEADLINE)
            move.timeout_ns = batch->delay_ns;
        status = trl_trial_expect(trl_trial_post(trial, &move, &batch->ops[i]), TRL_OK, "a post");
    }
    if (!status && batch->ending == TRL_ECANCELLED) {
        trl_op_wait(batch->ops[PARTS - 1], batch->delay_ns, NULL);
        for (int i = PARTS - 1; i > 0; i -= 2)
            trl_op_cancel(batch->ops[i]);
    }
    for (size_t i = 0; i < PARTS; i++) {
        size_t index = i < PARTS / 2 ? 2 * i + 1 : 2 * i - PARTS; /* the odd ones first */
        if (status)
            trl_op_release(batch->ops[index]);
        else
            status = collect(trial, batch, index);
    }
    return status;
}

/* A write that failed may still be landing, so its target is reused only after a revoke. */
static int audit_batch(struct trl_trial *trial, const struct batch *batch)
{
    await_stray_writes();
    if (trl_trial_grant(trial, 0, (struct trl_check_range){trial->grant.offset, trial->span},
                        TRL_READ | TRL_WRITE, &trial->grant))
        return -1;
    for (size_t i = 0; i < PARTS; i++) {
        struct trl_block block = part_of(trial, i);
        struct trl_check_range range = {trial->grant.offset + block.remote, block.size};
        if (batch->touched[i] && trl_trial_fill(trial, TRL_FAR, range))
            return -1;
    }
    return trl_trial_compare(trial, batch->read ? "after reads were cut short"
                                                : "after writes were cut short");
}

static int cut_short(struct trl_trial *trial, int ending)
{
    static const int64_t delays[] = {1, TRL_MSEC / 5, 2 * TRL_MSEC};
    struct trl_trial_outcome *outcome = &trial->outcome;
    unsigned cut = 0;
    for (size_t i = 0; i < 2 * COUNT(delays); i++) {
        struct batch batch = {.read = i % 2, .ending = ending, .delay_ns = delays[i / 2]};
        /* With the grant's keys at hand, the batch starts to move at once. */
        struct trl_trial_transfer first = {.blocks = &(struct trl_block){0, 0, trial->span / PARTS},
                                           .count = 1};
        if (trl_trial_execute(trial, &first, TRL_OK) || trl_trial_refresh(trial) ||
            run_batch(trial, &batch) || audit_batch(trial, &batch))
            return -1;
        cut += batch.cut;
    }
    if (!cut) {
        outcome->verdict = TRL_SKIP;
        snprintf(outcome->detail, sizeof(outcome->detail),
                 "every transfer finished before it could be cut short; raise --size");
    }
    return 0;
}

/* A receive that nobody sends to can end in no other way. */
static int end_idle_receive(struct trl_trial *trial, int ending)
{
    struct trl_agent *agent = trial->agent;
    struct trl_op_opts opts = TRL_INIT(
        trl_op_opts, .timeout_ns = ending == TRL_EDEADLINE ? IDLE_DEADLINE : agent->op_timeout_ns);
    trl_op *op;
    int status =
        trl_recv(agent->channel, 0, agent->region, trl_region_addr(agent->region), 64, &opts, &op);
    if (!status && ending == TRL_ECANCELLED)
        trl_op_cancel(op);
    if (!status)
        status = trl_trial_finish(trial, op, NULL);
    return trl_trial_expect(status, ending, "a receive with no sender");
}

int trl_check_deadline(struct trl_trial *trial)
{
    /* A busy machine can make any one try late. */
    int64_t late = INT64_MAX;
    for (int i = 0; i < TRIES && late > LATENESS_MAX; i++) {
        int64_t start = trl_cli_now();
        if (end_idle_receive(trial, TRL_EDEADLINE))
            return -1;
        late = trl_cli_now() - start - IDLE_DEADLINE;
    }
    if (late < -IDLE_DEADLINE / 2 || late > LATENESS_MAX)
        return trl_cli_fail("an op with a deadline of %" PRId64 " ms ended after %" PRId64 " ms",
                            IDLE_DEADLINE / TRL_MSEC, (IDLE_DEADLINE + late) / TRL_MSEC);
    return cut_short(trial, TRL_EDEADLINE);
}

int trl_check_cancel(struct trl_trial *trial)
{
    return end_idle_receive(trial, TRL_ECANCELLED) ? -1 : cut_short(trial, TRL_ECANCELLED);
}

/* ---- Refusals ------------------------------------------------------------------------------- */

static int refuse_both_ways(struct trl_trial *trial, struct trl_trial_transfer move, int wanted)
{
    for (int read = 0; read < 2; read++) {
        move.read = read;
        if (trl_trial_execute(trial, &move, wanted))
            return -1;
    }
    return 0;
}

int trl_check_stale(struct trl_trial *trial)
{
    struct trl_block block = {0, 0, TRL_CHECK_CHUNK};
    struct trl_far_grant old = {0};
    json_t *answer,
        *request = trl_trial_request("restart", (struct trl_check_range){0, block.size});
    if (trl_trial_ask(trial, TRL_FAR, request, &answer))
        return -1;
    int status = trl_cli_ticket_from_json(json_object_get(answer, "ticket"), &old.ticket);
    json_decref(answer);
    struct trl_trial_transfer move = {.blocks = &block, .count = 1, .grant = &old};
    if (status || refuse_both_ways(trial, move, TRL_ESTALE))
        return -1;
    return trl_trial_compare(trial, "after a stale ticket was refused");
}

int trl_check_bounds(struct trl_trial *trial)
{
    /* The first block of each pair is good, and must not move either. */
    uint64_t end = trial->span + 2 * TRL_CHECK_GUARD;
    const struct trl_block lists[][2] = {
        {{0, 0, 64}, {64, trial->span - 63, 64}},
        {{0, 0, 64}, {end - 63, 64, 64}},
    };
    for (size_t i = 0; i < COUNT(lists); i++)
        if (refuse_both_ways(trial, (struct trl_trial_transfer){.blocks = lists[i], .count = 2},
                             TRL_ERANGE))
            return trl_cli_fail("past the end of the %s, %s", i ? "region" : "grant",
                                trl_cli_error());
    struct trl_far_grant grant;
    if (trl_trial_grant(trial, 1, (struct trl_check_range){TRL_CHECK_GUARD, 64}, TRL_READ, &grant))
        return -1;
    if (trl_trial_execute(trial, &(struct trl_trial_transfer){false, lists[0], 1, .grant = &grant},
                          TRL_EACCESS))
        return trl_cli_fail("through a read-only grant, %s", trl_cli_error());
    return trl_trial_compare(trial, "after the refusals");
}
