/* SPDX-License-Identifier: Apache-2.0 */
/* The list of checks, the turns that the two sides take to lead them, and the table. */
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "check/check.h"
#include "partner.h"
#include "traffic.h"

#define DEFAULT_SPAN (16 * MIB)
#define DETAIL_COLUMN 35

static const struct trl_cli_service service = {"check", "check --listen", 2};

static const struct trl_check checks[] = {
    {"path", "", false, trl_check_path},
    {"bandwidth", "", false, trl_check_bandwidth},
    {"sizes", "writes and reads from 0 bytes up", false, trl_check_sizes},
    {"unaligned", "odd addresses and lengths", true, trl_check_unaligned},
    {"blocks", "shuffled lists and plans", false, trl_check_blocks},
    {"duplex", "writes and reads in flight together", false, trl_check_duplex},
    {"messages", "small and large, in order", true, trl_check_messages},
    {"checksums", "both ends agree on good bytes", false, trl_check_checksums},
    {"notify", "once each, and after the bytes", false, trl_check_notify},
    {"visibility", "", false, trl_check_visibility},
    {"revoke", "nothing lands afterwards; other grants go on", false, trl_check_revoke},
    {"deadline", "ops end on time, and let go of their memory", false, trl_check_deadline},
    {"cancel", "ops let go of their memory; others go on", true, trl_check_cancel},
    {"stale", "a closed node's ticket is refused", false, trl_check_stale},
    {"bounds", "nothing moves outside a region or grant", false, trl_check_bounds},
};

static const char *const verdicts[TRL_VERDICTS] = {"pass", "fail", "skip"};

/* ---- Either side ---------------------------------------------------------------------------- */

/* An agent may use a whole op timeout before it answers. */
static void set_op_timeout(struct trl_agent *agent, int64_t op_timeout_ns)
{
    bool sane = op_timeout_ns > 0 && op_timeout_ns <= INT64_MAX / 8;
    agent->op_timeout_ns = sane ? op_timeout_ns : agent->options->timeout_ns;
    agent->talk.timeout_ns = 2 * agent->op_timeout_ns;
}

/* Why this side checks only host memory, or "". */
static const char *why_no_gpu(const struct trl_options *options)
{
    if (strcmp(options->device, "cpu"))
        return "";
    int count = trl_device_count();
    if (count < 0)
        return trl_last_error();
    return count ? "give --device cuda:N" : "the driver reports no GPU";
}

static int reply(struct trl_agent *agent, json_t *answer)
{
    return trl_cli_talk_send(&agent->talk, answer ? answer : trl_cli_talk_error_answer());
}

/* ---- The listener --------------------------------------------------------------------------- */

static json_t *lead(struct trl_agent *agent, json_t *request)
{
    const char *name = "";
    json_int_t span = 0;
    int near = 0, far = 0;
    json_unpack(request, "{s:s, s:I, s:b, s:b}", "check", &name, "span", &span, "near", &near,
                "far", &far);
    struct trl_trial trial = {agent, (uint64_t)span, .gpu = {near, far}};
    bool sane = trial.span >= TRL_CHECK_SPAN_MIN && trial.span <= TRL_CHECK_SPAN_MAX;
    for (size_t i = 0; sane && i < COUNT(checks); i++) {
        if (strcmp(name, checks[i].name))
            continue;
        trl_trial_run(&trial, &checks[i]);
        return json_pack("{s:s, s:o, s:o*}", "verdict", verdicts[trial.outcome.verdict], "detail",
                         trl_json_text(trial.outcome.detail), "rails", trial.outcome.rails);
    }
    trl_cli_set_error("it does not know this check; run the same release on both sides");
    return NULL;
}

static json_t *answer(struct trl_agent *agent, json_t *request)
{
    const char *question = trl_cli_talk_question(&service, request);
    if (!question)
        return NULL;
    if (!strcmp(question, "lead"))
        return lead(agent, request);
    if (!strcmp(question, "describe"))
        return trl_report_describe(agent->options, agent->node, agent->talk.peer);
    if (strcmp(question, "hello"))
        return trl_agent_handle(agent, question, request);
    set_op_timeout(agent, json_integer_value(json_object_get(request, "patience_ns")));
    return json_pack("{s:s, s:o}", "device", agent->options->device, "no_gpu",
                     trl_json_text(why_no_gpu(agent->options)));
}

static void serve_client(const struct trl_options *options, trl_node *node, trl_peer *peer)
{
    struct trl_agent agent = {options, node, .talk = {&service, .peer = peer}};
    trl_report_next_client();
    set_op_timeout(&agent, options->timeout_ns);
    agent.lost = trl_channel_open(peer, TRL_TALK_CHANNEL, &agent.talk.channel) != TRL_OK;
    while (!agent.lost) {
        json_t *request = trl_cli_talk_receive(&agent.talk, TRL_FOREVER);
        if (!request || reply(&agent, answer(&agent, request)))
            agent.lost = true;
        json_decref(request);
    }
    trl_peer_disconnect(peer);
    trl_agent_clear(&agent);
    trl_cli_talk_close(&agent.talk);
}

/* ---- The client ----------------------------------------------------------------------------- */

struct client {
    struct trl_agent agent;
    uint64_t span;
    char peer_device[32], peer_no_gpu[512];
    bool gpu[TRL_SIDES]; /* the pairing in progress */
    unsigned totals[TRL_VERDICTS];
    struct trl_report report;
};

static struct trl_trial_outcome outcome_of(enum trl_verdict verdict, const char *detail)
{
    struct trl_trial_outcome outcome = {.verdict = verdict};
    trl_cli_printable(outcome.detail, sizeof(outcome.detail), detail);
    return outcome;
}

static struct trl_trial_outcome read_verdict(json_t *message)
{
    struct trl_trial_outcome outcome = {.verdict = TRL_FAIL};
    char verdict[16];
    trl_json_field(verdict, sizeof(verdict), message, "verdict");
    trl_json_field(outcome.detail, sizeof(outcome.detail), message, "detail");
    for (int i = 0; i < TRL_VERDICTS; i++)
        if (!strcmp(verdict, verdicts[i]))
            outcome.verdict = i;
    outcome.rails = json_incref(json_object_get(message, "rails"));
    json_decref(message);
    return outcome;
}

/* Has the listener lead the check, and obeys it until its verdict comes. */
static struct trl_trial_outcome follow(struct client *client, const struct trl_check *check)
{
    struct trl_agent *agent = &client->agent;
    json_t *request = json_pack("{s:s, s:s, s:I, s:b, s:b}", "ask", "lead", "check", check->name,
                                "span", (json_int_t)client->span, "near", client->gpu[TRL_FAR],
                                "far", client->gpu[TRL_NEAR]);
    for (int status = trl_cli_talk_request(&agent->talk, request); !status; json_decref(request)) {
        request = trl_cli_talk_unless_refused(
            trl_cli_talk_receive(&agent->talk, 2 * agent->talk.timeout_ns));
        if (json_object_get(request, "verdict"))
            return read_verdict(request);
        const char *question = request ? trl_cli_talk_question(&service, request) : NULL;
        status = question ? reply(agent, trl_agent_handle(agent, question, request)) : -1;
    }
    agent->lost = true;
    return outcome_of(TRL_FAIL, trl_cli_error());
}

static const char *device_of(const struct client *client, enum trl_trial_side side)
{
    if (!client->gpu[side])
        return "cpu";
    return side == TRL_NEAR ? client->agent.options->device : client->peer_device;
}

static bool prints_json(const struct client *client)
{
    return client->agent.options->given & OPTION(JSON);
}

static int print_row(const char *name, const struct trl_trial_outcome *outcomes)
{
    const struct trl_trial_outcome *ours = &outcomes[TRL_NEAR], *theirs = &outcomes[TRL_FAR];
    printf("  %-11s%-11s%-11s%s\n", name, verdicts[ours->verdict], verdicts[theirs->verdict],
           ours->detail);
    trl_rails_print_rates(ours->rails, DETAIL_COLUMN + 2);
    if (strcmp(ours->detail, theirs->detail) || theirs->rails)
        printf("%*sfrom peer: %s\n", DETAIL_COLUMN, "", theirs->detail);
    trl_rails_print_rates(theirs->rails, DETAIL_COLUMN + 2);
    return trl_cli_flush();
}

static int record(struct client *client, const char *name, const struct trl_trial_outcome *outcomes)
{
    if (trl_signals_caught())
        return -1;
    for (int side = TRL_NEAR; side < TRL_SIDES; side++) {
        const struct trl_trial_outcome *outcome = &outcomes[side];
        json_t *row = json_pack(
            "{s:s, s:s, s:s, s:s, s:s, s:o, s:O*}", "check", name, "device",
            device_of(client, TRL_NEAR), "peer_device", device_of(client, TRL_FAR), "initiator",
            side == TRL_NEAR ? "here" : "peer", "result", verdicts[outcome->verdict], "detail",
            trl_json_text(outcome->detail), "rails", outcome->rails);
        client->totals[outcome->verdict]++;
        trl_rails_judge_rates(outcome->rails, &client->report);
        if (json_array_append_new(client->report.rows, row))
            return trl_cli_fail("out of memory for the result");
        if (prints_json(client) && trl_json_print(json_incref(row)))
            return -1;
    }
    return prints_json(client) ? 0 : print_row(name, outcomes);
}

static bool matches(const char *glob, const char *name)
{
    return !fnmatch(glob, name, 0);
}

static bool is_chosen(const struct trl_options *options, const char *name)
{
    for (size_t i = 0; i < options->glob_count; i++)
        if (matches(options->globs[i], name))
            return true;
    return !options->glob_count;
}

static int run_check(struct client *client, const struct trl_check *check)
{
    struct trl_agent *agent = &client->agent;
    struct trl_trial_outcome outcomes[TRL_SIDES];
    outcomes[TRL_NEAR] = outcomes[TRL_FAR] = outcome_of(TRL_SKIP, "the other side was lost");
    if (!agent->lost) {
        struct trl_trial trial = {agent, client->span,
                                  .gpu = {client->gpu[TRL_NEAR], client->gpu[TRL_FAR]}};
        trl_trial_run(&trial, check);
        outcomes[TRL_NEAR] = trial.outcome;
    }
    if (!agent->lost)
        outcomes[TRL_FAR] = follow(client, check);
    int status = record(client, check->name, outcomes);
    json_decref(outcomes[TRL_NEAR].rails);
    json_decref(outcomes[TRL_FAR].rails);
    return status;
}

static int run_pairing(struct client *client)
{
    if (!prints_json(client))
        printf("%s here, %s at the peer\n  %-11s%-11s%s\n", device_of(client, TRL_NEAR),
               device_of(client, TRL_FAR), "check", "from here", "from peer");
    for (size_t i = 0; i < COUNT(checks); i++)
        if (is_chosen(client->agent.options, checks[i].name) && run_check(client, &checks[i]))
            return -1;
    return 0;
}

static int report_missing_gpus(struct client *client)
{
    const char *reasons[TRL_SIDES] = {why_no_gpu(client->agent.options), client->peer_no_gpu};
    struct trl_trial_outcome outcomes[TRL_SIDES];
    for (int side = TRL_NEAR; side < TRL_SIDES; side++)
        outcomes[side] = outcome_of(TRL_SKIP, reasons[side]);
    if (*reasons[TRL_NEAR] && *reasons[TRL_FAR])
        return record(client, "gpu", outcomes);
    return 0;
}

/* If the peer does not answer, the report keeps what it last said. */
static void describe_peer(struct client *client)
{
    struct trl_agent *agent = &client->agent;
    json_t *end =
        agent->lost ? NULL : trl_cli_talk_ask(&agent->talk, json_pack("{s:s}", "ask", "describe"));
    agent->lost = !end;
    if (!end)
        return;
    json_decref(client->report.peer);
    client->report.peer = end;
}

static int summarise(struct client *client)
{
    const unsigned *totals = client->totals;
    struct trl_agent *agent = &client->agent;
    struct trl_report *report = &client->report;
    describe_peer(client);
    json_t *ours = trl_rails_count(agent->node, agent->talk.peer);
    const json_t *theirs = agent->lost ? NULL : json_object_get(report->peer, "counters");
    trl_rails_judge_counts(ours, "here", report);
    trl_rails_judge_counts(theirs, "at the peer", report);
    if (!prints_json(client)) {
        struct trl_traffic traffic;
        printf("\n  %-6s%-16s %-8s%6s%9s\n", "side", "rail", "state", "resets", "retries");
        trl_rails_print_counts(ours, "here");
        trl_rails_print_counts(theirs, "peer");
        printf("\n%u passed, %u failed, %u skipped\n", totals[TRL_PASS], totals[TRL_FAIL],
               totals[TRL_SKIP]);
        trl_traffic_total(&traffic, agent->node, agent->talk.peer);
        trl_traffic_print_fallbacks(&traffic);
    }
    json_decref(ours);
    if (trl_cli_flush())
        return -1;
    for (size_t i = 0; i < json_array_size(report->warnings); i++)
        trl_cli_note("warning: %s", json_string_value(json_array_get(report->warnings, i)));
    if (totals[TRL_FAIL])
        return trl_cli_fail("%u check%s failed", totals[TRL_FAIL], totals[TRL_FAIL] > 1 ? "s" : "");
    return client->agent.lost ? trl_cli_fail("the other side was lost") : 0;
}

static int check_all(struct client *client, const char *address)
{
    struct trl_agent *agent = &client->agent;
    if (trl_cli_talk_connect(&agent->talk, agent->node, address))
        return -1;
    json_t *hello =
        trl_cli_talk_ask(&agent->talk, json_pack("{s:s, s:I}", "ask", "hello", "patience_ns",
                                                 (json_int_t)agent->op_timeout_ns));
    if (!hello)
        return -1;
    trl_json_field(client->peer_device, sizeof(client->peer_device), hello, "device");
    trl_json_field(client->peer_no_gpu, sizeof(client->peer_no_gpu), hello, "no_gpu");
    json_decref(hello);
    describe_peer(client);
    if (agent->lost)
        return -1;
    int near_kinds = strcmp(agent->options->device, "cpu") ? 2 : 1;
    int far_kinds = strcmp(client->peer_device, "cpu") ? 2 : 1;
    for (int i = 0; i < near_kinds * far_kinds; i++) {
        client->gpu[TRL_NEAR] = i / far_kinds;
        client->gpu[TRL_FAR] = i % far_kinds;
        if (i && !prints_json(client))
            putchar('\n');
        if (run_pairing(client))
            return -1;
    }
    return report_missing_gpus(client) ? -1 : summarise(client);
}

static int check_options(const struct trl_options *options, uint64_t span)
{
    if (span < TRL_CHECK_SPAN_MIN || span > TRL_CHECK_SPAN_MAX)
        return trl_cli_misuse("--size must be from %s to %s", trl_cli_size(TRL_CHECK_SPAN_MIN).text,
                              trl_cli_size(TRL_CHECK_SPAN_MAX).text);
    for (size_t i = 0; i < options->glob_count; i++) {
        char names[256] = "";
        size_t found = 0;
        for (size_t j = 0, used = 0; j < COUNT(checks); j++) {
            found += matches(options->globs[i], checks[j].name);
            used += (size_t)snprintf(names + used, sizeof(names) - used, " %s", checks[j].name);
        }
        if (!found)
            return trl_cli_misuse("--only '%s' matches none of the checks:%s", options->globs[i],
                                  names);
    }
    return 0;
}

static int run(const struct trl_options *options)
{
    struct client client = {.agent = {options, .talk.service = &service},
                            .span = options->given & OPTION(SIZE) ? options->size : DEFAULT_SPAN};
    struct trl_agent *agent = &client.agent;
    struct trl_partner partner = {0};
    int status = check_options(options, client.span);
    if (status)
        return status;
    trl_report_keep_log();
    if (options->listen)
        return trl_partner_listen(options, serve_client);
    set_op_timeout(agent, options->timeout_ns);
    if (trl_report_open(&client.report, options))
        return -1;
    status = trl_session_open(options, &agent->node);
    if (!status && !options->operand)
        status = trl_partner_start(&partner, "check", options);
    if (!status)
        status = check_all(&client, options->operand ? options->operand : partner.address);
    if (options->report)
        client.report.here = trl_report_describe(options, agent->node, agent->talk.peer);
    trl_agent_clear(agent);
    trl_cli_talk_close(&agent->talk);
    trl_session_close(agent->node);
    return trl_report_close(&client.report, options, trl_partner_stop(&partner, status));
}

const struct trl_command trl_check_command = {
    .name = "check",
    .summary = "test data integrity and the promises on your own rails and GPUs",
    .operand = "ADDRESS",
    .operand_optional = true,
    .takes_address = true,
    .options = OPTION(LISTEN) | OPTION(ADVERTISE) | OPTION(DEVICE) | OPTION(RAILS) | OPTION(SIZE) |
               OPTION(ONLY) | OPTION(TIMEOUT) | OPTION(JSON) | OPTION(REPORT),
    .help = "Usage: tensorrail check [ADDRESS | - | --listen HOST:PORT] [OPTION]...\n"
            "Tests that bytes arrive intact and that the promises hold, with each side in turn\n"
            "posting the ops, and reports each rail's bandwidth and resets. Run it first on a new\n"
            "cluster. With no address, it starts its own second process.\n\n"
            "  --listen HOST:PORT  print an address, and be the other side until interrupted\n"
            "  --advertise HOST    what the address names, if others know this host by that\n"
            "  --device D          check cuda:N or emulated memory as well as the host's\n"
            "  --rails LIST        auto, or some of shm, tcp[:NIC], verbs[:NIC], ofi[:PROVIDER]\n"
            "  --size N            the largest transfer, from 1M to 16G; default 16M\n"
            "  --only GLOB         only the checks whose names match; may be repeated\n"
            "  --timeout S         the deadline of each op; default 30\n"
            "  --json              print one JSON object for each result\n"
            "  --report FILE       write a JSON report of both sides, with no secret, for a bug\n",
    .run = run,
};
