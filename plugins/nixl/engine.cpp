/* SPDX-License-Identifier: Apache-2.0 */
/* NIXL's backend on one node. A registration is a region and its grant, and a request one op. */
#include "engine.h"

#include <shared_mutex>

#include "agent.h"
#include "lists.h"

namespace tensorrail
{
namespace
{

using namespace nixl_abi;

struct LocalMemory {
    uintptr_t address;
    Owned<trl_region, trl_region_release> region;
    Owned<trl_grant, trl_grant_revoke> grant;
    std::string ticket;
};

struct RemoteMemory {
    uintptr_t address;
    std::string ticket;
};

struct Request : Handle {
    std::shared_ptr<Agent> agent;
    BlockLists blocks;
    Op op;
};

/* Parameters that are not the node's own options are its settings. */
trl_node *open_node(Params params)
{
    std::erase_if(params, [](const auto &param) { return param.second.empty(); });
    auto opts = TRL_INIT(trl_node_opts);
    std::string settings;
    for (const auto &[name, value] : params) {
        if (name == "listen")
            opts.listen = value.c_str();
        else if (name == "rails")
            opts.rails = value.c_str();
        else if (name == "near")
            opts.near = value.c_str();
        else
            settings.append(name).append("=").append(value).append(" ");
    }
    opts.settings = settings.c_str();
    /* A node that advertises an address listens where that leads. */
    const char *advertised = getenv("TENSORRAIL_ADVERTISE");
    if (!opts.listen && !params.contains("advertise") && !(advertised && *advertised))
        opts.listen = "0.0.0.0:0";
    trl_node *node = nullptr;
    check(trl_node_open(&opts, &node));
    return node;
}

/* A notification is the size of its sender's name, that name and the message. */
std::string pack(const std::string &sender, const std::string &message)
{
    const uint32_t size = sender.size();
    return std::string(reinterpret_cast<const char *>(&size), sizeof(size)) + sender + message;
}

void unpack(const trl_notification &notification, Notifications &into)
{
    std::string_view rest(static_cast<const char *>(notification.payload), notification.size);
    uint32_t size = 0;
    rest.remove_prefix(rest.copy(reinterpret_cast<char *>(&size), sizeof(size)));
    if (notification.size < sizeof(size) || !size || size > rest.size())
        say("warn", "a notification that no NIXL agent sent was dropped");
    else
        into.emplace_back(rest.substr(0, size), rest.substr(size));
}

class Backend final : public Engine
{
  public:
    explicit Backend(const EngineOptions &options) : Engine(options), node_(open_node(params_))
    {
        check(trl_node_start(node_.get()));
        agents_[agent_] =
            std::make_shared<Agent>(node_.get(), agent_, trl_node_address(node_.get()));
    }

    bool supportsRemote() const override
    {
        return true;
    }

    bool supportsLocal() const override
    {
        return true;
    }

    bool supportsNotif() const override
    {
        return true;
    }

    std::vector<MemoryType> getSupportedMems() const override
    {
        return {MemoryType::dram, MemoryType::vram};
    }

    /* ---- Agents ----------------------------------------------------------------------------- */

    Status getConnInfo(std::string &info) override
    {
        info = trl_node_address(node_.get());
        return Status::success;
    }

    Status loadRemoteConnInfo(const std::string &name, const std::string &info) override
    {
        /* After metadata that it could not load, NIXL forgets an agent and does not say so. */
        disconnect(name);
        return attempt("load the metadata of agent ", name, [&] {
            auto agent = std::make_shared<Agent>(node_.get(), name, info);
            agent->connect();
            const std::lock_guard lock(mutex_);
            agents_[name] = std::move(agent);
            return Status::success;
        });
    }

    /* Every agent connects to itself as it starts, and few make use of that. */
    Status connect(const std::string &name) override
    {
        return attempt("connect to agent ", name, [&] {
            if (name != agent_)
                find_agent(name)->connect();
            return Status::success;
        });
    }

    Status disconnect(const std::string &name) override
    {
        if (const auto entry = take(agents_, name))
            entry.mapped()->close();
        return Status::success;
    }

    /* ---- Memory ----------------------------------------------------------------------------- */

    /* The address tells the kind of memory. The label does not: SGLang's is VRAM on a CPU too. */
    Status registerMem(const Registration &given, const MemoryType &, MetadataId &id) override
    {
        return attempt("register memory", "", [&] {
            LocalMemory memory{given.address};
            trl_region *region = nullptr;
            check(trl_region_register(node_.get(), reinterpret_cast<void *>(given.address),
                                      given.size, nullptr, &region));
            memory.region.reset(region);
            const auto opts = TRL_INIT(trl_grant_opts, .access = TRL_READ | TRL_WRITE);
            trl_grant *grant = nullptr;
            check(trl_grant_create(region, &opts, &grant));
            memory.grant.reset(grant);
            char ticket[TRL_TICKET_MAX];
            memory.ticket.assign(ticket, check(trl_grant_ticket(grant, ticket, sizeof(ticket))));
            id = add(local_, std::move(memory));
            return Status::success;
        });
    }

    Status deregisterMem(MetadataId id) override
    {
        return take(local_, id) ? Status::success : Status::not_found;
    }

    Status getPublicData(MetadataId id, std::string &data) override
    {
        return attempt("describe memory", "", [&] {
            data = as_remote(id).ticket;
            return Status::success;
        });
    }

    Status loadLocalMD(MetadataId local, MetadataId &id) override
    {
        return attempt("describe memory", "", [&] {
            id = add(remote_, as_remote(local));
            return Status::success;
        });
    }

    Status loadRemoteMD(const Registration &given, const MemoryType &, const std::string &name,
                        MetadataId &id) override
    {
        return attempt("load the metadata of agent ", name, [&] {
            auto info = TRL_INIT(trl_ticket_info);
            check(trl_ticket_describe(given.public_data.data(), given.public_data.size(), &info));
            id = add(remote_, {given.address, given.public_data});
            return Status::success;
        });
    }

    Status unloadMD(MetadataId id) override
    {
        return take(remote_, id) ? Status::success : Status::not_found;
    }

    /* ---- Requests --------------------------------------------------------------------------- */

    Status prepXfer(const Direction &, const DescriptorList &local, const DescriptorList &remote,
                    const std::string &name, Handle *&handle, const TransferOptions *) override
    {
        return attempt("prepare a transfer with agent ", name, [&] {
            auto agent = find_agent(name);
            const auto locate = [this](Registrations ids) {
                return Addresses{find(local_, ids.local).address,
                                 find(remote_, ids.remote).address};
            };
            const std::shared_lock lock(mutex_);
            handle = new Request{{}, std::move(agent), {local.items, remote.items, locate}};
            return Status::success;
        });
    }

    Status postXfer(const Direction &direction, const DescriptorList &, const DescriptorList &,
                    const std::string &name, Handle *&handle,
                    const TransferOptions *options) override
    {
        return attempt("start a transfer with agent ", name, [&] {
            auto &request = *static_cast<Request *>(handle);
            const bool notifies = options && options->notifies;
            const std::string notification = notifies ? pack(agent_, options->notification) : "";
            std::vector<trl_transfer> transfers;
            transfers.reserve(request.blocks.lists().size());
            const std::shared_lock lock(mutex_);
            for (const auto &[ids, blocks] : request.blocks.lists()) {
                const std::string &ticket = find(remote_, ids.remote).ticket;
                transfers.push_back(
                    TRL_INIT(trl_transfer, .region = find(local_, ids.local).region.get(),
                             .ticket = ticket.data(), .ticket_size = ticket.size(),
                             .blocks = blocks.data(), .block_count = blocks.size()));
            }
            request.op =
                request.agent->post(direction, transfers, notifies ? &notification : nullptr);
            return Status::in_progress;
        });
    }

    Status checkXfer(Handle *handle) override
    {
        const auto &request = *static_cast<Request *>(handle);
        if (!request.op)
            return Status::not_posted;
        return attempt("finish a transfer with agent ", request.agent->name(), [&] {
            return request.agent->poll(request.op) ? Status::success : Status::in_progress;
        });
    }

    Status releaseReqH(Handle *handle) override
    {
        const std::unique_ptr<Request> request(static_cast<Request *>(handle));
        if (request->op)
            request->agent->cancel(request->op);
        return Status::success;
    }

    /* ---- Notifications ---------------------------------------------------------------------- */

    Status genNotif(const std::string &name, const std::string &message) override
    {
        return attempt("notify agent ", name, [&] {
            find_agent(name)->notify(pack(agent_, message));
            return Status::success;
        });
    }

    Status getNotifs(Notifications &notifications) override
    {
        return attempt("take notifications", "", [&] {
            trl_notification *next = nullptr;
            for (int code; (code = trl_topic_next(node_.get(), 0, 0, &next)) != TRL_EAGAIN;) {
                check(code);
                const Owned<trl_notification, trl_notification_release> taken(next);
                unpack(*taken, notifications);
            }
            return Status::success;
        });
    }

  private:
    template <class Memory> using Table = std::unordered_map<MetadataId, Memory>;

    /* NIXL's prepared lists and requests outlive the metadata that they name. An id is never used
     * again, so a stale one is an error and not another's memory. */
    template <class Memory> MetadataId add(Table<Memory> &table, Memory memory)
    {
        const std::lock_guard lock(mutex_);
        const auto id = MetadataId{++last_id_};
        table.emplace(id, std::move(memory));
        return id;
    }

    template <class Memory> static const Memory &find(const Table<Memory> &table, MetadataId id)
    {
        const auto entry = table.find(id);
        if (entry == table.end())
            throw Error(Status::not_found, "its memory was deregistered, or the agent's metadata "
                                           "removed; prepare the descriptors again");
        return entry->second;
    }

    /* Ending the entry may wait for a peer, so the caller does that, unlocked. */
    template <class Map> typename Map::node_type take(Map &map, const typename Map::key_type &key)
    {
        const std::lock_guard lock(mutex_);
        return map.extract(key);
    }

    std::shared_ptr<Agent> find_agent(const std::string &name)
    {
        const std::shared_lock lock(mutex_);
        const auto entry = agents_.find(name);
        if (entry == agents_.end())
            throw Error(Status::not_found, "its connection info is not loaded; add the agent");
        return entry->second;
    }

    RemoteMemory as_remote(MetadataId id)
    {
        const std::shared_lock lock(mutex_);
        const LocalMemory &memory = find(local_, id);
        return {memory.address, memory.ticket};
    }

    Owned<trl_node, trl_node_close> node_;
    /* The engines call from several threads with NIXL's locking off. A post holds this, shared, so
     * that its regions last. */
    std::shared_mutex mutex_;
    std::unordered_map<std::string, std::shared_ptr<Agent>> agents_;
    Table<LocalMemory> local_;
    Table<RemoteMemory> remote_;
    uintptr_t last_id_ = 0;
};

} // namespace

Engine *open_engine(const EngineOptions &options)
{
    return new Backend(options);
}

} // namespace tensorrail
