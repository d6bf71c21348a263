/* SPDX-License-Identifier: Apache-2.0 */
/* What the benchmarks' small programs share. Any failure ends the process with a message. */
#pragma once

#include <err.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

static inline void bench_require(bool holds, const char *complaint)
{
    if (!holds)
        errx(1, "%s", complaint);
}

/* The same for a system call, with errno's text. */
static inline void bench_system(bool succeeded, const char *doing)
{
    if (!succeeded)
        err(1, "%s", doing);
}

/* Arguments are a mode, and then pairs of "--name NUMBER". */
void bench_start(int argc, char **argv);
bool bench_mode_is(const char *mode);
double bench_option(const char *name, double otherwise);

/* Private memory of the kind that `tensorrail bench --memory plain` uses, and never zero. */
uint8_t *bench_buffer(size_t size);
/* Zeroed memory that the other end shares. */
void *bench_shared(size_t size);
/* Under bench/veth, moves this thread into the other end's network namespace. */
void bench_enter_far_network(void);
/* Starts the other end, which dies with this process. Returns true in the other end. */
bool bench_fork(void);
/* Keeps this thread on a core of its own end, as a pair of polling threads needs. */
void bench_pin(void);
/* Ends this process if the other end has failed. */
void bench_check_other(void);

struct bench_time {
    double seconds;
    double cpu_seconds; /* of both ends */
};

double bench_now(void);
struct bench_time bench_time(void);
/* Prints what was done since `start`, as JSON. `more` is "" or further members after a comma. */
void bench_report(struct bench_time start, double ops, double bytes, const char *more);
