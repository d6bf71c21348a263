/* SPDX-License-Identifier: Apache-2.0 */
/* Making a peer's control link: dialling, proving the credential, and then carrying packets. */
#pragma once

#include "node/node.h"

#define TRL_NONCE_SIZE 16
#define TRL_DIAL_ENDPOINTS 8

/* What it takes to dial a peer, or to recognise it when it dials again. */
struct trl_dialling {
    uint8_t id[TRL_NONCE_SIZE]; /* names the connection when it is dialled again */
    struct trl_credential credential;
    struct trl_task_name task; /* that must answer, if any */
    struct trl_endpoint endpoints[TRL_DIAL_ENDPOINTS];
    int endpoint_count, endpoint_at;
    struct trl_handshake *attempt;
    int64_t redialled_at;
    unsigned redials;
};

/* dial.c. On success the node has been entered. */
int trl_dial(struct trl_node *node, const char *address, struct trl_task_name task, int64_t timeout,
             struct trl_peer **out);
int trl_dial_and_wait(struct trl_node *node, const char *address, struct trl_task_name task,
                      int64_t timeout, struct trl_peer **out);
bool trl_dial_has_ended(const void *peer);

/* handshake.c */
int trl_credential_make(struct trl_credential *credential, bool secret, const char *text);
/* If the first attempt fails, so does the peer. */
void trl_handshake_dial(struct trl_peer *peer);
void trl_handshake_redial(struct trl_peer *peer);
void trl_handshake_part(struct trl_peer *peer);
void trl_handshake_answer(void *context, int fd, const struct trl_greeting *greeting);
/* The same for a rail's port, which takes no new peer. */
trl_caller_fn trl_handshake_answer_again;
void trl_handshake_drop_callers(struct trl_node *node);

/* control.c. Takes over the socket, even if it fails. */
int trl_control_attach(struct trl_peer *peer, int fd);
