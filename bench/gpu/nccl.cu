/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Times NCCL between processes on one GPU. Each has its own NCCL_HOSTID, so NCCL takes them for
 * separate hosts and uses the network that its variables choose.
 */
#include <algorithm>
#include <csignal>
#include <cstring>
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
    EACH_WORD (i, count)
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

static void measure(const char *operation, double duration)
{
    bool reduces = !strcmp(operation, "all-reduce");
    if (!reduces && strcmp(operation, "send"))
        die(operation, "the operations are all-reduce and send");
    run(reduces, 1); /* it connects */
    int repeats = std::max(REPEATS_MIN, (int)(duration / run(reduces, 1)));
    fill<<<GRID, THREADS>>>(target, words, 0);
    double took = run(reduces, repeats), cpu = 0;
    if (reduces || rank % 2)
        compare<<<GRID, THREADS>>>(target, words, reduces ? ranks * (ranks + 1) / 2 : rank);
    expect_right(operation);

    double gbytes = (double)repeats * words * sizeof(uint32_t) / 1e9;
    for (int i = 0; i < ranks; i++)
        cpu += shared->cpu_seconds[i];
    int version = 0;
    ncclGetVersion(&version);
    if (!rank)
        printf("{\"op\": \"%s\", \"gbytes_per_s\": %.4f, \"cpu_s_per_gb\": %.4f, \"nccl\": %d}\n",
               operation, gbytes / took, cpu / gbytes, version);
    fflush(stdout);
}

/*
 * The GPU gives processes their turns in the order in which they opened it. A ring of four runs
 * three times as fast with that order as against it, so it is not left to a race.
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
    if (argc < 5 || (ranks = positive(argv[1])) % 2 || !ranks || ranks > RANKS_MAX)
        die("usage", "trl-bench-nccl 2|4|6|8 BYTES SECONDS all-reduce|send...");
    words = positive(argv[2]) / sizeof(uint32_t);
    double duration = positive(argv[3]);
    open_board();
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        if (child < 0)
            die("cannot start a rank", strerror(errno));
        if (child)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* so one that fails takes the others with it */
        join();
        for (int i = 4; i < argc; i++)
            measure(argv[i], duration);
        meet();
        _Exit(0);
    }
    for (int status; wait(&status) > 0;)
        if (status)
            return 1;
}
