/* SPDX-License-Identifier: Apache-2.0 */
/* Reads a port's state, and chooses the GIDs and partitions that it offers its peers. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rail/verbs/verbs.h"

#define IPV4_AT 12 /* in a GID */
/* One query lists the valid entries of every port. libibverbs takes a table of under 64 KiB. */
#define GID_TABLE_MAX (UINT16_MAX / sizeof(struct ibv_gid_entry))
#define ROUTABLE_GID 1 /* where a subnet manager puts the GID with a floating LID */
#define DEFAULT_PKEY 0xffff

/* What a query of the port finds. */
struct port_state {
    struct verbs_address address;
    uint32_t interfaces[VERBS_GIDS];
    struct ibv_port_attr attr;
    long gbps;
};

enum verbs_family trl_verbs_family(const uint8_t *gid)
{
    static const uint8_t mapped[IPV4_AT] = {[10] = 0xff, 0xff};
    if (!memcmp(gid, mapped, sizeof(mapped)))
        return VERBS_IPV4;
    return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80 ? VERBS_LINK_LOCAL : VERBS_IPV6;
}

struct trl_endpoint trl_verbs_endpoint(const uint8_t *gid, uint32_t interface)
{
    enum verbs_family family = trl_verbs_family(gid);
    size_t skip = family == VERBS_IPV4 ? IPV4_AT : 0;
    struct trl_endpoint endpoint = {.version = family == VERBS_IPV4 ? 4 : 6,
                                    .scope = family == VERBS_LINK_LOCAL ? interface : 0};
    memcpy(endpoint.ip, gid + skip, sizeof(endpoint.ip) - skip);
    return endpoint;
}

uint16_t trl_verbs_floating_lid(const uint8_t *gid)
{
    return (uint16_t)(gid[4] << 8 | gid[5]);
}

/* 0 if no interface of this network namespace has the address. */
static uint8_t prefix_bits_of(const struct ifaddrs *interfaces, const uint8_t *gid)
{
    struct trl_endpoint wanted = trl_verbs_endpoint(gid, 0), address, mask;
    size_t size = wanted.version == 4 ? 4 : 16;
    for (const struct ifaddrs *at = interfaces; at; at = at->ifa_next) {
        if (!at->ifa_addr || !at->ifa_netmask || !trl_endpoint_from(&address, at->ifa_addr) ||
            address.version != wanted.version || memcmp(address.ip, wanted.ip, size) != 0 ||
            !trl_endpoint_from(&mask, at->ifa_netmask))
            continue;
        int bits = wanted.version == 4 ? 8 * IPV4_AT : 0;
        for (size_t i = 0; i < size; i++)
            bits += __builtin_popcount(mask.ip[i]);
        return (uint8_t)bits;
    }
    return 0;
}

static void add_gid(struct port_state *state, const struct ibv_gid_entry *entry, uint8_t bits)
{
    struct verbs_address *address = &state->address;
    if (address->gid_count == VERBS_GIDS || entry->gid_index > UINT8_MAX)
        return;
    struct verbs_gid *gid = &address->gids[address->gid_count];
    *gid = (struct verbs_gid){.prefix_bits = bits, .index = (uint8_t)entry->gid_index};
    memcpy(gid->raw, entry->gid.raw, sizeof(gid->raw));
    state->interfaces[address->gid_count++] = entry->ndev_ifindex;
}

/*
 * The table lists the addresses of every network namespace, and another pod's go when that pod
 * does. So a port uses this namespace's, or if it has none here, those of the NIC's own interface,
 * which come first in the table.
 */
static void add_roce_gids(const struct ibv_gid_entry *table, size_t count,
                          const struct ifaddrs *interfaces, struct port_state *state)
{
    for (int local = 1; local >= 0 && !state->address.gid_count; local--) {
        for (int family = VERBS_IPV4; family >= VERBS_LINK_LOCAL; family--) {
            for (const struct ibv_gid_entry *entry = table; entry != table + count; entry++) {
                if (entry->gid_type != IBV_GID_TYPE_ROCE_V2 ||
                    (int)trl_verbs_family(entry->gid.raw) != family)
                    continue;
                uint8_t bits = prefix_bits_of(interfaces, entry->gid.raw);
                if (local ? bits != 0 : entry->ndev_ifindex == table->ndev_ifindex)
                    add_gid(state, entry, bits);
            }
        }
    }
}

static void choose_gids(const struct ibv_gid_entry *table, size_t count, int64_t wanted,
                        struct port_state *state)
{
    bool roce = state->address.link_layer == IBV_LINK_LAYER_ETHERNET;
    struct ifaddrs *interfaces = NULL;
    if (roce && getifaddrs(&interfaces))
        interfaces = NULL;
    state->address.gid_count = 0;
    memset(state->address.gids, 0, sizeof(state->address.gids));
    if (roce && wanted < 0)
        add_roce_gids(table, count, interfaces, state);
    for (const struct ibv_gid_entry *entry = table; entry != table + count; entry++) {
        bool routable = entry->gid_index == ROUTABLE_GID && trl_verbs_floating_lid(entry->gid.raw);
        if (wanted >= 0 ? entry->gid_index == wanted : !roce && (!entry->gid_index || routable))
            add_gid(state, entry, prefix_bits_of(interfaces, entry->gid.raw));
    }
    if (interfaces)
        freeifaddrs(interfaces);
}

static int read_gids(const struct verbs_port *port, struct port_state *state)
{
    /* Job scripts give an index for RoCE on every cluster, and NCCL ignores it on InfiniBand. */
    int64_t wanted = state->address.link_layer == IBV_LINK_LAYER_ETHERNET
                         ? port->rail.env->settings->verbs_gid_index
                         : -1;
    struct ibv_gid_entry *table = calloc(GID_TABLE_MAX, sizeof(*table));
    if (!table)
        return trl_fail_memory();
    ssize_t count = trl_ibv.query_gid_table(port->context, table, GID_TABLE_MAX, 0, sizeof(*table));
    size_t own = 0;
    for (ssize_t i = 0; i < count; i++)
        if (table[i].port_num == port->address.number)
            table[own++] = table[i];
    choose_gids(table, own, wanted, state);
    free(table);
    if (count < 0)
        return trl_fail_errno((int)-count, "cannot read the GID table of %s", port->name);
    if (state->address.gid_count)
        return TRL_OK;
    if (wanted >= 0)
        return trl_fail(TRL_ENOTSUP,
                        "%s has no GID at index %d; unset TENSORRAIL_VERBS_GID_INDEX and "
                        "NCCL_IB_GID_INDEX, or pick one that `ibv_devinfo -v` lists",
                        port->name, (int)wanted);
    return trl_fail(TRL_ENOTSUP,
                    "%s has no RoCE v2 GID; give its network interface (see `rdma link`) an IP "
                    "address",
                    port->name);
}

/* Two limited members of a partition cannot talk, so full memberships come first. */
static int read_pkeys(const struct verbs_port *port, struct port_state *state)
{
    struct verbs_pkey *pkeys = state->address.pkeys, limited[VERBS_PKEYS];
    unsigned wanted = (unsigned)port->rail.env->settings->verbs_pkey & ~VERBS_FULL_MEMBER;
    int64_t place = port->rail.env->settings->verbs_pkey_index;
    size_t count = 0, limited_count = 0;
    memset(pkeys, 0, sizeof(state->address.pkeys));
    if (state->address.link_layer == IBV_LINK_LAYER_ETHERNET) {
        pkeys->value = DEFAULT_PKEY;
        return TRL_OK;
    }
    for (uint16_t index = 0; index < state->attr.pkey_tbl_len && count < VERBS_PKEYS; index++) {
        __be16 raw = 0;
        trl_ibv.query_pkey(port->context, port->address.number, index, &raw);
        struct verbs_pkey pkey = {ntohs(raw), index};
        unsigned partition = pkey.value & ~VERBS_FULL_MEMBER;
        if (!partition || (wanted && partition != wanted) || (place >= 0 && index != place))
            continue;
        if (pkey.value & VERBS_FULL_MEMBER)
            pkeys[count++] = pkey;
        else if (limited_count < VERBS_PKEYS)
            limited[limited_count++] = pkey;
    }
    for (size_t i = 0; i < limited_count && count < VERBS_PKEYS; i++)
        pkeys[count++] = limited[i];
    if (count)
        return TRL_OK;
    if (place >= 0)
        return trl_fail(TRL_ENOTSUP,
                        "%s has no such partition at index %d (TENSORRAIL_VERBS_PKEY_INDEX or "
                        "NCCL_IB_PKEY); pick one from %s/ports/%u/pkeys",
                        port->name, (int)place, port->context->device->ibdev_path,
                        port->address.number);
    if (!wanted)
        return trl_fail(TRL_ENOTSUP, "%s is in no partition; see the subnet manager's", port->name);
    return trl_fail(TRL_ENOTSUP,
                    "%s is not in the partition %#x; unset TENSORRAIL_VERBS_PKEY, or pick one "
                    "from %s/ports/%u/pkeys",
                    port->name, wanted, port->context->device->ibdev_path, port->address.number);
}

static int query(const struct verbs_port *port, struct port_state *state, bool partitions)
{
    struct verbs_address *address = &state->address;
    struct ibv_port_attr attr = {0};
    char rate[32];
    trl_assert_unlocked();
    int error = trl_ibv.query_port(port->context, address->number, (void *)&attr);
    if (error)
        return trl_fail_errno(error, "cannot query %s", port->name);
    bool ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    if (!ethernet && (attr.state == IBV_PORT_INIT || attr.state == IBV_PORT_ARMED))
        return trl_fail(TRL_ENOTSUP,
                        "port %s waits for a subnet manager; start one, such as opensm",
                        port->name);
    if (attr.state != IBV_PORT_ACTIVE && attr.state != IBV_PORT_ACTIVE_DEFER)
        return trl_fail(TRL_ENOTSUP, "port %s is down; check its cable%s", port->name,
                        ethernet ? ", and bring up its network interface (see `rdma link`)"
                                 : " and its switch port (see `ibstat`)");

    state->attr = attr;
    /* The attributes that this query returns have no room for XDR's speed. */
    snprintf(rate, sizeof(rate), "ports/%u/rate", address->number);
    state->gbps = trl_sysfs_number(port->context->device->ibdev_path, rate);
    address->link_layer = ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    address->lid = attr.lid;
    address->sm_lid = attr.sm_lid;
    address->mtu = (uint8_t)attr.active_mtu;
    address->needs_grh = ethernet || (attr.flags & IBV_QPF_GRH_REQUIRED);
    int status = read_gids(port, state);
    return status || !partitions ? status : read_pkeys(port, state);
}

int trl_verbs_refresh(struct verbs_port *port, struct trl_runner *runner, bool partitions)
{
    struct port_state state = {.address = port->address};
    if (*port->failure)
        return trl_fail(TRL_ESYSTEM, "%s", port->failure);
    runner->unlock(runner);
    int status = query(port, &state, partitions || port->unusable);
    runner->lock(runner);
    port->unusable = status != TRL_OK;
    if (status)
        return status;
    port->address = state.address;
    memcpy(port->interfaces, state.interfaces, sizeof(port->interfaces));
    port->message_max = state.attr.max_msg_sz;
    port->rail.nic.speed_mbps = state.gbps > 0 ? 1000 * (uint32_t)state.gbps : 0;
    port->rail.address.size = sizeof(port->address);
    memcpy(port->rail.address.bytes, &port->address, sizeof(port->address));
    return TRL_OK;
}
