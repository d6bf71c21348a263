/* SPDX-License-Identifier: Apache-2.0 */
/* One domain as a rail: what it can do, and whom it reaches. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/hash.h"
#include "base/os.h"
#include "rail/ofi/ofi.h"

/* Providers size their queues and pools by these. */
#define TX_DEPTH 2048
#define RX_DEPTH 128

_Static_assert(sizeof(struct ofi_address) <= sizeof(((struct trl_blob *)0)->bytes), "must fit");

bool trl_ofi_ip_of(const struct fi_info *info, struct trl_endpoint *ip)
{
    uint32_t format = info->addr_format;
    *ip = (struct trl_endpoint){0};
    return (format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6) &&
           info->src_addr && trl_endpoint_from(ip, info->src_addr);
}

static void close_rail(struct trl_rail *base)
{
    struct ofi_rail *rail = ofi_rail_of(base);
    trl_ofi_links_free(rail);
    for (size_t i = 0; i < OFI_HELD_KEYS; i++)
        trl_ofi_deregister(&rail->held_keys[i]);
    if (rail->domain)
        fi_close(&rail->domain->fid);
    trl_ofi_sockets_forget(rail->sockets);
    if (rail->fabric)
        fi_close(&rail->fabric->fid);
    if (rail->info)
        trl_fi.freeinfo(rail->info);
    if (rail->sink != MAP_FAILED)
        munmap(rail->sink, 1);
    trl_freelist_empty(&rail->freelist);
    free(rail);
}

static int shared_prefix_bits(const struct trl_endpoint *a, const struct trl_endpoint *b)
{
    unsigned bits = a->version == 4 ? 32 : 128;
    while (a->version && bits && !trl_endpoint_same_subnet(a, b, bits))
        bits--;
    return a->version ? (int)bits : 0;
}

static int reach(struct trl_rail *base, const struct trl_route *route)
{
    const struct ofi_address *ours = &ofi_rail_of(base)->address;
    struct ofi_address theirs;
    char provider[sizeof(theirs.provider)];
    if (route->address->size != sizeof(theirs))
        return trl_fail(TRL_EPROTO, "the peer's ofi rail has a malformed address");
    memcpy(&theirs, route->address->bytes, sizeof(theirs));
    trl_text_copy(provider, sizeof(provider), theirs.provider, sizeof(theirs.provider));
    if (strcmp(provider, ours->provider) != 0 || theirs.wire_protocol != ours->wire_protocol)
        return trl_fail(TRL_ENOTSUP,
                        "the peer's provider, %s, does not speak the protocol of %s here; use one "
                        "provider and one release of libfabric",
                        provider, ours->provider);
    if (theirs.address_format != ours->address_format || theirs.ip.version != ours->ip.version)
        return trl_fail(TRL_ENOTSUP, "the peer's domain has another kind of address");
    if (theirs.rdma != ours->rdma || theirs.endpoints != ours->endpoints)
        return trl_fail(TRL_ENOTSUP,
                        "the peer has ofi_rdma=%u ofi_endpoints=%u, and this node ofi_rdma=%u "
                        "ofi_endpoints=%u; make them equal",
                        theirs.rdma, theirs.endpoints, ours->rdma, ours->endpoints);
    if (theirs.host != ours->host)
        return trl_fail(TRL_ENOTSUP, "one of the two domains reaches only its own host");
    if (theirs.vni && ours->vni && theirs.vni != ours->vni)
        return trl_fail(TRL_ENOTSUP,
                        "the peer has the VNI %u, and this node %u; launch both with one in common "
                        "(Slurm: --network=job_vni), and name it in ofi_vni",
                        theirs.vni, ours->vni);
    return 1 + 8 * shared_prefix_bits(&ours->ip, &theirs.ip) +
           4 * (theirs.function == ours->function) + 2 * (theirs.domain_hash == ours->domain_hash) +
           (theirs.ordinal == ours->ordinal);
}

/* Shared memory reaches only this boot of the kernel, and loopback only this network namespace. */
static uint64_t host_id(bool by_network)
{
    char boot_id[36];
    uint64_t network = trl_host_identity(boot_id);
    return trl_hash(boot_id, sizeof(boot_id), by_network ? network : 0) | 1;
}

static void set_address(struct ofi_rail *rail, bool rdma, unsigned ordinal)
{
    const struct fi_info *info = rail->info;
    const char *domain = info->domain_attr->name;
    struct ofi_address *address = &rail->address;
    bool efa = ofi_provider_is(info, "efa");
    snprintf(address->provider, sizeof(address->provider), "%s",
             efa ? info->fabric_attr->name : info->fabric_attr->prov_name);
    address->wire_protocol = info->ep_attr->protocol;
    address->address_format = info->addr_format;
    /* EFA's names follow the PCI addresses, whose order on a card differs between instances. */
    address->domain_hash = efa ? 0 : (uint32_t)trl_hash(domain, strlen(domain), 0);
    address->function = (uint8_t)trl_ofi_nic_function(info);
    address->ordinal = (uint8_t)ordinal;
    address->rdma = rdma;
    address->endpoints = (uint8_t)rail->base.env->settings->ofi_endpoints;
    bool loopback = trl_ofi_ip_of(info, &address->ip) && trl_endpoint_is_loopback(&address->ip);
    address->host = loopback || rail->needs_shm_lock ? host_id(loopback) : 0;
}

static void set_caps(struct ofi_rail *rail)
{
    const struct trl_settings *settings = rail->base.env->settings;
    struct trl_rail_caps *caps = &rail->base.caps;
    bool rdma = rail->address.rdma, native = rail->base.nic.flags & TRL_RAIL_NATIVE_RDMA;
    uint64_t frag_max = trl_min(TRL_MIB, rdma ? rail->info->ep_attr->max_msg_size : TRL_MIB);
    caps->flags = TRL_RAIL_NO_HANGUP | (rdma ? TRL_RAIL_PINS | TRL_RAIL_SHARED : TRL_RAIL_SOFT);
    caps->kinds = native ? (1U << TRL_MEM_KINDS) - 1 : 1U << TRL_MEM_HOST;
    caps->packet_max = OFI_PACKET_SIZE - sizeof(struct ofi_header);
    caps->flags |= settings->ofi_rotate ? TRL_RAIL_IN_TURN : 0;
    caps->flags |= settings->ofi_eager < 0 ? TRL_RAIL_NEVER_EAGER : 0;
    caps->eager_max = settings->ofi_eager < 0 ? 0 : (uint32_t)settings->ofi_eager;
    caps->inline_max = caps->pool_write_max = caps->pool_read_max = caps->eager_max;
    caps->host = caps->device = (struct trl_rail_pace){
        .frag_min = trl_min(64 * TRL_KIB, frag_max),
        .frag_max = frag_max,
        .window = 4 * TRL_MIB,
        .blocks = 1024,
        .concurrency = 1,
    };
}

static void describe(struct ofi_rail *rail)
{
    uint32_t version = trl_fi.version(), flags = rail->base.nic.flags;
    bool native = flags & TRL_RAIL_NATIVE_RDMA;
    const char *protocol = rail->address.rdma ? native ? "RDMA" : "emulated RDMA"
                           : rail->traits.emulates_rdma
                               ? "send/receive, since the device lacks RDMA"
                               : "send/receive";
    snprintf(rail->base.detail, sizeof(rail->base.detail), "libfabric %u.%u, %s; %s%s%s%s",
             FI_MAJOR(version), FI_MINOR(version), rail->address.provider, protocol,
             native && rail->info->caps & FI_HMEM && !rail->traits.copies_with_cuda ? ", GPU memory"
                                                                                    : "",
             flags & TRL_RAIL_IN_ORDER_128 ? ", 128 bytes in order" : "",
             rail->wait_fds ? "" : ", polled");
}

static const struct trl_rail_ops ops = {
    .close = close_rail,
    .reach = reach,
    .offer = trl_ofi_offer,
    .answer = trl_ofi_answer,
    .join = trl_ofi_join,
    .disconnect = trl_ofi_disconnect,
    .reg = trl_ofi_reg,
    .key_export = trl_ofi_key_export,
    .key_limit = trl_ofi_key_limit,
    .key_invalidate = trl_ofi_key_invalidate,
    .send = trl_ofi_send,
    .post = trl_ofi_post,
    .poll = trl_ofi_poll,
    .arm = trl_ofi_arm,
};

static bool rxm_shares_receives(void)
{
    const char *shared = getenv("FI_OFI_RXM_USE_SRX");
    return shared && !strcmp(shared, "1");
}

static void read_capabilities(struct ofi_rail *rail)
{
    struct fi_info *info = rail->info;
    info->tx_attr->op_flags = 0; /* each operation passes its own flags */
    info->tx_attr->size = trl_min(info->tx_attr->size, TX_DEPTH);
    info->rx_attr->size = trl_min(info->rx_attr->size, RX_DEPTH);
    rail->pins = ofi_provider_pins(info);
    rail->needs_shm_lock = ofi_provider_is(info, "shm");
    rail->iov_max = (unsigned)trl_max(
        1, trl_min(OFI_IOV_MAX, trl_min(info->tx_attr->iov_limit, info->tx_attr->rma_iov_limit)));
    /* cxi reports the size that its sends carry, and by default refuses it on writes. With a shared
     * receive queue, verbs takes such a write for a message, and delivers an old one again. */
    rail->completion_data = info->domain_attr->cq_data_size >= sizeof(uint32_t) &&
                            !ofi_provider_is(info, "cxi") &&
                            !(ofi_provider_is(info, "verbs;ofi_rxm") && rxm_shares_receives());
    /* rxm cuts a larger message up, and never returns from closing with half of one received. */
    rail->buffer_size =
        rail->pins || info->ep_attr->protocol == FI_PROTO_RXM ? OFI_PACKET_SIZE : OFI_REQUEST_SIZE;
}

static int open_fabric(struct ofi_rail *rail)
{
    struct fi_info *info = rail->info;
    struct ofi_spare_fds spare;
    int status = trl_ofi_spare_fds(&spare);
    if (status)
        return status;
    int code = trl_fi.fabric(info->fabric_attr, &rail->fabric, NULL);
    if (code) {
        rail->fabric = NULL;
        return trl_fi_fail(code, "cannot open the fabric %s", info->fabric_attr->name);
    }
    if (!rail->pins)
        return trl_ofi_sockets_enrol(&spare, -1, &rail->sockets);
    code = fi_domain(rail->fabric, info, &rail->domain, NULL);
    if (code) {
        rail->domain = NULL;
        return trl_fi_fail(code, "cannot open the domain %s%s", info->domain_attr->name,
                           rail->address.vni ? " with this job's service and VNI (see ofi_vni)"
                                             : "");
    }
    trl_ofi_nic_configure_domain(rail);
    return TRL_OK;
}

/* Many of a provider's limits show only as an endpoint opens. A NIC's stay open from here on. */
static int open_endpoints(struct ofi_rail *rail)
{
    struct ofi_ep_set *eps;
    int status = trl_ofi_ep_set_open(rail, &eps);
    if (status && status != TRL_ELIMIT && rail->wait_fds) {
        rail->wait_fds = false;
        status = trl_ofi_ep_set_open(rail, &eps);
    }
    if (status)
        return status;
    rail->traits = eps->traits;
    if (rail->pins)
        rail->eps = eps;
    else
        trl_ofi_ep_set_free(eps);
    return TRL_OK;
}

/* Where the peer's CPU serves RMA anyway, send/receive does as well, and its keys end at once. */
static void settle_protocol(struct ofi_rail *rail)
{
    bool native = rail->address.rdma && rail->pins && !rail->traits.emulates_rdma;
    rail->address.rdma &= native || rail->base.env->settings->ofi_rdma == 1;
    rail->keys_fence &= native;
    rail->base.nic.flags = native ? TRL_RAIL_NATIVE_RDMA : 0;
    rail->base.nic.flags |= native && rail->traits.in_order_128 ? TRL_RAIL_IN_ORDER_128 : 0;
    rail->ops.stop = rail->address.rdma ? trl_ofi_stop : NULL;
    rail->ops.dereg = rail->address.rdma ? trl_ofi_dereg : NULL;
    rail->base.address.size = sizeof(rail->address);
    memcpy(rail->base.address.bytes, &rail->address, sizeof(rail->address));
}

/* Up to 2.6, rxm posts a buffer to a connection that it has just freed, if a message arrived as the
 * endpoint closed. A shared receive queue avoids that, and only the environment can ask for one. */
static bool would_crash_on_closing(const struct fi_info *info)
{
    return ofi_provider_is(info, "verbs;ofi_rxm") && trl_fi.version() < FI_VERSION(2, 7) &&
           !rxm_shares_receives();
}

/* Through shared memory a peer's CPU could touch this process after the endpoint has closed. Before
 * 1.20, only the environment can turn that off. */
static bool would_outlast_closing(const struct fi_info *info)
{
    const char *shm = getenv("FI_EFA_ENABLE_SHM_TRANSFER");
    return ofi_provider_is(info, "efa") && trl_fi.version() < FI_VERSION(1, 20) &&
           (!shm || strcmp(shm, "0") != 0);
}

static int start(struct ofi_rail *rail, bool rdma, unsigned ordinal)
{
    struct fi_info *info = rail->info;
    if (would_crash_on_closing(info))
        return trl_fail(TRL_ENOTSUP, "this libfabric's rxm can crash when a link closes; set "
                                     "FI_OFI_RXM_USE_SRX=1, or use the verbs rail");
    if (would_outlast_closing(info))
        return trl_fail(TRL_ENOTSUP,
                        "this libfabric's efa uses shared memory, which a revoke cannot "
                        "stop; use libfabric 1.20, or set FI_EFA_ENABLE_SHM_TRANSFER=0");
    read_capabilities(rail);
    if (info->ep_attr->max_msg_size < rail->buffer_size)
        return trl_fail(TRL_ENOTSUP, "the provider's messages hold %zu bytes, and %u are needed",
                        info->ep_attr->max_msg_size, rail->buffer_size);
    set_address(rail, rdma, ordinal);
    int status = trl_ofi_nic_prepare(rail);
    if (!status)
        status = open_fabric(rail);
    return status ? status : open_endpoints(rail);
}

int trl_ofi_domain_open(const struct trl_rail_env *env, const struct fi_info *info, bool rdma,
                        unsigned ordinal, struct trl_rail **out)
{
    struct ofi_rail *rail = calloc(1, sizeof(*rail));
    if (!rail)
        return trl_fail_memory();
    rail->ops = ops;
    rail->base.ops = &rail->ops;
    rail->base.env = env;
    rail->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    rail->opened = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    trl_list_init(&rail->sets);
    trl_list_init(&rail->regs);
    trl_list_init(&rail->closed_regs);
    trl_control_job_init(&rail->rekey, trl_ofi_rekey);
    rail->sink = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    rail->info = trl_fi.dupinfo(info);
    int status =
        rail->info && rail->sink != MAP_FAILED ? start(rail, rdma, ordinal) : trl_fail_memory();
    if (status) {
        close_rail(&rail->base);
        return status;
    }
    settle_protocol(rail);
    set_caps(rail);
    describe(rail);
    *out = &rail->base;
    return TRL_OK;
}
