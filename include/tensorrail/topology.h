/* SPDX-License-Identifier: Apache-2.0 */
/* Which NICs are near which GPUs. The rules of tensorrail.h hold here too. */
#ifndef TENSORRAIL_TOPOLOGY_H
#define TENSORRAIL_TOPOLOGY_H

#include <tensorrail/tensorrail.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRL_NICS_MAX 1024 /* NICs placed in one call */

typedef struct trl_topology trl_topology;

struct trl_topology_opts {
    uint32_t struct_size;
    uint32_t flags;       /* none yet */
    const char *xml_file; /* another machine, from `lstopo --whole-io FILE.xml`; default this one */
};

/* Reads the machine with hwloc, which is loaded now. Without hwloc, or without a PCI tree, it still
 * succeeds, and knows of no GPU. */
TRL_API int trl_topology_open(const struct trl_topology_opts *opts, trl_topology **topology);
TRL_API void trl_topology_close(trl_topology *topology);

struct trl_nic_place {
    uint32_t struct_size;
    uint32_t group;    /* numbered from 0, in the order of the PCI tree */
    uint32_t rank;     /* in the group, from 0; equal ranks pair up across like hosts */
    int32_t numa_node; /* -1 if unknown */
    uint64_t gpus;     /* bit i: the topology's GPU i uses this group */
};

/*
 * Groups NICs into multi-rail devices, and returns the number of groups. Each GPU takes the NICs
 * that are nearest to it, and GPUs that are equally near divide them, or share them if there are
 * too few. Any other NIC is a group of its own. `nics` are PCI addresses or sysfs folders, such as
 * trl_rail_info.pci_path; one that is unknown or empty is no error. Only places[0].struct_size need
 * be set; it is the array's stride.
 */
TRL_API int trl_topology_place(const trl_topology *topology, const char *const *nics, int count,
                               struct trl_nic_place *places);

/* GPUs are numbered in the order of the PCI tree, which need not be CUDA's. At most 64 count. */
TRL_API int trl_topology_gpu_count(const trl_topology *topology);
/* The GPU's PCI address, such as "0000:3b:00.0", or NULL. Lives as long as the topology. */
TRL_API const char *trl_topology_gpu(const trl_topology *topology, int index);

/* Draws the tree of GPUs and of these NICs, with their names and groups, in lines of text. Like
 * snprintf, it returns the whole length, and cuts what does not fit. */
TRL_API int trl_topology_draw(const trl_topology *topology, const char *const *nics,
                              const char *const *names, int count, char *text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
