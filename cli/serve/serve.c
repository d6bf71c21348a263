/* SPDX-License-Identifier: Apache-2.0 */
/* `tensorrail serve`. The library's model exchange answers the clients and serves the bytes. */
#include <inttypes.h>
#include <string.h>

#include "serve/contents.h"
#include "serve/offer.h"

#define HOUSEKEEPING_NS (200 * TRL_MSEC)

struct server {
    trl_node *node;
    trl_models *models;
    struct trl_store store;
    struct trl_name_list left_out;
};

/* `bench` and `check` ask on a channel, where they would wait in vain. No other client uses it. */
static void listen_for_stray(trl_queue *strays, trl_peer *peer)
{
    trl_channel *channel;
    if (trl_channel_open(peer, TRL_TALK_CHANNEL, &channel))
        return;
    struct trl_op_opts opts =
        TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER, .queue = strays, .user = channel);
    if (trl_recv(channel, TRL_ANY_TAG, NULL, NULL, 0, &opts, NULL))
        trl_channel_close(channel);
}

/* Each of those receives ends with a request, which is too big, or when its client leaves. */
static void turn_strays_away(trl_queue *strays)
{
    static const char refusal[] = "{\"error\":\"this address belongs to `tensorrail serve`\"}";
    struct trl_result result = TRL_INIT(trl_result);
    while (trl_queue_poll(strays, &result, 1, 0) > 0) {
        if (result.status == TRL_ETOOBIG)
            trl_send(result.user, 0, NULL, refusal, strlen(refusal), NULL, NULL);
        trl_channel_close(result.user);
    }
}

static int serve(struct server *server)
{
    trl_queue *strays = NULL;
    int status = trl_queue_create(server->node, &strays);
    while (!status || status == TRL_EAGAIN) {
        trl_peer *peer;
        status = trl_accept(server->node, HOUSEKEEPING_NS, &peer);
        if (!status) {
            listen_for_stray(strays, peer);
            trl_peer_release(peer);
        }
        turn_strays_away(strays);
        trl_store_trim(&server->store);
    }
    trl_node_stop(server->node);
    trl_node_join(server->node, TRL_FOREVER);
    turn_strays_away(strays); /* every receive has ended by now */
    trl_queue_release(strays);
    trl_models_close(server->models);
    server->models = NULL;
    return trl_signals_caught() ? 0 : trl_cli_fail("cannot serve: %s", trl_status_name(status));
}

static void describe(const struct server *server, const struct trl_options *options)
{
    const struct trl_store *store = &server->store;
    const struct trl_model *model = &store->model;
    const char *place = store->loaded ? "loaded onto " : "mapped from disk";
    const char *device = store->loaded ? options->device : "";
    size_t shards = model->weight_count - model->files[0].is_index;
    struct trl_name_list others = {0};
    for (size_t i = model->weight_count; i < model->count; i++)
        trl_name_list_add(&others, model->files[i].name, "");
    if (shards)
        trl_cli_note("serving %" PRIu64 " tensor%s, %s in %zu file%s, %s%s; Ctrl-C stops",
                     model->tensors, model->tensors == 1 ? "" : "s",
                     trl_cli_size(model->tensor_bytes).text, shards, shards == 1 ? "" : "s", place,
                     device);
    else
        trl_cli_note("serving %s, %s%s; Ctrl-C stops", trl_cli_size(model->file_bytes).text, place,
                     device);
    if (others.count)
        trl_cli_note("%s %s", shards ? "also serving" : "serving", trl_name_list_text(&others));
    if (server->left_out.count)
        trl_cli_note("left out %s; --include GLOB adds files",
                     trl_name_list_text(&server->left_out));
    if (*store->staging)
        trl_cli_note("some rails will stage it: %s", store->staging);
}

static int start(struct server *server, const struct trl_options *options)
{
    struct trl_store *store = &server->store;
    int status = trl_contents_open(options, &store->model, &server->left_out);
    if (status)
        return status;
    if (trl_session_open(options, &server->node) || trl_store_open(store, server->node, options) ||
        trl_cli_try(trl_models_open(server->node, &server->models), "cannot start") ||
        trl_offer_store(server->models, store, options->device) ||
        trl_session_announce(server->node))
        return -1;
    describe(server, options);
    const char *address = trl_node_address(server->node);
    if (!strncmp(address, "127.", 4) || !strncmp(address, "[::1]", 5))
        trl_cli_note("only this host can connect; --listen HOST:PORT lets others in, with an "
                     "address of this host that they reach");
    return 0;
}

static int run(const struct trl_options *options)
{
    struct server server = {0};
    int status = start(&server, options);
    if (!status)
        status = serve(&server);
    trl_models_close(server.models);
    trl_session_close(server.node);
    trl_store_close(&server.store);
    return status;
}

const struct trl_command trl_serve_command = {
    .name = "serve",
    .summary = "offer a safetensors file or a model folder to other processes",
    .operand = "PATH",
    .listens = true,
    .options = OPTION(LISTEN) | OPTION(ADVERTISE) | OPTION(DEVICE) | OPTION(MEMORY) |
               OPTION(RAILS) | OPTION(INCLUDE),
    .help = "Usage: tensorrail serve PATH [OPTION]...\n"
            "Offers a safetensors file, or a model's folder, until interrupted. Of a folder it\n"
            "offers the weights, configs and tokenizer, and says what it left out.\n"
            "It prints the address for `tensorrail pull`. Whoever has that can read the model.\n\n"
            "  --include GLOB      also these files of the folder, as '*.gguf'; may be repeated\n"
            "  --listen HOST:PORT  default 127.0.0.1:0, which only this host can reach\n"
            "  --advertise HOST    what the address names, if others know this host by that\n"
            "  --device D          cpu (the default), or load it onto cuda:N or emulated\n"
            "  --memory KIND       on cpu: plain maps the files (the default); pool copies them\n"
            "  --rails LIST        auto, or some of shm, tcp[:NIC], verbs[:NIC], ofi[:PROVIDER]\n",
    .run = run,
};
