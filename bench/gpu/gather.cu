/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The limit for a block list on one GPU: a bare kernel in one process, launched back to back, with
 * its list already on the GPU and every block aligned.
 */
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "common.h"

constexpr int BATCH = 16; /* launches between two looks at the clock */

struct list {
    uint32_t *target, *source;
    uint32_t *to, *from; /* block numbers */
    size_t words, count; /* in a block; of blocks */
};

static __global__ void gather(list list)
{
    uint4 *__restrict__ to = (uint4 *)(list.target + list.to[blockIdx.x] * list.words);
    const uint4 *__restrict__ from = (uint4 *)(list.source + list.from[blockIdx.x] * list.words);
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < (unsigned)list.words / 4; i += blockDim.x)
        to[i] = from[i];
}

static __global__ void compare(list list)
{
    for (size_t i = thread_number(); i < list.count * list.words; i += STRIDE) {
        size_t block = i / list.words, within = i % list.words;
        if (list.target[list.to[block] * list.words + within] !=
            pattern(1, list.from[block] * list.words + within))
            wrong_word = true;
    }
}

static uint32_t *shuffled(size_t count, unsigned seed)
{
    std::vector<uint32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937(seed));
    uint32_t *copy = gpu_array<uint32_t>(count);
    check(cudaMemcpy(copy, order.data(), count * sizeof(*copy), cudaMemcpyHostToDevice),
          "cannot copy the list");
    return copy;
}

static double rate(const list &list, unsigned threads, double duration)
{
    double began = seconds_on(CLOCK_MONOTONIC), took, launches = 0;
    do {
        for (int i = 0; i < BATCH; i++)
            gather<<<list.count, threads>>>(list);
        check(cudaDeviceSynchronize(), "the kernel failed");
        launches += BATCH;
    } while ((took = seconds_on(CLOCK_MONOTONIC) - began) < duration);
    return launches * list.count * list.words * sizeof(uint32_t) / took / 1e9;
}

int main(int argc, char **argv)
{
    double duration = duration_from(argc, argv, 2, "bench-gather BLOCK_BYTES BLOCKS --seconds S");
    size_t words = positive(argv[1]) / sizeof(uint32_t), count = positive(argv[2]);
    if (!words || words % 4)
        die(argv[1], "a block's bytes are a multiple of 16");
    list list = {gpu_array<uint32_t>(count * words),
                 gpu_array<uint32_t>(count * words),
                 shuffled(count, 1),
                 shuffled(count, 2),
                 words,
                 count};
    fill<<<GRID, THREADS>>>(list.source, count * words, 1);

    unsigned best = 0;
    double fastest = 0;
    for (unsigned threads = 64; threads <= 1024; threads *= 2) {
        double trial = rate(list, threads, duration / 20);
        best = trial > fastest ? threads : best;
        fastest = std::max(fastest, trial);
    }
    fill<<<GRID, THREADS>>>(list.target, count * words, 0);
    double gbytes_per_s = rate(list, best, duration);
    compare<<<GRID, THREADS>>>(list);
    expect_right("gather");
    printf("{\"gbytes_per_s\": %.3f, \"threads\": %u}\n", gbytes_per_s, best);
}
