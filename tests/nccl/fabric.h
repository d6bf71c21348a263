/* SPDX-License-Identifier: Apache-2.0 */
/* The plugin on the software NIC. */
#pragma once

#include "proxy.h"
#include "softnic.h"

/* Both sides call it: restores the fabric, and puts each side on a host of its own. */
static inline void fabric_start(struct side *s)
{
    if (!softnic_present())
        skip_case("it needs the software NIC");
    move_to_host(s->client ? 0 : 1);
    if (s->client)
        softnic("reset");
    net_configure(s);
}
