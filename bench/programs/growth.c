/* SPDX-License-Identifier: Apache-2.0 */
/* Work whose cost should grow in step with a count, through the public API.
 *   bench-growth blocks | tensors | peers [--count N] [--seconds S]
 * "peak_bytes" is what the work added to the peak resident memory of both processes. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorrail/rendezvous.h>

#include "common.h"

#define ITEM 256       /* bytes in a block or a tensor */
#define STRIDE 1000003 /* a prime, so that stepping by it visits every item */

struct shared {
    _Atomic bool ready;
    char address[256];
    uint8_t ticket[TRL_TICKET_MAX];
    int ticket_size;
    pid_t server;
    long server_kib;
};

static struct shared *shared;
static size_t count;
static trl_node *node;
static trl_peer *peer;
static trl_region *region;
static trl_rendezvous *rendezvous;
static char **keys;

static int must(int status)
{
    bench_require(status >= 0, status < 0 ? trl_last_error() : "");
    return status;
}

static void *array_of(size_t size)
{
    void *array = calloc(count, size);
    bench_system(array, "calloc");
    return array;
}

static long peak_kib(pid_t pid)
{
    char text[256];
    snprintf(text, sizeof(text), "/proc/%d/status", pid);
    FILE *status = fopen(text, "r");
    bench_system(status, text);
    long kib = 0;
    while (fgets(text, sizeof(text), status))
        if (!strncmp(text, "VmHWM:", 6))
            kib = strtol(text + 6, NULL, 10);
    fclose(status);
    return kib;
}

/* Returns the peak memory from before anything that depends on the count. */
static long open_end(void)
{
    must(trl_node_open(NULL, &node));
    must(trl_rendezvous_open(node, NULL, &rendezvous));
    long kib = peak_kib(getpid());
    must(trl_region_alloc(node, count * ITEM, NULL, &region));
    keys = array_of(sizeof(*keys));
    for (size_t i = 0; bench_mode_is("tensors") && i < count; i++)
        bench_system(asprintf(&keys[i], "%zu", i) > 0, "asprintf");
    return kib;
}

static struct trl_tensor tensor_at(size_t index)
{
    return TRL_INIT(trl_tensor, .region = region, .size = ITEM,
                    .data = (char *)trl_region_addr(region) + index * ITEM);
}

/* Offers a step's tensors, and waits until they have been taken. */
static void offer(uint64_t step, trl_queue *queue)
{
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .queue = queue);
    for (size_t i = 0; i < count; i++) {
        struct trl_tensor tensor = tensor_at(i);
        must(trl_rendezvous_send(rendezvous, step, keys[i], &tensor, &opts, NULL));
    }
    struct trl_result result = {.struct_size = sizeof(result)};
    for (size_t i = 0; i < count; i++)
        must(trl_queue_poll(queue, &result, 1, TRL_FOREVER));
    must(trl_rendezvous_end(rendezvous, step));
}

static _Noreturn void serve(void)
{
    trl_grant *grant;
    trl_queue *queue;
    shared->server = getpid();
    shared->server_kib = open_end();
    must(trl_queue_create(node, &queue));
    must(trl_grant_create(region, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE), &grant));
    shared->ticket_size = must(trl_grant_ticket(grant, shared->ticket, sizeof(shared->ticket)));
    snprintf(shared->address, sizeof(shared->address), "%s", trl_node_address(node));
    shared->ready = true;
    for (uint64_t step = 1;; step++) {
        if (bench_mode_is("tensors"))
            offer(step, queue);
        else
            pause();
    }
}

static trl_op *post_write(trl_peer *to, const struct trl_block *blocks, size_t block_count)
{
    trl_op *op;
    must(trl_write(to,
                   &TRL_INIT(trl_transfer, .region = region, .ticket = shared->ticket,
                             .ticket_size = (size_t)shared->ticket_size, .blocks = blocks,
                             .block_count = block_count),
                   NULL, &op));
    return op;
}

/* The list is not prepared, so checking it is part of the time. */
static void write_blocks(void)
{
    static struct trl_block *blocks;
    if (!blocks) {
        blocks = array_of(sizeof(*blocks));
        for (size_t i = 0; i < count; i++)
            blocks[i] = (struct trl_block){i * ITEM, i * STRIDE % count * ITEM, ITEM};
    }
    must(trl_op_finish(post_write(peer, blocks, count), NULL));
}

static void receive_tensors(void)
{
    static struct trl_tensor *tensors;
    static uint64_t step;
    trl_op *op;
    if (!tensors)
        tensors = array_of(sizeof(*tensors));
    for (size_t i = 0; i < count; i++)
        tensors[i] = tensor_at(i);
    must(trl_rendezvous_recv(rendezvous,
                             &TRL_INIT(trl_receive, .peer = peer, .step = ++step, .count = count,
                                       .keys = (const char *const *)keys, .tensors = tensors),
                             NULL, &op));
    must(trl_op_finish(op, NULL));
    must(trl_rendezvous_end(rendezvous, step));
}

static void visit_peers(void)
{
    trl_peer **peers = array_of(sizeof(trl_peer *));
    for (size_t i = 0; i < count; i++)
        must(trl_connect(node, shared->address, 0, &peers[i]));
    for (size_t i = 0; i < count; i++)
        must(trl_op_finish(post_write(peers[i], &(struct trl_block){0, i * ITEM, ITEM}, 1), NULL));
    for (size_t i = 0; i < count; i++)
        trl_peer_release(peers[i]);
    free(peers);
}

int main(int argc, char **argv)
{
    bench_start(argc, argv);
    void (*work)(void) = bench_mode_is("blocks")    ? write_blocks
                         : bench_mode_is("tensors") ? receive_tensors
                         : bench_mode_is("peers")   ? visit_peers
                                                    : NULL;
    bench_require(work, "the modes are blocks, tensors and peers");
    count = (size_t)bench_option("--count", 100);
    struct rlimit files;
    bench_system(!getrlimit(RLIMIT_NOFILE, &files), "getrlimit");
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    shared = bench_shared(sizeof(*shared));
    if (bench_fork())
        serve();

    long idle_kib = open_end();
    for (; !shared->ready; usleep(1000))
        bench_check_other();
    must(trl_connect(node, shared->address, 0, &peer));
    work();
    struct bench_time start = bench_time();
    double ops = 0, until = start.seconds + bench_option("--seconds", 1);
    do {
        work();
        ops++;
    } while (bench_now() < until);

    char more[64];
    long kib = peak_kib(getpid()) - idle_kib + peak_kib(shared->server) - shared->server_kib;
    snprintf(more, sizeof(more), ", \"peak_bytes\": %ld", kib * 1024);
    bench_report(start, ops, ops * (double)count * ITEM, more);
    return 0;
}
