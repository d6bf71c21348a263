/* SPDX-License-Identifier: Apache-2.0 */
/* A node on the mock rail, and a connected peer that says what the target tells it to. */
#pragma once

#include "fuzz.h"
#include "rma/rma.h"
#include "tag/wire.h"

struct frame {
    struct trl_wire_eager record;
    char bytes[4096];
    size_t size;
};

extern trl_node *node;
extern struct trl_peer *peer;

void open_node(void);
void connect_peer(void);
/* Once the services have closed. */
void lose_peer(void);

void put(struct frame *frame, const void *bytes, size_t size);
void put_word(struct frame *frame, uint64_t word);
void deliver(struct frame *frame, uint64_t channel);
/* For the peer's one grant. */
struct trl_ticket peer_ticket(uint64_t size);
/* Gives the key to that grant, and lets some fragments arrive or fail. */
void serve_reads(uint8_t code);
