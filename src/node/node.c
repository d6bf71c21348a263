/* SPDX-License-Identifier: Apache-2.0 */
/* A node's life: what it opens, and the order in which it stops and closes. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "mem/mapped.h"
#include "node/handshake.h"

static int draw_random(struct trl_core *core, uint64_t *value)
{
    struct trl_node *node = trl_node_of(core);
    if (!node->entropy_left) {
        int status = trl_random(node->entropy, sizeof(node->entropy));
        if (status)
            return status;
        node->entropy_left = TRL_COUNT(node->entropy);
    }
    *value = node->entropy[--node->entropy_left];
    return TRL_OK;
}

static const struct trl_core_hooks hooks = {
    .random = draw_random,
    .clock = trl_now,
    .inbox = trl_inbox_changed,
    .redial = trl_handshake_redial,
    .parted = trl_handshake_part,
};

static const char *choose(const char *option, const char *variable, const char *standard)
{
    if (option && *option)
        return option;
    const char *value = variable ? getenv(variable) : NULL;
    return value && *value ? value : standard;
}

static int make_credential(struct trl_node *node, const char *secret)
{
    uint64_t token[TRL_TOKEN_DIGITS / 16];
    if (secret)
        return trl_credential_make(&node->credential, true, secret);
    int status = trl_random(token, sizeof(token));
    if (status)
        return status;
    size_t used = strlen(node->address);
    snprintf(node->address + used, sizeof(node->address) - used, "/%016" PRIx64 "%016" PRIx64,
             token[0], token[1]);
    return trl_credential_make(&node->credential, false, node->address + used + 1);
}

static int set_up(struct trl_node *node, const struct trl_node_opts *opts)
{
    struct trl_core *core = &node->core;
    node->maps = trl_maps_open();
    int status = trl_loop_open(&node->loop);
    if (!status)
        status = trl_settings_load(&core->ctx.settings, opts->settings);
    if (!status)
        status = trl_address_listen(node, choose(opts->listen, NULL, NULL));
    if (!status)
        trl_listener_serve(node->listener, TRL_PURPOSE_HANDSHAKE, trl_handshake_answer, node);
    if (!status)
        status = make_credential(node, choose(opts->secret, "TENSORRAIL_SECRET", NULL));
    node->env = (struct trl_rail_env){.settings = &core->ctx.settings,
                                      .up = &trl_core_upcalls,
                                      .loop = &node->loop,
                                      .listener = node->listener,
                                      .runner = &node->runner,
                                      .copy_engines = &core->memory.copy_engines,
                                      .redialled = trl_handshake_answer_again,
                                      .node = node};
    if (!status)
        status = trl_rails_open(node, choose(opts->rails, "TENSORRAIL_RAILS", "auto"),
                                choose(opts->near, NULL, NULL));
    return status ? status : trl_core_open(core);
}

static void tear_down(struct trl_node *node)
{
    trl_metrics_file_close(node);
    trl_list_each (topic, &node->core.rma->topics, struct trl_topic, entry)
        trl_inbox_close(&topic->inbox);
    trl_core_close(&node->core);
    trl_listener_close(node->listener);
    trl_loop_close(&node->loop);
    if (node->maps >= 0)
        close(node->maps);
    trl_inbox_close(&node->core.arrivals);
    free(node->scratch);
}

int trl_node_init(struct trl_node *node, const struct trl_core_hooks *core_hooks)
{
    trl_lock_init(&node->lock);
    trl_list_init(&node->waiters);
    trl_list_init(&node->callers);
    trl_list_init(&node->ranges);
    trl_control_threads_init(node);
    node->generation = trl_generation;
    int status = trl_core_init(&node->core, core_hooks);
    node->core.memory.runner = &node->runner;
    return status;
}

int trl_node_create(const struct trl_node_opts *opts, struct trl_node **out)
{
    struct trl_node *node = calloc(1, sizeof(*node));
    if (!node)
        return trl_fail_memory();
    trl_watch_forks();
    trl_settings_log_strays();
    int status = trl_node_init(node, &hooks);
    if (status) {
        free(node);
        return status;
    }

    status = set_up(node, opts);
    trl_enter(node);
    if (!status)
        status = trl_metrics_file_open(node);
    if (status)
        tear_down(node);
    else
        *out = node;
    return trl_leave_with_handle(node, status);
}

static bool has_no_peers(const void *node)
{
    return trl_list_empty(&((const struct trl_node *)node)->core.peers);
}

void trl_node_halt(struct trl_node *node)
{
    struct trl_core *core = &node->core;
    if (node->halted)
        return;
    core->ctx.stopped = true;
    trl_listener_serve(node->listener, TRL_PURPOSE_HANDSHAKE, NULL, NULL);
    trl_handshake_drop_callers(node);
    trl_list_each (peer, &core->peers, struct trl_peer, entry)
        trl_conn_leave(&peer->conn);
    trl_wait(node, has_no_peers, node, core->ctx.settings.linger);
    if (node->halted)
        return;
    trl_core_stop(core);
    trl_listener_hang_up(node->listener);
    trl_progress_halt(node);
}

/* A log sink may close the node from the progress thread, which cannot wait for itself. */
static bool is_over(const struct trl_node *node)
{
    return node->halted && (!node->thread_running || pthread_equal(node->thread, pthread_self()));
}

int trl_node_await_halt(struct trl_node *node, int64_t timeout_ns)
{
    int64_t until = trl_until(node->core.ctx.now, timeout_ns);
    node->refs++;
    while (!node->halted && node->core.ctx.now < until)
        trl_futex_cond_wait(node, &node->halting, until);
    /* Once it has halted, the thread's end is a matter of moments. */
    while (node->halted && !is_over(node))
        trl_futex_cond_wait(node, &node->changed, TRL_NEVER);
    node->refs--;
    return is_over(node) ? TRL_OK : trl_fail(TRL_EAGAIN, "the node still runs");
}

void trl_node_shut_down(struct trl_node *node)
{
    trl_node_halt(node);
    trl_control_threads_finish(node);
    while (!is_over(node) || node->unlocked || !trl_list_empty(&node->ranges) ||
           trl_others_wait(node) || trl_others_pump(node))
        trl_futex_cond_wait(node, &node->changed, TRL_NEVER);
    tear_down(node);
    pthread_t thread = node->thread;
    bool started = node->started;
    trl_leave_released(node);
    if (started && pthread_equal(thread, pthread_self()))
        pthread_detach(thread);
    else if (started)
        pthread_join(thread, NULL);
}
