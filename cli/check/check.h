/* SPDX-License-Identifier: Apache-2.0 */
/*
 * `tensorrail check`. Each side runs an agent, which has a buffer and serves requests on it. One
 * side leads a trial: it posts the ops, directs both agents, and keeps a model of what each buffer
 * must hold. Then the sides change places.
 */
#pragma once

#include "check/report.h"

#define TRL_CHECK_GUARD (4 * KIB)  /* bytes at each end of a buffer that are never granted */
#define TRL_CHECK_CHUNK (64 * KIB) /* bytes under one digest */
#define TRL_CHECK_SPAN_MIN MIB
#define TRL_CHECK_SPAN_MAX (16 * GIB)
#define TRL_CHECK_GRANTS 2

struct trl_check_range {
    uint64_t offset, size;
};

/* ---- Agents --------------------------------------------------------------------------------- */

struct trl_agent {
    const struct trl_options *options;
    trl_node *node;
    struct trl_cli_talk talk;
    int64_t op_timeout_ns;
    bool lost; /* the conversation has broken down */

    /* Of the trial in progress. */
    trl_channel *channel;
    trl_region *region;
    void *plain; /* to free, if the buffer is not from the pool */
    trl_grant *grants[TRL_CHECK_GRANTS];
};

/* Does what a trial's leader asks. Returns the answer, or NULL. */
json_t *trl_agent_handle(struct trl_agent *agent, const char *question, const json_t *request);
/* Two of those requests: checksums of a range, now or as soon as a transfer to it is reported. */
json_t *trl_agent_look(struct trl_agent *agent, const json_t *request,
                       struct trl_check_range range);
json_t *trl_agent_watch(struct trl_agent *agent, const json_t *request,
                        struct trl_check_range range);
void trl_agent_clear(struct trl_agent *agent);
/* Any one changed word changes it. */
json_int_t trl_check_digest(const uint8_t *bytes, uint64_t size);

/* ---- Trials --------------------------------------------------------------------------------- */

enum trl_trial_side {
    TRL_NEAR, /* the leader's */
    TRL_FAR,
    TRL_SIDES
};

enum trl_verdict {
    TRL_PASS,
    TRL_FAIL,
    TRL_SKIP,
    TRL_VERDICTS
};

struct trl_trial_outcome {
    enum trl_verdict verdict;
    char detail[1024];
    json_t *rails; /* each rail's rates, or NULL; whoever takes the outcome releases it */
};

/* A grant on the far buffer. */
struct trl_far_grant {
    struct trl_cli_ticket ticket;
    uint64_t offset;
};

struct trl_trial {
    struct trl_agent *agent;
    uint64_t span;       /* a buffer's size without its guards */
    bool gpu[TRL_SIDES]; /* whether that side uses its --device, or host memory */
    uint64_t seed;       /* the last that was used */
    uint8_t *model[TRL_SIDES];
    struct trl_far_grant grant; /* reads and writes the whole span; it is grant 0 */
    json_t *far_memory;         /* as trl_traffic_describe gives it */
    bool asked;                 /* the far agent owes an answer */
    struct trl_trial_outcome outcome;
};

struct trl_check {
    const char *name;
    const char *claim; /* shown for a pass that has nothing more to say */
    bool plain;        /* host buffers are ordinary memory at an odd address, not from the pool */
    int (*run)(struct trl_trial *trial);
};

/* `trial` has its first three members, and gets its outcome. */
void trl_trial_run(struct trl_trial *trial, const struct trl_check *check);

/* Sends the far agent a request, which this takes over. trl_trial_receive gets the answer. */
int trl_trial_send(struct trl_trial *trial, json_t *request);
json_t *trl_trial_receive(struct trl_trial *trial);
/* Both at once, for either side. `answer` may be NULL. */
int trl_trial_ask(struct trl_trial *trial, enum trl_trial_side side, json_t *request,
                  json_t **answer);

/* A request about a range of the buffer. */
json_t *trl_trial_request(const char *question, struct trl_check_range range);
/* The same with the seed of new bytes for the range, which that side's model gets at once. */
json_t *trl_trial_renewal(struct trl_trial *trial, const char *question, enum trl_trial_side side,
                          struct trl_check_range range);
int trl_trial_fill(struct trl_trial *trial, enum trl_trial_side side, struct trl_check_range range);
/* Gives both buffers new bytes. */
int trl_trial_refresh(struct trl_trial *trial);
/* Compares the digests in an agent's answer with the model. */
int trl_trial_verify(struct trl_trial *trial, enum trl_trial_side side,
                     struct trl_check_range range, const json_t *answer, const char *when);
/* Compares both whole buffers with their models. `when` is as in "after the write". */
int trl_trial_compare(struct trl_trial *trial, const char *when);
/* Revokes the far agent's grant number `slot`, if it has one, and makes a new one. */
int trl_trial_grant(struct trl_trial *trial, int slot, struct trl_check_range range,
                    uint32_t access, struct trl_far_grant *grant);

struct trl_trial_transfer {
    bool read;
    const struct trl_block *blocks;
    size_t count;
    const struct trl_far_grant *grant; /* default: the trial's */
    trl_plan *plan;                    /* made from the blocks, and posted in their place */
    const uint64_t *notify;
    uint32_t flags;
    int64_t timeout_ns; /* default: the agent's op timeout */
};

/* These two return the library's status. An op that outlives its deadline gives TRL_EAGAIN. */
int trl_trial_post(struct trl_trial *trial, const struct trl_trial_transfer *move, trl_op **op);
int trl_trial_finish(struct trl_trial *trial, trl_op *op, struct trl_result *result);
/* Fails unless `status`, which `what` ended with, is the one wanted. */
int trl_trial_expect(int status, int wanted, const char *what);
/* Applies the transfer to the models of both buffers. */
void trl_trial_mirror(struct trl_trial *trial, const struct trl_trial_transfer *move);
/* Runs a transfer, which must end as wanted, and mirrors it if that is success. */
int trl_trial_execute(struct trl_trial *trial, const struct trl_trial_transfer *move, int wanted);

/* The checks of what arrives, and of the promises. */
int trl_check_path(struct trl_trial *trial);
int trl_check_sizes(struct trl_trial *trial);
int trl_check_unaligned(struct trl_trial *trial);
int trl_check_blocks(struct trl_trial *trial);
int trl_check_duplex(struct trl_trial *trial);
int trl_check_messages(struct trl_trial *trial);
int trl_check_checksums(struct trl_trial *trial);

int trl_check_notify(struct trl_trial *trial);
int trl_check_visibility(struct trl_trial *trial);
int trl_check_revoke(struct trl_trial *trial);
int trl_check_deadline(struct trl_trial *trial);
int trl_check_cancel(struct trl_trial *trial);
int trl_check_stale(struct trl_trial *trial);
int trl_check_bounds(struct trl_trial *trial);

/* ---- Rails ---------------------------------------------------------------------------------- */

int trl_check_bandwidth(struct trl_trial *trial);
/* These take an outcome's `rails`. */
void trl_rails_print_rates(const json_t *rails, int indent);
void trl_rails_judge_rates(const json_t *rails, struct trl_report *report);

/* Each rail's counters with the peer, which the other two take. */
json_t *trl_rails_count(trl_node *node, trl_peer *peer);
void trl_rails_print_counts(const json_t *rails, const char *side);
void trl_rails_judge_counts(const json_t *rails, const char *side, struct trl_report *report);
