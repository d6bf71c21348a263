/* SPDX-License-Identifier: Apache-2.0 */
/* `tensorrail info`: what this machine offers, and the cure for what it lacks. */
#include "info.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorrail/observe.h>
#include <tensorrail/topology.h>

#include "traffic.h"

#define PREFIX "TENSORRAIL_"
#define WIDTH 100

struct survey {
    int cores;
    rlim_t memlock;
    int gpu_count;
    char no_gpu[512];
    int rail_count;
    struct trl_rail_info rails[TRL_RAILS_MAX];
    char tree[32768];
};

static void draw_tree(struct survey *survey)
{
    const char *nics[TRL_RAILS_MAX], *names[TRL_RAILS_MAX], *kind = NULL;
    int count = 0;
    /* The best kind only, since one NIC may serve several. */
    for (int i = 0; i < survey->rail_count; i++) {
        const struct trl_rail_info *rail = &survey->rails[i];
        if (rail->state == TRL_RAIL_UNUSABLE || !strcmp(rail->name, "shm") ||
            !strcmp(rail->name, "tcp") || (kind && !trl_rail_same_kind(kind, rail->name)))
            continue;
        nics[count] = rail->pci_path;
        kind = names[count++] = rail->name;
    }
    trl_topology *topology = NULL;
    if (trl_topology_open(NULL, &topology) ||
        trl_topology_draw(topology, nics, names, count, survey->tree, sizeof(survey->tree)) < 0)
        snprintf(survey->tree, sizeof(survey->tree), "Unknown: %s\n", trl_last_error());
    trl_topology_close(topology);
}

static void take_survey(trl_node *node, struct survey *survey)
{
    cpu_set_t cpus;
    survey->cores = sched_getaffinity(0, sizeof(cpus), &cpus) ? (int)sysconf(_SC_NPROCESSORS_ONLN)
                                                              : CPU_COUNT(&cpus);
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    survey->memlock = limit.rlim_cur;

    survey->gpu_count = trl_device_count();
    if (survey->gpu_count <= 0)
        trl_cli_printable(survey->no_gpu, sizeof(survey->no_gpu),
                          survey->gpu_count ? trl_last_error() : "the driver reports none");

    survey->rail_count = node ? trl_node_rail_count(node) : 0;
    for (int i = 0; i < survey->rail_count; i++) {
        survey->rails[i].struct_size = sizeof(survey->rails[i]);
        trl_node_rail(node, i, &survey->rails[i]);
    }
    draw_tree(survey);
}

static struct trl_device_info describe_gpu(int index)
{
    struct trl_device_info gpu = {.struct_size = sizeof(gpu)};
    if (trl_device_describe(index, &gpu)) {
        snprintf(gpu.device, sizeof(gpu.device), "cuda:%d", index);
        snprintf(gpu.detail, sizeof(gpu.detail), "%s", trl_last_error());
    }
    return gpu;
}

/* One that is usable and has a reason is on standby, for peers that can reach no other. */
static bool is_offered(const struct trl_rail_info *rail)
{
    return rail->state != TRL_RAIL_UNUSABLE && !*rail->reason;
}

/* The offered rails of the best kind: those that a peer with the same hardware would share. */
static json_t *choice(const struct survey *survey, bool same_host)
{
    json_t *names = json_array();
    const char *best = NULL;
    for (int i = 0; i < survey->rail_count; i++) {
        const struct trl_rail_info *rail = &survey->rails[i];
        if (!is_offered(rail) || (!same_host && !strcmp(rail->name, "shm")))
            continue;
        best = best ? best : rail->name;
        if (trl_rail_same_kind(best, rail->name))
            json_array_append_new(names, trl_json_text(rail->name));
    }
    return names;
}

static json_t *settings_json(void)
{
    json_t *all = json_array();
    struct trl_setting_info info = {.struct_size = sizeof(info)};
    for (int i = 0; i < trl_setting_count() && !trl_setting_describe(i, &info); i++)
        json_array_append_new(all, json_pack("{s:s, s:s, s:s, s:s, s:s, s:s}", "variable",
                                             info.variable, "name", info.name, "value", info.value,
                                             "default", info.default_value, "range", info.range,
                                             "meaning", info.meaning));
    return all;
}

static void print_settings(void)
{
    struct trl_setting_info info = {.struct_size = sizeof(info)};
    printf("\nSettings, as variables " PREFIX "NAME; * marks those that the environment changes");
    for (int i = 0, column = WIDTH; i < trl_setting_count() && !trl_setting_describe(i, &info);
         i++) {
        const char *name = info.variable + strlen(PREFIX);
        if (column + strlen(name) + strlen(info.value) + strlen("  *=") > WIDTH)
            column = printf("\n");
        column += printf("  %s%s=%s", strcmp(info.value, info.default_value) ? "*" : "", name,
                         info.value);
    }
    putchar('\n');
}

static json_t *survey_json(const struct survey *survey)
{
    json_t *gpus = json_array(), *rails = json_array();
    for (int i = 0; i < survey->gpu_count; i++) {
        struct trl_device_info gpu = describe_gpu(i);
        json_array_append_new(gpus,
                              json_pack("{s:s, s:o, s:I, s:o}", "device", gpu.device, "model",
                                        trl_json_text(gpu.model), "memory", (json_int_t)gpu.memory,
                                        "detail", trl_json_text(gpu.detail)));
    }
    for (int i = 0; i < survey->rail_count; i++) {
        const struct trl_rail_info *rail = &survey->rails[i];
        json_array_append_new(
            rails,
            json_pack("{s:o, s:b, s:o, s:o?, s:o?}", "name", trl_json_text(rail->name), "usable",
                      rail->state != TRL_RAIL_UNUSABLE, "detail", trl_json_text(rail->detail),
                      "reason", is_offered(rail) ? NULL : trl_json_text(rail->reason),
                      "link_gbits_per_s",
                      rail->speed_mbps ? json_real(rail->speed_mbps / 1e3) : NULL));
    }
    json_t *memlock =
        survey->memlock == RLIM_INFINITY ? json_null() : json_integer((json_int_t)survey->memlock);
    return json_pack("{s:s, s:i, s:o, s:o, s:s?, s:o, s:o, s:o, s:o, s:o}", "version",
                     trl_version(), "cores", survey->cores, "memlock", memlock, "gpus", gpus,
                     "no_gpu_reason", *survey->no_gpu ? survey->no_gpu : NULL, "rails", rails,
                     "same_host", choice(survey, true), "between_hosts", choice(survey, false),
                     "topology", json_string(survey->tree), "settings", settings_json());
}

json_t *trl_info_json(trl_node *node)
{
    struct survey survey = {0};
    take_survey(node, &survey);
    return survey_json(&survey);
}

static void print_choice(const char *title, json_t *names)
{
    printf("  %-16s%s", title, json_array_size(names) ? "" : "none");
    for (size_t i = 0; i < json_array_size(names); i++)
        printf("%s%s", i ? ", " : "", json_string_value(json_array_get(names, i)));
    putchar('\n');
    json_decref(names);
}

static void print_text(const struct survey *survey)
{
    printf("tensorrail %s\n  %-16s%d\n", trl_version(), "cores", survey->cores);
    if (survey->memlock == RLIM_INFINITY)
        printf("  %-16sunlimited\n", "memlock limit");
    else
        printf("  %-16s%s (RDMA locks the memory that it uses; `ulimit -l unlimited` lifts this)\n",
               "memlock limit", trl_cli_size(survey->memlock).text);

    puts("\nGPUs");
    if (survey->gpu_count <= 0)
        printf("  none: %s\n", survey->no_gpu);
    for (int i = 0; i < survey->gpu_count; i++) {
        struct trl_device_info gpu = describe_gpu(i);
        printf("  %-16s%s, %s, %s\n", gpu.device, gpu.model, trl_cli_size(gpu.memory).text,
               gpu.detail);
    }

    puts("\nRails, best first");
    for (int i = 0; i < survey->rail_count; i++) {
        const struct trl_rail_info *rail = &survey->rails[i];
        if (rail->state == TRL_RAIL_UNUSABLE) {
            printf("  %-15s unusable: %s\n", rail->name, rail->reason);
            continue;
        }
        printf("  %-15s %s", rail->name, rail->detail);
        if (rail->speed_mbps)
            printf(", %g Gb/s", rail->speed_mbps / 1e3);
        if (*rail->reason)
            printf("\n%18son standby, for peers that reach no other NIC: %s", "", rail->reason);
        putchar('\n');
    }

    puts("\nTopology");
    for (const char *line = survey->tree; *line; line += *line == '\n') {
        int length = (int)strcspn(line, "\n");
        printf("  %.*s\n", length, line);
        line += length;
    }

    print_settings();

    puts("\nChosen for a peer with the same rails");
    print_choice("on this host", choice(survey, true));
    print_choice("between hosts", choice(survey, false));
}

static int run(const struct trl_options *options)
{
    trl_node *node;
    if (trl_session_open(options, &node))
        return -1;
    struct survey survey = {0};
    take_survey(node, &survey);
    trl_session_close(node);
    if (options->given & OPTION(JSON))
        return trl_json_print(survey_json(&survey));
    print_text(&survey);
    return 0;
}

const struct trl_command trl_info_command = {
    .name = "info",
    .summary = "show this machine's GPUs and rails, and why any cannot be used",
    .options = OPTION(JSON) | OPTION(RAILS) | OPTION(DEVICE),
    .help = "Usage: tensorrail info [--device D] [--rails LIST] [--json]\n"
            "Shows this machine's GPUs and rails, and why any cannot be used.\n\n"
            "  --device D    show the NICs that a node for this GPU, cuda:N, keeps to\n"
            "  --rails LIST  auto, or some of shm, tcp[:NIC], verbs[:NIC], ofi[:PROVIDER]\n"
            "  --json        print one JSON object, which also says what each setting means\n",
    .run = run,
};
