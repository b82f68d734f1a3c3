#include "launcher/cluster/mpi.h"

#include <dlfcn.h>

#include <iostream>

#include "core/device/device.h"
#include "core/plugin/plugin.h"
#include "launcher/cluster/companion.h"
#include "launcher/job_file/devices.h"

namespace lockstep {
namespace {

std::string PluginPath() {
  // The library must be the one that came with this mpirun, wherever that is installed.
  if (const char* folder = std::getenv("OMPI_LIBDIR_LOC"))
    dlopen(absl::StrCat(folder, "/libmpi.so.40").c_str(), RTLD_NOW | RTLD_GLOBAL);
  return PluginFolder() / "mpi.so";
}

template <typename Function>
Function* FindInPlugin(const char* name) {
  void* const plugin = dlopen(PluginPath().c_str(), RTLD_NOW);
  return reinterpret_cast<Function*>(plugin != nullptr ? dlsym(plugin, name) : nullptr);
}

std::string TextOf(const YamlNode* node) {
  return node == nullptr || node->text.empty() ? "auto" : node->text;
}

}  // namespace

absl::Status LoadMpiUnstarted(Registry& registry) { return LoadPlugin(PluginPath(), registry); }

absl::Status LoadMpi(Registry& registry) {
  LS_TRY(LoadPlugin(PluginPath(), registry));
  if (auto* const start = FindInPlugin<void()>("LockstepStartMpi")) start();
  return absl::OkStatus();
}

absl::Status LoadMpiFor(const YamlNode& job, const Placement& placement, int ranks,
                        Registry& registry) {
  const YamlNode* cluster = job.Find("cluster");
  const YamlNode* name = cluster != nullptr ? cluster->Find("communicator") : nullptr;
  const std::optional<ScheduledTask>& task = placement.task;
  const bool can_serve =
      task && task->is_mpi() && ranks == 1 && task->count == absl::StrCat(placement.max_nodes);
  if (TextOf(name) == kMpi) {
    if (can_serve) return At(name->origin, LoadPlugin(PluginPath(), registry));
    return At(name->origin,
              Invalid("communicator mpi needs Open MPI's mpirun, with one rank in each process; "
                      "start the job that way, or pass --set cluster.communicator=auto"));
  }
  const bool spans_machines = can_serve && task->local_count < placement.max_nodes;
  if (!spans_machines || TextOf(name) != "auto" ||
      registry.Resolve<DeviceDef>(TextOf(job.Find("device"))).value_or("") != "cpu")
    return absl::OkStatus();
  if (const absl::Status status = LoadPlugin(PluginPath(), registry); !status.ok()) {
    std::cerr << "Warning: without MPI, data goes between machines over TCP: " << status.message()
              << "\n";
  }
  return absl::OkStatus();
}

// The query makes a process a PMIx client with this task's rank, just as MPI_Init does for the
// worker. A busy PMIx daemon can mistake a client's orderly exit for a crash, because PMIx 4.2 to
// 6.0 mark the client as done only after they have replied. The daemon then expects one rank too
// few, and MPI_Init hangs. So the querying process stays connected until the worker has exited.
std::string FindFirstMpiHost() {
  const auto ask = []() -> std::string {
    auto* const find = FindInPlugin<const char*()>("LockstepFirstMpiHost");
    const char* const host = find != nullptr ? find() : nullptr;
    return host != nullptr ? host : "";
  };
  const auto leave = [] {
    if (auto* const function = FindInPlugin<void()>("LockstepLeavePmix")) function();
  };
  static const Companion client(ask, leave, absl::Minutes(1));
  return client.answer();
}

}  // namespace lockstep
