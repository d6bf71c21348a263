/* SPDX-License-Identifier: Apache-2.0 */
/* Turns slices into runs of bytes. Each box that a rank holds takes what it can of a slice, and the
 * rest, itself a list of boxes, goes on to the next. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/map.h"
#include "services/model/catalog.h"

#define RUNS_MAX (1U << 24)
/* Ranks' boxes that form a grid leave a few. Only a contrived manifest leaves this many. */
#define REMAINDERS_MAX 256

struct boxes {
    struct trl_box *at;
    size_t count, capacity;
};

struct planner {
    const struct trl_catalog *catalog;
    enum trl_plan_goal goal;
    uint64_t turn, rows;
    struct trl_schedule *schedule;
    size_t run_capacity, region_capacity;
    struct trl_map region_numbers; /* each an index plus one */
    struct boxes wanted, left;
    /* The slice in hand. The element at the grid's origin would land at `origin`, modulo 2^64. */
    const struct trl_entry *weight;
    unsigned ndim;
    uint64_t region, origin, strides[TRL_DIMS_MAX];
};

static void copy_box(struct trl_box *to, const struct trl_box *from, unsigned ndim)
{
    for (unsigned i = 0; i < ndim; i++) {
        to->start[i] = from->start[i];
        to->extent[i] = from->extent[i];
    }
}

static int push(struct boxes *boxes, const struct trl_box *box, unsigned ndim)
{
    if (boxes->count == REMAINDERS_MAX)
        return trl_fail(TRL_ELIMIT, "the ranks' boxes cut a slice into over %d irregular parts",
                        REMAINDERS_MAX);
    int status = trl_array_grow(&boxes->at, boxes->count, &boxes->capacity, sizeof(*box));
    if (!status)
        copy_box(&boxes->at[boxes->count++], box, ndim);
    return status;
}

static void row_major(const uint64_t *extent, unsigned ndim, uint64_t *strides)
{
    for (uint64_t i = ndim, stride = 1; i--; stride *= extent[i])
        strides[i] = stride;
}

static bool continues(const struct trl_run *last, const struct trl_run *run)
{
    return last->count == 1 && run->count == 1 && last->rank == run->rank &&
           last->from.region == run->from.region && last->to.region == run->to.region &&
           last->from.offset + last->size == run->from.offset &&
           last->to.offset + last->size == run->to.offset;
}

static int add_run(struct planner *planner, const struct trl_run *run)
{
    struct trl_runs *all = &planner->schedule->all;
    if (planner->goal == TRL_PLAN_READ && all->count && continues(&all->at[all->count - 1], run)) {
        all->at[all->count - 1].size += run->size;
        return TRL_OK;
    }
    planner->rows += run->count;
    if (all->count == RUNS_MAX || planner->rows > TRL_BLOCKS_MAX)
        return trl_fail(TRL_ELIMIT,
                        "the slices come to over %u runs or %u rows; read them in parts", RUNS_MAX,
                        TRL_BLOCKS_MAX);
    int status = trl_array_grow(&all->at, all->count, &planner->run_capacity, sizeof(*run));
    if (!status)
        all->at[all->count++] = *run;
    return status;
}

/* Folds inner dimensions into the run while both sides allow it. Returns how many remain. */
static unsigned fold(struct trl_run *run, const uint64_t *extent, unsigned ndim,
                     const uint64_t *from, const uint64_t *to)
{
    unsigned outer = ndim - 1;
    run->size = extent[outer];
    run->count = 1;
    for (; outer; outer--) {
        unsigned i = outer - 1;
        if (extent[i] == 1)
            continue;
        if (run->count == 1 && from[i] == run->size && to[i] == run->size) {
            run->size *= extent[i];
        } else if (run->count == 1) {
            run->count = extent[i];
            run->from.stride = from[i];
            run->to.stride = to[i];
        } else if (from[i] == run->count * run->from.stride &&
                   to[i] == run->count * run->to.stride) {
            run->count *= extent[i];
        } else {
            break;
        }
    }
    return outer;
}

/* Adds the runs of `part`, which lies inside `held`. */
static int emit(struct planner *planner, const struct trl_holding *holding,
                const struct trl_box *held, const struct trl_box *part)
{
    uint64_t strides[TRL_DIMS_MAX], index[TRL_DIMS_MAX] = {0};
    struct trl_run run = {.from = {holding->shard->region, holding->shard->offset, 0},
                          .to = {planner->region, planner->origin, 0},
                          .rank = holding->rank};
    row_major(held->extent, planner->ndim, strides);
    for (unsigned i = 0; i < planner->ndim; i++) {
        run.from.offset += (part->start[i] - held->start[i]) * strides[i];
        run.to.offset += part->start[i] * planner->strides[i];
    }
    unsigned outer = fold(&run, part->extent, planner->ndim, strides, planner->strides);
    for (;;) {
        int status = add_run(planner, &run);
        if (planner->schedule->streams)
            planner->schedule->streams[run.rank].bytes += run.size * run.count;
        unsigned i = outer;
        for (; i && ++index[i - 1] == part->extent[i - 1]; i--) {
            index[i - 1] = 0;
            run.from.offset -= (part->extent[i - 1] - 1) * strides[i - 1];
            run.to.offset -= (part->extent[i - 1] - 1) * planner->strides[i - 1];
        }
        if (status || !i)
            return status;
        run.from.offset += strides[i - 1];
        run.to.offset += planner->strides[i - 1];
    }
}

static bool intersect(const struct trl_box *a, const struct trl_box *b, unsigned ndim,
                      struct trl_box *both)
{
    for (unsigned i = 0; i < ndim; i++) {
        uint64_t end = trl_min(a->start[i] + a->extent[i], b->start[i] + b->extent[i]);
        both->start[i] = trl_max(a->start[i], b->start[i]);
        if (end <= both->start[i])
            return false;
        both->extent[i] = end - both->start[i];
    }
    return true;
}

/* Adds to `left` what `box` has outside `part`, and spoils `box`. */
static int subtract(struct trl_box *box, const struct trl_box *part, unsigned ndim,
                    struct boxes *left)
{
    int status = TRL_OK;
    for (unsigned i = 0; !status && i < ndim; i++) {
        uint64_t end = box->start[i] + box->extent[i];
        box->extent[i] = part->start[i] - box->start[i];
        if (box->extent[i])
            status = push(left, box, ndim);
        box->start[i] = part->start[i] + part->extent[i];
        box->extent[i] = end - box->start[i];
        if (!status && box->extent[i])
            status = push(left, box, ndim);
        box->start[i] = part->start[i];
        box->extent[i] = part->extent[i];
    }
    return status;
}

static const struct trl_holding *least_busy(const struct planner *planner,
                                            const struct trl_holding *replicas, size_t count)
{
    const struct trl_runs *streams = planner->schedule->streams;
    const struct trl_holding *best = &replicas[planner->turn % count];
    for (size_t i = 0; i < count; i++)
        if (streams[replicas[i].rank].bytes < streams[best->rank].bytes)
            best = &replicas[i];
    return best;
}

static int box_of(const struct trl_holding *holding, struct trl_box *box)
{
    const struct trl_wire_shard *shard = holding->shard;
    uint64_t bytes;
    return trl_box_from(shard, trl_shard_start(shard), trl_shard_extent(shard), box, &bytes);
}

static int take_from(struct planner *planner, const struct trl_holding *replicas, size_t count)
{
    struct trl_box held, part;
    int status = box_of(replicas, &held);
    planner->left.count = 0;
    for (size_t i = 0; !status && i < planner->wanted.count; i++) {
        struct trl_box *box = &planner->wanted.at[i];
        if (!intersect(box, &held, planner->ndim, &part)) {
            status = push(&planner->left, box, planner->ndim);
            continue;
        }
        if (planner->goal != TRL_PLAN_COVER)
            status = emit(planner, least_busy(planner, replicas, count), &held, &part);
        if (!status)
            status = subtract(box, &part, planner->ndim, &planner->left);
    }
    struct boxes spent = planner->wanted;
    planner->wanted = planner->left;
    planner->left = spent;
    return status;
}

static int fail_uncovered(const struct trl_wire_shard *shard, struct trl_box *box)
{
    if (trl_shard_is_flat(shard))
        return trl_fail(TRL_ERANGE, "no rank has '%s'; pull from every rank",
                        trl_shard_quote(shard));
    box->start[shard->ndim - 1] = box->start[shard->ndim - 1] * 8 / shard->bits;
    box->extent[shard->ndim - 1] = box->extent[shard->ndim - 1] * 8 / shard->bits;
    return trl_fail(TRL_ERANGE, "no rank has the box of %s at %s in '%s'; pull from every rank",
                    trl_words_of_dims(box->extent, shard->ndim).text,
                    trl_words_of_dims(box->start, shard->ndim).text, trl_shard_quote(shard));
}

static int cover(struct planner *planner)
{
    const struct trl_entry *weight = planner->weight;
    const struct trl_holding *at = planner->catalog->holdings + weight->first;
    for (const struct trl_holding *end = at + weight->count; at < end && planner->wanted.count;) {
        size_t count = 1;
        while (at + count < end && trl_holdings_are_replicas(at, at + count))
            count++;
        int status = take_from(planner, at, count);
        if (status)
            return status;
        at += count;
    }
    return planner->wanted.count ? fail_uncovered(weight->shard, planner->wanted.at) : TRL_OK;
}

/* A range of bytes is the tail of a row, the tail of a plane, and so on, and then their heads. */
static int want_bytes(struct planner *planner, const struct trl_slice *slice, uint64_t *reach)
{
    const struct trl_wire_shard *shard = planner->weight->shard;
    const uint64_t *strides = planner->strides;
    struct trl_box grid, box;
    uint64_t bytes;
    if (!trl_within(slice->begin, slice->size, shard->size))
        return trl_fail(TRL_ERANGE,
                        "%" PRIu64 " bytes at %" PRIu64 " lie outside '%s', which has %" PRIu64,
                        slice->size, slice->begin, trl_shard_quote(shard), shard->size);
    int status = trl_box_from(shard, NULL, NULL, &grid, &bytes);
    if (status || !(*reach = slice->size))
        return status;
    row_major(grid.extent, planner->ndim, planner->strides);
    planner->origin = slice->offset - slice->begin;
    for (uint64_t at = slice->begin, left = slice->size; !status && left;) {
        uint64_t taken = 0;
        for (unsigned i = 0; i < planner->ndim; i++) {
            box.start[i] = at / strides[i] % grid.extent[i];
            box.extent[i] = taken ? grid.extent[i] : 1;
            if (!taken && !(at % strides[i]) && left >= strides[i]) {
                box.extent[i] = trl_min(left / strides[i], grid.extent[i] - box.start[i]);
                taken = box.extent[i] * strides[i];
            }
        }
        status = push(&planner->wanted, &box, planner->ndim);
        at += taken;
        left -= taken;
    }
    return status;
}

/* `reach` is from the destination's first byte to its last. */
static int want_box(struct planner *planner, const struct trl_slice *slice, uint64_t *reach)
{
    struct trl_box box;
    int status = trl_box_from(planner->weight->shard, slice->start, slice->extent, &box, reach);
    if (status || !*reach)
        return status;
    unsigned last = planner->ndim - 1;
    const struct trl_wire_shard *shard = planner->weight->shard;
    if (slice->strides && shard->ndim > planner->ndim)
        return trl_fail(TRL_EINVAL, "the rows of '%s' are not whole bytes; give it no strides",
                        trl_shard_quote(shard));
    row_major(box.extent, planner->ndim, planner->strides);
    planner->origin = slice->offset - box.start[last];
    *reach = box.extent[last];
    for (unsigned i = 0; i < last; i++) {
        uint64_t more;
        if (slice->strides)
            planner->strides[i] = slice->strides[i];
        planner->origin -= box.start[i] * planner->strides[i];
        if (__builtin_mul_overflow(box.extent[i] - 1, planner->strides[i], &more) ||
            __builtin_add_overflow(*reach, more, reach))
            *reach = UINT64_MAX;
    }
    return push(&planner->wanted, &box, planner->ndim);
}

static int choose_region(struct planner *planner, const struct trl_slice *slice, uint64_t reach)
{
    struct trl_regions *regions = &planner->schedule->regions;
    if (!slice->region || !trl_within(slice->offset, reach, trl_region_size(slice->region)))
        return trl_fail(TRL_EINVAL,
                        "a slice of '%s' needs %" PRIu64 " bytes at %" PRIu64
                        ", and its region has %" PRIu64,
                        trl_shard_quote(planner->weight->shard), reach, slice->offset,
                        trl_region_size(slice->region));
    uintptr_t key = (uintptr_t)slice->region;
    uintptr_t number = (uintptr_t)trl_map_get(&planner->region_numbers, key);
    planner->region = number ? number - 1 : regions->count;
    if (number)
        return TRL_OK;
    int status = trl_array_grow(&regions->at, regions->count, &planner->region_capacity,
                                sizeof(trl_region *));
    if (status)
        return status;
    regions->at[regions->count++] = slice->region;
    return trl_map_put(&planner->region_numbers, key, (void *)regions->count);
}

static int plan_slice(struct planner *planner, const struct trl_slice *slice)
{
    if (slice->flags & ~(uint32_t)TRL_SLICE_BYTES)
        return trl_fail(TRL_EINVAL, "unknown slice flags %#x", slice->flags);
    if (slice->weight >= planner->catalog->weight_count)
        return trl_fail(TRL_EINVAL, "a slice names weight %" PRIu64 ", and there are %zu",
                        slice->weight, planner->catalog->weight_count);
    planner->weight = &planner->catalog->weights[slice->weight];
    planner->ndim = trl_grid_ndim(planner->weight->shard);
    uint64_t reach = 0;
    int status = slice->flags & TRL_SLICE_BYTES ? want_bytes(planner, slice, &reach)
                                                : want_box(planner, slice, &reach);
    if (status || !reach)
        return status;
    if (planner->goal != TRL_PLAN_COVER)
        status = choose_region(planner, slice, reach);
    return status ? status : cover(planner);
}

static int compare_runs(const void *left, const void *right, void *goal)
{
    const struct trl_run *a = left, *b = right;
    bool by_region = *(enum trl_plan_goal *)goal == TRL_PLAN_READ;
    const uint64_t keys[][2] = {{a->rank, b->rank},
                                {by_region ? a->to.region : 0, by_region ? b->to.region : 0},
                                {a->from.region, b->from.region},
                                {a->from.offset, b->from.offset},
                                {a->size, b->size},
                                {a->count, b->count},
                                {a->from.stride, b->from.stride}};
    for (size_t i = 0; i < TRL_COUNT(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

static void form_streams(struct trl_schedule *schedule, enum trl_plan_goal goal)
{
    struct trl_runs *all = &schedule->all;
    size_t sorted = 1;
    while (sorted < all->count && compare_runs(&all->at[sorted - 1], &all->at[sorted], &goal) <= 0)
        sorted++;
    if (sorted < all->count)
        qsort_r(all->at, all->count, sizeof(*all->at), compare_runs, &goal);
    for (size_t i = 0; i < all->count; i++) {
        struct trl_run *run = &all->at[i];
        struct trl_runs *stream = &schedule->streams[run->rank];
        if (!stream->count++)
            *stream = (struct trl_runs){.at = run, .count = 1};
        run->begin = stream->bytes;
        stream->bytes += run->size * run->count;
        all->bytes += run->size * run->count;
    }
}

int trl_schedule_make(const struct trl_catalog *catalog, const struct trl_slice *slices,
                      size_t count, enum trl_plan_goal goal, uint64_t turn,
                      struct trl_schedule *schedule)
{
    struct planner planner = {.catalog = catalog, .goal = goal, .turn = turn, .schedule = schedule};
    *schedule =
        (struct trl_schedule){.streams = calloc(catalog->rank_count, sizeof(struct trl_runs))};
    int status = schedule->streams ? TRL_OK : trl_fail_memory();
    for (size_t i = 0; !status && i < count; i++) {
        struct trl_slice slice;
        status = trl_array_import(&slice, sizeof(slice), slices, i, "trl_slice");
        if (!status)
            status = plan_slice(&planner, &slice);
    }
    if (!status)
        form_streams(schedule, goal);
    trl_map_free(&planner.region_numbers);
    free(planner.wanted.at);
    free(planner.left.at);
    return status;
}

void trl_schedule_free(struct trl_schedule *schedule)
{
    free(schedule->all.at);
    free(schedule->streams);
    free(schedule->regions.at);
}

int trl_runs_between(const struct trl_holding *from, const struct trl_holding *to,
                     struct trl_runs *runs)
{
    struct trl_schedule schedule = {0};
    struct planner planner = {.goal = TRL_PLAN_STREAM,
                              .schedule = &schedule,
                              .ndim = trl_grid_ndim(to->shard),
                              .region = to->shard->region,
                              .origin = to->shard->offset};
    struct trl_box source, target, both;
    int status = box_of(from, &source);
    if (!status)
        status = box_of(to, &target);
    if (!status && intersect(&source, &target, planner.ndim, &both)) {
        row_major(target.extent, planner.ndim, planner.strides);
        for (unsigned i = 0; i < planner.ndim; i++)
            planner.origin -= target.start[i] * planner.strides[i];
        status = emit(&planner, from, &source, &both);
    }
    *runs = schedule.all;
    return status;
}
