/* SPDX-License-Identifier: Apache-2.0 */
/* Cuts a stream into pieces, and digests or reads any span of it. */
#include "base/hash.h"
#include "services/model/models.h"

/* Each puller in a chain is a piece behind the one before, so a stream has many. */
#define PIECES_WANTED 512
#define PIECE_MIN (256 * TRL_KIB)
#define PIECE_MAX (4 * TRL_MIB)
#define DIGEST_ROWS 2048

static uint64_t piece_size(const struct trl_runs *stream)
{
    uint64_t size = PIECE_MIN;
    while (size < PIECE_MAX && size < stream->bytes / PIECES_WANTED)
        size *= 2;
    return size;
}

uint64_t trl_piece_count(const struct trl_runs *stream)
{
    if (stream->by_run)
        return stream->count;
    return (stream->bytes + piece_size(stream) - 1) / piece_size(stream);
}

struct trl_stretch trl_piece_span(const struct trl_runs *stream, uint64_t piece)
{
    if (stream->by_run) {
        const struct trl_run *run = &stream->at[piece];
        return (struct trl_stretch){run->begin, run->begin + run->size * run->count};
    }
    uint64_t size = piece_size(stream);
    return (struct trl_stretch){piece * size, trl_min((piece + 1) * size, stream->bytes)};
}

struct walk {
    const struct trl_run *run;
    struct trl_stretch left;
};

static struct walk walk_from(const struct trl_runs *stream, struct trl_stretch span)
{
    size_t low = 0;
    for (size_t high = stream->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(stream->at[middle].begin <= span.begin ? &low : &high) = middle;
    }
    return (struct walk){stream->at + low, span};
}

/* The next whole rows, or the next part of one. */
static bool walk_on(struct walk *walk, struct trl_run *part)
{
    const struct trl_run *run = walk->run;
    uint64_t left = walk->left.end - walk->left.begin;
    if (!left)
        return false;
    uint64_t done = walk->left.begin - run->begin, row = done / run->size, skip = done % run->size;
    *part = *run;
    part->from.offset += row * run->from.stride + skip;
    part->to.offset += row * run->to.stride + skip;
    part->size = trl_min(run->size - skip, left);
    part->count = part->size < run->size ? 1 : trl_min(run->count - row, left / run->size);
    walk->left.begin += part->size * part->count;
    walk->run += walk->left.begin == run->begin + run->size * run->count;
    return true;
}

/* A checksum depends on how the bytes are cut into blocks, and rows are the same on every host. */
int trl_piece_digest(const struct trl_runs *stream, uint64_t piece, trl_region *const *regions,
                     bool at_source, uint64_t *digest)
{
    struct trl_block blocks[DIGEST_ROWS];
    struct walk walk = walk_from(stream, trl_piece_span(stream, piece));
    *digest = stream->by_run ? 0 : piece;
    for (struct trl_run part; walk_on(&walk, &part);) {
        struct trl_wire_place place = at_source ? part.from : part.to;
        for (uint64_t row = 0, sum; row < part.count;) {
            size_t count = 0;
            for (; count < DIGEST_ROWS && row < part.count; row++)
                blocks[count++] =
                    (struct trl_block){place.offset + row * place.stride, 0, part.size};
            int status = trl_region_checksum(regions[place.region], blocks, count, &sum);
            if (status)
                return status;
            *digest = trl_hash(&sum, sizeof(sum), *digest);
        }
    }
    return TRL_OK;
}

/* The transfers of the next op, and the blocks of the last of them. */
struct draft {
    struct trl_ends route;
    struct trl_op_set *set;
    struct trl_transfer *transfers;
    struct trl_strided_block *blocks;
    size_t transfer_count, transfer_capacity, block_count, block_capacity;
};

static void drop_transfers(struct draft *draft)
{
    while (draft->transfer_count)
        trl_plan_release(draft->transfers[--draft->transfer_count].plan);
}

static int post(struct draft *draft)
{
    struct trl_op_set *set = draft->set;
    struct trl_op_opts opts;
    int status = trl_ops_prepare(set, draft->route.op_flags, &opts);
    if (!status)
        status = trl_read_many(draft->route.peer, draft->transfers, draft->transfer_count, NULL, 0,
                               &opts, &set->ops[set->count]);
    drop_transfers(draft);
    return trl_ops_posted(set, status);
}

static int end_transfer(struct draft *draft, const struct trl_run *last)
{
    trl_plan *plan;
    int status = trl_array_grow(&draft->transfers, draft->transfer_count, &draft->transfer_capacity,
                                sizeof(*draft->transfers));
    if (!status)
        status = trl_plan_create_strided(draft->blocks, draft->block_count, &plan);
    if (status)
        return status;
    draft->block_count = 0;
    draft->transfers[draft->transfer_count++] =
        TRL_INIT(trl_transfer, .region = draft->route.regions[last->to.region], .plan = plan,
                 .ticket = &draft->route.tickets[last->from.region],
                 .ticket_size = sizeof(struct trl_ticket));
    return draft->transfer_count == TRL_TRANSFERS_MAX ? post(draft) : TRL_OK;
}

int trl_runs_post(const struct trl_runs *stream, struct trl_stretch span, struct trl_ends route,
                  struct trl_op_set *set)
{
    struct draft draft = {.route = route, .set = set};
    struct walk walk = walk_from(stream, span);
    int status = TRL_OK;
    for (struct trl_run part; !status && walk_on(&walk, &part);) {
        status = trl_array_grow(&draft.blocks, draft.block_count, &draft.block_capacity,
                                sizeof(*draft.blocks));
        if (status)
            break;
        draft.blocks[draft.block_count++] =
            (struct trl_strided_block){part.to.offset, part.from.offset, part.size,
                                       part.count,     part.to.stride,   part.from.stride};
        if (walk.left.begin == span.end || walk.run->to.region != part.to.region ||
            walk.run->from.region != part.from.region)
            status = end_transfer(&draft, &part);
    }
    if (!status && draft.transfer_count)
        status = post(&draft);
    drop_transfers(&draft);
    free(draft.transfers);
    free(draft.blocks);
    return status;
}
