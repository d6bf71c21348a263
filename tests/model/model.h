/* SPDX-License-Identifier: Apache-2.0 */
/* What the cases of the model exchange have in common. */
#pragma once

#include <tensorrail/model.h>

#include "data.h"

#define DIMS(...) ((const uint64_t[]){__VA_ARGS__})
#define RANKS_MAX 4

/* The service of a node, which is closed when the case ends. */
trl_models *models_new(trl_node *node);

/* The server has `count` nodes with a service each. The client has s->node, and a peer for each. */
struct ranks {
    size_t count;
    trl_node *nodes[RANKS_MAX];
    trl_models *models[RANKS_MAX];
    trl_peer *peers[RANKS_MAX];
    trl_models *puller;
};
struct ranks *ranks_new(struct side *s, size_t count);

/* Publishes the shards, which lie in this one region. */
void publish_shards(trl_models *models, uint64_t version, const struct trl_shard *shards,
                    size_t count, trl_region *region);
/* Publishes the whole buffer as the file "w". The offer gives the rest. */
void publish_buffer(trl_models *models, struct buffer *buffer, struct trl_offer offer);
/* Publishes a small new buffer, whose seed is the version plus SERVER_SEED. */
void publish_version(struct side *s, trl_node *node, trl_models *models, uint64_t version);
/* A buffer on another node than s->node. */
struct buffer *buffer_on(struct side *s, trl_node *node, uint64_t size);
void retire(trl_models *models, uint64_t first, uint64_t last);

/* Each waits for its op, and returns the refusal or the op's status. The pull is closed when the
 * case ends. */
int open_with(trl_models *models, struct trl_pull_opts opts, trl_pull **pull);
int read_slices(trl_pull *pull, const struct trl_slice *slices, size_t count, uint32_t flags);
int read_buffer(trl_pull *pull, struct buffer *buffer, uint32_t flags);
int confirm(trl_pull *pull, uint32_t flags);

#define OPTIONS(ranks, ...)                                                                        \
    TRL_INIT(trl_pull_opts, .peers = (ranks)->peers, .peer_count = (ranks)->count, __VA_ARGS__)
/* Waits for a version. */
trl_pull *pull_new(const struct ranks *ranks, uint64_t least);
struct trl_pull_info describe(trl_pull *pull);
void pull_close(void *pull);
