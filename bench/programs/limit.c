/* SPDX-License-Identifier: Apache-2.0 */
/* What the hardware and the kernel can do with no library in the way.
 *   bench-limit memcpy  [--size BYTES] [--threads N] [--seconds S]
 *   bench-limit sockets [--size BYTES] [--threads N] [--chunk BYTES] [--buffer BYTES]
 *                       [--notsent-lowat BYTES] [--rcvlowat BYTES] [--seconds S]
 *   bench-limit socket-pingpong | line-pingpong [--seconds S]
 * The threads run until the process ends, and the main thread reads their counts. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common.h"

#define THREADS_MAX 256
#define APART 128 /* two cache lines, since neighbours are fetched together */
#define MESSAGE 8

struct count {
    alignas(APART) _Atomic uint64_t value;
};

struct worker {
    bool far; /* in the other process */
    int sockets[2];
    uint8_t *source, *sink;
    struct count *bytes, *lines;
};

static size_t share, chunk; /* a thread's part of the buffer, and the most for one call */

static void add(struct count *count, uint64_t more)
{
    uint64_t value = atomic_load_explicit(&count->value, memory_order_relaxed);
    atomic_store_explicit(&count->value, value + more, memory_order_relaxed);
}

static void copy(struct worker *worker)
{
    memcpy(worker->sink, worker->source, share);
    add(worker->bytes, share);
}

/* One end stops without notice, and the other has nothing to add. */
static size_t moved(ssize_t result)
{
    if (!result || (result < 0 && errno == ECONNRESET))
        pthread_exit(NULL);
    bench_system(result > 0 || errno == EAGAIN, "socket");
    return result > 0 ? (size_t)result : 0;
}

static void stream(struct worker *worker)
{
    for (size_t at = 0, done; at < share; at += done) {
        size_t size = share - at < chunk ? share - at : chunk;
        if (worker->far) {
            done = moved(recv(worker->sockets[1], worker->sink + at, size, 0));
            add(worker->bytes, done);
        } else {
            done = moved(send(worker->sockets[0], worker->source + at, size, MSG_NOSIGNAL));
        }
    }
}

static void volley_socket(struct worker *worker)
{
    int socket = worker->sockets[worker->far];
    if (!worker->far)
        moved(send(socket, worker->source, MESSAGE, MSG_NOSIGNAL));
    for (size_t got = 0; got < MESSAGE;)
        got += moved(recv(socket, worker->sink + got, MESSAGE - got, MSG_DONTWAIT));
    if (worker->far)
        moved(send(socket, worker->source, MESSAGE, MSG_NOSIGNAL));
    else
        add(worker->bytes, 2 * MESSAGE);
}

/* Each side writes a cache line of its own, and watches the other's. */
static void volley_line(struct worker *worker)
{
    static uint64_t turn;
    turn++;
    if (!worker->far)
        atomic_store_explicit(&worker->lines[0].value, turn, memory_order_release);
    while (atomic_load_explicit(&worker->lines[!worker->far].value, memory_order_acquire) != turn) {
    }
    if (worker->far)
        atomic_store_explicit(&worker->lines[1].value, turn, memory_order_release);
    else
        add(worker->bytes, 2 * MESSAGE);
}

static void (*step)(struct worker *worker);

static void *work(void *worker)
{
    for (;;)
        step(worker);
    return NULL;
}

/* An option that is not given keeps the kernel's default. */
static void tune(int fd, int level, int name, const char *option)
{
    int value = (int)bench_option(option, 0);
    bench_system(!value || !setsockopt(fd, level, name, &value, sizeof(value)), option);
}

static int tuned_socket(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    bench_system(fd >= 0 && !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "socket");
    tune(fd, SOL_SOCKET, SO_SNDBUF, "--buffer");
    tune(fd, SOL_SOCKET, SO_RCVBUF, "--buffer");
    tune(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, "--notsent-lowat");
    tune(fd, SOL_SOCKET, SO_RCVLOWAT, "--rcvlowat");
    return fd;
}

/* The accepted socket belongs to its listener's network namespace, whichever process uses it. */
static void connect_pairs(struct worker *workers, size_t count)
{
    const char *host = getenv("BENCH_FAR_HOST");
    struct sockaddr_in far = {.sin_family = AF_INET,
                              .sin_addr = {inet_addr(host ? host : "127.0.0.1")}};
    struct sockaddr *address = (struct sockaddr *)&far;
    socklen_t size = sizeof(far);
    for (size_t i = 0; i < count; i++)
        workers[i].sockets[0] = tuned_socket();
    bench_enter_far_network();
    int listener = tuned_socket();
    bench_system(!bind(listener, address, size) && !listen(listener, 1) &&
                     !getsockname(listener, address, &size),
                 "cannot listen");
    for (size_t i = 0; i < count; i++)
        bench_system(!connect(workers[i].sockets[0], address, size) &&
                         (workers[i].sockets[1] = accept(listener, NULL, NULL)) >= 0,
                     "cannot connect");
    close(listener);
}

static double total(const struct count *counts, size_t threads)
{
    double sum = 0;
    for (size_t i = 0; i < threads; i++)
        sum += (double)counts[i].value;
    return sum;
}

/* Sleeps, and then waits for a count to move, since a large copy is counted only as it ends. */
static double total_after(double seconds, const struct count *counts, size_t threads)
{
    usleep((useconds_t)(seconds * 1e6));
    for (double before = total(counts, threads); total(counts, threads) == before; usleep(50))
        bench_check_other();
    return total(counts, threads);
}

int main(int argc, char **argv)
{
    bench_start(argc, argv);
    step = bench_mode_is("memcpy")            ? copy
           : bench_mode_is("sockets")         ? stream
           : bench_mode_is("socket-pingpong") ? volley_socket
           : bench_mode_is("line-pingpong")   ? volley_line
                                              : NULL;
    bench_require(step, "the modes are memcpy, sockets, socket-pingpong and line-pingpong");
    bool bulk = step == copy || step == stream;
    size_t size = bulk ? (size_t)bench_option("--size", 64 << 20) : MESSAGE;
    size_t threads = bulk ? (size_t)bench_option("--threads", 1) : 1;
    double seconds = bench_option("--seconds", 1);
    bench_require(threads && threads <= THREADS_MAX && threads <= size,
                  "--threads is out of range");
    share = size / threads;
    chunk = (size_t)bench_option("--chunk", 1 << 20);

    static struct worker workers[THREADS_MAX];
    struct count *counts = bench_shared((threads + 2) * sizeof(*counts));
    connect_pairs(workers, threads);
    bool far = step != copy && bench_fork();
    if (!bulk)
        bench_pin();
    uint8_t *source = bench_buffer(size), *sink = step == stream ? source : bench_buffer(size);
    for (size_t i = 0; i < threads; i++) {
        pthread_t thread;
        workers[i].far = far;
        workers[i].source = source + i * share;
        workers[i].sink = sink + i * share;
        workers[i].bytes = &counts[i];
        workers[i].lines = &counts[threads];
        bench_require(!pthread_create(&thread, NULL, work, &workers[i]), "cannot start a thread");
    }
    if (far)
        return pause();

    double before = total_after(seconds / 4, counts, threads);
    struct bench_time start = bench_time();
    double bytes = total_after(seconds, counts, threads) - before;
    bench_report(start, bytes / (double)size, bytes, "");
    return 0;
}
