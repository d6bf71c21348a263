/* SPDX-License-Identifier: Apache-2.0 */
/* Queues log lines, and delivers them to the sink. */
#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"

#define BACKLOG 64

struct line {
    int level;
    char text[TRL_ERROR_MAX];
};

static const char *const level_names[] = {"off", "error", "warn", "info", "debug"};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int threshold = -1; /* until the environment has been read */
static atomic_int default_level;
static trl_log_fn *sink;
static void *sink_user;
static struct line backlog[BACKLOG];
static unsigned taken, queued, dropped;
/* Calls of a sink that are running: of the present one, and of those that it has replaced. */
static unsigned calls, stale_calls, era;
static pthread_cond_t returned = PTHREAD_COND_INITIALIZER;
static _Thread_local unsigned own_calls;

atomic_bool trl_log_pending;
_Thread_local unsigned trl_log_holds;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

/* The parent's lines are the parent's to deliver. */
static void unlock_in_child(void)
{
    taken = queued;
    calls = stale_calls = own_calls = 0;
    returned = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    unlock();
}

void trl_log_watch_forks(void)
{
    pthread_atfork(lock, unlock, unlock_in_child);
}

static int level_from_environment(void)
{
    const char *name = getenv("TENSORRAIL_LOG");
    if (!name || !*name)
        return default_level;
    for (int level = 0; level < (int)TRL_COUNT(level_names); level++)
        if (!strcasecmp(name, level_names[level]))
            return level;
    return TRL_LOG_INFO;
}

static void print(void *user, int level, const char *line)
{
    (void)user;
    fprintf(stderr, "tensorrail: %s: %s\n", level_names[level], line);
}

void trl_set_log(trl_log_fn *fn, void *user, int level)
{
    pthread_mutex_lock(&mutex);
    sink = fn;
    sink_user = user;
    threshold = fn ? (int)trl_min(level < 0 ? 0 : (unsigned)level, TRL_LOG_DEBUG) : -1;
    taken = queued;
    era++;
    stale_calls += calls;
    calls = 0;
    while (stale_calls && !own_calls)
        pthread_cond_wait(&returned, &mutex);
    pthread_mutex_unlock(&mutex);
}

void trl_set_default_log(int level)
{
    pthread_mutex_lock(&mutex);
    default_level = (int)trl_min(level < 0 ? 0 : (unsigned)level, TRL_LOG_DEBUG);
    if (!sink)
        threshold = level_from_environment();
    pthread_mutex_unlock(&mutex);
}

void trl_log(enum trl_log_level level, const char *format, ...)
{
    int unread = -1;
    if (threshold == unread)
        atomic_compare_exchange_strong(&threshold, &unread, level_from_environment());
    if ((int)level > threshold)
        return;

    char text[TRL_ERROR_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);

    pthread_mutex_lock(&mutex);
    if (queued - taken < BACKLOG) {
        struct line *line = &backlog[queued++ % BACKLOG];
        line->level = level;
        trl_text_copy(line->text, sizeof(line->text), text, sizeof(text));
    } else {
        dropped++;
    }
    trl_log_pending = true;
    pthread_mutex_unlock(&mutex);
}

static bool take(struct line *line)
{
    if (taken != queued) {
        *line = backlog[taken++ % BACKLOG];
        return true;
    }
    if (!dropped)
        return false;
    line->level = TRL_LOG_WARN;
    snprintf(line->text, sizeof(line->text), "%u log lines came too fast to keep", dropped);
    dropped = 0;
    return true;
}

void trl_log_deliver(void)
{
    /* A sink may call the library, and the caller may be about to report an error of its own. */
    char error[TRL_ERROR_MAX];
    memcpy(error, trl_last_error(), sizeof(error));

    struct line line;
    pthread_mutex_lock(&mutex);
    trl_log_pending = false;
    while (take(&line)) {
        trl_log_fn *fn = sink ? sink : print;
        void *user = sink_user;
        unsigned began = era;
        calls++;
        own_calls++;
        pthread_mutex_unlock(&mutex);
        fn(user, line.level, line.text);
        pthread_mutex_lock(&mutex);
        if (!own_calls)
            continue; /* the sink forked, and this is the child */
        own_calls--;
        if (began == era)
            calls--;
        else if (!--stale_calls)
            pthread_cond_broadcast(&returned);
    }
    pthread_mutex_unlock(&mutex);
    trl_error_set("%s", error);
}
