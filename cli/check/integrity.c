/* SPDX-License-Identifier: Apache-2.0 */
/* Checks that the right bytes arrive in the right places, and that no others change. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "pattern.h"
#include "traffic.h"

#define PAGE (4 * KIB)
#define BLOCKS_MAX 16384
#define DUPLEX_OPS 1024
#define DEPTH 16
#define MESSAGES 64

typedef int moves_fn(struct trl_trial *trial, struct trl_trial_transfer move);

/* Makes the moves as writes and then as reads, each time between buffers that differ. */
static int each_way(struct trl_trial *trial, moves_fn *moves, uint32_t flags)
{
    for (int read = 0; read < 2; read++) {
        if (moves(trial, (struct trl_trial_transfer){.read = read, .flags = flags}) ||
            trl_trial_compare(trial, read ? "after reads" : "after writes") ||
            trl_trial_refresh(trial))
            return -1;
    }
    return 0;
}

static int move_block(struct trl_trial *trial, struct trl_trial_transfer move,
                      struct trl_block block)
{
    move.blocks = &block;
    move.count = 1;
    return trl_trial_execute(trial, &move, TRL_OK);
}

static int move_span(struct trl_trial *trial, struct trl_trial_transfer move)
{
    return move_block(trial, move, (struct trl_block){TRL_CHECK_GUARD, 0, trial->span});
}

/* Each power of two and its neighbours, since rails change method at such sizes. */
static int move_sizes(struct trl_trial *trial, struct trl_trial_transfer move)
{
    uint64_t at = 0;
    for (uint64_t power = 1; power <= trial->span / 8; power *= 2)
        for (uint64_t size = power - 1; size <= power + 1; size++) {
            if (move_block(trial, move, (struct trl_block){at, at, size}))
                return -1;
            at = (at + size) / 256 * 256 + 256;
        }
    return 0;
}

static int move_unaligned(struct trl_trial *trial, struct trl_trial_transfer move)
{
    static const uint64_t skews[] = {0, 1, 2, 4, 7, 15, 63, 129};
    uint64_t count = COUNT(skews) * COUNT(skews), slot = trial->span / 2 / count / PAGE * PAGE;
    for (uint64_t i = 0; i < count; i++) {
        struct trl_block block = {i * slot + skews[i / COUNT(skews)],
                                  i * slot + skews[i % COUNT(skews)],
                                  (slot - 256 - i) >> (i % 5 * 3)};
        if (move_block(trial, move, block))
            return -1;
    }
    uint64_t half = trial->span / 2;
    return move_block(trial, move, (struct trl_block){half + 5, half + 11, half - 13});
}

/* One block in each slot, shuffled at both ends. A ragged one has any size and place in its
 * slot. */
static int move_list(struct trl_trial *trial, struct trl_trial_transfer move, uint64_t slot,
                     bool ragged)
{
    uint64_t count = trial->span / slot, seed = trial->seed;
    uint32_t *locals = trl_pattern_shuffle(count, seed);
    uint32_t *remotes = trl_pattern_shuffle(count, ~seed);
    struct trl_block *blocks = trl_cli_alloc(count, sizeof(*blocks));
    int status = locals && remotes && blocks ? 0 : -1;
    for (uint64_t i = 0; !status && i < count; i++) {
        uint64_t dice = trl_pattern_mix(seed + count + i), size = ragged ? 1 + dice % slot : slot;
        blocks[i] = (struct trl_block){locals[i] * slot + (dice >> 20) % (slot - size + 1),
                                       remotes[i] * slot + (dice >> 40) % (slot - size + 1), size};
    }
    move.blocks = blocks;
    move.count = count;
    if (!status && !ragged)
        status = trl_cli_try(trl_plan_create(blocks, count, &move.plan), "cannot make a plan");
    if (!status)
        status = trl_trial_execute(trial, &move, TRL_OK);
    trl_plan_release(move.plan);
    free(blocks);
    free(remotes);
    free(locals);
    return status;
}

static int move_pages(struct trl_trial *trial, struct trl_trial_transfer move)
{
    return move_list(trial, move, trl_cli_max(trial->span / BLOCKS_MAX / PAGE, 1) * PAGE, false);
}

static int move_ragged(struct trl_trial *trial, struct trl_trial_transfer move)
{
    return move_list(trial, move, trl_cli_max(trial->span / BLOCKS_MAX, 512), true);
}

int trl_check_path(struct trl_trial *trial)
{
    struct trl_agent *agent = trial->agent;
    struct trl_traffic traffic;
    trl_traffic_start(&traffic, agent->node, agent->talk.peer);
    if (each_way(trial, move_span, 0))
        return -1;
    trl_traffic_update(&traffic);
    trl_traffic_explain(&traffic, trial->far_memory);
    char *detail = trial->outcome.detail;
    FILE *text = fmemopen(detail, sizeof(trial->outcome.detail), "w");
    if (!text)
        return trl_cli_fail("out of memory for the result");
    fputs(traffic.staged ? "staged over " : "direct over ", text);
    trl_traffic_print_rails(&traffic, text);
    if (traffic.staged)
        fprintf(text, ": %s", traffic.staging);
    fclose(text);
    return 0;
}

int trl_check_sizes(struct trl_trial *trial)
{
    return each_way(trial, move_sizes, 0) ? -1 : each_way(trial, move_span, 0);
}

int trl_check_unaligned(struct trl_trial *trial)
{
    return each_way(trial, move_unaligned, 0);
}

int trl_check_blocks(struct trl_trial *trial)
{
    return each_way(trial, move_pages, 0) ? -1 : each_way(trial, move_ragged, 0);
}

int trl_check_checksums(struct trl_trial *trial)
{
    if (each_way(trial, move_unaligned, TRL_OP_CHECKSUM))
        return -1;
    return each_way(trial, move_ragged, TRL_OP_CHECKSUM);
}

int trl_check_duplex(struct trl_trial *trial)
{
    uint64_t slot = trial->span / DUPLEX_OPS;
    trl_op *ops[DEPTH] = {0};
    int status = 0;
    for (uint64_t i = 0; i < DUPLEX_OPS + DEPTH; i++) {
        struct trl_block block = {i * slot, i * slot, slot >> (i % 3 * 4)};
        struct trl_trial_transfer move = {.read = i % 2, .blocks = &block, .count = 1};
        const char *what = move.read ? "a read" : "a write"; /* also of the op DEPTH before */
        trl_op **op = &ops[i % DEPTH];
        if (status)
            trl_op_release(*op);
        else if (*op)
            status = trl_trial_expect(trl_trial_finish(trial, *op, NULL), TRL_OK, what);
        *op = NULL;
        if (!status && i < DUPLEX_OPS) {
            status = trl_trial_expect(trl_trial_post(trial, &move, op), TRL_OK, what);
            trl_trial_mirror(trial, &move);
        }
    }
    return status ? -1 : trl_trial_compare(trial, "after reads and writes together");
}

/* Small messages follow large ones, which they would overtake if they could. */
int trl_check_messages(struct trl_trial *trial)
{
    struct trl_agent *agent = trial->agent;
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = agent->op_timeout_ns);
    json_t *request =
        trl_trial_request("receive", (struct trl_check_range){TRL_CHECK_GUARD, trial->span});
    trl_op *ops[MESSAGES] = {0};
    uint64_t at = 0;
    int status = trl_trial_send(trial, trl_json_with(request, "count", MESSAGES));
    for (uint64_t i = 0; !status && i < MESSAGES; i++) {
        uint64_t size = (trial->span / 10 - i) >> (i * 7 % 16);
        char *data = (char *)trl_region_addr(agent->region) + at;
        status = trl_trial_expect(
            trl_send(agent->channel, i % 3, agent->region, data, size, &opts, &ops[i]), TRL_OK,
            "a send");
        trl_trial_mirror(trial, &(struct trl_trial_transfer){
                                    .blocks = &(struct trl_block){at, at, size}, .count = 1});
        at += size;
    }
    for (size_t i = 0; i < MESSAGES; i++)
        if (status)
            trl_op_release(ops[i]);
        else
            status = trl_trial_expect(trl_trial_finish(trial, ops[i], NULL), TRL_OK, "a send");
    json_t *answer = status ? NULL : trl_trial_receive(trial);
    if (!answer)
        return -1;
    json_decref(answer);
    return trl_trial_compare(trial, "after the messages");
}
