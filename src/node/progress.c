/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Who drives the rails. A thread that waits does it itself, so a small message costs no hand-off.
 * Further waiters sleep until their condition holds or the driver leaves. The progress thread
 * drives when nobody else does, and naps while the user's threads keep polling.
 */
#include "node/node.h"

/* Fewer than this, and the user's threads are not keeping up the service. */
#define POLLS_PER_NAP 8
#define DISPATCH_EVERY (50 * TRL_USEC)
#define YIELD_AFTER (10 * TRL_USEC)
/* A device announces nothing, so it is polled: flat out at first, and then ever more rarely. */
#define DEVICE_SPIN (2 * TRL_MSEC)
#define DEVICE_PAUSE_SHARE 32
#define DEVICE_PAUSE_MAX TRL_MSEC
/* A look at the clock costs as much as several polls of memory, so polls come in runs this long. */
#define RUN_TIME (2 * TRL_USEC)
#define RUN_MAX 1024

struct trl_waiter {
    struct trl_list entry;
    trl_condition_fn *condition;
    const void *subject;
    pthread_t thread;
    struct trl_futex_cond *wakeup; /* while it follows */
    bool asleep;                   /* as the driver, perhaps on the loop */
    bool quiet;                    /* it runs no callbacks */
};

/* Only the lock's holder counts, so the addition need not be atomic. */
static inline void count_polls(struct trl_node *node, unsigned count)
{
    uint64_t polls = atomic_load_explicit(&node->polls, memory_order_relaxed);
    atomic_store_explicit(&node->polls, polls + count, memory_order_relaxed);
}

/* Whether there is code to run that must not hold the lock. */
static inline bool has_callbacks(const struct trl_node *node)
{
    return node->core.service_due || trl_log_due();
}

static __attribute__((noinline)) void wake_those_done(struct trl_node *node)
{
    trl_list_each (waiter, &node->waiters, struct trl_waiter, entry) {
        if (!waiter->condition(waiter->subject))
            continue;
        if (waiter->wakeup)
            trl_futex_cond_broadcast(waiter->wakeup);
        else if (node->sleepers && waiter->asleep)
            trl_loop_wake(&node->loop);
    }
}

static TRL_HOT void wake_waiters(struct trl_node *node)
{
    if (trl_unlikely(!trl_list_empty(&node->waiters)) && node->core.ctx.wake)
        wake_those_done(node);
    node->core.ctx.wake = false;
}

static TRL_HOT void after_poll(struct trl_node *node)
{
    trl_core_run_deferred(&node->core);
    wake_waiters(node);
}

/* What comes before a poll. Returns the number of events. */
static TRL_HOT int begin_turn(struct trl_node *node)
{
    struct trl_core *core = &node->core;
    node->burst = node->unpolled = 0;
    if (!trl_list_empty(&core->ctx.dirty))
        trl_core_run_deferred(core);
    if (trl_likely(core->ctx.now - node->dispatched_at < DISPATCH_EVERY) || node->halted)
        return 0;
    node->dispatched_at = core->ctx.now;
    return trl_loop_dispatch(&node->loop);
}

static int turn(struct trl_node *node)
{
    int events = begin_turn(node);
    events += trl_core_poll(&node->core);
    after_poll(node);
    return events;
}

void trl_progress_publish(struct trl_node *node)
{
    struct trl_core *core = &node->core;
    if (trl_unlikely(trl_poll_is_due(node))) {
        unsigned burst = node->burst;
        core->ctx.now = trl_now();
        turn(node);
        count_polls(node, core->service_due ? 0 : POLLS_PER_NAP);
        node->burst = (unsigned)trl_min(burst, TRL_BURST_EAGER);
    }
    bool deferring = node->burst > TRL_BURST_EAGER && !core->ctx.urgent;
    if (!deferring)
        trl_core_run_deferred(core);
    wake_waiters(node);
    if (trl_unlikely(node->sleepers) && atomic_load(&node->loop.sleeping) &&
        (deferring || core->service_due || trl_timers_next(&core->ctx.timers) < node->sleep_until ||
         trl_core_arm(core) == TRL_RAIL_BUSY))
        trl_loop_wake(&node->loop);
}

static void give_way(struct trl_node *node, bool yield)
{
    trl_unlock(node);
    for (int i = 0; i < 100 && trl_lock_is_wanted(&node->lock); i++)
        trl_cpu_relax();
    if (yield || trl_lock_is_wanted(&node->lock))
        trl_thread_yield();
    trl_lock(node);
}

static void sleep_on_loop(struct trl_node *node, int64_t idle, int64_t until)
{
    struct trl_core *core = &node->core;
    until = trl_sooner(until, trl_timers_next(&core->ctx.timers));
    trl_loop_announce(&node->loop, true);
    bool busy = trl_core_arm(core) == TRL_RAIL_BUSY;
    if (busy && idle < DEVICE_SPIN) {
        trl_loop_announce(&node->loop, node->sleepers != 0);
        give_way(node, true);
        return;
    }
    if (busy)
        until = trl_sooner(until,
                           core->ctx.now + trl_sooner(idle / DEVICE_PAUSE_SHARE, DEVICE_PAUSE_MAX));
    int64_t timeout = until > core->ctx.now ? until - core->ctx.now : 0;
    node->sleep_until = node->sleepers++ && node->sleep_until > until ? node->sleep_until : until;
    trl_unlock(node);
    trl_loop_sleep(&node->loop, timeout);
    trl_lock(node);
    if (!--node->sleepers)
        trl_loop_announce(&node->loop, false);
    node->dispatched_at = 0;
}

/* Between two turns. `idle` is how long nothing has happened. */
static void rest(struct trl_node *node, int64_t idle, int64_t until)
{
    if (idle && (idle >= node->core.ctx.settings.spin || trl_core_offloaded(&node->core)))
        sleep_on_loop(node, idle, until);
    else if (idle >= YIELD_AFTER || trl_lock_is_wanted(&node->lock))
        give_way(node, idle >= YIELD_AFTER);
    node->core.ctx.now = trl_now();
}

static void run_callbacks(struct trl_node *node)
{
    if (node->core.service_due)
        trl_services_pump(node);
    if (trl_unlikely(trl_log_due())) {
        node->refs++; /* the sink may close the node */
        trl_unlock(node);
        trl_log_deliver();
        trl_lock(node);
        node->refs--;
    }
    node->core.ctx.now = trl_now();
}

static struct trl_waiter *first_follower(struct trl_node *node)
{
    trl_list_each (waiter, &node->waiters, struct trl_waiter, entry)
        if (waiter->wakeup)
            return waiter;
    return NULL;
}

static void unpark(struct trl_node *node)
{
    if (node->parked)
        trl_futex_cond_broadcast(&node->nap);
    node->parked = false;
}

static void find_driver(struct trl_node *node)
{
    struct trl_waiter *follower = first_follower(node);
    if (follower)
        trl_futex_cond_broadcast(follower->wakeup);
    unpark(node);
}

/* Polls until something happens, but only for a moment, and returns whether something did. */
static TRL_HOT bool spin(struct trl_node *node, unsigned polls)
{
    struct trl_core *core = &node->core;
    count_polls(node, 1);
    while (!trl_core_poll(core) && trl_list_empty(&core->ctx.dirty)) {
        if (!polls-- || trl_lock_is_wanted(&node->lock)) {
            after_poll(node);
            return false;
        }
        /* Polling flat out would take a cache line back from the peer that is writing it. */
        trl_cpu_relax();
    }
    after_poll(node);
    return true;
}

static void drive(struct trl_node *node, struct trl_waiter *self, int64_t until)
{
    struct trl_core *core = &node->core;
    node->driver = self;
    for (int64_t active_at = core->ctx.now;;) {
        int64_t began = core->ctx.now;
        bool active = begin_turn(node);
        bool may_run =
            !active && core->untimed && !core->service_due && !self->condition(self->subject);
        active |= spin(node, may_run ? node->run : 0);
        if (active)
            active_at = began;
        if (self->condition(self->subject) || core->ctx.now >= until ||
            (has_callbacks(node) && !self->quiet))
            break;
        self->asleep = true;
        rest(node, core->ctx.now - active_at, until);
        self->asleep = false;
        if (!active && active_at == began && core->untimed)
            node->run = core->ctx.now - began > RUN_TIME
                            ? node->run / 2
                            : (unsigned)trl_min(node->run + 8, RUN_MAX);
        if (self->condition(self->subject))
            break;
    }
    node->driver = NULL;
}

static void follow(struct trl_node *node, struct trl_waiter *self, int64_t until)
{
    struct trl_futex_cond wakeup = {0};
    node->burst = 0;
    trl_progress_publish(node);
    if (self->condition(self->subject))
        return;
    self->wakeup = &wakeup;
    trl_futex_cond_wait(node, &wakeup, until);
    self->wakeup = NULL;
}

static int wait_until(struct trl_node *node, struct trl_waiter *self, int64_t until)
{
    self->thread = pthread_self();
    trl_list_append(&node->waiters, &self->entry);
    do {
        if (node->driver)
            follow(node, self, until);
        else
            drive(node, self, until);
        if (has_callbacks(node) && !self->quiet) {
            unpark(node);
            run_callbacks(node);
        }
    } while (!self->condition(self->subject) && node->core.ctx.now < until);
    trl_list_remove(&self->entry);
    if (!node->driver)
        find_driver(node);
    if (trl_unlikely(node->halted))
        trl_futex_cond_broadcast(&node->changed);
    return self->condition(self->subject) ? TRL_OK : TRL_EAGAIN;
}

static __attribute__((noinline)) int wait_in_full(struct trl_node *node,
                                                  trl_condition_fn *condition, const void *subject,
                                                  int64_t timeout_ns)
{
    struct trl_core *core = &node->core;
    int status = trl_likely(node->started) || core->ctx.stopped ? TRL_OK : trl_progress_start(node);
    if (status)
        return status;
    core->ctx.now = trl_now();
    if (!timeout_ns) {
        count_polls(node, 1);
        turn(node);
        if (core->service_due)
            trl_services_pump(node);
        return condition(subject) ? TRL_OK : TRL_EAGAIN;
    }
    return wait_until(node, &(struct trl_waiter){.condition = condition, .subject = subject},
                      trl_until(core->ctx.now, timeout_ns));
}

TRL_HOT int trl_wait(struct trl_node *node, trl_condition_fn *condition, const void *subject,
                     int64_t timeout_ns)
{
    struct trl_core *core = &node->core;
    if (trl_unlikely(timeout_ns < TRL_FOREVER))
        return trl_fail_timeout();
    if (condition(subject))
        return TRL_OK;
    /* Amid a flood of ops, the clock is fresh enough and the answer is near. A wait counts as an
     * op, or a thread that only waits could stop the clock. */
    if (timeout_ns && core->untimed > 1 && !node->driver && node->started && !core->service_due) {
        core->untimed--;
        /* No answer to a lone post is here yet, and its line is best left to the peer a moment. */
        if (node->burst == 1)
            trl_cpu_relax();
        begin_turn(node);
        spin(node, condition(subject) ? 0 : node->run);
        if (trl_likely(condition(subject) && !has_callbacks(node)))
            return TRL_OK;
    }
    return wait_in_full(node, condition, subject, timeout_ns);
}

void trl_wait_for_drain(struct trl_node *node, trl_condition_fn *condition, const void *subject)
{
    if (condition(subject))
        return;
    node->refs++;
    struct trl_waiter self = {.condition = condition, .subject = subject, .quiet = true};
    /* Forcing a link that is already stopping would be no faster, and would hold the lock. */
    while (wait_until(node, &self, node->core.ctx.now + 2 * TRL_DRAIN_MAX) &&
           node->core.ctx.stopping)
        continue;
    node->refs--;
}

static bool has_ended(const void *grant)
{
    return ((const struct trl_grant *)grant)->state == TRL_GRANT_ENDED;
}

void trl_revoke_and_wait(struct trl_node *node, struct trl_grant *grant)
{
    if (trl_grant_drain(grant))
        trl_wait_for_drain(node, has_ended, grant);
    trl_grant_free(grant, false);
}

bool trl_others_wait(struct trl_node *node)
{
    trl_list_each (waiter, &node->waiters, struct trl_waiter, entry)
        if (!pthread_equal(waiter->thread, pthread_self()))
            return true;
    return false;
}

/* Returns when the user's threads may have stopped driving. Until then it leaves them the lock. */
static void stand_by(struct trl_node *node, uint64_t *polls)
{
    bool parked = node->parked = node->driver && node->polls == *polls;
    int64_t nap = node->core.ctx.settings.nap;
    uint64_t seen = node->polls;
    unsigned seq = trl_futex_cond_arm(&node->nap);
    trl_unlock(node);
    do {
        *polls = seen;
        trl_futex_wait(&node->nap.seq, seq, parked ? TRL_NEVER : trl_now() + nap);
        seen = node->polls;
    } while (seen - *polls >= POLLS_PER_NAP && atomic_load(&node->nap.seq) == seq);
    trl_lock(node);
    node->core.ctx.now = trl_now();
    node->parked = false;
}

static void *serve(void *argument)
{
    struct trl_node *node = argument;
    struct trl_core *core = &node->core;
    uint64_t polls = 0;
    trl_lock(node);
    for (int64_t active_at = core->ctx.now = trl_now(); !node->halted;) {
        if (!node->driver && turn(node))
            active_at = core->ctx.now;
        if (!node->driver && has_callbacks(node))
            run_callbacks(node);
        else if (node->driver || node->polls - polls >= POLLS_PER_NAP)
            stand_by(node, &polls);
        else
            rest(node, core->ctx.now - active_at, TRL_NEVER);
    }
    node->thread_running = false;
    trl_futex_cond_broadcast(&node->changed);
    trl_leave_released(node);
    return NULL;
}

int trl_progress_start(struct trl_node *node)
{
    int status = trl_core_check(&node->core);
    if (status || node->started)
        return status;
    status = trl_thread_start(&node->thread, "trl-progress", serve, node);
    if (!status) {
        trl_thread_keep_near(node->thread, trl_memory_numa_node(&node->core.memory));
        node->started = node->thread_running = true;
        node->refs++;
    }
    return status;
}

void trl_progress_halt(struct trl_node *node)
{
    node->halted = true;
    trl_progress_publish(node);
    trl_loop_wake(&node->loop);
    trl_futex_cond_broadcast(&node->nap);
    trl_futex_cond_broadcast(&node->halting);
    while (node->core.service_due)
        trl_services_pump(node);
}
