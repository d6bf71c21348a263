/* SPDX-License-Identifier: Apache-2.0 */
/* `tensorrail bench`. The client drives and times each case; the listener is its other end. */
#pragma once

#include "session.h"

#define TRL_BENCH_DATA_CHANNEL 1
#define TRL_BENCH_BATCH 256

extern const struct trl_cli_service trl_bench_service;

/* One measurement. Both ends hold the same. */
struct trl_case {
    const struct trl_workload *workload;
    uint64_t size;
    uint64_t blocks; /* 0 for one contiguous range */
    uint64_t depth;
    uint64_t seed;
    uint32_t op_flags; /* of the ops that carry data */
};

static inline uint64_t trl_case_bytes(const struct trl_case *spec)
{
    return spec->size * trl_cli_max(spec->blocks, 1);
}

struct trl_buffer {
    trl_region *region; /* NULL if this end has no such buffer */
    char *addr;
    void *plain; /* to free, if it is not from the pool */
};

/* One end of a case. Every op in flight uses the same buffers, as in perftest and ucx_perftest. */
struct trl_end {
    struct trl_case spec;
    trl_peer *peer;
    trl_channel *channel;
    trl_queue *queue;
    const char *memory; /* "pool" or "plain" */
    struct trl_buffer source, sink;
    uint32_t *origin; /* with blocks: the source block that each block of the sink comes from */
    trl_plan *plan;   /* the client's */
    struct trl_cli_ticket ticket; /* the client's */
    trl_grant *grant;             /* the listener's */
    struct trl_services *services;
};

/* 128 buckets to each power of two, so a percentile is within 0.4%. */
#define TRL_HISTOGRAM_BITS 7

struct trl_bench_stats {
    uint64_t ops;
    uint64_t total_ns;                              /* of all round trips */
    uint64_t round_trips[64 << TRL_HISTOGRAM_BITS]; /* by nanoseconds */
};

struct trl_workload {
    const char *name;
    bool outward, inward; /* which way bytes move, as the client sees it */
    bool timed;           /* each op is a whole round trip, and its latency is reported */
    /* Runs ops until the clock passes `until`, and waits for the last to end. */
    int (*drive)(struct trl_end *end, int64_t until, struct trl_bench_stats *stats);
    /* The listener's part, which counts the messages that came. NULL for a one-sided op. */
    int (*follow)(struct trl_end *end, uint64_t *received);
    /* Starts the service that it uses, if any. */
    int (*open)(struct trl_end *end, trl_node *node, bool client);
};

extern const struct trl_workload trl_rpc_workload, trl_rendezvous_workload;
void trl_services_close(struct trl_end *end);

/* The CPU time that this process has used, in all its threads. */
int64_t trl_bench_cpu_ns(void);
/* Waits for results, and returns how many there are if all are successes. */
int trl_bench_reap(struct trl_end *end, struct trl_result results[TRL_BENCH_BATCH]);
void trl_bench_stats_add(struct trl_bench_stats *stats, int64_t round_trip_ns);
const struct trl_workload *trl_workload_find(const char *name);
/* The round trip, in nanoseconds, that this fraction of them did not exceed. */
double trl_bench_stats_percentile(const struct trl_bench_stats *stats, double fraction);

/* `end` has its spec and peer. Close it whether or not this succeeds. */
int trl_end_open(struct trl_end *end, trl_node *node, bool client, const char *device,
                 const char *memory);
void trl_end_close(struct trl_end *end);
/* Fills the sink so that every byte differs from the one that should arrive. */
int trl_end_spoil(struct trl_end *end);
int trl_end_check(struct trl_end *end);

static inline trl_region *trl_end_region(const struct trl_end *end)
{
    return end->sink.region ? end->sink.region : end->source.region;
}

/* The listener's part with one client. */
void trl_bench_attend(const struct trl_options *options, trl_node *node, trl_peer *peer);
