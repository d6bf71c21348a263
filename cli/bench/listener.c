/* SPDX-License-Identifier: Apache-2.0 */
/* The other end of a benchmark. */
#include <string.h>

#include "bench/bench.h"
#include "traffic.h"

const struct trl_cli_service trl_bench_service = {"bench", "bench --listen", 1};

struct listener {
    const struct trl_options *options;
    trl_node *node;
    struct trl_cli_talk talk;
    struct trl_end end;
    int64_t cpu_at_run_ns;
};

static json_t *set_up(struct listener *listener, json_t *request)
{
    struct trl_end *end = &listener->end;
    const char *op = "", *memory = "", *device = listener->options->device;
    json_int_t size = 0, blocks = 0, depth = 0, seed = 0;
    int verify = 0;
    trl_end_close(end);
    json_unpack(request, "{s:s, s:I, s:I, s:I, s:s, s?s, s?b, s:I}", "op", &op, "size", &size,
                "blocks", &blocks, "seed", &seed, "memory", &memory, "device", &device, "verify",
                &verify, "depth", &depth);
    struct trl_case spec = {trl_workload_find(op), (uint64_t)size, (uint64_t)blocks,
                            (uint64_t)depth,       (uint64_t)seed, verify ? TRL_OP_CHECKSUM : 0};
    if (!spec.workload || !spec.depth || spec.depth > TRL_CLI_DEPTH_MAX ||
        spec.blocks > TRL_BLOCKS_MAX ||
        spec.size > TRL_CLI_OP_BYTES_MAX / trl_cli_max(spec.blocks, 1)) {
        trl_cli_set_error("it does not know this case; run the same release on both sides");
        return NULL;
    }
    end->spec = spec;
    if (trl_end_open(end, listener->node, false, device, memory))
        return NULL;
    return json_pack("{s:s, s:s, s:o?}", "device", device, "memory", end->memory, "ticket",
                     end->grant ? trl_cli_ticket_to_json(end->grant) : NULL);
}

/* A one-sided run is answered once. A two-sided run is answered again when it has ended. */
static json_t *run(struct listener *listener)
{
    struct trl_end *end = &listener->end;
    uint64_t received = 0;
    if (trl_end_spoil(end))
        return NULL;
    listener->cpu_at_run_ns = trl_bench_cpu_ns();
    if (end->spec.workload->follow && (trl_cli_talk_send(&listener->talk, json_object()) ||
                                       end->spec.workload->follow(end, &received)))
        return NULL;
    return json_pack("{s:I}", "received", (json_int_t)received);
}

static json_t *answer(struct listener *listener, json_t *request)
{
    struct trl_end *end = &listener->end;
    const char *question = trl_cli_talk_question(&trl_bench_service, request);
    if (!question)
        return NULL;
    if (!strcmp(question, "setup"))
        return set_up(listener, request);
    if (!strcmp(question, "run") && end->spec.workload)
        return run(listener);
    uint64_t cpu_ns = (uint64_t)(trl_bench_cpu_ns() - listener->cpu_at_run_ns);
    if (strcmp(question, "check") || !end->spec.workload)
        trl_cli_set_error("it did not expect the request \"%.40s\"", question);
    else if (!trl_end_check(end))
        return trl_json_with(trl_traffic_describe(trl_end_region(end)), "cpu_ns", cpu_ns);
    return NULL;
}

void trl_bench_attend(const struct trl_options *options, trl_node *node, trl_peer *peer)
{
    struct listener listener = {
        options, node, {&trl_bench_service, .peer = peer}, .end.peer = peer};
    struct trl_cli_talk *talk = &listener.talk;
    bool going = !trl_channel_open(peer, TRL_TALK_CHANNEL, &talk->channel) &&
                 !trl_channel_open(peer, TRL_BENCH_DATA_CHANNEL, &listener.end.channel);
    while (going) {
        json_t *request = trl_cli_talk_receive(talk, TRL_FOREVER);
        json_t *reply = request ? answer(&listener, request) : NULL;
        going = reply != NULL;
        if (request && trl_cli_talk_send(talk, reply ? reply : trl_cli_talk_error_answer()))
            going = false;
        json_decref(request);
    }
    trl_peer_disconnect(peer);
    trl_end_close(&listener.end);
    trl_channel_close(listener.end.channel);
    trl_cli_talk_close(talk);
}
