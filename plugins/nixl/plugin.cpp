/* SPDX-License-Identifier: Apache-2.0 */
/* What NIXL loads, and the check that it is a NIXL whose layouts abi.h has. */
#include <dlfcn.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "engine.h"
#include "support.h"

namespace tensorrail
{
namespace
{

namespace fs = std::filesystem;
using namespace nixl_abi;

/* NIXL's library does not know its own release, and every release has plugin API version 1. But a
 * wheel keeps it in .PACKAGE.mesonpy.libs, beside PACKAGE-RELEASE.dist-info. */
std::vector<std::string> releases_of(const fs::path &folder)
{
    std::vector<std::string> releases;
    const std::string name = folder.filename();
    if (name.starts_with('.') && name.ends_with(".mesonpy.libs")) {
        const std::string prefix = name.substr(1, name.find('.', 1) - 1) + "-";
        for (const auto &entry : fs::directory_iterator(folder.parent_path())) {
            const std::string stem = entry.path().stem();
            if (entry.path().extension() == ".dist-info" && stem.starts_with(prefix))
                releases.push_back(stem.substr(prefix.size()));
        }
    }
    if (std::string stated; releases.empty() && std::ifstream(folder / "nixl-release") >> stated)
        releases.push_back(stated);
    return releases;
}

/* Anything but three numbers, such as a nightly build's version, sorts before every release. */
std::array<unsigned long, 3> parse(const std::string &release)
{
    std::array<unsigned long, 3> numbers{};
    const char *next = release.c_str();
    for (size_t i = 0; i < numbers.size(); i++) {
        char *end = nullptr;
        numbers[i] = strtoul(next, &end, 10);
        if (end == next || *end != (i + 1 < numbers.size() ? '.' : '\0'))
            return {};
        next = end + 1;
    }
    return numbers;
}

void check_release(const void *caller)
{
    Dl_info library;
    if (!dladdr(caller, &library))
        throw std::runtime_error("no library holds the code that loads it");
    const fs::path folder = fs::absolute(library.dli_fname).parent_path();
    const auto releases = releases_of(folder);
    if (releases.empty())
        throw std::runtime_error(std::string(library.dli_fname) +
                                 " is not from a wheel, so its release is unknown; write that, "
                                 "such as " NIXL_NEWEST ", into " +
                                 (folder / "nixl-release").string());
    for (const std::string &release : releases)
        if (parse(release) < parse(NIXL_OLDEST) || parse(release) > parse(NIXL_NEWEST))
            throw std::runtime_error("this is NIXL " + release +
                                     ", and the plugin knows the layouts of " NIXL_OLDEST
                                     " to " NIXL_NEWEST "; install one of those, or a newer "
                                     "Tensorrail");
}

Engine *create(const EngineOptions *options)
{
    Engine *engine = nullptr;
    trl_set_default_log(nullptr, nullptr, TRL_LOG_WARN);
    attempt("start the backend TENSORRAIL", "", [&] {
        engine = open_engine(*options);
        return Status::success;
    });
    return engine;
}

constexpr Plugin plugin = {
    .api_version = 1,
    .create = create,
    .destroy = [](Engine *engine) { delete engine; },
    .name = [] { return "TENSORRAIL"; },
    .version = trl_version,
    .default_params =
        [] {
            return Params{{"listen", ""}, {"rails", ""}, {"near", ""}};
        },
    .memory_types =
        [] {
            return std::vector{MemoryType::dram, MemoryType::vram};
        },
};

} // namespace

extern "C" TRL_API const Plugin *nixl_plugin_init()
{
    const void *caller = __builtin_return_address(0);
    const Status status = attempt("load the backend TENSORRAIL", "", [&] {
        check_release(caller);
        return Status::success;
    });
    return status == Status::success ? &plugin : nullptr;
}

extern "C" TRL_API void nixl_plugin_fini()
{
}

} // namespace tensorrail
