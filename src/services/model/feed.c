/* SPDX-License-Identifier: Apache-2.0 */
/* Reads one rank's stream piece by piece, from the rank or from another puller. A piece counts, and
 * is passed on, only once it matches the rank's digest. */
#include <inttypes.h>

#include "services/model/puller.h"

static void fail_with(struct trl_feed *feed, int status)
{
    if (status)
        trl_reading_stop(feed->reading, TRL_ERROR_OF(status));
}

static void after_event(struct trl_feed *feed)
{
    trl_feed_advance(feed);
    trl_pull_settle(feed->reading->pull);
}

static int run_digest(struct trl_job *job)
{
    struct trl_piece *piece = trl_container(job, struct trl_piece, job);
    const struct trl_feed *feed = piece->feed;
    return trl_piece_digest(&feed->runs, piece->index, feed->reading->schedule.regions.at, false,
                            &piece->digest);
}

static void on_digested(struct trl_job *job, struct trl_error error)
{
    struct trl_piece *piece = trl_container(job, struct trl_piece, job);
    piece->state = TRL_PIECE_DIGESTED;
    fail_with(piece->feed, trl_error_raise(error));
    after_event(piece->feed);
}

static int digest(struct trl_piece *piece)
{
    piece->state = TRL_PIECE_DIGESTING;
    return trl_job_start(piece->feed->reading->pull->models, &piece->job);
}

/* The piece is wanted again, and its sender is not asked a second time. */
static void blame_leader(struct trl_piece *piece, const char *why)
{
    struct trl_feed *feed = piece->feed;
    piece->state = TRL_PIECE_WANTED;
    if (piece->leader == feed->leader.tried && trl_talk_is_open(&feed->leader.talk))
        trl_leader_replace(feed, why);
}

static void on_read(struct trl_op_set *set, const struct trl_result *result, struct trl_error error)
{
    struct trl_piece *piece = trl_container(set, struct trl_piece, read);
    struct trl_reading *reading = piece->feed->reading;
    reading->outcome.result.rails |= result->rails;
    reading->outcome.result.flags |= result->flags;
    if (error.status && piece->origin == TRL_FROM_LEADER)
        blame_leader(piece, error.message);
    else if (!reading->stopped)
        fail_with(piece->feed, error.status ? trl_error_raise(error) : digest(piece));
    after_event(piece->feed);
}

/* A rail may finish the pieces in flight all at once, and each puller in a chain then lags by that
 * many. So they are a small part of the stream. */
static bool may_read(const struct trl_feed *feed)
{
    uint64_t reading = 0;
    for (size_t i = 0; i < TRL_WINDOW; i++)
        reading += feed->window[i].state == TRL_PIECE_READING;
    return feed->introduced &&
           (!(feed->reading->flags & TRL_PULL_SHARE) || reading < trl_max(feed->pieces / 128, 2));
}

static int request(struct trl_piece *piece)
{
    struct trl_feed *feed = piece->feed;
    const struct trl_leader *leader = &feed->leader;
    bool led = trl_feed_has_leader(feed);
    if (!may_read(feed) || (led && piece->index >= leader->have))
        return TRL_OK;
    struct trl_ends route = {trl_talk_peer(led ? &leader->talk : &feed->rank->talk),
                             led ? leader->tickets : feed->rank->tickets,
                             feed->reading->schedule.regions.at, 0};
    piece->state = TRL_PIECE_READING;
    piece->origin = led ? TRL_FROM_LEADER : TRL_FROM_RANK;
    piece->leader = leader->tried;
    int status = trl_runs_post(led ? &leader->runs : &feed->runs,
                               trl_piece_span(&feed->runs, piece->index), route, &piece->read);
    if (!status || !led)
        return status;
    /* If some of its ops were posted, their end finds the piece wrong or cancelled. */
    piece->state = piece->read.pending ? TRL_PIECE_READING : TRL_PIECE_WANTED;
    trl_leader_replace(feed, TRL_ERROR_OF(status).message);
    return TRL_OK;
}

static int judge(struct trl_piece *piece)
{
    struct trl_feed *feed = piece->feed;
    struct trl_reading *reading = feed->reading;
    struct trl_pull_info *info = &reading->pull->info;
    struct trl_stretch span = trl_piece_span(&feed->runs, piece->index);
    uint64_t size = span.end - span.begin;
    if (piece->digest == feed->digests[piece->index]) {
        uint64_t *counts[] = {[TRL_FROM_BEFORE] = &info->bytes_kept,
                              [TRL_FROM_RANK] = &info->bytes_from_ranks,
                              [TRL_FROM_LEADER] = &info->bytes_from_pullers};
        *counts[piece->origin] += reading->compares ? 0 : size;
        reading->outcome.result.size += piece->origin == TRL_FROM_BEFORE ? 0 : size;
        piece->state = TRL_PIECE_RIGHT;
        return TRL_OK;
    }
    if (reading->compares)
        return trl_fail(TRL_ECHECKSUM, "the destination differs from version %" PRIu64,
                        info->version);
    if (piece->origin == TRL_FROM_RANK)
        return trl_fail(TRL_ECHECKSUM,
                        "a piece from %s differs from that rank's own checksum: its memory has "
                        "changed, or the bytes were damaged on the way",
                        trl_talk_peer(&feed->rank->talk)->conn.name);
    piece->state = TRL_PIECE_WANTED;
    if (piece->origin == TRL_FROM_LEADER) {
        info->bytes_rejected += size;
        blame_leader(piece, "a piece differs from the rank's checksum");
    }
    return TRL_OK;
}

static int step(struct trl_feed *feed, uint64_t index)
{
    struct trl_piece *piece = &feed->window[index % TRL_WINDOW];
    int status = TRL_OK;
    if (index == feed->begun) {
        feed->begun++;
        piece->index = index;
        piece->state = TRL_PIECE_WANTED;
        piece->origin = TRL_FROM_BEFORE;
        if (feed->reading->compares || feed->reading->flags & TRL_PULL_RESUME)
            return digest(piece);
    }
    if (piece->state == TRL_PIECE_DIGESTED && index < feed->known)
        status = judge(piece);
    if (piece->state == TRL_PIECE_RIGHT && index == feed->have)
        feed->have++;
    return !status && piece->state == TRL_PIECE_WANTED ? request(piece) : status;
}

void trl_feed_advance(struct trl_feed *feed)
{
    uint64_t had = feed->have;
    bool led;
    /* Giving up the last leader sends the pieces that were passed over to the rank. */
    do {
        led = trl_feed_has_leader(feed);
        for (uint64_t i = feed->have;
             !feed->reading->stopped && i < trl_min(feed->have + TRL_WINDOW, feed->pieces); i++)
            fail_with(feed, step(feed, i));
    } while (led && !trl_feed_has_leader(feed));
    if (feed->have != had)
        trl_followers_tell(feed);
    if (feed->have == feed->pieces)
        trl_leader_leave(feed);
}

static bool hear(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame)
{
    struct trl_feed *feed = trl_container(talk, struct trl_feed, talk);
    uint64_t count = trl_reader_left(frame) / sizeof(uint64_t);
    if (kind == TRL_MODEL_DIGESTS && count && count <= feed->pieces - feed->known) {
        trl_read_into(frame, feed->digests + feed->known, count * sizeof(uint64_t));
        feed->known += count;
    } else if (kind == TRL_MODEL_LEADERS && !feed->introduced && trl_leaders_learn(feed, frame)) {
        feed->introduced = true;
    } else {
        return false;
    }
    after_event(feed);
    return true;
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct trl_feed *feed = trl_container(talk, struct trl_feed, talk);
    if (feed->have < feed->pieces)
        trl_reading_stop(feed->reading, error);
    after_event(feed);
}

static int join(struct trl_feed *feed)
{
    struct trl_wire_join head = {.hold = feed->rank->talk.exchange.id};
    struct trl_wire_run *runs = calloc(feed->runs.count, sizeof(*runs));
    int status = runs && feed->digests ? TRL_OK : trl_fail_memory();
    if (!status && feed->reading->flags & TRL_PULL_SHARE) {
        status = trl_random(head.sharer.key, sizeof(head.sharer.key));
        trl_text_copy(head.sharer.address, sizeof(head.sharer.address),
                      trl_node_address(feed->reading->pull->models->service.node), SIZE_MAX);
        feed->self = head.sharer;
    }
    if (!status)
        status = trl_talk_begin(&feed->talk, feed->rank->talk.exchange.session);
    for (size_t i = 0; !status && i < feed->runs.count; i++) {
        const struct trl_run *run = &feed->runs.at[i];
        runs[i] = (struct trl_wire_run){run->from, run->size, run->count};
    }
    if (!status)
        trl_talk_say(&feed->talk, TRL_MODEL_JOIN, {&head, sizeof(head)},
                     {runs, feed->runs.count * sizeof(*runs)});
    free(runs);
    return status;
}

int trl_feed_start(struct trl_reading *reading, struct trl_rank *rank, struct trl_runs runs)
{
    struct trl_feed *feed = malloc(sizeof(*feed));
    if (!feed)
        return trl_fail_memory();
    *feed = (struct trl_feed){.talk = {.hear = hear, .ended = on_ended},
                              .reading = reading,
                              .rank = rank,
                              .runs = runs,
                              .introduced = !(reading->flags & TRL_PULL_SHARE),
                              .pieces = trl_piece_count(&runs)};
    feed->digests = malloc(feed->pieces * sizeof(uint64_t));
    for (size_t i = 0; i < TRL_WINDOW; i++)
        feed->window[i] =
            (struct trl_piece){.feed = feed,
                               .read = {.models = rank->pull->models, .done = on_read},
                               .job = {.run = run_digest, .done = on_digested}};
    trl_list_init(&feed->followers);
    trl_list_append(&reading->feeds, &feed->entry);
    int status = reading->stopped ? TRL_OK : join(feed);
    if (!status)
        trl_feed_advance(feed);
    return status;
}

void trl_feed_tick(struct trl_feed *feed, int64_t now)
{
    if (feed->reading->stopped)
        return;
    if (now - feed->told_at >= TRL_BEAT)
        trl_followers_tell(feed);
    trl_leader_tick(feed, now);
    if (feed->known < feed->pieces || !feed->introduced)
        fail_with(feed, trl_talk_check(&feed->talk, now));
    trl_feed_advance(feed);
}

void trl_feed_stop(struct trl_feed *feed)
{
    trl_talk_leave(&feed->talk, TRL_NO_ERROR);
    trl_leader_leave(feed);
    trl_followers_end(feed);
    for (size_t i = 0; i < TRL_WINDOW; i++)
        trl_ops_cancel(&feed->window[i].read);
}

bool trl_feed_is_idle(const struct trl_feed *feed)
{
    for (size_t i = 0; i < TRL_WINDOW; i++)
        if (feed->window[i].read.pending || feed->window[i].job.busy)
            return false;
    return !feed->leader.dial.busy;
}

void trl_feed_free(struct trl_feed *feed)
{
    trl_list_remove(&feed->entry);
    free(feed->leader.candidates);
    free(feed->digests);
    free(feed);
}
