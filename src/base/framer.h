/* SPDX-License-Identifier: Apache-2.0 */
/* Length-prefixed packets on a non-blocking stream socket. It holds memory only for the one packet
 * in each direction that the kernel has cut in two. A zeroed framer is ready for use. */
#pragma once

#include "base/util.h"

/* The kernel passes down at most 64 KiB at a time, in whole segments and with their headers. A
 * frame that is any longer makes a second trip through the network stack for its last few bytes. */
#define TRL_FRAME_MAX (60 * TRL_KIB)
#define TRL_FRAME_SCRATCH (4 * TRL_FRAME_MAX)

struct trl_framer {
    char *tx, *rx;
    uint32_t tx_at, tx_end, rx_size;
};

/* Takes head and body whole, as one packet, or gives TRL_EAGAIN while it is backed up. */
int trl_framer_send(struct trl_framer *framer, int fd, const void *head, size_t head_size,
                    const void *body, size_t body_size);
/* While this holds, call trl_framer_flush whenever the socket is writable. */
static inline bool trl_framer_backed_up(const struct trl_framer *framer)
{
    return framer->tx_at < framer->tx_end;
}
/* TRL_OK once nothing is left, else TRL_EAGAIN or the socket's failure. */
int trl_framer_flush(struct trl_framer *framer, int fd);

/* Must not free the framer. */
typedef void trl_frame_fn(void *context, const void *packet, size_t size);
/* Reads once into `scratch`, which has TRL_FRAME_SCRATCH bytes and may serve many framers, and
 * passes on each whole packet. Returns the bytes read (0 if none wait), TRL_EPEERLOST if the other
 * end closed or reset the socket, or another failure. */
int trl_framer_receive(struct trl_framer *framer, int fd, char *scratch, trl_frame_fn *fn,
                       void *context);
void trl_framer_free(struct trl_framer *framer);
