/* SPDX-License-Identifier: Apache-2.0 */
/* Answers about devices, ports and neighbours. */
#include <endian.h>

#include "fabric.h"

#define GID_TABLE 255
#define WIDTH_4X 2
#define SPEED_EDR 32 /* 100 Gbit/s on four lanes; each later one is the next bit */
#define SPEED_NDR 128
#define PHYSICAL_DISABLED 3
#define PHYSICAL_UP 5

int on_device(struct request *request)
{
    struct sn_device *device = &request->message->device;
    struct host *host = host_get(device->host);
    if (!host || device->index >= nic_count)
        return ENODEV;
    const struct nic *nic = &host->nics[device->index];
    device->count = nic_count;
    device->provider = nic->profile->provider;
    device->mlx5 = nic->profile->mlx5;
    device->data_direct = nic->profile->mlx5 && nic->spec.data_direct;
    device->discard = nic->spec.discard;
    device->guid = guid_of(nic->ports);
    memcpy(device->name, nic->name, sizeof(device->name));
    memcpy(device->sysfs, sysfs_root, sizeof(device->sysfs));
    data_direct_path(nic->index, device->pci_path, sizeof(device->pci_path));
    return 0;
}

int on_resolve(struct request *request)
{
    struct sn_message *message = request->message;
    struct port *from = port_with_gid(&message->route.from);
    bool ours = false;
    if (!from || !from->nic->profile->ethernet)
        return EADDRNOTAVAIL;
    for (uint32_t i = 0; i < gid_count(from); i++) {
        struct ibv_gid_entry entry = gid_at(from, i);
        ours |=
            entry.ndev_ifindex == 1 && !memcmp(&entry.gid, &message->route.from, sizeof(entry.gid));
    }
    if (!ours)
        return EADDRNOTAVAIL;
    counted.resolutions++;
    message->wait = neighbour_wait(from, &message->route.to);
    message->number = from->number;
    message->route.traffic_class = (uint8_t)from->nic->spec.cm_class;
    return 0;
}

int on_query_device(struct request *request)
{
    const struct nic *nic = request->context->nic;
    const struct profile *profile = nic->profile;
    request->message->device_attr = (struct ibv_device_attr){
        .fw_ver = "1.0.0",
        .node_guid = htobe64(guid_of(nic->ports)),
        .sys_image_guid = htobe64(guid_of(nic->ports)),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~UINT64_C(4095),
        .vendor_id = profile->vendor,
        .vendor_part_id = nic->spec.part ? (uint32_t)nic->spec.part : profile->part,
        .max_qp = profile->provider == SN_VERBS ? (int)SN_BELLS / 2 : (int)nic->spec.endpoints,
        .max_qp_wr = (int)profile->depth_max,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT |
                            (profile->announces_windows ? IBV_DEVICE_MEM_WINDOW : 0),
        .max_sge = (int)profile->sge_max,
        .max_sge_rd = (int)profile->sge_max,
        .max_cq = 1 << 24,
        .max_cqe = (1 << 22) - 1,
        .max_mr = 1 << 24,
        .max_pd = 1 << 23,
        .max_qp_rd_atom = (int)profile->reads,
        .max_qp_init_rd_atom = (int)profile->reads,
        .max_res_rd_atom = (int)(profile->reads * SN_BELLS / 2),
        .max_mw = profile->announces_windows ? 1 << 24 : 0,
        .max_srq = profile->srq ? 1 << 23 : 0,
        .max_srq_wr = profile->srq ? (int)profile->depth_max - 1 : 0,
        .max_srq_sge = profile->srq ? (int)profile->sge_max : 0,
        .max_pkeys = profile->ethernet ? 1 : PKEYS_MAX,
        .phys_port_cnt = (uint8_t)nic->spec.ports,
    };
    return 0;
}

static int gid_table_size(const struct port *port)
{
    if (port->net < 0)
        return 0;
    return port->nic->profile->ethernet ? GID_TABLE : 8;
}

int on_query_port(struct request *request)
{
    struct nic *nic = request->context->nic;
    const struct port *port = port_get(nic, request->message->number);
    if (!port)
        return EINVAL;
    bool ethernet = nic->profile->ethernet;
    uint8_t link_layer = ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    uint32_t speed = SPEED_EDR;
    for (int64_t gbps = nic->spec.gbps ? nic->spec.gbps : nic->profile->gbps; gbps >= 200;
         gbps /= 2)
        speed *= 2;
    request->message->port.speed = speed;
    request->message->port.attr = (struct ibv_port_attr){
        .state = port->state,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = (enum ibv_mtu)(63 - __builtin_clzll((uint64_t)nic->spec.mtu / 128)),
        .gid_tbl_len = gid_table_size(port),
        .max_msg_sz = MESSAGE_MAX,
        .pkey_tbl_len = ethernet ? 1 : PKEYS_MAX,
        .lid = lid_of(port),
        .sm_lid = lid_of(port) ? (uint16_t)nic->spec.sm_lid : 0,
        .active_width = WIDTH_4X,
        .active_speed = (uint8_t)trl_min(speed, SPEED_NDR),
        .phys_state = port->state == IBV_PORT_DOWN ? PHYSICAL_DISABLED : PHYSICAL_UP,
        .link_layer = nic->profile->provider == SN_VERBS ? link_layer : IBV_LINK_LAYER_UNSPECIFIED,
        .flags = ethernet ? IBV_QPF_GRH_REQUIRED : 0,
    };
    return 0;
}

/* A page of the entries of one port, or with port 0 of all. */
int on_query_gids(struct request *request)
{
    struct sn_message *message = request->message;
    struct nic *nic = request->context->nic;
    const struct port *only = port_get(nic, message->number);
    uint32_t seen = 0;
    if (message->number && (!only || message->gids.skip >= (uint32_t)gid_table_size(only)))
        return EINVAL;
    for (const struct port *port = nic->ports; port < nic->ports + nic->spec.ports; port++)
        for (uint32_t i = 0; (!only || port == only) && i < gid_count(port); i++)
            if (seen++ >= message->gids.skip && message->gids.count < SN_GID_PAGE)
                message->gids.entries[message->gids.count++] = gid_at(port, i);
    return 0;
}

int on_query_pkey(struct request *request)
{
    struct sn_message *message = request->message;
    const struct port *port = port_get(request->context->nic, message->number);
    if (!port || message->value >= (port->nic->profile->ethernet ? 1 : PKEYS_MAX))
        return EINVAL;
    message->value = pkey_at(port, message->value);
    return 0;
}
