/* SPDX-License-Identifier: Apache-2.0 */
/* The kernels, run by the CPU. */
#include <stdlib.h>
#include <string.h>

#include "mem/cuda/gather.h"
#include "mem/digest.h"
#include "stand_in.h"

#define DECLARE(name, version, ...) int name##version(__VA_ARGS__);
TRL_CUDA_CALLS(DECLARE)

static char gather, digest;

static unsigned long sum_row(const struct trl_gather_desc *row)
{
    unsigned long count = trl_digest_words(row->size), sum = 0;
    unsigned long *words = calloc(count + 1, sizeof(*words));
    if (!words || cuMemcpyAsync(words, (const void *)row->from, row->size, NULL))
        abort();
    for (unsigned long i = 0; i < count; i++)
        sum += trl_digest_term(words[i], row->number + i);
    free(words);
    return sum;
}

int cuModuleLoadData(void **module, const void *image)
{
    return CU_OK;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
    *function = strcmp(name, "trl_digest") ? &gather : &digest;
    return CU_OK;
}

static int copy_rows(const struct trl_gather_desc *table, uint64_t count, uintptr_t to,
                     uintptr_t from)
{
    int result = CU_OK;
    stand_in.gathers++;
    for (uint64_t i = 0; !result && i < count; i++) {
        struct trl_gather_desc row;
        result = cuMemcpyAsync(&row, &table[i], sizeof(row), NULL);
        if (!result)
            result =
                cuMemcpyAsync((void *)(to + row.to), (void *)(from + row.from), row.size, NULL);
    }
    return result;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                   void *stream, void **arguments, void **extra)
{
    struct trl_gather_desc *rows = *(void **)arguments[0];
    uint64_t count = *(uint64_t *)arguments[1];
    if (function == &gather)
        return copy_rows(rows, count, *(uintptr_t *)arguments[2], *(uintptr_t *)arguments[3]);
    for (uint64_t i = 0; i < count; i++) {
        unsigned long sum = sum_row(&rows[i]);
        struct trl_gather_desc *first = &rows[i - i % TRL_GATHER_ROWS];
        first->sum = first == &rows[i] ? sum : first->sum + sum;
    }
    return CU_OK;
}
