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

struct sink {
    trl_log_fn *fn; /* NULL for stderr */
    void *user;
    int level;
};

static const char *const level_names[] = {"off", "error", "warn", "info", "debug"};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int threshold = -1;     /* until the environment has been read */
static struct sink programs, plugins; /* as they were last set */
static struct sink sink;              /* the one in use */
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

/* The program's sink comes first, then TENSORRAIL_LOG, then a plugin's. Called under the mutex. */
static void choose_sink(void)
{
    const char *name = getenv("TENSORRAIL_LOG");
    sink = programs.fn ? programs : plugins;
    if (!programs.fn && name && *name) {
        sink = (struct sink){.level = TRL_LOG_INFO};
        for (int level = 0; level < (int)TRL_COUNT(level_names); level++)
            if (!strcasecmp(name, level_names[level]))
                sink.level = level;
    }
    threshold = sink.level;
}

static void print(void *user, int level, const char *line)
{
    (void)user;
    fprintf(stderr, "tensorrail: %s: %s\n", level_names[level], line);
}

static void set_sink(struct sink *which, trl_log_fn *fn, void *user, int level)
{
    pthread_mutex_lock(&mutex);
    *which = (struct sink){fn, user, (int)trl_min(level < 0 ? 0 : (unsigned)level, TRL_LOG_DEBUG)};
    choose_sink();
    if (which == &programs)
        taken = queued;
    era++;
    stale_calls += calls;
    calls = 0;
    while (stale_calls && !own_calls)
        pthread_cond_wait(&returned, &mutex);
    pthread_mutex_unlock(&mutex);
}

void trl_set_log(trl_log_fn *fn, void *user, int level)
{
    set_sink(&programs, fn, user, level);
}

void trl_set_default_log(trl_log_fn *fn, void *user, int level)
{
    set_sink(&plugins, fn, user, level);
}

void trl_log(enum trl_log_level level, const char *format, ...)
{
    if (threshold < 0) {
        pthread_mutex_lock(&mutex);
        choose_sink();
        pthread_mutex_unlock(&mutex);
    }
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
        trl_log_fn *fn = sink.fn ? sink.fn : print;
        void *user = sink.user;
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
