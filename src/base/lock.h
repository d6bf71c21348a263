/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A node's lock: a fair mutex that can be biased. The two atomic instructions of a mutex would be
 * half of a small message's time. So a thread that has taken it many times in a row gets the bias,
 * and from then on only says in its seat whether it is inside. Any other thread takes the mutex and
 * revokes the bias. The two meet as in Dekker's algorithm, with the revoker's membarrier(2) as the
 * fence of both.
 */
#pragma once

#include <pthread.h>

#include "base/futex.h"

/* A thread keeps its seat, since it may write there at any time after it has lost the bias. A
 * later thread with the same id inherits it. With every seat taken, others just use the mutex. */
struct trl_seat {
    uintptr_t thread;
    atomic_uint inside;
};

struct trl_lock {
    _Atomic(struct trl_seat *) bias; /* NULL from the start of a revocation */
    struct trl_seat *holder;         /* the same, until its end */
    atomic_uint mutex;
    atomic_uint contenders; /* threads that want the lock, which a spinning holder gives way to */
    atomic_bool starving;   /* one of them has waited too long, and holds the turnstile */
    unsigned streak;        /* times in a row that `last` has taken the mutex */
    uintptr_t last;
    int64_t bias_from; /* no bias is granted before this time */
    struct trl_seat seats[16];
    pthread_mutex_t turnstile;
};

/* Builds without NDEBUG count the locks that a thread holds, for trl_assert_unlocked. */
extern _Thread_local int trl_mutexes_held;
#ifdef NDEBUG
#define trl_count_mutexes(change) ((void)0)
#else
#define trl_count_mutexes(change) ((void)(trl_mutexes_held += (change)))
#endif

/* The caller has zeroed it. */
void trl_lock_init(struct trl_lock *lock);
void trl_lock_destroy(struct trl_lock *lock);
void trl_lock_take_mutex(struct trl_lock *lock);
void trl_lock_drop_mutex(struct trl_lock *lock);
/* Takes the mutex, for a thread that is worth the bias if it goes on so. */
void trl_lock_take_and_bias(struct trl_lock *lock);
/* Calls the process's contention hook, if it has one. */
void trl_report_contention(void);

/* Unique among the threads that are alive. */
static inline uintptr_t trl_thread_id(void)
{
#ifdef __x86_64__ /* the same value, without a call */
    uintptr_t id;
    __asm__("mov %%fs:0, %0" : "=r"(id));
    return id;
#else
    return (uintptr_t)pthread_self();
#endif
}

/* False unless this thread has the bias. */
static TRL_HOT bool trl_lock_take_biased(struct trl_lock *lock)
{
    struct trl_seat *seat = atomic_load_explicit(&lock->bias, memory_order_acquire);
    if (trl_unlikely(!seat || seat->thread != trl_thread_id()))
        return false;
    atomic_store_explicit(&seat->inside, 1, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (trl_unlikely(atomic_load_explicit(&lock->bias, memory_order_acquire) != seat)) {
        atomic_store_explicit(&seat->inside, 0, memory_order_release);
        return false;
    }
    trl_count_mutexes(1);
    return true;
}

static TRL_HOT void trl_lock_take(struct trl_lock *lock)
{
    if (!trl_lock_take_biased(lock))
        trl_lock_take_mutex(lock);
}

/* The next holder may free the lock, so nothing of it is read after it has been dropped. */
static TRL_HOT void trl_lock_drop(struct trl_lock *lock)
{
    trl_count_mutexes(-1);
    if (trl_likely(lock->holder))
        atomic_store_explicit(&lock->holder->inside, 0, memory_order_release);
    else
        trl_lock_drop_mutex(lock);
}

static inline bool trl_lock_is_wanted(const struct trl_lock *lock)
{
    return atomic_load_explicit(&lock->contenders, memory_order_relaxed);
}
