/* SPDX-License-Identifier: Apache-2.0 */
/* Warnings of ops whose end the program never saw. The library cannot give them, since to it the
 * node's queue has read every result. */
#include "ext.h"

static struct op *first;

void unread_add(struct op *op)
{
    if (op->unread.link)
        return;
    op->unread.next = first;
    op->unread.link = &first;
    if (first)
        first->unread.link = &op->unread.next;
    first = op;
}

void unread_remove(struct op *op)
{
    if (!op->unread.link)
        return;
    *op->unread.link = op->unread.next;
    if (op->unread.next)
        op->unread.next->unread.link = op->unread.link;
    op->unread.link = NULL;
}

/* A channel's receives are posted ahead of need, so those that its end leaves over are no loss. */
static bool is_spare(const struct op *op)
{
    int status = op->result.status;
    return op->receives && !op->landing &&
           (status == TRL_ECANCELLED || status == TRL_EPEERLOST || status == TRL_ESTOPPED);
}

/* The library warns once for all the ops that a step had as it ended. */
static bool ended_with_its_step(const struct op *op)
{
    return op->result.status == TRL_EABORTED && op->raw;
}

void unread_report(struct op *op)
{
    if (!op->unread.link)
        return;
    unread_remove(op);
    int status = op->result.status;
    if (op->node->handle.generation != generation)
        return;
    if (status && !op->may_fail && !is_spare(op) && !ended_with_its_step(op))
        log_warning("an op failed, and nothing read its result: ",
                    op->message ? op->message : trl_status_name(status));
    else if (status ? op->cancel_asked && took_values(op) : op->may_lose)
        log_warning("a receive took a value, and nothing read its result: ",
                    "after a wait that ends early, a cancel or a cancelled asyncio.gather, "
                    "wait for the same op again");
}

void unread_report_all(void)
{
    while (first)
        unread_report(first);
}
