/* SPDX-License-Identifier: Apache-2.0 */
/* Addresses, tokens and secrets, and the life of a peer's handles. */
#include <arpa/inet.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "data.h"

static trl_node *started(struct trl_node_opts opts)
{
    trl_node *node = NULL;
    expect_ok(trl_node_open(&opts, &node));
    defer(node_close, node);
    expect_ok(trl_node_start(node));
    return node;
}

static void connect_over(struct side *s, const char *listen, const char *prefix)
{
    s->listen = listen;
    s->rails = "tcp";
    s->node = NULL;
    side_connect(s);
    expect(!strncmp(s->address, prefix, strlen(prefix)));
    expect_healthy(s);
}

CASE(address_ipv4, .start = APART, .own_network = true)
{
    connect_over(s, NULL, "127.0.0.1:");
    connect_over(s, s->client ? "127.0.0.1:7001" : "127.0.0.2:7002",
                 s->client ? "127.0.0.2:7002/" : "127.0.0.1:7001/");
    trl_node *node = NULL;
    expect_error(trl_node_open(&TRL_INIT(trl_node_opts, .listen = s->listen), &node), TRL_ESYSTEM,
                 "in use");
}

CASE(address_ipv6, .start = APART, .own_network = true)
{
    struct sockaddr_in6 loopback = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&loopback, sizeof(loopback)))
        skip_case("this machine has no IPv6");
    close(fd);
    connect_over(s, "[::1]:0", "[::1]:");
    connect_over(s, s->client ? "127.0.0.1:0" : "[::1]:0", s->client ? "[::1]:" : "127.0.0.1:");
}

CASE(address_by_name, .start = ALONE, .own_network = true)
{
    trl_node *node = started(TRL_INIT(trl_node_opts, .listen = "localhost:0"));
    char address[ADDRESS_MAX];
    const char *port_and_token = strrchr(trl_node_address(node), ':');
    snprintf(address, sizeof(address), "localhost%s", port_and_token);
    expect_ok(try_connect(node_new(s), address, PATIENCE));
    snprintf(address, sizeof(address), "nowhere.invalid%s", port_and_token);
    expect_error(try_connect(node, address, PATIENCE), TRL_ECONNECT, "nowhere.invalid");
}

CASE(address_malformed, .start = ALONE, .own_network = true)
{
    static const char *const bad[] = {"127.0.0.1",    "127.0.0.1:",   "127.0.0.1:65536",
                                      "127.0.0.1:-1", "127.0.0.1:1x", "[::1",
                                      "[::1]",        "::1:80",       "/"};
    trl_node *node = started(TRL_INIT(trl_node_opts, .secret = "shared")), *other = NULL;
    for (size_t i = 0; i < COUNT(bad); i++) {
        note("\"%s\"", bad[i]);
        expect_error(try_connect(node, bad[i], PATIENCE), TRL_EINVAL, "");
        expect_error(trl_node_open(&TRL_INIT(trl_node_opts, .listen = bad[i]), &other), TRL_EINVAL,
                     "");
    }
    char *endless = memset(scratch(MIB + 4), 'a', MIB);
    memcpy(endless + MIB, ":80", 4);
    expect_error(try_connect(node, endless, PATIENCE), TRL_EINVAL, "");
    expect_error(try_connect(node, "", PATIENCE), TRL_EINVAL, "");
    expect_error(try_connect(node, NULL, PATIENCE), TRL_EINVAL, "");
    expect_error(trl_node_open(&TRL_INIT(trl_node_opts, .listen = "192.0.2.1:0"), &other),
                 TRL_ESYSTEM, "192.0.2.1");
    expect(!other);
}

CASE(address_of_something_else, .start = ALONE)
{
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(at);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    expect(fd >= 0 && !bind(fd, (struct sockaddr *)&at, size));
    expect(!getsockname(fd, (struct sockaddr *)&at, &size));
    char address[32];
    snprintf(address, sizeof(address), "127.0.0.1:%u", ntohs(at.sin_port));
    trl_node *node = started(TRL_INIT(trl_node_opts, .secret = "shared"));
    expect_error(try_connect(node, address, PATIENCE), TRL_ECONNECT, address);

    char reply[256] = "HTTP/1.1 400 Bad Request\r\n\r\n";
    trl_peer *peer = NULL;
    expect(!listen(fd, 4));
    expect_ok(trl_connect_start(node, address, PATIENCE, &peer));
    int web = accept(fd, NULL, NULL);
    expect(web >= 0 && write(web, reply, sizeof(reply)) > 0);
    expect_error(trl_peer_wait(peer, PATIENCE), TRL_EPROTO, "");
    trl_peer_release(peer);

    /* Now it takes the connection, and never answers. */
    expect_error(try_connect(node, address, MOMENT), TRL_EDEADLINE, address);
    close(web);
    close(fd);
}

CASE(token_wrong, .start = ALONE)
{
    trl_node *server = started(TRL_INIT(trl_node_opts, .flags = 0)), *client = node_new(s);
    trl_peer *peer = NULL;
    char address[ADDRESS_MAX];
    snprintf(address, sizeof(address), "%s", trl_node_address(server));
    char *token = strchr(address, '/');
    expect(token && strlen(token) > 16 && !strstr(trl_node_address(client), token));

    token[5] = token[5] == 'a' ? 'b' : 'a';
    expect_error(try_connect(client, address, PATIENCE), TRL_EAUTH, "token");
    expect(!strstr(trl_last_error(), token + 6));
    *token = '\0';
    expect_error(try_connect(client, address, PATIENCE), TRL_EAUTH, "token");
    expect_status(trl_accept(server, 0, &peer), TRL_EAGAIN);
    expect_ok(try_connect(client, trl_node_address(server), PATIENCE));
}

CASE(secret_right_and_wrong, .start = ALONE)
{
    const char *address = trl_node_address(started(TRL_INIT(trl_node_opts, .secret = "sesame")));
    trl_node *friend = started(TRL_INIT(trl_node_opts, .secret = "sesame"));
    trl_node *stranger = started(TRL_INIT(trl_node_opts, .secret = "sesame!"));
    expect(!strchr(address, '/'));
    expect_error(try_connect(stranger, address, PATIENCE), TRL_EAUTH, "secret");
    expect(!strstr(trl_last_error(), "sesame"));
    expect_ok(try_connect(friend, address, PATIENCE));
}

CASE(secret_from_the_environment, .start = ALONE)
{
    setenv("TENSORRAIL_SECRET", "sesame", 1);
    const char *address = trl_node_address(started(TRL_INIT(trl_node_opts, .flags = 0)));
    expect_ok(try_connect(started(TRL_INIT(trl_node_opts, .secret = "sesame")), address, 0));
    expect_error(try_connect(started(TRL_INIT(trl_node_opts, .secret = "other")), address, 0),
                 TRL_EAUTH, "");
}

CASE(rails_not_shared, .start = ALONE)
{
    trl_node *shm = started(TRL_INIT(trl_node_opts, .rails = "shm"));
    trl_node *tcp = started(TRL_INIT(trl_node_opts, .rails = "tcp"));
    expect_error(try_connect(shm, trl_node_address(tcp), PATIENCE), TRL_ECONNECT, "rail");
    expect_error(try_connect(tcp, trl_node_address(shm), PATIENCE), TRL_ECONNECT, "rail");
}

CASE(peers_wait_for_the_start, .start = ALONE)
{
    trl_node *server = node_new(s);
    trl_peer *peer = NULL;
    expect_ok(trl_connect_start(node_new(s), trl_node_address(server), PATIENCE, &peer));
    expect_status(trl_peer_wait(peer, MOMENT), TRL_EAGAIN);
    expect_ok(trl_node_start(server));
    expect_ok(trl_peer_wait(peer, PATIENCE));
    trl_peer_release(peer);
}

CASE(peers_up_to_the_limit, .start = ALONE)
{
    const char *address =
        trl_node_address(started(TRL_INIT(trl_node_opts, .settings = "max_peers=2")));
    trl_node *client = node_new(s);
    trl_peer *peers[2] = {0};
    for (size_t i = 0; i < COUNT(peers); i++)
        expect_ok(trl_connect(client, address, PATIENCE, &peers[i]));
    expect_error(try_connect(client, address, PATIENCE), TRL_ELIMIT, "max_peers");
    trl_peer_release(peers[0]);
    while (try_connect(client, address, PATIENCE))
        nap(TRL_MSEC);
    expect_ok(trl_peer_wait(peers[1], 0));
    trl_peer_release(peers[1]);
}

/* A server that never accepts, and reads each client's message before or after it has left. */
CASE(peers_whose_messages_were_read_are_forgotten, .start = ALONE)
{
    trl_node *server = started(TRL_INIT(trl_node_opts, .settings = "max_peers=1"));
    trl_node *client = node_new(s);
    for (int round = 0; round < 4; round++) {
        trl_peer *dialled = NULL, *found = NULL;
        trl_channel *out = NULL, *in = NULL;
        uint64_t id = 0;
        char byte = 0;
        expect_ok(trl_connect(client, trl_node_address(server), PATIENCE, &dialled));
        expect_ok(trl_notify(dialled, "", 0, NULL, NULL));
        expect_ok(trl_next_notification(server, NULL, 0, &id, PATIENCE));
        expect_ok(trl_peer_find(server, id, &found));
        if (round % 2)
            expect_ok(trl_channel_open(found, 1, &in));
        expect_ok(trl_channel_open(dialled, 1, &out));
        trl_op *op = NULL;
        expect_ok(
            trl_send(out, 0, NULL, "x", 1, &TRL_INIT(trl_op_opts, .flags = TRL_OP_CONFIRM), &op));
        expect_ok(trl_op_finish(op, NULL));
        trl_channel_close(out);
        trl_peer_release(dialled);
        eventually(trl_peer_wait(found, 0) == TRL_EPEERLOST);
        if (!in)
            expect_ok(trl_channel_open(found, 1, &in));
        expect_ok(recv_now(in, 0, NULL, &byte, 1, NULL));
        expect_eq(byte, 'x');
        trl_channel_close(in);
        trl_peer_release(found);
    }
}

CASE(peer_handles, .start = ALONE)
{
    trl_node *server = started(TRL_INIT(trl_node_opts, .flags = 0)), *client = node_new(s);
    trl_peer *dialled = NULL, *accepted = NULL, *found = NULL;
    int fd = trl_accept_fd(server);
    expect(!readable(fd, 0));
    expect_ok(trl_connect(client, trl_node_address(server), PATIENCE, &dialled));
    expect(readable(fd, PATIENCE));
    expect_ok(trl_accept(server, 0, &accepted));
    expect(!readable(fd, 0));

    /* Neither of these releases ends the connection. */
    uint64_t id = trl_peer_id(accepted);
    trl_peer_release(accepted);
    expect_ok(trl_peer_find(client, trl_peer_id(dialled), &found));
    trl_peer_release(dialled);
    nap(MOMENT);
    expect_ok(trl_peer_wait(found, 0));
    expect_ok(trl_peer_find(server, id, &accepted));

    trl_peer_release(found);
    while (!trl_peer_wait(accepted, 0))
        nap(TRL_MSEC);
    expect_error(trl_peer_wait(accepted, 0), TRL_EPEERLOST, "");
    trl_peer_release(accepted);
    expect_error(trl_peer_find(server, id, &found), TRL_EPEERLOST, "");

    /* One that leaves before it is accepted is forgotten, and its id is not used again. */
    expect_ok(try_connect(client, trl_node_address(server), PATIENCE));
    while (readable(fd, 0))
        nap(TRL_MSEC);
    expect_ok(trl_connect(client, trl_node_address(server), PATIENCE, &dialled));
    expect_ok(trl_accept(server, PATIENCE, &accepted));
    expect(trl_peer_id(accepted) != id && !trl_peer_wait(accepted, 0));
    trl_peer_release(accepted);
    trl_peer_release(dialled);
}

CASE(node_connects_to_itself, .start = ALONE)
{
    static const char *const rails[] = {"shm", "tcp"};
    for (size_t i = 0; i < COUNT(rails); i++) {
        s->rails = rails[i];
        s->node = node_new(s);
        struct buffer *a = buffer_new(s, MIB, POOL), *b = buffer_new(s, MIB, PLAIN);
        struct buffer_pair pair = {.buffer = a};
        trl_peer *peer = NULL;
        expect_ok(trl_connect(s->node, trl_node_address(s->node), PATIENCE, &peer));
        expect_ok(trl_grant_create(
            b->region, &TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE), &pair.grant));
        pair.ticket = ticket_of(pair.grant);
        EACH_DIRECTION (way) {
            fill(a, CLIENT_SEED);
            fill(b, SERVER_SEED);
            expect_ok(transfer_block(peer, way, &pair, (struct trl_block){0, 0, MIB}));
            expect_pattern(way == WRITE ? b : a, way == WRITE ? CLIENT_SEED : SERVER_SEED);
        }
        pair_revoke(&pair);
        trl_peer_release(peer);
    }
}
