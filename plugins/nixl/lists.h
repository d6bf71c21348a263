/* SPDX-License-Identifier: Apache-2.0 */
#pragma once

#include <functional>
#include <span>

#include "support.h"

namespace tensorrail
{

struct Registrations {
    nixl_abi::MetadataId local, remote;
    bool operator==(const Registrations &) const = default;
};

struct Addresses {
    uintptr_t local, remote;
};

/* A request's descriptors as a block list for each pair of registrations. Equal lists, such as
 * those of a KV cache's layers, are one list, which the library then handles once. */
class BlockLists
{
  public:
    struct List {
        Registrations registrations;
        std::span<const trl_block> blocks;
    };

    BlockLists(std::span<const nixl_abi::Descriptor> local,
               std::span<const nixl_abi::Descriptor> remote,
               const std::function<Addresses(Registrations)> &locate);

    const std::vector<List> &lists() const
    {
        return lists_;
    }

  private:
    std::unique_ptr<trl_block[]> blocks_;
    std::vector<List> lists_;
};

} // namespace tensorrail
