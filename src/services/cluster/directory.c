/* SPDX-License-Identifier: Apache-2.0 */
/* Serves the list of addresses on rank 0, and joins and queries it on the other ranks. */
#include "services/cluster/directory.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/abi.h"
#include "base/log.h"

#define VERSION 2
#define CHECK_EVERY (250 * TRL_MSEC)
#define ANSWER_TIMEOUT (250 * TRL_MSEC)
#define CONNECT_TIMEOUT (30 * TRL_SEC)

/* Each is one notification. The directory answers the first two with the third. */
enum kind {
    JOIN = 1,
    FIND,
    FOUND
};

struct message {
    uint16_t version, kind;
    int32_t size; /* of the cluster, as the sender sees it */
    int32_t rank;
    uint32_t run;
    struct trl_listing listing;
};

struct entry {
    /* Its address is empty until the rank joins. One with no host is on rank 0's machine. */
    struct trl_listing listing;
    uint64_t peer_id; /* the peer that gave it */
    unsigned answers;
};

struct trl_directory {
    const struct trl_spec *spec;
    char host[TRL_HOST_MAX]; /* of rank 0 */
    struct trl_listing own;
    struct trl_endpoint wildcard; /* that this rank listens on, if any */
    trl_node *node;
    pthread_t thread;

    pthread_mutex_t mutex;
    pthread_cond_t answered;
    uint64_t peer_id; /* of the connection to rank 0 */
    int status;       /* why that connection has failed */
    char error[TRL_ERROR_MAX];
    struct entry entries[];
};

static int post(struct trl_directory *directory, uint64_t peer_id, enum kind kind, int rank,
                const struct trl_listing *listing)
{
    struct message message = {.version = VERSION,
                              .kind = kind,
                              .size = directory->spec->count,
                              .rank = rank,
                              .run = directory->spec->run,
                              .listing = *listing};
    trl_peer *peer = NULL;
    int status = trl_peer_find(directory->node, peer_id, &peer);
    if (!status)
        status = trl_notify(peer, &message, sizeof(message), NULL, NULL);
    trl_peer_release(peer);
    return status;
}

/* TRL_EINVAL if the message is not for this cluster. */
static int take(struct trl_directory *directory, int64_t timeout, struct message *message,
                uint64_t *peer_id)
{
    struct trl_notification *taken;
    int status = trl_topic_next(directory->node, 0, timeout, &taken);
    if (status)
        return status;
    size_t size = taken->size;
    if (peer_id)
        *peer_id = taken->peer_id;
    *message = (struct message){0};
    memcpy(message, taken->payload, trl_min(size, sizeof(*message)));
    trl_notification_release(taken);
    message->listing.address[sizeof(message->listing.address) - 1] = '\0';
    if (size != sizeof(*message) || message->version != VERSION)
        return trl_fail(TRL_EINVAL,
                        "the other end is of another release; use the same on all ranks");
    if (message->size != directory->spec->count || message->rank < 0 ||
        message->rank >= message->size)
        return trl_fail(TRL_EINVAL,
                        "the other end has %d ranks and this one %d; if it is another run, give "
                        "each its own TENSORRAIL_DIRECTORY",
                        message->size, directory->spec->count);
    /* A rank that was restarted by hand has no id. */
    if (message->run && directory->spec->run && message->run != directory->spec->run)
        return trl_fail(TRL_EINVAL, "the launcher's ids show the other end to be of another run; "
                                    "give each its own TENSORRAIL_DIRECTORY");
    return TRL_OK;
}

/* Stores what the message tells, if anything, and returns the rank's listing. */
static struct trl_listing learn(struct trl_directory *directory, const struct message *message,
                                uint64_t peer_id)
{
    struct entry *entry = &directory->entries[message->rank];
    pthread_mutex_lock(&directory->mutex);
    if (*message->listing.address) {
        entry->listing = message->listing;
        entry->peer_id = peer_id;
    }
    entry->answers++;
    struct trl_listing copy = entry->listing;
    pthread_cond_broadcast(&directory->answered);
    pthread_mutex_unlock(&directory->mutex);
    return copy;
}

static void *serve(void *context)
{
    struct trl_directory *directory = context;
    for (;;) {
        struct message message;
        uint64_t peer_id = 0;
        int status = take(directory, TRL_FOREVER, &message, &peer_id);
        if (status == TRL_EINVAL) {
            trl_log(TRL_LOG_WARN, "the directory refused a rank: %s", trl_last_error());
            post(directory, peer_id, FOUND, 0, &(struct trl_listing){0});
        } else if (!status) {
            struct trl_listing listing = learn(directory, &message, peer_id);
            post(directory, peer_id, FOUND, message.rank, &listing);
        } else {
            return NULL;
        }
    }
}

static void set_connection(struct trl_directory *directory, uint64_t peer_id, int status)
{
    pthread_mutex_lock(&directory->mutex);
    directory->peer_id = peer_id;
    directory->status = status;
    snprintf(directory->error, sizeof(directory->error), "%s", trl_last_error());
    pthread_cond_broadcast(&directory->answered);
    pthread_mutex_unlock(&directory->mutex);
}

/* Replaces a wildcard with this machine's address on the route to rank 0, unless it is loopback. */
static int choose_own_address(const struct trl_directory *directory, struct trl_listing *own)
{
    struct trl_endpoint targets[8], local;
    const struct trl_endpoint *wildcard = &directory->wildcard;
    if (!wildcard->version)
        return TRL_OK;
    int count = trl_net_resolve(directory->host, wildcard->port, targets, TRL_COUNT(targets));
    for (int i = 0; i < count; i++) {
        if (targets[i].version > wildcard->version || !trl_net_source(&targets[i], &local))
            continue;
        local.port = wildcard->port;
        if (!trl_endpoint_is_loopback(&local))
            trl_endpoint_text(&local, own->address);
        return TRL_OK;
    }
    return trl_fail(TRL_ECONNECT, "no address of this node has a route there; give it a `listen`");
}

/* Joins, and takes answers until the connection is of no more use. */
static int join_and_listen(struct trl_directory *directory, trl_peer *peer)
{
    struct trl_listing own = directory->own;
    int status = choose_own_address(directory, &own);
    if (!status)
        status = post(directory, trl_peer_id(peer), JOIN, directory->spec->self.index, &own);
    if (!status)
        set_connection(directory, trl_peer_id(peer), TRL_OK);
    while (!status) {
        struct message message;
        uint64_t peer_id = 0;
        status = take(directory, CHECK_EVERY, &message, &peer_id);
        if (!status)
            learn(directory, &message, peer_id);
        else if (status == TRL_EAGAIN)
            status = trl_peer_wait(peer, 0);
    }
    return status;
}

/* A restarted rank 0 has an empty list, so each rank joins it again. */
static void *stay_listed(void *context)
{
    struct trl_directory *directory = context;
    int64_t pause = TRL_RETRY_LEAST;
    do {
        trl_peer *peer = NULL;
        int status =
            trl_connect(directory->node, directory->spec->directory, CONNECT_TIMEOUT, &peer);
        set_connection(directory, 0, status ? status : join_and_listen(directory, peer));
        trl_peer_release(peer);
        pause = trl_sooner(2 * pause, TRL_RETRY_MOST);
    } while (trl_node_join(directory->node, pause) == TRL_EAGAIN);
    return NULL;
}

static int start(struct trl_directory *directory, const char *listen, const char *secret)
{
    const struct trl_spec *spec = directory->spec;
    bool is_root = spec->self.index == 0;
    char settings[80];
    uint16_t port;
    int status = trl_net_split(spec->directory, strlen(spec->directory), directory->host, &port);
    if (status)
        return status;
    directory->entries[spec->self.index].listing = directory->own;
    directory->status = is_root ? TRL_OK : TRL_ECONNECT;
    snprintf(directory->error, sizeof(directory->error), "it has not answered yet");

    /* A restarted rank may come before its old connection has ended. */
    snprintf(settings, sizeof(settings), "advertise= workers=1 tcp_streams=1 spin=0 max_peers=%d",
             2 * spec->count);
    status = trl_node_open(&TRL_INIT(trl_node_opts, .listen = is_root ? listen : NULL,
                                     .rails = "tcp", .secret = secret, .settings = settings),
                           &directory->node);
    if (status && is_root)
        return trl_fail(status,
                        "the ranks' directory: %s (TENSORRAIL_DIRECTORY=HOST:PORT moves it)",
                        trl_last_error());
    if (!status)
        status = trl_node_start(directory->node);
    return status ? status
                  : trl_thread_start(&directory->thread, "trl-directory",
                                     is_root ? serve : stay_listed, directory);
}

static void destroy(struct trl_directory *directory)
{
    trl_node_close(directory->node);
    pthread_cond_destroy(&directory->answered);
    pthread_mutex_destroy(&directory->mutex);
    free(directory);
}

int trl_directory_open(const struct trl_spec *spec, const trl_node *node, unsigned wildcard_version,
                       const char *listen, const char *secret, struct trl_directory **out)
{
    struct trl_directory *directory =
        calloc(1, sizeof(*directory) + spec->count * sizeof(struct entry));
    if (!directory)
        return trl_fail_memory();
    const char *address = trl_node_address(node), *port = strrchr(address, ':');
    directory->spec = spec;
    directory->own.incarnation = trl_node_incarnation(node);
    snprintf(directory->own.address, sizeof(directory->own.address), "%s",
             wildcard_version ? port : address);
    directory->wildcard = (struct trl_endpoint){.version = (uint8_t)wildcard_version,
                                                .port = (uint16_t)trl_spec_number(port + 1)};
    pthread_mutex_init(&directory->mutex, NULL);
    trl_cond_init(&directory->answered);
    int status = start(directory, listen, secret);
    if (status)
        destroy(directory);
    else
        *out = directory;
    return status;
}

static bool has_come_and_gone(struct trl_directory *directory, int rank)
{
    trl_peer *peer = NULL;
    pthread_mutex_lock(&directory->mutex);
    uint64_t peer_id = directory->entries[rank].peer_id;
    pthread_mutex_unlock(&directory->mutex);
    bool gone = peer_id && trl_peer_find(directory->node, peer_id, &peer);
    trl_peer_release(peer);
    return gone;
}

void trl_directory_close(struct trl_directory *directory, int64_t linger)
{
    if (!directory)
        return;
    int64_t until = trl_now() + (directory->spec->self.index ? 0 : linger);
    for (int rank = 1; rank < directory->spec->count; rank++)
        while (trl_now() < until && !has_come_and_gone(directory, rank))
            trl_node_join(directory->node, TRL_RETRY_LEAST);
    trl_node_stop(directory->node);
    pthread_join(directory->thread, NULL);
    destroy(directory);
}

/* Rewrites an address as this rank must dial it. A zone is the name of an interface on the rank's
 * own host, and here the same link is the one that leads to rank 0. */
static void localise(const char *directory, const char *listed, char address[TRL_ADDRESS_TEXT])
{
    const char *zone = strchr(directory, '%'), *theirs = strchr(listed, '%');
    if (*listed == ':')
        snprintf(address, TRL_ADDRESS_TEXT, "%.*s%.8s", (int)(strrchr(directory, ':') - directory),
                 directory, listed);
    else if (zone && theirs)
        snprintf(address, TRL_ADDRESS_TEXT, "%.*s%.*s%.8s", (int)(theirs - listed), listed,
                 (int)strcspn(zone, "]"), zone, strchrnul(theirs, ']'));
    else
        snprintf(address, TRL_ADDRESS_TEXT, "%s", listed);
}

/* With the lock held. */
static int look_up(const struct trl_directory *directory, int rank, struct trl_listing *listing)
{
    const struct trl_listing *listed = &directory->entries[rank].listing;
    const char *address = directory->spec->directory;
    int status = directory->status;
    bool lasting = status == TRL_EAUTH || status == TRL_EPROTO || status == TRL_EINVAL;
    if (!*listed->address && status)
        return trl_fail(lasting ? status : TRL_ECONNECT, "the directory of rank 0, at %s: %s",
                        address, directory->error);
    if (!*listed->address)
        return trl_fail(TRL_ECONNECT,
                        "it has not joined the directory at %s; check that it runs, with the same "
                        "secret",
                        address);
    listing->incarnation = listed->incarnation;
    localise(address, listed->address, listing->address);
    return TRL_OK;
}

int trl_directory_find(struct trl_directory *directory, int rank, int64_t until,
                       struct trl_listing *listing)
{
    const struct entry *entry = &directory->entries[rank];
    pthread_mutex_lock(&directory->mutex);
    uint64_t peer_id = directory->peer_id;
    unsigned answers = entry->answers;
    pthread_mutex_unlock(&directory->mutex);

    bool asked = peer_id && !post(directory, peer_id, FIND, rank, &(struct trl_listing){0});
    until = trl_sooner(until, trl_now() + ANSWER_TIMEOUT);
    pthread_mutex_lock(&directory->mutex);
    while (asked && entry->answers == answers && directory->peer_id == peer_id && trl_now() < until)
        trl_cond_wait_until(&directory->answered, &directory->mutex, until);
    int status = look_up(directory, rank, listing);
    pthread_mutex_unlock(&directory->mutex);
    return status;
}
