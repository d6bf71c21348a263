/* SPDX-License-Identifier: Apache-2.0 */
/* What is particular to a provider's NIC: where it sits, its options, and its errors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/os.h"
#include "rail/ofi/ofi.h"

/* From fi_ext.h and fi_cxi_ext.h, which older releases lack. */
enum {
    EFA_OPTIONS = -(0xefa << 16),
    EFA_EMULATED_READ = EFA_OPTIONS + 1,
    EFA_EMULATED_WRITE = EFA_OPTIONS + 2,
    EFA_WRITE_IN_ORDER_128 = EFA_OPTIONS + 6,
    EFA_HOMOGENEOUS_PEERS = EFA_OPTIONS + 7,
    EFA_UNSOLICITED_WRITE_RECV = EFA_OPTIONS + 8,
    CXI_OPTIONS = -(0xccc << 16),
    CXI_SET_MR_MATCH_EVENTS = CXI_OPTIONS + 3,
    CXI_SET_OPTIMIZED_MRS = CXI_OPTIONS + 5,
    CXI_SET_PROV_KEY_CACHE = CXI_OPTIONS + 7,
};

struct cxi_nic_attr {
    uint32_t version, address, service, vni;
};

struct cxi_domain_ops {
    void (*unused[2])(void);
    int (*use_descriptors)(struct fid *domain, bool enable);
};

struct cxi_auth_key {
    uint32_t service;
    uint16_t vni;
};

/* The efa fabric's code for a peer that its device reached, and its handshake did not. */
#define EFA_HANDSHAKE_UNANSWERED 4126
/* From this model on, the devices of one card share its bandwidth. */
#define EFA_SHARED_CARD 0xefa3

static const char efa_advice[] = "check that the security groups of both instances allow all "
                                 "traffic to and from each other, outbound too";
static const char cxi_advice[] = "check that both ends have the same VNI; see ofi_vni";

static const char *device_of(const struct fi_info *info)
{
    const struct fid_nic *nic = info->nic;
    return nic && nic->device_attr && nic->device_attr->name ? nic->device_attr->name
                                                             : info->domain_attr->name;
}

static void read_line(const char *folder, const char *name, const char *file, char *line, int size)
{
    char path[512];
    snprintf(path, sizeof(path), "%s/%s/%s/%s", trl_rdma_sysfs(), folder, name, file);
    FILE *stream = fopen(path, "re");
    if (!stream || !fgets(line, size, stream))
        line[0] = '\0';
    line[strcspn(line, "\n")] = '\0';
    if (stream)
        fclose(stream);
}

/* An EFA device's GUID ends with three bytes that name its card, and one for its function there. */
static uint32_t efa_place(const struct fi_info *info)
{
    char guid[32];
    read_line("class/infiniband", device_of(info), "node_guid", guid, sizeof(guid));
    if (strlen(guid) != strlen("0000:0000:0000:0000"))
        return 0;
    return (uint32_t)(strtoul(guid + 10, NULL, 16) << 16 | strtoul(guid + 15, NULL, 16));
}

unsigned trl_ofi_nic_function(const struct fi_info *info)
{
    return ofi_provider_is(info, "efa") ? efa_place(info) & 0xff : 0;
}

/* No provider has a number that is unique across hosts, so one is made from the kernel's boot. */
static uint64_t guid_of(const struct fi_info *info)
{
    const struct fi_device_attr *device = info->nic ? info->nic->device_attr : NULL;
    char boot_id[36];
    trl_host_identity(boot_id);
    uint32_t card = ofi_provider_is(info, "efa") && device && device->device_id &&
                            strtoul(device->device_id, NULL, 16) >= EFA_SHARED_CARD
                        ? efa_place(info) >> 8
                        : 0;
    uint64_t chip = card ? card : trl_hash(device_of(info), strlen(device_of(info)), 0);
    return trl_hash(boot_id, sizeof(boot_id), chip);
}

/* A launcher lists a step's VNI and then its job's. The provider would take the first, which
 * another step cannot reach. */
static int choose_vni(struct ofi_rail *rail)
{
    struct fi_domain_attr *domain = rail->info->domain_attr;
    const struct cxi_nic_attr *nic = rail->info->nic ? rail->info->nic->prov_attr : NULL;
    const char *list = getenv("SLINGSHOT_VNIS"), *second = list ? strchr(list, ',') : NULL;
    uint16_t vni = (uint16_t)rail->base.env->settings->ofi_vni;
    if (vni && !nic)
        return trl_fail(TRL_ENOTSUP, "this libfabric does not name the NIC's service, which "
                                     "ofi_vni needs; put the VNI first in SLINGSHOT_VNIS");
    if (!nic)
        return TRL_OK;
    if (!vni && second)
        vni = (uint16_t)strtoul(second + 1, NULL, 10);
    rail->address.vni = vni ? vni : (uint16_t)nic->vni;
    if (!vni)
        return TRL_OK;
    struct cxi_auth_key *key = calloc(1, sizeof(*key));
    if (!key)
        return trl_fail_memory();
    key->service = nic->service;
    key->vni = vni;
    free(domain->auth_key);
    domain->auth_key = (uint8_t *)key;
    domain->auth_key_size = sizeof(*key);
    return TRL_OK;
}

int trl_ofi_nic_prepare(struct ofi_rail *rail)
{
    static const char *const kinds[] = {"infiniband", "cxi", "net"};
    struct fi_info *info = rail->info;
    struct trl_nic *nic = &rail->base.nic;
    bool efa = ofi_provider_is(info, "efa"), cxi = ofi_provider_is(info, "cxi");
    for (size_t i = 0; i < TRL_COUNT(kinds) && !nic->pci_path[0]; i++)
        rail->base.caps.numa_node = trl_nic_locate(nic, kinds[i], device_of(info));
    if (info->nic && info->nic->link_attr && info->nic->link_attr->speed)
        nic->speed_mbps = (uint32_t)(info->nic->link_attr->speed / 1000000);
    nic->guid = guid_of(info);
    rail->base.caps.advice = efa ? efa_advice : cxi ? cxi_advice : NULL;
    /* efa grants a descriptor that it never arms, and cxi's costs latency and can miss an event. */
    rail->wait_fds = !efa && !cxi && !rail->needs_shm_lock;
    rail->keys_fence = efa;
    if (!cxi)
        return TRL_OK;
    /* Messages land in host memory. With FI_HMEM, each buffer that the provider adds for unexpected
     * ones would be a call to CUDA, which may wait for the kernel that waits for the message. */
    info->rx_attr->caps &= ~FI_HMEM;
    return choose_vni(rail);
}

void trl_ofi_nic_configure_domain(struct ofi_rail *rail)
{
    struct fid *domain = &rail->domain->fid;
    void *ops = NULL;
    if (!ofi_provider_is(rail->info, "cxi"))
        return;
    /* Otherwise it looks up each op's memory by address, and maps it if its cache is off. */
    if (!fi_open_ops(domain, "dom_ops_v3", 0, &ops, NULL))
        ((const struct cxi_domain_ops *)ops)->use_descriptors(domain, true);
    /* With these, a key that was closed refuses every access, and never comes back. Match events
     * would only speed the close up, and the provider aborts if they come faster than polls. */
    rail->keys_fence = ofi_needs(rail, FI_MR_PROV_KEY) &&
                       !fi_control(domain, CXI_SET_MR_MATCH_EVENTS, &(bool){false}) &&
                       !fi_control(domain, CXI_SET_OPTIMIZED_MRS, &(bool){false}) &&
                       !fi_control(domain, CXI_SET_PROV_KEY_CACHE, &(bool){false});
}

static bool set_option(struct fid_ep *endpoint, int name, bool value)
{
    return !fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, name, &value, sizeof(value));
}

/* A release that cannot say has no native write. */
static bool emulates(struct fid_ep *endpoint, int name)
{
    bool value = true;
    return fi_getopt(&endpoint->fid, FI_OPT_ENDPOINT, name, &value, &(size_t){sizeof(value)}) ||
           value;
}

/* P5en's devices write in order. They refuse the option only because they may deliver a write's
 * bytes twice before it completes, which harms no one who leaves them alone until then. */
static bool is_p5en(void)
{
    char product[64];
    read_line("devices/virtual/dmi", "id", "product_name", product, sizeof(product));
    return !strcmp(product, "p5en.48xlarge");
}

void trl_ofi_nic_configure_endpoint(struct ofi_ep_set *eps, enum ofi_role role)
{
    const struct fi_info *info = eps->rail->info;
    struct fid_ep *endpoint = eps->endpoints[role];
    bool efa = ofi_provider_is(info, "efa");
    /* A CUDA copy could wait behind the very kernel that waits for the transfer. Releases before
     * 1.18 lack the option, and efa then offers FI_HMEM only with GPUDirect. */
    if ((efa || ofi_provider_is(info, "cxi")) && info->caps & FI_HMEM &&
        trl_fi.api >= FI_VERSION(1, 18))
        eps->traits.copies_with_cuda |= !set_option(endpoint, OFI_OPT_CUDA_API_PERMITTED, false);
    if (!efa)
        return;
    /* Through shared memory a peer's CPU could touch this process after a key has closed. */
    set_option(endpoint, OFI_OPT_SHARED_MEMORY_PERMITTED, false);
    /* Writes that take no receive buffer could overflow the completion queue. */
    if (info->mode & FI_RX_CQ_DATA)
        set_option(endpoint, EFA_UNSOLICITED_WRITE_RECV, false);
    if (role != OFI_DATA || !(info->caps & FI_RMA))
        return;
    eps->traits.emulates_rdma =
        emulates(endpoint, EFA_EMULATED_READ) || emulates(endpoint, EFA_EMULATED_WRITE);
    if (eps->traits.emulates_rdma)
        return;
    /* Otherwise the first RMA to a peer waits for its CPU to answer a handshake. */
    set_option(endpoint, EFA_HOMOGENEOUS_PEERS, true);
    eps->traits.in_order_128 = set_option(endpoint, EFA_WRITE_IN_ORDER_128, true) || is_p5en();
}

void trl_ofi_nic_explain(const struct ofi_ep_set *eps, const struct fi_cq_err_entry *error)
{
    const struct ofi_rail *rail = eps->rail;
    char buffer[OFI_REASON_MAX] = "";
    const char *text =
        fi_cq_strerror(eps->cq, error->prov_errno, error->err_data, buffer, sizeof(buffer));
    if (rail->base.caps.advice &&
        (error->err == FI_EHOSTUNREACH || error->prov_errno == EFA_HANDSHAKE_UNANSWERED))
        trl_error_set("the NIC cannot reach the peer; %s (%s)", rail->base.caps.advice,
                      text ? text : "");
    else
        trl_error_set("a transfer failed: %s (%s)",
                      trl_fi.strerror(error->err > 0 ? error->err : FI_EOTHER), text ? text : "");
}
