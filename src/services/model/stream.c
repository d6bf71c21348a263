/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's part in sharing and resuming. Pullers that want the same bytes are members of one
 * stream. The rank digests it once, in order, and introduces each sharer to those before it. */
#include "base/hash.h"
#include "services/model/publisher.h"

#define STREAM_MAX (16 * TRL_KIB * TRL_GIB)
#define MEMORY_MAX TRL_GIB /* for all streams' runs and digests */
/* One job digests this much, so that checks and other streams have their turns. */
#define BYTES_PER_JOB (2 * TRL_MIB)
#define DIGESTS_PER_FRAME TRL_MIB

struct stream {
    struct trl_list entry;
    struct trl_version *version;
    struct trl_runs runs;
    uint64_t hash, memory;
    struct trl_list members; /* in the order of their arrival */
    struct trl_job job;
    uint64_t *digests;
    uint64_t pieces, told;
    uint64_t made; /* the job's own, while it is busy */
    int64_t told_at;
};

struct member {
    struct trl_talk talk;
    struct trl_list entry, hold_entry;
    const struct trl_hold *hold;
    struct stream *stream;
    struct trl_wire_sharer sharer;
};

static void free_if_idle(struct stream *stream)
{
    if (stream->job.busy || !trl_list_empty(&stream->members))
        return;
    stream->version->name->models->stream_bytes -= stream->memory;
    trl_list_remove(&stream->entry);
    free(stream->runs.at);
    free(stream->digests);
    free(stream);
}

static void drop_member(struct member *member, struct trl_error error)
{
    trl_talk_leave(&member->talk, error);
    trl_list_remove(&member->entry);
    trl_list_remove(&member->hold_entry);
    free(member);
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct member *member = trl_container(talk, struct member, talk);
    struct stream *stream = member->stream;
    drop_member(member, error);
    free_if_idle(stream);
}

void trl_members_end(struct trl_hold *hold, struct trl_error error)
{
    trl_list_each (member, &hold->members, struct member, hold_entry)
        on_ended(&member->talk, error);
}

static void tell(struct member *member, uint64_t first, uint64_t end)
{
    for (uint64_t at = first; at < end; at += DIGESTS_PER_FRAME)
        trl_talk_say(&member->talk, TRL_MODEL_DIGESTS,
                     {member->stream->digests + at,
                      trl_min(end - at, DIGESTS_PER_FRAME) * sizeof(uint64_t)});
}

static int digest_more(struct trl_job *job)
{
    struct stream *stream = trl_container(job, struct stream, job);
    uint64_t until = trl_piece_span(&stream->runs, stream->made).begin + BYTES_PER_JOB;
    int status;
    do
        status = trl_piece_digest(&stream->runs, stream->made, stream->version->regions.at, true,
                                  &stream->digests[stream->made]);
    while (!status && ++stream->made < stream->pieces &&
           trl_piece_span(&stream->runs, stream->made).end <= until);
    return status;
}

static int start_job(struct stream *stream)
{
    int status = trl_job_start(stream->version->name->models, &stream->job);
    stream->version->jobs += !status;
    return status;
}

static void on_digested(struct trl_job *job, struct trl_error error)
{
    struct stream *stream = trl_container(job, struct stream, job);
    struct trl_name *name = stream->version->name;
    int64_t now = trl_now();
    stream->version->jobs--;
    /* Frames grow with the lead that the digests have, so each member gets few. */
    if (stream->made == stream->pieces || stream->made - stream->told > stream->told / 16 ||
        now - stream->told_at > TRL_BEAT) {
        trl_list_each (member, &stream->members, struct member, entry)
            tell(member, stream->told, stream->made);
        stream->told = stream->made;
        stream->told_at = now;
    }
    bool more = stream->made < stream->pieces && !trl_list_empty(&stream->members);
    int status = error.status ? trl_error_raise(error) : more ? start_job(stream) : TRL_OK;
    struct trl_error failure = TRL_ERROR_OF(status);
    if (status)
        trl_list_each (member, &stream->members, struct member, entry)
            drop_member(member, failure);
    free_if_idle(stream);
    trl_name_settle(name);
}

static bool is_lent(const struct trl_manifest *manifest, const struct trl_wire_run *run)
{
    uint64_t reach;
    return run->size && run->count && run->place.region < manifest->region_count &&
           !__builtin_mul_overflow(run->count - 1, run->place.stride, &reach) &&
           !__builtin_add_overflow(reach, run->size, &reach) &&
           trl_within(run->place.offset, reach, manifest->ends[run->place.region]);
}

static int read_runs(const struct trl_manifest *manifest, struct trl_reader frame, bool by_run,
                     struct trl_runs *runs)
{
    *runs = (struct trl_runs){.count = trl_reader_left(&frame) / sizeof(struct trl_wire_run),
                              .by_run = by_run};
    if (!runs->count || runs->count > TRL_STREAM_RUNS_MAX)
        return trl_fail(TRL_EPROTO, "a stream has no runs, or too many");
    if (!(runs->at = calloc(runs->count, sizeof(*runs->at))))
        return trl_fail_memory();
    struct trl_wire_run run;
    uint64_t rows = 0, bytes;
    for (size_t i = 0; trl_read_into(&frame, &run, sizeof(run)); i++) {
        if (!is_lent(manifest, &run))
            return trl_fail(TRL_ERANGE, "a stream leaves the version's memory");
        /* One piece of rows that overlap could keep the service's thread for hours. */
        if (by_run && run.count > 1 && run.place.stride < run.size)
            return trl_fail(TRL_EPROTO, "a run that is one piece has rows that overlap");
        if (!trl_within(rows, run.count, TRL_BLOCKS_MAX) ||
            __builtin_mul_overflow(run.size, run.count, &bytes) ||
            !trl_within(runs->bytes, bytes, STREAM_MAX))
            return trl_fail(TRL_ELIMIT, "a read takes at most 16 TiB of a rank; read in parts");
        runs->at[i] = (struct trl_run){
            .from = run.place, .size = run.size, .count = run.count, .begin = runs->bytes};
        rows += run.count;
        runs->bytes += bytes;
    }
    return TRL_OK;
}

/* Takes the runs, if it succeeds. */
static int new_stream(struct trl_version *version, struct trl_runs runs, uint64_t hash,
                      struct stream **out)
{
    struct trl_models *models = version->name->models;
    uint64_t pieces = trl_piece_count(&runs);
    uint64_t memory = runs.count * sizeof(*runs.at) + pieces * sizeof(uint64_t);
    if (models->stream_bytes + memory > MEMORY_MAX)
        return trl_fail(TRL_EOVERLOADED,
                        "it keeps 1 GiB of digests for other pulls; try again later");
    struct stream *stream = malloc(sizeof(*stream));
    if (!stream)
        return trl_fail_memory();
    *stream = (struct stream){.version = version,
                              .runs = runs,
                              .hash = hash,
                              .memory = memory,
                              .job = {.run = digest_more, .done = on_digested},
                              .digests = malloc(pieces * sizeof(uint64_t)),
                              .pieces = pieces};
    trl_list_init(&stream->members);
    int status = stream->digests ? start_job(stream) : trl_fail_memory();
    if (status) {
        free(stream->digests);
        free(stream);
        return status;
    }
    models->stream_bytes += memory;
    trl_list_append(&version->streams, &stream->entry);
    *out = stream;
    return TRL_OK;
}

static int get_stream(struct trl_version *version, struct trl_reader frame, bool by_run,
                      struct stream **out)
{
    struct trl_runs runs;
    uint64_t hash = trl_hash(frame.at, trl_reader_left(&frame), version->run);
    int status = read_runs(version->manifest, frame, by_run, &runs);
    *out = NULL;
    trl_list_each (stream, &version->streams, struct stream, entry)
        if (!status && stream->hash == hash && stream->runs.count == runs.count &&
            stream->runs.by_run == by_run &&
            !memcmp(stream->runs.at, runs.at, runs.count * sizeof(*runs.at)))
            *out = stream;
    if (!status && !*out && !(status = new_stream(version, runs, hash, out)))
        return TRL_OK;
    free(runs.at);
    return status;
}

/* Sharers whose leases have run out would only cost the newcomer time. */
static void introduce(struct member *member)
{
    struct trl_wire_sharer leaders[TRL_LEADERS_MAX];
    const struct trl_list *head = &member->stream->members;
    int64_t now = trl_now();
    size_t count = 0;
    for (struct trl_list *at = head->prev; at != head && count < TRL_LEADERS_MAX; at = at->prev) {
        const struct member *other = trl_container(at, struct member, entry);
        if (*other->sharer.address && now < other->hold->expires)
            leaders[count++] = other->sharer;
    }
    trl_talk_say(&member->talk, TRL_MODEL_LEADERS, {leaders, count * sizeof(leaders[0])});
}

static int join(struct trl_session *session, uint64_t id, const struct trl_wire_join *request,
                struct trl_reader runs)
{
    struct trl_hold *hold = trl_hold_find(session, request->hold);
    if (!hold)
        return trl_fail(TRL_EREVOKED, "the version was withdrawn or replaced in mid-pull");
    struct member *member = malloc(sizeof(*member));
    if (!member)
        return trl_fail_memory();
    *member = (struct member){.talk.ended = on_ended, .hold = hold, .sharer = request->sharer};
    int status = trl_talk_accept(&member->talk, session, id);
    if (!status)
        status = get_stream(hold->version, runs, request->flags & TRL_JOIN_BY_RUN, &member->stream);
    if (status) {
        trl_exchange_remove(&member->talk.exchange);
        free(member);
        return status;
    }
    hold->expires = member->talk.heard + TRL_LEASE;
    if (*member->sharer.address)
        introduce(member);
    tell(member, 0, member->stream->told);
    trl_list_append(&member->stream->members, &member->entry);
    trl_list_append(&hold->members, &member->hold_entry);
    return TRL_OK;
}

bool trl_on_join(struct trl_session *session, uint64_t id, struct trl_reader *frame)
{
    struct trl_wire_join request;
    if (!trl_read_into(frame, &request, sizeof(request)))
        return false;
    int status = join(session, id, &request, *frame);
    if (status)
        trl_frame_send_control(session, TRL_MODEL_END, id, TRL_ERROR_OF(status));
    return true;
}
