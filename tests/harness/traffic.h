/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Checked traffic that runs in the background while a case makes trouble. In each round the client
 * writes with a notification, reads, and sends messages of mixed sizes. The case fails if an op
 * fails, a byte is wrong, a message is out of order, or a notification is early, lost or repeated.
 */
#pragma once

#include "data.h"

/* Both sides call it. It takes the node's notifications, and moves `size` bytes each way a
 * round. */
struct traffic *traffic_start(struct side *s, uint64_t size);
/* Waits for a round that begins after the call. Returns the longest round since the last call. */
int64_t traffic_await(struct traffic *traffic);
/* Both sides call it. The server's waits for the client's. */
void traffic_stop(struct traffic *traffic);

/* For a client that has no node yet: opens it, with s->peer a third process that serves traffic. */
struct traffic *bystander_start(struct side *s);
void bystander_stop(struct traffic *traffic);

struct trl_rail_info rail_of(trl_peer *peer, int index);
struct trl_rail_info node_rail(trl_node *node, int index);
/* Of all the peer's rails. */
uint64_t resets_of(trl_node *node, trl_peer *peer);
/* Whether a rail other than shm and tcp is in use. */
bool on_a_nic(const struct side *s);
/* Waits until the rail is active and has carried more of this side's ops. */
void await_rail_in_use(trl_peer *peer, int index);
