/* SPDX-License-Identifier: Apache-2.0 */
/* Each input is read as a ticket: as it is, and with its checksum put right. */
#include "base/hash.h"
#include "fuzz.h"

static bool is_accepted(const void *bytes, size_t size)
{
    struct trl_ticket_info info = TRL_INIT(trl_ticket_info, .access = UINT32_MAX);
    trl_error_set("%s", "");
    int status = trl_ticket_describe(bytes, size, &info);
    require(!status || (status == TRL_EINVAL && *trl_last_error() && info.access == UINT32_MAX),
            "a refusal gives its reason, and leaves the output alone");
    return !status;
}

static void try_ticket(const void *bytes, size_t size, uint8_t damage)
{
    struct trl_ticket ticket;
    if (!is_accepted(bytes, size))
        return;
    require(!trl_ticket_read(bytes, size, &ticket) && size == sizeof(ticket) &&
                !memcmp(&ticket, bytes, size),
            "a ticket is read as it was written");
    require(ticket.kind < TRL_MEM_KINDS && ticket.grant > UINT32_MAX,
            "a ticket names a known kind of memory, and no receive's buffer");
    require(!is_accepted(&ticket, size - 1), "a ticket that is cut short is refused");
    ((uint8_t *)&ticket)[damage % size] ^= (uint8_t)(1 + damage / size);
    require(!is_accepted(&ticket, size), "a changed byte is noticed");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    struct trl_ticket ticket;
    take(&input, &ticket, offsetof(struct trl_ticket, check));
    uint8_t damage = take_byte(&input);
    ticket.check = trl_hash(&ticket, offsetof(struct trl_ticket, check), 0);
    try_ticket(data, size, damage);
    try_ticket(&ticket, sizeof(ticket), damage);
    return 0;
}
