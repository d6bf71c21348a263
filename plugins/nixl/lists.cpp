/* SPDX-License-Identifier: Apache-2.0 */
/* From NIXL's descriptors to the library's blocks. */
#include "lists.h"

#include <cstring>

namespace tensorrail
{
namespace
{

using nixl_abi::Descriptor;

/* Neighbouring descriptors that share their registrations. NIXL counts descriptors in an int. */
struct Run {
    uint32_t begin, end;
    uint32_t next; /* the next run with the same registrations, or 0 */
};

struct Hash {
    size_t operator()(Registrations both) const noexcept
    {
        return static_cast<size_t>(both.local) * 65599 + static_cast<size_t>(both.remote);
    }
};

/* Returns the first run of each pair of registrations. */
std::vector<uint32_t> find_runs(std::span<const Descriptor> local,
                                std::span<const Descriptor> remote, std::vector<Run> &runs)
{
    std::vector<uint32_t> firsts;
    std::unordered_map<Registrations, uint32_t, Hash> lasts;
    for (uint32_t end = 0; end < local.size();) {
        const uint32_t begin = end, index = runs.size();
        const Registrations both{local[begin].metadata, remote[begin].metadata};
        while (end < local.size() && local[end].metadata == both.local &&
               remote[end].metadata == both.remote)
            end++;
        runs.push_back({begin, end, 0});
        const auto [last, is_first] = lasts.try_emplace(both, index);
        if (is_first)
            firsts.push_back(index);
        else
            runs[std::exchange(last->second, index)].next = index;
    }
    return firsts;
}

bool are_equal(std::span<const trl_block> a, std::span<const trl_block> b)
{
    return a.size() == b.size() && !memcmp(a.data(), b.data(), a.size_bytes());
}

} // namespace

BlockLists::BlockLists(std::span<const Descriptor> local, std::span<const Descriptor> remote,
                       const std::function<Addresses(Registrations)> &locate)
    : blocks_(new trl_block[local.size()])
{
    std::vector<Run> runs;
    const std::vector<uint32_t> firsts = find_runs(local, remote, runs);
    if (firsts.size() > TRL_TRANSFERS_MAX)
        throw Error(Status::invalid_param, "it joins " + std::to_string(firsts.size()) +
                                               " pairs of registrations, and the limit is " +
                                               std::to_string(TRL_TRANSFERS_MAX) +
                                               "; split it, or register larger ranges");
    trl_block *next = blocks_.get();
    for (uint32_t run : firsts) {
        const Registrations both{local[runs[run].begin].metadata, remote[runs[run].begin].metadata};
        const Addresses base = locate(both);
        trl_block *const first = next;
        do {
            for (size_t i = runs[run].begin, end = runs[run].end; i < end; i++)
                *next++ = {local[i].address - base.local, remote[i].address - base.remote,
                           local[i].size};
            run = runs[run].next;
        } while (run);
        std::span<const trl_block> blocks(first, next);
        if (!lists_.empty() && are_equal(blocks, lists_.back().blocks)) {
            blocks = lists_.back().blocks;
            next = first;
        }
        lists_.push_back({both, blocks});
    }
}

} // namespace tensorrail
