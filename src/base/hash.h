/* SPDX-License-Identifier: Apache-2.0 */
/* A fast checksum against accidents, not attackers. Its values cross the wire. */
#pragma once

#include "base/util.h"

uint64_t trl_hash(const void *data, size_t size, uint64_t seed);
