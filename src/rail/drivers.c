/* SPDX-License-Identifier: Apache-2.0 */
#include "rail/rail.h"

const struct trl_rail_driver *const trl_rail_drivers[] = {
    NULL,
};
