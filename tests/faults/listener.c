/* SPDX-License-Identifier: Apache-2.0 */
/* Callers that the server must refuse, in bounded memory, while a good client keeps working. */
#include <sys/socket.h>
#include <unistd.h>

#include "faults.h"

#define STRANGERS_MAX (256 + 512) /* before their greeting, and after it */

/* What a dialler sent on one socket of a connection that worked. */
struct recording {
    const uint8_t *bytes;
    size_t size;
};

static struct recording record(struct side *s, struct relay *relay, trl_peer **peer)
{
    struct recording handshake;
    expect_ok(trl_connect(s->node, relay_address(relay), PATIENCE, peer));
    handshake.size = relay_recording(relay, 0, &handshake.bytes);
    expect(handshake.size >= HANDSHAKE_SIZE);
    return handshake;
}

static int call_with(struct side *s, const void *bytes, size_t size)
{
    int fd = socket_dial(port_of(s->address));
    expect(fd >= 0);
    socket_send(fd, bytes, size); /* it may hang up first */
    return fd;
}

static void expect_hung_up(int fd)
{
    char reply[4096];
    size_t total = 0;
    for (ssize_t got = 1; got > 0; total += got > 0 ? (size_t)got : 0) {
        expect(readable(fd, PATIENCE));
        got = recv(fd, reply, sizeof(reply), 0);
    }
    expect(total < sizeof(reply));
    close(fd);
}

/*
 * The client runs `trouble` beside good traffic. It may make one good connection to record, and
 * keep it. By the end the server has admitted no other, and holds little more than it did.
 */
static void withstand(struct side *s, void (*trouble)(struct side *s, trl_peer **recorded))
{
    struct traffic *traffic = traffic_start(s, 256 * KIB);
    struct census before = census_take();
    trl_peer *recorded = NULL, *admitted = NULL;
    meet();
    if (s->client) {
        trouble(s, &recorded);
        figure_time("the good client's longest round", traffic_await(traffic));
        tell(&(bool){recorded}, sizeof(bool));
    } else {
        bool one;
        hear(&one, sizeof(one));
        if (one)
            expect_ok(trl_accept(s->node, PATIENCE, &admitted));
        expect_status(trl_accept(s->node, 0, &recorded), TRL_EAGAIN);
        expect_growth_within("at the server", before, ON_DEMAND(MIB));
    }
    traffic_stop(traffic);
    if (recorded)
        expect_ok(trl_peer_wait(recorded, 0));
    meet();
    trl_peer_release(s->client ? recorded : admitted);
    if (s->client)
        expect_ok(try_connect(s->node, s->address, PATIENCE));
}

/* LISTENER_CASE(name) { ...the client's trouble... } */
#define LISTENER_CASE(title)                                                                       \
    static void title##_trouble(struct side *s, trl_peer **recorded);                              \
    CASE(title, .settings = TWO_WORKERS)                                                           \
    {                                                                                              \
        withstand(s, title##_trouble);                                                             \
    }                                                                                              \
    static void title##_trouble(struct side *s, __attribute__((unused)) trl_peer **recorded)

LISTENER_CASE(listener_refuses_wrong_tokens)
{
    char address[ADDRESS_MAX];
    size_t token = strcspn(s->address, "/") + 1, length = strlen(s->address) - token;
    for (size_t i = 0; i < 300; i++) {
        memcpy(address, s->address, ADDRESS_MAX);
        char *digit = &address[token + i % length];
        *digit = *digit == 'a' ? 'b' : 'a';
        expect_error(try_connect(s->node, address, PATIENCE), TRL_EAUTH, "token");
    }
}

LISTENER_CASE(listener_refuses_replays)
{
    struct relay *relay = relay_start(s->address);
    record(s, relay, recorded);
    for (unsigned i = 0; i < 100; i++) {
        struct recording socket; /* the TCP rail's too */
        socket.size = relay_recording(relay, i % relay_connections(relay), &socket.bytes);
        if (socket.size)
            expect_hung_up(call_with(s, socket.bytes, socket.size));
    }
}

LISTENER_CASE(listener_refuses_truncated_handshakes)
{
    struct recording handshake = record(s, relay_start(s->address), recorded);
    for (size_t size = 0; size <= HANDSHAKE_SIZE; size++) {
        note("%zu bytes", size);
        int fd = call_with(s, handshake.bytes, size);
        shutdown(fd, SHUT_WR);
        expect_hung_up(fd);
    }
}

LISTENER_CASE(listener_refuses_other_protocols)
{
    static const char *const openings[] = {
        "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "SSH-2.0-OpenSSH_9.2\r\n", "\x16\x03\x01\x02\xff\x01", /* TLS */
    };
    for (size_t i = 0; i < COUNT(openings); i++)
        expect_hung_up(call_with(s, openings[i], strlen(openings[i])));

    /* Noise, from the start or after ever more of a real handshake. */
    struct recording handshake = record(s, relay_start(s->address), recorded);
    uint8_t *noise = scratch(MIB);
    for (size_t sound = 0; sound < HANDSHAKE_SIZE; sound++) {
        note("noise after %zu bytes", sound);
        pattern(noise, sound, 0, MIB);
        memcpy(noise, handshake.bytes, sound);
        expect_hung_up(call_with(s, noise, MIB));
    }
}

LISTENER_CASE(listener_refuses_other_wire_versions)
{
    struct relay *relay = relay_start(s->address);
    for (size_t i = 0; i < 20; i++) {
        relay_flip_at(relay, VERSION_AT + i % 2);
        expect_error(try_connect(s->node, relay_address(relay), PATIENCE), TRL_EPROTO, "version");
    }
}

/* A third of them say nothing, a third stop inside their greeting, and a third right after it. */
CASE(listener_outlasts_1000_half_open_connections, .settings = TWO_WORKERS)
{
    enum {
        CALLERS = 1000
    };
    static const size_t said[] = {0, GREETING_SIZE / 2, GREETING_SIZE};
    int fds[CALLERS];
    trl_peer *recorded = NULL;
    need_descriptors(CALLERS + 200);
    struct recording handshake = {0};
    if (s->client)
        handshake = record(s, relay_start(s->address), &recorded);
    struct traffic *traffic = traffic_start(s, 256 * KIB);
    struct census before = census_take();
    meet();
    for (size_t i = 0; s->client && i < CALLERS; i++)
        fds[i] = call_with(s, handshake.bytes, said[i % COUNT(said)]);
    int64_t began = now();

    /* A good caller gets in at once, and so the server has seen all those before it. */
    if (s->client) {
        expect_ok(try_connect(s->node, s->address, PATIENCE));
        figure_time("a good connect", now() - began);
        figure_time("the good client's longest round", traffic_await(traffic));
    }
    meet();
    if (!s->client) {
        struct census allowed = ON_DEMAND(2 * MIB);
        allowed.descriptors += STRANGERS_MAX;
        expect(census_take().descriptors - before.descriptors <= allowed.descriptors);
        expect_growth_within("under them", before, allowed);
    }
    traffic_stop(traffic);

    for (size_t i = 0; s->client && i < CALLERS; i++)
        expect_hung_up(fds[i]);
    if (s->client)
        figure_time("the last hang-up", now() - began);
    meet();
    if (!s->client)
        expect_growth_within("after them", before, ON_DEMAND(MIB));
    trl_peer_release(recorded);
}
