/* SPDX-License-Identifier: Apache-2.0 */
/* The verbs rail on the software NIC. CMakeLists.txt gives each group of cases its NICs. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#include "softnic.h"
#include "traffic.h"

#define SIZE (4 * MIB)
#define ALL_ACCESS (&TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE))

enum host {
    CLIENT_HOST,
    SERVER_HOST,
    OTHER_HOST
};

/* Both sides call it. The client runs the command, while the server waits. */
#define steer(s, ...) (meet(), (s)->client ? (void)softnic(__VA_ARGS__) : (void)0, meet())
/* Both sides call it: restores the fabric, and puts each side on its host. */
void start(struct side *s);
/* Both sides call it: new nodes, connected on all their RDMA rails. */
void join(struct side *s, const char *rails, const char *settings);
/* Both sides call it: the client sends a message of SIZE bytes, which is checked. */
void pass_message(struct side *s);

void await_active(trl_peer *peer, int index);
/* Starts to connect. The peer is released when the case ends. */
trl_peer *dial(trl_node *node, const char *address, int64_t timeout);
