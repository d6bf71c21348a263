/* SPDX-License-Identifier: Apache-2.0 */
/* Pullers that serve each other. The case's own process is the source, and commands them. */
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"
#include "run.h"

#define SIZE (8 * MIB + 3)
#define PULLERS_MAX 6

enum order {
    BEGIN,  /* posts the read */
    SOME,   /* waits for a quarter of it */
    FINISH, /* waits for it, and checks every byte */
    SPOIL,
    LEAVE, /* with no confirmation */
    CONFIRM,
};

struct puller {
    pid_t pid;
    int socket;
};

static int own_socket;

/* Answers each order with its counts. */
static void obey(struct side *s)
{
    char address[ADDRESS_MAX];
    struct ranks ranks = {.count = 1};
    trl_op *op = NULL;
    expect_eq(read(own_socket, address, sizeof(address)), sizeof(address));
    s->node = node_new(s);
    ranks.puller = models_new(s->node);
    expect_ok(trl_connect(s->node, address, 0, ranks.peers));
    defer(peer_release, ranks.peers[0]);
    struct buffer *buffer = buffer_new(s, SIZE + 64, POOL);
    uint64_t offset = (uint64_t)own_socket % 64; /* each has the bytes in another place */
    const struct deferred *mark = deferred_mark();
    trl_pull *pull = pull_new(&ranks, 0);
    for (enum order order; read(own_socket, &order, sizeof(order)) > 0;) {
        if (order == BEGIN)
            expect_ok(trl_pull_read(
                pull, &TRL_INIT(trl_slice, .region = buffer->region, .offset = offset), 1,
                TRL_PULL_SHARE | TRL_PULL_IN_PLACE, NULL, &op));
        if (order == SOME)
            eventually(describe(pull).bytes_from_ranks + describe(pull).bytes_from_pullers >
                       SIZE / 4);
        if (order == FINISH) {
            expect_ok(trl_op_wait(op, PATIENCE, NULL));
            expect_range(buffer, offset, SIZE, SERVER_SEED, 0);
        }
        if (order == SPOIL)
            fill_range(buffer, 4 * MIB + KIB, 8, MARKER_SEED);
        if (order == CONFIRM)
            expect_ok(confirm(pull, TRL_PULL_APPLIED));
        struct trl_pull_info info = describe(pull);
        if (order == LEAVE)
            release_since(mark);
        expect_eq(write(own_socket, &info, sizeof(info)), sizeof(info));
    }
    trl_op_release(op);
}

static struct puller *crowd_new(struct side *s, size_t count)
{
    struct puller *pullers = scratch(count * sizeof(*pullers));
    char address[ADDRESS_MAX] = "";
    for (size_t i = 0; i < count; i++) {
        int ends[2];
        expect(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
        pullers[i] = (struct puller){fork_bound(), ends[0]};
        if (!pullers[i].pid) {
            own_socket = ends[1];
            is_third = true;
            side_run(s, obey);
        }
        close(ends[1]);
    }
    s->node = node_new(s);
    struct buffer *buffer = buffer_new(s, SIZE, POOL);
    fill(buffer, SERVER_SEED);
    publish_buffer(models_new(s->node), buffer, TRL_INIT(trl_offer));
    snprintf(address, sizeof(address), "%s", trl_node_address(s->node));
    for (size_t i = 0; i < count; i++)
        expect_eq(write(pullers[i].socket, address, sizeof(address)), sizeof(address));
    return pullers;
}

static struct trl_pull_info command(const struct puller *puller, enum order order)
{
    struct trl_pull_info info;
    expect_eq(write(puller->socket, &order, sizeof(order)), sizeof(order));
    expect_eq(read(puller->socket, &info, sizeof(info)), sizeof(info));
    return info;
}

static struct trl_pull_info pull_all(const struct puller *puller)
{
    command(puller, BEGIN);
    return command(puller, FINISH);
}

static void halt(const struct puller *puller, int signal)
{
    expect(!kill(puller->pid, signal));
    expect_eq(waitpid(puller->pid, NULL, WUNTRACED), puller->pid);
}

static void dismiss(const struct puller *puller)
{
    int status;
    expect(!shutdown(puller->socket, SHUT_WR));
    expect_eq(waitpid(puller->pid, &status, 0), puller->pid);
    expect_eq(status, 0);
}

CASE(share_among_six, .start = ALONE)
{
    struct puller *pullers = crowd_new(s, PULLERS_MAX);
    uint64_t from_source = 0;
    for (size_t i = 0; i < PULLERS_MAX; i++)
        command(&pullers[i], BEGIN);
    for (size_t i = 0; i < PULLERS_MAX; i++) {
        struct trl_pull_info info = command(&pullers[i], FINISH);
        expect_eq(info.bytes_from_ranks + info.bytes_from_pullers, SIZE);
        from_source += info.bytes_from_ranks;
    }
    expect(from_source < 2 * SIZE);
    for (size_t i = 0; i < PULLERS_MAX; i++) {
        command(&pullers[i], CONFIRM);
        dismiss(&pullers[i]);
    }
}

CASE(share_with_a_liar, .start = ALONE)
{
    struct puller *pullers = crowd_new(s, 3);
    pull_all(&pullers[0]);
    pull_all(&pullers[1]);
    command(&pullers[1], SPOIL);
    struct trl_pull_info info = pull_all(&pullers[2]);
    expect_eq(info.bytes_rejected, 256 * KIB);
    expect_eq(info.bytes_from_pullers, SIZE);
    for (size_t i = 0; i < 3; i++)
        dismiss(&pullers[i]);
}

/* The case would outlast its time limit if anyone lingered for the frozen one. */
CASE(share_beside_a_frozen_puller, .start = ALONE, .settings = "linger=3600 timeout=3600")
{
    struct puller *pullers = crowd_new(s, 3);
    pull_all(&pullers[0]);
    pull_all(&pullers[1]);
    halt(&pullers[1], SIGSTOP);
    expect_eq(pull_all(&pullers[2]).bytes_from_pullers, SIZE);
    dismiss(&pullers[2]);
    dismiss(&pullers[0]);
    halt(&pullers[1], SIGKILL);
}

/* In mid-transfer, the second of five dies, the third freezes and the fourth leaves. */
CASE(share_past_failures, .start = ALONE, .own_network = true)
{
    if (!rails_are(s, "tcp"))
        skip_case("only tcp can be slowed down");
    expect(run_shell("ip link set lo mtu 9000 && "
                     "tc qdisc add dev lo root tbf rate 400mbit burst 128kb latency 20ms"));
    struct puller *pullers = crowd_new(s, 5);
    for (size_t i = 0; i < 5; i++) {
        command(&pullers[i], BEGIN);
        nap(5 * TRL_MSEC); /* so that they join in this order */
    }
    command(&pullers[4], SOME);
    halt(&pullers[1], SIGKILL);
    halt(&pullers[2], SIGSTOP);
    command(&pullers[3], LEAVE);
    uint64_t from_source = command(&pullers[4], FINISH).bytes_from_ranks;
    expect(from_source + command(&pullers[0], FINISH).bytes_from_ranks < 2 * SIZE);
    expect(!kill(pullers[2].pid, SIGCONT));
    command(&pullers[2], FINISH);
    for (size_t i = 0; i < 5; i++)
        if (i != 1)
            dismiss(&pullers[i]);
}
