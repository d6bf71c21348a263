/* SPDX-License-Identifier: Apache-2.0 */
/* The agent: one side's buffer, and the requests on it. The leader checks the results. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "pattern.h"
#include "traffic.h"

#define BOUNCE_SIZE (16 * TRL_CHECK_CHUNK) /* bytes in one copy to or from the device */
#define ODD_START 3
#define QUIET_NS (50 * TRL_MSEC)

static uint8_t bounce[BOUNCE_SIZE];

static uint64_t number(const json_t *request, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(request, key));
}

static json_t *done(int status, const char *doing)
{
    return trl_cli_try(status, doing) ? NULL : json_object();
}

json_int_t trl_check_digest(const uint8_t *bytes, uint64_t size)
{
    uint64_t sum = 0, word, at = 0;
    for (; at + sizeof(word) <= size; at += sizeof(word)) {
        memcpy(&word, bytes + at, sizeof(word));
        sum += trl_pattern_mix(word ^ at << 32 ^ at);
    }
    word = 0;
    memcpy(&word, bytes + at, size - at);
    sum += trl_pattern_mix(word);
    return (json_int_t)sum;
}

void trl_agent_clear(struct trl_agent *agent)
{
    for (size_t i = 0; i < TRL_CHECK_GRANTS; i++) {
        trl_grant_revoke(agent->grants[i]);
        agent->grants[i] = NULL;
    }
    trl_channel_close(agent->channel);
    trl_region_release(agent->region);
    free(agent->plain);
    agent->channel = NULL;
    agent->region = NULL;
    agent->plain = NULL;
}

static json_t *on_open(struct trl_agent *agent, const json_t *request, struct trl_check_range range)
{
    const char *device = number(request, "gpu") ? agent->options->device : "cpu";
    struct trl_region_opts opts = TRL_INIT(trl_region_opts, .device = device);
    int status;
    trl_agent_clear(agent);
    /* A trial that failed may have left notifications behind. */
    while (trl_next_notification(agent->node, bounce, sizeof(bounce), NULL, 0) >= 0)
        continue;
    if (number(request, "plain") && !strcmp(device, "cpu")) {
        agent->plain = trl_cli_alloc(ODD_START + range.size, 1);
        if (!agent->plain)
            return NULL;
        status = trl_region_register(agent->node, (char *)agent->plain + ODD_START, range.size,
                                     &opts, &agent->region);
    } else {
        status = trl_region_alloc(agent->node, range.size, &opts, &agent->region);
    }
    if (status) {
        trl_cli_set_error("cannot get %s on %s: %s", trl_cli_size(range.size).text, device,
                          trl_last_error());
        return NULL;
    }
    status = trl_channel_open(agent->talk.peer, number(request, "channel"), &agent->channel);
    if (trl_cli_try(status, "cannot open a channel"))
        return NULL;
    return trl_traffic_describe(agent->region);
}

static json_t *on_close(struct trl_agent *agent, const json_t *request,
                        struct trl_check_range range)
{
    (void)request, (void)range;
    trl_agent_clear(agent);
    return json_object();
}

static json_t *on_fill(struct trl_agent *agent, const json_t *request, struct trl_check_range range)
{
    int status = TRL_OK;
    for (uint64_t at = 0; !status && at < range.size; at += BOUNCE_SIZE) {
        uint64_t size = trl_cli_min(range.size - at, BOUNCE_SIZE);
        trl_pattern_fill(number(request, "seed"), at, bounce, size);
        status = trl_region_store(agent->region, range.offset + at, bounce, size);
    }
    return done(status, "cannot fill the buffer");
}

/* From the end backwards, since the last bytes of a transfer are the likeliest to be late. */
static json_t *on_digest(struct trl_agent *agent, const json_t *request,
                         struct trl_check_range range)
{
    json_t *digests = json_array();
    int status = TRL_OK;
    (void)request;
    for (uint64_t end = range.size; !status && end;) {
        uint64_t start = (end - 1) / BOUNCE_SIZE * BOUNCE_SIZE;
        status = trl_region_load(agent->region, range.offset + start, bounce, end - start);
        for (uint64_t at; end > start; end = at) {
            at = (end - 1) / TRL_CHECK_CHUNK * TRL_CHECK_CHUNK;
            json_array_append_new(digests,
                                  json_integer(trl_check_digest(bounce + at - start, end - at)));
        }
    }
    if (!trl_cli_try(status, "cannot read the buffer"))
        return json_pack("{s:o}", "digests", digests);
    json_decref(digests);
    return NULL;
}

static json_t *on_grant(struct trl_agent *agent, const json_t *request,
                        struct trl_check_range range)
{
    trl_grant **grant = &agent->grants[number(request, "slot") % TRL_CHECK_GRANTS];
    struct trl_grant_opts opts =
        TRL_INIT(trl_grant_opts, .access = (uint32_t)number(request, "access"),
                 .offset = range.offset, .size = range.size);
    trl_grant_revoke(*grant);
    *grant = NULL;
    if (trl_cli_try(trl_grant_create(agent->region, &opts, grant), "cannot grant the buffer"))
        return NULL;
    return json_pack("{s:o}", "ticket", trl_cli_ticket_to_json(*grant));
}

/* Revokes grant 0 and reuses the range at once. The notification reaches a leader that is busy. */
static json_t *on_reclaim(struct trl_agent *agent, const json_t *request,
                          struct trl_check_range range)
{
    trl_grant_revoke(agent->grants[0]);
    agent->grants[0] = NULL;
    json_t *answer = on_fill(agent, request, range);
    trl_op *op;
    int status = trl_notify(agent->talk.peer, "!", 1, NULL, &op);
    if (!trl_cli_try(status ? status : trl_op_finish(op, NULL), "cannot notify"))
        return answer;
    json_decref(answer);
    return NULL;
}

/* Looks at the range as soon as a notification comes. For an empty range, none is due. */
static json_t *on_notified(struct trl_agent *agent, const json_t *request,
                           struct trl_check_range range)
{
    json_int_t payload = 0;
    int size = trl_next_notification(agent->node, &payload, sizeof(payload), NULL,
                                     range.size ? agent->op_timeout_ns : QUIET_NS);
    if (size < 0)
        return done(size == TRL_EAGAIN ? TRL_OK : size, "cannot take a notification");
    json_t *answer = on_digest(agent, request, range);
    json_object_set_new(answer, "payload", json_integer(payload));
    return answer;
}

/* Lays messages end to end in the range, in the order in which they match. */
static json_t *on_receive(struct trl_agent *agent, const json_t *request,
                          struct trl_check_range range)
{
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = agent->op_timeout_ns);
    char *start = (char *)trl_region_addr(agent->region) + range.offset;
    int status = TRL_OK;
    for (uint64_t i = 0, used = 0; !status && i < number(request, "count"); i++) {
        struct trl_result result = {.struct_size = sizeof(result)};
        trl_op *op;
        status = trl_recv(agent->channel, TRL_ANY_TAG, agent->region, start + used,
                          range.size - used, &opts, &op);
        if (!status)
            status = trl_op_finish(op, &result);
        used += result.size;
    }
    return done(status, "cannot receive");
}

/* A ticket of a node that has since closed, as after a restart. */
static json_t *on_restart(struct trl_agent *agent, const json_t *request,
                          struct trl_check_range range)
{
    struct trl_node_opts opts = TRL_INIT(trl_node_opts, .rails = agent->options->rails);
    struct trl_grant_opts access = TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE);
    trl_node *node = NULL;
    trl_region *region = NULL;
    trl_grant *grant = NULL;
    json_t *answer = NULL;
    (void)request;
    int status = trl_node_open(&opts, &node);
    if (!status)
        status = trl_region_alloc(node, range.size, NULL, &region);
    if (!status)
        status = trl_grant_create(region, &access, &grant);
    if (!trl_cli_try(status, "cannot run a second node"))
        answer = json_pack("{s:o}", "ticket", trl_cli_ticket_to_json(grant));
    trl_grant_revoke(grant);
    trl_region_release(region);
    trl_node_close(node);
    return answer;
}

json_t *trl_agent_handle(struct trl_agent *agent, const char *question, const json_t *request)
{
    static const struct {
        const char *question;
        bool needs_buffer;
        json_t *(*run)(struct trl_agent *agent, const json_t *request,
                       struct trl_check_range range);
    } table[] = {
        {"open", false, on_open},         {"close", false, on_close},
        {"fill", true, on_fill},          {"digest", true, on_digest},
        {"grant", true, on_grant},        {"reclaim", true, on_reclaim},
        {"notified", true, on_notified},  {"receive", true, on_receive},
        {"restart", false, on_restart},   {"look", true, trl_agent_look},
        {"watch", true, trl_agent_watch},
    };
    struct trl_check_range range = {number(request, "offset"), number(request, "size")};
    for (size_t i = 0; i < COUNT(table); i++) {
        uint64_t limit = TRL_CHECK_SPAN_MAX + 2 * TRL_CHECK_GUARD;
        if (strcmp(question, table[i].question) || (table[i].needs_buffer && !agent->channel))
            continue;
        if (table[i].needs_buffer)
            limit = trl_region_size(agent->region);
        if (range.size <= limit && range.offset <= limit - range.size)
            return table[i].run(agent, request, range);
    }
    trl_cli_set_error("it did not expect the request \"%.40s\"; run the same release on both sides",
                      question);
    return NULL;
}
