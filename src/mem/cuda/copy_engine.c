/* SPDX-License-Identifier: Apache-2.0 */
/* Asynchronous copies and checksums on a GPU, and marks on the caller's streams. */
#include <stdlib.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "base/error.h"
#include "mem/cuda/copy.h"
#include "mem/digest.h"

/* Large blocks are cut so that no warp has much more than an even share of the bytes. */
#define SHARES 16384
#define RANGE_MIN (4 * TRL_KIB)

/* A batch for a bounce buffer stays small, so that the network need not wait long for its start. */
#define HOST_BATCH_MAX (2 * TRL_MIB)

#define TABLE_ROWS 65536
#define TABLES_AT_START 3
#define JOBS_AT_START 32
#define CACHE_ENTRIES 8
#define CACHE_ROWS (UINT64_C(2) * SHARES)

/* A pinned descriptor table. Rows are allocated in order, and all are freed with the last user. */
struct table {
    struct table *next;
    struct trl_gather_desc *rows;
    uint64_t capacity, used;
    unsigned users;
};

/* A running copy, a batch of them that share a launch, or a mark. */
struct job {
    struct job *next;
    void *event;
    struct table *table;
    struct trl_gather_desc *rows; /* its part of the table */
    uint64_t row_count;
    struct trl_copy *copies; /* until they are launched */
    uint64_t blocks, bytes;
    int64_t until;  /* the earliest of theirs */
    unsigned users; /* copies that have not ended */
    int status;     /* of the launch */
    bool done;
};

/*
 * An entry of the descriptor cache, which keeps the rows of recent block lists in the GPU's memory:
 * writing them and fetching them over the bus takes longer than the copy. Only one stream uses the
 * cache, so an entry can be overwritten at once.
 */
struct cache_entry {
    uint64_t list, used_at, row_count;
    uint32_t count;
    bool to_local;
};

struct trl_copy_engine {
    unsigned index;
    struct job *idle;
    struct job *open[TRL_GPU_STREAMS]; /* batches that may still grow */
    struct table *tables;
    char *cache_rows; /* of all cache entries; NULL until one is needed */
    uint64_t clock;
    struct cache_entry cache[CACHE_ENTRIES];
};

static int add_table(struct trl_copy_engine *engine, uint64_t capacity)
{
    struct table *table = malloc(sizeof(*table));
    if (!table)
        return trl_fail_memory();
    void *rows = NULL;
    int result = trl_cu.cuMemHostAlloc(&rows, capacity * sizeof(struct trl_gather_desc),
                                       CU_HOST_PORTABLE_MAPPED);
    if (result) {
        free(table);
        return trl_cuda_check(result, "cannot allocate pinned memory for a block list");
    }
    *table = (struct table){.next = engine->tables, .rows = rows, .capacity = capacity};
    engine->tables = table;
    return TRL_OK;
}

static int find_table(struct trl_copy_engine *engine, uint64_t rows, struct table **found)
{
    for (struct table *table = engine->tables; table; table = table->next) {
        if (table->capacity - table->used >= rows) {
            *found = table;
            return TRL_OK;
        }
    }
    uint64_t capacity = TABLE_ROWS;
    while (capacity < rows)
        capacity *= 2;
    int status = add_table(engine, capacity);
    *found = engine->tables;
    return status;
}

static void put_job(struct trl_copy_engine *engine, struct job *job)
{
    if (job->table && !--job->table->users)
        job->table->used = 0;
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
    for (int i = 0; !status && i < TABLES_AT_START; i++)
        status = add_table(made, TABLE_ROWS);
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
    while (engine->tables) {
        struct table *table = engine->tables;
        engine->tables = table->next;
        if (alive)
            trl_cu.cuMemFreeHost(table->rows);
        free(table);
    }
    if (alive && engine->cache_rows)
        trl_cu.cuMemFree(engine->cache_rows);
    if (alive)
        trl_gpu_leave(&guard);
    free(engine);
}

/* Bypasses the CPU's cache, which would first fetch each line that only the GPU will read. */
static void write_row(struct trl_gather_desc *row, uint64_t to_or_number, uint64_t from,
                      uint64_t size)
{
#if defined(__x86_64__)
    _mm_stream_si64((long long *)&row->number, (long long)to_or_number);
    _mm_stream_si64((long long *)&row->from, (long long)from);
    _mm_stream_si64((long long *)&row->size, (long long)size);
#else
    *row = (struct trl_gather_desc){.number = to_or_number, .from = from, .size = size};
#endif
}

/* Takes the copy by value: the rows cannot alias it then, and its fields stay in registers. */
static uint64_t write_copy_rows(struct trl_copy copy, bool absolute, uint64_t limit,
                                struct trl_gather_desc *rows)
{
    uint64_t to = absolute ? (uintptr_t)trl_copy_target(&copy) : 0;
    uint64_t from = absolute ? (uintptr_t)trl_copy_source(&copy) : 0;
    struct trl_gather_desc *row = rows;
    uint64_t before = 0;
    for (uint32_t i = 0; i < copy.count; i++) {
        struct trl_gather_desc desc = trl_copy_desc(&copy, i, before);
        before += desc.size;
        desc.to += to;
        desc.from += from;
        uint64_t at = 0;
        for (; desc.size - at > limit; at += limit)
            write_row(row++, desc.to + at, desc.from + at, limit);
        write_row(row++, desc.to + at, desc.from + at, desc.size - at);
    }
    return (uint64_t)(row - rows);
}

/* Starts the sum with the terms of the blocks' sizes. `limit` is a whole number of words. */
static uint64_t write_digest_rows(struct trl_copy *copy, uint64_t limit,
                                  struct trl_gather_desc *rows)
{
    struct trl_gather_desc *row = rows;
    uint64_t sum = 0, number = 0;
    for (uint32_t i = 0; i < copy->count; i++) {
        uint64_t from = (uintptr_t)copy->local + copy->blocks[i].local;
        uint64_t size = copy->blocks[i].size, at = 0;
        sum += trl_digest_term(size, number++);
        for (; size - at > limit; at += limit)
            write_row(row++, number + at / TRL_DIGEST_WORD, from + at, limit);
        write_row(row++, number + at / TRL_DIGEST_WORD, from + at, size - at);
        number += trl_digest_words(size);
    }
    copy->sum = sum;
    return (uint64_t)(row - rows);
}

/* The rows of several copies hold addresses. Those of one hold offsets, and so can be cached. */
static int write_rows(struct trl_copy_engine *engine, struct job *job)
{
    uint64_t limit = trl_round_up(trl_max(job->bytes / SHARES, 1), RANGE_MIN);
    struct table *table = NULL;
    int status = find_table(engine, job->blocks + job->bytes / limit, &table);
    if (status)
        return status;
    job->rows = table->rows + table->used;
    for (struct trl_copy *copy = job->copies; copy; copy = copy->next) {
        struct trl_gather_desc *rows = job->rows + job->row_count;
        job->row_count += copy->digest ? write_digest_rows(copy, limit, rows)
                                       : write_copy_rows(*copy, job->users > 1, limit, rows);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
    table->used += trl_round_up(job->row_count, TRL_GATHER_ROWS);
    table->users++;
    job->table = table;
    return TRL_OK;
}

/* The digest kernel takes only the first two arguments. */
static int run_kernel(const struct trl_gpu *gpu, const struct job *job, void *rows, uint64_t count,
                      void *stream)
{
    const struct trl_copy *copy = job->copies;
    char *to = copy->next ? NULL : trl_copy_target(copy),
         *from = copy->next ? NULL : trl_copy_source(copy);
    if (trl_has_lapsed(job->until))
        return trl_fail_lease();
    void *arguments[] = {(void *)&rows, &count, (void *)&to, (void *)&from};
    unsigned grid = (unsigned)(trl_round_up(count, TRL_GATHER_ROWS) / TRL_GATHER_ROWS);
    return trl_cuda_check(trl_cu.cuLaunchKernel(copy->digest ? gpu->digest : gpu->gather, grid, 1,
                                                1, TRL_GATHER_ROWS * TRL_GATHER_WARP, 1, 1, 0,
                                                stream, arguments, NULL),
                          "cannot launch a kernel");
}

static bool entry_matches(const struct cache_entry *entry, const struct trl_copy *copy)
{
    return entry->list == copy->list && entry->count == copy->count &&
           entry->to_local == copy->to_local;
}

/* The entry that has the copy's rows, or else the least recently used. NULL if not cacheable. */
static struct cache_entry *cache_lookup(struct trl_copy_engine *engine, const struct trl_copy *copy)
{
    size_t size = CACHE_ENTRIES * CACHE_ROWS * sizeof(struct trl_gather_desc);
    if (!copy->list || copy->next || copy->other_host || copy->packed || copy->digest ||
        (!engine->cache_rows && trl_cu.cuMemAlloc(&engine->cache_rows, size)))
        return NULL;
    struct cache_entry *best = engine->cache;
    for (int i = 1; i < CACHE_ENTRIES && !entry_matches(best, copy); i++)
        if (entry_matches(&engine->cache[i], copy) || engine->cache[i].used_at < best->used_at)
            best = &engine->cache[i];
    best->used_at = ++engine->clock;
    return best;
}

static char *rows_of(const struct trl_copy_engine *engine, const struct cache_entry *entry)
{
    return engine->cache_rows +
           (size_t)(entry - engine->cache) * CACHE_ROWS * sizeof(struct trl_gather_desc);
}

static int cache_fill(const struct trl_copy_engine *engine, struct cache_entry *entry,
                      const struct job *job, const struct trl_copy *copy, void *stream)
{
    int result = trl_cu.cuMemcpyAsync(rows_of(engine, entry), job->rows,
                                      job->row_count * sizeof(*job->rows), stream);
    *entry = (struct cache_entry){result ? 0 : copy->list, entry->used_at, job->row_count,
                                  copy->count, copy->to_local};
    return trl_cuda_check(result, "cannot give the GPU a block list");
}

static uint64_t bytes_of(const struct trl_copy *copy)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < copy->count; i++)
        bytes += copy->blocks[i].size;
    return bytes;
}

static int launch(struct trl_copy_engine *engine, struct job *job, const struct trl_gpu *gpu,
                  void *stream)
{
    struct trl_copy *copy = job->copies;
    struct cache_entry *entry = gpu->gather ? cache_lookup(engine, copy) : NULL;
    if (entry && entry_matches(entry, copy))
        return run_kernel(gpu, job, rows_of(engine, entry), entry->row_count, stream);

    if (!job->bytes)
        job->bytes = bytes_of(copy);
    if (trl_cuda_memcpy_suits(gpu, copy, job->blocks, job->bytes))
        return trl_cuda_memcpy(gpu, copy, job->until, stream);
    if (copy->digest && !gpu->digest)
        return trl_fail(
            TRL_ENOTSUP,
            "cuda:%u makes no checksums, since its kernels did not load; " TRL_KERNEL_CURE,
            engine->index);
    copy->sum = 0;
    if (!job->blocks)
        return TRL_OK;
    int status = write_rows(engine, job);
    bool cached = entry && job->row_count <= CACHE_ROWS;
    if (!status && cached)
        status = cache_fill(engine, entry, job, copy, stream);
    if (status)
        return status;
    return run_kernel(gpu, job, cached ? rows_of(engine, entry) : (char *)job->rows, job->row_count,
                      stream);
}

/* Launches the stream's open batch, if it has one. A failure stays in the job. */
static void flush(struct trl_copy_engine *engine, const struct trl_gpu *gpu, unsigned index)
{
    struct job *job = engine->open[index];
    void *stream = gpu->streams[index];
    if (!job)
        return;
    engine->open[index] = NULL;
    job->status = launch(engine, job, gpu, stream);
    if (!job->status)
        job->status =
            trl_cuda_check(trl_cu.cuEventRecord(job->event, stream), "cannot track a copy");
    /* Part of it may be running, and a failure hands the memory back. */
    if (job->status)
        trl_cu.cuStreamSynchronize(stream);
}

static int enqueue(struct trl_copy_engine *engine, struct trl_copy *copy, const struct trl_gpu *gpu)
{
    enum trl_gpu_stream host = copy->to_local ? TRL_GPU_FROM_HOST : TRL_GPU_TO_HOST;
    unsigned index = copy->other_host && !copy->digest ? host : TRL_GPU_DEVICE;
    bool joins = copy->batched && !copy->digest && gpu->gather;
    uint64_t bytes = joins ? bytes_of(copy) : 0;
    joins &= !copy->other_host || bytes < HOST_BATCH_MAX;
    /* A lease that lapses fails the whole batch, and only a copy with one is then repeated. */
    if (!joins || (engine->open[index] && !engine->open[index]->until != !copy->until))
        flush(engine, gpu, index);
    int status = engine->open[index] ? TRL_OK : take_job(engine, &engine->open[index]);
    struct job *job = engine->open[index];
    if (!job)
        return status;
    copy->token = job;
    copy->next = job->copies;
    job->copies = copy;
    if (!job->users++ || copy->until < job->until)
        job->until = copy->until;
    job->blocks += copy->count;
    job->bytes += bytes;
    if (!joins || (copy->other_host && job->bytes >= HOST_BATCH_MAX))
        flush(engine, gpu, index);
    status = joins ? TRL_OK : job->status;
    if (status)
        put_job(engine, job);
    return status;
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

static int test_job(struct trl_copy_engine *engine, struct job *job, bool wait, const char *what)
{
    if (wait)
        trl_assert_unlocked();
    struct trl_gpu_guard guard;
    int status = trl_gpu_enter(engine->index, &guard);
    for (unsigned i = 0; i < TRL_GPU_STREAMS; i++) {
        if (!status) {
            flush(engine, guard.gpu, i);
        } else if (engine->open[i]) {
            engine->open[i]->status = status;
            engine->open[i] = NULL;
        }
    }
    if (status)
        return status;
    int result = job->status ? CU_OK
                 : wait      ? trl_cu.cuEventSynchronize(job->event)
                             : trl_cu.cuEventQuery(job->event);
    trl_gpu_leave(&guard);
    if (job->status == TRL_EDEADLINE)
        return trl_fail_lease();
    if (job->status)
        return trl_fail(job->status, "%s, since its batch could not be launched", what);
    return result == CU_NOT_READY ? TRL_EAGAIN : trl_cuda_check(result, what);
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
        for (uint64_t i = 0; i < job->row_count; i += TRL_GATHER_ROWS)
            copy->sum += job->rows[i].sum;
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
