/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Usage: bench-core list|plan [--size N] [--blocks N] [--depth N] [--read 1] [--seconds S]
 * Writes through the public API over the rail of instant.c, so all the time is the library's own.
 */
#include <stdio.h>
#include <stdlib.h>

#include <tensorrail/tensorrail.h>

#include "../programs/common.h"

#define DEPTH_MAX 256
#define ROUNDS_PER_LOOK 64

static int (*post)(trl_peer *, const struct trl_transfer *, const struct trl_op_opts *, trl_op **);

static int must(int status)
{
    if (status < 0)
        errx(1, "%s", trl_last_error());
    return status;
}

static trl_region *open_end(trl_node **node, uint64_t size)
{
    trl_region *region = NULL;
    must(trl_node_open(NULL, node));
    must(trl_node_start(*node));
    must(trl_region_alloc(*node, size, NULL, &region));
    return region;
}

/* No two are adjacent, so none merge. */
static struct trl_block *scattered(size_t count, uint64_t size)
{
    struct trl_block *blocks = calloc(count, sizeof(*blocks));
    bench_require(blocks, "out of memory");
    for (size_t i = 0; i < count; i++)
        blocks[i] = (struct trl_block){i * 7919 % count * size, (count - 1 - i) * size, size};
    return blocks;
}

static void round_of(trl_peer *peer, const struct trl_transfer *transfer,
                     const struct trl_op_opts *opts, int depth)
{
    static struct trl_result results[DEPTH_MAX] = {{.struct_size = sizeof(results[0])}};
    for (int i = 0; i < depth; i++)
        must(post(peer, transfer, opts, NULL));
    while (depth) {
        int count = must(trl_queue_poll(opts->queue, results, DEPTH_MAX, TRL_FOREVER));
        must(results[count - 1].status);
        depth -= count;
    }
}

int main(int argc, char **argv)
{
    bench_start(argc, argv);
    uint64_t size = (uint64_t)bench_option("--size", 8);
    size_t count = (size_t)bench_option("--blocks", 1);
    int depth = (int)bench_option("--depth", 1);
    double seconds = bench_option("--seconds", 1);
    post = bench_option("--read", 0) > 0 ? trl_read : trl_write;
    bench_require(count && depth > 0 && depth <= DEPTH_MAX, "give blocks, and a depth of 1 to 256");

    trl_node *node = NULL, *target = NULL;
    trl_peer *peer = NULL;
    trl_grant *grant = NULL;
    char ticket[TRL_TICKET_MAX];
    struct trl_op_opts opts = {.struct_size = sizeof(opts)};
    struct trl_transfer transfer =
        TRL_INIT(trl_transfer, .region = open_end(&node, size * count), .ticket = ticket);
    must(trl_grant_create(open_end(&target, size * count),
                          &TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE), &grant));
    transfer.ticket_size = (size_t)must(trl_grant_ticket(grant, ticket, sizeof(ticket)));
    must(trl_connect(node, trl_node_address(target), 0, &peer));
    must(trl_queue_create(node, &opts.queue));
    struct trl_block *blocks = scattered(count, size);
    if (bench_mode_is("plan")) {
        must(trl_plan_create(blocks, count, &transfer.plan));
    } else {
        transfer.blocks = blocks;
        transfer.block_count = count;
    }

    round_of(peer, &transfer, &opts, depth);
    struct bench_time start = bench_time();
    double ops = 0, until = bench_now() + seconds;
    do {
        for (int i = 0; i < ROUNDS_PER_LOOK; i++)
            round_of(peer, &transfer, &opts, depth);
        ops += ROUNDS_PER_LOOK * depth;
    } while (bench_now() < until);
    char more[64];
    snprintf(more, sizeof(more), ", \"ns_per_block\": %.3f",
             (bench_now() - until + seconds) * 1e9 / ops / (double)count);
    bench_report(start, ops, 0, more);
    free(blocks);
    return 0;
}
