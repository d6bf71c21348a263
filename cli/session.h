/* SPDX-License-Identifier: Apache-2.0 */
/* The process's one node, the signals that stop it, and its conversation with another command. */
#pragma once

#include <jansson.h>

#include <tensorrail/tensorrail.h>

#include "command.h"

/* Passes a library call's status on: 0, or -1 with the message "`doing`: its reason". */
int trl_cli_try(int status, const char *doing);

/* From here on, SIGINT, SIGTERM and SIGHUP stop the watched node, so that every wait ends and the
 * command unwinds. With no node watched, they end the process as usual. */
int trl_signals_start(void);
void trl_signals_watch(trl_node *node);
/* The signal that came, or 0. */
int trl_signals_caught(void);
/* Sleeps, and fails if it comes. */
int trl_signals_sleep(int milliseconds);
/* Ends the process as that signal would have. */
_Noreturn void trl_signals_die(int number);

int trl_session_open(const struct trl_options *options, trl_node **node);
void trl_session_close(trl_node *node);
/* Starts the node and prints its address. */
int trl_session_announce(trl_node *node);

/* Commands talk in JSON objects, one a message, on this channel. */
#define TRL_TALK_CHANNEL 0
/* On this one, a listener tells each client what it is, in case the client wants a model. */
#define TRL_NOTICE_CHANNEL 1000
#define TRL_NOTICE_MAX 256
#define TRL_TALK_MAX (16 * MIB)

struct trl_cli_service {
    const char *name;
    const char *command; /* the one that offers it */
    int version;
};

struct trl_cli_talk {
    const struct trl_cli_service *service;
    trl_peer *peer;
    trl_channel *channel;
    int64_t timeout_ns; /* 0 is the node's default */
};

int trl_cli_talk_connect(struct trl_cli_talk *talk, trl_node *node, const char *address);
void trl_cli_talk_close(struct trl_cli_talk *talk);
/* Leaves a short message for a client that may have come to the wrong command. It never waits. */
void trl_cli_talk_leave_notice(trl_peer *peer, const char *text);
/* These take over `message` and `request`, which may be NULL after a failed json_pack. */
int trl_cli_talk_send(const struct trl_cli_talk *talk, json_t *message);
/* Stamps the request with the service, and sends it. */
int trl_cli_talk_request(const struct trl_cli_talk *talk, json_t *request);
/* The same, and returns the answer unless that is an error. */
json_t *trl_cli_talk_ask(const struct trl_cli_talk *talk, json_t *request);
json_t *trl_cli_talk_answer(const struct trl_cli_talk *talk);
json_t *trl_cli_talk_receive(const struct trl_cli_talk *talk, int64_t timeout_ns);
/* Passes an answer on, or takes over one that is an error and sets the message. */
json_t *trl_cli_talk_unless_refused(json_t *answer);

/* What a request asks for, or NULL if it is meant for another service or version. */
const char *trl_cli_talk_question(const struct trl_cli_service *service, const json_t *request);
/* The answer that reports trl_cli_error(). */
json_t *trl_cli_talk_error_answer(void);

struct trl_cli_ticket {
    uint8_t bytes[TRL_TICKET_MAX];
    size_t size;
};

json_t *trl_cli_ticket_to_json(const trl_grant *grant);
int trl_cli_ticket_from_json(const json_t *hex, struct trl_cli_ticket *ticket);

/* A JSON string of any text, made printable. */
json_t *trl_json_text(const char *text);
/* Copies a string member, made printable, or "" if there is none. */
void trl_json_field(char *to, size_t capacity, const json_t *object, const char *key);
/* Adds a number to the object, which may be NULL, and returns the object. */
json_t *trl_json_with(json_t *object, const char *key, uint64_t number);
/* Prints one line on stdout, and takes over `object`. */
int trl_json_print(json_t *object);
int trl_cli_flush(void);
