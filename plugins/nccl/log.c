/* SPDX-License-Identifier: Apache-2.0 */
/* The plugin's and the library's messages, through NCCL's logger. */
#include <stdarg.h>
#include <stdio.h>

#include "plugin.h"

static _Atomic(nccl_logger *) sink;

void log_at(int level, const char *file, int line, const char *format, ...)
{
    nccl_logger *logger = sink;
    char text[1024];
    if (!logger)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    logger(level, NCCL_TOPIC_INIT | NCCL_TOPIC_NET, file, line, "NET/Tensorrail: %s", text);
}

static void forward(void *user, int level, const char *line)
{
    (void)user;
    log_at(level <= TRL_LOG_WARN ? NCCL_WARN : NCCL_INFO, "libtensorrail", 0, "%s", line);
}

/* Whoever sets TENSORRAIL_LOG wants the library's lines on stderr. */
void log_start(nccl_logger *logger)
{
    if (!atomic_exchange(&sink, logger) && logger && !variable("TENSORRAIL_LOG"))
        trl_set_log(forward, NULL, TRL_LOG_INFO);
}

void log_stop(void)
{
    if (atomic_exchange(&sink, NULL) && !variable("TENSORRAIL_LOG"))
        trl_set_log(NULL, NULL, TRL_LOG_OFF);
}

nccl_result result_of(int status)
{
    switch (status) {
    case TRL_ECONNECT:
    case TRL_EAUTH:
    case TRL_EPROTO:
    case TRL_EPEERLOST:
    case TRL_EDEADLINE:
    case TRL_EREVOKED:
    case TRL_ESTALE:
    case TRL_ECHECKSUM:
        return NCCL_REMOTE_ERROR;
    case TRL_EINVAL:
    case TRL_ERANGE:
        return NCCL_INVALID_ARGUMENT;
    default:
        return NCCL_SYSTEM_ERROR;
    }
}
