/* SPDX-License-Identifier: Apache-2.0 */
#include "rail/tcp/splice.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"

/* The most that an ordinary user may ask for by default. */
#define PIPE_SIZE ((int)TRL_MIB)

void trl_tcp_pipe_close(struct trl_tcp_pipe *pipe)
{
    if (pipe->state == TRL_PIPE_OPEN) {
        close(pipe->out);
        close(pipe->in);
        if (pipe->drain >= 0)
            close(pipe->drain);
    }
    pipe->state = TRL_PIPE_REFUSED;
}

static void give_up(struct trl_tcp_pipe *pipe)
{
    trl_log(TRL_LOG_INFO, "tcp: a worker has no pipe (%s), and copies what it sends",
            strerror(errno));
    trl_tcp_pipe_close(pipe);
}

static void open_pipe(struct trl_tcp_pipe *pipe)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK)) {
        give_up(pipe);
        return;
    }
    *pipe = (struct trl_tcp_pipe){TRL_PIPE_OPEN, ends[0], ends[1],
                                  open("/dev/null", O_WRONLY | O_CLOEXEC)};
    if (pipe->drain < 0 || fcntl(pipe->in, F_SETPIPE_SZ, PIPE_SIZE) < 0)
        give_up(pipe);
}

int64_t trl_tcp_splice(struct trl_tcp_pipe *pipe, int fd, const struct iovec *iov, unsigned count)
{
    if (pipe->state == TRL_PIPE_CLOSED)
        open_pipe(pipe);
    if (pipe->state != TRL_PIPE_OPEN)
        return 0;
    ssize_t held = vmsplice(pipe->in, iov, count, SPLICE_F_NONBLOCK);
    /* A device's mapping has no pages to lend, and a copy finds out if there is no memory at all.
     */
    if (held < 0 && errno != EFAULT)
        give_up(pipe);
    if (held <= 0)
        return 0;
    ssize_t sent = splice(pipe->out, NULL, fd, NULL, (size_t)held, SPLICE_F_NONBLOCK);
    int error = errno;
    /* What the socket had no room for is offered again later, so lanes can share the pipe. */
    ssize_t left = sent > 0 ? held - sent : held;
    if (left && splice(pipe->out, NULL, pipe->drain, NULL, (size_t)left, 0) != left)
        give_up(pipe);
    errno = error;
    return sent;
}
