/* SPDX-License-Identifier: Apache-2.0 */
/* The side of a benchmark that chooses the cases, times them and reports. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "bench/bench.h"
#include "partner.h"
#include "traffic.h"

#define WARM_UP_MAX (200 * TRL_MSEC)
#define BYTES_IN_FLIGHT (32 * MIB)
#define DEFAULT_DEPTH_MAX 512
#define SWEEP_BYTES_MAX (512 * MIB)

static const uint64_t sweep[] = {8,         64,      512,      4 * KIB, 32 * KIB,
                                 256 * KIB, 2 * MIB, 16 * MIB, 64 * MIB};

struct client {
    const struct trl_options *options;
    const struct trl_workload *workload;
    trl_node *node;
    struct trl_cli_talk talk;
    struct trl_end end;
    char peer_device[32], peer_memory[32];
    unsigned reported;

    /* The last run. */
    struct trl_bench_stats stats;
    struct trl_traffic traffic;
    double seconds;
    int64_t cpu_ns; /* of both ends, once it has been checked */
};

static bool is_round_trip(const struct trl_workload *workload)
{
    return workload->outward && workload->inward;
}

static bool has_latency(const struct trl_workload *workload)
{
    return workload->timed || is_round_trip(workload);
}

static int set_up(struct client *client, uint64_t size)
{
    const struct trl_options *options = client->options;
    const char *memory = options->memory ? options->memory : "pool";
    struct trl_case *spec = &client->end.spec;
    *spec = (struct trl_case){
        client->workload,        size,
        options->blocks,         options->depth,
        (uint64_t)trl_cli_now(), options->given & OPTION(VERIFY) ? TRL_OP_CHECKSUM : 0};
    if (!spec->depth && has_latency(spec->workload))
        spec->depth = 1;
    if (!spec->depth) {
        uint64_t fit = BYTES_IN_FLIGHT / trl_cli_max(trl_case_bytes(spec), 1);
        spec->depth = trl_cli_min(trl_cli_max(fit, 2), DEFAULT_DEPTH_MAX);
    }
    if (trl_end_open(&client->end, client->node, true, options->device, memory))
        return -1;
    json_t *answer = trl_cli_talk_ask(
        &client->talk, json_pack("{s:s, s:s, s:I, s:I, s:I, s:I, s:b, s:s, s:s*}", "ask", "setup",
                                 "op", spec->workload->name, "size", (json_int_t)size, "blocks",
                                 (json_int_t)spec->blocks, "depth", (json_int_t)spec->depth, "seed",
                                 (json_int_t)spec->seed, "verify", spec->op_flags != 0, "memory",
                                 memory, "device", options->peer_device));
    int status = answer ? 0 : -1;
    if (answer && !spec->workload->follow)
        status = trl_cli_ticket_from_json(json_object_get(answer, "ticket"), &client->end.ticket);
    trl_json_field(client->peer_device, sizeof(client->peer_device), answer, "device");
    trl_json_field(client->peer_memory, sizeof(client->peer_memory), answer, "memory");
    json_decref(answer);
    return status;
}

/* A small send ends once it is copied, so the clock runs until the listener has counted them. */
static int await_count(struct client *client)
{
    json_t *answer = trl_cli_talk_answer(&client->talk);
    if (!answer)
        return -1;
    uint64_t received = (uint64_t)json_integer_value(json_object_get(answer, "received"));
    uint64_t sent = client->stats.ops / (is_round_trip(client->workload) ? 2 : 1);
    json_decref(answer);
    if (received != sent)
        return trl_cli_fail("%" PRIu64 " messages were sent, but %" PRIu64 " arrived whole", sent,
                            received);
    return 0;
}

/* A service's headers count on the rails, and a tensor that goes inline with one counts at its
 * sender. So the tensors' bytes are shared out as this side's traffic was. */
static void count_tensors_only(struct trl_traffic *traffic, uint64_t bytes)
{
    uint64_t left = bytes, counted = traffic->total;
    traffic->total = bytes;
    traffic->staged = trl_cli_min(traffic->staged, bytes);
    for (int i = 0; i < traffic->count && counted; i++) {
        uint64_t own = traffic->bytes[i];
        traffic->bytes[i] = (uint64_t)((double)own / (double)counted * (double)left);
        left -= traffic->bytes[i];
        counted -= own;
    }
}

static int run_for(struct client *client, int64_t duration_ns)
{
    memset(&client->stats, 0, sizeof(client->stats));
    if (trl_end_spoil(&client->end))
        return -1;
    json_t *ready = trl_cli_talk_ask(&client->talk, json_pack("{s:s}", "ask", "run"));
    if (!ready)
        return -1;
    json_decref(ready);

    trl_traffic_start(&client->traffic, client->node, client->talk.peer);
    int64_t cpu_before = trl_bench_cpu_ns(), start = trl_cli_now();
    if (client->workload->drive(&client->end, start + duration_ns, &client->stats))
        return -1;
    trl_traffic_update(&client->traffic);
    if (client->end.services)
        count_tensors_only(&client->traffic, client->stats.ops * client->end.spec.size);
    if (client->workload->follow && await_count(client))
        return -1;
    client->seconds = (double)(trl_cli_now() - start) / 1e9;
    client->cpu_ns = trl_bench_cpu_ns() - cpu_before;
    return 0;
}

static int check(struct client *client)
{
    json_t *answer = trl_cli_talk_ask(&client->talk, json_pack("{s:s}", "ask", "check"));
    if (!answer)
        return -1;
    trl_traffic_explain(&client->traffic, answer);
    client->cpu_ns += json_integer_value(json_object_get(answer, "cpu_ns"));
    json_decref(answer);
    return trl_end_check(&client->end);
}

struct figures {
    double ops_per_s, gbytes_per_s;
    double mean_us, p50_us, p99_us; /* of a round trip; for pingpong, of half of one */
};

static int report_json(const struct client *client, const struct figures *figures)
{
    const struct trl_case *spec = &client->end.spec;
    json_t *line = json_pack("{s:s, s:I, s:I, s:I, s:f, s:f, s:I, s:f, s:s, s:s, s:s, s:s, s:b}",
                             "op", spec->workload->name, "size", (json_int_t)spec->size, "blocks",
                             (json_int_t)trl_cli_max(spec->blocks, 1), "depth",
                             (json_int_t)spec->depth, "gbytes_per_s", figures->gbytes_per_s,
                             "ops_per_s", figures->ops_per_s, "ops", (json_int_t)client->stats.ops,
                             "seconds", client->seconds, "device", client->options->device,
                             "memory", client->end.memory, "peer_device", client->peer_device,
                             "peer_memory", client->peer_memory, "verified", spec->op_flags != 0);
    json_object_set_new(line, "cpu_seconds", json_real((double)client->cpu_ns / 1e9));
    if (has_latency(spec->workload)) {
        json_object_set_new(line, "latency_us_mean", json_real(figures->mean_us));
        json_object_set_new(line, "latency_us_p50", json_real(figures->p50_us));
        json_object_set_new(line, "latency_us_p99", json_real(figures->p99_us));
    }
    trl_traffic_to_json(&client->traffic, line);
    return trl_json_print(line);
}

static int report_text(const struct client *client, const struct figures *figures, bool last)
{
    const struct trl_case *spec = &client->end.spec;
    bool latency = has_latency(spec->workload);
    if (!client->reported) {
        printf("%s", spec->workload->name);
        if (spec->blocks)
            printf(" of %" PRIu64 " shuffled blocks", spec->blocks);
        if (spec->op_flags)
            fputs(" with checksums", stdout);
        printf(": %s (%s memory) here, %s (%s memory) at the peer\n", client->options->device,
               client->end.memory, client->peer_device, client->peer_memory);
        printf("%10s %6s %10s %12s", "size", "depth", "GB/s", "ops/s");
        if (latency)
            printf(" %10s %10s %10s", "mean us", "p50 us", "p99 us");
        puts("  rails");
    }
    printf("%10s %6" PRIu64 " %10.3f %12.0f", trl_cli_size(spec->size).text, spec->depth,
           figures->gbytes_per_s, figures->ops_per_s);
    if (latency)
        printf(" %10.2f %10.2f %10.2f", figures->mean_us, figures->p50_us, figures->p99_us);
    fputs("  ", stdout);
    trl_traffic_print_rails(&client->traffic, stdout);
    puts(client->traffic.staged ? " (staged)" : "");
    if (last)
        trl_traffic_print_notes(&client->traffic);
    return trl_cli_flush();
}

static int report(const struct client *client, bool last)
{
    double rate = (double)client->stats.ops / client->seconds;
    const struct trl_bench_stats *stats = &client->stats;
    bool whole = client->workload->timed;
    struct figures figures = {
        .ops_per_s = rate,
        .gbytes_per_s = rate * (double)trl_case_bytes(&client->end.spec) / 1e9,
        .mean_us = whole ? (double)stats->total_ns / (double)stats->ops / 1e3 : 1e6 / rate,
        .p50_us = trl_bench_stats_percentile(stats, 0.5) / (whole ? 1e3 : 2e3),
        .p99_us = trl_bench_stats_percentile(stats, 0.99) / (whole ? 1e3 : 2e3),
    };
    return client->options->given & OPTION(JSON) ? report_json(client, &figures)
                                                 : report_text(client, &figures, last);
}

static int measure(struct client *client, uint64_t size, bool last)
{
    int64_t duration = client->options->duration_ns ? client->options->duration_ns : TRL_SEC;
    int64_t warm_up = duration / 4 < WARM_UP_MAX ? duration / 4 : WARM_UP_MAX;
    bool failed = set_up(client, size) || run_for(client, warm_up) || run_for(client, duration) ||
                  check(client) || report(client, last);
    client->reported++;
    trl_end_close(&client->end);
    return failed ? -1 : 0;
}

static int measure_all(struct client *client, const char *address)
{
    const struct trl_options *options = client->options;
    if (trl_cli_talk_connect(&client->talk, client->node, address) ||
        trl_cli_try(
            trl_channel_open(client->talk.peer, TRL_BENCH_DATA_CHANNEL, &client->end.channel),
            "cannot open a channel"))
        return -1;
    client->end.peer = client->talk.peer;
    if (options->given & OPTION(SIZE))
        return measure(client, options->size, true);
    size_t count = COUNT(sweep);
    while (count > 1 && sweep[count - 1] * options->blocks > SWEEP_BYTES_MAX)
        count--;
    for (size_t i = 0; i < count; i++)
        if (measure(client, sweep[i], i + 1 == count))
            return -1;
    return 0;
}

static int check_options(const struct trl_options *options, const struct trl_workload *workload)
{
    if (!workload)
        return trl_cli_misuse("--op is \"%s\"; give write, read, send, pingpong, rpc or rendezvous",
                              options->op);
    if (options->blocks && workload->follow)
        return trl_cli_misuse("--blocks goes with --op write or read");
    if (options->depth > 1 && is_round_trip(workload))
        return trl_cli_misuse("--op pingpong has one message in flight; leave out --depth");
    if (options->size > TRL_CLI_OP_BYTES_MAX / trl_cli_max(options->blocks, 1))
        return trl_cli_misuse("--size times --blocks may be at most %s",
                              trl_cli_size(TRL_CLI_OP_BYTES_MAX).text);
    return 0;
}

static int run(const struct trl_options *options)
{
    const struct trl_workload *workload = trl_workload_find(options->op ? options->op : "write");
    int status = check_options(options, workload);
    if (status)
        return status;
    if (options->listen)
        return trl_partner_listen(options, trl_bench_attend);

    struct client client = {options, workload, .talk.service = &trl_bench_service};
    struct trl_partner partner = {0};
    if (trl_session_open(options, &client.node))
        return -1;
    if (!options->operand)
        status = trl_partner_start(&partner, "bench", options);
    if (!status)
        status = measure_all(&client, options->operand ? options->operand : partner.address);
    trl_channel_close(client.end.channel);
    trl_cli_talk_close(&client.talk);
    trl_session_close(client.node);
    return trl_partner_stop(&partner, status);
}

const struct trl_command trl_bench_command = {
    .name = "bench",
    .summary = "measure bandwidth, message rate and latency",
    .operand = "ADDRESS",
    .operand_optional = true,
    .takes_address = true,
    .options = OPTION(LISTEN) | OPTION(ADVERTISE) | OPTION(OP) | OPTION(SIZE) | OPTION(BLOCKS) |
               OPTION(DEPTH) | OPTION(DEVICE) | OPTION(PEER_DEVICE) | OPTION(MEMORY) |
               OPTION(RAILS) | OPTION(SECONDS) | OPTION(VERIFY) | OPTION(JSON),
    .help = "Usage: tensorrail bench [ADDRESS | - | --listen HOST:PORT] [OPTION]...\n"
            "Measures transfers, and checks their bytes. With no address, it starts its own\n"
            "second process.\n\n"
            "  --listen HOST:PORT  print an address, and be the other end until interrupted\n"
            "  --advertise HOST    what the address names, if others know this host by that\n"
            "  --op OP             write (the default), read, send, pingpong, rpc or rendezvous\n"
            "  --size N            bytes, with K, M or G; default: a sweep from 8 to 64M\n"
            "  --blocks N          make each op N blocks of --size at shuffled offsets\n"
            "  --depth N           ops in flight; default: 32M of them, from 2 to 512; 1 for rpc\n"
            "  --device D          cpu (the default), cuda:N or emulated\n"
            "  --peer-device D     the other end's; default: its own --device\n"
            "  --memory KIND       host memory from the library's pool (the default), or plain\n"
            "  --rails LIST        auto, or some of shm, tcp[:NIC], verbs[:NIC], ofi[:PROVIDER]\n"
            "  --seconds S         time for each size; default 1\n"
            "  --verify            give every op an end-to-end checksum, which is timed too\n"
            "  --json              print one JSON object for each size\n",
    .run = run,
};
