/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The kernel's clock and scheduler. Each thread that the library starts is a coroutine, which runs
 * until it sleeps. The user's thread is the real one, and runs the agenda while it sleeps.
 */
#undef _FORTIFY_SOURCE /* it refuses a jump to another stack */
#include <sanitizer/common_interface_defs.h>
#include <setjmp.h>
#include <ucontext.h>

#include "base/log.h"
#include "net.h"

#define THREADS_MAX (1 + 4 * HOSTS_MAX)
#define STACK_SIZE (256 * TRL_KIB)

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

struct thread {
    struct node *node; /* NULL if there is no such thread, or it is the user's and runs */
    void *(*run)(void *);
    void *arg;
    const void *asleep_on;
    bool asleep, started;
    int64_t wakes_at;
    struct trl_timer timer;
    sigjmp_buf context;
    const void *stack;
    size_t stack_size;
};

static struct thread threads[THREADS_MAX];
static struct thread *const user = threads, *self = threads;
static _Alignas(4096) char stacks[THREADS_MAX][STACK_SIZE];

/* ---- Switching ------------------------------------------------------------------------------ */

static void begin_switch(void **frames, struct thread *to)
{
    self = to;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(frames, to->stack, to->stack_size);
}

static void finish_switch(void *frames)
{
    struct thread unused, *from = self == user ? &unused : user;
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(frames, &from->stack, &from->stack_size);
}

static void live(void)
{
    finish_switch(NULL);
    self->run(self->arg);
    self->node = NULL;
    begin_switch(NULL, user);
    siglongjmp(user->context, 1);
}

/* swapcontext would make a system call each time, so a context serves only to start a thread. */
static void switch_to(struct thread *to)
{
    static ucontext_t first;
    static void *frames[THREADS_MAX];
    if (sigsetjmp(self->context, 0)) {
        finish_switch(frames[self - threads]);
        return;
    }
    if (to == user || to->started) {
        begin_switch(&frames[self - threads], to);
        siglongjmp(self->context, 1);
    }
    getcontext(&first);
    first.uc_stack = (stack_t){.ss_sp = stacks[to - threads], .ss_size = STACK_SIZE};
    makecontext(&first, live, 0);
    to->started = true;
    begin_switch(&frames[self - threads], to);
    setcontext(&first);
}

/* ---- Sleeping and waking -------------------------------------------------------------------- */

static void set_alarm(struct thread *thread, int64_t when)
{
    if (when >= thread->wakes_at)
        return;
    thread->wakes_at = when;
    schedule(&thread->timer, when);
}

/* A thread may take a moment to wake, and then finds several events. */
static void rouse(struct thread *thread, int64_t when)
{
    if (when < thread->wakes_at)
        set_alarm(thread,
                  later(when, world.now) + (one_in(4) ? TRL_USEC * (int64_t)any_scale(100) : 0));
}

void wake(struct node *node, int64_t when)
{
    for (struct thread *thread = threads; thread != threads + THREADS_MAX; thread++)
        if (thread->asleep && thread->asleep_on == &node->base.loop)
            rouse(thread, when);
}

static void wake_sleepers(const void *on)
{
    if (world.options.sabotage == SABOTAGE_WAKE && world.current->alive &&
        on == &world.current->base.loop)
        return;
    for (struct thread *thread = threads; thread != threads + THREADS_MAX; thread++)
        if (thread->asleep && thread->asleep_on == on)
            rouse(thread, world.now);
}

static void resume(struct trl_timer *timer)
{
    struct thread *thread = trl_container(timer, struct thread, timer);
    struct node *node = thread->node;
    if (node->paused_until > world.now) {
        schedule(timer, node->paused_until);
        return;
    }
    thread->asleep = false;
    if (thread == user)
        return;
    ops_check_deadlines(node);
    world.current = node;
    world.depth = 1;
    switch_to(thread);
    observe(node);
}

static void sleep_on(const void *on, int64_t until)
{
    struct node *node = self->node = world.current;
    unsigned depth = world.depth, service_locks = trl_log_holds;
    bool on_loop = on == &node->base.loop;
    /* Nothing hears a condition's signal, and a wait on one may end early. */
    if (on && !on_loop && service_locks)
        until = trl_sooner(until, world.now + TRL_MSEC);
    self->asleep = true;
    self->asleep_on = on;
    self->wakes_at = TRL_NEVER;
    self->timer.fire = resume;
    set_alarm(self, on ? until : world.now + TRL_USEC * (int64_t)any_scale(200));
    if (on_loop)
        rouse(self, links_next(node));

    node->service_locked += service_locks;
    trl_log_holds = 0;
    if (self == user) {
        observe(node);
        while (user->asleep)
            run_next();
    } else {
        switch_to(user);
    }
    node->service_locked -= service_locks;
    trl_log_holds = service_locks;
    world.current = node;
    world.depth = depth;
}

void threads_check(struct node *node)
{
    const struct trl_core *core = &node->base.core;
    int64_t due = trl_timers_next(&core->ctx.timers), wakes_at = TRL_NEVER;
    /* A thread that waits for a drain runs no service. */
    if (trl_core_has_deferred(core) || (core->service_due && !node->base.driver))
        due = world.now;
    for (const struct thread *thread = threads; thread != threads + THREADS_MAX; thread++)
        if (thread->asleep && thread->node == node)
            wakes_at = trl_sooner(wakes_at, thread->wakes_at);
    check(!node->alive || due == TRL_NEVER || wakes_at - PROMPTLY <= later(due, world.now),
          "node %u sleeps through work that is due", node->name);
}

/* ---- The other hooks ------------------------------------------------------------------------ */

static int start(void *(*run)(void *), void *arg)
{
    struct thread *thread = user + 1;
    while (thread->node)
        check(++thread != threads + THREADS_MAX, "the nodes have too many threads");
    *thread = (struct thread){.node = world.current,
                              .run = run,
                              .arg = arg,
                              .asleep = true,
                              .wakes_at = TRL_NEVER,
                              .timer.fire = resume,
                              .stack = stacks[thread - threads],
                              .stack_size = STACK_SIZE};
    rouse(thread, world.now);
    return TRL_OK;
}

/* Time passes with each look, or a thread that polls would never think itself idle. */
static int64_t read_clock(void)
{
    return ++world.now;
}

static int dispatch(void *loop)
{
    return links_poll(&trl_container(loop, struct node, base.loop)->rails[CONTROL]->base);
}

void threads_init(void)
{
    static const struct trl_os_hooks hooks = {read_clock, start, sleep_on, wake_sleepers, dispatch};
    trl_os_hooks = &hooks;
}
