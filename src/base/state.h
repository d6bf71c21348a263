/* SPDX-License-Identifier: Apache-2.0 */
/* State machines. Each has an enum, a table of the states that may follow each state, and one
 * function that sets it. */
#pragma once

#include <assert.h>

#define TRL_TO(state) (1U << (state))

/* Builds without NDEBUG, which the tests use, check the move. */
#define trl_state_move(field, to, table)                                                           \
    do {                                                                                           \
        (void)(table);                                                                             \
        assert((table)[field] & TRL_TO(to));                                                       \
        (field) = (to);                                                                            \
    } while (0)
