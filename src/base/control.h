/* SPDX-License-Identifier: Apache-2.0 */
/* Slow work, which a node's control threads do without its lock, and the check that it is never
 * done under the lock. */
#pragma once

#include <assert.h>

#include "base/list.h"
#include "base/lock.h"

struct trl_control_job {
    struct trl_list entry; /* empty unless it is queued */
    /* Called under the lock, which it drops around whatever is slow. It may free the job. */
    void (*run)(struct trl_control_job *job);
};

struct trl_runner {
    /* Jobs of one `owner` run in order, and never wait for another's. Only an owner's first can be
     * refused. One that is queued already keeps its place. All have run before the rails close. */
    int (*submit)(struct trl_runner *runner, const void *owner, struct trl_control_job *job);
    /* Unlocking runs the node's deferred work, as at the end of any call. */
    void (*unlock)(struct trl_runner *runner);
    void (*lock)(struct trl_runner *runner);
};

/* Runs a job inside `submit`, and never unlocks. */
extern struct trl_runner trl_in_place;

static inline void trl_control_job_init(struct trl_control_job *job,
                                        void (*run)(struct trl_control_job *job))
{
    trl_list_init(&job->entry);
    job->run = run;
}

/* Heads each function that may wait for the kernel, a device or the network. */
#define trl_assert_unlocked() assert(trl_mutexes_held <= 0)

/* Exempts a statement from that check. docs/internals/architecture.md gives each use's reason. */
#define TRL_SLOW_UNDER_LOCK(statement)                                                             \
    do {                                                                                           \
        trl_count_mutexes(-1);                                                                     \
        statement;                                                                                 \
        trl_count_mutexes(1);                                                                      \
    } while (0)
