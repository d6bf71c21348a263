/* SPDX-License-Identifier: Apache-2.0 */
/* The library as a guest in a process: logs, descriptors, threads, signals and sleep. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include "data.h"

#define FDS 1024

struct journal {
    pthread_mutex_t mutex;
    trl_node *node;
    const char *token;
    unsigned lines;
    int level;
};

static void keep(void *user, int level, const char *line)
{
    struct journal *journal = user;
    struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
    expect_ok(trl_node_rail(journal->node, 0, &info)); /* would hang under a lock */
    expect(*line && !strchr(line, '\n') && !strstr(line, journal->token));
    expect(level >= TRL_LOG_ERROR && level <= journal->level);
    pthread_mutex_lock(&journal->mutex);
    journal->lines++;
    pthread_mutex_unlock(&journal->mutex);
}

static void come_and_go(trl_node *node)
{
    trl_peer *peer = NULL;
    expect_ok(trl_connect(node, trl_node_address(node), PATIENCE, &peer));
    trl_peer_release(peer);
    trl_node_stop(node);
    expect_ok(trl_node_join(node, PATIENCE));
}

CASE(log_to_a_function, .start = ALONE)
{
    static const int levels[] = {TRL_LOG_OFF, TRL_LOG_ERROR, TRL_LOG_DEBUG};
    for (size_t i = 0; i < COUNT(levels); i++) {
        struct journal journal = {PTHREAD_MUTEX_INITIALIZER, node_new(s), .level = levels[i]};
        journal.token = strchr(trl_node_address(journal.node), '/') + 1;
        trl_set_log(keep, &journal, levels[i]);
        come_and_go(journal.node);
        trl_set_log(NULL, NULL, 0);
        expect_eq(journal.lines > 0, levels[i] == TRL_LOG_DEBUG);
    }
}

static void count_line(void *count, int level, const char *line)
{
    (void)level, (void)line;
    atomic_fetch_add((atomic_int *)count, 1);
}

CASE(log_goes_to_a_plugin_only_if_nobody_else_takes_it, .start = ALONE)
{
    atomic_int program = 0, plugin = 0;
    setenv("TENSORRAIL_LOG", "off", 1);
    trl_set_default_log(count_line, &plugin, TRL_LOG_INFO);
    come_and_go(node_new(s));
    unsetenv("TENSORRAIL_LOG");
    trl_set_log(count_line, &program, TRL_LOG_INFO);
    trl_set_default_log(count_line, &plugin, TRL_LOG_INFO);
    come_and_go(node_new(s));
    trl_set_log(NULL, NULL, 0);
    expect(program > 0 && plugin == 0);
    come_and_go(node_new(s));
    trl_set_default_log(NULL, NULL, TRL_LOG_OFF);
    expect(plugin > 0);
}

static _Thread_local trl_node *node_to_close;

static void close_from_the_log(void *user, int level, const char *line)
{
    trl_node *node = node_to_close;
    (void)user;
    (void)level;
    if (!node || !strstr(line, "ended"))
        return;
    node_to_close = NULL;
    trl_node_close(node);
}

/* Any thread may get the line, so this tries until the one that waits has. */
CASE(log_function_closes_the_node_under_a_wait, .start = ALONE)
{
    trl_set_log(close_from_the_log, NULL, TRL_LOG_INFO);
    trl_node *silent = node_new(s), *node = NULL;
    trl_peer *peer = NULL;
    expect_ok(trl_node_open(NULL, &node));
    for (node_to_close = node; node_to_close;)
        expect(trl_connect(node, trl_node_address(silent), MOMENT, &peer) < 0);
    trl_set_log(NULL, NULL, 0);
}

static off_t bytes_printed(struct side *s)
{
    int file = memfd_create("output", 0), out = dup(STDOUT_FILENO), err = dup(STDERR_FILENO);
    expect(file >= 0 && out >= 0 && err >= 0);
    dup2(file, STDOUT_FILENO);
    dup2(file, STDERR_FILENO);
    spoil_last_error();
    come_and_go(node_new(s));
    fflush(NULL);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    return lseek(file, 0, SEEK_END);
}

CASE(log_silent_by_default, .start = ALONE)
{
    unsetenv("TENSORRAIL_LOG");
    expect_eq(bytes_printed(s), 0);
}

CASE(log_to_stderr_when_asked, .start = ALONE)
{
    setenv("TENSORRAIL_LOG", "debug", 1);
    expect(bytes_printed(s) > 0);
}

static void work_on(struct side *s, const char *rails)
{
    s->rails = rails;
    s->node = NULL;
    side_connect(s);
    trl_queue_fd(queue_new(s));
    trl_accept_fd(s->node);
    trl_notification_fd(s->node);
    struct buffer_pair *pair = pair_new(s, 8 * MIB, s->client ? POOL : PLAIN);
    EACH_DIRECTION (way)
        move_checked(s, pair, way, &(struct trl_block){0, 0, 8 * MIB}, 1, NULL);
}

static void nothing(void *context, unsigned index)
{
    (void)context;
    (void)index;
}

struct census {
    int flags[FDS];
    size_t threads;
    struct sigaction actions[NSIG];
};

static size_t count_memfd_mappings(void)
{
    size_t count = 0;
    FILE *file = fopen("/proc/self/maps", "re");
    expect(file);
    for (char line[512]; fgets(line, sizeof(line), file);)
        count += strstr(line, "/memfd:") || strstr(line, "/dev/shm/");
    fclose(file);
    return count;
}

static void expect_as_before(void *thing)
{
    const struct census *before = thing;
    for (int fd = 0; fd < FDS; fd++)
        if (fcntl(fd, F_GETFD) != before->flags[fd])
            fail_case("descriptor %d was left open, or closed", fd);
    /* A thread that has been joined may be listed a little longer. */
    for (int64_t limit = now() + PATIENCE; count_paths("/proc/self/task/*") > before->threads;) {
        expect(now() < limit);
        nap(TRL_MSEC);
    }
    expect_eq(count_memfd_mappings(), 0);
}

CASE(nothing_left_behind, .start = APART)
{
    struct census *before = scratch(sizeof(*before));
    in_threads(1, nothing, NULL); /* ThreadSanitizer starts its own with the first */
    nap(MOMENT);
    before->threads = count_paths("/proc/self/task/*");
    for (int fd = 0; fd < FDS; fd++)
        before->flags[fd] = fcntl(fd, F_GETFD);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before->actions[number]);
    defer(expect_as_before, before); /* deferred first, so it runs after the nodes have closed */

    work_on(s, "shm");
    work_on(s, "tcp");
    for (int fd = 0; fd < FDS; fd++)
        if (before->flags[fd] < 0 && !fcntl(fd, F_GETFD))
            fail_case("descriptor %d would survive an exec", fd);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        expect(action.sa_handler == before->actions[number].sa_handler);
    }
}

CASE(no_thread_for_each_peer, .start = APART)
{
    static const char *const rails[] = {"shm", "tcp"};
    for (size_t i = 0; i < COUNT(rails); i++) {
        work_on(s, rails[i]);
        size_t threads = count_paths("/proc/self/task/*");
        for (int peer = 0; peer < 32; peer++) {
            s->peer = peer_new(s, s->node);
            expect_healthy(s);
        }
        /* Workers start when they are first needed, and there are at most eight. */
        expect(count_paths("/proc/self/task/*") <= threads + 8);
    }
}

static void ignore(int number)
{
    (void)number;
}

CASE(signals_interrupt_nothing, .start = APART)
{
    const struct itimerval often = {{0, 1000}, {0, 1000}}, never = {{0, 0}, {0, 0}};
    char byte;
    expect(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    expect(!setitimer(ITIMER_REAL, &often, NULL));
    work_on(s, "shm");
    work_on(s, "tcp");
    int64_t began = now();
    expect_status(trl_next_notification(s->node, &byte, 1, NULL, MOMENT), TRL_EAGAIN);
    expect(now() - began >= MOMENT);
    expect(!setitimer(ITIMER_REAL, &never, NULL));
}

static long wake_ups(void)
{
    struct rusage usage;
    expect(!getrusage(RUSAGE_SELF, &usage));
    return usage.ru_nvcsw;
}

/* A thread that polls on a timer wakes often, and one that spins is never found asleep. */
CASE(idle_node_sleeps, .start = APART)
{
    enum {
        SAMPLES = 20,
        WAKE_UPS_A_SECOND = 50
    };
    work_on(s, "shm");
    work_on(s, "tcp");
    meet();
    nap(2 * MOMENT);
    long before = wake_ups();
    int64_t began = now();
    int asleep = 0;
    for (int i = 0; i < SAMPLES; i++) {
        nap(MOMENT);
        asleep += running_threads() == 1;
    }
    long woken = wake_ups() - before - SAMPLES;
    note("%ld wake-ups; asleep in %d of %d samples", woken, asleep, SAMPLES);
    expect(woken <= WAKE_UPS_A_SECOND * (now() - began) / TRL_SEC);
    expect(asleep >= SAMPLES / 2);
}
