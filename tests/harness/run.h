/* SPDX-License-Identifier: Apache-2.0 */
/* What the supervisor and the two sides of a running case share. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#define HARNESS_INSIDE
#include "harness.h"

#define EXIT_SKIP 77

enum role {
    CLIENT,
    SERVER,
    ROLES
};
enum fate {
    FATE_LIVE,
    FATE_DIE,
    FATE_RESTART
};
enum outcome {
    PASSED,
    FAILED,
    SKIPPED,
    OUTCOMES
};

struct options {
    struct side sides[ROLES];
    int64_t time_limit;
    bool require; /* an absent rail or device is a failure */
};

struct process {
    atomic_int pid; /* 0 once it has been reaped */
    atomic_int fate;
    atomic_uint life;
    _Atomic(const char *) file; /* all three processes are forks, so this means the same in each */
    atomic_int line;
};

/* In memory that all three processes map. */
struct run {
    const struct options *options;
    const struct test_case *test;
    int sockets[ROLES];
    struct process processes[ROLES];
    atomic_flag skipping;
    char skip_reason[512];
};

/* In a side's process: its case and its role. */
extern struct run *this_run;
extern enum role this_role;
extern bool is_third; /* this process came from third_start */

static inline const char *role_name(enum role role)
{
    return role == CLIENT ? "client" : "server";
}

/* Call before cmocka takes over the signals that the sanitizers report on. */
void supervisor_init(void);
enum outcome supervise(const struct options *options, const struct test_case *test);
/* A child that dies with its parent. */
pid_t fork_bound(void);
_Noreturn void side_main(void);
/* Runs `body`, then what it deferred, and exits. */
_Noreturn void side_run(struct side *s, void (*body)(struct side *s));
void order_with_nodes(void);
/* Skips the case, or fails it under --require. */
_Noreturn void absent(const char *what);
