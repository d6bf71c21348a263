/* SPDX-License-Identifier: Apache-2.0 */
/* How each rail did: its bandwidth against its link's rate, and its resets and retries. */
#include <stdio.h>
#include <string.h>

#include <tensorrail/observe.h>

#include "check/check.h"
#include "traffic.h"

#define IN_FLIGHT (64 * MIB)
#define DEPTH_MAX 8
#define TIME_PER_MIB (15 * TRL_MSEC)
#define TIME_MAX (2 * TRL_SEC)
#define SLOW_SHARE 0.5 /* of the link's rate */

/* ---- Bandwidth ------------------------------------------------------------------------------ */

/* Moves the whole span over and over, and leaves each rail's Gb/s in `rates`. */
static int stream(struct trl_trial *trial, bool read, struct trl_traffic *traffic, double *rates)
{
    struct trl_block block = {TRL_CHECK_GUARD, 0, trial->span};
    struct trl_trial_transfer move = {read, &block, .count = 1};
    uint64_t depth = trl_cli_min(2 + IN_FLIGHT / trial->span, DEPTH_MAX);
    trl_op *ops[DEPTH_MAX] = {0};
    /* The first transfer fetches the keys, and is not timed. */
    int status = trl_trial_execute(trial, &move, TRL_OK);
    trl_traffic_start(traffic, trial->agent->node, trial->agent->talk.peer);
    int64_t start = trl_cli_now();
    int64_t end = start + (int64_t)trl_cli_min(trial->span / MIB * TIME_PER_MIB, TIME_MAX);
    for (uint64_t i = 0, running = 0; !i || running; i++) {
        trl_op **op = &ops[i % depth];
        int ending = *op ? trl_trial_finish(trial, *op, NULL) : TRL_OK;
        running -= *op != NULL;
        *op = NULL;
        if (!status && !ending && (i < depth || trl_cli_now() < end))
            ending = trl_trial_post(trial, &move, op);
        running += *op != NULL;
        if (!status)
            status = trl_trial_expect(ending, TRL_OK, read ? "a read" : "a write");
    }
    double nanoseconds = (double)(trl_cli_now() - start);
    trl_traffic_update(traffic);
    for (int i = 0; i < traffic->count; i++)
        rates[i] = 8 * (double)traffic->bytes[i] / nanoseconds;
    return status ? -1 : trl_trial_compare(trial, read ? "after reads" : "after writes");
}

int trl_check_bandwidth(struct trl_trial *trial)
{
    struct trl_trial_outcome *outcome = &trial->outcome;
    struct trl_traffic traffic;
    double writes[TRL_RAILS_MAX] = {0}, reads[TRL_RAILS_MAX] = {0}, written = 0, read = 0;
    bool any_slow = false;
    if (stream(trial, false, &traffic, writes) || trl_trial_refresh(trial) ||
        stream(trial, true, &traffic, reads))
        return -1;
    outcome->rails = json_array();
    for (int i = 0; i < traffic.count; i++) {
        double link = traffic.rails[i].speed_mbps / 1e3;
        bool slow = writes[i] < SLOW_SHARE * link || reads[i] < SLOW_SHARE * link;
        if (writes[i] + reads[i] <= 0)
            continue;
        written += writes[i];
        read += reads[i];
        any_slow |= slow;
        json_array_append_new(outcome->rails,
                              json_pack("{s:o, s:f, s:f, s:o, s:b, s:b}", "name",
                                        trl_json_text(traffic.rails[i].name), "write_gbits_per_s",
                                        writes[i], "read_gbits_per_s", reads[i], "link_gbits_per_s",
                                        link > 0 ? json_real(link) : json_null(), "slow", slow,
                                        "staged", traffic.staged != 0));
    }
    snprintf(outcome->detail, sizeof(outcome->detail), "writes at %.1f Gb/s, reads at %.1f%s",
             written, read, any_slow ? ": far below the link's rate" : "");
    return 0;
}

static double real(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

void trl_rails_print_rates(const json_t *rails, int indent)
{
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i);
        double link = real(rail, "link_gbits_per_s");
        char name[64];
        if (link <= 0 && json_array_size(rails) == 1)
            return;
        trl_json_field(name, sizeof(name), rail, "name");
        printf("%*s%s: %.1f and %.1f", indent, "", name, real(rail, "write_gbits_per_s"),
               real(rail, "read_gbits_per_s"));
        if (link > 0)
            printf(" of %g", link);
        puts(json_is_true(json_object_get(rail, "slow")) ? " Gb/s, slow" : " Gb/s");
    }
}

static const char *advice_for(const json_t *rail)
{
    char name[64];
    trl_json_field(name, sizeof(name), rail, "name");
    if (trl_rail_same_kind(name, "tcp"))
        return "a TCP rail ran at under half of its link's rate. Look at the MTU, the free cores "
               "at both ends, and TENSORRAIL_TCP_STREAMS";
    if (json_is_true(json_object_get(rail, "staged")))
        return "a rail that stages its bytes ran at under half of its link's rate. The `path` "
               "check says why it stages";
    if (!trl_rail_same_kind(name, "verbs"))
        return "a rail ran at under half of its link's rate. Look at the peer's link rate, and at "
               "PCIe: the slot's width and speed in `lspci -vv`, and ACS";
    return "a verbs rail ran at under half of its link's rate. Look at the peer's link rate; the "
           "traffic class on RoCE (TENSORRAIL_VERBS_TRAFFIC_CLASS must be the switches' lossless "
           "one); the MTU (`tensorrail info` should show 4096); PCIe (the slot's width and speed "
           "in `lspci -vv`, ACS, and the GPU's distance from the NIC); and the queue pairs (try "
           "TENSORRAIL_VERBS_QPS=4)";
}

void trl_rails_judge_rates(const json_t *rails, struct trl_report *report)
{
    for (size_t i = 0; i < json_array_size(rails); i++)
        if (json_is_true(json_object_get(json_array_get(rails, i), "slow")))
            trl_report_warn(report, advice_for(json_array_get(rails, i)));
}

/* ---- Counters ------------------------------------------------------------------------------- */

static json_t *text_or_null(const char *text)
{
    return *text ? trl_json_text(text) : json_null();
}

json_t *trl_rails_count(trl_node *node, trl_peer *peer)
{
    static const char *const states[] = {"unusable", "standby", "down", "active"};
    json_t *rails = json_array();
    for (int i = 0; peer && i < trl_node_rail_count(node); i++) {
        struct trl_rail_info info = {.struct_size = sizeof(info)};
        struct trl_stats stats = {.struct_size = sizeof(stats)};
        if (trl_peer_rail(peer, i, &info) || trl_peer_stats(peer, i, &stats))
            continue;
        json_t *rail =
            json_pack("{s:o, s:s, s:o, s:o, s:o}", "name", trl_json_text(info.name), "state",
                      states[info.state % COUNT(states)], "reason", text_or_null(info.reason),
                      "fault_reason", text_or_null(stats.fallback_reason), "staging_reason",
                      text_or_null(stats.staging_reason));
        trl_json_with(rail, "ops", stats.ops);
        trl_json_with(rail, "ops_failed", stats.ops_failed);
        trl_json_with(rail, "bytes_sent", stats.bytes_sent);
        trl_json_with(rail, "bytes_received", stats.bytes_received);
        trl_json_with(rail, "bytes_staged", stats.bytes_staged);
        trl_json_with(rail, "resets", info.resets);
        trl_json_with(rail, "failovers", stats.failovers);
        trl_json_with(rail, "fallbacks", stats.fallbacks);
        json_array_append_new(rails, trl_json_with(rail, "retries", stats.retries));
    }
    return rails;
}

static long long whole(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

void trl_rails_print_counts(const json_t *rails, const char *side)
{
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i);
        long long resets = whole(rail, "resets"), faults = whole(rail, "failovers");
        char name[64], state[16], why[512];
        trl_json_field(name, sizeof(name), rail, "name");
        trl_json_field(state, sizeof(state), rail, "state");
        trl_json_field(why, sizeof(why), rail, faults ? "fault_reason" : "reason");
        bool down = !strcmp(state, "down");
        if (!resets && !down && strcmp(state, "active"))
            continue;
        printf("  %-6s%-16s %-8s%6lld%9lld", side, name, state, resets, whole(rail, "retries"));
        if (faults)
            printf("  %lld by a fault: %s", faults, why);
        else if (down)
            printf("  %s", why);
        if (resets > faults)
            printf("%s%lld to stop ops that were cut short", faults || down ? "; " : "  ",
                   resets - faults);
        putchar('\n');
    }
}

void trl_rails_judge_counts(const json_t *rails, const char *side, struct trl_report *report)
{
    for (size_t i = 0; i < json_array_size(rails); i++) {
        const json_t *rail = json_array_get(rails, i);
        long long faults = whole(rail, "failovers");
        char name[64], why[512], text[1024];
        if (!faults)
            continue;
        trl_json_field(name, sizeof(name), rail, "name");
        trl_json_field(why, sizeof(why), rail, "fault_reason");
        snprintf(text, sizeof(text),
                 "%s %s lost its link %lld time%s, which a sound network never does: %s", name,
                 side, faults, faults > 1 ? "s" : "", why);
        trl_report_warn(report, text);
    }
}
