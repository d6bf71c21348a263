/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Looks for bytes that land after their arrival was reported. Each round stripes a short transfer
 * over the rails, and its destination is read at once: on a GPU, by a kernel.
 */
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "check/check.h"

/* A gap keeps blocks from merging, so each rail's share of a list ends where a block does. */
#define STRIDE (64 * KIB)
#define GAP 256
#define TAIL 256
#define BLOCKS_MAX (2 * TRL_RAILS_MAX)
#define SPAN_PER_ROUND (16 * KIB)
#define ROUNDS_MAX 65536
#define SECOND_LOOK (50 * TRL_MSEC)

enum way {
    NOTIFYING_WRITE,
    WRITE_THEN_NOTIFY,
    MESSAGE,
    ADVERTISED_MESSAGE,
    READ,
    WAYS
};

static const char *const moments[WAYS] = {
    [NOTIFYING_WRITE] = "a write's notification came",
    [WRITE_THEN_NOTIFY] = "a write had ended",
    [MESSAGE] = "a receive had ended",
    [ADVERTISED_MESSAGE] = "an advertised receive had ended",
    [READ] = "a read had ended",
};

/* ---- The agent's part ----------------------------------------------------------------------- */

/* The last bytes of each block, from the last block backwards, and then all of the blocks. */
json_t *trl_agent_look(struct trl_agent *agent, const json_t *request, struct trl_check_range range)
{
    static const uint64_t sizes[] = {TAIL, STRIDE - GAP};
    struct trl_block blocks[BLOCKS_MAX];
    uint64_t count = trl_cli_min(range.size / STRIDE, BLOCKS_MAX), sums[COUNT(sizes)];
    (void)request;
    for (size_t pass = 0; pass < COUNT(sizes); pass++) {
        for (uint64_t i = 0; i < count; i++)
            blocks[i] = (struct trl_block){range.offset + (count - i) * STRIDE - sizes[pass], 0,
                                           sizes[pass]};
        if (trl_cli_try(trl_region_checksum(agent->region, blocks, count, &sums[pass]),
                        "cannot read the buffer"))
            return NULL;
    }
    return json_pack("{s:I, s:I}", "tails", (json_int_t)sums[0], "blocks", (json_int_t)sums[1]);
}

/* The leader starts only once it hears that this side is waiting. */
json_t *trl_agent_watch(struct trl_agent *agent, const json_t *request,
                        struct trl_check_range range)
{
    json_int_t way = json_integer_value(json_object_get(request, "way"));
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = agent->op_timeout_ns,
                                       .flags = way == ADVERTISED_MESSAGE ? TRL_OP_ADVERTISE : 0);
    trl_op *receive = NULL;
    uint64_t payload;
    int status = TRL_OK;
    if (way == MESSAGE || way == ADVERTISED_MESSAGE)
        status = trl_recv(agent->channel, 0, agent->region,
                          (char *)trl_region_addr(agent->region) + range.offset, range.size, &opts,
                          &receive);
    if (!status)
        status = trl_notify(agent->talk.peer, "!", 1, NULL, NULL);
    if (status)
        trl_op_release(receive);
    else if (receive)
        status = trl_op_finish(receive, NULL);
    else
        status = trl_next_notification(agent->node, &payload, sizeof(payload), NULL,
                                       agent->op_timeout_ns);
    return trl_cli_try(status, "nothing arrived") ? NULL : trl_agent_look(agent, request, range);
}

/* ---- The leader's part ---------------------------------------------------------------------- */

struct round {
    uint64_t number;
    enum way way;
    enum trl_trial_side from, to;
    struct trl_check_range ranges[TRL_SIDES];
};

static int move(struct trl_trial *trial, const struct round *round)
{
    struct trl_agent *agent = trial->agent;
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = agent->op_timeout_ns);
    struct trl_check_range near = round->ranges[TRL_NEAR];
    uint64_t remote = round->ranges[TRL_FAR].offset - trial->grant.offset;
    struct trl_block blocks[BLOCKS_MAX];
    struct trl_trial_transfer transfer = {round->way == READ, blocks, near.size / STRIDE,
                                          .notify = round->way == NOTIFYING_WRITE ? &round->number
                                                                                  : NULL};
    for (uint64_t i = 0, at = GAP; i < transfer.count; i++, at += STRIDE)
        blocks[i] = (struct trl_block){near.offset + at, remote + at, STRIDE - GAP};
    trl_op *op;
    int status =
        round->way == MESSAGE || round->way == ADVERTISED_MESSAGE
            ? trl_send(agent->channel, 0, agent->region,
                       (char *)trl_region_addr(agent->region) + near.offset, near.size, &opts, &op)
            : trl_trial_post(trial, &transfer, &op);
    if (!status)
        status = trl_trial_finish(trial, op, NULL);
    if (!status && round->way == WRITE_THEN_NOTIFY)
        status = trl_notify(agent->talk.peer, "!", 1, NULL, NULL);
    return trl_trial_expect(status, TRL_OK, "a transfer");
}

static json_t *look(struct trl_trial *trial, const struct round *round, enum trl_trial_side side)
{
    json_t *sums = NULL;
    trl_trial_ask(trial, side, trl_trial_request("look", round->ranges[side]), &sums);
    return sums;
}

/* What the destination held at the moment when the transfer was reported there. */
static json_t *move_and_look(struct trl_trial *trial, const struct round *round)
{
    if (round->way == READ) {
        const struct trl_check_range range = round->ranges[TRL_NEAR];
        return move(trial, round) ? NULL : trl_agent_look(trial->agent, NULL, range);
    }
    json_t *request = trl_trial_request("watch", round->ranges[TRL_FAR]);
    char word;
    if (trl_trial_send(trial, trl_json_with(request, "way", round->way)) ||
        trl_cli_try(
            trl_next_notification(trial->agent->node, &word, 1, NULL, trial->agent->op_timeout_ns),
            "the target did not get ready") ||
        move(trial, round))
        return NULL;
    return trl_trial_receive(trial);
}

static int report_stale(struct trl_trial *trial, const struct round *round, const json_t *wanted)
{
    nanosleep(&(struct timespec){.tv_nsec = SECOND_LOOK}, NULL);
    json_t *later = look(trial, round, round->to);
    bool landed = json_equal(later, wanted);
    json_decref(later);
    return trl_cli_fail(
        "stale bytes in the %s %s memory when %s, in round %" PRIu64 "; they %s within %" PRId64
        " ms. On both hosts, try %s",
        round->to == TRL_NEAR ? "initiator's" : "target's", trial->gpu[round->to] ? "GPU" : "host",
        moments[round->way], round->number, landed ? "landed" : "did not land",
        SECOND_LOOK / TRL_MSEC,
        trial->gpu[round->to]
            ? "TENSORRAIL_FORCE_FLUSH=1, then TENSORRAIL_VERBS_RELAXED_ORDERING=0, then "
              "TENSORRAIL_GPUDIRECT=0, and keep the first that passes"
            : "TENSORRAIL_VERBS_RELAXED_ORDERING=0, then a single NIC in --rails");
}

static int run_round(struct trl_trial *trial, const struct round *round)
{
    json_t *wanted = look(trial, round, round->from);
    json_t *seen = wanted ? move_and_look(trial, round) : NULL;
    int status = !seen ? -1 : json_equal(seen, wanted) ? 0 : report_stale(trial, round, wanted);
    json_decref(seen);
    json_decref(wanted);
    return status;
}

static uint64_t count_active_rails(const struct trl_agent *agent)
{
    struct trl_rail_info rail = {.struct_size = sizeof(rail)};
    uint64_t count = 0;
    for (int i = 0; i < trl_node_rail_count(agent->node); i++)
        count += !trl_peer_rail(agent->talk.peer, i, &rail) && rail.state == TRL_RAIL_ACTIVE;
    return count;
}

int trl_check_visibility(struct trl_trial *trial)
{
    uint64_t rounds = trl_cli_min(trial->span / SPAN_PER_ROUND, ROUNDS_MAX);
    uint64_t rails = trl_cli_max(count_active_rails(trial->agent), 2);
    uint64_t half = trial->span / 2 / STRIDE * STRIDE;
    for (uint64_t i = 0; i < rounds; i++) {
        /* Sources lie in the first half, each at a new offset, so every round brings new bytes. */
        uint64_t size = trl_cli_min(rails * STRIDE * (1 + i / WAYS % 2), half - STRIDE);
        bool read = i % WAYS == READ;
        struct round round = {.number = i + 1,
                              .way = i % WAYS,
                              .from = read ? TRL_FAR : TRL_NEAR,
                              .to = read ? TRL_NEAR : TRL_FAR};
        round.ranges[round.from] =
            (struct trl_check_range){TRL_CHECK_GUARD + i * GAP % STRIDE, size};
        round.ranges[round.to] = (struct trl_check_range){TRL_CHECK_GUARD + half, size};
        if (run_round(trial, &round))
            return -1;
    }
    snprintf(trial->outcome.detail, sizeof(trial->outcome.detail),
             "no stale bytes in %" PRIu64 " striped writes, messages and reads", rounds);
    return 0;
}
