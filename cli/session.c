/* SPDX-License-Identifier: Apache-2.0 */
/* Opens the process's node, and exchanges JSON requests with another command. */
#include "session.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_CAPACITY (16 * KIB)

int trl_cli_try(int status, const char *doing)
{
    return status < 0 ? trl_cli_fail("%s: %s", doing, trl_last_error()) : 0;
}

int trl_session_open(const struct trl_options *options, trl_node **node)
{
    char settings[64 + TRL_CLI_HOST_MAX] = "";
    int used = 0;
    if (options->given & OPTION(TIMEOUT))
        used = snprintf(settings, sizeof(settings), "timeout=%lldms ",
                        (long long)(options->timeout_ns / TRL_MSEC));
    if (options->advertise)
        snprintf(settings + used, sizeof(settings) - (size_t)used, "advertise=%s",
                 options->advertise);
    struct trl_node_opts opts =
        TRL_INIT(trl_node_opts, .listen = options->listen, .settings = settings,
                 .rails = options->rails, .near = options->device);
    return trl_node_open(&opts, node) ? trl_cli_fail("%s", trl_last_error()) : 0;
}

void trl_session_close(trl_node *node)
{
    trl_signals_watch(NULL);
    trl_node_close(node);
}

int trl_session_announce(trl_node *node)
{
    trl_signals_watch(node);
    if (trl_cli_try(trl_node_start(node), "cannot start"))
        return -1;
    puts(trl_node_address(node));
    return trl_cli_flush();
}

int trl_cli_talk_connect(struct trl_cli_talk *talk, trl_node *node, const char *address)
{
    trl_signals_watch(node);
    if (trl_connect(node, address, talk->timeout_ns, &talk->peer))
        return trl_cli_fail("%s (the address is the first line that `tensorrail %s` prints, and "
                            "is new each time it starts)",
                            trl_last_error(), talk->service->command);
    return trl_cli_try(trl_channel_open(talk->peer, TRL_TALK_CHANNEL, &talk->channel),
                       "cannot open a channel");
}

/* A message that is left unread draws a warning. */
static void discard_notice(trl_peer *peer)
{
    trl_channel *channel;
    trl_op *op;
    char text[TRL_NOTICE_MAX];
    if (trl_channel_open(peer, TRL_NOTICE_CHANNEL, &channel))
        return;
    if (!trl_recv(channel, TRL_ANY_TAG, NULL, text, sizeof(text), NULL, &op)) {
        trl_op_cancel(op);
        trl_op_finish(op, NULL);
    }
    trl_channel_close(channel);
}

void trl_cli_talk_close(struct trl_cli_talk *talk)
{
    trl_channel_close(talk->channel);
    if (talk->peer)
        discard_notice(talk->peer);
    trl_peer_release(talk->peer);
}

void trl_cli_talk_leave_notice(trl_peer *peer, const char *text)
{
    trl_channel *channel;
    if (trl_channel_open(peer, TRL_NOTICE_CHANNEL, &channel))
        return;
    trl_send(channel, 0, NULL, text, strlen(text), NULL, NULL);
    trl_channel_close(channel);
}

int trl_cli_talk_send(const struct trl_cli_talk *talk, json_t *message)
{
    char *text = json_dumps(message, JSON_COMPACT);
    json_decref(message);
    if (!text)
        return trl_cli_fail("out of memory for a message");
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = talk->timeout_ns);
    trl_op *op;
    int status = trl_send(talk->channel, 0, NULL, text, strlen(text), &opts, &op);
    if (!status)
        status = trl_op_finish(op, NULL);
    free(text);
    return trl_cli_try(status, "cannot reach the other side");
}

json_t *trl_cli_talk_receive(const struct trl_cli_talk *talk, int64_t timeout_ns)
{
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .timeout_ns = timeout_ns);
    struct trl_result result = TRL_INIT(trl_result, .size = FIRST_CAPACITY);
    json_t *message = NULL;
    int status = TRL_ETOOBIG;
    while (status == TRL_ETOOBIG && result.size <= TRL_TALK_MAX) {
        char *text = trl_cli_alloc(result.size, 1);
        if (!text)
            return NULL;
        trl_op *op;
        status = trl_recv(talk->channel, TRL_ANY_TAG, NULL, text, result.size, &opts, &op);
        if (!status)
            status = trl_op_finish(op, &result);
        if (!status)
            message = json_loadb(text, result.size, 0, NULL);
        free(text);
    }
    if (trl_cli_try(status, "no answer from the other side") || json_is_object(message))
        return message;
    json_decref(message);
    trl_cli_set_error("the other side is not `tensorrail %s`; check the address",
                      talk->service->command);
    return NULL;
}

json_t *trl_cli_talk_unless_refused(json_t *answer)
{
    const char *error = json_string_value(json_object_get(answer, "error"));
    if (!error)
        return answer;
    trl_cli_set_error("the other side reports: %s", error);
    json_decref(answer);
    return NULL;
}

json_t *trl_cli_talk_answer(const struct trl_cli_talk *talk)
{
    return trl_cli_talk_unless_refused(trl_cli_talk_receive(talk, talk->timeout_ns));
}

int trl_cli_talk_request(const struct trl_cli_talk *talk, json_t *request)
{
    json_object_set_new(request, "service", json_string(talk->service->name));
    json_object_set_new(request, "version", json_integer(talk->service->version));
    return trl_cli_talk_send(talk, request);
}

json_t *trl_cli_talk_ask(const struct trl_cli_talk *talk, json_t *request)
{
    return trl_cli_talk_request(talk, request) ? NULL : trl_cli_talk_answer(talk);
}

const char *trl_cli_talk_question(const struct trl_cli_service *service, const json_t *request)
{
    const char *name = json_string_value(json_object_get(request, "service"));
    const char *question = json_string_value(json_object_get(request, "ask"));
    json_int_t version = json_integer_value(json_object_get(request, "version"));
    if (!name || strcmp(name, service->name))
        trl_cli_set_error("this address belongs to `tensorrail %s`", service->command);
    else if (version != service->version)
        trl_cli_set_error("it speaks version %d of the %s exchange, not %lld; run the same "
                          "release on both sides",
                          service->version, service->name, (long long)version);
    else
        return question ? question : "";
    return NULL;
}

json_t *trl_cli_talk_error_answer(void)
{
    return json_pack("{s:o}", "error", trl_json_text(trl_cli_error()));
}

json_t *trl_cli_ticket_to_json(const trl_grant *grant)
{
    uint8_t bytes[TRL_TICKET_MAX];
    char hex[2 * TRL_TICKET_MAX + 1] = "";
    int size = trl_grant_ticket(grant, bytes, sizeof(bytes));
    for (int i = 0; i < size; i++)
        snprintf(hex + 2 * (size_t)i, 3, "%02x", bytes[i]);
    return json_string(hex);
}

int trl_cli_ticket_from_json(const json_t *hex, struct trl_cli_ticket *ticket)
{
    const char *text = json_string_value(hex);
    size_t length = json_string_length(hex);
    ticket->size = length / 2;
    if (!length || length % 2 || ticket->size > TRL_TICKET_MAX ||
        strspn(text, "0123456789abcdef") != length)
        return trl_cli_fail("the other side sent a malformed ticket");
    for (size_t i = 0; i < ticket->size; i++)
        ticket->bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return 0;
}

json_t *trl_json_text(const char *text)
{
    char safe[4096];
    trl_cli_printable(safe, sizeof(safe), text);
    return json_string(safe);
}

void trl_json_field(char *to, size_t capacity, const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    trl_cli_printable(to, capacity, text ? text : "");
}

json_t *trl_json_with(json_t *object, const char *key, uint64_t number)
{
    json_object_set_new(object, key, json_integer((json_int_t)number));
    return object;
}

int trl_json_print(json_t *object)
{
    if (!object)
        return trl_cli_fail("out of memory for the result");
    json_dumpf(object, stdout, JSON_REAL_PRECISION(9));
    json_decref(object);
    putchar('\n');
    return trl_cli_flush();
}

int trl_cli_flush(void)
{
    if (fflush(stdout) || ferror(stdout))
        return trl_cli_fail("cannot write to standard output: %s", strerror(errno));
    return 0;
}
