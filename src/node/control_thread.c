/* SPDX-License-Identifier: Apache-2.0 */
/* The control threads, which run slow jobs. Each rail has its own, and so has the node's memory, so
 * a port whose neighbours do not answer holds up nothing else. */
#include "node/node.h"

struct control_thread {
    struct trl_list entry, jobs;
    struct trl_node *node;
    const void *owner;
    struct trl_futex_cond wakeup;
    pthread_t thread;
    bool stopping, ended;
};

static void *serve(void *argument)
{
    struct control_thread *self = argument;
    struct trl_node *node = self->node;
    trl_enter(node);
    for (;;) {
        struct trl_control_job *job = trl_list_first(&self->jobs, struct trl_control_job, entry);
        if (job) {
            trl_list_remove(&job->entry);
            job->run(job);
            node->burst = 0;
            trl_progress_publish(node);
            trl_loop_wake(&node->loop);
        } else if (self->stopping) {
            break;
        } else {
            trl_futex_cond_wait(node, &self->wakeup, TRL_NEVER);
        }
    }
    self->ended = true;
    trl_futex_cond_broadcast(&node->changed);
    trl_unlock(node);
    return NULL;
}

static struct trl_node *node_of(struct trl_runner *runner)
{
    return trl_container(runner, struct trl_node, runner);
}

static int thread_of(struct trl_node *node, const void *owner, struct control_thread **out)
{
    trl_list_each (thread, &node->control_threads, struct control_thread, entry) {
        *out = thread;
        if (thread->owner == owner)
            return TRL_OK;
    }
    struct control_thread *made = *out = malloc(sizeof(*made));
    if (!made)
        return trl_fail_memory();
    *made = (struct control_thread){.node = node, .owner = owner};
    trl_list_init(&made->jobs);
    int status = trl_thread_start(&made->thread, "trl-control", serve, made);
    if (status)
        free(made);
    else
        trl_list_append(&node->control_threads, &made->entry);
    return status;
}

static int submit(struct trl_runner *runner, const void *owner, struct trl_control_job *job)
{
    struct control_thread *thread;
    int status = thread_of(node_of(runner), owner, &thread);
    if (!status && trl_list_empty(&job->entry)) {
        trl_list_append(&thread->jobs, &job->entry);
        trl_futex_cond_broadcast(&thread->wakeup);
    }
    return status;
}

static void unlock(struct trl_runner *runner)
{
    trl_step_out(node_of(runner));
}

static void lock(struct trl_runner *runner)
{
    trl_step_in(node_of(runner));
}

void trl_control_threads_init(struct trl_node *node)
{
    node->runner = (struct trl_runner){submit, unlock, lock};
    trl_list_init(&node->control_threads);
}

void trl_control_threads_finish(struct trl_node *node)
{
    for (struct control_thread *thread;
         (thread = trl_list_first(&node->control_threads, struct control_thread, entry));) {
        thread->stopping = true;
        trl_futex_cond_broadcast(&thread->wakeup);
        while (!thread->ended)
            trl_futex_cond_wait(node, &node->changed, TRL_NEVER);
        if (!trl_os_hooks)
            pthread_join(thread->thread, NULL);
        trl_list_remove(&thread->entry);
        free(thread);
    }
}
