/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Times NCCL between processes on one GPU. Each has its own NCCL_HOSTID, so NCCL takes them for
 * separate hosts and uses the network that its variables choose.
 */
#include <algorithm>
#include <csignal>
#include <string>

#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

constexpr int RANKS_MAX = 8, REPEATS_MIN = 2;

/* Shared by the ranks. */
struct board {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    double seconds[RANKS_MAX], cpu_seconds[RANKS_MAX];
};

static board *shared;
static int rank, ranks;
static size_t words;
static uint32_t *source, *target;
static ncclComm_t comm;

static void check(ncclResult_t result, const char *doing)
{
    if (result)
        die(doing, ncclGetErrorString(result));
}

static void meet()
{
    pthread_barrier_wait(&shared->barrier);
}

static __global__ void compare(const uint32_t *got, size_t count, uint32_t seed)
{
    for (size_t i = thread_number(); i < count; i += STRIDE)
        if (got[i] != pattern(seed, i))
            wrong_word = true;
}

/* Returns the slowest rank's time. In send/recv, each even rank sends to the next. */
static double run(bool reduces, int repeats)
{
    check(cudaDeviceSynchronize(), "a kernel failed");
    meet();
    double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    for (int i = 0; i < repeats; i++) {
        if (reduces)
            check(ncclAllReduce(source, target, words, ncclUint32, ncclSum, comm, 0), "all-reduce");
        else if (rank % 2)
            check(ncclRecv(target, words, ncclUint32, rank - 1, comm, 0), "receive");
        else
            check(ncclSend(source, words, ncclUint32, rank + 1, comm, 0), "send");
    }
    check(cudaDeviceSynchronize(), "NCCL's kernel failed");
    shared->seconds[rank] = seconds_on(CLOCK_MONOTONIC) - began;
    meet();
    shared->cpu_seconds[rank] = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu;
    meet();
    return *std::max_element(shared->seconds, shared->seconds + ranks);
}

static void measure(bool reduces, double duration)
{
    run(reduces, 1); /* it connects */
    int repeats = std::max(REPEATS_MIN, (int)(duration / run(reduces, 1)));
    fill<<<GRID, THREADS>>>(target, words, 0);
    double took = run(reduces, repeats), cpu = 0;
    if (reduces || rank % 2)
        compare<<<GRID, THREADS>>>(target, words, reduces ? ranks * (ranks + 1) / 2 : rank);
    expect_right("NCCL");

    double gbytes = (double)repeats * words * sizeof(uint32_t) / 1e9;
    for (int i = 0; i < ranks; i++)
        cpu += shared->cpu_seconds[i];
    if (!rank)
        printf("{\"gbytes_per_s\": %f, \"seconds\": %f, \"cpu_seconds\": %f}\n", gbytes / took,
               took, cpu);
    fflush(stdout);
}

/*
 * The ranks open the GPU one after another. When they race, a ring of four runs at one of several
 * paces, up to three times apart, as the GPU's turns go with the ring or against it.
 */
static void join()
{
    setenv("NCCL_HOSTID", ("host" + std::to_string(rank)).c_str(), 1);
    int gpus;
    check(cudaGetDeviceCount(&gpus), "cannot start CUDA");
    for (int turn = 0; turn < ranks; turn++) {
        if (turn == rank) {
            source = gpu_array<uint32_t>(words);
            target = gpu_array<uint32_t>(words);
            fill<<<GRID, THREADS>>>(source, words, rank + 1);
        }
        meet();
    }
    if (!rank)
        check(ncclGetUniqueId(&shared->id), "cannot start NCCL");
    meet();
    check(ncclCommInitRank(&comm, ranks, shared->id, rank), "cannot join the other ranks");
}

static void open_board()
{
    void *memory =
        mmap(NULL, sizeof(board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        die("cannot map memory", strerror(errno));
    shared = (board *)memory;
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, ranks);
}

int main(int argc, char **argv)
{
    const char *usage = "bench-nccl all-reduce|send 2|4|6|8 BYTES --seconds S, or --version";
    int version = 0;
    if (argc == 2 && !strcmp(argv[1], "--version") && !ncclGetVersion(&version))
        return printf("%d.%d.%d\n", version / 10000, version / 100 % 100, version % 100) < 0;
    double duration = duration_from(argc, argv, 3, usage);
    bool reduces = !strcmp(argv[1], "all-reduce");
    ranks = positive(argv[2]);
    words = positive(argv[3]) / sizeof(uint32_t);
    if ((!reduces && strcmp(argv[1], "send")) || !ranks || ranks % 2 || ranks > RANKS_MAX)
        die("usage", usage);
    open_board();
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        if (child < 0)
            die("cannot start a rank", strerror(errno));
        if (child)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* so one that fails takes the others with it */
        join();
        measure(reduces, duration);
        meet();
        _Exit(0);
    }
    for (int status; wait(&status) > 0;)
        if (status)
            return 1;
}
