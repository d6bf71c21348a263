/* SPDX-License-Identifier: Apache-2.0 */
/* Two hosts, made of two network namespaces and joined by two cables. */
#include <sched.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "data.h"

#define CABLES 2

PRINTF(1) static bool shell(const char *format, ...)
{
    char command[256];
    va_list args;
    va_start(args, format);
    vsnprintf(command, sizeof(command), format, args);
    va_end(args);
    char *argv[] = {"sh", "-c", command, NULL};
    pid_t pid;
    int status;
    return !posix_spawnp(&pid, argv[0], NULL, NULL, argv, environ) &&
           waitpid(pid, &status, 0) == pid && !status;
}

/* On both hosts, cable N ends in railN: 10.0.N.1 at the client, and 10.0.N.2 at the server. */
static void lay_cables(struct side *s)
{
    pid_t server = getpid();
    if (s->client) {
        hear(&server, sizeof(server));
    } else {
        expect(!unshare(CLONE_NEWNET) && shell("ip link set lo up"));
        tell(&server, sizeof(server));
    }
    for (int i = 0; s->client && i < CABLES; i++)
        if (!shell("ip link add rail%d type veth peer name rail%d netns %d", i, i, server))
            skip_case("ip cannot make a veth pair here");
    meet();
    for (int i = 0; i < CABLES; i++)
        expect(shell("ip addr add 10.0.%d.%d/24 dev rail%d && ip link set rail%d up", i,
                     s->client ? 1 : 2, i, i));
    for (int i = 0; i < CABLES; i++)
        while (!shell("ip link show rail%d | grep -q 'state UP'", i))
            nap(MOMENT);
    meet();
}

/* As the kernel counts them, so that the library's own figures are checked. */
static uint64_t bytes_received_on(int cable)
{
    char label[16], line[256];
    uint64_t bytes = 0;
    snprintf(label, sizeof(label), "rail%d:", cable);
    FILE *file = fopen("/proc/self/net/dev", "re");
    expect(file);
    while (fgets(line, sizeof(line), file)) {
        const char *at = strstr(line, label);
        if (at)
            bytes = strtoull(at + strlen(label), NULL, 10);
    }
    fclose(file);
    return bytes;
}

CASE(two_tcp_rails_share_a_transfer, .start = APART, .own_network = true)
{
    enum {
        ROUNDS = 4
    };
    lay_cables(s);
    s->rails = "tcp:rail0,tcp:rail1";
    s->listen = s->client ? "10.0.0.1:0" : "10.0.0.2:0";
    side_connect(s);
    expect_eq(trl_node_rail_count(s->node), CABLES);
    for (int i = 0; i < CABLES; i++) {
        struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
        while (!trl_peer_rail(s->peer, i, &info) && info.state != TRL_RAIL_ACTIVE)
            nap(TRL_MSEC);
        expect_text(info.name, i ? "tcp:rail1" : "tcp:rail0");
    }

    uint64_t size = 24 * MIB;
    struct loan *loan = loan_new(s, size, POOL);
    for (int i = 0; i < 2 * ROUNDS; i++)
        expect_eq(move_checked(s, loan, i % 2, &(struct trl_block){0, 0, size}, 1, NULL).rails, 3);
    for (int i = 0; i < CABLES; i++) {
        struct trl_rail_info info = TRL_INIT(trl_rail_info, .state = 0);
        expect_ok(trl_peer_rail(s->peer, i, &info));
        expect(bytes_received_on(i) > ROUNDS * size / 10);
        expect(bytes_received_on(i) >= info.bytes_received);
    }
}

CASE(wildcard_listener_gives_a_usable_address, .start = APART, .own_network = true)
{
    lay_cables(s);
    s->rails = "tcp";
    s->listen = s->client ? NULL : "0.0.0.0:0";
    side_connect(s);
    if (s->client)
        expect(!strncmp(s->address, "10.0.", 5));
    expect_healthy(s);
}
