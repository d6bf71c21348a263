/* SPDX-License-Identifier: Apache-2.0 */
#include "model.h"

static void models_close(void *models)
{
    trl_models_close(models);
}

void pull_close(void *pull)
{
    trl_pull_close(pull);
}

trl_models *models_new(trl_node *node)
{
    trl_models *models;
    expect_ok(trl_models_open(node, &models));
    defer(models_close, models);
    return models;
}

struct ranks *ranks_new(struct side *s, size_t count)
{
    struct ranks *ranks = scratch(sizeof(*ranks));
    ranks->count = count;
    s->node = node_new(s);
    if (s->client)
        ranks->puller = models_new(s->node);
    for (size_t i = 0; i < count; i++) {
        ranks->nodes[i] = s->client || !i ? s->node : node_new(s);
        if (!s->client)
            ranks->models[i] = models_new(ranks->nodes[i]);
        ranks->peers[i] = peer_new(s, ranks->nodes[i]);
    }
    return ranks;
}

static void publish(trl_models *models, const struct trl_shard *shards, size_t count,
                    trl_region *region, struct trl_offer offer)
{
    expect_ok(trl_manifest_create(shards, count, &offer.manifest));
    offer.regions = &region;
    offer.region_count = 1;
    offer.name = offer.name ? offer.name : "model";
    offer.job = offer.job ? offer.job : 1;
    expect_ok(trl_model_publish(models, &offer));
    trl_manifest_release(offer.manifest);
}

void publish_shards(trl_models *models, uint64_t version, const struct trl_shard *shards,
                    size_t count, trl_region *region)
{
    publish(models, shards, count, region, TRL_INIT(trl_offer, .version = version));
}

void publish_buffer(trl_models *models, struct buffer *buffer, struct trl_offer offer)
{
    publish(models,
            &TRL_INIT(trl_shard, .kind = TRL_WEIGHT_FILE, .name = "w", .size = buffer->size), 1,
            buffer->region, offer);
}

struct buffer *buffer_on(struct side *s, trl_node *node, uint64_t size)
{
    struct side other = *s;
    other.node = node;
    return buffer_new(&other, size, POOL);
}

void publish_version(struct side *s, trl_node *node, trl_models *models, uint64_t version)
{
    struct buffer *buffer = buffer_on(s, node, 4 * KIB);
    fill(buffer, SERVER_SEED + version);
    publish_buffer(models, buffer, TRL_INIT(trl_offer, .version = version));
}

static int finish(int status, trl_op **op)
{
    return status ? status : trl_op_finish(*op, NULL);
}

void retire(trl_models *models, uint64_t first, uint64_t last)
{
    trl_op *op;
    expect_ok(finish(trl_model_retire(models, "model", first, last, NULL, &op), &op));
}

int open_with(trl_models *models, struct trl_pull_opts opts, trl_pull **pull)
{
    trl_op *op;
    int status = trl_pull_open(models, &opts, NULL, pull, &op);
    if (!status)
        defer(pull_close, *pull);
    return finish(status, &op);
}

int read_slices(trl_pull *pull, const struct trl_slice *slices, size_t count, uint32_t flags)
{
    trl_op *op;
    return finish(trl_pull_read(pull, slices, count, flags, NULL, &op), &op);
}

int read_buffer(trl_pull *pull, struct buffer *buffer, uint32_t flags)
{
    return read_slices(pull, &TRL_INIT(trl_slice, .region = buffer->region), 1, flags);
}

int confirm(trl_pull *pull, uint32_t flags)
{
    trl_op *op;
    return finish(trl_pull_confirm(pull, flags, NULL, &op), &op);
}

trl_pull *pull_new(const struct ranks *ranks, uint64_t least)
{
    trl_pull *pull;
    expect_ok(
        open_with(ranks->puller, OPTIONS(ranks, .min_version = least, .wait_ns = PATIENCE), &pull));
    return pull;
}

struct trl_pull_info describe(trl_pull *pull)
{
    struct trl_pull_info info = TRL_INIT(trl_pull_info);
    expect_ok(trl_pull_describe(pull, &info));
    return info;
}
