/* SPDX-License-Identifier: Apache-2.0 */
/* Ops with checksums between two devices, whose sums must agree. */
#include "data.h"

#define CHECKED .settings = "checksum=1"

CASE(checked_transfers_agree, CHECKED)
{
    const uint64_t *sizes = NULL;
    size_t count = edge_sizes(s, &sizes), many = scaled(s, 16384);
    struct loan *loan = loan_new(s, bulk_size(s) + 16, PLAIN);
    EACH_DIRECTION (way) {
        for (size_t i = 0; i < count; i++)
            move_checked(s, loan, way, &(struct trl_block){i % 16, i % 13, sizes[i]}, 1, NULL);
        move_checked(s, loan, way, shuffled_blocks(many, 1001, 1013), many, NULL);
    }
}

/* Two blocks land on each other, so the destination cannot hold what the source did. */
CASE(a_checked_transfer_that_differs_fails, CHECKED)
{
    const uint64_t size = 100 * KIB + 3;
    const struct trl_block blocks[][2] = {[WRITE] = {{0, 1, size}, {2 * size, 1, size}},
                                          [READ] = {{1, 4 * size, size}, {1, 6 * size, size}}};
    struct loan *loan = loan_new(s, 7 * size, POOL);
    if (s->client) {
        EACH_DIRECTION (way) {
            struct trl_transfer what = transfer_of(loan, blocks[way], 2);
            expect_status(transfer(s->peer, way, &what, NULL), TRL_ECHECKSUM);
        }
    }
    meet();
    expect_healthy(s);
}
