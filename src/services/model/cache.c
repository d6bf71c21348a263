/* SPDX-License-Identifier: Apache-2.0 */
/* What the next pull may need again: merged manifests, and connections to other pullers. */
#include "services/model/puller.h"

/* Of those that no pull uses, beside the latest. */
#define CATALOGS_KEPT 16
#define CATALOG_BYTES_KEPT (128 * TRL_MIB)
#define SHARERS_KEPT 64

struct sharer {
    struct trl_list entry;
    trl_peer *peer;
    char address[];
};

struct trl_catalog *trl_catalog_recall(struct trl_pull *pull)
{
    trl_list_each (catalog, &pull->models->catalogs, struct trl_catalog, entry) {
        bool same = catalog->rank_count == pull->rank_count;
        for (size_t i = 0; same && i < pull->rank_count; i++)
            same = catalog->ranks[i].id == pull->ranks[i].offer.manifest_id;
        if (same) {
            trl_list_move(&pull->models->catalogs, &catalog->entry);
            return catalog;
        }
    }
    return NULL;
}

void trl_catalog_keep(struct trl_models *models, struct trl_catalog *latest)
{
    uint64_t count = 0, bytes = 0;
    for (struct trl_list *at = models->catalogs.prev; at != &models->catalogs;) {
        struct trl_catalog *catalog = trl_container(at, struct trl_catalog, entry);
        at = at->prev;
        if (!catalog->pulls &&
            (++count > CATALOGS_KEPT || (bytes += catalog->bytes) > CATALOG_BYTES_KEPT))
            trl_catalog_free(catalog);
    }
    trl_list_append(&models->catalogs, &latest->entry);
}

static void forget(struct sharer *sharer)
{
    trl_list_remove(&sharer->entry);
    trl_peer_release(sharer->peer);
    free(sharer);
}

static bool is_lost(trl_node *node, trl_peer *peer)
{
    trl_lock(node);
    return trl_leave(node, trl_conn_check(&peer->conn));
}

int trl_sharer_dial(struct trl_models *models, const char *address, trl_peer **peer)
{
    trl_node *node = models->service.node;
    struct sharer *found = NULL;
    trl_list_each (sharer, &models->dialled, struct sharer, entry) {
        if (is_lost(node, sharer->peer))
            forget(sharer);
        else if (!strcmp(sharer->address, address))
            found = sharer;
    }
    if (!found) {
        if (!(found = calloc(1, sizeof(*found) + strlen(address) + 1)))
            return trl_fail_memory();
        memcpy(found->address, address, strlen(address));
        trl_list_init(&found->entry);
        int status = trl_connect_start(node, address, 0, &found->peer);
        if (status) {
            free(found);
            return status;
        }
    }
    trl_list_move(&models->dialled, &found->entry);
    *peer = found->peer;
    return TRL_OK;
}

static const struct trl_session *session_of(struct trl_models *models, const struct sharer *sharer)
{
    return trl_map_get(&models->service.session_ids, trl_peer_id(sharer->peer));
}

void trl_sharers_trim(struct trl_models *models)
{
    size_t count = 0;
    for (struct trl_list *at = models->dialled.prev; at != &models->dialled;) {
        struct sharer *sharer = trl_container(at, struct sharer, entry);
        const struct trl_session *session = session_of(models, sharer);
        at = at->prev;
        if (!(session && session->ids[TRL_OURS].count) && ++count > SHARERS_KEPT)
            forget(sharer);
    }
}

void trl_sharers_release(struct trl_models *models)
{
    trl_list_each (sharer, &models->dialled, struct sharer, entry) {
        const struct trl_session *session = session_of(models, sharer);
        if (session && session->backlog)
            trl_sharer_hang_up(session, "the model exchange has closed");
        forget(sharer);
    }
}

void trl_models_unref(struct trl_models *models)
{
    bool last = !--models->refs;
    trl_service_unlock(&models->service, TRL_OK);
    if (!last)
        return;
    trl_list_each (catalog, &models->catalogs, struct trl_catalog, entry)
        trl_catalog_free(catalog);
    trl_service_destroy(&models->service);
    pthread_cond_destroy(&models->work);
    free(models);
}
