/* SPDX-License-Identifier: Apache-2.0 */
/* What only the ofi rail has: its selectors, its protocols, and libfabric as a guest. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "faults.h"

/* Debian's libfabric takes half a second to start. Cases inherit it from here if WARM is set. */
__attribute__((constructor)) static void warm(void)
{
    trl_node *node = NULL;
    const char *rails = getenv("WARM");
    if (rails && !trl_node_open(&TRL_INIT(trl_node_opts, .rails = rails), &node))
        trl_node_close(node);
}

/* Providers leak a little with each endpoint. The software NIC checks that the rail closes what it
 * opens. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void)
{
    return "leak:libfabric.so\n";
}

static void *libfabric(void)
{
    return dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
}

static int try_open(const char *rails, const char *settings)
{
    trl_node *node = NULL;
    int status =
        trl_node_open(&TRL_INIT(trl_node_opts, .rails = rails, .settings = settings), &node);
    trl_node_close(node);
    return status;
}

CASE(ofi_is_not_loaded_without_its_nics, .start = ALONE)
{
    if (!access("/sys/bus/pci/drivers/efa", F_OK) || !access("/sys/class/cxi", F_OK))
        skip_case("this machine has such a NIC");
    s->rails = "auto";
    trl_node *node = node_new(s);
    struct trl_rail_info info = node_rail(node, trl_node_rail_count(node) - 2);
    expect(!strcmp(info.name, "ofi") && info.state == TRL_RAIL_UNUSABLE);
    expect_text(info.reason, "ofi:tcp");
    expect_error(try_open("ofi", ""), TRL_ENOTSUP, "no EFA");
    expect(!libfabric());
}

CASE(ofi_refuses_bad_selectors, .start = ALONE)
{
    expect_error(try_open("ofi::lo", ""), TRL_ENOTSUP, "PROVIDER:DOMAIN");
    expect_error(try_open("ofi:tcp:", ""), TRL_ENOTSUP, "PROVIDER:DOMAIN");
    expect_error(try_open("ofi:pigeon", ""), TRL_ENOTSUP, "no provider \"pigeon\"");
    expect_error(try_open("ofi:tcp:absent0", ""), TRL_ENOTSUP, "\"lo\"");
    expect_error(try_open("ofi:tcp", "ofi_rdma=2"), TRL_EINVAL, "ofi_rdma");
    expect_error(try_open("ofi:shm", "ofi_rdma=1"), TRL_ENOTSUP, "send/receive");
}

CASE(ofi_stays_where_the_node_listens, .start = ALONE)
{
    s->rails = "ofi:tcp";
    trl_node *node = node_new(s);
    expect_eq(trl_node_rail_count(node), 1);
    expect(!strcmp(node_rail(node, 0).name, "ofi:tcp:lo"));
}

CASE(ofi_is_a_good_guest, .start = APART)
{
    struct sigaction before[32], after;
    sigset_t mask;
    int file = memfd_create("output", 0), out = dup(STDOUT_FILENO), err = dup(STDERR_FILENO);
    char **environment = environ;
    expect(file >= 0 && out >= 0 && err >= 0 && !libfabric());
    unsetenv("FI_LOG_LEVEL");
    unsetenv("TENSORRAIL_LOG");
    for (int number = 1; number < (int)COUNT(before); number++)
        expect(!sigaction(number, NULL, &before[number]));
    dup2(file, STDOUT_FILENO);
    dup2(file, STDERR_FILENO);
    s->rails = "ofi:tcp,ofi:shm";
    side_connect(s);
    move_both_ways(s, pair_new(s, MIB, POOL));
    fflush(NULL);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);

    expect_eq(lseek(file, 0, SEEK_END), 0);
    expect(environ == environment);
    expect(!sigprocmask(SIG_BLOCK, NULL, &mask) && !sigismember(&mask, SIGTERM));
    for (int number = 1; number < (int)COUNT(before); number++)
        expect(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
    /* Without its signal handlers, shm would leave these files behind at a crash. */
    eventually(!run_shell("ls /dev/shm | grep -q '^%d:'", getpid()));
}

CASE(ofi_stripes_over_two_domains, .start = APART)
{
    s->rails = "ofi:tcp,ofi:shm";
    side_connect(s);
    struct traffic *traffic = traffic_start(s, 2 * MIB);
    for (int i = 0; s->client && i < 2; i++)
        await_rail_in_use(s->peer, i);
    traffic_stop(traffic);
}

CASE(ofi_explains_unequal_protocols, .start = APART)
{
    s->rails = "ofi:tcp,tcp";
    s->settings = s->client ? "ofi_rdma=0" : "ofi_rdma=1";
    side_connect(s);
    expect_healthy(s);
    expect_text(node_rail(s->node, 0).detail, s->client ? "send/receive" : "RDMA");
    expect_eq(rail_of(s->peer, 0).state, TRL_RAIL_UNUSABLE);
    expect_text(rail_of(s->peer, 0).reason, "ofi_rdma=0");
    expect_eq(rail_of(s->peer, 1).state, TRL_RAIL_ACTIVE);
}

CASE(ofi_explains_unequal_endpoints, .start = APART)
{
    s->rails = "ofi:tcp,tcp";
    s->settings = s->client ? "ofi_endpoints=1" : "ofi_endpoints=2";
    side_connect(s);
    expect_healthy(s);
    expect_eq(rail_of(s->peer, 0).state, TRL_RAIL_UNUSABLE);
    expect_text(rail_of(s->peer, 0).reason, "ofi_endpoints=1");
    expect_eq(rail_of(s->peer, 1).state, TRL_RAIL_ACTIVE);
}

static void move_on_one_endpoint(struct side *s)
{
    move_both_ways(s, pair_new(s, MIB, POOL));
    expect_healthy(s);
    struct trl_rail_info rail = rail_of(s->peer, 0);
    expect_eq(rail.state, TRL_RAIL_ACTIVE);
    expect_eq(rail.resets, 0);
}

CASE(ofi_sends_on_one_endpoint, .settings = "ofi_endpoints=1 ofi_rdma=0 link_timeout=30")
{
    move_on_one_endpoint(s);
}

CASE(ofi_does_rdma_on_one_endpoint, .settings = "ofi_endpoints=1 ofi_rdma=1 link_timeout=30")
{
    move_on_one_endpoint(s);
}

static void expect_resets_by_a_revoke(struct side *s, uint64_t resets)
{
    struct buffer_pair *pair = pair_new(s, MIB, POOL);
    move_both_ways(s, pair);
    meet();
    uint64_t before = rail_of(s->peer, 0).resets;
    if (!s->client) {
        pause_other();
        pair_revoke(pair);
        expect_eq(rail_of(s->peer, 0).resets - before, resets);
        resume_other();
    }
    meet();
    expect_healthy(s);
}

CASE(ofi_revokes_from_a_silent_peer_by_closing_the_link, .settings = "ofi_rdma=1 link_timeout=30")
{
    expect_resets_by_a_revoke(s, 1);
}

CASE(ofi_revokes_by_ending_a_key, .settings = "ofi_rdma=0 link_timeout=30")
{
    expect_resets_by_a_revoke(s, 0);
}

static void expect_revokes_to_leave_nothing(struct side *s)
{
    struct buffer *buffer = buffer_new(s, 64 * KIB, POOL);
    struct census warm = {0};
    for (int i = 0; i < 400; i++) {
        const struct deferred *mark = deferred_mark();
        if (i == 100)
            warm = census_take();
        struct buffer_pair *pair =
            pair_grant(buffer, s->client ? NULL : &TRL_INIT(trl_grant_opts, .access = ALL));
        if (s->client)
            expect_ok(transfer_block(s->peer, WRITE, pair, (struct trl_block){0, 0, buffer->size}));
        meet();
        release_since(mark);
    }
    expect_growth_within("over 300 revokes", warm, (struct census){0, 0, 0, 150 * KIB, INT64_MAX});
}

CASE(ofi_revokes_leave_nothing_behind)
{
    expect_revokes_to_leave_nothing(s);
}

CASE(ofi_revokes_of_rdma_keys_leave_nothing_behind, .settings = "ofi_rdma=1")
{
    expect_revokes_to_leave_nothing(s);
}

static int count_sockets(void)
{
    struct stat file;
    int count = 0;
    for (int fd = 0; fd < 1024; fd++)
        count += !fstat(fd, &file) && S_ISSOCK(file.st_mode);
    return count;
}

CASE(ofi_leaves_a_forked_child_none_of_its_sockets, .start = APART)
{
    int before = count_sockets(), own[2], status;
    side_connect(s);
    move_both_ways(s, pair_new(s, MIB, POOL));
    expect(!socketpair(AF_UNIX, SOCK_STREAM, 0, own));
    pid_t child = fork();
    if (!child)
        _exit(count_sockets() - before);
    expect_eq(waitpid(child, &status, 0), child);
    expect(WIFEXITED(status));
    expect_eq(WEXITSTATUS(status), COUNT(own));
    expect_healthy(s);
}

/* A message that goes eagerly needs no receive in order to complete. */
static void expect_eager(struct side *s, uint64_t size, bool eager)
{
    trl_channel *channel = channel_new(s, 1 + size);
    trl_op *op = NULL;
    char byte = 0;
    if (s->client) {
        expect_ok(trl_send(channel, 1, NULL, "x", size, NULL, &op));
        expect_status(trl_op_wait(op, eager ? PATIENCE : 2 * MOMENT, NULL),
                      eager ? TRL_OK : TRL_EAGAIN);
    }
    meet();
    expect_ok(s->client ? trl_op_finish(op, NULL) : recv_now(channel, 1, NULL, &byte, 1, NULL));
    expect_eq(byte, !s->client && size ? 'x' : 0);
}

CASE(ofi_eager_can_be_0, .settings = "ofi_eager=0")
{
    expect_eager(s, 0, true);
    expect_eager(s, 1, false);
}

CASE(ofi_eager_can_be_off, .settings = "ofi_eager=-1")
{
    expect_eager(s, 0, false);
    expect_eager(s, 1, false);
    traffic_stop(traffic_start(s, MIB));
}

/* Each answer acknowledges its question. Returns how many questions took the second rail. */
static unsigned ask_on_two_rails(struct side *s, unsigned count)
{
    unsigned second = 0;
    s->rails = "ofi:tcp,ofi:shm";
    side_connect(s);
    trl_channel *channel = channel_new(s, 1);
    for (int i = 0; i < 2; i++)
        eventually(rail_of(s->peer, i).state == TRL_RAIL_ACTIVE);
    meet();
    for (unsigned i = 0, got; i < count; i++) {
        struct trl_result result;
        if (s->client)
            expect_ok(send_now(channel, i, NULL, &i, sizeof(i)));
        expect_ok(recv_now(channel, TRL_ANY_TAG, NULL, &got, sizeof(got), &result));
        if (!s->client)
            expect_ok(send_now(channel, i, NULL, &i, sizeof(i)));
        expect_eq(got, i);
        second += result.rails == 2;
    }
    return second;
}

CASE(ofi_packets_take_one_rail, .start = APART, .settings = "link_timeout=30")
{
    expect_eq(ask_on_two_rails(s, 20) % 20, 0);
}

CASE(ofi_packets_take_each_rail_in_turn, .start = APART, .settings = "ofi_rotate=1 link_timeout=30")
{
    expect_eq(ask_on_two_rails(s, 20), 10);
    traffic_stop(traffic_start(s, MIB));
}

/* The relay's end looks like the peer's death, and only the link tells them apart. Later the peer
 * may pause for as long as before. */
CASE(ofi_outlives_the_handshakes_relay, .start = APART, .settings = "link_timeout=5s")
{
    struct relay *relay = shake_hands_by_relay(s);
    if (s->client) {
        expect(relay_sever(relay, 0));
        eventually(relay_connections(relay) > 1);
        relay_refuse(relay);
        for (unsigned i = 1; i < relay_connections(relay); i++)
            relay_sever(relay, i);
        nap(3 * TRL_SEC / 2);
        pause_other();
        nap(3 * TRL_SEC / 2);
        resume_other();
    }
    expect_healthy(s);
}

/* The side that was dialled cannot dial to see whether the peer is there. */
CASE(ofi_notices_the_diallers_death, .settings = "link_timeout=500ms")
{
    expect_healthy(s);
    meet();
    if (s->client)
        await_death();
    int64_t began = now();
    kill_other();
    eventually(trl_peer_wait(s->peer, 0) == TRL_EPEERLOST);
    figure_time("noticing the death", now() - began);
}

CASE(ofi_lets_an_idle_node_sleep)
{
    move_both_ways(s, pair_new(s, MIB, POOL));
    meet();
    for (int asleep = 0, tries = 0; asleep < 5; tries++) {
        expect(tries < 200);
        nap(MOMENT / 2);
        asleep = running_threads() == 1 ? asleep + 1 : 0;
    }
}

/* ---- For every provider ---------------------------------------------------------------------- */

/* A reset would replay writes whose immediates are lost, and so hide that from other cases. */
CASE(large_messages_need_no_reset, .settings = "link_timeout=5s")
{
    struct buffer *buffer = buffer_new(s, 20 * KIB, POOL);
    trl_channel *channel = channel_new(s, 1);
    for (uint64_t i = 0; i < 80; i++)
        expect_ok(s->client
                      ? send_now(channel, i, buffer->region, buffer->addr, buffer->size)
                      : recv_now(channel, i, buffer->region, buffer->addr, buffer->size, NULL));
    expect_eq(rail_of(s->peer, 0).resets, 0);
}

/* ---- On Soft-RoCE --------------------------------------------------------------------------- */

/* Emulated memory always asks for a flush. */
CASE(rxm_moves_data_straight_into_device_memory)
{
    struct buffer_pair *pair = pair_new(s, 256 * KIB, POOL);
    struct buffer *buffer = pair->buffer;
    trl_channel *channel = channel_new(s, 1);
    struct trl_result result;
    EACH_DIRECTION (way) {
        result = move_checked(s, pair, way, &(struct trl_block){0, 0, buffer->size}, 1, NULL);
        expect(!s->client || !(result.flags & TRL_RESULT_STAGED));
    }
    if (s->client) {
        fill(buffer, MARKER_SEED);
        expect_ok(send_now(channel, 1, buffer->region, buffer->addr, buffer->size));
    } else {
        expect_ok(recv_now(channel, 1, buffer->region, buffer->addr, buffer->size, &result));
        expect(!(result.flags & TRL_RESULT_STAGED));
        expect_pattern(buffer, MARKER_SEED);
    }
    expect_eq(rail_of(s->peer, 0).resets, 0);
}
