/* SPDX-License-Identifier: Apache-2.0 */
/* Grants of scattered ranges, and renewing a grant. */
#include "data.h"

static void grant_revoke(void *pair)
{
    pair_revoke(pair);
}

/* Both sides call it. The server lends the ranges of its buffer. */
static struct buffer_pair *lend(struct side *s, struct buffer *buffer,
                                const struct trl_range *ranges, size_t count)
{
    struct buffer_pair *pair = scratch(sizeof(*pair));
    pair->buffer = buffer;
    if (s->client) {
        hear(&pair->ticket, sizeof(pair->ticket));
        return pair;
    }
    expect_ok(trl_grant_create_ranges(buffer->region, ranges, count,
                                      &TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE),
                                      &pair->grant));
    defer(grant_revoke, pair);
    struct ticket ticket = ticket_of(pair->grant);
    tell(&ticket, sizeof(ticket));
    return pair;
}

static uint64_t size_of(const struct buffer_pair *pair)
{
    struct trl_ticket_info info = TRL_INIT(trl_ticket_info, .size = 0);
    expect_ok(trl_ticket_describe(pair->ticket.bytes, pair->ticket.size, &info));
    return info.size;
}

/* Every second page, in no order. The client's blocks are those pages end to end, or their
 * halves. */
static void move_pages(struct side *s, size_t count, uint64_t page, enum memory memory)
{
    uint64_t size = 2 * count * page;
    struct trl_block *landed = shuffled_blocks(count, page, 2 * page);
    struct trl_block *straddling = scratch(count * sizeof(*straddling));
    struct trl_range *ranges = scratch(count * sizeof(*ranges));
    for (size_t i = 0; i < count; i++) {
        uint64_t at = i ? i * page - page / 2 : 0,
                 end = i + 1 < count ? i * page + page / 2 : count * page;
        ranges[i] = (struct trl_range){landed[i].remote, page};
        landed[i].local = i * page;
        straddling[count - 1 - i] = (struct trl_block){at, at, end - at};
    }
    struct buffer_pair *pair = lend(s, buffer_new(s, size, memory), ranges, count);
    struct trl_block whole = {0, 0, count * page};
    for (uint64_t round = 0; round < 4; round++) {
        enum direction way = round % 2 ? READ : WRITE;
        bool source = s->client == (way == WRITE);
        struct trl_transfer what =
            round < 2 ? transfer_of(pair, &whole, 1) : transfer_of(pair, straddling, count);
        trl_op *op = NULL;
        note("%zu pages of %" PRIu64 ", round %" PRIu64, count, page, round);
        fill(pair->buffer, source ? 100 + round : MARKER_SEED);
        meet();
        if (s->client) {
            expect_eq(size_of(pair), count * page);
            expect_ok(post(s->peer, way, &what,
                           &TRL_INIT(trl_op_opts, .flags = round == 3 ? TRL_OP_CHECKSUM : 0), &op));
            expect_ok(trl_op_finish(op, NULL));
        }
        meet();
        if (!source)
            expect_landed(pair->buffer, size, way, landed, count, 100 + round, MARKER_SEED);
    }
}

CASE(ranges_run_end_to_end)
{
    move_pages(s, 2, 10, POOL);
    move_pages(s, scaled(s, 40000), 64, PLAIN);
    move_pages(s, 3, bulk_size(s) / 8 + 2, POOL);
}

CASE(ranges_of_two_grants_interleave)
{
    const struct trl_range even[] = {{0, KIB}, {2 * KIB, KIB}},
                           odd[] = {{3 * KIB, KIB}, {KIB, KIB}};
    struct buffer *buffer = buffer_new(s, 4 * KIB, POOL);
    fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    struct buffer_pair *first = lend(s, buffer, even, 2), *second = lend(s, buffer, odd, 2);
    struct buffer_pair *nothing = lend(s, buffer, NULL, 0);
    struct trl_block both = {0, 0, 2 * KIB};
    if (s->client) {
        expect_eq(size_of(nothing), 0);
        expect_status(transfer_block(s->peer, WRITE, nothing, (struct trl_block){0, 0, 1}),
                      TRL_ERANGE);
        expect_status(transfer_block(s->peer, WRITE, first, (struct trl_block){0, 1, 2 * KIB}),
                      TRL_ERANGE);
        expect_ok(transfer_block(s->peer, WRITE, first, both));
    }
    meet();
    pair_revoke(first);
    if (!s->client)
        fill(buffer, MARKER_SEED);
    meet();
    if (s->client) {
        expect_status(transfer_block(s->peer, WRITE, first, both), TRL_EREVOKED);
        expect_ok(transfer_block(s->peer, WRITE, second, both));
    }
    meet();
    if (s->client)
        return;
    expect_landed(buffer, 4 * KIB, WRITE, (struct trl_block[]){{0, 3 * KIB, KIB}, {KIB, KIB, KIB}},
                  2, CLIENT_SEED, MARKER_SEED);

    trl_grant *grant = NULL;
    expect_error(trl_grant_create_ranges(buffer->region, (struct trl_range[]){{50, 10}, {0, 51}}, 2,
                                         NULL, &grant),
                 TRL_EINVAL, "overlap at offset 50");
    expect_error(trl_grant_create_ranges(buffer->region,
                                         (struct trl_range[]){{0, 1}, {UINT64_MAX, 2}}, 2, NULL,
                                         &grant),
                 TRL_ERANGE, "range 1");
    expect_error(trl_grant_create_ranges(buffer->region, even, 2,
                                         &TRL_INIT(trl_grant_opts, .size = 1), &grant),
                 TRL_EINVAL, "leave those 0");
    expect_error(trl_grant_create_ranges(buffer->region, even, TRL_RANGES_MAX + 1, NULL, &grant),
                 TRL_ELIMIT, "1048576");
}

CASE(renewed_grant_keeps_its_ticket)
{
    const int64_t life = 400 * TRL_MSEC;
    struct buffer_pair *pair = pair_new(s, 512 * KIB, POOL);
    const struct trl_block blocks[] = {{0, 0, 8}, {0, 0, 512 * KIB}};
    /* The client's first key comes with a short life, which the server then extends. */
    if (!s->client)
        expect_ok(trl_grant_renew(pair->grant, life));
    meet();
    int early = s->client ? transfer_block(s->peer, READ, pair, blocks[1]) : TRL_OK;
    meet();
    int renewed = s->client ? early : trl_grant_renew(pair->grant, PATIENCE), theirs;
    tell(&renewed, sizeof(renewed));
    hear(&theirs, sizeof(theirs));
    nap(life + MOMENT);
    /* A busy machine may have let it expire first, and it then stays so. */
    for (size_t i = 0; s->client && i < COUNT(blocks); i++)
        expect_status(transfer_block(s->peer, WRITE, pair, blocks[i]), theirs);
    meet();
    if (!s->client) {
        expect_error(trl_grant_renew(pair->grant, -5), TRL_EINVAL, "negative");
        expect_status(trl_grant_renew(pair->grant, 1), renewed);
        nap(3 * MOMENT);
        expect_error(trl_grant_renew(pair->grant, PATIENCE), TRL_EREVOKED, "expired");
    }
    meet();
    for (size_t i = 0; s->client && i < COUNT(blocks); i++)
        eventually(transfer_block(s->peer, WRITE, pair, blocks[i]) == TRL_EREVOKED);
}
