/* SPDX-License-Identifier: Apache-2.0 */
/* Owning the library's handles, and turning its failures into NIXL's. */
#pragma once

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string_view>

#include <tensorrail/tensorrail.h>

#include "abi.h"

namespace tensorrail
{

using nixl_abi::Status;

template <auto release> struct Releaser {
    void operator()(auto *handle) const
    {
        release(handle);
    }
};
template <class T, auto release> using Owned = std::unique_ptr<T, Releaser<release>>;

class Error : public std::runtime_error
{
  public:
    Error(Status status, const std::string &message) : runtime_error(message), status_(status)
    {
    }
    Status status() const
    {
        return status_;
    }

  private:
    Status status_;
};

inline Status status_of(int code)
{
    switch (code) {
    case TRL_EINVAL:
    case TRL_ELIMIT:
    case TRL_ERANGE:
    case TRL_EFAULT:
        return Status::invalid_param;
    /* A restarted agent shows as a closed port, a wrong token or a stale ticket. */
    case TRL_ECONNECT:
    case TRL_EAUTH:
    case TRL_EPROTO:
    case TRL_EPEERLOST:
    case TRL_ESTALE:
        return Status::remote_disconnect;
    case TRL_EREVOKED:
    case TRL_EACCESS:
        return Status::not_allowed;
    case TRL_ECANCELLED:
        return Status::canceled;
    default:
        return Status::backend;
    }
}

inline int check(int code)
{
    if (code < 0)
        throw Error(status_of(code), trl_last_error());
    return code;
}

/* NIXL's own log is out of reach without its symbols, and goes to stderr too. A line may hold an
 * agent's name, which a peer chose. */
inline void say(const char *level, std::string line)
{
    for (char &c : line)
        if (static_cast<unsigned char>(c) < ' ' || c == '\x7f')
            c = '?';
    fprintf(stderr, "tensorrail: %s: %s\n", level, line.c_str());
}

/* NIXL passes on only a status, so the cause is logged here. */
Status attempt(const char *what, std::string_view agent, const auto &action)
{
    try {
        return action();
    } catch (const std::exception &failure) {
        say("error", "NIXL cannot " + (what + std::string(agent)) + ": " + failure.what());
        const auto *error = dynamic_cast<const Error *>(&failure);
        return error ? error->status() : Status::backend;
    }
}

} // namespace tensorrail
