/* SPDX-License-Identifier: Apache-2.0 */
/* Holds the caller's regions, and lends them to peers. */
#include "services/model/models.h"

int trl_regions_hold(trl_node *node, struct trl_regions regions, bool write)
{
    int status = TRL_OK;
    trl_lock(node);
    for (size_t i = 0; !status && i < regions.count; i++)
        if (regions.at[i])
            status = trl_region_check(regions.at[i], &node->core.memory, write);
    for (size_t i = 0; !status && i < regions.count; i++)
        if (regions.at[i])
            regions.at[i]->refs++;
    return trl_leave(node, status);
}

void trl_regions_drop(trl_node *node, struct trl_regions regions)
{
    trl_lock(node);
    for (size_t i = 0; i < regions.count; i++)
        if (regions.at[i])
            trl_region_unref(regions.at[i]);
    trl_leave(node, TRL_OK);
}

static void forget(struct trl_loan *loan)
{
    free(loan->grants);
    free(loan->tickets);
    *loan = (struct trl_loan){.revokes = loan->revokes};
}

int trl_loan_make(struct trl_loan *loan, struct trl_regions regions)
{
    loan->grants = calloc(regions.count + 1, sizeof(trl_grant *));
    loan->tickets = calloc(regions.count + 1, sizeof(*loan->tickets));
    if (!loan->grants || !loan->tickets) {
        forget(loan);
        return trl_fail_memory();
    }
    int status = TRL_OK;
    for (; !status && loan->count < regions.count; loan->count++) {
        size_t i = loan->count;
        if (regions.at[i] && !(status = trl_grant_create(regions.at[i], NULL, &loan->grants[i])))
            trl_grant_ticket(loan->grants[i], &loan->tickets[i], sizeof(loan->tickets[i]));
    }
    if (!status)
        return TRL_OK;
    struct trl_error error = TRL_ERROR_OF(status);
    for (size_t i = 0; i < loan->count; i++)
        trl_grant_revoke(loan->grants[i]);
    forget(loan);
    return trl_error_raise(error);
}

/* A node that has stopped would take the op, but never deliver its result. */
static int start_revoke(trl_grant *grant, struct trl_op_set *set)
{
    trl_node *node = set->models->service.node;
    struct trl_op_opts opts;
    int status = trl_ops_prepare(set, 0, &opts);
    if (!status)
        status = trl_enter(node);
    if (status)
        return status;
    status = trl_core_check(&node->core);
    return trl_leave(node, status ? status : trl_revoke_post(grant, &opts, &set->ops[set->count]));
}

void trl_loan_end(struct trl_loan *loan)
{
    for (size_t i = 0; i < loan->count; i++)
        if (loan->grants[i] &&
            trl_ops_posted(&loan->revokes, start_revoke(loan->grants[i], &loan->revokes)))
            trl_grant_revoke(loan->grants[i]);
    forget(loan);
}
