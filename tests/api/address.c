/* SPDX-License-Identifier: Apache-2.0 */
/* The address that a node gives out. Each case builds its hosts from namespaces of its own. */
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

#include "cables.h"
#include "traffic.h"

/* `port NAME [ADDRESS]...` makes a NIC with a carrier, and `bridge` the same of a bridge. */
#define TOOLS                                                                                      \
    "up() { n=$1; shift; for a; do ip addr add $a dev $n $(case $a in *:*) echo nodad; esac); "    \
    "done; ip link set $n addrgenmode none up; }; "                                                \
    "port() { ip link add $1 type veth peer name p$1; up p$1; up $@; }; "                          \
    "bridge() { ip link add $1 type bridge; port v$1; ip link set v$1 master $1; up $@; }; "

static void new_host(const char *script)
{
    expect(!unshare(CLONE_NEWNET));
    if (!run_shell("set -e; " TOOLS "ip link set lo up; %s", script))
        skip_case("ip cannot make veth pairs, bridges and IPv6 addresses here");
    eventually(run_shell("! ip link show up | grep -q NO-CARRIER"));
}

static void need_ipv6(void)
{
    if (access("/proc/net/if_inet6", F_OK))
        skip_case("this kernel has no IPv6");
}

static int try_open(const char *listen, const char *settings, trl_node **node)
{
    return trl_node_open(
        &TRL_INIT(trl_node_opts, .listen = listen, .rails = "tcp", .settings = settings), node);
}

static int try_place(trl_node *node, const char *place)
{
    char address[ADDRESS_MAX];
    snprintf(address, sizeof(address), "%s%s", place, strchr(trl_node_address(node), '/'));
    return try_connect(node, address, PATIENCE);
}

/* The node's address is `want`, and it answers at `answers`, and not at `refuses` if given. */
static void expect_address(const char *listen, const char *settings, const char *want,
                           const char *answers, const char *refuses)
{
    trl_node *node = NULL;
    expect_ok(try_open(listen, settings, &node));
    const char *address = trl_node_address(node);
    if (strcspn(address, "/") != strlen(want) || strncmp(address, want, strlen(want)))
        fail_case("the address is %.*s, not %s", (int)strcspn(address, "/"), address, want);
    expect_ok(try_place(node, answers));
    if (refuses)
        expect_status(try_place(node, refuses), TRL_ECONNECT);
    trl_node_close(node);
}

#define DOCKER "bridge docker0 172.17.0.1/16; "

CASE(address_of_a_wildcard_follows_the_routes, .start = ALONE, .own_network = true)
{
    /* The host, and its address with 0.0.0.0 and, if that differs, with [::]. */
    static const char *const hosts[][3] = {
        {DOCKER "port eth0 10.1.0.1/24; port eth1 10.2.0.1/24; ip route add default via 10.2.0.9",
         "10.2.0.1:7000"},
        {DOCKER "port eth0 10.1.0.1/24", "10.1.0.1:7000"},
        {DOCKER "bridge br0 10.1.0.1/24; ip route add 10.0.0.0/8 via 10.1.0.9", "10.1.0.1:7000"},
        {"port eth0 10.1.0.1/24; port eth1 10.2.0.1/24; ip route add default via 10.1.0.9 metric 9;"
         "ip route add default via 10.2.0.9 metric 5",
         "10.2.0.1:7000"},
        {"port eth0 10.1.0.1/24 10.2.0.1/24; ip route add default via 10.2.0.9", "10.2.0.1:7000"},
        {"port eth0 10.1.0.1/31; up lo 10.9.9.9/32; ip route add default via 10.1.0.0 src 10.9.9.9",
         "10.9.9.9:7000"},
        {"port eth0 10.1.0.1/24; port eth1 10.2.0.1/24; port eth2 10.3.0.1/24;"
         "ip route add default nexthop via 10.2.0.9 nexthop via 10.3.0.9",
         "10.2.0.1:7000"},
        {"port usb0 169.254.3.1/24; port eth0 10.1.0.1/24", "10.1.0.1:7000"},
        {DOCKER "port eth0 fe80::1/64 fd00::1/64; ip route add default via fe80::9 dev eth0",
         "[fd00::1]:7000"},
        {"port eth0 10.1.0.1/24; port eth1 fd00::1/64; ip route add default via fd00::9",
         "10.1.0.1:7000", "[fd00::1]:7000"},
        {"port eth0 fe80::1/64", "[fe80::1%eth0]:7000"},
        {"true", "127.0.0.1:7000"},
    };
    need_ipv6();
    for (size_t i = 0; i < COUNT(hosts); i++) {
        const char *for_both = hosts[i][2] ? hosts[i][2] : hosts[i][1];
        note("%s", hosts[i][0]);
        new_host(hosts[i][0]);
        expect_address("0.0.0.0:7000", NULL, hosts[i][1], hosts[i][1],
                       hosts[i][2]); /* IPv4 serves, so IPv6 stays closed */
        expect_address("[::]:7000", NULL, for_both, for_both, NULL);
    }
}

CASE(address_on_ipv6_only_hosts, .start = APART, .own_network = true)
{
    need_ipv6();
    cables_lay(s);
    expect(run_shell("ip -4 addr flush scope global && ip addr add fd00::%d/64 dev rail1 nodad",
                     1 + s->client));
    s->rails = "tcp";
    s->listen = "0.0.0.0:0";
    side_connect(s);
    expect_healthy(s);
}

static void set_names(const char *own, const char *hosts)
{
    char path[] = "/tmp/tensorrail-hosts-XXXXXX";
    if (unshare(CLONE_NEWNS | CLONE_NEWUTS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
        skip_case("cannot make a mount namespace");
    int fd = mkstemp(path);
    expect_eq(write(fd, hosts, strlen(hosts)), strlen(hosts));
    bool mounted = !mount(path, "/etc/hosts", NULL, MS_BIND, NULL);
    close(fd);
    unlink(path);
    expect(mounted && !sethostname(own, strlen(own)));
}

CASE(address_of_a_name, .start = ALONE, .own_network = true)
{
    set_names("gpu1", "127.0.0.1 localhost gpu1.lan private\n127.0.1.1 gpu1 alias\n");
    new_host("port eth0 10.1.0.1/24; port eth1 10.2.0.1/24");
    expect_address("gpu1:7000", NULL, "10.1.0.1:7000", "gpu1:7000", NULL);
    expect_address("gpu1.lan:7000", NULL, "10.1.0.1:7000", "10.1.0.1:7000", NULL);
    expect_address("alias:7000", NULL, "10.1.0.1:7000", "10.1.0.1:7000", NULL);
    expect_address("eth1:7000", NULL, "10.2.0.1:7000", "10.2.0.1:7000", "10.1.0.1:7000");

    /* These ask for loopback, and get no more. */
    expect_address("localhost:7000", NULL, "127.0.0.1:7000", "localhost:7000", "10.1.0.1:7000");
    expect_address("private:7000", NULL, "127.0.0.1:7000", "private:7000", "10.1.0.1:7000");
    expect_address("127.0.1.1:7000", NULL, "127.0.1.1:7000", "gpu1:7000", "10.1.0.1:7000");
}

CASE(address_as_advertised, .start = ALONE, .own_network = true)
{
    static const char *const bad[] = {"0.0.0.0", "::",      "[::]:1",   "a:x",    "a:65536",
                                      "a/b",     "tcp://a", "[a]",      "[",      "[]",
                                      ":1",      "1.2.3",   "a\x1b[2J", "::1%a/b"};
    char settings[512];
    trl_node *node = NULL;
    new_host("port eth0 10.1.0.1/24");
    expect_address("0.0.0.0:7000", "advertise=gpu1.lan", "gpu1.lan:7000", "10.1.0.1:7000", NULL);
    expect_address("10.1.0.1:7000", "advertise=fd00::1", "[fd00::1]:7000", "10.1.0.1:7000", NULL);
    expect_address("10.1.0.1:7000", "advertise=[fd00::1]:80", "[fd00::1]:80", "10.1.0.1:7000",
                   NULL);
    expect_address(NULL, "advertise=nat:7000", "nat:7000", "10.1.0.1:7000", NULL);
    expect_address(NULL, "advertise=127.0.0.2:7000", "127.0.0.2:7000", "127.0.0.2:7000",
                   "10.1.0.1:7000");
    setenv("TENSORRAIL_ADVERTISE", "nat:80", 1);
    expect_address("eth0:7000", NULL, "nat:80", "10.1.0.1:7000", NULL);
    expect_address("eth0:7000", "advertise=", "10.1.0.1:7000", "10.1.0.1:7000", NULL);
    for (size_t i = 0; i < COUNT(bad); i++) {
        note("%s", bad[i]);
        snprintf(settings, sizeof(settings), "advertise=%s", bad[i]);
        expect_error(try_open(NULL, settings, &node), TRL_EINVAL, "advertise");
    }
    snprintf(settings, sizeof(settings), "advertise=h%0255d", 0);
    expect_error(try_open(NULL, settings, &node), TRL_EINVAL, "255 bytes");
}

CASE(address_that_is_link_local, .start = ALONE, .own_network = true)
{
    trl_node *node = NULL, *other = NULL;
    need_ipv6();
    new_host("port eth0 fe80::1/64");
    expect_ok(try_open("eth0:7000", NULL, &node));
    defer(node_close, node);
    expect_ok(try_place(node, "[fe80::1%eth0]:7000"));
    expect_error(try_place(node, "[fe80::1%theirs]:7000"), TRL_EINVAL, "own interface");
    expect_error(try_place(node, "[fe80::1]:7000"), TRL_EINVAL, "own interface");
    expect_error(try_place(node, "[fe80::1%lo]:7000"), TRL_ECONNECT, "own interface");
    expect_error(try_open("[fe80::1]:0", NULL, &other), TRL_EINVAL, "zone");
    expect_error(trl_node_open(&TRL_INIT(trl_node_opts, .rails = "tcp:eth0"), &other), TRL_ENOTSUP,
                 "link-local");
}
