/* SPDX-License-Identifier: Apache-2.0 */
/* A listening port. It reads each caller's greeting and passes the socket to whoever serves that
 * purpose. Callers that have not greeted are bounded in number and in time. */
#pragma once

#include "base/loop.h"
#include "base/net.h"

#define TRL_WIRE_MAGIC UINT32_C(0x4c525489) /* "\x89TRL" */
#define TRL_WIRE_VERSION 3

enum trl_purpose {
    TRL_PURPOSE_HANDSHAKE,
    TRL_PURPOSE_TCP_RAIL,
    TRL_PURPOSES
};

/* The first bytes on every connection. Its size and first two fields hold in every version. */
struct trl_greeting {
    uint32_t magic;
    uint16_t version;
    uint16_t purpose;
    uint8_t body[56];
};

static inline struct trl_greeting trl_greeting_for(enum trl_purpose purpose)
{
    return (struct trl_greeting){TRL_WIRE_MAGIC, TRL_WIRE_VERSION, (uint16_t)purpose, {0}};
}

struct trl_listener;
/* Runs from the loop, and owns `fd`. Nothing past the greeting has been read. */
typedef void trl_caller_fn(void *context, int fd, const struct trl_greeting *greeting);

int trl_listener_open(struct trl_loop *loop, struct trl_endpoint *endpoint,
                      struct trl_listener **out);
/* Where it is bound, which may be a wildcard. */
void trl_listener_address(const struct trl_listener *listener, struct trl_endpoint *endpoint);
/* NULL turns such callers away. */
void trl_listener_serve(struct trl_listener *listener, enum trl_purpose purpose, trl_caller_fn *fn,
                        void *context);
/* Gives up the port and its waiting callers, and keeps the handle. */
void trl_listener_hang_up(struct trl_listener *listener);
void trl_listener_close(struct trl_listener *listener);
