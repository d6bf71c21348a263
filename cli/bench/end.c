/* SPDX-License-Identifier: Apache-2.0 */
/* The buffers of one end of a case, and the pattern that proves what reached them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bench/bench.h"
#include "pattern.h"

#define CHUNK (4 * MIB)
#define PAGE 4096

enum pass {
    FILL,
    SPOIL,
    CHECK
};

/* What the sink should hold from `offset`. */
static void expected(const struct trl_end *end, uint64_t offset, uint8_t *to, uint64_t size)
{
    uint64_t block = end->spec.size;
    for (uint64_t done = 0, take; done < size; done += take) {
        uint64_t index = (offset + done) / block, within = (offset + done) % block;
        take = trl_cli_min(block - within, size - done);
        trl_pattern_fill(end->spec.seed, (end->origin ? end->origin[index] * block : 0) + within,
                         to + done, take);
    }
}

static int pass_chunk(struct trl_end *end, enum pass pass, uint64_t offset, uint64_t size,
                      uint8_t *want, uint8_t *got)
{
    if (pass == FILL) {
        trl_pattern_fill(end->spec.seed, offset, want, size);
        return trl_cli_try(trl_region_store(end->source.region, offset, want, size),
                           "cannot fill the source");
    }
    expected(end, offset, want, size);
    if (pass == SPOIL) {
        for (uint64_t i = 0; i < size; i++)
            want[i] = (uint8_t)~want[i];
        return trl_cli_try(trl_region_store(end->sink.region, offset, want, size),
                           "cannot clear the destination");
    }
    if (trl_cli_try(trl_region_load(end->sink.region, offset, got, size),
                    "cannot read the destination"))
        return -1;
    if (!memcmp(want, got, size))
        return 0;
    uint64_t at = 0;
    while (want[at] == got[at])
        at++;
    return trl_cli_fail("wrong data: byte %" PRIu64 " of %" PRIu64 " is 0x%02x, not 0x%02x; the "
                        "rail or the device is at fault",
                        offset + at, trl_case_bytes(&end->spec), got[at], want[at]);
}

static int run_pass(struct trl_end *end, enum pass pass)
{
    if (!(pass == FILL ? end->source.region : end->sink.region))
        return 0;
    uint64_t bytes = trl_case_bytes(&end->spec), chunk = trl_cli_min(bytes, CHUNK);
    uint8_t *scratch = trl_cli_alloc(2, chunk);
    int status = scratch ? 0 : -1;
    for (uint64_t at = 0; !status && at < bytes; at += chunk)
        status =
            pass_chunk(end, pass, at, trl_cli_min(chunk, bytes - at), scratch, scratch + chunk);
    free(scratch);
    return status;
}

int trl_end_spoil(struct trl_end *end)
{
    return run_pass(end, SPOIL);
}

int trl_end_check(struct trl_end *end)
{
    return run_pass(end, CHECK);
}

/* Neither side's offsets ascend, as with the pages of a KV cache. */
static int make_plan(struct trl_end *end)
{
    const struct trl_case *spec = &end->spec;
    uint32_t *order = trl_pattern_shuffle(spec->blocks, ~spec->seed);
    struct trl_block *blocks = trl_cli_alloc(spec->blocks, sizeof(*blocks));
    int status = order && blocks ? 0 : -1;
    for (uint64_t i = 0; !status && i < spec->blocks; i++) {
        uint64_t to = order[i] * spec->size, from = end->origin[order[i]] * spec->size;
        blocks[i] = spec->workload->outward ? (struct trl_block){from, to, spec->size}
                                            : (struct trl_block){to, from, spec->size};
    }
    if (!status)
        status = trl_cli_try(trl_plan_create(blocks, spec->blocks, &end->plan),
                             "cannot prepare the block list");
    free(blocks);
    free(order);
    return status;
}

static int open_buffer(struct trl_end *end, trl_node *node, const char *device,
                       struct trl_buffer *buffer)
{
    uint64_t size = trl_cli_max(trl_case_bytes(&end->spec), 1);
    struct trl_region_opts opts = TRL_INIT(trl_region_opts, .device = device);
    int status;
    if (!strcmp(end->memory, "pool")) {
        status = trl_region_alloc(node, size, &opts, &buffer->region);
    } else {
        if (posix_memalign(&buffer->plain, PAGE, size))
            return trl_cli_fail("out of memory for %s; lower --size", trl_cli_size(size).text);
        madvise(buffer->plain, size, MADV_HUGEPAGE); /* as NumPy and ucx_perftest do */
        memset(buffer->plain, 0, size);
        status = trl_region_register(node, buffer->plain, size, &opts, &buffer->region);
    }
    if (status)
        return trl_cli_fail("cannot get %s on %s: %s", trl_cli_size(size).text, device,
                            trl_last_error());
    buffer->addr = trl_region_addr(buffer->region);
    return 0;
}

int trl_end_open(struct trl_end *end, trl_node *node, bool client, const char *device,
                 const char *memory)
{
    const struct trl_case *spec = &end->spec;
    const struct trl_workload *workload = spec->workload;
    bool sends = client ? workload->outward : workload->inward;
    bool receives = client ? workload->inward : workload->outward;
    end->memory = !strcmp(memory, "plain") && !strcmp(device, "cpu") ? "plain" : "pool";
    if ((sends && open_buffer(end, node, device, &end->source)) ||
        (receives && open_buffer(end, node, device, &end->sink)) || run_pass(end, FILL) ||
        trl_cli_try(trl_queue_create(node, &end->queue), "cannot make a queue"))
        return -1;
    if (spec->blocks) {
        end->origin = trl_pattern_shuffle(spec->blocks, spec->seed);
        if (!end->origin || (client && make_plan(end)))
            return -1;
    }
    if (workload->open)
        return workload->open(end, node, client);
    if (client || workload->follow)
        return 0;
    struct trl_grant_opts opts =
        TRL_INIT(trl_grant_opts, .access = receives ? TRL_WRITE : TRL_READ, .peer = end->peer);
    return trl_cli_try(trl_grant_create(trl_end_region(end), &opts, &end->grant),
                       "cannot grant the buffer");
}

void trl_end_close(struct trl_end *end)
{
    trl_services_close(end);
    trl_grant_revoke(end->grant);
    trl_region_release(end->source.region);
    trl_region_release(end->sink.region);
    trl_queue_release(end->queue);
    trl_plan_release(end->plan);
    free(end->source.plain);
    free(end->sink.plain);
    free(end->origin);
    *end = (struct trl_end){.peer = end->peer, .channel = end->channel};
}
