/* SPDX-License-Identifier: Apache-2.0 */
/* The variables that job scripts set for NCCL's own transport and for aws-ofi-nccl, as settings. */
#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "plugin.h"

#define SECONDS_MAX 1000000
#define TIMEOUT_S 30 /* the library's default */
#define ACK_TIMEOUT_MAX 31

struct tuning tuning;

/* A number that is a setting as it stands. `unset` is what NCCL takes for none. */
static const struct mapping {
    const char *variable, *setting;
    int least, most, unset;
} mappings[] = {
    {"NCCL_IB_TC", "verbs_traffic_class", 0, 255, -1},
    {"NCCL_IB_SL", "verbs_service_level", 0, 15, -1},
    {"NCCL_IB_PKEY", "verbs_pkey_index", 0, 0xffff, -1},
    {"NCCL_IB_GID_INDEX", "verbs_gid_index", 0, 255, -1},
    {"NCCL_IB_TIMEOUT", "verbs_ack_timeout", 0, ACK_TIMEOUT_MAX, -1},
    {"NCCL_IB_RETRY_CNT", "verbs_retries", 0, 7, -1},
    {"NCCL_IB_QPS_PER_CONNECTION", "verbs_qps", 1, 8, -1},
    {"NCCL_IB_PCI_RELAXED_ORDERING", "verbs_relaxed_ordering", 0, 1, 2},
    {"NCCL_IB_ADAPTIVE_ROUTING", "verbs_adaptive_routing", 0, 1, -2},
};

/* Those that are read elsewhere. */
static const char *const others[] = {"NCCL_IB_HCA",
                                     "NCCL_IB_DISABLE",
                                     "NCCL_IB_MERGE_NICS",
                                     "OFI_NCCL_PROTOCOL",
                                     "OFI_NCCL_NET_LATENCY",
                                     "OFI_NCCL_DISABLE_DMABUF",
                                     "OFI_NCCL_GDR_FLUSH_DISABLE"};

/* Variables with these beginnings are meant for a transport, and not for the rest of NCCL. */
static const char *const families[] = {"NCCL_IB_", "OFI_NCCL_", "NCCL_SOCKET_NTHREADS",
                                       "NCCL_NSOCKS_PERTHREAD"};

/* The library's own variable wins. `origin` is the variable that the value is from, or NULL. */
static void choose(const char *setting, const char *value, const char *origin)
{
    char own[64];
    snprintf(own, sizeof(own), "TENSORRAIL_%s", setting);
    for (char *at = own; *at; at++)
        *at = (char)toupper(*at);
    size_t used = strlen(tuning.settings);
    if (!variable(own))
        snprintf(tuning.settings + used, sizeof(tuning.settings) - used, " %s=%s", setting, value);
    else if (origin)
        warn("%s is ignored, since %s is set", origin, own);
}

static void choose_number(const char *setting, long long number, const char *origin)
{
    char value[24];
    snprintf(value, sizeof(value), "%lld", number);
    choose(setting, value, origin);
}

static void map(const struct mapping *mapping)
{
    const char *text = variable(mapping->variable);
    char *end;
    long long number = text ? strtoll(text, &end, 0) : mapping->unset;
    if (text && (end == text || (number < mapping->least && number != mapping->unset))) {
        warn("%s is ignored; give a number from %d to %d", mapping->variable, mapping->least,
             mapping->most);
    } else if (number != mapping->unset) {
        if (number > mapping->most)
            warn("%s counts as %d, which is the most", mapping->variable, mapping->most);
        choose_number(mapping->setting, number > mapping->most ? mapping->most : number,
                      mapping->variable);
    }
}

/* Whoever raises NCCL_IB_TIMEOUT wants a job to outlast that long an outage. */
static void outlast_retries(void)
{
    long long exponent = variable_number("NCCL_IB_TIMEOUT", -1);
    long long retries = variable_number("NCCL_IB_RETRY_CNT", 7);
    if (exponent < 0)
        return;
    long long seconds = !exponent || exponent > ACK_TIMEOUT_MAX
                            ? SECONDS_MAX / 2
                            : (4096LL << exponent) * (retries < 7 ? retries + 1 : 8) / TRL_SEC + 1;
    if (seconds > TIMEOUT_S) {
        choose_number("timeout", seconds, NULL);
        choose_number("peer_timeout", 2 * seconds, NULL);
    }
}

static bool is_on(const char *name)
{
    const char *text = variable(name);
    return text && (!strcasecmp(text, "true") || variable_number(name, 0));
}

static void map_aws(void)
{
    const char *protocol = variable("OFI_NCCL_PROTOCOL"),
               *latency = variable("OFI_NCCL_NET_LATENCY");
    if (protocol && (!strcasecmp(protocol, "RDMA") || !strcasecmp(protocol, "SENDRECV")))
        choose_number("ofi_rdma", !strcasecmp(protocol, "RDMA"), "OFI_NCCL_PROTOCOL");
    else if (protocol)
        warn("OFI_NCCL_PROTOCOL is ignored; give RDMA or SENDRECV");
    if (is_on("OFI_NCCL_DISABLE_DMABUF"))
        choose("dmabuf", "0", "OFI_NCCL_DISABLE_DMABUF");
    tuning.dmabuf = variable_number("TENSORRAIL_DMABUF", !is_on("OFI_NCCL_DISABLE_DMABUF"));
    tuning.flush = !is_on("OFI_NCCL_GDR_FLUSH_DISABLE") && !is_on("NCCL_GDR_FLUSH_DISABLE");
    /* NCCL keeps whole microseconds. */
    tuning.latency_us = (float)variable_number("OFI_NCCL_NET_LATENCY", -1);
    if (latency && tuning.latency_us < 0)
        warn("OFI_NCCL_NET_LATENCY is ignored; give microseconds");
}

/* Where NCCL's needs differ from the library's defaults. */
static void choose_defaults(void)
{
    /* In an all-to-all, every rank of the job dials this node. */
    choose("max_peers", "1000000", NULL);
    /* NCCL stops polling whenever it waits for the GPU. */
    choose("nap", "200us", NULL);
    /* One thread serves all of NCCL's comms, and must not copy its 128 KiB steps as well. */
    choose("tcp_near", "64K", NULL);
    /* NCCL waits for a whole step, so a worker that is held up should have little of it. */
    choose("tcp_window", "2M", NULL);
    /* Each rank has two threads that spin. Where the library would start 8 workers, 6 do better. */
    cpu_set_t cpus;
    if (!sched_getaffinity(0, sizeof(cpus), &cpus) && CPU_COUNT(&cpus) >= 8)
        choose("workers", "6", NULL);
}

static bool is_obeyed(const char *name)
{
    for (size_t i = 0; i < COUNT(mappings); i++)
        if (!strcmp(name, mappings[i].variable))
            return true;
    for (size_t i = 0; i < COUNT(others); i++)
        if (!strcmp(name, others[i]))
            return true;
    return false;
}

static void warn_of_ignored(void)
{
    for (char **entry = environ; *entry; entry++) {
        char name[64];
        size_t length = strspn(*entry, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
        snprintf(name, sizeof(name), "%.*s", (int)length, *entry);
        for (size_t i = 0; i < COUNT(families); i++)
            if (!strncmp(name, families[i], strlen(families[i])) && variable(name) &&
                !is_obeyed(name))
                warn("%s has no effect on this plugin; docs/reference/nccl.md lists the variables "
                     "that do",
                     name);
    }
}

void tuning_load(void)
{
    /* Each device is dialled at its own interface, so one advertised host cannot stand for all. */
    tuning = (struct tuning){.settings = "advertise="};
    choose_defaults();
    for (size_t i = 0; i < COUNT(mappings); i++)
        map(&mappings[i]);
    outlast_retries();
    map_aws();
    /* Before version 9 of the ABI the library flushes, and has to know too. */
    if (is_on("NCCL_NET_FORCE_FLUSH"))
        choose("force_flush", "1", NULL);
    warn_of_ignored();
}
