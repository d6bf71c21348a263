/* SPDX-License-Identifier: Apache-2.0 */
/* The profiles, and the properties that a test may give a NIC. */
#include "fabric.h"

#define RELEASE(major, minor) ((major) << 16 | (minor))
#define MLX5                                                                                       \
    .prefix = "mlx5_", .vendor = 0x02c9, .part = 4129, .mlx5 = true, .srq = true,                  \
    .announces_windows = true, .windows = true, .inline_max = 828, .sge_max = SN_SGE_MAX,          \
    .reads = 16, .depth_max = 32768, .gbps = 400

static const struct profile profiles[] = {
    {.name = "mlx5-roce", .ethernet = true, MLX5},
    {.name = "mlx5-ib", MLX5},
    {.name = "bnxt_re",
     .prefix = "bnxt_re",
     .vendor = 0x14e4,
     .part = 0x1750,
     .ethernet = true,
     .srq = true,
     .announces_windows = true,
     .silent_refusal = true,
     .swallows_flushes = true,
     .inline_max = 96,
     .sge_max = 6,
     .reads = 126,
     .depth_max = 32768,
     .gbps = 200},
    {.name = "irdma",
     .prefix = "irdma",
     .vendor = 0x8086,
     .part = 0x1592,
     .ethernet = true,
     .announces_windows = true,
     .windows = true,
     .inline_max = 101,
     .sge_max = 13,
     .reads = 127,
     .depth_max = 4063,
     .gbps = 100},
    {.name = "efa",
     .prefix = "rdmap",
     .provider = SN_EFA,
     .vendor = 0x1d0f,
     .part = 0xefa1,
     .sge_max = 2,
     .depth_max = 4096,
     .gbps = 100},
    {.name = "cxi",
     .prefix = "cxi",
     .provider = SN_CXI,
     .vendor = 0x17db,
     .part = 0x0501,
     .gbps = 200},
};

const struct spec default_spec = {
    .ports = 1,
    .address = 1,
    .numa = -1,
    .traffic_class = -1,
    .state = IBV_PORT_ACTIVE,
    .mtu = 4096,
    .switch_mtu = 4096,
    .pkeys = 0xffff,
    .sm_lid = 1,
    .landing = MSEC,
    .dma_buf = 1,
    .peer_memory = 1,
    .bar1 = 128 * TRL_GIB,
    .libfabric = RELEASE(2, 4),
    .endpoints = 256,
    .rdma = RDMA_WRITE,
    .unsolicited = 1,
    .hmem = 1,
    .gdrcopy = 1,
    .give_up = 5 * SECOND,
    .jitter = MSEC / 5,
    .again = 3,
};

const struct profile *profile_of(const struct spec *spec)
{
    return &profiles[spec->profile];
}

struct unit {
    const char *suffix;
    int64_t factor;
};

static bool parse_scaled(const char *text, const struct unit *units, int64_t *value)
{
    char *end;
    double number = strtod(text, &end);
    for (; end != text && number >= 0 && units->suffix; units++) {
        if (!strcmp(end, units->suffix) && number * (double)units->factor < 1e18) {
            *value = (int64_t)(number * (double)units->factor);
            return true;
        }
    }
    return false;
}

const char *parse_duration(const char *text, int64_t *value)
{
    static const struct unit units[] = {{"us", 1000}, {"ms", MSEC}, {"s", SECOND}, {NULL}};
    if (!strcmp(text, "0") || !strcmp(text, "forever")) {
        *value = *text == '0' ? 0 : SN_FOREVER;
        return NULL;
    }
    return parse_scaled(text, units, value) ? NULL : "give a time, such as 200us, 1.1s or forever";
}

static const char *parse_number(const char *text, int64_t *value)
{
    static const struct unit units[] = {
        {"", 1}, {"K", TRL_KIB}, {"M", TRL_MIB}, {"G", TRL_GIB}, {NULL}};
    return parse_scaled(text, units, value) ? NULL : "give a number, such as 8, 0x7fff or 64M";
}

static bool parse_word(const char *text, const char *const *words, size_t count, int64_t *value)
{
    for (size_t i = 0; i < count; i++) {
        if (words[i] && !strcmp(text, words[i])) {
            *value = (int64_t)i;
            return true;
        }
    }
    return false;
}

static const char *parse_profile(const char *text, int64_t *value)
{
    for (*value = 0; *value < (int64_t)TRL_COUNT(profiles); ++*value)
        if (!strcmp(text, profiles[*value].name))
            return NULL;
    return "give mlx5-roce, mlx5-ib, bnxt_re, irdma, efa or cxi; or, to --profile only, p4d, p5, "
           "p5en, p6-b200, g5 or slingshot";
}

static const char *parse_state(const char *text, int64_t *value)
{
    static const char *const words[] = {
        [IBV_PORT_DOWN] = "down", [IBV_PORT_INIT] = "init", [IBV_PORT_ACTIVE] = "active"};
    return parse_word(text, words, TRL_COUNT(words), value) ? NULL : "give active, init or down";
}

static const char *parse_far(const char *text, int64_t *value)
{
    static const char *const words[] = {
        [NEAR] = "no", [FAR_REFUSES] = "refuse", [FAR_CRAWLS] = "crawl", [FAR_FAILS] = "fail"};
    return parse_word(text, words, TRL_COUNT(words), value) ? NULL
                                                            : "give no, refuse, crawl or fail";
}

static const char *parse_rdma(const char *text, int64_t *value)
{
    static const char *const words[] = {
        [RDMA_NONE] = "none", [RDMA_READ] = "read", [RDMA_WRITE] = "write"};
    return parse_word(text, words, TRL_COUNT(words), value) ? NULL : "give write, read or none";
}

static const char *parse_release(const char *text, int64_t *value)
{
    char *end;
    unsigned long major = strtoul(text, &end, 10);
    if (*end != '.')
        return "give a release, such as 2.4";
    *value = (int64_t)RELEASE(major, strtoul(end + 1, &end, 10));
    return *end ? "give a release, such as 2.4" : NULL;
}

static const char *parse_pkeys(const char *text, int64_t *value)
{
    uint64_t table = 0;
    for (unsigned i = 0; i < PKEYS_MAX; i++) {
        char *end;
        uint64_t pkey = strtoul(text, &end, 0);
        if (end == text || pkey > UINT16_MAX || (*end && *end != ':'))
            break;
        table |= pkey << 16 * i;
        *value = (int64_t)table;
        if (!*end)
            return NULL;
        text = end + 1;
    }
    return "give up to four keys, such as 0x7fff:0x8001";
}

#define FIELD(name) #name, offsetof(struct spec, name)

static const struct property {
    const char *name;
    size_t offset;
    const char *(*parse)(const char *text, int64_t *value);
    int64_t least, most; /* unless `most` is 0 */
    bool fixed;          /* once the fabric runs */
} properties[] = {
    {FIELD(profile), parse_profile, .fixed = true},
    {FIELD(ports), parse_number, 1, 255, true},
    {FIELD(switchdev), parse_number, 0, 1, true},
    {FIELD(address), parse_number, 0, 1, true},
    {FIELD(foreign), parse_number, 0, 60, true},
    {FIELD(prefix), parse_number, 0, UINT16_MAX, true},
    {FIELD(floating_lid), parse_number, 1, UINT16_MAX, true},
    {FIELD(vf), parse_number, 0, 1, true},
    {FIELD(discard), parse_number, 0, 1, true},
    {FIELD(numa), parse_number, 0, 63, true},
    {FIELD(pci_bus), parse_number, 1, 255, true},
    {FIELD(data_direct), parse_number, 0, 1, true},
    {FIELD(traffic_class), parse_number, 0, 255, true},
    {FIELD(fabric), parse_number},
    {FIELD(rail_only), parse_number, 0, 1},
    {FIELD(state), parse_state},
    {FIELD(gbps), parse_number, 100, 800},
    {FIELD(mtu), parse_number, 256, 4096},
    {FIELD(switch_mtu), parse_number, 256, 4096},
    {FIELD(pkeys), parse_pkeys},
    {FIELD(sm_lid), parse_number, 1, UINT16_MAX},
    {FIELD(cm_class), parse_number, 0, 255},
    {FIELD(landing), parse_duration},
    {FIELD(gpu_flush), parse_number, 0, 1},
    {FIELD(dma_buf), parse_number, 0, 1},
    {FIELD(peer_memory), parse_number, 0, 1},
    {FIELD(bar1), parse_number},
    {FIELD(far), parse_far},
    {FIELD(neighbour), parse_duration},
    {FIELD(firmware), parse_duration},
    {FIELD(bad_binds), parse_number},
    {FIELD(refusals), parse_number},
    {FIELD(retry_floor), parse_duration},
    {FIELD(loss), parse_number, 0, 100},
    {FIELD(qp_mbps), parse_number},
    {FIELD(local_only), parse_number, 0, 1},
    {FIELD(libfabric), parse_release, RELEASE(1, 22), RELEASE(2, 7)},
    {FIELD(endpoints), parse_number, 0, 4095},
    {FIELD(rdma), parse_rdma},
    {FIELD(in_order), parse_number, 0, 1},
    {FIELD(unsolicited), parse_number, 0, 1},
    {FIELD(hmem), parse_number, 0, 1},
    {FIELD(gdrcopy), parse_number, 0, 1},
    {FIELD(security_group), parse_number, 0, 1},
    {FIELD(give_up), parse_duration},
    {FIELD(jitter), parse_duration},
    {FIELD(again), parse_number, 0, 99},
};

const char *spec_assign(struct spec *spec, const char *assignment, bool running)
{
    size_t length = strcspn(assignment, "=");
    for (size_t i = 0; assignment[length] && i < TRL_COUNT(properties); i++) {
        const struct property *property = &properties[i];
        if (strlen(property->name) != length || strncmp(property->name, assignment, length) != 0)
            continue;
        int64_t value = 0;
        const char *wrong = property->parse(assignment + length + 1, &value);
        if (wrong)
            return wrong;
        if (property->most && (value < property->least || value > property->most))
            return "the value is out of range; see docs/internals/softnic.md";
        if (running && property->fixed)
            return "only softnic's command line can set this";
        memcpy((char *)spec + property->offset, &value, sizeof(value));
        return NULL;
    }
    return "this is not PROPERTY=VALUE; docs/internals/softnic.md lists the properties";
}
