/* SPDX-License-Identifier: Apache-2.0 */
/* The table of settings, with their defaults and ranges, and its parser. */
#include "base/settings.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <tensorrail/observe.h>

#include "base/abi.h"
#include "base/os.h"

#define WORKERS_BY_DEFAULT_MAX 8

struct unit {
    const char *suffix;
    double scale;
};

struct form {
    const char *example;
    struct unit units[6];
};

static const struct form count = {"a whole number", {{"", 1}}};
static const struct form flag = {"0 or 1", {{"", 1}}};
static const struct form place = {"HOST, HOST:PORT or [IPV6]:PORT", {{0}}};
static const struct form folder = {"a folder", {{0}}};
static const struct form bytes = {"a size such as 512K or 4M",
                                  {{"", 1}, {"K", TRL_KIB}, {"M", TRL_MIB}, {"G", TRL_GIB}}};
static const struct form duration = {"a duration such as 30, 1.5s, 200ms or 50us",
                                     {{"", 1e9}, {"s", 1e9}, {"ms", 1e6}, {"us", 1e3}}};

struct setting {
    const char *name;
    size_t offset;
    const struct form *form;
    const char *standard, *least, *most;
    const char *meaning;
};

#define FIELD(name) #name, offsetof(struct trl_settings, name)

static const struct setting table[] = {
    {FIELD(advertise), &place, "", NULL, NULL,
     "the HOST or HOST:PORT that others dial, if that is not where the node listens"},
    {FIELD(timeout), &duration, "30s", "1ms", "1000000s",
     "the timeout of an op or a connect that is given none; a transfer counts it from its last "
     "progress"},
    {FIELD(peer_timeout), &duration, "60s", "100ms", "1000000s",
     "how long a peer may be silent on every rail before it is lost"},
    {FIELD(link_timeout), &duration, "500ms", "50ms", "3600s",
     "how long one rail may be silent, while another answers, before its link is reset"},
    {FIELD(linger), &duration, "30s", "0", "3600s",
     "how long a close waits until the peer has the messages that were sent"},
    {FIELD(spin), &duration, "50us", "0", "10s",
     "how long a waiting thread polls before it sleeps"},
    {FIELD(nap), &duration, "1ms", "20us", "10ms",
     "how often the progress thread checks whether your threads still poll, and takes over if not"},
    {FIELD(max_peers), &count, "4096", "1", "1000000", "the most connections that a node accepts"},
    {FIELD(checksum), &flag, "0", "0", "1",
     "1 compares checksums of the source and the destination of every op"},
    {FIELD(workers), &count, "0", "0", "64",
     "threads that copy for each shm or tcp rail; 0 is one for each core, up to 8"},
    {FIELD(stage_size), &bytes, "2M", "64K", "64M",
     "the size of one bounce buffer; two peers use the smaller of their values"},
    {FIELD(stage_limit), &bytes, "256M", "64K", "64G",
     "the most memory in bounce buffers for the node's own ops; its peers' get as much again"},
    {FIELD(gpudirect), &flag, "1", "0", "1",
     "0 stages GPU memory on RDMA rails, and does not register it with the NIC"},
    {FIELD(dmabuf), &flag, "1", "0", "1",
     "0 registers GPU memory through nvidia-peermem only, and never as a dma-buf"},
    {FIELD(force_flush), &flag, "0", "0", "1",
     "1 flushes after RDMA into any GPU, and not only into those known to need it"},
    {FIELD(metrics_dir), &folder, "", NULL, NULL,
     "a folder in which each node keeps its metrics, for node_exporter's textfile collector"},
    {FIELD(metrics_interval), &duration, "10s", "10ms", "3600s",
     "how often a node rewrites its file in metrics_dir"},

    {FIELD(tcp_streams), &count, "0", "0", "64",
     "sockets that carry a TCP link's large transfers; 0 is one for each worker"},
    {FIELD(tcp_window), &bytes, "8M", "1M", "1G",
     "the most bytes in flight on each of a TCP link's sockets for large transfers"},
    {FIELD(tcp_near), &bytes, "256K", "0", "1M",
     "the largest TCP fragment that the waiting thread copies itself, without a worker"},

    {FIELD(shm_ptrace), &flag, "1", "0", "1",
     "0 stages plain host memory on shm, and does not read it with process_vm_readv"},
    {FIELD(shm_device_ipc), &flag, "1", "0", "1",
     "0 stages GPU memory on shm, and neither maps a peer's nor shares this node's"},

    {FIELD(verbs_gid_index), &count, "-1", "-1", "255",
     "the entry of the GID table to use on RoCE; -1 chooses one for each link"},
    {FIELD(verbs_windows), &flag, "1", "0", "1",
     "0 gives peers the key of a whole registration, and binds no memory window for a grant"},
    {FIELD(verbs_traffic_class), &count, "-1", "-1", "255",
     "the traffic class, which is 4 times the DSCP; -1 takes the port's, or else 106 on RoCE"},
    {FIELD(verbs_service_level), &count, "-1", "-1", "15",
     "the service level; -1 is 0 on InfiniBand, and the route's on RoCE"},
    {FIELD(verbs_pkey), &count, "0", "0", "0xffff",
     "the InfiniBand partition, such as 0x8001; 0 takes the first that both ports may use"},
    {FIELD(verbs_pkey_index), &count, "-1", "-1", "0xffff",
     "the InfiniBand partition, by its index in the port's table; -1 is any"},
    {FIELD(verbs_qps), &count, "0", "0", "8",
     "queue pairs for a link's data; 0 is 2, or 4 on a bond and from 800 Gb/s"},
    {FIELD(verbs_relaxed_ordering), &flag, "1", "0", "1",
     "0 registers memory without PCIe relaxed ordering"},
    {FIELD(verbs_adaptive_routing), &count, "-1", "-1", "1",
     "1 writes large messages so that adaptive routing can spread them; -1 does so on InfiniBand"},
    {FIELD(verbs_ack_timeout), &count, "-1", "-1", "31",
     "the NIC retransmits after 4.096 us times 2 to this power; 0 is never, and -1 derives it from "
     "link_timeout"},
    {FIELD(verbs_retries), &count, "7", "0", "7",
     "how often the NIC retransmits before the link fails"},

    {FIELD(ofi_rdma), &count, "-1", "-1", "1",
     "1 uses the provider's RDMA, and 0 send/receive; -1 uses RDMA where a NIC does it"},
    {FIELD(ofi_endpoints), &count, "2", "1", "2",
     "endpoints for each ofi rail; with 2, control packets never wait behind data"},
    {FIELD(ofi_eager), &bytes, "8K", "-1", "64K",
     "the largest ofi message that is sent before its receive is posted; -1 is none"},
    {FIELD(ofi_rotate), &flag, "0", "0", "1",
     "1 sends control packets on each ofi rail in turn, and 0 on one rail"},
    {FIELD(ofi_vni), &count, "0", "0", "65535",
     "Slingshot's virtual network; 0 is the job's, or else the provider's choice"},
};

/* Variables that are read where they are needed. */
static const struct text_setting {
    const char *variable, *standard, *meaning;
} texts[] = {
    {"RAILS", "auto",
     "auto, or a list of shm, tcp[:INTERFACE], verbs[:DEVICE[:PORT]] and ofi[:PROVIDER[:DOMAIN]]"},
    {"SECRET", "", "a shared secret, in place of the token in an address"},
    {"ADDRESS", "", "the address for `tensorrail pull`, if its command line has none"},
    {"LOG", "",
     "off, error, warn, info or debug: what is logged to stderr, unless the program takes the log"},
    {"CLUSTER", "", "the file that describes a cluster"},
    {"TASK", "", "this process's task in the cluster"},
    {"DIRECTORY", "",
     "the HOST:PORT on rank 0 at which the ranks of a launcher exchange their addresses"},
    {"NCCL_SPEED", "", "Mbit/s that NCCL is told for each rail; by default the link's, or 10000"},
    {"NCCL_SPOOL_MIB", "256",
     "MiB that a TCP device of the plugin may use to let senders run ahead; 0 turns it off"},
    {"NCCL_GPU", "", "the GPU, as cuda:N, on which the plugin probes for GPUDirect"},
};

static bool parse(const struct form *form, const char *text, int64_t *value)
{
    /* Not strtod, whose decimal point follows the host program's locale. */
    double sign = *text == '-' ? -1 : 1, number = 0, divisor = 1;
    const char *at = text + (sign < 0);
    if (!isdigit((unsigned char)*at))
        return false;
    if (form == &count && !strncasecmp(text, "0x", 2)) {
        char *end;
        *value = strtoll(text, &end, 16);
        return !*end;
    }
    for (; isdigit((unsigned char)*at); at++)
        number = number * 10 + (*at - '0');
    if (*at == '.' && form->units[1].suffix)
        for (at++; isdigit((unsigned char)*at); at++) {
            number = number * 10 + (*at - '0');
            divisor *= 10;
        }
    for (const struct unit *unit = form->units; unit->suffix; unit++) {
        double scaled = number * unit->scale / divisor;
        if (!strcasecmp(at, unit->suffix) && scaled < 1e18) {
            *value = (int64_t)(sign * scaled);
            return true;
        }
    }
    return false;
}

static int parse_place(const char *text, struct trl_advertised *out)
{
    size_t size = strlen(text);
    const char *colon = strchr(text, ':');
    bool bracketed = *text == '[';
    bool bare = bracketed ? text[size - 1] == ']' : !colon || strchr(colon + 1, ':'); /* no port */
    *out = (struct trl_advertised){0};
    if (!size)
        return TRL_OK;
    if (size >= sizeof(out->host))
        return trl_fail(TRL_EINVAL, "it has over %d bytes", TRL_HOST_MAX - 1);
    int status = bare ? TRL_OK : trl_net_split(text, size, out->host, &out->port);
    if (bare)
        memcpy(out->host, text + bracketed, bracketed ? size - 2 : size);
    return status ? status : trl_net_check_host(out->host, bracketed || (bare && colon));
}

static int assign(struct trl_settings *settings, const struct setting *setting, const char *name,
                  const char *text)
{
    if (setting->form == &place) {
        int status = parse_place(text, &settings->advertise);
        return status ? trl_fail(status, "%s takes %s: %s", name, place.example, trl_last_error())
                      : TRL_OK;
    }
    if (setting->form == &folder) {
        size_t size = (size_t)snprintf(settings->metrics_dir, TRL_SETTING_PATH_MAX, "%s", text);
        return size < TRL_SETTING_PATH_MAX
                   ? TRL_OK
                   : trl_fail(TRL_EINVAL, "%s has over %d bytes; give a shorter path", name,
                              TRL_SETTING_PATH_MAX - 1);
    }
    int64_t value = 0, least = 0, most = 0;
    parse(setting->form, setting->least, &least);
    parse(setting->form, setting->most, &most);
    if (!parse(setting->form, text, &value) || value < least || value > most)
        return trl_fail(TRL_EINVAL, "%s (%s) is \"%s\"; give %s, from %s to %s", name,
                        setting->meaning, text, setting->form->example, setting->least,
                        setting->most);
    memcpy((char *)settings + setting->offset, &value, sizeof(value));
    return TRL_OK;
}

static void name_variable(char *to, size_t capacity, const char *name)
{
    snprintf(to, capacity, "TENSORRAIL_%s", name);
    for (char *c = to; *c; c++)
        if (*c >= 'a' && *c <= 'z')
            *c = (char)(*c - 'a' + 'A');
}

static int load_variable(struct trl_settings *settings, const struct setting *setting)
{
    char name[64];
    name_variable(name, sizeof(name), setting->name);
    const char *text = getenv(name);
    return assign(settings, setting, name, text && *text ? text : setting->standard);
}

static int load_override(struct trl_settings *settings, const char *item, size_t size)
{
    char name[64 + TRL_HOST_MAX];
    snprintf(name, sizeof(name), "%.*s", (int)trl_min(size, sizeof(name)), item);
    char *value = strchr(name, '=');
    if (!value || size >= sizeof(name))
        return trl_fail(TRL_EINVAL, "the setting \"%s\" is not of the form name=value", name);
    *value++ = '\0';
    for (size_t i = 0; i < TRL_COUNT(table); i++)
        if (!strcasecmp(name, table[i].name))
            return assign(settings, &table[i], name, value);
    return trl_fail(TRL_EINVAL, "there is no setting \"%s\"; `tensorrail info` lists them", name);
}

int trl_settings_load(struct trl_settings *settings, const char *overrides)
{
    static const char separators[] = " \t\r\n,";
    int status = TRL_OK;
    for (size_t i = 0; !status && i < TRL_COUNT(table); i++)
        status = load_variable(settings, &table[i]);
    for (const char *at = overrides ? overrides : ""; !status && *at;) {
        size_t size = strcspn(at, separators);
        if (size)
            status = load_override(settings, at, size);
        at += size + strspn(at + size, separators);
    }
    if (!status && !settings->workers)
        settings->workers = (int64_t)trl_min(trl_cpu_budget(), WORKERS_BY_DEFAULT_MAX);
    return status;
}

int trl_setting_count(void)
{
    return (int)(TRL_COUNT(texts) + TRL_COUNT(table));
}

int trl_setting_describe(int index, struct trl_setting_info *out)
{
    int status = trl_export_check(out, "trl_setting_info");
    if (status)
        return status;
    if (index < 0 || index >= trl_setting_count())
        return trl_fail(TRL_EINVAL, "there is no setting %d; they are numbered 0 to %d", index,
                        trl_setting_count() - 1);
    struct trl_setting_info info = {0};
    struct text_setting text;
    if ((size_t)index < TRL_COUNT(table)) {
        const struct setting *setting = &table[index];
        text = (struct text_setting){setting->name, setting->standard, setting->meaning};
        snprintf(info.name, sizeof(info.name), "%s", setting->name);
        if (setting->least)
            snprintf(info.range, sizeof(info.range), "%s to %s", setting->least, setting->most);
    } else {
        text = texts[(size_t)index - TRL_COUNT(table)];
    }
    name_variable(info.variable, sizeof(info.variable), text.variable);
    snprintf(info.default_value, sizeof(info.default_value), "%s", text.standard);
    snprintf(info.meaning, sizeof(info.meaning), "%s", text.meaning);
    const char *value = getenv(info.variable);
    if (!value || !*value)
        value = text.standard;
    else if (!strcmp(text.variable, "SECRET") || !strcmp(text.variable, "ADDRESS"))
        value = "(set)";
    trl_text_copy(info.value, sizeof(info.value), value, strlen(value));
    trl_export(out, out->struct_size, &info, sizeof(info));
    return TRL_OK;
}
