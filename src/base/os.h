/* SPDX-License-Identifier: Apache-2.0 */
/* Clocks, threads and randomness. */
#pragma once

#include <pthread.h>

#include "base/util.h"

/* Monotonic nanoseconds. */
int64_t trl_now(void);

/* The cores that this process may use: the lesser of its affinity and its cgroup quota. */
unsigned trl_cpu_budget(void);
/* Starts a thread with every signal blocked. `name` has at most 15 characters. */
int trl_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);
/* Keeps a new thread to those of its cores that are on the NUMA node, if there are any. */
void trl_thread_keep_near(pthread_t thread, int numa_node);

/* Conditions that wait until a time by trl_now(), or TRL_NEVER. */
void trl_cond_init(pthread_cond_t *cond);
void trl_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t until);

/* Bytes fit for secrets. */
int trl_random(void *bytes, size_t size);
