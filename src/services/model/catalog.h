/* SPDX-License-Identifier: Apache-2.0 */
/* Manifests, their merger over ranks, and the runs of bytes that slices come to. No I/O. */
#pragma once

#include <stdatomic.h>

#include <tensorrail/model.h>

#include "base/abi.h"
#include "base/list.h"
#include "services/model/wire.h"

/* Leaves room in a frame for the runs of a stream, and for the tickets of its regions. */
#define TRL_STREAM_RUNS_MAX (1U << 20)

struct trl_bytes {
    void *data;
    size_t size;
};

struct trl_manifest {
    atomic_uint refs;
    uint64_t id;
    struct trl_bytes bytes;
    uint64_t *ends; /* of the last shard in each region */
    size_t region_count;
};

/* In the dimensions of its grid, where the last one counts bytes. */
struct trl_box {
    uint64_t start[TRL_DIMS_MAX], extent[TRL_DIMS_MAX];
};

static inline const uint64_t *trl_shard_start(const struct trl_wire_shard *shard)
{
    return shard->dims + shard->ndim;
}

static inline const uint64_t *trl_shard_extent(const struct trl_wire_shard *shard)
{
    return shard->dims + 2 * shard->ndim;
}

static inline const char *trl_shard_name(const struct trl_wire_shard *shard)
{
    return (const char *)(shard->dims + 3 * shard->ndim);
}

static inline const char *trl_shard_dtype(const struct trl_wire_shard *shard)
{
    return trl_shard_name(shard) + shard->name_size + 1;
}

static inline size_t trl_shard_record_size(const struct trl_wire_shard *shard)
{
    size_t dims = 3 * sizeof(uint64_t) * shard->ndim;
    return trl_round_up(sizeof(*shard) + dims + shard->name_size + shard->dtype_size + 2, 8);
}

/* shard.c */
uint64_t trl_manifest_id(struct trl_bytes bytes);
/* The bytes that its shape and bits come to. An opaque one has its own word, unless it is empty. */
int trl_shard_measure(const struct trl_wire_shard *shard, uint64_t *size);
/* Checks the shard at `*at` and steps over it. `bytes` is the size of its box. */
int trl_shard_read(struct trl_bytes manifest, size_t *at, const struct trl_wire_shard **out,
                   uint64_t *bytes);
/* A weight whose rows are not whole bytes is flat: its grid has one dimension. */
bool trl_shard_is_flat(const struct trl_wire_shard *shard);
static inline unsigned trl_grid_ndim(const struct trl_wire_shard *shard)
{
    return shard->ndim < 2 || trl_shard_is_flat(shard) ? 1 : shard->ndim;
}
/* A box of the weight's elements, in its grid. Either array may be NULL. */
int trl_box_from(const struct trl_wire_shard *weight, const uint64_t *start, const uint64_t *extent,
                 struct trl_box *box, uint64_t *bytes);

/* For messages. */
struct trl_words {
    char text[128];
};
struct trl_words trl_words_of_name(const char *name, size_t size);
struct trl_words trl_words_of_dims(const uint64_t *dims, unsigned ndim);
#define trl_shard_quote(shard) trl_words_of_name(trl_shard_name(shard), (shard)->name_size).text

/* catalog.c */
struct trl_holding {
    const struct trl_wire_shard *shard;
    uint32_t rank, weight;
};

struct trl_entry {
    const struct trl_wire_shard *shard; /* the first to name it */
    uint32_t first, count;              /* of its holdings */
    uint32_t same_as;
    bool disputed;
};

struct trl_catalog_rank {
    uint64_t id;
    struct trl_bytes manifest;
    uint64_t region_count;
    struct trl_wire_run *replicas; /* the elements that it does not hold alone */
    size_t replica_count, replica_capacity;
};

struct trl_replica {
    uint32_t rank, index; /* among that rank's */
};

/* Two replicas of the same elements. */
struct trl_overlap {
    uint32_t weight;
    struct trl_replica one, other;
};

struct trl_catalog {
    struct trl_list entry; /* in the service's cache */
    unsigned pulls;
    uint64_t id, bytes;
    struct trl_entry *weights;
    size_t weight_count;
    struct trl_holding *holdings; /* by weight, then by box; none is empty */
    size_t holding_count;
    struct trl_overlap *overlaps;
    size_t overlap_count, overlap_capacity;
    uint32_t *table; /* by name: a weight's index plus one */
    uint64_t mask, seed;
    size_t rank_count;
    struct trl_catalog_rank ranks[];
};

/* NULL if memory is short. The caller gives each rank its id and manifest, which it then owns. */
struct trl_catalog *trl_catalog_new(size_t rank_count);
int trl_catalog_merge(struct trl_catalog *catalog);
void trl_catalog_free(struct trl_catalog *catalog);
/* The weight's index, or -1. */
int trl_catalog_find(const struct trl_catalog *catalog, uint32_t kind, const char *name,
                     size_t size);
bool trl_holdings_are_replicas(const struct trl_holding *a, const struct trl_holding *b);

/* overlap.c. Fills in the overlaps, and the ranks' replicas. */
int trl_overlaps_list(struct trl_catalog *catalog);

/* plan.c. A rank's runs, end to end and row by row, are a stream of bytes. */
struct trl_run {
    struct trl_wire_place from, to;
    uint64_t size, count; /* of its rows */
    uint64_t begin;       /* in the stream */
    uint64_t rank;
};

struct trl_runs {
    struct trl_run *at;
    size_t count;
    uint64_t bytes;
    bool by_run; /* as TRL_JOIN_BY_RUN */
};

struct trl_regions {
    trl_region **at;
    size_t count;
};

struct trl_schedule {
    struct trl_runs all;      /* by rank */
    struct trl_runs *streams; /* one for each rank, inside `all` */
    struct trl_regions regions;
};

enum trl_plan_goal {
    TRL_PLAN_COVER,  /* only checks that the ranks have the slices */
    TRL_PLAN_READ,   /* few transfers */
    TRL_PLAN_STREAM, /* the same streams wherever the slices go */
};

/* `turn` decides between replicas that are equally busy. Free the schedule even if this fails. */
int trl_schedule_make(const struct trl_catalog *catalog, const struct trl_slice *slices,
                      size_t count, enum trl_plan_goal goal, uint64_t turn,
                      struct trl_schedule *schedule);
void trl_schedule_free(struct trl_schedule *schedule);
/* The runs that would copy what two holdings have in common, from the one to the other. Free
 * `runs->at` even if this fails. */
int trl_runs_between(const struct trl_holding *from, const struct trl_holding *to,
                     struct trl_runs *runs);

/* array.c. Makes room for one more element. */
int trl_array_grow(void *array, size_t count, size_t *capacity, size_t size);
