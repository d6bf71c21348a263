/* SPDX-License-Identifier: Apache-2.0 */
/* The plugin's and the library's messages, through NCCL's logger. */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "plugin.h"

static _Atomic(nccl_logger *) sink;
static _Thread_local bool aloud;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned holds;
static void *libraries[2];

void log_use(nccl_logger *logger)
{
    sink = logger;
}

void log_aloud(bool on)
{
    const char *level = variable("NCCL_DEBUG");
    aloud = on && (!level || !strcasecmp(level, "VERSION") || !strcasecmp(level, "NONE"));
}

void log_at(int level, const char *file, int line, const char *format, ...)
{
    nccl_logger *logger = sink;
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    if (aloud && level == NCCL_WARN)
        fprintf(stderr, "NCCL WARN NET/Tensorrail: %s\n", text);
    if (logger)
        logger(level, NCCL_TOPIC_INIT | NCCL_TOPIC_NET, file, line, "NET/Tensorrail: %s", text);
}

static void forward(void *user, int level, const char *line)
{
    (void)user;
    log_at(level <= TRL_LOG_WARN ? NCCL_WARN : NCCL_INFO, "libtensorrail", 0, "%s", line);
}

/* NULL for code that is in the program itself. */
static void *keep_loaded(void *code)
{
    Dl_info info;
    return dladdr(code, &info) ? dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
}

void log_hold(void)
{
    pthread_mutex_lock(&mutex);
    if (!holds++) {
        libraries[0] = keep_loaded((void *)forward);
        libraries[1] = keep_loaded((void *)sink);
        trl_set_default_log(forward, NULL, TRL_LOG_INFO);
    }
    pthread_mutex_unlock(&mutex);
}

/* NCCL is calling, and so still has a reference of its own to each library. */
void log_release(void)
{
    pthread_mutex_lock(&mutex);
    if (!--holds) {
        trl_set_default_log(NULL, NULL, TRL_LOG_WARN); /* the NIXL backend may be loaded too */
        for (size_t i = 0; i < COUNT(libraries); i++)
            if (libraries[i])
                dlclose(libraries[i]);
    }
    pthread_mutex_unlock(&mutex);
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
