/* SPDX-License-Identifier: Apache-2.0 */
/* The op that does nothing but end with its peer. */
#include "op/op.h"

static const char *obstacle(const struct trl_op *op)
{
    (void)op;
    return "the peer is still connected";
}

static bool withdraw(struct trl_op *op, bool force)
{
    (void)op, (void)force;
    return false;
}

static void release(struct trl_op *op)
{
    (void)op;
}

int trl_watch_post(struct trl_peer *peer, struct trl_op_opts opts, struct trl_op **handle)
{
    static const struct trl_op_class class = {.type = TRL_OP_WATCH,
                                              .size = sizeof(struct trl_op),
                                              .obstacle = obstacle,
                                              .withdraw = withdraw,
                                              .release = release};
    struct trl_view nothing = {peer->core->memory.anywhere, NULL, 0};
    struct trl_op *op;
    if (opts.flags)
        return trl_fail(TRL_EINVAL, "a watch takes no op flags; leave them 0");
    if (!opts.timeout_ns)
        opts.timeout_ns = TRL_FOREVER;
    int status = trl_op_new(peer->core, peer, &class, &opts, NULL, &nothing, &op);
    if (status)
        return status;
    /* Its status is news, and no failure to count or to warn of. */
    op->reported = op->uncounted = true;
    if (peer->conn.state == TRL_CONN_ENDED)
        trl_op_abort(op, peer->conn.status, peer->conn.message);
    trl_op_launched(op, handle);
    return TRL_OK;
}
