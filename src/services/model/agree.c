/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Whether ranks that offer one version number make one model. They must be in one run. And a shard
 * that was published as if it were the whole looks like a replica, so before a pull opens, the
 * ranks digest each whole weight that several of them have.
 */
#include <inttypes.h>
#include <stdio.h>

#include "services/model/puller.h"

static bool disagree(struct trl_pull *pull, const struct trl_rank *one,
                     const struct trl_rank *other, const char *fault)
{
    snprintf(pull->reason, TRL_ERROR_MAX,
             "version %" PRIu64 " may be of two runs, since ranks %td and %td %s; restart or roll "
             "back all ranks together, or if they are one run have each publish with one new `job`",
             one->offer.version, one - pull->ranks, other - pull->ranks, fault);
    return false;
}

/* Past the versions that were published before a rollback, no old one is left to mistake. So ranks
 * whose counts differ for good, as when one restarts and the others go back, agree again there. */
bool trl_ranks_are_one_run(struct trl_pull *pull)
{
    const struct trl_rank *named = NULL, *least = pull->ranks;
    const struct trl_rank *end = pull->ranks + pull->rank_count;
    for (const struct trl_rank *rank = pull->ranks; rank < end; rank++) {
        if (named && rank->offer.job && rank->offer.job != named->offer.job)
            return disagree(pull, named, rank, "are of different jobs");
        named = rank->offer.job ? rank : named;
        least = rank->offer.rollbacks < least->offer.rollbacks ? rank : least;
    }
    for (const struct trl_rank *rank = pull->ranks; rank < end; rank++)
        if (rank->offer.repeats && rank->offer.rollbacks != least->offer.rollbacks)
            return disagree(pull, least, rank, "have not both gone back");
    return true;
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
    if (held->replica_count > TRL_STREAM_RUNS_MAX)
        return trl_fail(TRL_ELIMIT, "the ranks have over %u whole weights in common; name fewer",
                        TRL_STREAM_RUNS_MAX);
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

static uint64_t digest_of(const struct trl_pull *pull, const struct trl_holding *holding)
{
    return pull->ranks[holding->rank].replicas.digests[holding->replica - 1];
}

static int compare(struct trl_pull *pull, const struct trl_catalog *catalog)
{
    for (size_t i = 0; i < catalog->weight_count; i++) {
        const struct trl_holding *at = catalog->holdings + catalog->weights[i].first, *first = NULL;
        for (const struct trl_holding *end = at + catalog->weights[i].count; at < end; at++) {
            first = first || !at->replica ? first : at;
            if (!at->replica || digest_of(pull, at) == digest_of(pull, first))
                continue;
            if (!pull->rivals &&
                !(pull->rivals = calloc(catalog->weight_count, sizeof(*pull->rivals))))
                return trl_fail_memory();
            pull->rivals[i] = (struct trl_rivals){true, {first->rank, at->rank}};
            break;
        }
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
    for (size_t i = 0; pull->rivals && i < count; i++) {
        struct trl_slice slice;
        int status = trl_array_import(&slice, sizeof(slice), slices, i, "trl_slice");
        if (status)
            return status;
        if (slice.weight < pull->catalog->weight_count && pull->rivals[slice.weight].differ)
            return trl_fail(TRL_EINVAL,
                            "ranks %u and %u both publish the whole of '%s', with different bytes; "
                            "publish a shard as a Slice with its place in the whole, and a value "
                            "of each rank's own from only one of them",
                            pull->rivals[slice.weight].ranks[0],
                            pull->rivals[slice.weight].ranks[1],
                            trl_shard_quote(pull->catalog->weights[slice.weight].shard));
    }
    return TRL_OK;
}
