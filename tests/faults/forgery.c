/* SPDX-License-Identifier: Apache-2.0 */
/* A peer whose requests go past its grant. Its own library checks them against the ticket, so the
 * ticket is forged, which is all that this suite knows of the library's insides. */
#include "base/hash.h"
#include "rma/rma.h"

#include "faults.h"

#define MARGIN (2 * MIB)
#define GRANTED MIB

static bool nic;

static struct buffer_pair forge(const struct buffer_pair *pair, uint64_t size, uint64_t other_grant)
{
    struct buffer_pair forged = *pair;
    struct trl_ticket ticket;
    expect_eq(pair->ticket.size, sizeof(ticket));
    memcpy(&ticket, pair->ticket.bytes, sizeof(ticket));
    ticket.access = ALL;
    ticket.size = size;
    ticket.flags &= ~TRL_TICKET_SCATTERED;
    ticket.grant ^= other_grant;
    ticket.check = trl_hash(&ticket, offsetof(struct trl_ticket, check), 0);
    memcpy(forged.ticket.bytes, &ticket, sizeof(ticket));
    return forged;
}

/* A rail that checks keys itself cannot tell a bad range from a dead key. A NIC only breaks the
 * link, every time. */
static void expect_refused(struct side *s, enum direction way, const struct buffer_pair *pair,
                           const struct trl_block *blocks, size_t count)
{
    struct trl_transfer what = transfer_of(pair, blocks, count);
    trl_op *op = NULL;
    expect_ok(
        post(s->peer, way, &what, &TRL_INIT(trl_op_opts, .timeout_ns = nic ? TRL_SEC : 0), &op));
    int status = trl_op_finish(op, NULL);
    if (status != TRL_EREVOKED && status != TRL_EACCESS && !(nic && status == TRL_EDEADLINE))
        expect_status(status, TRL_ERANGE);
}

static void trespass(struct side *s, const struct buffer_pair *open,
                     const struct buffer_pair *read_only)
{
    static const struct trl_block outside[] = {
        {0, GRANTED, 1},           {0, GRANTED - 8, 16},
        {0, GRANTED, 100 * KIB},   {0, GRANTED - 1, MIB},
        {0, UINT64_C(1) << 40, 8}, {0, UINT64_MAX - MARGIN, MIB}, /* wraps to just below it */
    };
    const struct trl_block inside[] = {{0, 0, 8}, {0, 0, GRANTED}};
    struct buffer_pair boundless = forge(open, UINT64_MAX, 0),
                       writable = forge(read_only, GRANTED, 0);
    for (size_t i = 0; i < COUNT(outside); i++) {
        const struct trl_block list[] = {{0, 2 * GRANTED, 64}, outside[i]};
        struct trl_block small[256]; /* enough for the shm rail to pack them */
        for (size_t n = 0; n < COUNT(small); n++)
            small[n] = (struct trl_block){32 * n, outside[i].remote + 32 * n, 16};
        struct buffer_pair guessed = forge(open, GRANTED, i + 1);
        note("forgery %zu", i);
        EACH_DIRECTION (way) {
            expect_refused(s, way, &boundless, &outside[i], 1);
            expect_refused(s, way, &boundless, list, COUNT(list));
            if (!nic)
                expect_refused(s, way, &boundless, small, COUNT(small));
            expect_refused(s, way, &guessed, &inside[i % 2], 1);
        }
        expect_refused(s, WRITE, &writable, &inside[i % 2], 1);
    }
}

CASE(listener_refuses_requests_outside_a_grant)
{
    struct trl_grant_opts opts = TRL_INIT(trl_grant_opts, .offset = MARGIN, .size = GRANTED);
    struct traffic *traffic = traffic_start(s, 256 * KIB);
    s->peer = peer_new(s, s->node);
    nic = on_a_nic(s);
    for (enum memory memory = POOL; memory <= PLAIN; memory++) {
        struct buffer *buffer = buffer_new(s, GRANTED + 2 * MARGIN, memory);
        fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
        opts.access = TRL_READ;
        struct buffer_pair *read_only = pair_grant(buffer, &opts);
        opts.access = ALL;
        struct buffer_pair *open = pair_grant(buffer, &opts);
        if (s->client)
            trespass(s, open, read_only);
        meet();
        if (!s->client)
            expect_pattern(buffer, SERVER_SEED);
        /* A refused read may leave zeros, but none of the server's bytes. */
        for (uint64_t at = 0; s->client && at < GRANTED; at += 4 * KIB) {
            uint8_t got[8], own[8], zeros[8] = {0};
            expect_ok(trl_region_load(buffer->region, at + 8, got, sizeof(got)));
            pattern(own, CLIENT_SEED, at + 8, sizeof(own));
            expect(!memcmp(got, own, sizeof(got)) || !memcmp(got, zeros, sizeof(got)));
        }
    }
    traffic_stop(traffic);
    expect_healthy(s);
}

/* A ticket that hides its grant's ranges has the holder take the whole span for its own. */
CASE(listener_refuses_writes_between_the_ranges_of_a_grant)
{
    static const struct trl_range ranges[] = {{2 * GRANTED, GRANTED}, {0, GRANTED}};
    static const struct trl_block between[] = {
        {0, GRANTED, 1}, {0, GRANTED - 8, 16}, {0, 2 * GRANTED - 1, GRANTED}, {0, 0, 3 * GRANTED}};
    if (on_a_nic(s))
        skip_case("a NIC enforces only the span");
    struct buffer_pair pair = {.buffer = buffer_new(s, 3 * GRANTED, POOL)};
    fill(pair.buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    if (s->client) {
        hear(&pair.ticket, sizeof(pair.ticket));
        struct buffer_pair whole = forge(&pair, 3 * GRANTED, 0);
        for (size_t i = 0; i < COUNT(between); i++)
            expect_refused(s, WRITE, &whole, &between[i], 1);
    } else {
        expect_ok(trl_grant_create_ranges(pair.buffer->region, ranges, COUNT(ranges),
                                          &TRL_INIT(trl_grant_opts, .access = ALL), &pair.grant));
        struct ticket ticket = ticket_of(pair.grant);
        tell(&ticket, sizeof(ticket));
    }
    meet();
    pair_revoke(&pair);
    if (!s->client)
        expect_range(pair.buffer, GRANTED, GRANTED, SERVER_SEED, GRANTED);
}

static int write_checked(struct side *s, const struct buffer_pair *pair)
{
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    trl_op *op = NULL;
    expect_ok(post(s->peer, WRITE, &what, &TRL_INIT(trl_op_opts, .flags = TRL_OP_CHECKSUM), &op));
    return trl_op_finish(op, NULL);
}

/* A peer that thinks it may read pushes its bytes, and then asks for a sum of the owner's
 * memory. */
CASE(checksum_of_a_write_only_grant_is_refused)
{
    struct buffer *buffer = buffer_new(s, GRANTED, POOL);
    fill(buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    struct buffer_pair *pair = pair_grant(buffer, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE));
    if (s->client) {
        struct buffer_pair readable = forge(pair, GRANTED, 0);
        expect_ok(write_checked(s, pair));
        if (rails_are(s, "tcp") && !strcmp(s->device, "cpu"))
            expect_error(write_checked(s, &readable), TRL_EACCESS, "reading");
    }
    meet();
    expect_pattern(buffer, CLIENT_SEED);
}
