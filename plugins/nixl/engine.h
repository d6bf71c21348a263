/* SPDX-License-Identifier: Apache-2.0 */
#pragma once

#include "abi.h"

namespace tensorrail
{

/* Throws if a parameter is wrong, or the node cannot open. */
nixl_abi::Engine *open_engine(const nixl_abi::EngineOptions &options);

} // namespace tensorrail
