/* SPDX-License-Identifier: Apache-2.0 */
/* What a puller sees of the ranks' manifests, and which bytes it reads. */
#include <stdio.h>

#include <tensorrail/observe.h>

#include "model.h"

#define MATRIX(text, ...)                                                                          \
    TRL_INIT(trl_shard, .name = (text), .dtype = "F32", .bits = 32, .ndim = 2,                     \
             .shape = DIMS(8, 6), __VA_ARGS__)

static struct trl_weight weight_named(trl_pull *pull, uint32_t kind, const char *name, size_t size)
{
    struct trl_weight weight = TRL_INIT(trl_weight);
    int index = trl_pull_find(pull, kind, name, size);
    expect(index >= 0);
    expect_ok(trl_pull_weight(pull, (size_t)index, &weight));
    return weight;
}

static struct buffer *filled(struct side *s, trl_node *node, uint64_t size, uint64_t seed)
{
    struct buffer *buffer = buffer_on(s, node, size);
    fill(buffer, seed);
    return buffer;
}

CASE(slices_that_nobody_has_write_nothing, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 2);
    if (!s->client) {
        for (size_t i = 0; i < 2; i++)
            publish_shards(ranks->models[i], 1,
                           &MATRIX("w", .start = DIMS(5 * i, 0), .extent = DIMS(3, 6)), 1,
                           filled(s, ranks->nodes[i], KIB, SERVER_SEED)->region);
        return;
    }
    trl_pull *pull = pull_new(ranks, 1);
    struct buffer *buffer = filled(s, s->node, KIB, CLIENT_SEED);
    struct trl_slice slices[] = {
        TRL_INIT(trl_slice, .extent = DIMS(3, 6), .region = buffer->region),
        TRL_INIT(trl_slice, .start = DIMS(0, 2), .region = buffer->region)};
    expect_error(read_slices(pull, slices, 2, 0), TRL_ERANGE, "box of [2, 4] at [3, 2] in 'w'");
    expect_error(trl_pull_covers(pull, slices, 2), TRL_ERANGE, "no rank");
    slices[1] =
        TRL_INIT(trl_slice, .start = DIMS(7, 0), .extent = DIMS(2, 6), .region = buffer->region);
    expect_error(read_slices(pull, slices, 2, 0), TRL_ERANGE, "outside");
    slices[1] = slices[0];
    slices[1].strides = DIMS(UINT64_C(1) << 63, 4);
    expect_error(read_slices(pull, slices, 2, 0), TRL_EINVAL, "its region has 1024");
    slices[1].weight = 1;
    expect_error(read_slices(pull, slices, 2, 0), TRL_EINVAL, "weight 1");
    expect_pattern(buffer, CLIENT_SEED);
    expect_ok(read_slices(pull, NULL, 0, 0));
    expect_ok(read_slices(pull, slices, 1, 0));
    expect_ok(confirm(pull, 0));
    expect_range(buffer, 0, 72, SERVER_SEED, 0);
    expect_range(buffer, 72, KIB - 72, CLIENT_SEED, 72);
}

static uint64_t received(trl_peer *peer)
{
    struct trl_stats stats = TRL_INIT(trl_stats);
    expect_ok(trl_peer_stats(peer, TRL_ALL_RAILS, &stats));
    return stats.bytes_received;
}

CASE(slices_spread_over_replicas, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 2);
    const uint64_t *part = MATRIX("").shape, taller[] = {2 * part[0], part[1]};
    if (!s->client) {
        struct trl_shard shards[] = {MATRIX("a"), MATRIX("b")};
        for (size_t i = 0; i < 2; i++) {
            shards[i].extent = part;
            shards[i].shape = taller;
        }
        for (size_t i = 0; i < 2; i++)
            publish_shards(ranks->models[i], 1, shards, 2,
                           filled(s, ranks->nodes[i], KIB, SERVER_SEED)->region);
        return;
    }
    struct buffer *buffer = buffer_new(s, KIB, POOL);
    struct trl_slice slices[] = {
        TRL_INIT(trl_slice, .extent = part, .region = buffer->region),
        TRL_INIT(trl_slice, .weight = 1, .extent = part, .region = buffer->region, .offset = 192)};
    trl_pull *pull = pull_new(ranks, 1);
    uint64_t before[] = {received(ranks->peers[0]), received(ranks->peers[1])};
    expect_ok(read_slices(pull, slices, 2, TRL_PULL_IN_PLACE));
    for (size_t i = 0; i < 2; i++) {
        expect_range(buffer, 192 * i, 192, SERVER_SEED, 0);
        expect(received(ranks->peers[i]) - before[i] >= 192);
    }
}

CASE(slices_of_unusual_weights, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 2);
    struct trl_shard shards[] = {
        MATRIX("head"),
        MATRIX("other", .offset = 192),
        MATRIX("embedding"),
        TRL_INIT(trl_shard, .name = "", .bits = 8, .ndim = 3,
                 .shape = DIMS(0, UINT64_MAX, 1UL << 63)),
        TRL_INIT(trl_shard, .name = "a\0b", .name_size = 3, .bits = 4, .ndim = 2,
                 .shape = DIMS(2, 3)),
        TRL_INIT(trl_shard, .kind = TRL_WEIGHT_FILE, .name = "head", .region = UINT64_MAX),
        TRL_INIT(trl_shard, .kind = TRL_WEIGHT_BUFFER, .name = "cache", .size = 8)};
    if (!s->client) {
        for (size_t i = 0; i < 2; i++, shards[6].size++)
            publish_shards(ranks->models[i], 1, shards, COUNT(shards),
                           filled(s, ranks->nodes[i], KIB, SERVER_SEED)->region);
        meet();
        shards[1].dtype = "I32";
        for (size_t i = 0; i < 2; i++, shards[1].dtype = "F32")
            publish_shards(ranks->models[i], 2, shards, 2,
                           buffer_on(s, ranks->nodes[i], KIB)->region);
        return;
    }
    trl_pull *pull = pull_new(ranks, 1);
    struct buffer *buffer = buffer_new(s, KIB, POOL);
    expect_eq(describe(pull).weight_count, 6);
    expect_error(trl_pull_find(pull, TRL_WEIGHT_BUFFER, "cache", 0), TRL_ERANGE, "cache");
    expect_eq(weight_named(pull, TRL_WEIGHT_TENSOR, "embedding", 0).same_as, 0);
    expect_eq(weight_named(pull, TRL_WEIGHT_TENSOR, "other", 0).same_as, 1);
    expect_eq(weight_named(pull, TRL_WEIGHT_TENSOR, "", 0).shape[1], UINT64_MAX);
    expect_eq(weight_named(pull, TRL_WEIGHT_TENSOR, "a\0b", 3).size, 3);
    expect_eq(weight_named(pull, TRL_WEIGHT_FILE, "head", 0).size, 0);
    struct trl_slice slices[] = {TRL_INIT(trl_slice, .weight = 3), TRL_INIT(trl_slice, .weight = 5),
                                 TRL_INIT(trl_slice, .flags = TRL_SLICE_BYTES, .weight = 4,
                                          .begin = 1, .size = 2, .region = buffer->region)};
    expect_ok(read_slices(pull, slices, COUNT(slices), 0));
    expect_ok(confirm(pull, 0));
    expect_range(buffer, 0, 2, SERVER_SEED, 1);
    expect_error(trl_pull_covers(pull, &TRL_INIT(trl_slice, .weight = 4, .extent = DIMS(1, 3)), 1),
                 TRL_EINVAL, "all of it");
    meet();
    expect_error(
        open_with(ranks->puller, OPTIONS(ranks, .min_version = 2, .wait_ns = PATIENCE), &pull),
        TRL_EINVAL, "'other' is I32 [8, 6] in one shard and F32 [8, 6] in another");
}

CASE(slices_refused_at_the_publisher, .start = ALONE)
{
    trl_manifest *manifest;
    s->node = node_new(s);
    trl_models *models = models_new(s->node);
    trl_region *region = buffer_new(s, 191, POOL)->region;
    expect_error(trl_manifest_create(&MATRIX("w", .start = DIMS(9, 0)), 1, &manifest), TRL_ERANGE,
                 "outside");
    expect_error(trl_manifest_create(&TRL_INIT(trl_shard, .name = "w", .bits = 8, .ndim = 2,
                                               .shape = DIMS(1UL << 40, 1UL << 40)),
                                     1, &manifest),
                 TRL_EINVAL, "too large");
    expect_error(trl_manifest_create(&TRL_INIT(trl_shard, .name = "w", .bits = 4, .ndim = 1,
                                               .shape = DIMS(8), .start = DIMS(1)),
                                     1, &manifest),
                 TRL_EINVAL, "inside a byte");
    expect_ok(trl_manifest_create(&MATRIX("w"), 1, &manifest));
    expect_error(trl_model_publish(models, &TRL_INIT(trl_offer, .manifest = manifest,
                                                     .regions = &region, .region_count = 1)),
                 TRL_ERANGE, "192 bytes of region 0");
    trl_manifest_release(manifest);
}

static void region_release(void *region)
{
    trl_region_release(region);
}

/* More regions than one op takes, and a manifest of several frames. */
CASE(slices_by_the_thousand, .start = APART)
{
    enum {
        TENSORS = 5000,
        SIZE = 256,
        NAME = 2000
    };
    struct ranks *ranks = ranks_new(s, 1);
    struct buffer *buffer =
        filled(s, s->node, (uint64_t)TENSORS * SIZE, s->client ? CLIENT_SEED : SERVER_SEED);
    if (!s->client) {
        struct trl_shard *shards = scratch(TENSORS * sizeof(*shards));
        char(*names)[NAME] = scratch(TENSORS * sizeof(*names));
        for (size_t i = 0; i < TENSORS; i++) {
            snprintf(names[i], NAME, "%0*zu", NAME - 1, i);
            shards[i] = TRL_INIT(trl_shard, .name = names[i], .size = SIZE, .offset = i * SIZE);
        }
        publish_shards(ranks->models[0], 1, shards, TENSORS, buffer->region);
        return;
    }
    struct trl_slice *slices = scratch(TENSORS * sizeof(*slices));
    for (size_t i = 0; i < TENSORS; i++) {
        slices[i] = TRL_INIT(trl_slice, .weight = i);
        expect_ok(
            trl_region_register(s->node, buffer->addr + i * SIZE, SIZE, NULL, &slices[i].region));
        defer(region_release, slices[i].region);
    }
    trl_pull *pull = pull_new(ranks, 1);
    expect_ok(read_slices(pull, slices, TENSORS, TRL_PULL_IN_PLACE));
    expect_pattern(buffer, SERVER_SEED);
    expect_eq(describe(pull_new(ranks, 1)).manifest_id, describe(pull).manifest_id);
}

static int compare(trl_pull *pull, struct buffer *buffer)
{
    trl_op *op;
    expect_ok(trl_pull_compare(pull, &TRL_INIT(trl_slice, .region = buffer->region), 1, NULL, &op));
    return trl_op_finish(op, NULL);
}

CASE(resume_reads_only_what_differs, .start = APART)
{
    const uint64_t size = 8 * MIB + 5, piece = 256 * KIB;
    struct ranks *ranks = ranks_new(s, 1);
    struct buffer *buffer = filled(s, s->node, size, SERVER_SEED);
    if (!s->client) {
        publish_buffer(ranks->models[0], buffer, TRL_INIT(trl_offer));
        return;
    }
    trl_pull *pull = pull_new(ranks, 0);
    expect_ok(compare(pull, buffer));
    fill_range(buffer, 3 * MIB, 8, MARKER_SEED);
    fill_range(buffer, size - 5, 5, MARKER_SEED);
    expect_error(compare(pull, buffer), TRL_ECHECKSUM, "differs");
    expect_range(buffer, 3 * MIB, 8, MARKER_SEED, 3 * MIB);
    expect_ok(read_buffer(pull, buffer, TRL_PULL_RESUME));
    expect_pattern(buffer, SERVER_SEED);
    expect_eq(describe(pull).bytes_from_ranks, piece + 5);
    expect_eq(describe(pull).bytes_kept, size - piece - 5);
}

CASE(slices_of_replicas_that_differ, .start = APART)
{
    struct ranks *ranks = ranks_new(s, 3);
    for (size_t i = 0; !s->client && i < ranks->count; i++) {
        struct buffer *buffer = buffer_on(s, ranks->nodes[i], MIB);
        fill(buffer, SERVER_SEED + (i == 2));
        publish_buffer(ranks->models[i], buffer, TRL_INIT(trl_offer));
    }
    meet();
    if (!s->client)
        return;
    struct buffer *buffer = buffer_new(s, MIB, POOL);
    fill(buffer, CLIENT_SEED);
    expect_error(read_buffer(pull_new(ranks, 0), buffer, 0), TRL_EINVAL, "ranks 0 and 2");
    expect_pattern(buffer, CLIENT_SEED);
    ranks->count = 2;
    expect_ok(read_buffer(pull_new(ranks, 0), buffer, TRL_PULL_IN_PLACE));
    expect_pattern(buffer, SERVER_SEED);
}
