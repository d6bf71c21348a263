/* SPDX-License-Identifier: Apache-2.0 */
#include "rail/rail.h"
#include "rail/tcp/tcp.h"

const struct trl_rail_driver *const trl_rail_drivers[] = {
    &trl_rail_tcp,
    NULL,
};
