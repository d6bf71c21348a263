/* SPDX-License-Identifier: Apache-2.0 */
/* The lock's mutex, and granting and revoking its bias. */
#include "base/lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <tensorrail/tensorrail.h>

#include "base/os.h"

#define SPINS 200
#define STARVING_AFTER TRL_MSEC
/* A revocation interrupts all running threads, and costs what a few hundred calls save. */
#define BIAS_AFTER 4096
/* A sandbox may emulate the fence in milliseconds. So the next bias waits this many times as long
 * as a fence takes, which bounds the share of the time that fences can cost. */
#define FENCE_SHARE 100
#define REVOKER_NAP (20 * TRL_USEC)
/* Far longer than any CPU keeps a store to itself. */
#define STORES_DRAIN (10 * TRL_MSEC)

enum {
    FREE,
    HELD,
    WANTED
};

_Thread_local int trl_mutexes_held;
static trl_contention_fn *_Atomic contention_hook;

void trl_set_contention_hook(trl_contention_fn *fn)
{
    contention_hook = fn;
}

void trl_report_contention(void)
{
    trl_contention_fn *hook = contention_hook;
    if (hook)
        hook();
}

void trl_lock_init(struct trl_lock *lock)
{
    pthread_mutex_init(&lock->turnstile, NULL);
    /* The simulator's threads all have one id. */
    if (trl_os_hooks || syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0))
        lock->bias_from = TRL_NEVER;
}

void trl_lock_destroy(struct trl_lock *lock)
{
    pthread_mutex_destroy(&lock->turnstile);
}

/* ---- The mutex ------------------------------------------------------------------------------ */

static inline bool try_mutex(struct trl_lock *lock)
{
    unsigned expected = FREE;
    return !atomic_load_explicit(&lock->starving, memory_order_relaxed) &&
           atomic_compare_exchange_strong_explicit(&lock->mutex, &expected, HELD,
                                                   memory_order_acquire, memory_order_relaxed);
}

static bool spin_for_mutex(struct trl_lock *lock)
{
    for (int i = 0; i < SPINS && !atomic_load_explicit(&lock->starving, memory_order_relaxed);
         i++) {
        if (try_mutex(lock))
            return true;
        trl_cpu_relax();
    }
    return false;
}

/* One that gives up has marked the mutex once more, so a wake-up that it took is passed on. */
static bool sleep_for_mutex(struct trl_lock *lock, int64_t until)
{
    while (atomic_exchange_explicit(&lock->mutex, WANTED, memory_order_acquire)) {
        if (until != TRL_NEVER && trl_now() >= until)
            return false;
        trl_futex_wait(&lock->mutex, WANTED, until);
    }
    return true;
}

/* A mutex is not fair: a thread that polls takes it again before a sleeper has woken. So one that
 * has slept long holds the turnstile, and all others stop there until it has had its turn. */
static void queue_for_mutex(struct trl_lock *lock)
{
    trl_report_contention();
    pthread_mutex_lock(&lock->turnstile);
    pthread_mutex_unlock(&lock->turnstile);
    if (sleep_for_mutex(lock, trl_now() + STARVING_AFTER))
        return;
    pthread_mutex_lock(&lock->turnstile);
    atomic_store(&lock->starving, true);
    sleep_for_mutex(lock, TRL_NEVER);
    atomic_store(&lock->starving, false);
    pthread_mutex_unlock(&lock->turnstile);
}

void trl_lock_drop_mutex(struct trl_lock *lock)
{
    if (trl_unlikely(atomic_exchange_explicit(&lock->mutex, FREE, memory_order_release) == WANTED))
        trl_futex_wake(&lock->mutex, 1);
}

/* ---- The bias ------------------------------------------------------------------------------- */

/* A seccomp filter that was installed since the lock was made may refuse the call. Then this
 * waits until the seat's last store must be visible, and the lock is never biased again. */
static void fence_all_threads(struct trl_lock *lock)
{
    int64_t began = trl_now();
    if (!syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0)) {
        /* One slow fence says only that a thread was preempted, so the quicker of two counts. */
        static _Atomic int64_t last_took;
        int64_t took = trl_now() - began;
        lock->bias_from = began + FENCE_SHARE * trl_sooner(took, atomic_exchange(&last_took, took));
        return;
    }
    lock->bias_from = TRL_NEVER;
    atomic_uint nothing = 0;
    for (int64_t until = trl_now() + STORES_DRAIN; trl_now() < until;)
        trl_futex_wait(&nothing, 0, until);
}

/* The seat's thread leaves with a plain store and wakes nobody, so this polls. */
static void revoke_bias(struct trl_lock *lock)
{
    atomic_uint *inside = &lock->holder->inside;
    atomic_store(&lock->bias, NULL);
    fence_all_threads(lock);
    for (unsigned i = 0; atomic_load_explicit(inside, memory_order_acquire); i++) {
        if (i == SPINS)
            trl_report_contention();
        if (i < SPINS)
            trl_cpu_relax();
        else
            trl_futex_wait(inside, 1, trl_now() + REVOKER_NAP);
    }
    lock->holder = NULL;
}

static TRL_COLD void grant_bias(struct trl_lock *lock)
{
    lock->streak = 0;
    if (lock->bias_from == TRL_NEVER || trl_now() < lock->bias_from)
        return;
    for (struct trl_seat *seat = lock->seats; seat < lock->seats + TRL_COUNT(lock->seats); seat++) {
        if (!seat->thread)
            seat->thread = lock->last;
        if (seat->thread == lock->last) {
            atomic_store_explicit(&seat->inside, 1, memory_order_relaxed);
            lock->holder = seat;
            atomic_store_explicit(&lock->bias, seat, memory_order_release);
            trl_lock_drop_mutex(lock);
            return;
        }
    }
}

static __attribute__((noinline)) void contend(struct trl_lock *lock, bool has_mutex)
{
    atomic_fetch_add_explicit(&lock->contenders, 1, memory_order_relaxed);
    if (!has_mutex && !spin_for_mutex(lock))
        queue_for_mutex(lock);
    if (lock->holder)
        revoke_bias(lock);
    atomic_fetch_sub_explicit(&lock->contenders, 1, memory_order_relaxed);
}

void trl_lock_take_mutex(struct trl_lock *lock)
{
    bool has_mutex = try_mutex(lock);
    if (trl_unlikely(!has_mutex || lock->holder))
        contend(lock, has_mutex);
    trl_count_mutexes(1);
    if (lock->last != trl_thread_id()) {
        lock->last = trl_thread_id();
        lock->streak = 0;
    }
}

__attribute__((noinline)) void trl_lock_take_and_bias(struct trl_lock *lock)
{
    trl_lock_take_mutex(lock);
    if (trl_unlikely(++lock->streak == BIAS_AFTER))
        grant_bias(lock);
}
