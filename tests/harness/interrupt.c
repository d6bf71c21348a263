/* SPDX-License-Identifier: Apache-2.0 */
/* Two threads that send on one channel. */
#include "interrupt.h"

#include <sched.h>
#include <stdatomic.h>

enum {
    ALONE_FOR = 5000,
    TOGETHER_FOR = 1000,
    BOTH = ALONE_FOR + 2 * TOGETHER_FOR
};

struct senders {
    trl_channel *channel;
    uint32_t numbers[ALONE_FOR + TOGETHER_FOR];
    atomic_bool together; /* relaxed, so that only the node's lock orders the two threads */
};

static void send_numbers(void *context, unsigned index)
{
    struct senders *senders = context;
    unsigned count = index ? TOGETHER_FOR : ALONE_FOR + TOGETHER_FOR;
    trl_op *last = NULL;
    while (index && !atomic_load_explicit(&senders->together, memory_order_relaxed))
        sched_yield();
    for (unsigned i = 0; i < count; i++) {
        if (i == ALONE_FOR)
            atomic_store_explicit(&senders->together, true, memory_order_relaxed);
        expect_ok(trl_send(senders->channel, index, NULL, &senders->numbers[i], sizeof(uint32_t),
                           NULL, i + 1 == count ? &last : NULL));
    }
    expect_ok(trl_op_finish(last, NULL));
}

static void receive_numbers(trl_channel *channel)
{
    uint32_t next[2] = {0}, number;
    for (unsigned i = 0; i < BOTH; i++) {
        struct trl_result result = TRL_INIT(trl_result);
        trl_op *op = NULL;
        expect_ok(trl_recv(channel, TRL_ANY_TAG, NULL, &number, sizeof(number), NULL, &op));
        expect_ok(trl_op_finish(op, &result));
        expect(result.tag < COUNT(next));
        expect_eq(number, next[result.tag]++);
    }
}

void interrupt_a_sender(struct side *s, trl_channel *channel, unsigned rounds)
{
    struct senders *senders = scratch(sizeof(*senders));
    senders->channel = channel;
    for (uint32_t i = 0; i < COUNT(senders->numbers); i++)
        senders->numbers[i] = i;
    while (rounds--) {
        senders->together = false;
        if (s->client)
            in_threads(2, send_numbers, senders);
        else
            receive_numbers(channel);
        meet();
    }
}
