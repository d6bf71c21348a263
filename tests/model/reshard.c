/* SPDX-License-Identifier: Apache-2.0 */
/* Random shardings, pulled into random slices, and held against a copy element by element. */
#include <stdio.h>

#include "model.h"

#define ROUNDS 12
#define TENSORS 24
#define NDIM 4
#define SHARDS_MAX 2048
#define SLICES 48
#define MEMORY (4 * MIB)

struct box {
    uint64_t start[NDIM], extent[NDIM];
};

struct tensor {
    char name[16];
    uint32_t ndim, width; /* bytes in an element */
    uint64_t shape[NDIM], size;
    uint8_t *values;
};

struct rank_shards {
    struct trl_shard shards[SHARDS_MAX];
    struct box boxes[SHARDS_MAX];
    size_t count;
    uint64_t used;
    uint8_t memory[MEMORY];
};

static struct tensor tensor_new(uint64_t *state, unsigned index)
{
    struct tensor tensor = {.ndim = (uint32_t)draw(state, NDIM + 1), .width = 1U << draw(state, 3)};
    snprintf(tensor.name, sizeof(tensor.name), "t%u", index);
    tensor.size = tensor.width;
    for (unsigned i = 0; i < tensor.ndim; i++)
        tensor.size *= tensor.shape[i] = draw(state, 30) ? 1 + draw(state, 9) : 0;
    tensor.values = scratch(tensor.size + 1);
    pattern(tensor.values, draw(state, 1000000), 0, tensor.size);
    return tensor;
}

/* Copies a box to memory with those strides, or end to end. Returns its bytes. */
static uint64_t copy_out(const struct tensor *tensor, const struct box *box,
                         const uint64_t *strides, uint8_t *to)
{
    uint64_t count = 1;
    for (unsigned i = 0; i < tensor->ndim; i++)
        count *= box->extent[i];
    for (uint64_t n = 0; n < count; n++) {
        uint64_t from = 0, at = 0, rest = n, step = tensor->width;
        for (unsigned i = tensor->ndim; i--; step *= tensor->shape[i], rest /= box->extent[i]) {
            from += (box->start[i] + rest % box->extent[i]) * step;
            at += strides ? rest % box->extent[i] * strides[i] : 0;
        }
        memcpy(to + (strides ? at : n * tensor->width), tensor->values + from, tensor->width);
    }
    return count * tensor->width;
}

static struct box random_box(uint64_t *state, const struct tensor *tensor)
{
    struct box box = {0};
    for (unsigned i = 0; i < tensor->ndim; i++) {
        bool whole = draw(state, 2) || !tensor->shape[i];
        box.start[i] = whole ? 0 : draw(state, tensor->shape[i]);
        box.extent[i] = whole ? tensor->shape[i] : 1 + draw(state, tensor->shape[i] - box.start[i]);
    }
    return box;
}

static void give(struct rank_shards *rank, const struct tensor *tensor, struct box box)
{
    rank->boxes[rank->count] = box;
    rank->shards[rank->count] =
        TRL_INIT(trl_shard, .name = tensor->name, .bits = 8 * tensor->width, .ndim = tensor->ndim,
                 .shape = tensor->shape, .start = rank->boxes[rank->count].start,
                 .extent = rank->boxes[rank->count].extent, .offset = rank->used);
    rank->count++;
    rank->used += copy_out(tensor, &box, NULL, rank->memory + rank->used);
}

/* Cuts anywhere, even at an edge, and gives each part to a rank or two. */
static void scatter(uint64_t *state, struct rank_shards *ranks, const struct tensor *tensor,
                    struct box box, unsigned depth)
{
    if (!depth || !tensor->ndim) {
        for (uint64_t copies = 1 + draw(state, 2); copies--;)
            give(&ranks[draw(state, RANKS_MAX)], tensor, box);
        return;
    }
    uint64_t dim = draw(state, tensor->ndim), cut = draw(state, box.extent[dim] + 1);
    struct box rest = box;
    box.extent[dim] = cut;
    rest.start[dim] += cut;
    rest.extent[dim] -= cut;
    scatter(state, ranks, tensor, box, depth - 1);
    scatter(state, ranks, tensor, rest, depth - 1);
}

static void shard_all(uint64_t *state, struct rank_shards *ranks, const struct tensor *tensors)
{
    for (const struct tensor *tensor = tensors; tensor < tensors + TENSORS; tensor++) {
        struct box whole = {0};
        memcpy(whole.extent, tensor->shape, sizeof(whole.extent));
        scatter(state, ranks, tensor, whole, (unsigned)draw(state, 5));
        if (draw(state, 2)) /* a replica that is cut another way */
            give(&ranks[draw(state, RANKS_MAX)], tensor, random_box(state, tensor));
    }
}

struct wishes {
    struct trl_slice slices[SLICES];
    struct box boxes[SLICES];
    uint64_t strides[SLICES][NDIM];
    uint64_t used, bytes;
    uint8_t expected[MEMORY], got[MEMORY];
};

static void wish(uint64_t *state, struct wishes *wishes, size_t n, const struct tensor *tensor)
{
    struct trl_slice *slice = &wishes->slices[n];
    struct box *box = &wishes->boxes[n];
    uint64_t reach = tensor->width, kind = draw(state, 3);
    slice->offset = wishes->used + draw(state, 3);
    if (kind == 0) {
        slice->flags = TRL_SLICE_BYTES;
        slice->begin = draw(state, tensor->size + 1);
        wishes->bytes += reach = slice->size = draw(state, tensor->size - slice->begin + 1);
        memcpy(wishes->expected + slice->offset, tensor->values + slice->begin, reach);
    } else {
        *box = random_box(state, tensor);
        for (unsigned i = tensor->ndim; i--;) {
            wishes->strides[n][i] = reach;
            reach *= box->extent[i] + (kind == 2 ? draw(state, 2) : 0);
        }
        slice->start = box->start;
        slice->extent = box->extent;
        slice->strides = kind == 2 ? wishes->strides[n] : NULL;
        wishes->bytes += copy_out(tensor, box, slice->strides, wishes->expected + slice->offset);
    }
    wishes->used = slice->offset + reach;
}

static void pull_slices(struct side *s, uint64_t state, trl_pull *pull,
                        const struct tensor *tensors, uint32_t flags)
{
    struct buffer *buffer = buffer_new(s, MEMORY, POOL);
    struct wishes *wishes = scratch(sizeof(*wishes));
    uint64_t before = describe(pull).bytes_from_ranks;
    fill(buffer, CLIENT_SEED);
    pattern(wishes->expected, CLIENT_SEED, 0, MEMORY);
    for (size_t n = 0; n < SLICES; n++) {
        const struct tensor *tensor = &tensors[draw(&state, TENSORS)];
        int index = trl_pull_find(pull, TRL_WEIGHT_TENSOR, tensor->name, 0);
        expect(index >= 0);
        wishes->slices[n] =
            TRL_INIT(trl_slice, .weight = (uint64_t)index, .region = buffer->region);
        wish(&state, wishes, n, tensor);
    }
    expect_ok(trl_pull_covers(pull, wishes->slices, SLICES));
    expect_ok(read_slices(pull, wishes->slices, SLICES, flags));
    expect_ok(confirm(pull, 0));
    expect_ok(trl_region_load(buffer->region, 0, wishes->got, MEMORY));
    expect(!memcmp(wishes->got, wishes->expected, MEMORY));
    if (!(flags & TRL_PULL_RESUME))
        expect_eq(describe(pull).bytes_from_ranks - before, wishes->bytes);
}

CASE(slices_of_random_shardings, .start = APART)
{
    static const uint32_t modes[] = {0, TRL_PULL_SHARE, TRL_PULL_IN_PLACE, TRL_PULL_RESUME};
    struct ranks *ranks = ranks_new(s, RANKS_MAX);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        const struct deferred *mark = deferred_mark();
        uint64_t state = round + 1;
        struct tensor tensors[TENSORS];
        note("round %" PRIu64, round);
        for (unsigned i = 0; i < TENSORS; i++)
            tensors[i] = tensor_new(&state, i);
        if (s->client) {
            trl_pull *pull = pull_new(ranks, round);
            expect_eq(describe(pull).weight_count, TENSORS);
            pull_slices(s, state, pull, tensors, modes[round % COUNT(modes)]);
        } else {
            struct rank_shards *held = scratch(RANKS_MAX * sizeof(*held));
            shard_all(&state, held, tensors);
            for (size_t i = 0; i < RANKS_MAX; i++) {
                trl_region *region = buffer_on(s, ranks->nodes[i], held[i].used + 1)->region;
                expect_ok(trl_region_store(region, 0, held[i].memory, held[i].used));
                publish_shards(ranks->models[i], round, held[i].shards, held[i].count, region);
            }
        }
        meet();
        for (size_t i = 0; !s->client && i < RANKS_MAX; i++)
            retire(ranks->models[i], round, round);
        release_since(mark);
    }
}
