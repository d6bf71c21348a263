/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One process lends a buffer, and another writes a tensor into it.
 *
 *     cc write.c $(pkg-config --cflags --libs tensorrail) -o write && ./write
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tensorrail/tensorrail.h>

#define ELEMENTS (1 << 20)
#define BYTES (ELEMENTS * sizeof(float))

/* All that the writer needs to know. Here it travels over a pipe; anything will do. */
struct invitation {
    char address[256];
    char ticket[TRL_TICKET_MAX];
    int ticket_size;
};

static int check(int status)
{
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", trl_status_name(status), trl_last_error());
        exit(EXIT_FAILURE);
    }
    return status;
}

static int receive_tensor(int pipe_fd)
{
    trl_node *node;
    trl_region *region;
    trl_grant *grant;
    check(trl_node_open(NULL, &node));
    check(trl_region_alloc(node, BYTES, NULL, &region));
    check(trl_grant_create(region, &TRL_INIT(trl_grant_opts, .access = TRL_WRITE), &grant));

    struct invitation invitation = {0};
    snprintf(invitation.address, sizeof(invitation.address), "%s", trl_node_address(node));
    invitation.ticket_size = check(trl_grant_ticket(grant, invitation.ticket, TRL_TICKET_MAX));
    if (write(pipe_fd, &invitation, sizeof(invitation)) != sizeof(invitation))
        return EXIT_FAILURE;

    /* The notification comes after the last byte. After the revoke, no peer can change them. */
    char name[TRL_NOTIFY_MAX];
    int size = check(trl_next_notification(node, name, sizeof(name), NULL, 30 * TRL_SEC));
    trl_grant_revoke(grant);

    const float *tensor = trl_region_addr(region);
    double sum = 0;
    for (int i = 0; i < ELEMENTS; i++)
        sum += tensor[i];
    printf("received %.*s, whose sum is %.0f\n", size, name, sum);

    trl_region_release(region);
    trl_node_close(node);
    return EXIT_SUCCESS;
}

static int write_tensor(int pipe_fd)
{
    static float tensor[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++)
        tensor[i] = (float)i;

    struct invitation invitation;
    if (read(pipe_fd, &invitation, sizeof(invitation)) != sizeof(invitation))
        return EXIT_FAILURE;

    trl_node *node;
    trl_peer *peer;
    trl_region *region;
    trl_op *op;
    check(trl_node_open(NULL, &node));
    check(trl_connect(node, invitation.address, 10 * TRL_SEC, &peer));
    check(trl_region_register(node, tensor, BYTES, NULL, &region));

    struct trl_transfer transfer = TRL_INIT(
        trl_transfer, .flags = TRL_TRANSFER_WHOLE, .region = region, .ticket = invitation.ticket,
        .ticket_size = invitation.ticket_size, .notify = "layer0", .notify_size = 6);
    check(trl_write(peer, &transfer, NULL, &op));
    check(trl_op_finish(op, NULL));

    trl_region_release(region);
    trl_peer_release(peer);
    trl_node_close(node);
    return EXIT_SUCCESS;
}

int main(void)
{
    int ends[2], writer_status;
    pid_t writer = pipe(ends) ? -1 : fork();
    if (writer < 0) {
        perror("starting the writer");
        return EXIT_FAILURE;
    }
    if (writer == 0) {
        close(ends[1]);
        return write_tensor(ends[0]);
    }
    if (receive_tensor(ends[1]) || waitpid(writer, &writer_status, 0) < 0 || writer_status)
        return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
