/* SPDX-License-Identifier: Apache-2.0 */
/* A pull's connection to its server, and its hold on one version of the model. */
#pragma once

#include <tensorrail/model.h>

#include "session.h"

struct trl_server {
    trl_node *node;
    trl_peer *peer;
    trl_models *models;
    trl_pull *pull;
    int64_t timeout_ns;
    bool silent;  /* a read failed because it died or timed out */
    bool refused; /* it says that the bytes that were read may be wrong */
};

/* Opens the node, and dials until the server answers or the timeout passes. Close the server
 * whether or not this succeeds. */
int trl_server_connect(struct trl_server *server, const struct trl_options *options);
void trl_server_close(struct trl_server *server);
/* Takes hold of the latest version, or waits for the first. `name` may be NULL. */
int trl_server_open(struct trl_server *server, const char *name);
/* Succeeds if everything that has been read came from the model as it was offered. */
int trl_server_confirm(struct trl_server *server);
/* Sets the message for a read of `what` that has just failed with this status. */
void trl_server_read_failed(struct trl_server *server, int status, const char *what);
/* Once the reads have ended, adds the cause if the server knows it. */
void trl_server_seek_cause(struct trl_server *server);
