/* SPDX-License-Identifier: Apache-2.0 */
/* What the fault cases share. */
#pragma once

#include "traffic.h"

#define ALL (TRL_READ | TRL_WRITE)

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED 1
#else
#define SANITIZED 0
#endif

/* ---- What this process holds ---------------------------------------------------------------- */

struct census {
    int64_t descriptors, threads;
    int64_t shared_mappings;
    int64_t bytes;     /* heap and page tables, but not the kernel's socket buffers */
    int64_t all_bytes; /* with its share of shared pages, such as those of the pools */
};

/* What a node may add at any time: workers, their streams and staging buffers start on demand. */
#define ON_DEMAND(heap) ((struct census){24, 4, 12, heap, INT64_MAX})
#define TWO_WORKERS "workers=2"

struct census census_take(void);
/* Waits until the process holds no more than `before` plus `allowed`, and reports the growth. */
void expect_growth_within(const char *when, struct census before, struct census allowed);
/* Skips the case if the hard limit is lower. */
void need_descriptors(unsigned count);
/* On every thread, as a container's seccomp profile does. */
void forbid_reading_other_processes(void);

/* ---- Plain sockets on loopback -------------------------------------------------------------- */

/* Every connection begins with a greeting. A dialler's handshake is two, and has purpose 0. */
#define GREETING_SIZE ((size_t)64)
#define HANDSHAKE_SIZE (2 * GREETING_SIZE)
#define VERSION_AT 4
#define PURPOSE_AT 6

/* The port in "127.0.0.1:PORT/TOKEN". */
uint16_t port_of(const char *address);
int socket_dial(uint16_t port);
#define LISTEN_MAX 32
/* Binds a free port, for nodes to listen on in turn, and returns the socket that holds it. */
int reserve_port(char listen[LISTEN_MAX]);
/* False if the other end has gone. */
bool socket_send(int fd, const void *data, size_t size);

/* ---- A relay between a dialler and a node, on threads of this process ----------------------- */

/* The plain TCP rail dials where the handshake went, so all of its sockets pass through. */
struct relay *relay_start(const char *address);
const char *relay_address(const struct relay *relay);
/* Flips a bit in the last of these 8 bytes, the next time that they pass, either way. */
void relay_flip_after(struct relay *relay, const void *bytes);
/* Flips a bit in byte `offset` of the next connection, in each direction. */
void relay_flip_at(struct relay *relay, size_t offset);
unsigned relay_flips(const struct relay *relay);

/* Connections are numbered from 0, in the order made. */
unsigned relay_connections(const struct relay *relay);
/* The first bytes that the dialler has sent on one. */
size_t relay_recording(const struct relay *relay, unsigned connection, const uint8_t **bytes);
/* Closes one at both ends. False if it was closed already. */
bool relay_sever(struct relay *relay, unsigned connection);
/* Drops all that it carries from now on. */
void relay_mute(struct relay *relay, unsigned connection);
/* Refuses new connections from now on. */
void relay_refuse(struct relay *relay);
/* Both sides call it: s->peer becomes a TCP connection through a relay, which the client gets. */
struct relay *connect_by_relay(struct side *s);
/* The same with this side's own rails, which may go past the relay. */
struct relay *shake_hands_by_relay(struct side *s);
