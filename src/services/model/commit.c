/* SPDX-License-Identifier: Apache-2.0 */
/* A read lands in a second copy, which goes to the destinations once the ranks have confirmed. So
 * a pull that fails leaves them as they were. */
#include <inttypes.h>

#include "services/model/puller.h"

#define BATCH 2048 /* blocks in one launch on a GPU */

/* The second copy of the slices that go to one device. They lie end to end. */
struct store {
    struct trl_device device;
    uint64_t size;
    trl_region *region;
};

struct move {
    trl_region *to;
    size_t store;
    struct trl_block block; /* `local` is in `to` */
};

struct trl_commit {
    struct trl_list entry;
    trl_node *node;
    struct trl_regions destinations;
    struct store *stores;
    struct move *moves;
    size_t store_count, store_capacity, move_count, move_capacity;
    bool shared, done;
};

static int find_store(struct trl_commit *commit, struct trl_device device, size_t *index)
{
    for (*index = 0; *index < commit->store_count; ++*index)
        if (trl_device_equal(commit->stores[*index].device, device))
            return TRL_OK;
    int status = trl_array_grow(&commit->stores, commit->store_count, &commit->store_capacity,
                                sizeof(*commit->stores));
    if (!status)
        commit->stores[commit->store_count++] = (struct store){.device = device};
    return status;
}

/* Takes the next bytes of the store. */
static int add_move(struct trl_commit *commit, struct move move)
{
    struct move *last = commit->move_count ? &commit->moves[commit->move_count - 1] : NULL;
    move.block.remote = commit->stores[move.store].size;
    commit->stores[move.store].size += move.block.size;
    if (last && last->to == move.to && last->block.local + last->block.size == move.block.local) {
        last->block.size += move.block.size;
        return TRL_OK;
    }
    int status =
        trl_array_grow(&commit->moves, commit->move_count, &commit->move_capacity, sizeof(move));
    if (!status)
        commit->moves[commit->move_count++] = move;
    return status;
}

static int add_rows(struct trl_commit *commit, struct move row, const struct trl_box *box,
                    unsigned ndim, const uint64_t *strides)
{
    uint64_t index[TRL_DIMS_MAX] = {0};
    row.block.size = box->extent[ndim - 1];
    for (;;) {
        int status = add_move(commit, row);
        unsigned i = ndim - 1;
        for (; i && ++index[i - 1] == box->extent[i - 1]; i--) {
            index[i - 1] = 0;
            row.block.local -= (box->extent[i - 1] - 1) * strides[i - 1];
        }
        if (status || !i)
            return status;
        row.block.local += strides[i - 1];
    }
}

/* Gives the slice its offset in a store. An empty one loses its region. */
static int divert(struct trl_commit *commit, const struct trl_wire_shard *shard,
                  struct trl_slice *slice)
{
    struct move move = {.to = slice->region, .block = {slice->offset, 0, slice->size}};
    const uint64_t *strides = slice->flags & TRL_SLICE_BYTES ? NULL : slice->strides;
    struct trl_box box;
    int status = slice->flags & TRL_SLICE_BYTES
                     ? TRL_OK
                     : trl_box_from(shard, slice->start, slice->extent, &box, &move.block.size);
    if (status || !move.block.size) {
        slice->region = NULL;
        return status;
    }
    status = find_store(commit, move.to->device, &move.store);
    if (status)
        return status;
    slice->offset = commit->stores[move.store].size;
    slice->strides = NULL;
    return strides ? add_rows(commit, move, &box, trl_grid_ndim(shard), strides)
                   : add_move(commit, move);
}

/* On the host, if the device has no room. */
static int allocate(trl_node *node, struct store *store)
{
    char device[32];
    trl_device_text(store->device, device, sizeof(device));
    int status = trl_region_alloc(node, store->size, &TRL_INIT(trl_region_opts, .device = device),
                                  &store->region);
    if (status == TRL_ENOMEM && store->device.kind != TRL_MEM_HOST)
        status = trl_region_alloc(node, store->size, NULL, &store->region);
    if (status != TRL_ENOMEM)
        return status;
    return trl_fail(TRL_ENOMEM,
                    "a second copy of the model needs %" PRIu64 " bytes; make room, or give "
                    "TRL_PULL_IN_PLACE, with which a failure may leave the model half new",
                    store->size);
}

static int lay_out(struct trl_commit *commit, const struct trl_catalog *catalog,
                   const struct trl_slice *given, size_t count, struct trl_slice *slices)
{
    int status = TRL_OK;
    for (size_t i = 0; !status && i < count; i++) {
        status = trl_array_import(&slices[i], sizeof(*slices), given, i, "trl_slice");
        slices[i].struct_size = sizeof(*slices);
        if (!status)
            status = divert(commit, catalog->weights[slices[i].weight].shard, &slices[i]);
    }
    for (size_t i = 0; !status && i < commit->store_count; i++)
        status = allocate(commit->node, &commit->stores[i]);
    for (size_t i = 0, store; !status && i < count; i++)
        if (slices[i].region && !(status = find_store(commit, slices[i].region->device, &store)))
            slices[i].region = commit->stores[store].region;
    return status;
}

int trl_commit_make(struct trl_reading *reading, const struct trl_slice *given, size_t count,
                    struct trl_slice *diverted)
{
    trl_node *node = reading->pull->models->service.node;
    struct trl_commit *commit = malloc(sizeof(*commit));
    int status =
        commit ? trl_regions_hold(node, reading->schedule.regions, true) : trl_fail_memory();
    if (status) {
        free(commit);
        return status;
    }
    *commit = (struct trl_commit){.node = node,
                                  .destinations = reading->schedule.regions,
                                  .shared = reading->flags & TRL_PULL_SHARE};
    trl_list_init(&commit->entry);
    reading->schedule.regions = (struct trl_regions){0};
    reading->commit = commit;
    return lay_out(commit, reading->pull->catalog, given, count, diverted);
}

void trl_commit_free(struct trl_commit *commit)
{
    if (!commit)
        return;
    trl_list_remove(&commit->entry);
    trl_regions_drop(commit->node, commit->destinations);
    for (size_t i = 0; i < commit->store_count; i++)
        trl_region_release(commit->stores[i].region);
    free(commit->destinations.at);
    free(commit->stores);
    free(commit->moves);
    free(commit);
}

void trl_commit_add(struct trl_pull *pull, struct trl_commit *commit)
{
    trl_list_append(&pull->commits, &commit->entry);
    pull->uncommitted = true;
}

void trl_commits_free(struct trl_list *commits)
{
    trl_list_each (commit, commits, struct trl_commit, entry)
        trl_commit_free(commit);
}

/* The caller may have released a destination since the read. */
static int check(const struct trl_commit *commit)
{
    struct trl_core *core = &commit->node->core;
    trl_lock(commit->node);
    int status = trl_core_check(core);
    for (size_t i = 0; !status && i < commit->destinations.count; i++)
        status = trl_region_check(commit->destinations.at[i], &core->memory, true);
    return trl_leave(commit->node, status);
}

static int copy(const struct trl_commit *commit)
{
    struct trl_block blocks[BATCH];
    const struct move *move = commit->moves, *end = move + commit->move_count;
    int status = TRL_OK;
    trl_lock(commit->node);
    while (!status && move < end) {
        const struct move *first = move;
        uint32_t count = 0;
        for (; move < end && move->to == first->to && count < BATCH; move++)
            blocks[count++] = move->block;
        status = trl_node_copy_between(commit->node, first->to, commit->stores[first->store].region,
                                       blocks, count);
    }
    return trl_leave(commit->node, status);
}

int trl_commits_run(struct trl_job *job)
{
    struct trl_list *commits = &trl_container(job, struct trl_pull, commit)->commits;
    int status;
    trl_list_each (commit, commits, struct trl_commit, entry)
        if (!commit->done && (status = check(commit)))
            return status;
    trl_list_each (commit, commits, struct trl_commit, entry) {
        if (!commit->done && (status = copy(commit)))
            return trl_fail(status, "%s; the destinations are partly overwritten",
                            TRL_ERROR_OF(status).message);
        commit->done = true;
        if (!commit->shared) /* else other pullers may still read it */
            trl_commit_free(commit);
    }
    return TRL_OK;
}
