/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Whether ranks that offer one version number make one model. They must be in one run. And where
 * several have the same elements they must have the same bytes, so before a pull opens, each
 * digests its part of those.
 */
#include <inttypes.h>
#include <stdio.h>

#include "services/model/puller.h"

int trl_ranks_check_run(struct trl_pull *pull)
{
    const struct trl_wire_offer *first = &pull->ranks[0].offer;
    for (size_t i = 1; i < pull->rank_count; i++) {
        const struct trl_wire_offer *offer = &pull->ranks[i].offer;
        if (offer->run == first->run) /* the same rank again */
            continue;
        if (!first->job || !offer->job)
            return trl_fail(TRL_EINVAL,
                            "rank %zu publishes with no `job`, so nothing shows that the ranks are "
                            "of one run; have them all publish with the same `job`, and with a new "
                            "one whenever any of them restarts",
                            first->job ? i : 0);
        if (offer->job != first->job) {
            snprintf(pull->reason, TRL_ERROR_MAX,
                     "version %" PRIu64 " may be of two runs, since ranks 0 and %zu are of "
                     "different jobs; restart them together, or have all publish with one `job`",
                     first->version, i);
            return TRL_EAGAIN;
        }
        if (offer->withdrawals != first->withdrawals) {
            snprintf(pull->reason, TRL_ERROR_MAX,
                     "version %" PRIu64 " may be of two runs, since ranks 0 and %zu had withdrawn "
                     "the model %" PRIu64 " and %" PRIu64 " times; withdraw on every rank or on "
                     "none, or have all publish with one new `job`",
                     first->version, i, first->withdrawals, offer->withdrawals);
            return TRL_EAGAIN;
        }
    }
    return TRL_OK;
}

static bool hear(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame)
{
    struct trl_rank *rank = trl_container(talk, struct trl_rank, replicas.talk);
    struct trl_replicas *replicas = &rank->replicas;
    size_t count = trl_reader_left(frame) / sizeof(uint64_t);
    if (kind != TRL_MODEL_DIGESTS || !count || count > replicas->count - replicas->known)
        return false;
    trl_read_into(frame, replicas->digests + replicas->known, count * sizeof(uint64_t));
    replicas->known += count;
    replicas->heard(rank->pull);
    return true;
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct trl_rank *rank = trl_container(talk, struct trl_rank, replicas.talk);
    if (rank->replicas.known < rank->replicas.count)
        rank->talk.ended(&rank->talk, error);
}

void trl_replicas_forget(struct trl_rank *rank)
{
    trl_talk_leave(&rank->replicas.talk, TRL_NO_ERROR);
    free(rank->replicas.digests);
    rank->replicas = (struct trl_replicas){0};
}

/* The exchange stays open with the pull, so that the rank keeps the digests for other pulls. */
static int ask(struct trl_rank *rank, const struct trl_catalog_rank *held,
               void (*heard)(struct trl_pull *pull))
{
    struct trl_replicas *replicas = &rank->replicas;
    *replicas = (struct trl_replicas){.talk = {.hear = hear, .ended = on_ended},
                                      .digests = calloc(held->replica_count, sizeof(uint64_t)),
                                      .count = held->replica_count,
                                      .heard = heard};
    int status = replicas->digests ? trl_talk_begin(&replicas->talk, rank->talk.exchange.session)
                                   : trl_fail_memory();
    struct trl_wire_join head = {.hold = rank->talk.exchange.id, .flags = TRL_JOIN_BY_RUN};
    trl_talk_say(&replicas->talk, TRL_MODEL_JOIN, {&head, sizeof(head)},
                 {held->replicas, held->replica_count * sizeof(*held->replicas)});
    return status;
}

static int compare(struct trl_pull *pull, const struct trl_catalog *catalog)
{
    for (size_t i = 0; i < catalog->overlap_count; i++) {
        const struct trl_overlap *overlap = &catalog->overlaps[i];
        const struct trl_replica *one = &overlap->one, *other = &overlap->other;
        if (pull->ranks[one->rank].replicas.digests[one->index] ==
            pull->ranks[other->rank].replicas.digests[other->index])
            continue;
        if (!pull->conflicts &&
            !(pull->conflicts = calloc(catalog->weight_count, sizeof(*pull->conflicts))))
            return trl_fail_memory();
        pull->conflicts[overlap->weight] = (struct trl_conflict){true, {one->rank, other->rank}};
    }
    return TRL_OK;
}

int trl_replicas_compare(struct trl_pull *pull, const struct trl_catalog *catalog,
                         void (*heard)(struct trl_pull *pull))
{
    bool any = false, waits = false;
    for (size_t i = 0; i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        if (!catalog->ranks[i].replica_count)
            continue;
        int status = rank->replicas.digests ? TRL_OK : ask(rank, &catalog->ranks[i], heard);
        if (status)
            return status;
        any = true;
        waits |= rank->replicas.known < rank->replicas.count;
    }
    return waits ? TRL_EAGAIN : any ? compare(pull, catalog) : TRL_OK;
}

int trl_replicas_check(const struct trl_pull *pull, const struct trl_slice *slices, size_t count)
{
    for (size_t i = 0; pull->conflicts && i < count; i++) {
        struct trl_slice slice;
        int status = trl_array_import(&slice, sizeof(slice), slices, i, "trl_slice");
        if (status)
            return status;
        if (slice.weight < pull->catalog->weight_count && pull->conflicts[slice.weight].differ)
            return trl_fail(TRL_EINVAL,
                            "ranks %u and %u publish the same elements of '%s', with different "
                            "bytes; publish a shard as a Slice with its own place in the whole, "
                            "and a value of each rank's own from only one of them",
                            pull->conflicts[slice.weight].ranks[0],
                            pull->conflicts[slice.weight].ranks[1],
                            trl_shard_quote(pull->catalog->weights[slice.weight].shard));
    }
    return TRL_OK;
}
