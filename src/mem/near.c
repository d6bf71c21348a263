/* SPDX-License-Identifier: Apache-2.0 */
/* Which of a node's rails are nearest to a GPU. */
#include "base/log.h"
#include "mem/region.h"
#include "mem/topology/tree.h"

/* A connection uses rails of one type at a time, so only those are compared. */
static uint64_t rails_like(const struct trl_memory *memory, unsigned rail)
{
    uint64_t rails = 0;
    for (unsigned i = 0; i < memory->domain_count; i++)
        if (memory->domains[i].rail && memory->domains[i].type == memory->domains[rail].type)
            rails |= trl_bit(i);
    return rails;
}

static bool has_choice(const struct trl_memory *memory)
{
    for (unsigned i = 0; i < memory->domain_count; i++)
        if (memory->domains[i].rail && *memory->domains[i].pci &&
            rails_like(memory, i) != trl_bit(i))
            return true;
    return false;
}

/* Unlike a placement, it shares nothing out among GPUs: the rails may be one GPU's share
 * already. */
static uint64_t nearest(const struct trl_memory *memory, const struct trl_topology *topology,
                        int gpu, uint64_t rails)
{
    uint64_t found = 0;
    for (int at = gpu; at >= 0 && !found; at = topology->branches[at].parent)
        for (unsigned i = 0; i < memory->domain_count; i++)
            if (rails & trl_bit(i) &&
                trl_tree_holds(topology, at, trl_tree_find(topology, memory->domains[i].pci)))
                found |= trl_bit(i);
    return found ? found : rails;
}

int trl_memory_near(struct trl_memory *memory, struct trl_device device, uint64_t *near)
{
    const struct trl_mem_kind *kind = trl_mem_kinds[device.kind];
    *near = UINT64_MAX;
    if (!kind->describe || device.index >= TRL_COUNT(memory->near) || !has_choice(memory))
        return TRL_OK;
    /* Threads that race here find the same answer. */
    *near = memory->near[device.index];
    if (*near)
        return TRL_OK;
    struct trl_device_info info = {.struct_size = sizeof(info)};
    struct trl_topology *topology;
    int status = kind->describe(device.index, &info);
    if (!status)
        status = trl_topology_open(NULL, &topology);
    if (status)
        return status;
    int gpu = trl_tree_find(topology, info.pci);
    if (gpu < 0)
        trl_log(TRL_LOG_INFO, "GPU %s is not in the PCI tree, so its bytes take every NIC. %s",
                info.pci, topology->reason);
    for (unsigned i = 0; i < memory->domain_count; i++)
        *near |= nearest(memory, topology, gpu, rails_like(memory, i));
    trl_topology_close(topology);
    memory->near[device.index] = *near;
    return TRL_OK;
}
