/* SPDX-License-Identifier: Apache-2.0 */
/* What the core keeps for a service: its callers, and its tasks, which are ops that it ends. */
#pragma once

#include "core/channel.h"

struct trl_service {
    struct trl_core *core;
    struct trl_list entry;
    uint64_t channel_id;
    struct trl_queue *queue;
    struct trl_list callers; /* channels with messages, that it has not opened */
    struct trl_peer *caller; /* while its hook runs; it may have left by then */
    struct trl_list tasks, signalled;
    const struct trl_service_hooks *hooks;
    void *context;
    bool pumping, detached;
};

int trl_service_new(struct trl_core *core, uint64_t channel_id, struct trl_service **out);
/* It has no tasks left. */
void trl_service_free(struct trl_service *service);
/* A message waits on a reserved channel. */
void trl_services_call(struct trl_channel *channel);
void trl_services_stop(struct trl_core *core);
void trl_task_signal(struct trl_op *task);
