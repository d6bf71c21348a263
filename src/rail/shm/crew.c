/* SPDX-License-Identifier: Apache-2.0 */
/* Threads for large host reads. One starts only when the others are all busy. */
#include <stdlib.h>

#include "base/os.h"
#include "rail/shm/shm.h"

void trl_shm_crew_init(struct trl_shm_crew *crew)
{
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->posted, NULL);
    pthread_cond_init(&crew->ended, NULL);
    trl_list_init(&crew->todo);
    trl_list_init(&crew->done);
}

void trl_shm_crew_close(struct trl_shm_crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    crew->closing = true;
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_broadcast(&crew->posted);
    for (unsigned i = 0; i < crew->started; i++)
        pthread_join(crew->threads[i], NULL);
    free(crew->threads);
    pthread_cond_destroy(&crew->ended);
    pthread_cond_destroy(&crew->posted);
    pthread_mutex_destroy(&crew->lock);
}

static void *worker(void *arg)
{
    struct trl_shm_rail *rail = arg;
    struct trl_shm_crew *crew = &rail->crew;
    pthread_mutex_lock(&crew->lock);
    while (!crew->closing) {
        struct trl_work *work = trl_list_first(&crew->todo, struct trl_work, entry);
        if (!work) {
            pthread_cond_wait(&crew->posted, &crew->lock);
            continue;
        }
        struct trl_shm_link *link = trl_shm_read_of(work)->link;
        trl_list_remove(&work->entry);
        link->borrowed.running++;
        pthread_mutex_unlock(&crew->lock);

        trl_shm_copy(work);

        pthread_mutex_lock(&crew->lock);
        link->borrowed.running--;
        crew->unfinished--;
        trl_list_append(&crew->done, &work->entry);
        atomic_store(&crew->has_done, true);
        pthread_mutex_unlock(&crew->lock);
        pthread_cond_signal(&crew->ended);
        trl_loop_wake(rail->base.env->loop);
        pthread_mutex_lock(&crew->lock);
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

static void hire(struct trl_shm_rail *rail)
{
    struct trl_shm_crew *crew = &rail->crew;
    unsigned most = (unsigned)rail->base.env->settings->workers;
    if (!crew->threads)
        crew->threads = calloc(most, sizeof(*crew->threads));
    if (crew->threads && crew->started < most &&
        !trl_thread_start(&crew->threads[crew->started], "trl-shm", worker, rail))
        crew->started++;
}

bool trl_shm_crew_give(struct trl_shm_rail *rail, struct trl_work *work)
{
    struct trl_shm_crew *crew = &rail->crew;
    pthread_mutex_lock(&crew->lock);
    if (crew->unfinished >= crew->started)
        hire(rail);
    bool taken = crew->started > 0;
    if (taken) {
        trl_list_append(&crew->todo, &work->entry);
        crew->unfinished++;
    }
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_signal(&crew->posted);
    return taken;
}

void trl_shm_crew_collect(struct trl_shm_crew *crew, struct trl_list *out)
{
    pthread_mutex_lock(&crew->lock);
    trl_list_splice(out, &crew->done);
    atomic_store(&crew->has_done, false);
    pthread_mutex_unlock(&crew->lock);
}

unsigned trl_shm_crew_withdraw(struct trl_shm_crew *crew, struct trl_shm_link *link,
                               struct trl_list *out)
{
    pthread_mutex_lock(&crew->lock);
    unsigned count = trl_shm_reads_move(out, &crew->todo, link);
    crew->unfinished -= count;
    while (link->borrowed.running)
        pthread_cond_wait(&crew->ended, &crew->lock);
    count += trl_shm_reads_move(out, &crew->done, link);
    atomic_store(&crew->has_done, !trl_list_empty(&crew->done));
    pthread_mutex_unlock(&crew->lock);
    return count;
}
