/* SPDX-License-Identifier: Apache-2.0 */
/* Reaches the server, which may not be up yet, and opens and confirms a version. */
#include "pull/server.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define POLL_NS (50 * TRL_MSEC)
#define REDIAL_MS_MIN 10
#define REDIAL_MS_MAX 250
#define NOT_UP 1 /* nobody has answered at the address, so it is worth another try */

/* Other pullers are most likely on the network that leads to the server. Connecting a UDP socket
 * asks the routing table for that, and sends nothing. */
static int find_way_to(const char *address, char *listen, size_t capacity)
{
    char host[NI_MAXHOST];
    snprintf(host, sizeof(host), "%.*s", (int)strcspn(address, "/"), address);
    char *colon = strrchr(host, ':');
    if (!colon)
        return 0; /* the library says what is wrong with it */
    *colon = '\0';
    host[strcspn(host, "]")] = '\0';
    struct addrinfo *found;
    int error = getaddrinfo(host + (*host == '['), "1",
                            &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &found);
    if (error) {
        trl_cli_set_error("cannot resolve the host \"%s\": %s", host, gai_strerror(error));
        return NOT_UP;
    }
    for (const struct addrinfo *to = found; to && !*listen; to = to->ai_next) {
        struct sockaddr_storage from;
        socklen_t size = sizeof(from);
        char number[INET6_ADDRSTRLEN + 32];
        int fd = socket(to->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (fd < 0)
            continue;
        if (!connect(fd, to->ai_addr, to->ai_addrlen) &&
            !getsockname(fd, (struct sockaddr *)&from, &size) &&
            !getnameinfo((struct sockaddr *)&from, size, number, sizeof(number), NULL, 0,
                         NI_NUMERICHOST))
            snprintf(listen, capacity, to->ai_family == AF_INET6 ? "[%s]:0" : "%s:0", number);
        close(fd);
    }
    freeaddrinfo(found);
    if (!*listen)
        trl_cli_set_error("no route leads to the host \"%s\"", host);
    return *listen ? 0 : NOT_UP;
}

static int open_node(struct trl_server *server, const struct trl_options *given)
{
    struct trl_options options = *given;
    const char *variable = getenv("TENSORRAIL_ADVERTISE");
    char listen[128] = "";
    if (options.given & OPTION(SHARE) && !options.listen && !options.advertise &&
        !(variable && *variable) && find_way_to(options.operand, listen, sizeof(listen)))
        return NOT_UP;
    if (*listen)
        options.listen = listen;
    if (trl_session_open(&options, &server->node))
        return -1;
    trl_signals_watch(server->node);
    return trl_cli_try(trl_models_open(server->node, &server->models), "cannot start");
}

static int dial(struct trl_server *server, const struct trl_options *options, int64_t timeout_ns)
{
    int status = server->node ? 0 : open_node(server, options);
    if (status)
        return status;
    trl_peer *peer = NULL;
    status = trl_connect_start(server->node, options->operand, timeout_ns, &peer);
    if (!status)
        status = trl_peer_wait(peer, TRL_FOREVER);
    if (!status) {
        server->peer = peer;
        return 0;
    }
    trl_cli_set_error("%s", trl_last_error());
    bool answered = peer && trl_peer_incarnation(peer);
    trl_peer_release(peer);
    return status == TRL_ECONNECT && !answered ? NOT_UP : -1;
}

int trl_server_connect(struct trl_server *server, const struct trl_options *options)
{
    server->timeout_ns = options->timeout_ns;
    int64_t deadline = trl_cli_now() + server->timeout_ns;
    int status = dial(server, options, server->timeout_ns), pause = REDIAL_MS_MIN;
    if (status == NOT_UP)
        trl_cli_note("waiting up to %g s for the server (--timeout): %s",
                     (double)server->timeout_ns / 1e9, trl_cli_error());
    while (status == NOT_UP && trl_cli_now() < deadline) {
        if (trl_signals_sleep(pause))
            return -1;
        pause = (int)trl_cli_min(2 * (uint64_t)pause, REDIAL_MS_MAX);
        int64_t left = deadline - trl_cli_now();
        status = dial(server, options, left > TRL_SEC ? left : TRL_SEC);
    }
    if (status && (status == NOT_UP || server->node))
        return trl_cli_fail("%s (the address is the first line that `tensorrail serve` prints, and "
                            "is new each time it starts)",
                            trl_cli_error());
    return status;
}

void trl_server_close(struct trl_server *server)
{
    trl_pull_close(server->pull);
    trl_models_close(server->models);
    trl_peer_release(server->peer);
    trl_session_close(server->node);
}

/* Waits for the op's end, or for the notice of a command that will never offer a model. */
static int finish_open(trl_channel *notices, trl_op *open)
{
    char notice[TRL_NOTICE_MAX] = "";
    trl_op *noticed = NULL;
    trl_recv(notices, TRL_ANY_TAG, NULL, notice, sizeof(notice) - 1,
             &TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER), &noticed);
    while (trl_op_wait(open, POLL_NS, NULL) == TRL_EAGAIN)
        if (noticed && !trl_op_wait(noticed, 0, NULL))
            trl_op_cancel(open);
    int status = trl_cli_try(trl_op_finish(open, NULL), "cannot get the model");
    if (noticed) {
        trl_op_cancel(noticed);
        if (!trl_op_finish(noticed, NULL))
            return trl_cli_fail("the other side reports: %s", notice);
    }
    return status;
}

int trl_server_open(struct trl_server *server, const char *name)
{
    trl_channel *notices;
    if (trl_cli_try(trl_channel_open(server->peer, TRL_NOTICE_CHANNEL, &notices),
                    "cannot open a channel"))
        return -1;
    /* A large manifest takes as long as it takes. Silence ends the connection, and so the op. */
    struct trl_pull_opts opts =
        TRL_INIT(trl_pull_opts, .peers = &server->peer, .peer_count = 1, .name = name,
                 .wait_ns = server->timeout_ns, .label = "tensorrail pull");
    trl_op *op;
    int status = trl_cli_try(trl_pull_open(server->models, &opts, NULL, &server->pull, &op),
                             "cannot ask for the model");
    if (!status)
        status = finish_open(notices, op);
    trl_channel_close(notices);
    return status;
}

int trl_server_confirm(struct trl_server *server)
{
    trl_op *op;
    int status = trl_pull_confirm(server->pull, 0, NULL, &op);
    if (!status)
        status = trl_op_finish(op, NULL);
    server->refused = status == TRL_EREMOTE || status == TRL_EREVOKED;
    return trl_cli_try(status, "the server did not confirm the model");
}

void trl_server_read_failed(struct trl_server *server, int status, const char *what)
{
    server->silent = status == TRL_EDEADLINE || status == TRL_EPEERLOST;
    trl_cli_set_error("cannot read %s: %s%s", what, trl_last_error(),
                      server->silent ? "; check that the server is running, or raise --timeout"
                                     : "");
}

void trl_server_seek_cause(struct trl_server *server)
{
    char symptom[2048];
    snprintf(symptom, sizeof(symptom), "%s", trl_cli_error());
    if (!server->silent && trl_server_confirm(server) && server->refused)
        trl_cli_set_error("%s (%s)", trl_cli_error(), symptom);
    else
        trl_cli_set_error("%s", symptom);
}
