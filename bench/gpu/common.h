/* SPDX-License-Identifier: Apache-2.0 */
/* What the two CUDA programs of the benchmark share. */
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include <cuda_runtime.h>

[[noreturn]] static void die(const char *doing, const char *why)
{
    fprintf(stderr, "%s: %s\n", doing, why);
    _Exit(1);
}

static void check(cudaError_t error, const char *doing)
{
    if (error)
        die(doing, cudaGetErrorString(error));
}

static double positive(const char *text)
{
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value > 0))
        die(text, "not a positive number");
    return value;
}

/* The command line has `count` arguments and then --seconds. */
static double duration_from(int argc, char **argv, int count, const char *usage)
{
    if (argc != count + 3 || strcmp(argv[count + 1], "--seconds"))
        die("usage", usage);
    return positive(argv[count + 2]);
}

static double seconds_on(clockid_t clock)
{
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

template <typename T> static T *gpu_array(size_t count)
{
    T *array;
    check(cudaMalloc(&array, count * sizeof(T)), "cannot allocate GPU memory");
    return array;
}

constexpr unsigned GRID = 1024, THREADS = 256;
constexpr size_t STRIDE = GRID * THREADS;

static __device__ size_t thread_number()
{
    return blockIdx.x * THREADS + threadIdx.x;
}

/* Linear in the seed, so the sum of two patterns is the pattern of their seeds' sum. */
static __device__ uint32_t pattern(uint32_t seed, size_t at)
{
    return seed * (uint32_t)(at * 2654435762U + 1);
}

static __global__ void fill(uint32_t *words, size_t count, uint32_t seed)
{
    for (size_t i = thread_number(); i < count; i += STRIDE)
        words[i] = pattern(seed, i);
}

static __device__ bool wrong_word;

/* After a kernel that sets `wrong_word`. */
static void expect_right(const char *what)
{
    bool wrong;
    check(cudaGetLastError(), what);
    check(cudaMemcpyFromSymbol(&wrong, wrong_word, sizeof(wrong)), what);
    if (wrong)
        die(what, "wrong data");
}
