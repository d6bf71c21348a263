/* SPDX-License-Identifier: Apache-2.0 */
/* Two threads that send on one channel. */
#pragma once

#include "harness.h"

/* Both sides call it. In each round, a new thread of the client's sends alone for long enough to
 * get the bias of its node's lock, and a second then joins in. The server checks every message. */
void interrupt_a_sender(struct side *s, trl_channel *channel, unsigned rounds);
