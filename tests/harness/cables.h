/* SPDX-License-Identifier: Apache-2.0 */
/* Two hosts, made of two network namespaces and joined by two cables. For cases with
 * own_network. */
#pragma once

#include "harness.h"

#define CABLES 2

enum cut {
    UNPLUGGED, /* the interface goes down, and the kernel knows */
    SILENT,    /* packets vanish, with no error */
    ONE_WAY,   /* only the client's vanish */
    LARGE,     /* only the server's, and only those over 1000 bytes */
};

/* The rail that cables can carry: ofi:tcp if that was asked for, and else tcp. */
const char *socket_rail(const struct side *s);
/*
 * Both sides call it, before they open a node. On both hosts, cable N ends in railN: 10.0.N.1 at
 * the client, and 10.0.N.2 at the server. Nodes then listen on cable 0, and have such a rail on
 * each.
 */
void cables_lay(struct side *s);

/* The same, and then connects them over cables of these rates. The handshake takes cable 0. */
void connect_by_cables(struct side *s, unsigned first_mbit, unsigned second_mbit);

/* The rest is for the client. A rate holds each way, and outlasts a cut. */
void cable_shape(int cable, unsigned mbit_per_s);
void cable_cut(int cable, enum cut cut);
void cable_mend(int cable);
/* What has arrived at this host, as the kernel counts it. */
uint64_t cable_bytes_received(int cable);
