/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The publisher's side. A pull holds its version from the offer to the confirmation. A version's
 * memory changes only once it has been cut off, which ends its holds. That is why no pull is
 * confirmed on a mix of versions.
 */
#pragma once

#include "services/model/models.h"

/* All that is published under one name. */
struct trl_name {
    struct trl_list entry;
    struct trl_models *models;
    struct trl_list versions; /* in the order of their publishing */
    struct trl_list retirements, waiters;
    uint64_t run;   /* 0 until the first version */
    uint64_t last;  /* version, even if it has been retired */
    bool replacing; /* the last has been cut off, to make room for the next */
    uint64_t serial;
    uint64_t job;
    uint64_t withdrawals;     /* from the last version of another job to the last version */
    uint64_t new_withdrawals; /* since the last version */
    char text[];              /* empty for the one that answers to any name */
};

struct trl_version {
    struct trl_list entry;
    struct trl_name *name;
    uint64_t number, run, serial;
    uint64_t job, withdrawals;
    enum {
        TRL_VERSION_OFFERED,
        TRL_VERSION_DRAINING, /* its readers may finish */
        TRL_VERSION_CUT,      /* it has no holds, and waits for its jobs and revokes */
    } state;
    struct trl_manifest *manifest;
    struct trl_regions regions;
    struct trl_loan loan;
    struct trl_bytes about;
    int (*check)(void *user, char *why, size_t capacity);
    void *user;
    struct trl_list holds, streams;
    unsigned jobs;
};

struct trl_hold {
    struct trl_talk talk;
    struct trl_list entry; /* among its version's holds, or the service's parked ones */
    struct trl_models *models;
    struct trl_wire_open request;
    struct trl_version *version;
    bool offered, parked_once;
    int64_t expires;
    uint64_t fetched; /* of the manifest */
    struct trl_list members;
    struct trl_job check;
    struct trl_version *checked; /* which outlasts the job */
    uint64_t checked_serial;     /* its name's, when the job began */
    uint32_t confirm_flags;
    char name[];
};

/* publish.c. NULL if there is none, or without memory to make it. */
struct trl_name *trl_name_get(struct trl_models *models, const char *text, bool make);
/* Checks a caller's name, which may be NULL, and takes the lock. */
int trl_name_enter(struct trl_models *models, const char **text);
/* Moves its retired versions on, and ends the ops that waited for them. */
void trl_name_settle(struct trl_name *name);
/* Returns whether it needs another tick. */
bool trl_publisher_tick(struct trl_models *models);
void trl_publisher_stop(struct trl_models *models);
void trl_publisher_free(struct trl_models *models);

/* hold.c */
bool trl_on_open(struct trl_session *session, uint64_t id, struct trl_reader *frame);
void trl_holds_wake(struct trl_models *models);
/* The caller settles the name. */
void trl_hold_end(struct trl_hold *hold, struct trl_error error);
/* NULL unless it has been given a version. */
struct trl_hold *trl_hold_find(struct trl_session *session, uint64_t id);

/* stream.c */
bool trl_on_join(struct trl_session *session, uint64_t id, struct trl_reader *frame);
void trl_members_end(struct trl_hold *hold, struct trl_error error);

/* ledger.c */
void trl_ledger_note(const struct trl_hold *hold, bool applied);
