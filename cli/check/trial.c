/* SPDX-License-Identifier: Apache-2.0 */
/* What the leader of a trial does with the two buffers and their models. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "pattern.h"

/* Seeds this far apart give streams that do not overlap in any buffer. */
#define SEED_STEP (UINT64_C(1) << 32)

static struct trl_check_range whole(const struct trl_trial *trial)
{
    return (struct trl_check_range){0, trial->span + 2 * TRL_CHECK_GUARD};
}

int trl_trial_send(struct trl_trial *trial, json_t *request)
{
    trial->asked = !trl_cli_talk_request(&trial->agent->talk, request);
    trial->agent->lost = !trial->asked;
    return trial->asked ? 0 : -1;
}

json_t *trl_trial_receive(struct trl_trial *trial)
{
    struct trl_agent *agent = trial->agent;
    json_t *answer = trl_cli_talk_receive(&agent->talk, agent->talk.timeout_ns);
    trial->asked = false;
    agent->lost = !answer;
    return trl_cli_talk_unless_refused(answer);
}

int trl_trial_ask(struct trl_trial *trial, enum trl_trial_side side, json_t *request,
                  json_t **answer)
{
    json_t *got;
    if (!request)
        return trl_cli_fail("out of memory for a request");
    if (side == TRL_NEAR) {
        const char *question = json_string_value(json_object_get(request, "ask"));
        got = trl_agent_handle(trial->agent, question, request);
        json_decref(request);
    } else {
        got = trl_trial_send(trial, request) ? NULL : trl_trial_receive(trial);
    }
    if (!got)
        return -1;
    if (answer)
        *answer = got;
    else
        json_decref(got);
    return 0;
}

json_t *trl_trial_request(const char *question, struct trl_check_range range)
{
    return json_pack("{s:s, s:I, s:I}", "ask", question, "offset", (json_int_t)range.offset, "size",
                     (json_int_t)range.size);
}

json_t *trl_trial_renewal(struct trl_trial *trial, const char *question, enum trl_trial_side side,
                          struct trl_check_range range)
{
    trial->seed += SEED_STEP;
    trl_pattern_fill(trial->seed, 0, trial->model[side] + range.offset, range.size);
    return trl_json_with(trl_trial_request(question, range), "seed", trial->seed);
}

int trl_trial_fill(struct trl_trial *trial, enum trl_trial_side side, struct trl_check_range range)
{
    return trl_trial_ask(trial, side, trl_trial_renewal(trial, "fill", side, range), NULL);
}

int trl_trial_refresh(struct trl_trial *trial)
{
    if (trl_trial_fill(trial, TRL_NEAR, whole(trial)))
        return -1;
    return trl_trial_fill(trial, TRL_FAR, whole(trial));
}

int trl_trial_verify(struct trl_trial *trial, enum trl_trial_side side,
                     struct trl_check_range range, const json_t *answer, const char *when)
{
    const json_t *digests = json_object_get(answer, "digests");
    uint64_t count = (range.size + TRL_CHECK_CHUNK - 1) / TRL_CHECK_CHUNK, wrong = 0, first = 0;
    for (uint64_t i = 0; i < count; i++) { /* the digests run backwards */
        uint64_t at = (count - 1 - i) * TRL_CHECK_CHUNK;
        json_int_t wanted = trl_check_digest(trial->model[side] + range.offset + at,
                                             trl_cli_min(range.size - at, TRL_CHECK_CHUNK));
        if (json_integer_value(json_array_get(digests, i)) != wanted) {
            wrong++;
            first = range.offset + at;
        }
    }
    if (!wrong)
        return 0;
    return trl_cli_fail("wrong bytes in the %s buffer %s: %" PRIu64 " of %" PRIu64
                        " chunks of %s differ, the first at offset %" PRIu64,
                        side == TRL_NEAR ? "initiator's" : "target's", when, wrong, count,
                        trl_cli_size(TRL_CHECK_CHUNK).text, first);
}

int trl_trial_compare(struct trl_trial *trial, const char *when)
{
    int status = 0;
    for (int side = TRL_FAR; !status && side >= TRL_NEAR; side--) {
        json_t *answer = NULL;
        if (trl_trial_ask(trial, side, trl_trial_request("digest", whole(trial)), &answer))
            return -1;
        status = trl_trial_verify(trial, side, whole(trial), answer, when);
        json_decref(answer);
    }
    return status;
}

int trl_trial_grant(struct trl_trial *trial, int slot, struct trl_check_range range,
                    uint32_t access, struct trl_far_grant *grant)
{
    json_t *answer, *request = trl_json_with(trl_trial_request("grant", range), "access", access);
    if (trl_trial_ask(trial, TRL_FAR, trl_json_with(request, "slot", (uint64_t)slot), &answer))
        return -1;
    int status = trl_cli_ticket_from_json(json_object_get(answer, "ticket"), &grant->ticket);
    grant->offset = range.offset;
    json_decref(answer);
    return status;
}

int trl_trial_post(struct trl_trial *trial, const struct trl_trial_transfer *move, trl_op **op)
{
    const struct trl_agent *agent = trial->agent;
    const struct trl_cli_ticket *ticket = move->grant ? &move->grant->ticket : &trial->grant.ticket;
    struct trl_transfer transfer = TRL_INIT(
        trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = agent->region, .ticket = ticket->bytes,
        .ticket_size = ticket->size, .blocks = move->plan ? NULL : move->blocks,
        .block_count = move->plan ? 0 : move->count, .plan = move->plan, .notify = move->notify,
        .notify_size = move->notify ? sizeof(*move->notify) : 0);
    struct trl_op_opts opts =
        TRL_INIT(trl_op_opts, .flags = move->flags,
                 .timeout_ns = move->timeout_ns ? move->timeout_ns : agent->op_timeout_ns);
    return (move->read ? trl_read : trl_write)(agent->talk.peer, &transfer, &opts, op);
}

int trl_trial_finish(struct trl_trial *trial, trl_op *op, struct trl_result *result)
{
    int status = trl_op_wait(op, trial->agent->talk.timeout_ns, result);
    trl_op_release(op);
    return status;
}

int trl_trial_expect(int status, int wanted, const char *what)
{
    char why[1024];
    snprintf(why, sizeof(why), "%s", trl_last_error());
    if (status == wanted)
        return 0;
    if (status == TRL_EAGAIN)
        return trl_cli_fail("%s did not end by its deadline", what);
    if (!wanted)
        return trl_cli_fail("%s failed: %s", what, why);
    if (!status)
        return trl_cli_fail("%s succeeded, and should have ended as \"%s\"", what,
                            trl_status_name(wanted));
    return trl_cli_fail("%s ended as \"%s\", not \"%s\": %s", what, trl_status_name(status),
                        trl_status_name(wanted), why);
}

void trl_trial_mirror(struct trl_trial *trial, const struct trl_trial_transfer *move)
{
    uint64_t start = move->grant ? move->grant->offset : trial->grant.offset;
    for (size_t i = 0; i < move->count; i++) {
        uint8_t *near = trial->model[TRL_NEAR] + move->blocks[i].local;
        uint8_t *far = trial->model[TRL_FAR] + start + move->blocks[i].remote;
        memcpy(move->read ? near : far, move->read ? far : near, move->blocks[i].size);
    }
}

int trl_trial_execute(struct trl_trial *trial, const struct trl_trial_transfer *move, int wanted)
{
    char what[64];
    snprintf(what, sizeof(what), "a %s of %" PRIu64 " %s", move->read ? "read" : "write",
             move->count == 1 ? move->blocks->size : move->count,
             move->count == 1 ? "bytes" : "blocks");
    trl_op *op;
    int status = trl_trial_post(trial, move, &op);
    if (!status)
        status = trl_trial_finish(trial, op, NULL);
    if (!status && !wanted)
        trl_trial_mirror(trial, move);
    return trl_trial_expect(status, wanted, what);
}

static int set_up(struct trl_trial *trial, const struct trl_check *check)
{
    trial->seed = (uint64_t)trl_cli_now();
    for (int side = TRL_NEAR; side < TRL_SIDES; side++) {
        json_t *answer, *request = trl_trial_request("open", whole(trial));
        trl_json_with(request, "gpu", trial->gpu[side]);
        trl_json_with(request, "plain", check->plain);
        /* A channel of its own, so that a trial that fails leaves no message to the next. */
        if (trl_trial_ask(trial, side, trl_json_with(request, "channel", trial->seed), &answer))
            return -1;
        if (side == TRL_FAR)
            trial->far_memory = json_incref(answer);
        json_decref(answer);
        trial->model[side] = trl_cli_alloc(whole(trial).size, 1);
        if (!trial->model[side])
            return -1;
    }
    if (trl_trial_refresh(trial))
        return -1;
    return trl_trial_grant(trial, 0, (struct trl_check_range){TRL_CHECK_GUARD, trial->span},
                           TRL_READ | TRL_WRITE, &trial->grant);
}

void trl_trial_run(struct trl_trial *trial, const struct trl_check *check)
{
    struct trl_trial_outcome *outcome = &trial->outcome;
    snprintf(outcome->detail, sizeof(outcome->detail), "%s", check->claim);
    if (set_up(trial, check) || check->run(trial)) {
        outcome->verdict = TRL_FAIL;
        trl_cli_printable(outcome->detail, sizeof(outcome->detail), trl_cli_error());
    }
    if (trial->asked)
        json_decref(trl_trial_receive(trial));
    trl_agent_clear(trial->agent);
    if (!trial->agent->lost)
        trl_trial_ask(trial, TRL_FAR, trl_trial_request("close", whole(trial)), NULL);
    json_decref(trial->far_memory);
    free(trial->model[TRL_NEAR]);
    free(trial->model[TRL_FAR]);
}
