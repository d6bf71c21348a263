/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Finds a RoCE peer's neighbour with rdma_cm, for any number of links at once. Left to itself,
 * ibv_modify_qp would block for a second, and give up before Linux repeats a lost ARP request.
 */
#include <errno.h>
#include <string.h>

#include "base/os.h"
#include "rail/verbs/verbs.h"

/* The tries start short: the kernel notices a very quick ARP reply only when one times out. */
#define TRY_MSEC_MIN 5
#define TRY_MSEC_MAX 640

void trl_verbs_resolve_cancel(struct verbs_link *link)
{
    if (link->resolving.id)
        trl_ibv.cm_destroy_id(link->resolving.id);
    link->resolving.id = NULL;
}

/* Where rdma_cm cannot tell, as for another namespace's address, the verbs may still find it. */
static int start_try(struct verbs_link *link)
{
    struct sockaddr_storage source, target;
    struct rdma_cm_id *id;
    trl_endpoint_to(&link->resolving.from, &source);
    trl_endpoint_to(&link->resolving.to, &target);
    if (trl_ibv.cm_create_id(link->port->cm, &id, link, RDMA_PS_TCP))
        return TRL_OK;
    link->resolving.id = id;
    if (!trl_ibv.cm_resolve_addr(id, (void *)&source, (void *)&target, link->resolving.msec))
        return TRL_EAGAIN;
    trl_verbs_resolve_cancel(link);
    return TRL_OK;
}

int trl_verbs_resolve(struct verbs_link *link, unsigned gid)
{
    const uint8_t *from = link->own.address.gids[gid].raw;
    uint32_t interface = link->port->interfaces[gid];
    const union ibv_gid *to = &link->path.ah.grh.dgid;
    trl_assert_unlocked();
    if (!link->port->cm || !memcmp(from, to->raw, sizeof(to->raw)))
        return TRL_OK;
    link->resolving.from = trl_verbs_endpoint(from, interface);
    link->resolving.to = trl_verbs_endpoint(to->raw, interface);
    link->resolving.msec = TRY_MSEC_MIN;
    link->resolving.until = trl_now() + VERBS_RESOLVE_TIME;
    return start_try(link);
}

static int on_address_error(struct verbs_link *link, int error)
{
    char text[TRL_ENDPOINT_TEXT];
    struct trl_endpoint to = link->resolving.to;
    if (error == ETIMEDOUT && trl_now() < link->resolving.until) {
        link->resolving.msec = (int)trl_min(4 * (uint64_t)link->resolving.msec, TRY_MSEC_MAX);
        return start_try(link);
    }
    to.port = VERBS_ROCE_PORT;
    trl_fail_errno(error, "%s cannot reach %s", link->port->name, trl_endpoint_text(&to, text));
    return trl_fail(TRL_ECONNECT, "%s; check the cabling and the routes", trl_last_error());
}

/* The route has the hop limit, and the class that the administrator set with cma_roce_tos. */
static void take_route(struct verbs_link *link, const struct ibv_sa_path_rec *route)
{
    struct ibv_ah_attr *ah = &link->path.ah;
    ah->grh.traffic_class = trl_verbs_traffic_class(link->port, link->own.traffic_class, route);
    ah->grh.hop_limit = route->hop_limit ? route->hop_limit : ah->grh.hop_limit;
    if (link->port->rail.env->settings->verbs_service_level < 0)
        ah->sl = route->sl;
}

static int advance(struct verbs_link *link, enum rdma_cm_event_type type, int error)
{
    struct rdma_cm_id *id = link->resolving.id;
    if (type == RDMA_CM_EVENT_ADDR_RESOLVED && !trl_ibv.cm_resolve_route(id, TRY_MSEC_MAX))
        return TRL_EAGAIN;
    if (type == RDMA_CM_EVENT_ROUTE_RESOLVED && id->route.num_paths > 0)
        take_route(link, id->route.path_rec);
    trl_verbs_resolve_cancel(link);
    return type == RDMA_CM_EVENT_ADDR_ERROR ? on_address_error(link, error) : TRL_OK;
}

/* A link is freed by this same thread, which then destroys its id and that id's events. */
void trl_verbs_take_cm_events(struct trl_control_job *job)
{
    struct verbs_port *port = trl_container(job, struct verbs_port, cm_job);
    struct rdma_cm_event *event;
    verbs_unlock(port);
    if (trl_ibv.cm_get_event(port->cm, &event)) {
        verbs_lock(port);
        if (port->cm_events.ready)
            trl_loop_change(port->rail.env->loop, &port->cm_events, EPOLLIN | EPOLLONESHOT);
        return;
    }
    struct verbs_link *link = event->id->context;
    enum rdma_cm_event_type type = event->event;
    int error = event->status < 0 ? -event->status : EHOSTUNREACH;
    trl_ibv.cm_ack_event(event);
    int status = advance(link, type, error);
    if (status == TRL_EAGAIN)
        verbs_lock(port);
    else
        trl_verbs_resolved(link, status);
    verbs_submit(port, job);
}
