/* SPDX-License-Identifier: Apache-2.0 */
/* Fetches the manifests of a version that the ranks have agreed on, and has them merged. */
#include "services/model/puller.h"

#define MANIFESTS_MAX (4 * TRL_GIB)

bool trl_manifest_take(struct trl_rank *rank, const struct trl_reader *frame)
{
    size_t size = trl_reader_left(frame);
    if (!rank->fetching ||
        size != trl_min(rank->offer.manifest_size - rank->manifest.size, TRL_MANIFEST_CHUNK))
        return false;
    memcpy((char *)rank->manifest.data + rank->manifest.size, frame->at, size);
    rank->manifest.size += size;
    rank->fetching = rank->manifest.size < rank->offer.manifest_size;
    if (rank->fetching)
        trl_talk_send(&rank->talk, TRL_MODEL_FETCH, NULL, 0);
    return true;
}

static int run_merge(struct trl_job *job)
{
    struct trl_catalog *catalog = trl_container(job, struct trl_pull, merge)->merging;
    for (size_t i = 0; i < catalog->rank_count; i++)
        if (trl_manifest_id(catalog->ranks[i].manifest) != catalog->ranks[i].id)
            return trl_fail(TRL_EPROTO, "rank %zu sent another manifest than it offered", i);
    int status = trl_catalog_merge(catalog);
    /* The table is made once every shard has proved to be well formed. */
    if (status && status != TRL_ENOMEM && !catalog->table)
        return trl_fail(TRL_EPROTO, "a rank's manifest is malformed: %s", trl_last_error());
    return status;
}

int trl_manifests_learn(struct trl_pull *pull)
{
    uint64_t total = 0;
    bool complete = true;
    for (size_t i = 0; i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        if ((total += rank->offer.manifest_size) > MANIFESTS_MAX)
            return trl_fail(TRL_ELIMIT, "the ranks' manifests take over 4 GiB; pull from fewer");
        if (!rank->manifest.data) {
            if (!(rank->manifest.data = malloc(rank->offer.manifest_size + 1)))
                return trl_fail_memory();
            rank->talk.heard = trl_now();
            if ((rank->fetching = rank->offer.manifest_size))
                trl_talk_send(&rank->talk, TRL_MODEL_FETCH, NULL, 0);
        }
        complete &= !rank->fetching;
    }
    if (!complete)
        return TRL_OK;
    if (!(pull->merging = trl_catalog_new(pull->rank_count)))
        return trl_fail_memory();
    for (size_t i = 0; i < pull->rank_count; i++) {
        struct trl_rank *rank = &pull->ranks[i];
        pull->merging->ranks[i] =
            (struct trl_catalog_rank){.id = rank->offer.manifest_id, .manifest = rank->manifest};
        rank->manifest = (struct trl_bytes){0};
    }
    pull->merge.run = run_merge;
    int status = trl_job_start(pull->models, &pull->merge);
    if (status)
        trl_catalog_free(pull->merging);
    return status;
}
