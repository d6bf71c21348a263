/* SPDX-License-Identifier: Apache-2.0 */
/* `tensorrail serve`. The library serves the bytes. This loop only answers requests, and never
 * waits for any one client. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "model/manifest.h"
#include "serve/store.h"

#define TICK_MS 200
#define BATCH 64

/* It always has one op running: the receive of a request, or the send of its answer. */
struct client {
    LIST_ENTRY(client) entry;
    trl_peer *peer;
    trl_channel *channel;
    bool answering;
    char *refusal; /* the answer being sent, if it was made for this client */
    char request[1024];
};

struct server {
    trl_node *node;
    trl_queue *queue;
    struct trl_store store;
    char *manifest;
    LIST_HEAD(, client) clients;
};

static void drop(struct client *client)
{
    LIST_REMOVE(client, entry);
    trl_channel_close(client->channel);
    trl_peer_release(client->peer);
    free(client->refusal);
    free(client);
}

static int await_request(struct server *server, struct client *client)
{
    struct trl_op_opts opts =
        TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER, .queue = server->queue, .user = client);
    free(client->refusal);
    client->refusal = NULL;
    client->answering = false;
    return trl_recv(client->channel, TRL_ANY_TAG, NULL, client->request, sizeof(client->request),
                    &opts, NULL);
}

static int answer(struct server *server, struct client *client, size_t size)
{
    enum trl_model_question question = trl_manifest_question(client->request, size);
    const char *text = question == TRL_ASK_MANIFEST ? server->manifest : TRL_MANIFEST_CONFIRMED;
    if (question == TRL_ASK_REFUSED || trl_store_check(&server->store)) {
        json_t *refusal = trl_talk_refusal();
        text = client->refusal = json_dumps(refusal, JSON_COMPACT);
        json_decref(refusal);
    }
    struct trl_op_opts opts = TRL_INIT(trl_op_opts, .queue = server->queue, .user = client);
    client->answering = true;
    return text ? trl_send(client->channel, 0, NULL, text, strlen(text), &opts, NULL) : TRL_ENOMEM;
}

static void admit(struct server *server, trl_peer *peer)
{
    struct client *client = trl_cli_alloc(1, sizeof(*client));
    if (!client) {
        trl_peer_release(peer);
        return;
    }
    client->peer = peer;
    LIST_INSERT_HEAD(&server->clients, client, entry);
    if (trl_channel_open(peer, TRL_TALK_CHANNEL, &client->channel) || await_request(server, client))
        drop(client);
}

static int step(struct server *server)
{
    trl_peer *peer;
    for (int i = 0; i < BATCH && !trl_accept(server->node, 0, &peer); i++)
        admit(server, peer);

    struct trl_result results[BATCH] = {{.struct_size = sizeof(results[0])}};
    int count = trl_queue_poll(server->queue, results, BATCH, 0);
    for (int i = 0; i < count; i++) {
        struct client *client = results[i].user;
        if (results[i].status || (client->answering ? await_request(server, client)
                                                    : answer(server, client, results[i].size)))
            drop(client);
    }
    return trl_cli_try(count, "cannot serve");
}

static int serve(struct server *server)
{
    struct pollfd watched[] = {
        {.fd = trl_accept_fd(server->node), .events = POLLIN},
        {.fd = trl_queue_fd(server->queue), .events = POLLIN},
        {.fd = trl_signals_fd(), .events = POLLIN},
    };
    if (watched[0].fd < 0 || watched[1].fd < 0)
        return trl_cli_fail("cannot serve: %s", trl_last_error());
    while (!trl_signals_caught()) {
        bool trimming = server->store.oversized && !LIST_EMPTY(&server->clients);
        if (poll(watched, COUNT(watched), trimming ? TICK_MS : -1) < 0 && errno != EINTR)
            return trl_cli_fail("cannot wait for clients: %s", strerror(errno));
        if (step(server) && !trl_signals_caught())
            return -1;
        trl_store_trim(&server->store);
    }
    return 0;
}

static void describe(const struct trl_store *store, const struct trl_options *options)
{
    const struct trl_model *model = &store->model;
    size_t shards = model->count - model->files[0].is_index;
    trl_cli_note("serving %" PRIu64 " tensor%s, %s in %zu file%s, %s%s; Ctrl-C stops",
                 model->tensors, model->tensors == 1 ? "" : "s",
                 trl_cli_size(model->tensor_bytes).text, shards, shards == 1 ? "" : "s",
                 store->loaded ? "loaded onto " : "mapped from disk",
                 store->loaded ? options->device : "");
    if (*store->staging)
        trl_cli_note("some rails will stage it: %s", store->staging);
    if (!options->listen)
        trl_cli_note("only this host can connect; --listen HOST:PORT lets others in");
}

static int start(struct server *server, const struct trl_options *options)
{
    struct trl_store *store = &server->store;
    if (trl_model_open(options->operand, &store->model) ||
        trl_session_open(options, &server->node) || trl_store_open(store, server->node, options) ||
        trl_cli_try(trl_queue_create(server->node, &server->queue), "cannot make a queue"))
        return -1;
    server->manifest =
        trl_manifest_encode(&store->model, store->grants, options->device, store->staging);
    if (!server->manifest || trl_session_announce(server->node))
        return -1;
    describe(store, options);
    return 0;
}

static int run(const struct trl_options *options)
{
    struct server server = {0};
    int status = start(&server, options) ? -1 : serve(&server);
    trl_session_close(server.node); /* which ends the clients' ops */
    for (struct client *client = LIST_FIRST(&server.clients), *next; client; client = next) {
        next = LIST_NEXT(client, entry);
        drop(client);
    }
    trl_queue_release(server.queue);
    trl_store_close(&server.store);
    free(server.manifest);
    return status;
}

const struct trl_command trl_serve_command = {
    .name = "serve",
    .summary = "offer a safetensors file or a model folder to other processes",
    .operand = "PATH",
    .options = OPTION(LISTEN) | OPTION(DEVICE) | OPTION(MEMORY) | OPTION(RAILS),
    .help = "Usage: tensorrail serve PATH [OPTION]...\n"
            "Offers a safetensors file, or a folder of shards and their index, until interrupted.\n"
            "It prints the address for `tensorrail pull`. Whoever has that can read the model.\n\n"
            "  --listen HOST:PORT  default 127.0.0.1:0, which only this host can reach\n"
            "  --device D          cpu (the default), or load it onto cuda:N or emulated\n"
            "  --memory KIND       on cpu: plain maps the files (the default); pool copies them\n"
            "  --rails LIST        auto, or some of shm, tcp[:NIC], verbs[:NIC], ofi[:PROVIDER]\n",
    .run = run,
};
