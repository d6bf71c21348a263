/* SPDX-License-Identifier: Apache-2.0 */
/* Connects a link on the control thread, and frees it there once the provider has let go of it. */
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "rail/ofi/ofi.h"

_Static_assert(sizeof(struct ofi_conn_params) <= sizeof(((struct trl_blob *)0)->bytes), "must fit");

/* ---- Connecting ----------------------------------------------------------------------------- */

/* An id is reused only after millions of links, so a late write never reaches a new link. */
static int attach(struct ofi_link *link, struct ofi_ep_set *eps)
{
    struct ofi_rail *rail = link->rail;
    if (rail->needs_shm_lock)
        eps->only = link;
    else if (eps->state == OFI_SET_OPEN)
        rail->eps = eps;
    link->eps = eps;
    trl_list_append(&eps->links, &link->entry);
    if (link->closed)
        return TRL_OK;
    eps->live++;
    do
        rail->last_id = rail->last_id % ((1U << OFI_ID_BITS) - 1) + 1;
    while (trl_map_get(&eps->ids, rail->last_id));
    int status = trl_map_put(&eps->ids, rail->last_id, link);
    link->id = status ? 0 : rail->last_id;
    return status;
}

static void wake(struct trl_watch *watch, uint32_t events)
{
    (void)events;
    trl_container(watch, struct ofi_ep_set, watch)->armed = false;
}

/* The descriptor stays readable until the set is armed again, so the watch is one shot. */
static int start_polling(struct ofi_ep_set *eps)
{
    if (trl_list_empty(&eps->entry))
        trl_list_append(&eps->rail->sets, &eps->entry);
    if (eps->watched || eps->watch.fd < 0 || eps->state != OFI_SET_OPEN)
        return TRL_OK;
    eps->watch.ready = wake;
    int status = trl_loop_add(eps->rail->base.env->loop, &eps->watch, EPOLLIN | EPOLLONESHOT);
    eps->watched = eps->armed = !status;
    return status;
}

/* Drops the lock. */
static int connect_to_peer(struct ofi_link *link)
{
    ofi_unlock(link->rail);
    int status = trl_ofi_peer_add(link->eps, link->theirs.names, &link->peer);
    ofi_lock(link->rail);
    if (!status && !link->closed)
        status = start_polling(link->eps);
    if (status || link->closed)
        return status;
    link->joined = true;
    /* Within one process, shm crashes unless each endpoint has sent before it first receives. */
    if (link->shm_lock)
        trl_ofi_signal(link, OFI_PACKETS);
    if ((link->dialled || link->shm_lock) && !trl_ofi_signal(link, OFI_REQUESTS))
        return trl_fail(TRL_ELIMIT, "every send buffer waits for a peer that does not answer");
    trl_ofi_push(link);
    ofi_activate(link);
    return TRL_OK;
}

static void announce(struct ofi_link *link)
{
    const struct ofi_ep_set *eps = link->eps;
    struct ofi_conn_params params = {.secret = link->secret, .id = link->id, .sink = eps->sink};
    struct trl_blob blob = {.size = sizeof(params)};
    memcpy(params.names, eps->names, sizeof(params.names));
    memcpy(blob.bytes, &params, sizeof(params));
    ofi_up(link)->prepared(&link->base, &blob);
}

static void prepare(struct trl_control_job *job)
{
    struct ofi_link *link = trl_container(job, struct ofi_link, setup);
    struct ofi_rail *rail = link->rail;
    struct ofi_ep_set *eps = rail->eps;
    /* Registrations can move to new endpoints only once the old ones have closed. */
    trl_list_each (old, &rail->sets, struct ofi_ep_set, entry) {
        if (old->state == OFI_SET_CLOSING && !rail->needs_shm_lock) {
            ofi_submit(rail, job);
            return;
        }
    }
    ofi_unlock(rail);
    int status = trl_ofi_shm_lock_open(link);
    if (!status && !eps)
        status = trl_ofi_ep_set_open(rail, &eps);
    if (!status)
        status = trl_ofi_regs_renew(rail);
    ofi_lock(rail);
    if (eps && attach(link, eps) && !status)
        status = trl_fail_memory();
    if (!status && !link->closed && !link->dialled)
        status = connect_to_peer(link);
    if (link->closed)
        return;
    if (status || link->eps->state != OFI_SET_OPEN)
        ofi_up(link)->failed(&link->base, status ? trl_last_error() : NULL);
    else
        announce(link);
}

static void join(struct trl_control_job *job)
{
    struct ofi_link *link = trl_container(job, struct ofi_link, setup);
    if (connect_to_peer(link) && !link->closed)
        ofi_up(link)->failed(&link->base, trl_last_error());
}

static void tear_down(struct trl_control_job *job);

static int open_link(struct ofi_rail *rail, const struct ofi_conn_params *params, bool dialled,
                     struct trl_link **out)
{
    struct ofi_link *link = calloc(1, sizeof(*link));
    if (!link)
        return trl_fail_memory();
    link->base.rail = &rail->base;
    link->rail = rail;
    link->theirs = *params;
    link->secret = params->secret;
    link->dialled = dialled;
    struct trl_list *lists[] = {&link->entry,     &link->active_entry, &link->queued,
                                &link->in_flight, &link->finished,     &link->rmas,
                                &link->exports};
    for (size_t i = 0; i < TRL_COUNT(lists); i++)
        trl_list_init(lists[i]);
    for (size_t i = 0; i < OFI_FLOWS; i++) {
        trl_list_init(&link->flows[i].unsent);
        trl_list_init(&link->flows[i].parked);
    }
    trl_control_job_init(&link->setup, prepare);
    trl_control_job_init(&link->teardown, tear_down);
    int status = ofi_submit(rail, &link->setup);
    if (status) {
        free(link);
        return status;
    }
    *out = &link->base;
    return TRL_LINK_PENDING;
}

static int read_params(const struct trl_blob *blob, struct ofi_conn_params *params)
{
    memcpy(params, blob->bytes, sizeof(*params));
    return blob->size == sizeof(*params) && !(params->id >> OFI_ID_BITS)
               ? TRL_OK
               : trl_fail(TRL_EPROTO, "the peer's link is malformed");
}

int trl_ofi_offer(struct trl_rail *base, const struct trl_route *route, struct trl_blob *offer,
                  struct trl_link **out)
{
    struct ofi_conn_params params = {0};
    (void)route, (void)offer;
    int status = trl_random(&params.secret, sizeof(params.secret));
    return status ? status : open_link(ofi_rail_of(base), &params, true, out);
}

int trl_ofi_answer(struct trl_rail *base, const struct trl_route *route,
                   const struct trl_blob *offer, struct trl_blob *answer, struct trl_link **out)
{
    struct ofi_conn_params params;
    (void)answer;
    int status = base->ops->reach(base, route);
    if (status < 0)
        return status;
    status = read_params(offer, &params);
    return status ? status : open_link(ofi_rail_of(base), &params, false, out);
}

int trl_ofi_join(struct trl_link *base, const struct trl_blob *answer)
{
    struct ofi_link *link = ofi_link_of(base);
    int status = read_params(answer, &link->theirs);
    link->setup.run = join;
    return status ? status : ofi_submit(link->rail, &link->setup);
}

/* ---- Closing -------------------------------------------------------------------------------- */

static void free_link(struct ofi_link *link)
{
    trl_ofi_shm_lock_close(link);
    if (link->peer)
        trl_ofi_peer_drop(link->eps, link->peer);
    free(link);
}

/* Nobody polls a rail that has no link, and a software provider's sockets would stay open. */
static void retire_if_unused(struct ofi_ep_set *eps)
{
    if (!eps->live && !eps->rail->pins)
        trl_ofi_ep_set_retire(eps, NULL);
}

static bool is_held(const struct ofi_link *link)
{
    unsigned held = 0;
    for (size_t i = 0; i < OFI_FLOWS; i++)
        held += link->flows[i].held;
    if (!link->eps || link->eps->state == OFI_SET_CLOSED)
        return false;
    return held || link->eps->state == OFI_SET_CLOSING;
}

static void tear_down(struct trl_control_job *job)
{
    struct ofi_link *link = trl_container(job, struct ofi_link, teardown);
    struct ofi_rail *rail = link->rail;
    struct ofi_ep_set *eps = link->eps;
    if (eps)
        retire_if_unused(eps);
    if (is_held(link))
        return;
    trl_list_remove(&link->teardown.entry);
    trl_list_unlink(&link->entry);
    trl_list_unlink(&link->active_entry);
    if (eps)
        trl_ofi_buffers_trim(eps);
    bool last = eps && eps->state == OFI_SET_CLOSED && trl_list_empty(&eps->links);
    if (last) {
        trl_list_remove(&eps->entry);
        trl_list_remove(&eps->close.entry);
        trl_list_remove(&eps->grow.entry);
    }
    ofi_unlock(rail);
    free_link(link);
    if (last)
        trl_ofi_ep_set_free(eps);
    ofi_lock(rail);
}

void trl_ofi_link_review(struct ofi_link *link)
{
    if (link->closed && !is_held(link))
        ofi_submit(link->rail, &link->teardown);
}

void trl_ofi_disconnect(struct trl_link *base)
{
    struct ofi_link *link = ofi_link_of(base);
    if (link->joined && link->rail->address.rdma)
        TRL_SLOW_UNDER_LOCK(trl_ofi_fence(link));
    link->closed = link->stopping = link->halted = true;
    /* Any that are left belong to endpoints that have closed. */
    trl_list_each (op, &link->rmas, struct ofi_op, entry) {
        ((struct ofi_reg *)op->work->local.reg)->rmas--;
        trl_freelist_put(&link->rail->freelist, op);
    }
    trl_list_each (exported, &link->exports, struct ofi_export, entry)
        trl_freelist_put(&link->rail->freelist, exported);
    trl_list_init(&link->exports);
    trl_map_free(&link->keys);
    trl_ofi_flows_clear(link);
    if (link->id)
        trl_map_remove(&link->eps->ids, link->id);
    if (link->eps)
        link->eps->live--;
    trl_list_remove(&link->setup.entry);
    ofi_submit(link->rail, &link->teardown);
}

void trl_ofi_links_free(struct ofi_rail *rail)
{
    if (rail->eps && trl_list_empty(&rail->eps->entry))
        trl_list_append(&rail->sets, &rail->eps->entry);
    trl_list_each (eps, &rail->sets, struct ofi_ep_set, entry) {
        if (eps->watched)
            trl_loop_remove(rail->base.env->loop, &eps->watch);
        trl_ofi_ep_set_stop(eps);
        trl_list_each (link, &eps->links, struct ofi_link, entry)
            free_link(link);
        trl_ofi_ep_set_free(eps);
    }
}
