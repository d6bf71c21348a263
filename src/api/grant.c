/* SPDX-License-Identifier: Apache-2.0 */
/* Grants and tickets. */
#include "node/node.h"

int trl_grant_create(trl_region *region, const struct trl_grant_opts *given, trl_grant **grant)
{
    struct trl_grant_opts opts;
    if (!region || !grant)
        return trl_fail_null("the region and the result");
    struct trl_node *node = trl_node_of(trl_core_of(region));
    int status = trl_import(trl_grant_opts, &opts, given);
    if (!status)
        status = trl_enter(node);
    if (status)
        return status;
    status = trl_core_check(&node->core);
    return trl_leave_with_handle(node, status ? status : trl_grant_make(region, &opts, grant));
}

int trl_grant_create_ranges(trl_region *region, const struct trl_range *ranges, size_t count,
                            const struct trl_grant_opts *given, trl_grant **grant)
{
    struct trl_grant_opts opts;
    struct trl_scatter *scatter = NULL;
    if (!region || !grant)
        return trl_fail_null("the region and the result");
    struct trl_node *node = trl_node_of(trl_core_of(region));
    int status = trl_import(trl_grant_opts, &opts, given);
    if (!status && (opts.offset || opts.size))
        return trl_fail(TRL_EINVAL, "a grant has ranges, or an offset and a size; leave those 0");
    if (!status)
        status = trl_scatter_make(ranges, count, trl_region_size(region), &scatter);
    if (!status)
        status = trl_enter(node);
    if (status) {
        free(scatter);
        return status;
    }
    status = trl_core_check(&node->core);
    if (status)
        free(scatter);
    else
        status = trl_grant_make_scattered(region, scatter, opts, grant);
    return trl_leave_with_handle(node, status);
}

int trl_grant_renew(trl_grant *grant, int64_t lifetime_ns)
{
    if (!grant)
        return trl_fail_null("the grant");
    struct trl_node *node = trl_node_of(grant->core);
    int status = trl_enter(node);
    if (status)
        return status;
    status = trl_core_check(&node->core);
    return trl_leave(node, status ? status : trl_grant_set_lifetime(grant, lifetime_ns));
}

int trl_grant_ticket(const trl_grant *grant, void *out, size_t capacity)
{
    struct trl_ticket ticket;
    if (!grant || !out)
        return trl_fail_null("the grant and the ticket's buffer");
    if (capacity < sizeof(ticket))
        return trl_fail(TRL_ETOOBIG,
                        "the ticket has %zu bytes and the buffer %zu; TRL_TICKET_MAX fits any",
                        sizeof(ticket), capacity);
    trl_ticket_write(grant, &ticket);
    memcpy(out, &ticket, sizeof(ticket));
    return sizeof(ticket);
}

void trl_grant_revoke(trl_grant *grant)
{
    struct trl_node *node = grant ? trl_node_of(grant->core) : NULL;
    if (!node || trl_enter(node))
        return;
    trl_revoke_and_wait(node, grant);
    trl_leave_released(node);
}

int trl_grant_revoke_start(trl_grant *grant, const struct trl_op_opts *given, trl_op **op)
{
    struct trl_op_opts opts;
    int status = grant ? trl_import(trl_op_opts, &opts, given) : trl_fail_null("the grant");
    if (status)
        return status;
    struct trl_node *node = trl_node_of(grant->core);
    status = trl_enter(node);
    if (status)
        return status;
    status = trl_revoke_post(grant, &opts, op);
    node->refs -= !status && !op;
    return trl_leave(node, status);
}

int trl_ticket_describe(const void *bytes, size_t size, struct trl_ticket_info *out)
{
    struct trl_ticket ticket;
    int status = trl_export_check(out, "trl_ticket_info");
    if (!status)
        status = trl_ticket_read(bytes, size, &ticket);
    if (!status) {
        struct trl_ticket_info info = {.access = ticket.access, .size = ticket.size};
        trl_export(out, out->struct_size, &info, sizeof(info));
    }
    return status;
}
