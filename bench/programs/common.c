/* SPDX-License-Identifier: Apache-2.0 */
/* The helpers that the benchmarks' small programs share. */
#include "common.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static char **arguments;
static pid_t other;

void bench_start(int argc, char **argv)
{
    bench_require(argc % 2 == 0, "give a mode, and then pairs of --name NUMBER");
    arguments = argv;
}

bool bench_mode_is(const char *mode)
{
    return !strcmp(arguments[1], mode);
}

double bench_option(const char *name, double otherwise)
{
    for (char **pair = arguments + 2; *pair; pair += 2) {
        if (strcmp(pair[0], name))
            continue;
        char *rest;
        double value = strtod(pair[1], &rest);
        if (*rest || !(value > 0 && value < 1e12))
            errx(1, "%s takes a number above zero", name);
        return value;
    }
    return otherwise;
}

static void *map(size_t size, int sharing)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    bench_system(memory != MAP_FAILED, "mmap");
    return memory;
}

uint8_t *bench_buffer(size_t size)
{
    void *buffer = map(size, MAP_PRIVATE);
    madvise(buffer, size, MADV_HUGEPAGE);
    return memset(buffer, 0xa5, size);
}

void *bench_shared(size_t size)
{
    return map(size, MAP_SHARED);
}

void bench_enter_far_network(void)
{
    const char *path = getenv("BENCH_FAR_NETNS");
    if (path)
        bench_system(!setns(open(path, O_RDONLY | O_CLOEXEC), CLONE_NEWNET), path);
}

bool bench_fork(void)
{
    other = fork();
    bench_system(other >= 0, "fork");
    if (!other) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        bench_enter_far_network();
    }
    return !other;
}

void bench_pin(void)
{
    cpu_set_t cores;
    bench_system(!sched_getaffinity(0, sizeof(cores), &cores), "sched_getaffinity");
    int wanted = other && CPU_COUNT(&cores) > 1;
    for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && seen++ != wanted)
            CPU_CLR(core, &cores);
    bench_system(!sched_setaffinity(0, sizeof(cores), &cores), "sched_setaffinity");
}

void bench_check_other(void)
{
    int status = 0;
    if (other && waitpid(other, &status, WNOHANG) > 0 && status)
        exit(1); /* the other end has said why */
}

static double read_clock(clockid_t clock)
{
    struct timespec now;
    bench_system(!clock_gettime(clock, &now), "clock_gettime");
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

double bench_now(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

struct bench_time bench_time(void)
{
    struct bench_time now = {bench_now(), read_clock(CLOCK_PROCESS_CPUTIME_ID)};
    clockid_t clock;
    bench_check_other();
    if (other && !clock_getcpuclockid(other, &clock))
        now.cpu_seconds += read_clock(clock);
    return now;
}

void bench_report(struct bench_time start, double ops, double bytes, const char *more)
{
    struct bench_time end = bench_time();
    double seconds = end.seconds - start.seconds;
    bench_require(ops > 0, "nothing was done in the time; raise --seconds");
    printf("{\"seconds\": %g, \"cpu_seconds\": %g, \"ops_per_s\": %g, \"gbytes_per_s\": %g, "
           "\"latency_us_mean\": %g%s}\n",
           seconds, end.cpu_seconds - start.cpu_seconds, ops / seconds, bytes / seconds / 1e9,
           seconds / ops * 1e6, more);
    bench_system(!fflush(stdout), "stdout");
}
