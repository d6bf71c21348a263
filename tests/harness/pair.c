/* SPDX-License-Identifier: Apache-2.0 */
/* Grants between the sides, and transfers through them. */
#include "run.h"

#include "data.h"

/* Bytes after the last block that move_checked also watches. */
#define MARGIN 300

struct ticket ticket_of(const trl_grant *grant)
{
    struct ticket ticket = {0};
    int size = trl_grant_ticket(grant, ticket.bytes, sizeof(ticket.bytes));
    expect(size > 0 && size <= TRL_TICKET_MAX);
    ticket.size = (size_t)size;
    return ticket;
}

void pair_revoke(struct buffer_pair *pair)
{
    trl_grant_revoke(pair->grant);
    pair->grant = NULL;
}

static void pair_free(void *pair)
{
    pair_revoke(pair);
}

struct buffer_pair *pair_grant(struct buffer *buffer, const struct trl_grant_opts *opts)
{
    struct buffer_pair *pair = scratch(sizeof(*pair));
    struct ticket mine = {0};
    pair->buffer = buffer;
    if (opts) {
        expect_ok(trl_grant_create(buffer->region, opts, &pair->grant));
        defer(pair_free, pair);
        mine = ticket_of(pair->grant);
    }
    tell(&mine, sizeof(mine));
    hear(&pair->ticket, sizeof(pair->ticket));
    return pair;
}

struct buffer_pair *pair_new(struct side *s, uint64_t size, enum memory memory)
{
    struct trl_grant_opts all = TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE);
    struct buffer *buffer = buffer_new(s, size, memory);
    fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    return pair_grant(buffer, s->client ? NULL : &all);
}

struct trl_transfer transfer_of(const struct buffer_pair *pair, const struct trl_block *blocks,
                                size_t count)
{
    return TRL_INIT(trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = pair->buffer->region,
                    .ticket = pair->ticket.bytes, .ticket_size = pair->ticket.size,
                    .blocks = blocks, .block_count = count);
}

int post(trl_peer *peer, enum direction way, const struct trl_transfer *transfer,
         const struct trl_op_opts *opts, trl_op **op)
{
    return (way == WRITE ? trl_write : trl_read)(peer, transfer, opts, op);
}

/* The case's own limit governs, so that a slow machine does not trip the node's default. */
static struct trl_op_opts patient(void)
{
    return TRL_INIT(trl_op_opts, .timeout_ns = this_run->options->time_limit / 2);
}

static int finish(int posted, trl_op *op, struct trl_result *result)
{
    if (result)
        *result = TRL_INIT(trl_result, .status = posted);
    expect(!op == (posted != TRL_OK));
    int status = posted ? posted : trl_op_finish(op, result);
    if (result)
        expect_status(result->status, status);
    return status;
}

int transfer(trl_peer *peer, enum direction way, const struct trl_transfer *what,
             struct trl_result *result)
{
    struct trl_op_opts opts = patient();
    trl_op *op = NULL;
    int posted = post(peer, way, what, &opts, &op);
    return finish(posted, op, result);
}

int transfer_block(trl_peer *peer, enum direction way, const struct buffer_pair *pair,
                   struct trl_block block)
{
    struct trl_transfer what = transfer_of(pair, &block, 1);
    return transfer(peer, way, &what, NULL);
}

int send_now(trl_channel *channel, uint64_t tag, trl_region *region, const void *data,
             uint64_t size)
{
    struct trl_op_opts opts = patient();
    trl_op *op = NULL;
    int posted = trl_send(channel, tag, region, data, size, &opts, &op);
    return finish(posted, op, NULL);
}

void expect_message(trl_op *op, uint64_t tag, uint64_t size)
{
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    expect_ok(trl_op_finish(op, &result));
    expect_eq(result.tag, tag);
    expect_eq(result.size, size);
}

int recv_now(trl_channel *channel, uint64_t tag, trl_region *region, void *data, uint64_t capacity,
             struct trl_result *result)
{
    struct trl_op_opts opts = patient();
    trl_op *op = NULL;
    int posted = trl_recv(channel, tag, region, data, capacity, &opts, &op);
    return finish(posted, op, result);
}

/* The first of two seeds that neither side has used, though one may have restarted. */
static uint64_t fresh_seeds(void)
{
    static uint64_t mine = 1000;
    uint64_t theirs;
    tell(&mine, sizeof(mine));
    hear(&theirs, sizeof(theirs));
    mine = (theirs > mine ? theirs : mine) + 2;
    return mine;
}

struct trl_result move_checked(struct side *s, struct buffer_pair *pair, enum direction way,
                               const struct trl_block *blocks, size_t count, trl_plan *plan)
{
    uint64_t seed = fresh_seeds(), background = seed + 1, extent = 0, bytes = 0;
    bool source = s->client == (way == WRITE);
    for (size_t i = 0; i < count; i++) {
        uint64_t end = (s->client ? blocks[i].local : blocks[i].remote) + blocks[i].size + MARGIN;
        extent = end > extent ? end : extent;
        bytes += blocks[i].size;
    }
    extent = extent < pair->buffer->size ? extent : pair->buffer->size;
    note("a %s of %" PRIu64 " bytes in %zu blocks; memory %d", way == WRITE ? "write" : "read",
         bytes, count, pair->buffer->memory);
    fill_range(pair->buffer, 0, extent, source ? seed : background);
    meet();

    struct trl_result result = {0};
    if (s->client) {
        struct trl_transfer what = transfer_of(pair, plan ? NULL : blocks, plan ? 0 : count);
        what.plan = plan;
        expect_ok(transfer(s->peer, way, &what, &result));
        expect_eq(result.size, bytes);
        tell(&result, sizeof(result));
    } else {
        hear(&result, sizeof(result));
    }
    if (source)
        expect_range(pair->buffer, 0, extent, seed, 0);
    else
        expect_landed(pair->buffer, extent, way, blocks, count, seed, background);
    return result;
}

uint32_t move_both_ways(struct side *s, struct buffer_pair *pair)
{
    struct trl_block whole = {0, 0, pair->buffer->size};
    uint32_t flags = 0;
    EACH_DIRECTION (way)
        flags |= move_checked(s, pair, way, &whole, 1, NULL).flags;
    return flags;
}

void expect_healthy(struct side *s)
{
    static const struct trl_block blocks[] = {{0, 7, 100}, {200, 300, 200 * KIB}};
    struct buffer_pair *pair = pair_new(s, 256 * KIB, POOL);
    EACH_DIRECTION (way)
        move_checked(s, pair, way, blocks, COUNT(blocks), NULL);
}

size_t edge_sizes(const struct side *s, const uint64_t **sizes)
{
    uint64_t *list = scratch(128 * sizeof(*list));
    size_t count = 0;
    for (uint64_t edge = 1; edge <= 4 * MIB && edge < bulk_size(s); edge *= edge < 16 ? 4 : 2) {
        if (s->scale < SCALE_FULL && edge > 128 * KIB && edge != 2 * MIB)
            continue;
        list[count++] = edge - 1;
        list[count++] = edge;
        list[count++] = edge + 1;
    }
    if (s->scale > SCALE_TINY)
        list[count++] = bulk_size(s) - 1;
    *sizes = list;
    return count;
}

static void swap(uint64_t *a, uint64_t *b)
{
    uint64_t first = *a;
    *a = *b;
    *b = first;
}

struct trl_block *shuffled_blocks(size_t count, uint64_t size, uint64_t stride)
{
    struct trl_block *blocks = scratch(count * sizeof(*blocks));
    uint64_t dice = count;
    for (size_t i = 0; i < count; i++) {
        blocks[i] = (struct trl_block){i * stride, i * stride, size};
        swap(&blocks[i].local, &blocks[draw(&dice, i + 1)].local);
        swap(&blocks[i].remote, &blocks[draw(&dice, i + 1)].remote);
    }
    return blocks;
}
