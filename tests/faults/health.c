/* SPDX-License-Identifier: Apache-2.0 */
/* Networks that are slow, forgetful or half broken, and must not be taken for what they are not. */
#include <arpa/inet.h>
#include <linux/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cables.h"
#include "faults.h"

#define CABLED .start = APART, .own_network = true
#define DESCRIPTORS 256 /* more than a case has open */

static void need_tcp(const struct side *s)
{
    if (strcmp(socket_rail(s), "tcp") != 0)
        skip_case("it is about the TCP rail's own sockets");
}

/* One fragment takes twice the default timeout, and longer than any link may stand still. */
CASE(health_of_a_slow_link, CABLED, .settings = "timeout=1s link_timeout=125ms")
{
    const struct trl_block all = {0, 0, 512 * KIB};
    need_tcp(s);
    connect_by_cables(s, 2, 2);
    struct buffer_pair *pair = pair_new(s, all.size, POOL);
    struct trl_transfer what = transfer_of(pair, &all, 1);
    trl_channel *channel = channel_new(s, 1);
    if (s->client)
        expect_ok(transfer(s->peer, READ, &what, NULL));
    meet();
    const struct buffer *own = pair->buffer;
    expect_ok(s->client ? send_now(channel, 0, own->region, own->addr, own->size)
                        : recv_now(channel, 0, own->region, own->addr, own->size, NULL));
    expect_pattern(pair->buffer, SERVER_SEED);
    if (s->client) {
        trl_op *op;
        expect_ok(
            post(s->peer, WRITE, &what, &TRL_INIT(trl_op_opts, .timeout_ns = 300 * TRL_MSEC), &op));
        expect_error(trl_op_wait(op, TRL_FOREVER, NULL), TRL_EDEADLINE, "of 524288 bytes");
        trl_op_release(op);
    }
    for (int i = 0; i < CABLES; i++)
        expect_eq(rail_of(s->peer, i).resets, 0);
    meet();
}

/* With a whole window in the queue, most fragments would outlast their leases and be sent again. */
CASE(health_of_fenced_writes_on_a_slow_link, CABLED, .settings = "link_timeout=250ms tcp_streams=8")
{
    const uint64_t size = 16 * MIB;
    need_tcp(s);
    connect_by_cables(s, 50, 50);
    struct buffer_pair *pair = pair_new(s, size, POOL);
    struct trl_transfer what = transfer_of(pair, NULL, 0);
    trl_op *op = NULL;
    if (s->client) {
        expect_ok(post(s->peer, WRITE, &what, &TRL_INIT(trl_op_opts, .flags = TRL_OP_FENCED), &op));
        expect_ok(trl_op_finish(op, NULL));
    }
    meet();
    expect_pattern(pair->buffer, CLIENT_SEED);
    expect(s->client || cable_bytes_received(0) + cable_bytes_received(1) < size * 3 / 2);
}

CASE(health_of_a_rail_that_drops_large_frames, CABLED, .settings = "link_timeout=125ms")
{
    connect_by_cables(s, 1000, 1000);
    struct traffic *traffic = traffic_start(s, 4 * MIB);
    if (s->client) {
        await_rail_in_use(s->peer, 1);
        cable_cut(1, LARGE);
        eventually(strstr(rail_of(s->peer, 1).reason, "no large packet; check the MTU"));
    }
    meet();
    uint64_t resets = rail_of(s->peer, 1).resets;
    nap(1500 * TRL_MSEC); /* for further tries */
    expect_eq(rail_of(s->peer, 1).resets, resets);
    expect(rail_of(s->peer, 1).state != TRL_RAIL_ACTIVE);
    meet();
    if (s->client) {
        traffic_await(traffic);
        cable_mend(1);
        await_rail_in_use(s->peer, 1);
    }
    traffic_stop(traffic);
}

/* The address of a connected IPv4 socket's far end, or 0. */
static in_addr_t far_end(int fd)
{
    struct sockaddr_in address = {0};
    socklen_t size = sizeof(address);
    getpeername(fd, (struct sockaddr *)&address, &size);
    return address.sin_family == AF_INET ? address.sin_addr.s_addr : 0;
}

CASE(health_outlasts_the_handshakes_path_and_then_the_last_link, CABLED,
     .settings = "link_timeout=125ms")
{
    const struct trl_block all = {0, 0, MIB};
    need_tcp(s);
    connect_by_cables(s, 0, 0);
    struct buffer_pair *pair = pair_new(s, all.size, POOL);
    if (s->client) {
        cable_cut(0, SILENT);
        for (int number = 0; number < DESCRIPTORS; number++) {
            int fd = dup(number); /* the library may close and reuse the number at any moment */
            if (far_end(fd) == inet_addr("10.0.1.2"))
                shutdown(fd, SHUT_RDWR);
            close(fd);
        }
        eventually(rail_of(s->peer, 1).resets);
    }
    EACH_DIRECTION (way)
        expect_eq(move_checked(s, pair, way, &all, 1, NULL).rails & 1, 0);
}

static uint32_t segments_in(int fd)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);
    expect(!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size));
    return info.tcpi_segs_in;
}

/* A stateful firewall forgets a connection that carries nothing. */
CASE(health_leaves_no_socket_idle, CABLED, .settings = "peer_timeout=4s")
{
    const struct trl_block all = {0, 0, 4 * MIB};
    uint32_t before[DESCRIPTORS] = {0};
    unsigned sockets = 0;
    need_tcp(s);
    connect_by_cables(s, 0, 0);
    move_checked(s, pair_new(s, all.size, POOL), WRITE, &all, 1, NULL);
    nap(300 * TRL_MSEC); /* for delayed acknowledgements */
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        if (far_end(fd))
            before[fd] = segments_in(fd);
    for (int fd = 0; fd < DESCRIPTORS; sockets += before[fd++] != 0)
        eventually(!before[fd] || segments_in(fd) > before[fd]);
    expect(sockets > 1 + 2 * CABLES); /* so one was a bulk stream */
    meet();
}

/* As happens to the second of two NICs on one subnet. */
CASE(health_tells_of_a_nic_that_the_routes_pass_by, CABLED)
{
    need_tcp(s);
    warnings_keep();
    cables_lay(s);
    expect(run_shell("ip route add 10.0.1.%d dev rail0", s->client ? 2 : 1));
    meet();
    side_connect(s);
    eventually(warnings_with("tcp:rail1 sends nothing through rail1"));
    expect_eq(warnings_with("sends nothing"), 1);
    expect_text(rail_of(s->peer, 1).detail, "routed through rail0");
    meet();
}
