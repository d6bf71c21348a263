/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A writer freezes in the middle of a write. The owner of the memory takes it back and reuses it,
 * and when the writer wakes, the rest of its write has nowhere to land.
 *
 *     cc revoke.c $(pkg-config --cflags --libs tensorrail) -o revoke && ./revoke
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <tensorrail/tensorrail.h>

#define MIB ((size_t)1 << 20)
#define BYTES (256 * MIB)
#define WRITERS_BYTE 'w'
#define OWNERS_BYTE 'o'

static int check(int status)
{
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", trl_status_name(status), trl_last_error());
        exit(EXIT_FAILURE);
    }
    return status;
}

static double milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static size_t count(const char *bytes, char wanted)
{
    size_t found = 0;
    for (size_t i = 0; i < BYTES; i++)
        found += bytes[i] == wanted;
    return found;
}

static int write_until_refused(trl_node *node, trl_region *source, int pipe_fd)
{
    char address[256] = "", ticket[TRL_TICKET_MAX];
    trl_peer *owner;
    memset(trl_region_addr(source), WRITERS_BYTE, BYTES);
    if (read(pipe_fd, address, sizeof(address) - 1) <= 0)
        return EXIT_FAILURE;
    check(trl_connect(node, address, 30 * TRL_SEC, &owner));
    int size = check(trl_next_notification(node, ticket, sizeof(ticket), NULL, 30 * TRL_SEC));

    struct trl_transfer transfer =
        TRL_INIT(trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = source, .ticket = ticket,
                 .ticket_size = size);
    int status;
    do {
        trl_op *op;
        status = trl_write(owner, &transfer, NULL, &op);
        status = status ? status : trl_op_finish(op, NULL);
    } while (status == TRL_OK);
    printf("writer: woke up, and its write ended with \"%s\"\n", trl_status_name(status));
    trl_peer_release(owner);
    return status == TRL_EREVOKED ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int lend_and_take_back(trl_node *node, trl_region *region, int pipe_fd, pid_t writer)
{
    char ticket[TRL_TICKET_MAX], *memory = trl_region_addr(region);
    trl_peer *peer;
    trl_grant *grant;
    memset(memory, 0, BYTES);
    dprintf(pipe_fd, "%s", trl_node_address(node));
    check(trl_accept(node, 30 * TRL_SEC, &peer));
    check(trl_grant_create(region, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE), &grant));
    int size = check(trl_grant_ticket(grant, ticket, sizeof(ticket)));
    printf("owner:  granted the writer %zu MiB\n", BYTES / MIB);
    check(trl_notify(peer, ticket, size, NULL, NULL));

    /* This watches memory that is being written. A real program awaits a notification. */
    while (((volatile char *)memory)[BYTES / 4] != WRITERS_BYTE) {
        check(trl_peer_wait(peer, 0));
        usleep(100);
    }
    kill(writer, SIGSTOP);
    waitpid(writer, NULL, WUNTRACED);
    printf("owner:  froze the writer in the middle of its write\n");

    double began = milliseconds();
    trl_grant_revoke(grant);
    double took = milliseconds() - began;
    printf("owner:  revoked the grant in %.2f ms, when %zu MiB had landed\n", took,
           count(memory, WRITERS_BYTE) / MIB);
    memset(memory, OWNERS_BYTE, BYTES);
    printf("owner:  filled the memory with new data, and let the writer go on\n");

    int failed = 1;
    kill(writer, SIGCONT);
    waitpid(writer, &failed, 0);
    size_t damaged = BYTES - count(memory, OWNERS_BYTE);
    printf("owner:  %zu bytes of the new data were overwritten\n", damaged);
    trl_peer_release(peer);
    return failed || damaged ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(void)
{
    int ends[2];
    pid_t writer = pipe(ends) ? -1 : fork();
    if (writer < 0) {
        perror("starting the writer");
        return EXIT_FAILURE;
    }
    if (!writer)
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* if the owner fails, nobody else will wake it */
    close(ends[writer ? 0 : 1]);
    setvbuf(stdout, NULL, _IOLBF, 0);

    trl_node *node;
    trl_region *region;
    check(trl_node_open(NULL, &node));
    check(trl_region_alloc(node, BYTES, NULL, &region));
    int result = writer ? lend_and_take_back(node, region, ends[1], writer)
                        : write_until_refused(node, region, ends[0]);
    trl_region_release(region);
    trl_node_close(node);
    return result;
}
