/* SPDX-License-Identifier: Apache-2.0 */
/* Decides when a GPU's copies and checksums are launched, and which share a launch. Also marks the
 * caller's streams. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "mem/cuda/copy.h"

/* A batch for a bounce buffer stays small, so that the network need not wait long for its start. */
#define HOST_BATCH_MAX (2 * TRL_MIB)
/* Each block takes the driver about a microsecond. Were a whole window of them submitted in one go,
 * the first fragment would wait for the last, and the network for both. */
#define BLOCKS_PER_TEST 64

#define JOBS_AT_START 32

/* A batch of copies, or a mark. */
struct job {
    struct job *next;
    void *event;
    struct trl_copy_batch batch;
    struct queue *queue; /* NULL for a mark */
    unsigned users;      /* copies that have not ended */
    int status;          /* of the launch */
    char *message;       /* with a failure */
    bool growing;        /* its copies are `batched`, so more may come before the next test */
    bool queued, done;
};

/* The jobs of one stream that have not been launched. */
struct queue {
    struct job *first, *last;
    struct job *kernel; /* the latest that moves bounce buffers by a kernel, until it has ended */
    uint64_t submitted; /* blocks, since the last test */
};

struct trl_copy_engine {
    unsigned index;
    struct job *idle;
    struct queue queues[TRL_GPU_STREAMS];
    struct trl_row_store rows;
};

static void put_job(struct trl_copy_engine *engine, struct job *job)
{
    if (job->queue && job->queue->kernel == job)
        job->queue->kernel = NULL;
    trl_cuda_kernel_release(&job->batch);
    free(job->message);
    *job = (struct job){.next = engine->idle, .event = job->event};
    engine->idle = job;
}

static int add_job(struct trl_copy_engine *engine)
{
    struct job *job = calloc(1, sizeof(*job));
    if (!job)
        return trl_fail_memory();
    int result = trl_cu.cuEventCreate(&job->event, CU_EVENT_NO_TIMING);
    if (result)
        free(job);
    else
        put_job(engine, job);
    return trl_cuda_check(result, "cannot create a CUDA event");
}

static int take_job(struct trl_copy_engine *engine, struct job **job)
{
    int status = engine->idle ? TRL_OK : add_job(engine);
    *job = engine->idle;
    if (*job)
        engine->idle = (*job)->next;
    return status;
}

int trl_cuda_copy_engine_open(unsigned index, struct trl_copy_engine **engine)
{
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(index, &guard);
    if (status)
        return status;
    struct trl_copy_engine *made = calloc(1, sizeof(*made));
    if (!made) {
        trl_gpu_leave(&guard);
        return trl_fail_memory();
    }
    made->index = index;
    status = trl_row_store_fill(&made->rows);
    for (int i = 0; !status && i < JOBS_AT_START; i++)
        status = add_job(made);
    trl_gpu_leave(&guard);
    if (status)
        trl_cuda_copy_engine_close(made);
    else
        *engine = made;
    return status;
}

void trl_cuda_copy_engine_close(struct trl_copy_engine *engine)
{
    struct trl_gpu_guard guard;
    bool alive = !trl_gpu_enter(engine->index, &guard);
    while (engine->idle) {
        struct job *job = engine->idle;
        engine->idle = job->next;
        if (alive)
            trl_cu.cuEventDestroy(job->event);
        free(job);
    }
    trl_row_store_free(&engine->rows, alive);
    if (alive)
        trl_gpu_leave(&guard);
    free(engine);
}

static uint64_t bytes_of(const struct trl_copy *copy)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < copy->count; i++)
        bytes += copy->blocks[i].size;
    return bytes;
}

static bool stages_by_kernel(const struct trl_gpu *gpu, const struct trl_copy_batch *batch)
{
    return batch->copies->other_host && !batch->copies->digest &&
           !trl_cuda_memcpy_suits(gpu, batch);
}

static int launch(struct trl_copy_engine *engine, struct job *job, const struct trl_gpu *gpu,
                  void *stream)
{
    struct trl_copy_batch *batch = &job->batch;
    if (trl_cuda_kernel_is_cached(&engine->rows, batch->copies))
        return trl_cuda_kernel(&engine->rows, gpu, batch, stream);
    if (!batch->bytes)
        batch->bytes = bytes_of(batch->copies);
    if (trl_cuda_memcpy_suits(gpu, batch)) {
        job->queue->submitted += batch->blocks;
        return trl_cuda_memcpy(gpu, batch, stream);
    }
    if (batch->copies->digest && !gpu->digest)
        return trl_fail(
            TRL_ENOTSUP,
            "cuda:%u makes no checksums, since its kernels did not load; " TRL_KERNEL_CURE,
            engine->index);
    if (stages_by_kernel(gpu, batch))
        job->queue->kernel = job;
    return trl_cuda_kernel(&engine->rows, gpu, batch, stream);
}

/* Takes the queue's first job off it. A failure stays in the job, for each of its copies. */
static void dequeue(struct queue *queue, int status)
{
    struct job *job = queue->first;
    queue->first = job->next;
    if (!queue->first)
        queue->last = NULL;
    job->queued = false;
    job->status = status;
    if (status)
        job->message = strdup(trl_last_error());
}

static void launch_first(struct trl_copy_engine *engine, const struct trl_gpu *gpu,
                         struct queue *queue)
{
    void *stream = gpu->streams[queue - engine->queues];
    int status = launch(engine, queue->first, gpu, stream);
    if (!status)
        status = trl_cuda_check(trl_cu.cuEventRecord(queue->first->event, stream),
                                "cannot track a copy");
    /* Part of it may be running, and a failure hands the memory back. */
    if (status)
        trl_cu.cuStreamSynchronize(stream);
    dequeue(queue, status);
}

/*
 * On a busy GPU each kernel waits for one of the caller's to end, however little it has to copy. So
 * only one is in flight, and the next takes all that has come meanwhile.
 */
static bool is_held_back(const struct trl_gpu *gpu, const struct queue *queue)
{
    return queue->submitted >= BLOCKS_PER_TEST ||
           (queue->kernel && stages_by_kernel(gpu, &queue->first->batch) &&
            trl_cu.cuEventQuery(queue->kernel->event) == CU_NOT_READY);
}

/* `later` is a batch of one copy. */
static bool can_join(const struct trl_gpu *gpu, const struct job *job,
                     const struct trl_copy_batch *later)
{
    /* A lease that lapses fails the whole batch, and only a copy with one is then repeated. */
    if (!job->batch.until != !later->until)
        return false;
    if (job->growing && later->copies->batched && !later->copies->digest &&
        (!later->copies->other_host || later->bytes < HOST_BATCH_MAX))
        return true;
    return stages_by_kernel(gpu, &job->batch) && stages_by_kernel(gpu, later) &&
           job->batch.blocks + later->blocks <= TRL_TABLE_ROWS / 2;
}

static int enqueue(struct trl_copy_engine *engine, struct trl_copy *copy, const struct trl_gpu *gpu)
{
    enum trl_gpu_stream host = copy->to_local ? TRL_GPU_FROM_HOST : TRL_GPU_TO_HOST;
    struct queue *queue =
        &engine->queues[copy->other_host && !copy->digest ? host : TRL_GPU_DEVICE];
    bool batched = copy->batched && !copy->digest && gpu->gather;
    copy->next = NULL;
    struct trl_copy_batch one = {.copies = copy, .blocks = copy->count, .until = copy->until};
    if (batched || copy->other_host)
        one.bytes = bytes_of(copy);

    struct job *job = queue->last;
    if (job && can_join(gpu, job, &one)) {
        copy->next = job->batch.copies;
        job->batch.copies = copy;
        job->batch.blocks += one.blocks;
        job->batch.bytes += one.bytes;
        job->batch.until = trl_sooner(job->batch.until, one.until);
    } else {
        int status = take_job(engine, &job);
        if (!job)
            return status;
        *job = (struct job){.event = job->event, .batch = one, .queue = queue, .queued = true};
        *(queue->last ? &queue->last->next : &queue->first) = job;
        queue->last = job;
    }
    job->users++;
    job->growing = batched && (!copy->other_host || job->batch.bytes < HOST_BATCH_MAX);
    copy->token = job;
    while (queue->first && !(queue->first == job && job->growing) && !is_held_back(gpu, queue))
        launch_first(engine, gpu, queue);
    return TRL_OK;
}

int trl_cuda_copy_start(struct trl_copy_engine *engine, struct trl_copy *copy)
{
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(engine->index, &guard);
    if (status)
        return status;
    status = enqueue(engine, copy, guard.gpu);
    trl_gpu_leave(&guard);
    return status;
}

static int query(const struct job *job, bool wait, const char *what)
{
    if (job->queued)
        return TRL_EAGAIN;
    if (job->status)
        return trl_fail(job->status, "%s", job->message ? job->message : what);
    int result = wait ? trl_cu.cuEventSynchronize(job->event) : trl_cu.cuEventQuery(job->event);
    return result == CU_NOT_READY ? TRL_EAGAIN : trl_cuda_check(result, what);
}

/* Launches more only if the job has not ended, so that the caller first acts on those that have. */
static int test_job(struct trl_copy_engine *engine, struct job *job, bool wait, const char *what)
{
    if (wait)
        trl_assert_unlocked();
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(engine->index, &guard);
    if (status) {
        while (job->queued)
            dequeue(job->queue, status);
        return status;
    }
    while (wait && job->queued)
        launch_first(engine, guard.gpu, job->queue);
    status = query(job, wait, what);
    for (struct queue *queue = engine->queues; queue < engine->queues + TRL_GPU_STREAMS; queue++) {
        queue->submitted = 0;
        while (status == TRL_EAGAIN && queue->first && !is_held_back(guard.gpu, queue))
            launch_first(engine, guard.gpu, queue);
    }
    trl_gpu_leave(&guard);
    return status;
}

int trl_cuda_copy_test(struct trl_copy_engine *engine, struct trl_copy *copy, bool wait)
{
    struct job *job = copy->token;
    int status = job->done ? TRL_OK
                           : test_job(engine, job, wait,
                                      copy->digest ? "a GPU checksum failed" : "a GPU copy failed");
    if (status == TRL_EAGAIN)
        return status;
    job->done = !status;
    if (!status && copy->digest)
        copy->sum += trl_cuda_kernel_sum(&job->batch);
    if (!--job->users)
        put_job(engine, job);
    copy->token = NULL;
    return status;
}

int trl_cuda_mark(struct trl_copy_engine *engine, void *stream, void **mark)
{
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(engine->index, &guard);
    if (status)
        return status;
    struct job *job = NULL;
    status = take_job(engine, &job);
    if (job) {
        status = trl_cuda_record(job->event, stream);
        if (status)
            put_job(engine, job);
        else
            *mark = job;
    }
    trl_gpu_leave(&guard);
    return status;
}

int trl_cuda_mark_test(struct trl_copy_engine *engine, void *mark)
{
    return test_job(engine, mark, false, "the work on the op's stream failed");
}

/* Recording an event again forgets what it was waiting for. */
void trl_cuda_mark_free(struct trl_copy_engine *engine, void *mark)
{
    put_job(engine, mark);
}
