/* SPDX-License-Identifier: Apache-2.0 */
/* Tickets. The checksum catches accidents; the grant's owner checks every use again. */
#include <string.h>

#include "base/hash.h"
#include "rma/frag.h"

#define MAGIC "TRT"

_Static_assert(sizeof(struct trl_ticket) <= TRL_TICKET_MAX, "a ticket fits its buffer");

static uint64_t check_of(const struct trl_ticket *ticket)
{
    return trl_hash(ticket, offsetof(struct trl_ticket, check), 0);
}

void trl_ticket_write(const struct trl_grant *grant, struct trl_ticket *ticket)
{
    *ticket = (struct trl_ticket){.magic = MAGIC,
                                  .version = TRL_TICKET_VERSION,
                                  .access = grant->access,
                                  .kind = grant->kind,
                                  .flags = (grant->pooled ? TRL_TICKET_POOLED : 0) |
                                           (grant->scatter ? TRL_TICKET_SCATTERED : 0),
                                  .incarnation = grant->core->ctx.incarnation,
                                  .grant = grant->id,
                                  .size = grant->scatter ? grant->scatter->size : grant->view.size};
    ticket->check = check_of(ticket);
}

int trl_ticket_read(const void *bytes, size_t size, struct trl_ticket *ticket)
{
    const size_t version_at = offsetof(struct trl_ticket, version);
    if (!bytes || size <= version_at || memcmp(bytes, MAGIC, version_at) != 0)
        return trl_fail(TRL_EINVAL, "this is not a ticket; pass the bytes from trl_grant_ticket");
    unsigned version = ((const uint8_t *)bytes)[version_at];
    if (version != TRL_TICKET_VERSION)
        return trl_fail(TRL_EINVAL,
                        "the ticket is damaged, or from a newer Tensorrail: it has version %u, "
                        "and this library reads version %d",
                        version, TRL_TICKET_VERSION);
    if (size != sizeof(*ticket))
        return trl_fail(TRL_EINVAL,
                        "the ticket has %zu bytes, not %zu; pass the length that "
                        "trl_grant_ticket returned",
                        size, sizeof(*ticket));
    memcpy(ticket, bytes, size);
    if (ticket->check != check_of(ticket) || ticket->kind >= TRL_MEM_KINDS ||
        ticket->grant <= UINT32_MAX)
        return trl_fail(TRL_EINVAL, "the ticket is damaged; carry it as bytes, not as text");
    return TRL_OK;
}

int trl_ticket_check_peer(const struct trl_xfer *xfer)
{
    const struct trl_conn *conn = &xfer->op.peer->conn;
    if (trl_likely(xfer->incarnation == conn->incarnation) || !conn->rails)
        return TRL_OK;
    return trl_fail(TRL_ESTALE,
                    "the ticket is stale: it is from another node than %s, or from before a "
                    "restart; get a new one",
                    conn->name);
}
