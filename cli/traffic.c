/* SPDX-License-Identifier: Apache-2.0 */
/* Reports which rails carried a peer's bytes, and why any were staged or passed over. */
#include "traffic.h"

#include <stdio.h>
#include <string.h>

void trl_traffic_total(struct trl_traffic *traffic, trl_node *node, trl_peer *peer)
{
    *traffic = (struct trl_traffic){.peer = peer, .count = trl_node_rail_count(node)};
    trl_traffic_update(traffic);
}

static void forget_bytes(struct trl_traffic *traffic)
{
    memset(traffic->bytes, 0, sizeof(traffic->bytes));
    traffic->total = traffic->staged = 0;
}

void trl_traffic_start(struct trl_traffic *traffic, trl_node *node, trl_peer *peer)
{
    trl_traffic_total(traffic, node, peer);
    forget_bytes(traffic);
}

void trl_traffic_start_reads(struct trl_traffic *traffic, trl_node *node, trl_peer *peer, bool all)
{
    *traffic = (struct trl_traffic){.peer = peer,
                                    .node = all ? node : NULL,
                                    .reads_only = true,
                                    .count = trl_node_rail_count(node)};
    trl_traffic_update(traffic);
    forget_bytes(traffic);
}

void trl_traffic_update(struct trl_traffic *traffic)
{
    for (int i = 0; i < traffic->count; i++) {
        struct trl_rail_info now = {.struct_size = sizeof(now)}, *last = &traffic->rails[i];
        if (trl_peer_rail(traffic->peer, i, &now))
            continue;
        struct trl_rail_info all = {.struct_size = sizeof(all)};
        if (traffic->node && !trl_node_rail(traffic->node, i, &all)) {
            now.bytes_received = all.bytes_received;
            now.bytes_staged = all.bytes_staged;
            if (*all.staging)
                memcpy(now.staging, all.staging, sizeof(now.staging));
        }
        uint64_t moved = now.bytes_received - last->bytes_received;
        if (!traffic->reads_only)
            moved += now.bytes_sent - last->bytes_sent;
        traffic->bytes[i] += moved;
        traffic->total += moved;
        traffic->staged += now.bytes_staged - last->bytes_staged;
        *last = now;
    }
}

const char *trl_traffic_obstacle(trl_region *region)
{
    static struct trl_region_info info;
    info = (struct trl_region_info){.struct_size = sizeof(info)};
    return region && !trl_region_describe(region, &info) ? info.reason : "";
}

json_t *trl_traffic_describe(trl_region *region)
{
    struct trl_region_info info = {.struct_size = sizeof(info)};
    trl_region_describe(region, &info);
    return json_pack("{s:s, s:o}", "device", info.device, "staging", trl_json_text(info.reason));
}

void trl_traffic_explain(struct trl_traffic *traffic, const json_t *theirs)
{
    char obstacle[256];
    trl_json_field(obstacle, sizeof(obstacle), theirs, "staging");
    for (int i = 0; traffic->staged && i < traffic->count; i++) {
        const struct trl_rail_info *rail = &traffic->rails[i];
        if (!traffic->bytes[i] || !*rail->staging)
            continue;
        /* An obstacle begins with its rail's name. All GPU memory has one for TCP. */
        bool relevant =
            trl_rail_same_kind(obstacle, rail->name) && !trl_rail_same_kind(obstacle, "tcp");
        snprintf(traffic->staging, sizeof(traffic->staging), "%s%s%s%s", rail->staging,
                 strstr(rail->staging, "pool memory") ? " (`--memory pool`)" : "",
                 relevant ? "; on the other side, " : "", relevant ? obstacle : "");
    }
}

bool trl_rail_same_kind(const char *name, const char *other)
{
    size_t length = strcspn(name, ":");
    return length == strcspn(other, ":") && !strncmp(name, other, length);
}

/* Whether rail `index` failed, or would have been chosen over one that carried bytes. */
static bool passed_over(const struct trl_traffic *traffic, int index)
{
    const struct trl_rail_info *rail = &traffic->rails[index];
    if (rail->state == TRL_RAIL_ACTIVE || !*rail->reason)
        return false;
    for (int i = index + 1; i < traffic->count; i++)
        if (traffic->bytes[i] && !trl_rail_same_kind(rail->name, traffic->rails[i].name))
            return true;
    return rail->state == TRL_RAIL_DOWN;
}

void trl_traffic_to_json(const struct trl_traffic *traffic, json_t *object)
{
    json_t *rails = json_object(), *fallback = json_object();
    for (int i = 0; i < traffic->count; i++) {
        const struct trl_rail_info *rail = &traffic->rails[i];
        if (traffic->bytes[i])
            json_object_set_new(rails, rail->name, json_integer((json_int_t)traffic->bytes[i]));
        if (passed_over(traffic, i))
            json_object_set_new(fallback, rail->name, trl_json_text(rail->reason));
    }
    json_object_set_new(object, "rails", rails);
    json_object_set_new(object, "staged_bytes", json_integer((json_int_t)traffic->staged));
    json_object_set_new(object, "staged_reason",
                        traffic->staged ? json_string(traffic->staging) : json_null());
    json_object_set_new(object, "fallback", fallback);
}

void trl_traffic_print_rails(const struct trl_traffic *traffic, FILE *to)
{
    const char *separator = "";
    for (int i = 0; i < traffic->count; i++) {
        uint64_t bytes = traffic->bytes[i];
        if (traffic->total ? !bytes : traffic->rails[i].state != TRL_RAIL_ACTIVE)
            continue;
        fprintf(to, "%s%s", separator, traffic->rails[i].name);
        if (bytes < traffic->total)
            fprintf(to, " %.0f%%", 100.0 * (double)bytes / (double)traffic->total);
        separator = ", ";
    }
}

void trl_traffic_print_notes(const struct trl_traffic *traffic)
{
    if (traffic->staged)
        printf("  staged %s: %s\n", trl_cli_size(traffic->staged).text, traffic->staging);
    trl_traffic_print_fallbacks(traffic);
}

void trl_traffic_print_fallbacks(const struct trl_traffic *traffic)
{
    for (int i = 0; i < traffic->count; i++) {
        char reason[4 * sizeof(traffic->rails[i].reason)];
        trl_cli_printable(reason, sizeof(reason), traffic->rails[i].reason);
        if (passed_over(traffic, i))
            printf("  fell back from %s: %s\n", traffic->rails[i].name, reason);
    }
}
