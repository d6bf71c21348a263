/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Lists the elements that several shards have. A read takes them from any one, so they must be
 * equal, and they are not if a shard states a wrong place or if replicas have drifted apart.
 */
#include <stdlib.h>

#include "services/model/catalog.h"

/* A grid of 64 by 64 ranks takes 2^17 for each weight. */
#define PAIRS_MAX (UINT64_C(1) << 31)

static int add_replica(struct trl_catalog *catalog, uint32_t rank, struct trl_wire_run run,
                       struct trl_replica *replica)
{
    struct trl_catalog_rank *held = &catalog->ranks[rank];
    if (held->replica_count == TRL_STREAM_RUNS_MAX)
        return trl_fail(TRL_ELIMIT, "rank %u has over %u blocks in common with others; name fewer",
                        rank, TRL_STREAM_RUNS_MAX);
    int status = trl_array_grow(&held->replicas, held->replica_count, &held->replica_capacity,
                                sizeof(*held->replicas));
    if (status)
        return status;
    *replica = (struct trl_replica){rank, (uint32_t)held->replica_count};
    held->replicas[held->replica_count++] = run;
    return TRL_OK;
}

/* Lists `run` of the other holding as equal to `overlap.one`. */
static int add_overlap(struct trl_catalog *catalog, struct trl_overlap overlap,
                       const struct trl_holding *other, struct trl_wire_run run)
{
    int status = add_replica(catalog, other->rank, run, &overlap.other);
    if (!status)
        status = trl_array_grow(&catalog->overlaps, catalog->overlap_count,
                                &catalog->overlap_capacity, sizeof(overlap));
    if (!status)
        catalog->overlaps[catalog->overlap_count++] = overlap;
    return status;
}

static struct trl_wire_run all_of(const struct trl_holding *holding, uint64_t size)
{
    return (struct trl_wire_run){{holding->shard->region, holding->shard->offset, 0}, size, 1};
}

/* Of holdings that have the same box. */
static int list_equal(struct trl_catalog *catalog, uint32_t weight, const struct trl_holding *first,
                      const struct trl_holding *end)
{
    const struct trl_wire_shard *shard = first->shard;
    struct trl_overlap overlap = {.weight = weight};
    struct trl_box box;
    uint64_t size;
    int status = trl_box_from(shard, trl_shard_start(shard), trl_shard_extent(shard), &box, &size);
    if (!status)
        status = add_replica(catalog, first->rank, all_of(first, size), &overlap.one);
    for (const struct trl_holding *other = first + 1; !status && other < end; other++)
        status = add_overlap(catalog, overlap, other, all_of(other, size));
    return status;
}

/* A digest depends on the rows, so both sides are cut alike. */
static int list_common(struct trl_catalog *catalog, uint32_t weight, const struct trl_holding *one,
                       const struct trl_holding *other)
{
    struct trl_overlap overlap = {.weight = weight};
    struct trl_runs runs;
    int status = trl_runs_between(one, other, &runs);
    for (size_t i = 0; !status && i < runs.count; i++) {
        const struct trl_run *run = &runs.at[i];
        status = add_replica(catalog, one->rank,
                             (struct trl_wire_run){run->from, run->size, run->count}, &overlap.one);
        if (!status)
            status = add_overlap(catalog, overlap, other,
                                 (struct trl_wire_run){run->to, run->size, run->count});
    }
    free(runs.at);
    return status;
}

static bool ends_before(const struct trl_wire_shard *a, const struct trl_wire_shard *b,
                        unsigned dim)
{
    return trl_shard_start(a)[dim] + trl_shard_extent(a)[dim] <= trl_shard_start(b)[dim];
}

static bool are_apart(const struct trl_wire_shard *a, const struct trl_wire_shard *b)
{
    for (unsigned i = 0; i < a->ndim; i++)
        if (ends_before(a, b, i) || ends_before(b, a, i))
            return true;
    return false;
}

/* Holdings are sorted by their starts, and so by the first dimension in which any differ. */
static unsigned sorted_dimension(const struct trl_wire_shard *first,
                                 const struct trl_wire_shard *last)
{
    for (unsigned i = 0; i < first->ndim; i++)
        if (trl_shard_start(first)[i] != trl_shard_start(last)[i])
            return i;
    return 0;
}

static int list_weight(struct trl_catalog *catalog, uint32_t weight, uint64_t *pairs)
{
    const struct trl_holding *at = catalog->holdings + catalog->weights[weight].first;
    const struct trl_holding *end = at + catalog->weights[weight].count;
    unsigned dim = sorted_dimension(at->shard, end[-1].shard);
    int status = TRL_OK;
    for (const struct trl_holding *next; !status && at < end; at = next) {
        for (next = at + 1; next < end && trl_holdings_are_replicas(at, next);)
            next++;
        if (next > at + 1)
            status = list_equal(catalog, weight, at, next);
        for (const struct trl_holding *other = next;
             !status && other < end && !ends_before(at->shard, other->shard, dim); other++) {
            if (++*pairs > PAIRS_MAX)
                return trl_fail(TRL_ELIMIT, "the ranks have too many boxes to compare; name fewer");
            if (!are_apart(at->shard, other->shard) && !trl_holdings_are_replicas(other - 1, other))
                status = list_common(catalog, weight, at, other);
        }
    }
    return status;
}

int trl_overlaps_list(struct trl_catalog *catalog)
{
    uint64_t pairs = 0;
    int status = TRL_OK;
    for (uint32_t i = 0; !status && i < catalog->weight_count; i++)
        if (catalog->weights[i].count > 1)
            status = list_weight(catalog, i, &pairs);
    return status;
}
