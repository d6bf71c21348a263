/* SPDX-License-Identifier: Apache-2.0 */
/* The life of one side: its node, its peer, and what it releases at the end. */
#include <stdio.h>

#include <tensorrail/topology.h>

#include "run.h"

struct deferred {
    void (*release)(void *);
    void *thing;
    struct deferred *earlier;
};

static _Atomic(struct deferred *) latest;

#ifdef __SANITIZE_THREAD__
/* An order that passes through the other process is lost on ThreadSanitizer. Passing through each
 * node's lock shows it the same order. */
void order_with_nodes(void)
{
    struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
    for (const struct deferred *entry = latest; entry; entry = entry->earlier)
        if (entry->release == node_close)
            trl_node_rail(entry->thing, 0, &info);
}
#else
void order_with_nodes(void)
{
}
#endif

void defer(void (*release)(void *), void *thing)
{
    struct deferred *entry = malloc(sizeof(*entry));
    expect(entry);
    *entry = (struct deferred){release, thing, latest};
    while (!atomic_compare_exchange_weak(&latest, &entry->earlier, entry))
        continue;
}

void *scratch(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    expect(memory);
    defer(free, memory);
    return memory;
}

void node_close(void *node)
{
    trl_node_close(node);
}

void peer_release(void *peer)
{
    trl_peer_release(peer);
}

static void close_channel(void *channel)
{
    trl_channel_close(channel);
}

static void release_queue(void *queue)
{
    trl_queue_release(queue);
}

bool rails_are(const struct side *s, const char *prefix)
{
    return !strncmp(s->rails, prefix, strlen(prefix));
}

trl_node *node_new(struct side *s)
{
    struct trl_node_opts opts =
        TRL_INIT(trl_node_opts, .listen = s->listen, .rails = s->rails, .settings = s->settings);
    trl_node *node = NULL;
    int status = trl_node_open(&opts, &node);
    if (status == TRL_ENOTSUP)
        absent(s->rails);
    expect_ok(status);
    defer(node_close, node);

    if (strcmp(s->device, "cpu")) {
        trl_region *probe = NULL;
        status = trl_region_alloc(node, 1, &TRL_INIT(trl_region_opts, .device = s->device), &probe);
        if (status == TRL_ENOTSUP)
            absent(s->device);
        expect_ok(status);
        trl_region_release(probe);
    }
    return node;
}

void swap_addresses(const trl_node *node, char theirs[ADDRESS_MAX])
{
    char mine[ADDRESS_MAX] = "";
    snprintf(mine, sizeof(mine), "%s", trl_node_address(node));
    tell(mine, ADDRESS_MAX);
    hear(theirs, ADDRESS_MAX);
}

static trl_peer *join(const struct side *s, trl_node *node, char theirs[ADDRESS_MAX])
{
    swap_addresses(node, theirs);
    trl_peer *peer = NULL;
    if (s->client)
        expect_ok(trl_connect(node, theirs, PATIENCE, &peer));
    else
        expect_ok(trl_accept(node, PATIENCE, &peer));
    defer(peer_release, peer);
    meet();
    return peer;
}

int try_connect(trl_node *node, const char *address, int64_t timeout)
{
    trl_peer *peer = NULL;
    int status = trl_connect(node, address, timeout, &peer);
    expect(!peer == (status != TRL_OK));
    trl_peer_release(peer);
    return status;
}

void load_topology(const char *xml_file)
{
    trl_topology *topology;
    setenv("HWLOC_XMLFILE", xml_file, 1);
    expect_ok(trl_topology_open(NULL, &topology));
    int count = trl_topology_gpu_count(topology);
    trl_topology_close(topology);
    if (!count)
        skip_case("hwloc is not installed");
}

void connect_to_itself(struct side *s)
{
    s->node = node_new(s);
    expect_ok(trl_connect(s->node, trl_node_address(s->node), PATIENCE, &s->peer));
    defer(peer_release, s->peer);
}

void move_to_host(unsigned host)
{
    char text[16];
    snprintf(text, sizeof(text), "%u", host);
    setenv("SOFTNIC_HOST", text, 1);
}

void side_connect(struct side *s)
{
    if (!s->node)
        s->node = node_new(s);
    s->peer = join(s, s->node, s->address);
}

void skip_as_refused(struct side *s, const char *address, const char *word)
{
    trl_node *node = NULL;
    trl_peer *peer = NULL;
    if (address)
        expect_error(trl_connect(s->node, address, PATIENCE, &peer), TRL_ECONNECT, word);
    else
        expect_error(trl_node_open(&TRL_INIT(trl_node_opts, .rails = s->rails), &node), TRL_ENOTSUP,
                     word);
    skip_case("%s", trl_last_error());
}

trl_peer *peer_new(struct side *s, trl_node *node)
{
    char theirs[ADDRESS_MAX];
    return join(s, node, theirs);
}

trl_channel *channel_new(struct side *s, uint64_t id)
{
    trl_channel *channel = NULL;
    expect_ok(trl_channel_open(s->peer, id, &channel));
    defer(close_channel, channel);
    return channel;
}

trl_queue *queue_new(struct side *s)
{
    trl_queue *queue = NULL;
    expect_ok(trl_queue_create(s->node, &queue));
    defer(release_queue, queue);
    return queue;
}

struct trl_result queue_next(trl_queue *queue)
{
    struct trl_result result = TRL_INIT(trl_result, .status = 0);
    expect_eq(trl_queue_poll(queue, &result, 1, PATIENCE), 1);
    return result;
}

const struct deferred *deferred_mark(void)
{
    return latest;
}

void release_since(const struct deferred *mark)
{
    while (latest != mark) {
        struct deferred *entry = latest;
        latest = entry->earlier;
        entry->release(entry->thing);
        free(entry);
    }
}

void side_run(struct side *s, void (*body)(struct side *s))
{
    const struct deferred *inherited = latest; /* a third process leaves its parent's alone */
    body(s);
    note("the clean-up after the case");
    release_since(inherited);
    exit(EXIT_SUCCESS); /* not _exit: LeakSanitizer runs now */
}

static void run_case(struct side *s)
{
    const struct test_case *test = this_run->test;
    if (test->start == CONNECTED && !s->life)
        side_connect(s);
    test->body(s);
    note("the end of the case");
    if (test->start != ALONE && this_run->processes[!this_role].fate == FATE_LIVE)
        meet();
}

void side_main(void)
{
    const struct test_case *test = this_run->test;
    struct side side = this_run->options->sides[this_role];
    char settings[1024];
    snprintf(settings, sizeof(settings), "%s %s", side.settings,
             test->settings ? test->settings : "");
    side.settings = settings;
    side.life = this_run->processes[this_role].life;
    side_run(&side, run_case);
}
