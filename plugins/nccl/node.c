/* SPDX-License-Identifier: Apache-2.0 */
/* A device's lock, its node, and the queue on which all of its ops end. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "plugin.h"

#define POLL_BATCH 32

/* A mutex is not fair, and NCCL's progress thread never rests. */
void device_lock(struct device *device)
{
    if (atomic_load_explicit(&device->contenders, memory_order_relaxed))
        sched_yield();
    if (!pthread_mutex_trylock(&device->mutex))
        return;
    atomic_fetch_add_explicit(&device->contenders, 1, memory_order_relaxed);
    pthread_mutex_lock(&device->mutex);
    atomic_fetch_sub_explicit(&device->contenders, 1, memory_order_relaxed);
}

void device_unlock(struct device *device)
{
    pthread_mutex_unlock(&device->mutex);
}

static void close_node(struct device *device)
{
    flusher_close(device);
    connections_close(device);
    requests_free_spares(device);
    /* Goodbyes come and fail until the node has stopped, and the library warns of unread ones. */
    trl_node_stop(device->node);
    if (device->queue)
        device_poll(device, 0);
    for (struct trl_notification *unread; !trl_topic_next(device->node, 0, 0, &unread);)
        trl_notification_release(unread);
    trl_node_close(device->node);
    trl_queue_release(device->queue);
    free(device->comms);
    device->node = NULL;
    device->queue = NULL;
    device->comms = NULL;
    device->capacity = device->cursor = 0;
    log_release();
}

static nccl_result open_node(struct device *device)
{
    log_hold();
    int status = trl_node_open(&TRL_INIT(trl_node_opts, .listen = device->endpoint,
                                         .rails = device->rails, .settings = tuning.settings),
                               &device->node);
    if (!status)
        status = trl_queue_create(device->node, &device->queue);
    if (!status)
        status = trl_node_start(device->node);
    if (!status)
        return NCCL_OK;
    nccl_result result = fail_call(status, device->name);
    close_node(device);
    return result;
}

nccl_result device_enter(int index, struct device **device)
{
    nccl_result result = device_find(index, device);
    if (result)
        return result;
    device_lock(*device);
    result = (*device)->node ? NCCL_OK : open_node(*device);
    if (result)
        device_unlock(*device);
    return result;
}

void device_leave(struct device *device)
{
    if (device->node && !device->comm_count && !device->pins)
        close_node(device);
    device_unlock(device);
}

void device_poll(struct device *device, int64_t timeout_ns)
{
    struct trl_result results[POLL_BATCH];
    char why[512];
    for (bool more = true; more; timeout_ns = 0) {
        results[0].struct_size = sizeof(*results);
        int count = trl_queue_poll(device->queue, results, POLL_BATCH, timeout_ns);
        /* A failure ends a batch, and completions make calls that replace its message. */
        bool failed = count > 0 && results[count - 1].status;
        if (failed)
            snprintf(why, sizeof(why), "%s", trl_last_error());
        for (int i = 0; i < count; i++) {
            struct completion *completion = results[i].user;
            completion->run(completion, &results[i], why);
        }
        more = failed || count == POLL_BATCH;
    }
}
