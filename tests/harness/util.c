/* SPDX-License-Identifier: Apache-2.0 */
/* Scales, time, commands and threads. */
#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "run.h"

#define THREADS_MAX 64

uint64_t scaled(const struct side *s, uint64_t full)
{
    static const unsigned divisors[] = {64, 8, 1, 1};
    return (full + divisors[s->scale] - 1) / divisors[s->scale];
}

uint64_t bulk_size(const struct side *s)
{
    static const uint64_t sizes[] = {3 * MIB, 6 * MIB, 24 * MIB, 24 * MIB};
    return sizes[s->scale];
}

uint64_t draw(uint64_t *state, uint64_t below)
{
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return (*state >> 24) % below;
}

int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * TRL_SEC + time.tv_nsec;
}

void nap(int64_t duration)
{
    struct timespec left = {duration / TRL_SEC, duration % TRL_SEC};
    TEMP_FAILURE_RETRY(nanosleep(&left, &left));
}

size_t count_paths(const char *glob_pattern)
{
    glob_t paths;
    size_t count = glob(glob_pattern, GLOB_NOSORT, NULL, &paths) ? 0 : paths.gl_pathc;
    globfree(&paths);
    return count;
}

int64_t longer(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

bool readable(int fd, int64_t timeout)
{
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    expect(fd >= 0 && TEMP_FAILURE_RETRY(poll(&entry, 1, (int)(timeout / TRL_MSEC))) >= 0);
    expect(!(entry.revents & POLLNVAL));
    return entry.revents & POLLIN;
}

bool run_shell(const char *format, ...)
{
    char command[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(command, sizeof(command), format, args);
    va_end(args);
    char *argv[] = {"sh", "-c", command, NULL};
    pid_t pid;
    int status;
    return !posix_spawnp(&pid, argv[0], NULL, NULL, argv, environ) &&
           waitpid(pid, &status, 0) == pid && !status;
}

struct worker {
    pthread_t thread;
    pthread_barrier_t *start;
    void (*body)(void *context, unsigned index);
    void *context;
    unsigned index;
};

static void *work(void *arg)
{
    struct worker *worker = arg;
    pthread_barrier_wait(worker->start);
    worker->body(worker->context, worker->index);
    return NULL;
}

void in_threads(unsigned count, void (*body)(void *context, unsigned index), void *context)
{
    struct worker workers[THREADS_MAX];
    pthread_barrier_t start;
    expect(count <= THREADS_MAX && !pthread_barrier_init(&start, NULL, count));
    for (unsigned i = 0; i < count; i++) {
        workers[i] = (struct worker){.start = &start, .body = body, .context = context, .index = i};
        expect(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    }
    for (unsigned i = 0; i < count; i++)
        expect(!pthread_join(workers[i].thread, NULL));
    pthread_barrier_destroy(&start);
}

struct loop_thread {
    pthread_t thread;
    bool (*step)(void *context);
    void *context;
    atomic_bool stopping;
    atomic_uint steps;
    _Atomic int64_t longest;
};

static void *repeat(void *arg)
{
    struct loop_thread *loop_thread = arg;
    for (bool more = true; more && !loop_thread->stopping; loop_thread->steps++) {
        int64_t began = now();
        more = loop_thread->step(loop_thread->context);
        int64_t took = now() - began, longest = loop_thread->longest;
        while (took > longest &&
               !atomic_compare_exchange_weak(&loop_thread->longest, &longest, took))
            continue;
    }
    return NULL;
}

struct loop_thread *loop_thread_start(bool (*step)(void *context), void *context)
{
    struct loop_thread *loop_thread = scratch(sizeof(*loop_thread));
    loop_thread->step = step;
    loop_thread->context = context;
    expect(!pthread_create(&loop_thread->thread, NULL, repeat, loop_thread));
    return loop_thread;
}

int64_t loop_thread_await(struct loop_thread *loop_thread)
{
    unsigned before = loop_thread->steps;
    eventually(loop_thread->steps - before >= 2);
    return atomic_exchange(&loop_thread->longest, 0);
}

void loop_thread_join(struct loop_thread *loop_thread)
{
    expect(!pthread_join(loop_thread->thread, NULL));
}

void loop_thread_stop(struct loop_thread *loop_thread)
{
    loop_thread->stopping = true;
    loop_thread_join(loop_thread);
}

/* The sanitizers ask for these, so a report ends its side however the program was started. */
#define SANITIZER_DEFAULTS(name, text)                                                             \
    __attribute__((visibility("default"))) const char *__##name##_default_options(void);           \
    const char *__##name##_default_options(void)                                                   \
    {                                                                                              \
        return text;                                                                               \
    }

/* The CUDA driver maps memory in the shadow gap. */
SANITIZER_DEFAULTS(asan, "protect_shadow_gap=0:allocator_may_return_null=1")
SANITIZER_DEFAULTS(ubsan, "print_stacktrace=1")
SANITIZER_DEFAULTS(tsan, "halt_on_error=1:atexit_sleep_ms=0:allocator_may_return_null=1")
