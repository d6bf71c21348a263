/* SPDX-License-Identifier: Apache-2.0 */
/* Copies and checksums by a kernel, which reads its ranges from a table in pinned memory. */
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

#define TABLES_AT_START 3
#define CACHE_ROWS (UINT64_C(2) * SHARES)

/* Rows are allocated in order, and all are freed with the last user. */
struct trl_row_table {
    struct trl_row_table *next;
    struct trl_gather_desc *rows;
    uint64_t capacity, used;
    unsigned users;
};

static int add_table(struct trl_row_store *store, uint64_t capacity)
{
    struct trl_row_table *table = malloc(sizeof(*table));
    if (!table)
        return trl_fail_memory();
    void *rows = NULL;
    int result = trl_cu.cuMemHostAlloc(&rows, capacity * sizeof(struct trl_gather_desc),
                                       CU_HOST_PORTABLE_MAPPED);
    if (result) {
        free(table);
        return trl_cuda_check(result, "cannot allocate pinned memory for a block list");
    }
    *table = (struct trl_row_table){.next = store->tables, .rows = rows, .capacity = capacity};
    store->tables = table;
    return TRL_OK;
}

static int find_table(struct trl_row_store *store, uint64_t rows, struct trl_row_table **found)
{
    for (struct trl_row_table *table = store->tables; table; table = table->next) {
        if (table->capacity - table->used >= rows) {
            *found = table;
            return TRL_OK;
        }
    }
    uint64_t capacity = TRL_TABLE_ROWS;
    while (capacity < rows)
        capacity *= 2;
    int status = add_table(store, capacity);
    *found = store->tables;
    return status;
}

int trl_row_store_fill(struct trl_row_store *store)
{
    int status = TRL_OK;
    for (int i = 0; !status && i < TABLES_AT_START; i++)
        status = add_table(store, TRL_TABLE_ROWS);
    return status;
}

void trl_row_store_free(struct trl_row_store *store, bool gpu_alive)
{
    while (store->tables) {
        struct trl_row_table *table = store->tables;
        store->tables = table->next;
        if (gpu_alive)
            trl_cu.cuMemFreeHost(table->rows);
        free(table);
    }
    if (gpu_alive && store->cache_rows)
        trl_cu.cuMemFree(store->cache_rows);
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
static int write_rows(struct trl_row_store *store, struct trl_copy_batch *batch)
{
    uint64_t limit = trl_round_up(trl_max(batch->bytes / SHARES, 1), RANGE_MIN);
    struct trl_row_table *table = NULL;
    int status = find_table(store, batch->blocks + batch->bytes / limit, &table);
    if (status)
        return status;
    batch->rows = table->rows + table->used;
    for (struct trl_copy *copy = batch->copies; copy; copy = copy->next) {
        struct trl_gather_desc *rows = batch->rows + batch->row_count;
        batch->row_count += copy->digest ? write_digest_rows(copy, limit, rows)
                                         : write_copy_rows(*copy, batch->copies->next, limit, rows);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
    table->used += trl_round_up(batch->row_count, TRL_GATHER_ROWS);
    table->users++;
    batch->table = table;
    return TRL_OK;
}

/* The digest kernel takes only the first two arguments. */
static int run_kernel(const struct trl_gpu *gpu, const struct trl_copy_batch *batch, void *rows,
                      uint64_t count, void *stream)
{
    const struct trl_copy *copy = batch->copies;
    char *to = copy->next ? NULL : trl_copy_target(copy);
    char *from = copy->next ? NULL : trl_copy_source(copy);
    if (trl_has_lapsed(batch->until))
        return trl_fail_lease();
    void *arguments[] = {(void *)&rows, &count, (void *)&to, (void *)&from};
    unsigned grid = (unsigned)(trl_round_up(count, TRL_GATHER_ROWS) / TRL_GATHER_ROWS);
    return trl_cuda_check(trl_cu.cuLaunchKernel(copy->digest ? gpu->digest : gpu->gather, grid, 1,
                                                1, TRL_GATHER_ROWS * TRL_GATHER_WARP, 1, 1, 0,
                                                stream, arguments, NULL),
                          "cannot launch a kernel");
}

static bool entry_matches(const struct trl_cached_list *entry, const struct trl_copy *copy)
{
    return entry->list == copy->list && entry->count == copy->count &&
           entry->to_local == copy->to_local;
}

static bool is_cacheable(const struct trl_copy *copy)
{
    return copy->list && !copy->next && !copy->other_host && !copy->packed && !copy->digest;
}

/* The entry that has the copy's rows, or else the least recently used. NULL if not cacheable. */
static struct trl_cached_list *cache_lookup(struct trl_row_store *store,
                                            const struct trl_copy *copy)
{
    size_t size = TRL_CACHED_LISTS * CACHE_ROWS * sizeof(struct trl_gather_desc);
    if (!is_cacheable(copy) || (!store->cache_rows && trl_cu.cuMemAlloc(&store->cache_rows, size)))
        return NULL;
    struct trl_cached_list *best = store->cache;
    for (int i = 1; i < TRL_CACHED_LISTS && !entry_matches(best, copy); i++)
        if (entry_matches(&store->cache[i], copy) || store->cache[i].used_at < best->used_at)
            best = &store->cache[i];
    best->used_at = ++store->clock;
    return best;
}

static char *rows_of(const struct trl_row_store *store, const struct trl_cached_list *entry)
{
    return store->cache_rows +
           (size_t)(entry - store->cache) * CACHE_ROWS * sizeof(struct trl_gather_desc);
}

static int cache_fill(const struct trl_row_store *store, struct trl_cached_list *entry,
                      const struct trl_copy_batch *batch, const struct trl_copy *copy, void *stream)
{
    int result = trl_cu.cuMemcpyAsync(rows_of(store, entry), batch->rows,
                                      batch->row_count * sizeof(*batch->rows), stream);
    *entry = (struct trl_cached_list){result ? 0 : copy->list, entry->used_at, batch->row_count,
                                      copy->count, copy->to_local};
    return trl_cuda_check(result, "cannot give the GPU a block list");
}

bool trl_cuda_kernel_is_cached(const struct trl_row_store *store, const struct trl_copy *copies)
{
    for (int i = 0; is_cacheable(copies) && i < TRL_CACHED_LISTS; i++)
        if (entry_matches(&store->cache[i], copies))
            return true;
    return false;
}

int trl_cuda_kernel(struct trl_row_store *store, const struct trl_gpu *gpu,
                    struct trl_copy_batch *batch, void *stream)
{
    struct trl_copy *copy = batch->copies;
    struct trl_cached_list *entry = cache_lookup(store, copy);
    if (entry && entry_matches(entry, copy))
        return run_kernel(gpu, batch, rows_of(store, entry), entry->row_count, stream);
    copy->sum = 0;
    if (!batch->blocks)
        return TRL_OK;
    int status = write_rows(store, batch);
    bool cached = entry && batch->row_count <= CACHE_ROWS;
    if (!status && cached)
        status = cache_fill(store, entry, batch, copy, stream);
    if (status)
        return status;
    return run_kernel(gpu, batch, cached ? rows_of(store, entry) : (char *)batch->rows,
                      batch->row_count, stream);
}

uint64_t trl_cuda_kernel_sum(const struct trl_copy_batch *batch)
{
    uint64_t sum = 0;
    for (uint64_t i = 0; i < batch->row_count; i += TRL_GATHER_ROWS)
        sum += batch->rows[i].sum;
    return sum;
}

void trl_cuda_kernel_release(const struct trl_copy_batch *batch)
{
    if (batch->table && !--batch->table->users)
        batch->table->used = 0;
}
