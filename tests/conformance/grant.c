/* SPDX-License-Identifier: Apache-2.0 */
/* What a grant allows and refuses, and tickets that are no good. */
#include "data.h"

#define SIZE (256 * KIB)
#define ALL (TRL_READ | TRL_WRITE)

/* Both sides call it: a new grant by the server, on the buffers of an earlier loan. */
static struct loan *regrant(struct side *s, const struct loan *loan, struct trl_grant_opts opts)
{
    return lend(loan->buffer, s->client ? NULL : &opts);
}

/* Small and large ops take different paths, so a refusal must hold for both. */
static void expect_refused(trl_peer *peer, enum direction way, const struct loan *loan, int status)
{
    expect_error(transfer_block(peer, way, loan, (struct trl_block){0, 0, 8}), status, "");
    expect_error(transfer_block(peer, way, loan, (struct trl_block){0, 0, SIZE}), status, "");
}

static void expect_untouched(struct side *s, struct loan *loan)
{
    meet();
    expect_pattern(loan->buffer, s->client ? CLIENT_SEED : SERVER_SEED);
    expect_healthy(s);
}

CASE(grant_of_a_part)
{
    const uint64_t offset = 4097, size = 100 * KIB + 1;
    struct loan *whole = loan_new(s, SIZE, PLAIN);
    struct loan *part =
        regrant(s, whole, TRL_INIT(trl_grant_opts, .access = ALL, .offset = offset, .size = size));
    struct loan *rest = regrant(s, whole, TRL_INIT(trl_grant_opts, .offset = SIZE - 50));
    if (s->client) {
        struct trl_ticket_info info = TRL_INIT(trl_ticket_info, .size = 0);
        expect_ok(trl_ticket_describe(part->ticket.bytes, part->ticket.size, &info));
        expect(info.access == ALL && info.size == size);
        expect_ok(trl_ticket_describe(rest->ticket.bytes, rest->ticket.size, &info));
        expect(info.access == TRL_READ && info.size == 50);

        struct trl_transfer all_of_it = transfer_of(rest, NULL, 0);
        expect_ok(transfer_block(s->peer, WRITE, part, (struct trl_block){0, 0, size}));
        expect_ok(transfer(s->peer, READ, &all_of_it, NULL));
        expect_landed(whole->buffer, SIZE, READ, &(struct trl_block){0, SIZE - 50, 50}, 1,
                      SERVER_SEED, CLIENT_SEED);
    }
    meet();
    if (!s->client)
        expect_landed(whole->buffer, SIZE, WRITE, &(struct trl_block){0, offset, size}, 1,
                      CLIENT_SEED, SERVER_SEED);
}

CASE(block_outside_region_or_grant)
{
    const uint64_t granted = SIZE / 2, top = UINT64_MAX;
    const struct trl_block bad[] = {
        {0, 0, granted + 1}, {0, granted, 1}, {0, granted - 1, 2}, {SIZE, 0, 1},
        {SIZE - 1, 0, 2},    {top, 0, 2},     {0, top, 2},         {8, 8, top - 7},
        {4 * GIB, 0, 1},     {0, 4 * GIB, 1},
    };
    struct loan *loan =
        regrant(s, loan_new(s, SIZE, PLAIN),
                TRL_INIT(trl_grant_opts, .access = ALL, .offset = KIB, .size = granted));
    for (size_t i = 0; s->client && i < COUNT(bad); i++) {
        /* The good block before it must not move either. */
        const struct trl_block blocks[] = {{100, 100, 70 * KIB}, bad[i]};
        struct trl_transfer listed = transfer_of(loan, blocks, 2),
                            planned = transfer_of(loan, NULL, 0);
        note("bad block %zu", i);
        int status = trl_plan_create(blocks, 2, &planned.plan);
        expect(status == TRL_OK || status == TRL_ERANGE);
        EACH_DIRECTION (way) {
            expect_error(transfer_block(s->peer, way, loan, bad[i]), TRL_ERANGE, "");
            expect_error(transfer(s->peer, way, &listed, NULL), TRL_ERANGE, "");
            if (planned.plan)
                expect_error(transfer(s->peer, way, &planned, NULL), TRL_ERANGE, "");
        }
        trl_plan_release(planned.plan);
    }
    expect_untouched(s, loan);
}

CASE(grant_with_other_access)
{
    struct loan *loan = loan_new(s, SIZE, POOL);
    struct loan *by_default = regrant(s, loan, TRL_INIT(trl_grant_opts, .access = 0));
    struct loan *write_only = regrant(s, loan, TRL_INIT(trl_grant_opts, .access = TRL_WRITE));
    struct loan into_constant = {buffer_new(s, SIZE, READ_ONLY), NULL, loan->ticket};
    trl_grant *grant = NULL;
    expect_error(trl_grant_create(into_constant.buffer->region,
                                  &TRL_INIT(trl_grant_opts, .access = ALL), &grant),
                 TRL_EACCESS, "");
    expect_error(trl_region_store(into_constant.buffer->region, 0, "x", 1), TRL_EACCESS, "");
    if (s->client) {
        expect_refused(s->peer, WRITE, by_default, TRL_EACCESS);
        expect_refused(s->peer, READ, write_only, TRL_EACCESS);
        expect_refused(s->peer, READ, &into_constant, TRL_EACCESS);
    }
    expect_untouched(s, loan);
}

CASE(ticket_damaged)
{
    struct loan *loan = loan_new(s, SIZE, POOL);
    const struct trl_block block = {0, 0, 64};
    for (size_t bit = 0; s->client && bit < 8 * loan->ticket.size; bit++) {
        struct loan damaged = *loan;
        damaged.ticket.bytes[bit / 8] ^= 1U << bit % 8;
        note("bit %zu flipped", bit);
        expect_error(transfer_block(s->peer, bit % 2, &damaged, block), TRL_EINVAL, "ticket");
    }
    for (size_t size = 0; s->client && size <= TRL_TICKET_MAX; size++) {
        struct trl_ticket_info info = TRL_INIT(trl_ticket_info, .size = 0);
        struct loan cut = *loan;
        cut.ticket.size = size;
        if (size == loan->ticket.size)
            continue;
        note("a ticket of %zu bytes", size);
        expect_error(transfer_block(s->peer, size % 2, &cut, block), TRL_EINVAL, "ticket");
        expect_error(trl_ticket_describe(cut.ticket.bytes, size, &info), TRL_EINVAL, "ticket");
    }
    expect_untouched(s, loan);
}

CASE(ticket_from_another_node)
{
    struct loan *loan = loan_new(s, SIZE, POOL);
    struct side twin = *s;
    twin.node = node_new(s);
    struct loan *twins = loan_new(&twin, SIZE, POOL);
    struct loan *own = lend(loan->buffer, &TRL_INIT(trl_grant_opts, .access = ALL));
    struct loan foreign[] = {{loan->buffer, NULL, twins->ticket},
                             {loan->buffer, NULL, ticket_of(own->grant)}};
    for (size_t i = 0; s->client && i < COUNT(foreign); i++)
        EACH_DIRECTION (way)
            expect_refused(s->peer, way, &foreign[i], TRL_ESTALE);

    /* A region, too, belongs to one node. */
    struct loan wrong_region = {twins->buffer, NULL, loan->ticket};
    if (s->client)
        expect_refused(s->peer, WRITE, &wrong_region, TRL_EINVAL);
    expect_untouched(s, loan);
    expect_untouched(s, twins);
}

CASE(ticket_revoked)
{
    struct loan *loan = loan_new(s, SIZE, POOL);
    struct loan *unused = regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL));
    EACH_DIRECTION (way)
        move_checked(s, loan, way, &(struct trl_block){0, 0, SIZE}, 1, NULL);
    meet();
    loan_revoke(loan);
    loan_revoke(unused);
    fill(loan->buffer, s->client ? CLIENT_SEED : SERVER_SEED);

    /* New grants on the same memory must not bring the old tickets back. */
    struct loan *next = regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL));
    regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL));
    for (int i = 0; s->client && i < 4; i++)
        expect_refused(s->peer, i % 2, i / 2 ? unused : loan, TRL_EREVOKED);
    meet();
    if (!s->client)
        expect_pattern(loan->buffer, SERVER_SEED);
    EACH_DIRECTION (way)
        move_checked(s, next, way, &(struct trl_block){0, 0, SIZE}, 1, NULL);
}

CASE(grant_for_each_request)
{
    struct loan *loan = loan_new(s, SIZE, POOL), *earlier = NULL;
    for (uint64_t i = 0, count = 4 + scaled(s, 256); i < count; i++) {
        struct loan *next = regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL));
        if (s->client && earlier)
            expect_refused(s->peer, WRITE, earlier, TRL_EREVOKED);
        move_checked(s, next, i % 2, &(struct trl_block){i, i, 80 * KIB}, 1, NULL);
        loan_revoke(next);
        earlier = next;
    }
}

CASE(grant_expires)
{
    const int64_t lifetime = 6 * MOMENT;
    struct loan *loan = loan_new(s, SIZE, POOL);
    struct loan *lasting =
        regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL, .lifetime_ns = 3600 * TRL_SEC));
    int64_t began = now();
    meet();
    struct loan *brief =
        regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL, .lifetime_ns = lifetime));
    if (s->client) {
        int status;
        while (!(status = transfer_block(s->peer, WRITE, brief, (struct trl_block){0, 0, SIZE})))
            nap(MOMENT / 5);
        expect_status(status, TRL_EREVOKED);
        expect(now() - began >= lifetime);
    }
    meet();
    fill(loan->buffer, s->client ? CLIENT_SEED : MARKER_SEED);
    meet();
    for (int i = 0; s->client && i < 2; i++)
        expect_refused(s->peer, i, brief, TRL_EREVOKED);
    meet();
    if (!s->client)
        expect_pattern(loan->buffer, MARKER_SEED);
    move_checked(s, lasting, WRITE, &(struct trl_block){0, 0, SIZE}, 1, NULL);
}

CASE(grant_bound_to_a_peer)
{
    struct loan *loan = loan_new(s, SIZE, POOL);
    trl_peer *first = s->peer, *second = peer_new(s, s->node);
    struct loan *bound = regrant(s, loan, TRL_INIT(trl_grant_opts, .access = ALL, .peer = second));
    for (int i = 0; s->client && i < 2; i++)
        expect_refused(first, i, bound, TRL_EACCESS);
    expect_untouched(s, loan);

    s->peer = second;
    EACH_DIRECTION (way)
        move_checked(s, bound, way, &(struct trl_block){0, 0, SIZE}, 1, NULL);
    meet();
    if (!s->client)
        trl_peer_disconnect(second);
    s->peer = peer_new(s, s->node);
    for (int i = 0; s->client && i < 2; i++)
        expect_refused(s->peer, i, bound, TRL_EREVOKED);
    move_checked(s, loan, WRITE, &(struct trl_block){0, 0, SIZE}, 1, NULL);
}
