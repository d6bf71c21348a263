/* SPDX-License-Identifier: Apache-2.0 */
/* Answers a pull: finds its version or parks it, and keeps the version for it until it confirms. */
#include <inttypes.h>
#include <stdio.h>

#include "services/model/publisher.h"

/* Until the first renewal. A puller that was parked may have been frozen since it asked. */
#define FIRST_LEASE (TRL_LEASE / 2)
#define FIRST_LEASE_PARKED (TRL_LEASE / 10)

/* The hold is no longer any version's. */
static void detach(struct trl_hold *hold)
{
    trl_list_remove(&hold->entry);
    hold->version = NULL;
}

void trl_hold_end(struct trl_hold *hold, struct trl_error error)
{
    trl_members_end(hold, error.status ? error : TRL_ERROR(TRL_EREVOKED, "the pull has ended"));
    trl_talk_leave(&hold->talk, error);
    detach(hold);
    if (!hold->check.busy)
        free(hold);
}

static void on_ended(struct trl_talk *talk, struct trl_error error)
{
    struct trl_hold *hold = trl_container(talk, struct trl_hold, talk);
    struct trl_name *name = hold->version ? hold->version->name : NULL;
    trl_hold_end(hold, error);
    if (name)
        trl_name_settle(name);
}

/* Lists each name's newest version, or with `offered` false every name that has had one. */
static void list_models(struct trl_models *models, bool offered, char *text, size_t capacity)
{
    size_t at = 0;
    snprintf(text, capacity, "nothing now");
    trl_list_each (name, &models->names, struct trl_name, entry) {
        char newest[48] = "";
        trl_list_each (version, &name->versions, struct trl_version, entry)
            if (offered && version->state == TRL_VERSION_OFFERED)
                snprintf(newest, sizeof(newest), "version %" PRIu64 " of ", version->number);
        if (at < capacity && (offered ? *newest : name->run != 0))
            at += (size_t)snprintf(text + at, capacity - at, "%s%s'%s'", at ? ", " : "", newest,
                                   trl_words_of_name(name->text, TRL_NAME_MAX).text);
    }
}

/* `why` is the check's, or NULL. */
static void park(struct trl_hold *hold, const char *why)
{
    char text[TRL_ERROR_MAX], wanted[48] = "", offers[256];
    if (hold->request.least)
        snprintf(wanted, sizeof(wanted), "version %" PRIu64 " of ", hold->request.least);
    list_models(hold->models, true, offers, sizeof(offers));
    const char *quote = *hold->name ? "'" : "";
    snprintf(text, sizeof(text), "%s%s%.64s%s is not published; the node offers %.160s%s%.200s",
             wanted, quote, *hold->name ? hold->name : "a model", quote, offers,
             why ? ", but " : "", why ? why : "");
    detach(hold);
    hold->parked_once = true;
    trl_list_append(&hold->models->parked, &hold->entry);
    trl_talk_say(&hold->talk, TRL_MODEL_WAITING, {text, strlen(text)});
}

static int find_name(const struct trl_hold *hold, struct trl_name **out)
{
    struct trl_name *any = NULL;
    size_t count = 0;
    *out = NULL;
    trl_list_each (name, &hold->models->names, struct trl_name, entry) {
        if (name->run && !*name->text)
            any = name;
        if (name->run && (!*hold->name || !strcmp(name->text, hold->name))) {
            *out = name;
            count++;
        }
    }
    *out = *out ? *out : any;
    if (count < 2)
        return TRL_OK;
    char names[384];
    list_models(hold->models, false, names, sizeof(names));
    return trl_fail(TRL_EREMOTE, "it has several models; name one of %s", names);
}

/* NULL if the pull must wait. */
static int find_version(const struct trl_hold *hold, struct trl_version **out)
{
    struct trl_wire_open request = hold->request;
    struct trl_name *name;
    int status = find_name(hold, &name);
    *out = NULL;
    if (status || !name)
        return status;
    if (request.flags & TRL_OPEN_WAIVED && request.run != name->run)
        request = (struct trl_wire_open){0};
    struct trl_version *found = NULL;
    trl_list_each (version, &name->versions, struct trl_version, entry)
        if (version->state == TRL_VERSION_OFFERED && version->run == name->run &&
            version->number >= request.least &&
            !(found && request.flags & (TRL_OPEN_EXACT | TRL_OPEN_OLDEST)))
            found = version;
    if (!*name->text && name->last < request.least)
        return trl_fail(TRL_EREMOTE,
                        "version %" PRIu64 " will never come: it has only version %" PRIu64,
                        request.least, name->last);
    if (found && request.flags & TRL_OPEN_EXACT && found->number != request.least)
        return trl_fail(TRL_EREVOKED,
                        "version %" PRIu64 " is gone: the publisher is at %" PRIu64
                        "; min_version accepts later ones",
                        request.least, name->last);
    /* What is left on offer meanwhile may be far older than what the puller has. */
    if (!name->replacing || hold->request.flags & (TRL_OPEN_EXACT | TRL_OPEN_OLDEST | TRL_OPEN_NOW))
        *out = found;
    return TRL_OK;
}

static void offer(struct trl_hold *hold)
{
    struct trl_version *version = hold->version;
    struct trl_wire_offer head = {.version = version->number,
                                  .run = version->run,
                                  .manifest_id = version->manifest->id,
                                  .manifest_size = version->manifest->bytes.size,
                                  .region_count = version->loan.count,
                                  .job = version->job,
                                  .withdrawals = version->withdrawals};
    hold->offered = true;
    hold->expires = trl_now() + (hold->parked_once ? FIRST_LEASE_PARKED : FIRST_LEASE);
    trl_ledger_note(hold, false);
    trl_talk_say(&hold->talk, TRL_MODEL_OFFER, {&head, sizeof(head)},
                 {version->loan.tickets, version->loan.count * sizeof(struct trl_ticket)},
                 version->about);
}

static void confirm(struct trl_hold *hold)
{
    trl_ledger_note(hold, hold->confirm_flags & TRL_PULL_APPLIED);
    trl_talk_send(&hold->talk, TRL_MODEL_CONFIRMED, NULL, 0);
    if (hold->confirm_flags & TRL_PULL_KEEP)
        return;
    trl_exchange_remove(&hold->talk.exchange);
    trl_hold_end(hold, TRL_NO_ERROR);
}

static int run_check(struct trl_job *job)
{
    const struct trl_version *version = trl_container(job, struct trl_hold, check)->checked;
    char why[TRL_ERROR_MAX] = "";
    int status = version->check(version->user, why, sizeof(why));
    why[sizeof(why) - 1] = '\0';
    return status ? trl_fail(status == TRL_EAGAIN ? TRL_EREVOKED : TRL_EREMOTE, "%s", why) : TRL_OK;
}

/* Offers or confirms, after the publisher's check if it has one. */
static void proceed(struct trl_hold *hold)
{
    struct trl_version *version = hold->version;
    if (!version->check) {
        (hold->offered ? confirm : offer)(hold);
        return;
    }
    hold->checked = version;
    hold->checked_serial = version->name->serial;
    hold->expires = trl_now() + TRL_LEASE;
    int status = trl_job_start(hold->models, &hold->check);
    if (status)
        trl_hold_end(hold, TRL_ERROR_OF(status));
    else
        version->jobs++;
}

static bool is_replacing(const struct trl_hold *hold)
{
    struct trl_name *name;
    return !find_name(hold, &name) && name && name->replacing;
}

static void answer(struct trl_hold *hold)
{
    struct trl_version *version;
    int status = find_version(hold, &version);
    if (status) {
        trl_hold_end(hold, TRL_ERROR_OF(status));
    } else if (version) {
        hold->version = version;
        trl_list_move(&version->holds, &hold->entry);
        proceed(hold);
    } else {
        park(hold, is_replacing(hold) ? "it is replacing its newest version" : NULL);
    }
}

static void on_checked(struct trl_job *job, struct trl_error error)
{
    struct trl_hold *hold = trl_container(job, struct trl_hold, check);
    struct trl_name *name = hold->checked->name;
    hold->checked->jobs--;
    if (!trl_talk_is_open(&hold->talk)) {
        free(hold);
    } else if (!error.status) {
        (hold->offered ? confirm : offer)(hold);
    } else if (hold->offered || error.status != TRL_EREVOKED) {
        trl_hold_end(hold, error);
    } else if (name->serial == hold->checked_serial) {
        park(hold, error.message);
    } else {
        detach(hold);
        answer(hold);
    }
    trl_name_settle(name);
}

void trl_holds_wake(struct trl_models *models)
{
    struct trl_list parked;
    trl_list_init(&parked);
    trl_list_splice(&parked, &models->parked);
    trl_list_each (hold, &parked, struct trl_hold, entry)
        answer(hold);
}

static bool send_manifest(struct trl_hold *hold)
{
    struct trl_bytes bytes = hold->version->manifest->bytes;
    size_t size = trl_min(bytes.size - hold->fetched, TRL_MANIFEST_CHUNK);
    trl_talk_say(&hold->talk, TRL_MODEL_MANIFEST, {(char *)bytes.data + hold->fetched, size});
    hold->fetched += size;
    return size;
}

static bool hear(struct trl_talk *talk, uint32_t kind, struct trl_reader *frame)
{
    struct trl_hold *hold = trl_container(talk, struct trl_hold, talk);
    if (!hold->offered)
        return false;
    struct trl_name *name = hold->version->name;
    hold->expires = talk->heard + TRL_LEASE;
    if (kind != TRL_MODEL_CONFIRM)
        return kind == TRL_MODEL_RENEW || send_manifest(hold);
    if (hold->check.busy || !trl_read_into(frame, &hold->confirm_flags, sizeof(uint32_t)))
        return false;
    proceed(hold);
    trl_name_settle(name);
    return true;
}

struct trl_hold *trl_hold_find(struct trl_session *session, uint64_t id)
{
    struct trl_hold *hold = trl_map_get(&session->ids[TRL_THEIRS], id);
    const struct trl_talk *talk = (const struct trl_talk *)hold;
    return talk && talk->hear == hear && hold->offered ? hold : NULL;
}

bool trl_on_open(struct trl_session *session, uint64_t id, struct trl_reader *frame)
{
    struct trl_wire_open request;
    if (!trl_read_into(&(struct trl_reader){frame->at, frame->end}, &request, sizeof(uint32_t)))
        return false;
    if (request.protocol != TRL_MODEL_PROTOCOL) {
        trl_frame_send_control(
            session, TRL_MODEL_END, id,
            TRL_ERRORF(TRL_EPROTO,
                       "it speaks version %d of the model exchange and the puller "
                       "version %u; run the same release on both sides",
                       TRL_MODEL_PROTOCOL, request.protocol));
        return true;
    }
    if (!trl_read_into(frame, &request, sizeof(request)) || trl_reader_left(frame) > TRL_NAME_MAX)
        return false;
    struct trl_contact *contact = trl_contact_of(session, true);
    if (contact)
        contact->asks = true;
    struct trl_hold *hold = calloc(1, sizeof(*hold) + trl_reader_left(frame) + 1);
    int status = hold ? trl_talk_accept(&hold->talk, session, id) : trl_fail_memory();
    if (status) {
        free(hold);
        trl_frame_send_control(session, TRL_MODEL_END, id, TRL_ERROR_OF(status));
        return true;
    }
    hold->talk.hear = hear;
    hold->talk.ended = on_ended;
    hold->models = trl_models_of(session);
    hold->request = request;
    hold->check = (struct trl_job){.run = run_check, .done = on_checked};
    trl_text_copy(hold->request.label, TRL_LABEL_MAX, request.label, TRL_LABEL_MAX);
    memcpy(hold->name, frame->at, trl_reader_left(frame));
    trl_list_init(&hold->entry);
    trl_list_init(&hold->members);
    answer(hold);
    return true;
}
