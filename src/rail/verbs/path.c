/* SPDX-License-Identifier: Apache-2.0 */
/* Which of a peer's addresses a port reaches, and the path between the two. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/interface.h"
#include "rail/verbs/verbs.h"

#define HOP_LIMIT 64
#define SERVICE_LEVELS 16
/* DSCP 26 with ECN, which NVIDIA's recipes for RoCE make the lossless class. */
#define LOSSLESS_CLASS 106

enum nearness {
    OUT_OF_REACH,
    MAYBE_ON_LINK,
    ROUTED,
    SAME_SUBNET
};

_Static_assert(8 * ROUTED == TRL_REACH_ROUTED, "a route is what the core takes as sure");

int trl_verbs_check_address(const struct verbs_port *port, const struct verbs_address *peer)
{
    if (!peer->gid_count || peer->gid_count > VERBS_GIDS || peer->mtu < IBV_MTU_256 ||
        peer->mtu > IBV_MTU_4096 || !peer->reads || !peer->qps || peer->qps > VERBS_QPS_MAX)
        return trl_fail(TRL_EPROTO, "the peer's RDMA address is malformed");
    if (peer->link_layer != port->address.link_layer)
        return trl_fail(TRL_ECONNECT, "of %s and the peer's port, one is InfiniBand and one RoCE",
                        port->name);
    return TRL_OK;
}

static bool same_prefix(const uint8_t *a, const uint8_t *b, unsigned bits)
{
    unsigned whole = bits / 8, rest = bits % 8;
    return !memcmp(a, b, whole) && (!rest || !((a[whole] ^ b[whole]) >> (8 - rest)));
}

/* ---- RoCE ----------------------------------------------------------------------------------- */

/* Connecting a datagram socket looks the route up and sends nothing. */
static bool has_route(const struct trl_endpoint *from, struct trl_endpoint to)
{
    struct sockaddr_storage source, target;
    to.port = VERBS_ROCE_PORT;
    unsigned size = trl_endpoint_to(from, &source);
    trl_endpoint_to(&to, &target);
    int fd = socket(source.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return true;
    /* An address that cannot be bound is another namespace's, whose routes cannot be seen. */
    bool routed = bind(fd, (struct sockaddr *)&source, size) ||
                  !connect(fd, (struct sockaddr *)&target, size);
    close(fd);
    return routed;
}

static enum nearness roce_nearness(const struct verbs_gid *ours, uint32_t interface,
                                   const struct verbs_gid *theirs)
{
    enum verbs_family family = trl_verbs_family(ours->raw);
    struct trl_endpoint from = trl_verbs_endpoint(ours->raw, 0);
    struct trl_endpoint to = trl_verbs_endpoint(theirs->raw, 0);
    char name[IF_NAMESIZE], taken[IF_NAMESIZE];
    if (family != trl_verbs_family(theirs->raw))
        return OUT_OF_REACH;
    if (family == VERBS_LINK_LOCAL)
        return MAYBE_ON_LINK;
    if ((ours->prefix_bits && same_prefix(ours->raw, theirs->raw, ours->prefix_bits)) ||
        (theirs->prefix_bits && same_prefix(ours->raw, theirs->raw, theirs->prefix_bits)))
        return SAME_SUBNET;
    if (!has_route(&from, to))
        return OUT_OF_REACH;
    /* RDMA takes only routes through its own interface, and otherwise tries the local link. */
    bool detour = ours->prefix_bits && if_indextoname(interface, name) &&
                  trl_interface_detour(name, &from, &to, taken);
    return detour ? MAYBE_ON_LINK : ROUTED;
}

static int match_roce(const struct verbs_port *port, const struct verbs_address *peer,
                      uint8_t *ours, uint8_t *theirs)
{
    const struct verbs_address *own = &port->address;
    enum nearness best = OUT_OF_REACH;
    for (uint8_t i = 0; i < own->gid_count; i++) {
        for (uint8_t j = 0; j < peer->gid_count && best != SAME_SUBNET; j++) {
            enum nearness nearness =
                roce_nearness(&own->gids[i], port->interfaces[i], &peer->gids[j]);
            if (nearness > best) {
                best = nearness;
                *ours = i;
                *theirs = j;
            }
        }
    }
    if (best == OUT_OF_REACH)
        return trl_fail(TRL_ECONNECT,
                        "%s has no route to the peer's RoCE addresses; put both on one subnet, or "
                        "add a route",
                        port->name);
    return (int)best;
}

/* ---- InfiniBand ----------------------------------------------------------------------------- */

/* A routable GID has its floating LID amid the subnet's prefix. */
static bool same_subnet(const uint8_t *a, const uint8_t *b)
{
    return !memcmp(a + 6, b + 6, 2) &&
           (trl_verbs_floating_lid(a) || trl_verbs_floating_lid(b) || !memcmp(a, b, 8));
}

static int match_infiniband(const struct verbs_port *port, const struct verbs_address *peer,
                            uint8_t *ours, uint8_t *theirs)
{
    const struct verbs_address *own = &port->address;
    /* Separate fabrics often keep the default prefix. Their managers may tell them apart. */
    if (same_subnet(own->gids[0].raw, peer->gids[0].raw))
        return own->sm_lid == peer->sm_lid ? SAME_SUBNET : MAYBE_ON_LINK;
    *ours = own->gid_count - 1;
    *theirs = peer->gid_count - 1;
    if (trl_verbs_floating_lid(own->gids[*ours].raw) &&
        trl_verbs_floating_lid(peer->gids[*theirs].raw))
        return ROUTED;
    return trl_fail(TRL_ECONNECT,
                    "%s and the peer's port are on different InfiniBand subnets, with no floating "
                    "LIDs for a router",
                    port->name);
}

static int match_partitions(const struct verbs_port *port, const struct verbs_address *peer,
                            uint8_t *ours, uint8_t *theirs)
{
    for (*ours = 0; *ours < VERBS_PKEYS; ++*ours) {
        for (*theirs = 0; *theirs < VERBS_PKEYS; ++*theirs) {
            unsigned a = port->address.pkeys[*ours].value, b = peer->pkeys[*theirs].value;
            if (!((a ^ b) & ~VERBS_FULL_MEMBER) && (a | b) > VERBS_FULL_MEMBER)
                return TRL_OK;
        }
    }
    return trl_fail(TRL_ECONNECT,
                    "%s (%#x) and the peer's port (%#x) share no partition of which one is a full "
                    "member; set TENSORRAIL_VERBS_PKEY on both",
                    port->name, port->address.pkeys[0].value, peer->pkeys[0].value);
}

/* ---- Both ----------------------------------------------------------------------------------- */

int trl_verbs_match(const struct verbs_port *port, const struct verbs_address *peer,
                    struct verbs_choice *ours, struct verbs_choice *theirs)
{
    int status = match_partitions(port, peer, &ours->pkey, &theirs->pkey);
    ours->gid = theirs->gid = 0;
    if (status)
        return status;
    return port->address.link_layer == IBV_LINK_LAYER_INFINIBAND
               ? match_infiniband(port, peer, &ours->gid, &theirs->gid)
               : match_roce(port, peer, &ours->gid, &theirs->gid);
}

int trl_verbs_reach(struct trl_rail *rail, const struct trl_route *route)
{
    const struct verbs_port *port = verbs_port_of(rail);
    const struct verbs_address *own = &port->address;
    struct verbs_address peer = {0};
    struct verbs_choice ours, theirs;
    if (route->address->size == sizeof(peer))
        memcpy(&peer, route->address->bytes, sizeof(peer));
    int status = trl_verbs_check_address(port, &peer);
    int nearness = status ? status : trl_verbs_match(port, &peer, &ours, &theirs);
    if (nearness < 0)
        return nearness;
    /* Among equally near ports, pair like with like: clusters wire those to the same switch. */
    return 8 * nearness + 4 * (own->name_hash == peer.name_hash) +
           2 * (own->ordinal == peer.ordinal) + (own->number == peer.number);
}

uint8_t trl_verbs_traffic_class(const struct verbs_port *port, unsigned asked,
                                const struct ibv_sa_path_rec *hint)
{
    int64_t given = port->rail.env->settings->verbs_traffic_class;
    if (port->global_class >= 0)
        return (uint8_t)port->global_class;
    if (given >= 0)
        return (uint8_t)given;
    if (asked)
        return (uint8_t)(asked - 1);
    if (hint && hint->traffic_class)
        return hint->traffic_class;
    return port->address.link_layer == IBV_LINK_LAYER_ETHERNET ? LOSSLESS_CLASS : 0;
}

static uint8_t service_level(const struct verbs_port *port, unsigned asked)
{
    int64_t given = port->rail.env->settings->verbs_service_level;
    return (uint8_t)(given >= 0 ? given : asked ? (asked - 1) % SERVICE_LEVELS : 0);
}

struct verbs_path trl_verbs_path(const struct verbs_port *port, const struct verbs_address *own,
                                 struct verbs_choice ours, const struct verbs_address *peer,
                                 struct verbs_choice theirs, unsigned asked)
{
    const struct verbs_gid *from = &own->gids[ours.gid], *to = &peer->gids[theirs.gid];
    bool routed = own->link_layer == IBV_LINK_LAYER_INFINIBAND && !same_subnet(from->raw, to->raw);
    struct verbs_path path = {
        .ah = {.dlid = routed ? trl_verbs_floating_lid(to->raw) : peer->lid,
               .sl = service_level(port, asked),
               .port_num = own->number,
               .is_global = routed || own->needs_grh || peer->needs_grh,
               .grh = {.sgid_index = from->index,
                       .hop_limit = HOP_LIMIT,
                       .traffic_class = trl_verbs_traffic_class(port, asked, NULL)}},
        .mtu = (enum ibv_mtu)trl_min(own->mtu, peer->mtu),
        .pkey_index = own->pkeys[ours.pkey].index,
        .reads = (uint8_t)trl_min(peer->reads, (uint64_t)port->device.max_qp_init_rd_atom),
    };
    memcpy(path.ah.grh.dgid.raw, to->raw, sizeof(to->raw));
    return path;
}
