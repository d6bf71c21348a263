/* SPDX-License-Identifier: Apache-2.0 */
/* Follows the puller that came before this one. If it fails in any way, the one before it takes its
 * place, which has just lost its own follower. */
#include "base/log.h"
#include "services/model/puller.h"

#define GREETING (2 * TRL_LEASE) /* for the connection and the first answer */
/* For a piece that a leader which still speaks does not get. It gives up its own leader sooner. */
#define STARVATION (5 * TRL_LEASE)
/* After so many that never answered, the others are probably out of reach too. */
#define UNREACHABLE_MAX 2

void trl_leader_leave(struct trl_feed *feed)
{
    struct trl_leader *leader = &feed->leader;
    trl_talk_leave(&leader->talk, TRL_NO_ERROR);
    free(leader->runs.at);
    free(leader->tickets);
    leader->runs = (struct trl_runs){0};
    leader->tickets = NULL;
    leader->have = 0;
    for (size_t i = 0; i < TRL_WINDOW; i++)
        if (feed->window[i].origin == TRL_FROM_LEADER)
            trl_ops_cancel(&feed->window[i].read);
}

static bool needs_leader(const struct trl_feed *feed)
{
    return !feed->reading->stopped && feed->have < feed->pieces;
}

void trl_leader_replace(struct trl_feed *feed, const char *why)
{
    struct trl_leader *leader = &feed->leader;
    if (why)
        trl_log(TRL_LOG_INFO, "no longer reading from another puller: %s", why);
    trl_leader_leave(feed);
    if (needs_leader(feed) && leader->tried < leader->count &&
        leader->unreachable < UNREACHABLE_MAX) {
        leader->tried++;
        trl_job_start(feed->reading->pull->models, &leader->dial);
    }
}

static bool take_layout(struct trl_feed *feed, struct trl_reader *frame)
{
    struct trl_leader *leader = &feed->leader;
    const char *places = trl_read_bytes(frame, feed->runs.count * sizeof(struct trl_wire_place));
    size_t count = trl_reader_left(frame) / sizeof(struct trl_ticket);
    if (!places || leader->tickets)
        return false;
    leader->runs = feed->runs;
    leader->runs.at = calloc(feed->runs.count, sizeof(struct trl_run));
    leader->tickets = calloc(count + 1, sizeof(struct trl_ticket));
    if (!leader->runs.at || !leader->tickets)
        return false;
    trl_read_into(frame, leader->tickets, count * sizeof(struct trl_ticket));
    for (size_t i = 0; i < feed->runs.count; i++) {
        struct trl_run *run = memcpy(&leader->runs.at[i], &feed->runs.at[i], sizeof(*run));
        memcpy(&run->from, places + i * sizeof(run->from), sizeof(run->from));
        if (run->from.region >= count)
            return false;
    }
    leader->unreachable = 0;
    return true;
}

static bool take_count(struct trl_leader *leader, struct trl_reader *frame)
{
    uint64_t have;
    if (!leader->tickets || !trl_read_into(frame, &have, sizeof(have)) || have < leader->have)
        return false;
    if (have > leader->have)
        leader->fed_at = leader->talk.heard;
    leader->have = have;
    return have <= trl_piece_count(&leader->runs);
}

static void go_on(struct trl_feed *feed)
{
    trl_feed_advance(feed);
    trl_pull_settle(feed->reading->pull);
}

static bool hear(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame)
{
    struct trl_feed *feed = trl_container(talk, struct trl_feed, leader.talk);
    bool valid = kind == TRL_MODEL_LAYOUT
                     ? take_layout(feed, frame)
                     : kind == TRL_MODEL_HAVE && take_count(&feed->leader, frame);
    if (!valid)
        trl_leader_replace(feed, "it sent a malformed frame");
    go_on(feed);
    return valid;
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct trl_feed *feed = trl_container(talk, struct trl_feed, leader.talk);
    trl_leader_replace(feed, error.message);
    go_on(feed);
}

/* Resolving a host name may take long. */
static int run_dial(struct trl_job *job)
{
    struct trl_feed *feed = trl_container(job, struct trl_feed, leader.dial);
    struct trl_leader *leader = &feed->leader;
    return trl_sharer_dial(feed->reading->pull->models,
                           leader->candidates[leader->tried - 1].address, &leader->dialled);
}

static int follow(struct trl_models *models, struct trl_leader *leader)
{
    struct trl_wire_sharer *chosen = &leader->candidates[leader->tried - 1];
    struct trl_session *session;
    int status = trl_session_get(&models->service, trl_peer_id(leader->dialled), &session);
    if (!status)
        status = trl_talk_begin(&leader->talk, session);
    leader->fed_at = leader->talk.heard;
    trl_talk_say(&leader->talk, TRL_MODEL_FOLLOW, {chosen->key, sizeof(chosen->key)});
    return status;
}

static void on_dialled(struct trl_job *job, struct trl_error error)
{
    struct trl_feed *feed = trl_container(job, struct trl_feed, leader.dial);
    struct trl_models *models = feed->reading->pull->models;
    int status = trl_error_raise(error);
    if (!status && needs_leader(feed))
        status = follow(models, &feed->leader);
    if (status)
        trl_leader_replace(feed, TRL_ERROR_OF(status).message);
    trl_sharers_trim(models);
    go_on(feed);
}

bool trl_leaders_learn(struct trl_feed *feed, struct trl_reader *frame)
{
    struct trl_leader *leader = &feed->leader;
    size_t count = trl_reader_left(frame) / sizeof(*leader->candidates);
    if (count > TRL_LEADERS_MAX)
        return false;
    *leader = (struct trl_leader){.talk = {.hear = hear, .ended = on_ended},
                                  .candidates = calloc(count + 1, sizeof(*leader->candidates)),
                                  .dial = {.run = run_dial, .done = on_dialled}};
    for (; leader->candidates && leader->count < count; leader->count++) {
        struct trl_wire_sharer *candidate = &leader->candidates[leader->count];
        trl_read_into(frame, candidate, sizeof(*candidate));
        candidate->address[sizeof(candidate->address) - 1] = '\0';
    }
    trl_leader_replace(feed, NULL);
    return true;
}

static void abandon(struct trl_feed *feed, const char *why)
{
    struct trl_exchange *exchange = &feed->leader.talk.exchange;
    trl_sharer_hang_up(exchange->session, why);
    trl_exchange_remove(exchange);
    trl_leader_replace(feed, why);
}

void trl_leader_tick(struct trl_feed *feed, int64_t now)
{
    struct trl_leader *leader = &feed->leader;
    if (!trl_talk_is_open(&leader->talk))
        return;
    /* Without the rank's next digest, nobody can get further. */
    if (feed->known <= leader->have && leader->have < feed->pieces)
        leader->fed_at = now;
    if (!leader->tickets) {
        if (now - leader->talk.heard < GREETING)
            return;
        leader->unreachable++;
        abandon(feed, "it does not answer");
    } else if (now - leader->talk.heard > TRL_LEASE &&
               trl_talk_silence(&leader->talk, now) > TRL_LEASE) {
        abandon(feed, "it has fallen silent");
    } else if (feed->have >= leader->have && now - leader->fed_at > STARVATION) {
        trl_leader_replace(feed, "it gets no further");
    }
}
