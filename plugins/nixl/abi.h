/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The binary interface of NIXL's backends, for the releases that tensorrail.nixl names. Only the
 * order and types of the fields and virtual functions, and the functions' names, are NIXL's.
 * Something that this plugin never reads is a plain `void *`.
 */
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#if !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
#error "NIXL passes libstdc++'s strings and containers, so the plugin needs their default ABI"
#endif

namespace nixl_abi
{

enum class Status : int {
    in_progress = 1,
    success = 0,
    not_posted = -1,
    invalid_param = -2,
    backend = -3,
    not_found = -4,
    not_allowed = -6,
    not_supported = -9,
    remote_disconnect = -10,
    canceled = -11,
};

enum class MemoryType : int {
    dram,
    vram
};

enum class Direction : int {
    read,
    write
};

/* A pointer to NIXL, which only stores it and hands it back. So a number serves. */
enum class MetadataId : uintptr_t {
};

using Params = std::unordered_map<std::string, std::string>;
using Notifications = std::vector<std::pair<std::string, std::string>>; /* sender and message */

struct Registration {
    uintptr_t address;
    size_t size;
    uint64_t device;
    std::string public_data; /* of remote memory: what its owner's getPublicData gave */
};

struct Descriptor {
    uintptr_t address;
    size_t size;
    uint64_t device;
    MetadataId metadata;
};

struct DescriptorList {
    void *vtable;
    MemoryType type;
    std::vector<Descriptor> items;
};

/* These two are the beginnings of NIXL's structs. */
struct TransferOptions {
    std::string notification;
    bool notifies;
};

struct EngineOptions {
    std::string agent;
    std::string backend;
    const Params *params;
};

/* NIXL leaves a request's handle to the backend, even its deletion. */
struct Handle {
};

class Engine
{
  public:
    explicit Engine(const EngineOptions &options)
        : backend_(options.backend), params_(*options.params), agent_(options.agent)
    {
    }
    Engine(const Engine &) = delete;
    Engine &operator=(const Engine &) = delete;

    virtual ~Engine() = default;
    virtual bool supportsRemote() const = 0;
    virtual bool supportsLocal() const = 0;
    virtual bool supportsNotif() const = 0;
    virtual std::vector<MemoryType> getSupportedMems() const = 0;
    virtual Status registerMem(const Registration &memory, const MemoryType &type,
                               MetadataId &id) = 0;
    virtual Status deregisterMem(MetadataId id) = 0;
    virtual Status connect(const std::string &agent) = 0;
    virtual Status disconnect(const std::string &agent) = 0;
    virtual Status unloadMD(MetadataId id) = 0;
    virtual Status prepXfer(const Direction &direction, const DescriptorList &local,
                            const DescriptorList &remote, const std::string &agent, Handle *&handle,
                            const TransferOptions *options) = 0;
    virtual Status postXfer(const Direction &direction, const DescriptorList &local,
                            const DescriptorList &remote, const std::string &agent, Handle *&handle,
                            const TransferOptions *options) = 0;
    virtual Status checkXfer(Handle *handle) = 0;
    virtual Status releaseReqH(Handle *handle) = 0;
    /* Views of remote and of local memory, through which a GPU's kernel starts transfers. */
    virtual Status prepMemView(const void *, void *, const void *)
    {
        return Status::not_supported;
    }
    virtual Status prepMemView(const DescriptorList &, void *, const void *)
    {
        return Status::not_supported;
    }
    virtual void releaseMemView(void *)
    {
    }
    virtual Status getPublicData(MetadataId id, std::string &data) = 0;
    virtual Status getConnInfo(std::string &info) = 0;
    virtual Status loadRemoteConnInfo(const std::string &agent, const std::string &info) = 0;
    virtual Status loadRemoteMD(const Registration &memory, const MemoryType &type,
                                const std::string &agent, MetadataId &id) = 0;
    virtual Status loadLocalMD(MetadataId local, MetadataId &id) = 0;
    virtual Status getNotifs(Notifications &notifications) = 0;
    virtual Status genNotif(const std::string &agent, const std::string &message) = 0;
    virtual Status queryMem(const void *, void *)
    {
        return Status::not_supported;
    }
    virtual Status estimateXferCost(const Direction &, const DescriptorList &,
                                    const DescriptorList &, const std::string &, Handle *const &,
                                    void *, void *, void *, const void *)
    {
        return Status::not_supported;
    }

  protected:
    /* NIXL reads these in place. */
    std::string backend_;
    Params params_;
    std::vector<char> telemetry_events_; /* always empty; their type differs between releases */
    std::mutex telemetry_mutex_;
    bool failed_to_start_ = false;
    std::string agent_;
    bool telemetry_enabled_ = false;
};

struct Plugin {
    int api_version;
    Engine *(*create)(const EngineOptions *options);
    void (*destroy)(Engine *engine);
    const char *(*name)();
    const char *(*version)();
    Params (*default_params)();
    std::vector<MemoryType> (*memory_types)();
};

} // namespace nixl_abi
