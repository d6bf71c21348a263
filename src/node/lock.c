/* SPDX-License-Identifier: Apache-2.0 */
/* Entering and leaving a node. */
#include "node/node.h"

unsigned trl_generation;

static void forked(void)
{
    trl_generation++;
}

static void register_handlers(void)
{
    pthread_atfork(NULL, NULL, forked);
    trl_log_watch_forks();
}

void trl_watch_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_handlers);
}

void trl_futex_cond_wait(struct trl_node *node, struct trl_futex_cond *cond, int64_t until)
{
    unsigned seq = trl_futex_cond_arm(cond);
    trl_unlock(node);
    trl_futex_wait(&cond->seq, seq, until);
    trl_lock(node);
    node->core.ctx.now = trl_now();
}

void trl_step_out(struct trl_node *node)
{
    node->burst = 0;
    trl_progress_publish(node);
    node->refs++;
    node->unlocked++;
    trl_unlock(node);
}

void trl_step_in(struct trl_node *node)
{
    trl_lock(node);
    node->core.ctx.now = trl_now();
    node->refs--;
    if (!--node->unlocked && node->halted)
        trl_futex_cond_broadcast(&node->changed);
}

/* Stepping out runs the deferred work first, so no link still has work in these arenas. */
void trl_empty_trash(struct trl_node *node)
{
    struct trl_list trash;
    trl_list_init(&trash);
    trl_list_splice(&trash, &node->core.memory.trash);
    trl_step_out(node);
    trl_list_each (arena, &trash, struct trl_arena, entry)
        trl_arena_destroy(&node->core.memory, arena);
    trl_step_in(node);
}

static void destroy(struct trl_node *node)
{
    trl_core_free(&node->core);
    trl_lock_destroy(&node->lock);
    free(node);
}

static __attribute__((noinline)) void finish_call(struct trl_node *node)
{
    if (trl_unlikely(!trl_list_empty(&node->core.memory.trash)))
        trl_empty_trash(node);
    trl_progress_publish(node);
    bool last = !node->refs;
    trl_unlock(node);
    if (trl_unlikely(last))
        destroy(node);
    trl_log_flush();
}

/* The deferred work may meet failures of its own, which are not this call's. */
static __attribute__((noinline)) void finish_failed_call(struct trl_node *node)
{
    char message[TRL_ERROR_MAX];
    memcpy(message, trl_last_error(), sizeof(message));
    finish_call(node);
    if (strcmp(message, trl_last_error()) != 0)
        trl_error_set("%s", message);
}

/* Whether a call can leave with no deferred work, and nobody to tell. */
static inline bool is_quiet(const struct trl_node *node)
{
    const struct trl_core *core = &node->core;
    if (node->sleepers || !node->refs || core->ctx.urgent || !trl_list_empty(&node->waiters) ||
        !trl_list_empty(&core->memory.trash) || trl_poll_is_due(node) ||
        atomic_load_explicit(&trl_log_pending, memory_order_relaxed))
        return false;
    return node->burst > TRL_BURST_EAGER || !trl_core_has_deferred(core);
}

TRL_HOT int trl_leave(struct trl_node *node, int status)
{
    if (trl_unlikely(status < 0))
        finish_failed_call(node);
    else if (is_quiet(node))
        trl_unlock(node);
    else
        finish_call(node);
    return status;
}
