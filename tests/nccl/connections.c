/* SPDX-License-Identifier: Apache-2.0 */
/* listen, connect and accept. */
#include "proxy.h"

static void *share_handle(struct side *s, char *handle)
{
    void *listener = NULL;
    if (s->client) {
        hear(handle, NCCL_HANDLE_SIZE);
    } else {
        expect_eq(net_listen(0, handle, &listener), NCCL_OK);
        tell(handle, NCCL_HANDLE_SIZE);
    }
    return listener;
}

static void try_link(struct side *s, void *comm)
{
    struct link *link = link_new(s, 64 * KIB);
    link->comm = comm;
    link_register(link);
    flow_through(link, 5);
    link_close(link);
}

/* Each side is stopped while the other calls, so a call that waited would never return. */
CASE(connect_and_accept_need_nothing_of_each_other, .start = APART)
{
    EACH_VERSION_FROM (OLDEST) {
        char *handle = (char *)scratch(NCCL_HANDLE_SIZE + 1) + 1;
        void *listener = NULL, *comm = NULL;
        if (!s->client) {
            listener = share_handle(s, handle);
            meet();
            pause_other();
            comm = accept_from(listener);
            resume_other();
            expect_eq(net()->close_listener(listener), NCCL_OK);
        } else {
            share_handle(s, handle);
            pause_other();
            for (int i = 0; i < 100; i++)
                expect(!net_connect(0, handle, &comm) && !comm);
            resume_other();
            comm = connect_to(0, handle);
            meet();
        }
        try_link(s, comm);
    }
}

/* connect has only the handle to tell its attempts apart. */
CASE(many_connections_are_made_at_once, .start = APART)
{
    enum {
        MANY = 40
    };
    EACH_VERSION_FROM (OLDEST) {
        char handles[MANY][NCCL_HANDLE_SIZE];
        void *listeners[MANY], *comms[MANY] = {0};
        int descriptors = census("fd");
        for (int i = 0; i < MANY; i++)
            listeners[i] = share_handle(s, handles[i]);
        for (int i = MANY; s->client && i--;)
            expect_eq(net_connect(0, handles[i], &comms[i]), NCCL_OK);
        for (int i = 0; i < MANY; i++)
            if (!comms[i])
                comms[i] = s->client ? connect_to(0, handles[i]) : accept_from(listeners[i]);
        meet();
        /* They share their sockets. */
        expect(census("fd") < descriptors + MANY);
        for (int i = 0; i < MANY; i++) {
            expect(s->client || !net()->close_listener(listeners[i]));
            try_link(s, comms[i]);
        }
    }
}

static nccl_result first_send(void *comm)
{
    nccl_result result;
    void *request;
    spin_until((result = net_send(comm, NULL, 0, RANK, NULL, &request)) || request);
    return result;
}

CASE(a_listener_may_close_without_accepting, .start = APART)
{
    EACH_VERSION_FROM (OLDEST) {
        char handles[3][NCCL_HANDLE_SIZE];
        void *dialled = share_handle(s, handles[0]), *unused = share_handle(s, handles[1]);
        void *comm = s->client ? connect_to(0, handles[0]) : NULL;
        expect(s->client || !net_accept(unused, &comm));
        expect(s->client || !comm);
        meet();
        expect(s->client || (!net()->close_listener(dialled) && !net()->close_listener(unused)));
        /* The listener's node learns of the sender with its next call, and turns it away. */
        struct link *link = link_open(s, 64 * KIB);
        if (s->client) {
            expect_eq(first_send(comm), NCCL_REMOTE_ERROR);
            expect_eq(net()->close_sender(comm), NCCL_OK);
        }
        flow_through(link, 5);
        link_close(link);
    }
}

/* NCCL's test for GPUDirect connects and closes, and moves nothing. */
CASE(a_sender_may_close_before_the_accept, .start = APART)
{
    EACH_VERSION_FROM (OLDEST) {
        char handle[NCCL_HANDLE_SIZE];
        void *listener = share_handle(s, handle), *request;
        expect(!s->client || !net()->close_sender(connect_to(0, handle)));
        meet();
        if (!s->client) {
            void *comm = accept_from(listener);
            nccl_result result = net_receive(comm, &(struct group){.count = 1}, &request);
            expect_eq(result ? result : outcome(request, NULL), NCCL_REMOTE_ERROR);
            expect(!net()->close_receiver(comm) && !net()->close_listener(listener));
        }
        meet();
    }
}

static nccl_result connect_outcome(void *handle)
{
    nccl_result result;
    void *comm;
    spin_until((result = net_connect(0, handle, &comm)) || comm);
    return result;
}

CASE(bad_handles_and_devices_are_errors, .start = APART)
{
    EACH_VERSION_FROM (OLDEST) {
        char handle[NCCL_HANDLE_SIZE] = "", other[NCCL_HANDLE_SIZE];
        void *out;
        expect_eq(net_connect(0, handle, &out), NCCL_INVALID_USAGE);
        expect(logged(NCCL_WARN, "NCCL_NET_PLUGIN"));
        expect_eq(net_listen(net_devices(), other, &out), NCCL_INVALID_ARGUMENT);
        void *listener = share_handle(s, handle);
        if (s->client) {
            expect_eq(net_connect(-1, handle, &out), NCCL_INVALID_ARGUMENT);
            char *token = (char *)memrchr(handle, '/', sizeof(handle)) + 1;
            *token = *token == '0' ? '1' : '0';
            expect_eq(connect_outcome(handle), NCCL_REMOTE_ERROR);
            expect(logged(NCCL_WARN, "token") && !logged(NCCL_WARN, token + 1));
        }
        meet();
        expect(s->client || (!net_accept(listener, &out) && !out));
        expect(s->client || !net()->close_listener(listener));
    }
}

/* Nothing cancels a connect when its communicator aborts. */
CASE(finalize_drops_a_half_made_connection, .start = APART, .settings = "linger=10ms")
{
    EACH_VERSION_FROM (11) {
        char handle[NCCL_HANDLE_SIZE], own[NCCL_HANDLE_SIZE];
        void *survivor = context, *listener = share_handle(s, handle), *comm;
        if (s->client) {
            expect_eq(net_listen(0, own, &listener), NCCL_OK);
            int descriptors = census("fd");
            pause_other();
            expect_eq(net_init(), NCCL_OK);
            expect(!net_connect(0, handle, &comm) && !comm);
            expect(census("fd") > descriptors);
            net_finalize();
            eventually(census("fd") == descriptors);
            resume_other();
            context = survivor;
        }
        meet();
        expect_eq(net()->close_listener(listener), NCCL_OK);
    }
}
