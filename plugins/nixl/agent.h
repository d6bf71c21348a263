/* SPDX-License-Identifier: Apache-2.0 */
#pragma once

#include <unordered_set>

#include "support.h"

namespace tensorrail
{

/* Shared, since one thread may drop an agent while another polls a request to it. */
using Op = std::shared_ptr<trl_op>;

/* An agent whose metadata is loaded: the connection to it, and the transfers that are under way.
 * Any thread may call it. */
class Agent
{
  public:
    Agent(trl_node *node, std::string name, std::string address);

    const std::string &name() const
    {
        return name_;
    }
    /* None of these three waits for the agent. Each dials it if there is no connection. */
    void connect();
    void notify(std::string_view payload);
    Op post(nixl_abi::Direction direction, const std::vector<trl_transfer> &transfers,
            const std::string *notification);
    /* Whether the op has succeeded. If it has failed, this throws the cause. */
    bool poll(const Op &op);
    /* When these two return, no byte of the op, or of any op, lands any more. */
    void cancel(const Op &op);
    void close();

  private:
    trl_peer *peer();
    void cancel_all();
    void prepare_to_report(const Error &error);
    void report_slow_rails(const trl_result &result);

    trl_node *const node_;
    const std::string name_, address_;
    std::mutex mutex_;
    Owned<trl_peer, trl_peer_release> peer_;
    std::unordered_set<Op> running_;
    uint64_t seen_rails_[2] = {}; /* those that have carried direct and staged transfers */
    bool closed_ = false;
};

} // namespace tensorrail
