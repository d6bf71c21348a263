/* SPDX-License-Identifier: Apache-2.0 */
/* Serves the pullers that follow this one. They read one-sidedly, so it only tells them where the
 * stream lies here, and how much of it has arrived. */
#include <openssl/crypto.h>

#include "services/model/puller.h"

struct follower {
    struct trl_talk talk;
    struct trl_list entry;
    struct trl_feed *feed;
};

static void drop(struct follower *follower)
{
    if (trl_talk_is_open(&follower->talk))
        trl_sharer_hang_up(follower->talk.exchange.session, "the pull that it read from has ended");
    trl_exchange_remove(&follower->talk.exchange);
    trl_list_remove(&follower->entry);
    free(follower);
}

void trl_followers_end(struct trl_feed *feed)
{
    trl_list_each (follower, &feed->followers, struct follower, entry)
        drop(follower);
}

void trl_followers_tell(struct trl_feed *feed)
{
    feed->told_at = trl_now();
    trl_list_each (follower, &feed->followers, struct follower, entry)
        trl_talk_say(&follower->talk, TRL_MODEL_HAVE, {&feed->have, sizeof(feed->have)});
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct follower *follower = trl_container(talk, struct follower, talk);
    struct trl_pull *pull = follower->feed->reading->pull;
    (void)error;
    drop(follower);
    trl_pull_settle(pull);
}

static struct trl_feed *find_feed(struct trl_models *models, const char *key)
{
    trl_list_each (pull, &models->pulls, struct trl_pull, entry)
        trl_list_each (reading, &pull->readings, struct trl_reading, entry)
            trl_list_each (feed, &reading->feeds, struct trl_feed, entry)
                if (*feed->self.address && !reading->stopped &&
                    !CRYPTO_memcmp(feed->self.key, key, sizeof(feed->self.key)))
                    return feed;
    return NULL;
}

static int admit(struct trl_feed *feed, struct trl_session *session, uint64_t id)
{
    struct trl_loan *loan = &feed->reading->loan;
    struct follower *follower = malloc(sizeof(*follower));
    struct trl_wire_place *places = calloc(feed->runs.count, sizeof(*places));
    int status = follower && places ? TRL_OK : trl_fail_memory();
    if (!status && !loan->tickets)
        status = trl_loan_make(loan, feed->reading->schedule.regions);
    if (!status) {
        *follower = (struct follower){.talk.ended = on_ended, .feed = feed};
        status = trl_talk_accept(&follower->talk, session, id);
    }
    if (status) {
        free(follower);
    } else {
        for (size_t i = 0; i < feed->runs.count; i++)
            places[i] = feed->runs.at[i].to;
        trl_talk_say(&follower->talk, TRL_MODEL_LAYOUT,
                     {places, feed->runs.count * sizeof(*places)},
                     {loan->tickets, loan->count * sizeof(*loan->tickets)});
        trl_list_append(&feed->followers, &follower->entry);
        trl_followers_tell(feed);
    }
    free(places);
    return status;
}

bool trl_on_follow(struct trl_session *session, uint64_t id, struct trl_reader *frame)
{
    const char *key = trl_read_bytes(frame, sizeof((struct trl_wire_sharer){0}.key));
    if (!key)
        return false;
    struct trl_feed *feed = find_feed(trl_models_of(session), key);
    int status = feed ? admit(feed, session, id) : trl_fail(TRL_EREVOKED, "it shares no such pull");
    if (status)
        trl_frame_send_control(session, TRL_MODEL_END, id, TRL_ERROR_OF(status));
    return true;
}
