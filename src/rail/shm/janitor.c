/* SPDX-License-Identifier: Apache-2.0 */
/* A thread that unmaps peers' device memory. That waits for the kernels now running, which may in
 * turn be waiting for this node, so it must not happen under the node's lock. */
#include <stdlib.h>

#include "base/os.h"
#include "rail/shm/shm.h"

static void unmap(struct trl_shm_view *view)
{
    trl_kind_of(&view->mem)->detach(&view->mem);
    free(view);
}

static void *sweep(void *arg)
{
    struct trl_shm_janitor *janitor = arg;
    pthread_mutex_lock(&janitor->lock);
    while (janitor->views) {
        struct trl_shm_view *view = janitor->views;
        janitor->views = view->next;
        pthread_mutex_unlock(&janitor->lock);
        unmap(view);
        pthread_mutex_lock(&janitor->lock);
    }
    janitor->sweeping = false;
    pthread_mutex_unlock(&janitor->lock);
    return NULL;
}

void trl_shm_janitor_wait(struct trl_shm_janitor *janitor)
{
    if (janitor->joinable)
        pthread_join(janitor->thread, NULL);
    janitor->joinable = false;
}

void trl_shm_janitor_give(struct trl_shm_janitor *janitor, struct trl_shm_view *view)
{
    if (trl_mem_is_host(&view->mem)) {
        unmap(view);
        return;
    }
    pthread_mutex_lock(&janitor->lock);
    view->next = janitor->views;
    janitor->views = view;
    bool sweeping = janitor->sweeping;
    janitor->sweeping = true;
    pthread_mutex_unlock(&janitor->lock);
    if (sweeping)
        return;
    trl_shm_janitor_wait(janitor); /* the last thread, which has finished */
    janitor->joinable = !trl_thread_start(&janitor->thread, "trl-shm-unmap", sweep, janitor);
    if (!janitor->joinable)
        sweep(janitor);
}
