/* SPDX-License-Identifier: Apache-2.0 */
/* Which way a fragment's bytes take: who moves them, whether they are staged, and why. */
#include "rma/frag.h"

/* Staged transfers are cut finer, so that their copies and their work overlap. */
#define STAGE_OVERLAP 4
#define CUT_ALIGN 128
/* process_vm_readv pins each run of the source apart, which takes as long as copying this much.
 * But all of a rail's workers can do that, while only one core packs. */
#define PIN_COST (8 * TRL_KIB)
/* Fewer runs would not pay for the buffer, or for waking the owner to serve a read. */
#define PACK_RUNS_MIN 32
#define PACK_RUNS_TO_WAKE 256
#define PACK_SIZE (256 * TRL_KIB)

/* Such a rail reads, and only between memory of one kind. */
static bool only_pulls(const struct trl_path *path)
{
    return trl_path_has(path, TRL_RAIL_PULL_ONLY);
}

/* Whether the side that reads must do so into a bounce buffer. */
static bool reader_stages(const struct trl_view *to, const struct trl_path *path,
                          unsigned from_kind)
{
    return !trl_view_is_direct(to, path) || (only_pulls(path) && trl_view_kind(to) != from_kind);
}

/* Whether a source must be staged for its kind alone. A reader's bounce buffer is host memory. */
static bool source_stages(const struct trl_path *path, unsigned from_kind, unsigned to_kind)
{
    return only_pulls(path) && from_kind != TRL_MEM_HOST && from_kind != to_kind;
}

bool trl_route_writes_by_key(const struct trl_path *path)
{
    return !only_pulls(path);
}

static bool is_host_to_host(const struct trl_xfer *xfer, const struct trl_path *path)
{
    return only_pulls(path) && xfer->remote_kind == TRL_MEM_HOST &&
           trl_view_is_host(&xfer->op.view);
}

/* Whether the source's owner should gather the blocks, though the other end could read them. */
static bool is_worth_packing(const struct trl_xfer *xfer, const struct trl_path *path)
{
    bool read = xfer->op.type == TRL_OP_READ;
    if (trl_likely(!xfer->plan && !xfer->scattered) || xfer->unpacked ||
        !is_host_to_host(xfer, path) ||
        !(read ? xfer->rkey->keys[path->index].packs : trl_view_gains_by_packing(&xfer->op.view)))
        return false;
    uint64_t runs = xfer->plan ? xfer->plan->runs[!read] : 1;
    if (read && xfer->scattered)
        runs = trl_max(runs, xfer->op.size / trl_scatter_mean_size(xfer->rkey->map));
    uint64_t workers = trl_max(trl_path_pace(path, false)->concurrency, 2);
    bool wakes = read && !trl_rma_path(path)->in_flight;
    return runs >= (wakes ? PACK_RUNS_TO_WAKE : PACK_RUNS_MIN) &&
           xfer->op.size / runs <= PIN_COST / workers;
}

static unsigned write_route(const struct trl_xfer *xfer, const struct trl_path *path)
{
    const struct trl_view *from = &xfer->op.view;
    bool stage = xfer->stage_source || !trl_view_is_direct(from, path) ||
                 source_stages(path, trl_view_kind(from), xfer->remote_kind) ||
                 is_worth_packing(xfer, path);
    /* An owner tells a peer that may not read only the sum of bytes that it has just pulled. */
    bool pull = only_pulls(path) || xfer->rkey->keys[path->index].staged ||
                trl_xfer_is_leased(xfer, path) || (trl_xfer_is_checked(xfer) && !xfer->may_read);
    return (stage ? TRL_STEP_BOUNCE | TRL_STEP_GATHER : 0) | (pull ? TRL_STEP_PULL : TRL_STEP_POST);
}

static unsigned read_route(const struct trl_xfer *xfer, const struct trl_path *path)
{
    const struct trl_view *to = &xfer->op.view;
    bool remote = xfer->rkey->keys[path->index].staged || is_worth_packing(xfer, path) ||
                  source_stages(path, xfer->remote_kind,
                                trl_view_is_direct(to, path) ? trl_view_kind(to) : TRL_MEM_HOST);
    bool local = reader_stages(to, path, remote ? TRL_MEM_HOST : xfer->remote_kind);
    return (local ? TRL_STEP_BOUNCE | TRL_STEP_SCATTER : 0) | (remote ? TRL_STEP_STAGE : 0) |
           TRL_STEP_POST;
}

TRL_HOT unsigned trl_route_choose(const struct trl_xfer *xfer, const struct trl_path *path)
{
    unsigned route =
        xfer->op.type == TRL_OP_READ ? read_route(xfer, path) : write_route(xfer, path);
    if (route & (TRL_STEP_GATHER | TRL_STEP_STAGE) && !xfer->unpacked &&
        is_host_to_host(xfer, path))
        route |= TRL_ROUTE_PACKED;
    return trl_unlikely(trl_xfer_is_checked(xfer)) ? route | TRL_STEP_DIGEST | TRL_STEP_CHECK
                                                   : route;
}

/* Fragments stay large enough to be measured, even when cut at a block's end. */
static uint64_t bytes_in_time(const struct trl_xfer *xfer, const struct trl_path *path)
{
    uint64_t bytes = trl_path_bytes_in(path, TRL_DRAIN_MAX / 4);
    return trl_max(trl_round_up(bytes, CUT_ALIGN), (xfer->plan ? 2 : 1) * TRL_RATE_MIN);
}

void trl_route_limits(const struct trl_xfer *xfer, const struct trl_path *path, unsigned route,
                      uint64_t *bytes, uint32_t *blocks)
{
    const struct trl_conn *conn = path->conn;
    const struct trl_view *view = &xfer->op.view;
    /* A peer that pulls chooses for itself whether it stages. */
    bool peer_may_stage =
        route & TRL_STEP_PULL && (!only_pulls(path) || xfer->remote_kind != trl_view_kind(view));
    bool staged = route & (TRL_STEP_BOUNCE | TRL_STEP_STAGE) || peer_may_stage;
    const struct trl_rail_pace *pace = trl_path_pace(path, !staged && !trl_view_is_host(view));
    /* Ready sends come in streams, which keep a NIC's queue pairs busy without being cut for
     * them. */
    bool streams = xfer->op.flags & TRL_OP_READY && !trl_path_has(path, TRL_RAIL_SOFT);
    uint64_t each = staged ? STAGE_OVERLAP : streams ? 1 : pace->concurrency;
    uint64_t shares = (uint64_t)__builtin_popcountll(conn->active) * each;
    uint64_t limit = pace->frag_min, most = trl_min(pace->blocks, TRL_REMOTE_BLOCKS_MAX);
    if (xfer->total > limit) {
        /* The window holds two fragments for each that moves at a time, so that none runs dry. */
        uint64_t share = trl_min(xfer->total / shares + 1, pace->window / pace->concurrency / 2);
        limit = trl_max(trl_round_up(share, CUT_ALIGN), limit);
    }
    if (trl_path_is_paced(path))
        limit = trl_min(limit, trl_max(pace->frag_min, bytes_in_time(xfer, path)));
    limit = trl_min(limit, trl_xfer_lease_window(xfer, path) / 4 / CUT_ALIGN * CUT_ALIGN);
    limit = trl_min(limit, staged ? trl_min(pace->frag_max, conn->stage_size) : pace->frag_max);
    if (route & TRL_ROUTE_PACKED)
        limit = trl_min(limit, PACK_SIZE);
    if (peer_may_stage && !only_pulls(path) && xfer->remote_kind != TRL_MEM_HOST) {
        limit = trl_min(limit, trl_path_pace(path, true)->frag_max);
        most = trl_min(most, trl_path_pace(path, true)->blocks);
    }
    *bytes = limit;
    *blocks = (uint32_t)most;
}

int trl_route_serve(struct trl_frag *frag, const struct trl_wire_remote *request)
{
    const struct trl_path *path = frag->path;
    bool stage = reader_stages(&frag->view, path, request->kind) ||
                 (request->lease && !trl_path_has(path, TRL_RAIL_LEASES));
    if (request->head.type == TRL_RECORD_CHECK)
        frag->route = TRL_STEP_DIGEST;
    else if (request->head.type == TRL_RECORD_STAGE)
        frag->route = TRL_STEP_BOUNCE | TRL_STEP_GATHER | TRL_STEP_HOLD |
                      (request->head.flags & TRL_WIRE_PACK ? TRL_ROUTE_PACKED : 0);
    else if (stage && source_stages(path, request->kind, TRL_MEM_HOST))
        return trl_fail(TRL_ENOTSUP, "the destination cannot map device memory");
    else
        frag->route = TRL_STEP_POST | (stage ? TRL_STEP_BOUNCE | TRL_STEP_SCATTER : 0) |
                      (request->head.flags & TRL_WIRE_CHECKSUM ? TRL_STEP_DIGEST : 0);

    stage = frag->route & TRL_STEP_BOUNCE;
    const struct trl_rail_pace *pace =
        trl_path_pace(path, !stage && !trl_view_is_host(&frag->view));
    if (stage && frag->bytes > path->conn->stage_size)
        return trl_fail(TRL_ENOTSUP, "the fragment is larger than a bounce buffer");
    if (frag->route & TRL_STEP_POST && (frag->bytes > pace->frag_max || frag->count > pace->blocks))
        return trl_fail(TRL_ENOTSUP, "the fragment is larger than the rail takes");
    return TRL_OK;
}

bool trl_route_fall_back(struct trl_frag *frag, int status)
{
    struct trl_xfer *xfer = frag->xfer;
    /* Packing only adds speed, so the want of a buffer must not fail the op. */
    if (frag->route & TRL_ROUTE_PACKED &&
        trl_frag_step(frag) & (TRL_STEP_BOUNCE | TRL_STEP_STAGE) &&
        (status == TRL_ELIMIT || status == TRL_ENOMEM || status == TRL_ESYSTEM)) {
        xfer->unpacked = true;
        return true;
    }
    if (status != TRL_ENOTSUP)
        return false;
    /* The reader cannot map the source after all. */
    if (xfer->op.type == TRL_OP_READ && !(frag->route & TRL_STEP_STAGE))
        xfer->rkey->keys[frag->path->index].staged = true;
    else if (xfer->op.type != TRL_OP_READ && !(frag->route & TRL_STEP_BOUNCE))
        xfer->stage_source = true;
    else
        return false;
    return true;
}

static bool reaches_a_nic(const struct trl_view *view, const struct trl_memory *memory)
{
    for (unsigned i = 0; i < memory->domain_count; i++)
        if (memory->domains[i].pins && view->arena->direct & trl_bit(i))
            return true;
    return false;
}

void trl_route_pulled(const struct trl_frag *frag, int status)
{
    struct trl_peer *peer = frag->peer;
    if (frag->bounce || !(frag->xfer || frag->grant) || trl_view_is_host(&frag->view))
        return;
    peer->rma->has_mapped |= !status;
    if (status != TRL_ENOTSUP || peer->rma->has_mapped || peer->conn.prefers_nics ||
        !reaches_a_nic(&frag->view, &peer->core->memory))
        return;
    trl_stream_put(&peer->conn, TRL_RECORD_PREFER_NICS, 0, sizeof(struct trl_wire_prefer_nics));
    trl_paths_prefer_nics(&peer->conn);
}

void trl_on_prefer_nics(struct trl_peer *peer, const struct trl_wire_prefer_nics *record)
{
    (void)record;
    trl_paths_prefer_nics(&peer->conn);
}

const char *trl_route_reason(const struct trl_view *view, const struct trl_path *path, bool reading,
                             unsigned remote_kind)
{
    const struct trl_rail_ops *ops = trl_path_ops(path);
    if (trl_path_caps(path)->kinds == 1U << TRL_MEM_HOST)
        return "the rail reaches only host memory, so GPU memory passes through a pinned buffer";
    if (path->slot->far)
        return path->slot->reason;
    if (!trl_view_is_direct(view, path))
        return view->arena->mem.size ? view->arena->reason
                                     : "the memory is not registered; give the op a region";
    if (!only_pulls(path))
        return "the rail cannot reach the peer's memory, and trl_region_describe there says why; "
               "or a fenced write crosses a libfabric provider";
    if (remote_kind != TRL_MEM_KINDS && remote_kind != trl_view_kind(view))
        return "the rail moves bytes between host and GPU memory through a pinned buffer";
    const char *obstacle = path->link && ops->obstacle
                               ? ops->obstacle(path->link, reading, trl_view_kind(view))
                               : NULL;
    if (obstacle)
        return obstacle;
    if (remote_kind == TRL_MEM_HOST)
        return "small blocks of plain memory move fastest when packed; pool memory needs no "
               "packing";
    return "the source's memory is of another kind, or could not be mapped";
}
