/* SPDX-License-Identifier: Apache-2.0 */
/* RDMA's reads and writes, imitated over TCP sockets. */
#pragma once

#include "rail/rail.h"

extern const struct trl_rail_driver trl_rail_tcp;
