/* SPDX-License-Identifier: Apache-2.0 */
/* Finds the rails to use, learns which reach GPU memory, and groups them into devices. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorrail/topology.h>

#include "plugin.h"

#define UNKNOWN_SPEED_MBPS 10000 /* as NCCL assumes */
#define SPOOL_MIB 256
#define NO_PCI_GROUP UINT32_MAX

struct survey {
    struct interface interfaces[TRL_RAILS_MAX];
    int interface_count;
    struct device rails[TRL_RAILS_MAX]; /* each as if it were a device of its own */
    int indices[TRL_RAILS_MAX];         /* on the surveying node */
    int count;
    bool can_force_flush; /* this version of NCCL has that property */
    bool ignores_hca;     /* on EFA and Slingshot */
};

static const char *after(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static bool same_kind(const char *rail, const char *other)
{
    return !strncmp(rail, other, strcspn(rail, ":"));
}

static int port_of(const char *rail)
{
    return after(rail, "verbs:") ? (int)strtol(strrchr(rail, ':') + 1, NULL, 10) : 0;
}

/* False for a rail that runs on sockets or shared memory, and not on an RDMA adapter. */
static bool name_adapter(const char *rail, char name[RAIL_NAME_MAX])
{
    static const char *const without[] = {"ofi:tcp", "ofi:net", "ofi:sockets", "ofi:udp",
                                          "ofi:shm"};
    const char *start = after(rail, "ofi:") ? strrchr(rail, ':') + 1 : after(rail, "verbs:");
    for (size_t i = 0; i < COUNT(without); i++)
        if (!start || after(rail, without[i]))
            return false;
    /* EFA's domains are named like rdmap16s27-rdm. */
    const char *end = strstr(start, "-rdm");
    snprintf(name, RAIL_NAME_MAX, "%.*s", (int)((end ? end : strchrnul(start, ':')) - start),
             start);
    return true;
}

/* A libfabric domain names no port. */
static bool is_chosen_adapter(const char *rail, struct wiring *wiring)
{
    const char *list = variable("NCCL_IB_HCA");
    char name[RAIL_NAME_MAX];
    return !list || !name_adapter(rail, name) ||
           list_admits(list, name, after(rail, "verbs:") ? port_of(rail) : -1, wiring);
}

static bool has_rail(const struct survey *survey, const char *name)
{
    for (int i = 0; i < survey->count; i++)
        if (!strcmp(survey->rails[i].rails, name))
            return true;
    return false;
}

static bool is_efa_or_cxi(const char *rail)
{
    return after(rail, "ofi:efa") || after(rail, "ofi:cxi");
}

/* aws-ofi-nccl does not read NCCL_IB_HCA, so scripts for it may name another cluster's NICs. */
static bool hca_is_for_other_nics(trl_node *node)
{
    const char *list = variable("NCCL_IB_HCA");
    int found = 0, chosen = 0;
    for (int i = 0; list && *list != '^' && i < trl_node_rail_count(node); i++) {
        struct trl_rail_info rail = TRL_INIT(trl_rail_info);
        char adapter[RAIL_NAME_MAX];
        if (trl_node_rail(node, i, &rail) || !name_adapter(rail.name, adapter))
            continue;
        found += is_efa_or_cxi(rail.name);
        chosen += is_chosen_adapter(rail.name, NULL) &&
                  (is_efa_or_cxi(rail.name) || rail.state != TRL_RAIL_UNUSABLE);
    }
    if (found && !chosen)
        warn("NCCL_IB_HCA is ignored, since it names none of this host's EFA or Slingshot NICs");
    return found && !chosen;
}

/* Which of NCCL's variables is against the rail, or NULL. */
static const char *ruled_out_by(const struct survey *survey, const char *name)
{
    /* Jobs on EFA and Slingshot often set this, to keep NCCL's own verbs transport away. */
    if (variable_number("NCCL_IB_DISABLE", 0) &&
        (after(name, "verbs:") || after(name, "ofi:verbs")))
        return "NCCL_IB_DISABLE rules it out";
    if (survey->ignores_hca && is_efa_or_cxi(name))
        return NULL;
    return is_chosen_adapter(name, NULL) ? NULL : "NCCL_IB_HCA rules it out";
}

/* Why the plugin leaves the rail alone, or NULL. */
static const char *objection(const struct survey *survey, const struct trl_rail_info *rail)
{
    const char *name = rail->name;
    if (rail->state == TRL_RAIL_UNUSABLE)
        return rail->reason;
    if (!strcmp(name, "shm"))
        return "NCCL has its own paths within a host";
    const char *why = ruled_out_by(survey, name);
    if (why)
        return why;
    if (has_rail(survey, name))
        return "it is named twice";
    if (survey->count && !same_kind(survey->rails[0].rails, name))
        return "a better kind of rail is in use";
    return NULL;
}

/* NCCL_NET_FORCE_MERGE names devices, and takes a colon for the start of a port. */
static void name_device(struct device *device, const char *rail)
{
    snprintf(device->name, sizeof(device->name), "%s", strchr(rail, ':') + 1);
    if (device->port == 1)
        *strrchr(device->name, ':') = '\0';
    for (char *colon; (colon = strchr(device->name, ':'));)
        *colon = '/';
}

/* NCCL weighs rings against trees by it. These are the figures that AWS gives NCCL for its cards of
 * 100 Gbit/s, and for the faster ones. For other networks NCCL has its own. */
static float latency_of(const struct trl_rail_info *rail)
{
    if (tuning.latency_us >= 0)
        return tuning.latency_us;
    return !after(rail->name, "ofi:efa") ? 0 : rail->speed_mbps <= 100000 ? 75 : 35;
}

static void take_rail(struct survey *survey, const struct trl_rail_info *rail, int index)
{
    struct device *device = &survey->rails[survey->count];
    survey->indices[survey->count++] = index;
    snprintf(device->rails, sizeof(device->rails), "%s", rail->name);
    if (!strchr(rail->name, ':'))
        return;
    long long speed = variable_number("TENSORRAIL_NCCL_SPEED", rail->speed_mbps);
    device->speed_mbps =
        speed > 0 && speed <= INT_MAX / TRL_RAILS_MAX ? (int)speed : UNKNOWN_SPEED_MBPS;
    device->guid = rail->guid ? rail->guid : (uint64_t)survey->count;
    device->port = port_of(rail->name);
    name_device(device, rail->name);
    memcpy(device->pci_path, rail->pci_path, sizeof(device->pci_path));
    device->numa_node = rail->numa_node;
    device->latency_us = latency_of(rail);
    device->wiring = (struct wiring){NCCL_UNDEFINED, NCCL_UNDEFINED};
    is_chosen_adapter(rail->name, &device->wiring);
    device->in_order = rail->flags & TRL_RAIL_NATIVE_RDMA && rail->flags & TRL_RAIL_IN_ORDER_128;

    long long spool_mib = variable_number("TENSORRAIL_NCCL_SPOOL_MIB", SPOOL_MIB);
    device->spool_limit =
        after(rail->name, "tcp:") && spool_mib > 0 ? (uint64_t)spool_mib << 20 : 0;

    /* Over TCP, peers first dial the interface that carries the payload. */
    struct interface own[TRL_RAILS_MAX];
    char exactly[RAIL_NAME_MAX + 1];
    snprintf(exactly, sizeof(exactly), "=%s", strrchr(rail->name, ':') + 1);
    bool over_tcp = after(rail->name, "tcp:") || after(rail->name, "ofi:tcp:");
    bool has_own = over_tcp && find_interfaces(exactly, own);
    memcpy(device->endpoint, (has_own ? own : survey->interfaces)->endpoint, ENDPOINT_MAX);
}

/* The GPU that NCCL has made current. A probe of any other would cost a context there. */
static bool name_gpu(char *name, size_t size)
{
    const char *chosen = variable("TENSORRAIL_NCCL_GPU");
    if (chosen)
        return snprintf(name, size, "%s", chosen) > 0;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver)
        return false;
    int (*current_gpu)(int *) = (int (*)(int *))dlsym(driver, "cuCtxGetDevice");
    int gpu;
    bool found = current_gpu && !current_gpu(&gpu);
    dlclose(driver);
    return found && snprintf(name, size, "cuda:%d", gpu) > 0;
}

/* NCCL stages for the other rails itself: a copy made here could wait for NCCL's own kernels. */
static void probe_gpudirect(struct survey *survey, trl_node *node)
{
    struct trl_region_info info = TRL_INIT(trl_region_info);
    trl_region *region = NULL;
    char gpu[sizeof(info.device)], adapter[RAIL_NAME_MAX];
    if (!name_adapter(survey->rails[0].rails, adapter))
        return;
    if (variable_number("TENSORRAIL_CHECKSUM", 0)) {
        warn("no GPUDirect: with TENSORRAIL_CHECKSUM, a checksum's kernel could wait for NCCL's");
        return;
    }
    if (!name_gpu(gpu, sizeof(gpu))) {
        inform("no GPUDirect: this thread has no current GPU");
        return;
    }
    if (trl_region_alloc(node, 1, &TRL_INIT(trl_region_opts, .device = gpu), &region) ||
        trl_region_describe(region, &info))
        snprintf(info.reason, sizeof(info.reason), "%s", trl_last_error());
    trl_region_release(region);

    int staged = 0;
    for (int i = 0; i < survey->count; i++) {
        struct device *rail = &survey->rails[i];
        rail->gpudirect = info.direct_rails >> survey->indices[i] & 1;
        rail->needs_flush = info.flush_rails >> survey->indices[i] & 1;
        rail->flush_flags = survey->can_force_flush || !tuning.flush ? TRL_OP_NO_FLUSH : 0;
        staged += !rail->gpudirect;
    }
    if (staged)
        log_at(variable_number("TENSORRAIL_GPUDIRECT", 1) ? NCCL_WARN : NCCL_INFO, __FILE__,
               __LINE__,
               "%d of %d NICs have no GPUDirect, so their traffic crosses host memory: %s", staged,
               survey->count, info.reason);
}

/* A NIC that does not work must not slow a job down unnoticed. But while other verbs ports work,
 * one that is down is most likely just not cabled. */
static void warn_of_unusable(const struct survey *survey, trl_node *node, bool has_rdma)
{
    for (int i = 0; i < trl_node_rail_count(node); i++) {
        struct trl_rail_info rail = TRL_INIT(trl_rail_info);
        char adapter[RAIL_NAME_MAX];
        if (!trl_node_rail(node, i, &rail) && rail.state == TRL_RAIL_UNUSABLE &&
            name_adapter(rail.name, adapter) && !ruled_out_by(survey, rail.name) &&
            (!has_rdma || is_efa_or_cxi(rail.name))) {
            warn("%s is unusable%s: %s", rail.name,
                 has_rdma ? "" : ", and no other RDMA NIC is left", rail.reason);
            return;
        }
    }
}

static nccl_result survey_rails(struct survey *survey, const char *list)
{
    trl_node *node;
    int status = trl_node_open(&TRL_INIT(trl_node_opts, .listen = survey->interfaces[0].endpoint,
                                         .rails = list, .settings = tuning.settings),
                               &node);
    if (status)
        return fail_call(status, "cannot open the rails");
    survey->count = 0;
    survey->ignores_hca = hca_is_for_other_nics(node);
    for (int i = 0; i < trl_node_rail_count(node); i++) {
        struct trl_rail_info rail = TRL_INIT(trl_rail_info);
        const char *why =
            trl_node_rail(node, i, &rail) ? trl_last_error() : objection(survey, &rail);
        if (why)
            inform("not using %s: %s", rail.name, why);
        else
            take_rail(survey, &rail, i);
    }
    bool has_rdma = survey->count && !after(survey->rails[0].rails, "tcp");
    warn_of_unusable(survey, node, has_rdma);
    if (has_rdma)
        probe_gpudirect(survey, node);
    trl_node_close(node);
    return survey->count ? NCCL_OK
                         : fail(NCCL_INVALID_USAGE,
                                "none of the rails \"%s\" is a network rail that NCCL's variables "
                                "allow; NCCL_DEBUG=INFO gives the reasons",
                                list);
}

/* A TCP rail that names no interface stands for all that NCCL would use. */
static nccl_result survey_interfaces(struct survey *survey, const char *given)
{
    bool loose_ofi = after(survey->rails[0].rails, "ofi:tcp:") && !strstr(given, "ofi:tcp:");
    char list[RAIL_LIST_MAX];
    size_t used = 0;
    if (!loose_ofi && !has_rail(survey, "tcp"))
        return NCCL_OK;
    for (int i = 0; i < survey->interface_count; i++)
        used += (size_t)snprintf(list + used, sizeof(list) - used, "%s%stcp:%s", i ? "," : "",
                                 loose_ofi ? "ofi:" : "", survey->interfaces[i].name);
    return survey_rails(survey, list);
}

/* Rails with no place in the PCI tree are as near to one GPU as to another, and go together. */
static nccl_result place_rails(const struct survey *survey, struct trl_nic_place *places)
{
    const char *paths[TRL_RAILS_MAX];
    for (int i = 0; i < survey->count; i++) {
        paths[i] = survey->rails[i].pci_path;
        places[i] = TRL_INIT(trl_nic_place, .group = (uint32_t)i);
    }
    if (survey->count == 1)
        return NCCL_OK;
    trl_topology *topology = NULL;
    int status = trl_topology_open(NULL, &topology);
    if (!status)
        status = trl_topology_place(topology, paths, survey->count, places);
    nccl_result result = status < 0 ? fail_call(status, "cannot group the rails") : NCCL_OK;
    trl_topology_close(topology);
    for (int i = 0; i < survey->count; i++)
        if (!*paths[i])
            places[i] = TRL_INIT(trl_nic_place, .group = NO_PCI_GROUP, .rank = (uint32_t)i);
    return result;
}

static bool comes_before(const struct trl_nic_place *a, const struct trl_nic_place *b)
{
    return a->group != b->group ? a->group < b->group : a->rank < b->rank;
}

/* A GPU's NICs lead to its rail of the fabric, and each to a plane, unless NCCL_IB_HCA says so. */
static void assume_wiring(struct wiring *wiring, const struct trl_nic_place *place)
{
    if (place->gpus && wiring->rail == NCCL_UNDEFINED && wiring->plane == NCCL_UNDEFINED)
        *wiring = (struct wiring){(int)place->group, (int)place->rank};
}

/* With any of these, the user has NCCL do the grouping, or wants none. */
static bool makes_groups(void)
{
    return !variable("NCCL_NET_MERGE_LEVEL") && !variable("NCCL_NET_FORCE_MERGE") &&
           !variable("NCCL_NET_MERGE_POLICY") && variable_number("NCCL_IB_MERGE_NICS", 1);
}

/* In the order of the PCI tree, so that like hosts number and pair their rails alike. */
static nccl_result add_groups(struct survey *survey)
{
    struct trl_nic_place places[TRL_RAILS_MAX];
    const struct device *parts[TRL_RAILS_MAX];
    int order[TRL_RAILS_MAX] = {0}, count = 0, index;
    bool groups = makes_groups();
    /* NCCL fuses devices that have no PCI address at any merge level, and then loses them. */
    bool groups_virtual =
        !variable("NCCL_NET_FORCE_MERGE") && variable_number("NCCL_IB_MERGE_NICS", 1);
    nccl_result result = place_rails(survey, places);
    for (int i = 0; i < survey->count; i++) {
        int at = i;
        assume_wiring(&survey->rails[i].wiring, &places[i]);
        for (; at && comes_before(&places[i], &places[order[at - 1]]); at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    for (int i = 0; i < survey->count && !result; i++) {
        uint32_t group = places[order[i]].group;
        parts[count++] = &survey->rails[order[i]];
        if ((group == NO_PCI_GROUP ? groups_virtual : groups) && i + 1 < survey->count &&
            places[order[i + 1]].group == group)
            continue;
        result = device_add(parts, count, NULL, &index);
        count = 0;
    }
    return result;
}

/* With LL128, a kernel takes 128 bytes as soon as it sees the flag in their last eight. */
static nccl_result rule_out_ll128(const struct survey *survey)
{
    const struct device *unordered = NULL;
    for (int i = 0; i < survey->count; i++)
        if (survey->rails[i].gpudirect && !survey->rails[i].in_order)
            unordered = &survey->rails[i];
    if (!unordered || !may_use_ll128())
        return NCCL_OK;
    const char *protocols = variable("NCCL_PROTO") ? "Simple" : "^LL128";
    warn("%s may reorder the bytes of a write, which LL128 cannot bear; running with NCCL_PROTO=%s",
         unordered->rails, protocols);
    return variable_set("NCCL_PROTO", protocols) ? NCCL_OK : fail_memory();
}

/* EFA's round trips need larger steps than NCCL's own. These are the sizes that AWS runs with. */
static void tune_for_efa(void)
{
    static const char *const sizes[][2] = {{"NCCL_BUFFSIZE", "8388608"},
                                           {"NCCL_P2P_NET_CHUNKSIZE", "524288"},
                                           {"NCCL_NVLS_CHUNKSIZE", "524288"},
                                           {"NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288"}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        if (!variable(sizes[i][0]))
            variable_set(sizes[i][0], sizes[i][1]);
    /* Where two GPUs share a PCIe switch, each would otherwise use the other's NICs too. */
    if (makes_groups() && !variable("NCCL_NETDEVS_POLICY"))
        variable_set("NCCL_NETDEVS_POLICY", "max:1");
}

nccl_result discover(int version)
{
    const char *rails = variable("TENSORRAIL_RAILS"), *names = variable("NCCL_SOCKET_IFNAME");
    struct survey *survey = calloc(1, sizeof(*survey));
    if (!survey)
        return fail_memory();
    rails = rails ? rails : "auto";
    survey->can_force_flush = version >= 9;
    survey->interface_count = find_interfaces(names, survey->interfaces);
    nccl_result result =
        survey->interface_count
            ? survey_rails(survey, rails)
            : fail(NCCL_INVALID_USAGE,
                   "no running interface with an address suits NCCL_SOCKET_IFNAME=%s%s; "
                   "`ip address` lists them, and a link-local IPv6 address does not count",
                   names ? names : "",
                   variable("NCCL_SOCKET_FAMILY") ? " and NCCL_SOCKET_FAMILY" : "");
    if (!result)
        result = survey_interfaces(survey, rails);
    if (!result)
        result = add_groups(survey);
    if (!result)
        result = rule_out_ll128(survey);
    if (!result && after(survey->rails[0].rails, "ofi:efa") && survey->rails[0].gpudirect)
        tune_for_efa();
    free(survey);
    return result;
}
