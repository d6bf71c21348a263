/* SPDX-License-Identifier: Apache-2.0 */
/* The connection to another agent, and the ops on it. */
#include "agent.h"

#include <chrono>

namespace tensorrail
{
namespace
{

using namespace std::chrono_literals;

/* NIXL has no call that waits, so programs spin, and take a core from the threads that copy. One
 * that does nothing but check this op may as well sleep on it. It spins between two sleeps, since
 * other threads may want NIXL's lock. */
std::chrono::nanoseconds time_to_wait(const trl_op *op)
{
    constexpr auto PAUSE = 20us, SPIN = 50us, SLEEP = 500us;
    thread_local const trl_op *last_op;
    thread_local std::chrono::steady_clock::time_point first, last;
    const auto now = std::chrono::steady_clock::now();
    if (op != last_op || now - last > PAUSE)
        first = now;
    last_op = op;
    last = now;
    return now - first > SPIN ? SLEEP : 0us;
}

} // namespace

Agent::Agent(trl_node *node, std::string name, std::string address)
    : node_(node), name_(std::move(name)), address_(std::move(address))
{
}

/* NIXL may keep a lost agent, and ignores metadata that it already has. So only this mends a
 * connection. */
trl_peer *Agent::peer()
{
    if (closed_)
        throw Error(Status::not_found, "its metadata was removed; load it again");
    const int state = peer_ ? trl_peer_wait(peer_.get(), 0) : TRL_EPEERLOST;
    if (state != TRL_OK && state != TRL_EAGAIN) {
        trl_peer *dialled = nullptr;
        check(trl_connect_start(node_, address_.c_str(), 0, &dialled));
        peer_.reset(dialled);
    }
    return peer_.get();
}

void Agent::connect()
{
    const std::lock_guard lock(mutex_);
    peer();
}

/* NIXL has no way to learn of its end, so it has no deadline. The library logs a failure. */
void Agent::notify(std::string_view payload)
{
    const auto opts = TRL_INIT(trl_op_opts, .timeout_ns = TRL_FOREVER);
    const std::lock_guard lock(mutex_);
    check(trl_notify(peer(), payload.data(), payload.size(), &opts, nullptr));
}

Op Agent::post(nixl_abi::Direction direction, const std::vector<trl_transfer> &transfers,
               const std::string *notification)
try {
    const bool writes = direction == nixl_abi::Direction::write;
    const auto opts = TRL_INIT(trl_op_opts, .flags = writes ? uint32_t{TRL_OP_FENCED} : 0);
    const auto post_many = writes ? trl_write_many : trl_read_many;
    trl_op *op = nullptr;
    const std::lock_guard lock(mutex_);
    check(post_many(peer(), transfers.data(), transfers.size(),
                    notification ? notification->data() : nullptr,
                    notification ? notification->size() : 0, &opts, &op));
    return *running_.emplace(op, trl_op_release).first;
} catch (const Error &error) {
    prepare_to_report(error);
    throw;
}

bool Agent::poll(const Op &op)
try {
    auto result = TRL_INIT(trl_result);
    const int code = trl_op_wait(op.get(), time_to_wait(op.get()).count(), &result);
    if (code == TRL_EAGAIN)
        return false;
    const std::string cause = code ? trl_last_error() : "";
    const std::lock_guard lock(mutex_);
    running_.erase(op);
    if (!code) {
        if (peer_)
            report_slow_rails(result);
        return true;
    }
    /* NIXL would take a late disconnect for that of the metadata or connection now in use. */
    if (closed_)
        throw Error(Status::canceled, cause);
    const bool mended = code == TRL_EPEERLOST && trl_peer_wait(peer_.get(), 0) == TRL_OK;
    throw Error(mended ? Status::backend : status_of(code), cause);
} catch (const Error &error) {
    prepare_to_report(error);
    throw;
}

/* On a disconnect NIXL may drop the agent, and other threads learn of that before close() runs. */
void Agent::prepare_to_report(const Error &error)
{
    if (error.status() == Status::remote_disconnect)
        cancel_all();
}

void Agent::cancel(const Op &op)
{
    trl_op_cancel(op.get());
    trl_op_wait(op.get(), TRL_FOREVER, nullptr);
    const std::lock_guard lock(mutex_);
    running_.erase(op);
}

void Agent::cancel_all()
{
    std::unique_lock lock(mutex_);
    const auto ops = running_;
    lock.unlock();
    for (const Op &op : ops)
        trl_op_cancel(op.get());
    for (const Op &op : ops)
        trl_op_wait(op.get(), TRL_FOREVER, nullptr);
}

/* From now on NIXL fails the agent's requests without asking the backend, so they must be over. */
void Agent::close()
{
    std::unique_lock lock(mutex_);
    closed_ = true;
    const auto last_peer = std::move(peer_);
    lock.unlock();
    cancel_all();
}

/* The library logs a rail that fails, but not one that never was usable. */
void Agent::report_slow_rails(const trl_result &result)
{
    const bool staged = result.flags & TRL_RESULT_STAGED;
    uint64_t unseen = result.rails & ~seen_rails_[staged];
    seen_rails_[staged] |= unseen;
    std::string reasons;
    for (int index = 0; unseen; index++, unseen >>= 1) {
        auto rail = TRL_INIT(trl_rail_info);
        if (trl_peer_rail(peer_.get(), index, &rail))
            return;
        const bool tcp = std::string_view(rail.name).starts_with("tcp");
        if (!tcp && rail.state != TRL_RAIL_ACTIVE)
            reasons += std::string("; ") + rail.name + ": " + rail.reason;
        if (!(unseen & 1))
            continue;
        const std::string subject = "NIXL's transfers with agent " + name_;
        if (tcp && !reasons.empty())
            say("warn", std::string(subject).append(" fall back to ").append(rail.name) += reasons);
        else if (!tcp && staged)
            say("warn", subject + " are staged on " + rail.name + ": " + rail.staging);
    }
}

} // namespace tensorrail
