/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Sending pages by reference, through a pipe. The kernel reads them until the peer has them, even
 * after the socket has closed, so this suits only bytes whose success the peer must confirm.
 */
#pragma once

#include <sys/uio.h>

#include "base/util.h"

/* A zeroed one opens on first use. The pipe is empty between calls. */
struct trl_tcp_pipe {
    enum {
        TRL_PIPE_CLOSED,
        TRL_PIPE_OPEN,
        TRL_PIPE_REFUSED
    } state;
    int out, in, drain;
};

/* As writev on a socket that does not block, or 0 if the bytes must be copied instead. It may raise
 * SIGPIPE, which the thread must have blocked. */
int64_t trl_tcp_splice(struct trl_tcp_pipe *pipe, int fd, const struct iovec *iov, unsigned count);
void trl_tcp_pipe_close(struct trl_tcp_pipe *pipe);
