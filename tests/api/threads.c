/* SPDX-License-Identifier: Apache-2.0 */
/* Threads that meet at one node. */
#include <sys/mman.h>
#include <unistd.h>

#include "data.h"
#include "interrupt.h"

struct busy {
    trl_node *node;
    trl_op *last;
    int64_t patience; /* of each wait by the thread that drives */
};

static void drive_or_visit(void *context, unsigned index)
{
    struct busy *busy = context;
    trl_peer *peer = NULL;
    int status;
    if (index == 0) {
        while ((status = trl_op_wait(busy->last, busy->patience, NULL)) == TRL_EAGAIN)
            continue;
        expect_status(status, TRL_ESTOPPED);
        return;
    }
    for (int i = 0; i < 10; i++) {
        nap(5 * TRL_MSEC);
        expect_status(trl_accept(busy->node, TRL_MSEC, &peer), TRL_EAGAIN);
        expect_status(trl_node_join(busy->node, TRL_MSEC), TRL_EAGAIN);
    }
    trl_node_stop(busy->node);
}

/* Minutes of reads that the driving thread copies itself, so that it is never idle. */
static void visit_a_busy_node(struct side *s, int64_t patience)
{
    enum {
        BLOCKS = 256 * 1024,
        READS = 100000
    };
    s->rails = "shm";
    trl_node *owner = node_new(s);
    struct busy busy = {node_new(s), NULL, patience};
    trl_region *from = NULL, *to = NULL;
    trl_grant *grant = NULL;
    trl_plan *plan = NULL;
    trl_peer *peer = NULL;
    struct trl_block *blocks = scratch(BLOCKS * sizeof(*blocks));
    for (size_t i = 0; i < BLOCKS; i++)
        blocks[i].size = 1;
    expect_ok(trl_plan_create(blocks, BLOCKS, &plan));
    expect_ok(trl_region_alloc(owner, 1, NULL, &from));
    expect_ok(trl_region_alloc(busy.node, 1, NULL, &to));
    expect_ok(trl_grant_create(from, NULL, &grant));
    struct ticket ticket = ticket_of(grant);
    struct trl_transfer what = TRL_INIT(trl_transfer, .region = to, .plan = plan,
                                        .ticket = ticket.bytes, .ticket_size = ticket.size);
    expect_ok(trl_connect_start(busy.node, trl_node_address(owner), PATIENCE, &peer));
    for (int left = READS; left--;)
        expect_ok(trl_read(peer, &what, &TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER),
                           left ? NULL : &busy.last));
    expect_ok(trl_node_start(owner));
    expect_ok(trl_peer_wait(peer, PATIENCE));

    in_threads(2, drive_or_visit, &busy);
    trl_op_release(busy.last);
    trl_peer_release(peer);
    trl_plan_release(plan);
    trl_grant_revoke(grant);
    trl_region_release(from);
    trl_region_release(to);
}

CASE(waits_end_beside_a_thread_that_waits, .start = ALONE)
{
    visit_a_busy_node(s, TRL_FOREVER);
}

CASE(waits_end_beside_a_thread_that_polls, .start = ALONE)
{
    visit_a_busy_node(s, 0);
}

CASE(a_thread_joins_one_that_had_the_node_to_itself)
{
    interrupt_a_sender(s, channel_new(s, 1), 6);
}

/* ---- Memory that is given back during a copy ------------------------------------------------ */

#define COPIED (32 * MIB)

enum handing_back {
    BY_RELEASE,
    BY_ARENA,
    BY_POOL,
    BY_CLOSE,
    WAYS
};

struct race {
    enum handing_back way;
    trl_node *node;
    trl_region *region, *outer;
    char *memory, *source;
};

/* Asking the kernel is no data race with the copy. */
static bool is_touched(char *memory, bool wholly)
{
    static unsigned char pages[COPIED / (4 * KIB)];
    size_t count = COPIED / (size_t)getpagesize(), touched = 0;
    expect(!mincore(memory, COPIED, pages));
    for (size_t i = 0; i < count; i++)
        touched += pages[i] & 1;
    return wholly ? touched == count : touched > 0;
}

static void copy_or_hand_back(void *context, unsigned index)
{
    struct race *race = context;
    if (index == 0) {
        expect_ok(trl_region_store(race->region, 0, race->source, COPIED));
        return;
    }
    while (!is_touched(race->source, false))
        continue;
    if (race->way == BY_ARENA)
        expect_ok(trl_arena_remove(race->node, race->memory));
    else if (race->way == BY_CLOSE)
        trl_node_close(race->node);
    else
        trl_region_release(race->way == BY_POOL ? race->outer : race->region);
    expect(is_touched(race->source, true));
}

static char *untouched_memory(void)
{
    char *memory = mmap(NULL, COPIED, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect(memory != MAP_FAILED);
    madvise(memory, COPIED, MADV_NOHUGEPAGE);
    return memory;
}

/* The source's pages appear as the copy reads them, which shows how far it has come. */
CASE(memory_is_handed_back_only_after_a_copy, .start = ALONE)
{
    for (enum handing_back way = BY_RELEASE; way < WAYS; way++) {
        struct race race = {.way = way, .source = untouched_memory()};
        char *own = race.memory = untouched_memory();
        note("way %d", way);
        expect_ok(trl_node_open(&TRL_INIT(trl_node_opts, .rails = "tcp"), &race.node));
        if (way == BY_ARENA)
            expect_ok(trl_arena_add(race.node, own, COPIED, NULL));
        if (way == BY_POOL) {
            expect_ok(trl_region_alloc(race.node, COPIED, NULL, &race.outer));
            race.memory = trl_region_addr(race.outer);
        }
        expect_ok(trl_region_register(race.node, race.memory, COPIED, NULL, &race.region));
        in_threads(2, copy_or_hand_back, &race);
        if (way != BY_RELEASE)
            trl_region_release(race.region);
        if (way != BY_CLOSE)
            trl_node_close(race.node);
        munmap(own, COPIED);
        munmap(race.source, COPIED);
    }
}
