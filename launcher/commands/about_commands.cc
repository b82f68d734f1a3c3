// `lockstep schema` and `lockstep --version`, which describe the program itself.

#include <dlfcn.h>
#include <grpcpp/version_info.h>

#include <filesystem>

#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/collective/communicator.h"
#include "core/plugin/plugin.h"
#include "launcher/cluster/mpi.h"
#include "launcher/commands/commands.h"
#include "launcher/job_file/devices.h"
#include "launcher/job_file/schema.h"
#include "launcher/protocol/encoding.h"
#include "launcher/system/process.h"
#include "launcher/system/table.h"

namespace lockstep {
namespace {

// This is longer than ListDevices waits, so that the user sees that function's message.
constexpr absl::Duration kProbeTimeout = absl::Minutes(3);

// Loads a back end into a registry that is then discarded, and says what it runs on.
using Probe = absl::StatusOr<std::string> (*)(Registry&);

absl::StatusOr<std::string> ProbeCpu(Registry& registry) {
  LS_TRY_ASSIGN(const DeviceDef* def, registry.Find<DeviceDef>("cpu"));
  LS_TRY_ASSIGN(const auto device, def->open({}));
  return device->info().processor;
}

// The plugin can give this even where there is no driver.
std::string CudaLibraries() {
  void* const plugin = dlopen((PluginFolder() / "cuda.so").c_str(), RTLD_LAZY);
  void* const function = plugin != nullptr ? dlsym(plugin, "LockstepCudaLibraries") : nullptr;
  return function != nullptr ? reinterpret_cast<const char* (*)()>(function)()
                             : "unknown libraries";
}

absl::StatusOr<std::string> ProbeCuda(Registry& registry) {
  LS_TRY(LoadBundled("cuda.so", registry));
  const absl::StatusOr<Inventory> gpus = ListGpus(registry);
  if (!gpus.ok()) return Invalid(gpus.status().message(), " (", CudaLibraries(), ")");
  Strings facts = {Plural(std::ssize(gpus->devices), "GPU")};
  for (const auto& [name, value] : gpus->facts) facts.push_back(absl::StrCat(name, " ", value));
  return absl::StrJoin(facts, ", ");
}

absl::StatusOr<std::string> LibraryOf(const Registry& registry, const std::string& communicator) {
  LS_TRY_ASSIGN(const CommunicatorDef* def, registry.Find<CommunicatorDef>(communicator));
  if (!def->library.empty()) return def->library;
  return "built in; ranks meet through gRPC " GRPC_CPP_VERSION_STRING;
}

absl::StatusOr<std::string> ProbeHost(Registry& registry) { return LibraryOf(registry, "host"); }
absl::StatusOr<std::string> ProbeTcp(Registry& registry) { return LibraryOf(registry, "tcp"); }

absl::StatusOr<std::string> ProbeNccl(Registry& registry) {
  LS_TRY(LoadBundled("nccl.so", registry));
  return LibraryOf(registry, "nccl");
}

absl::StatusOr<std::string> ProbeMpi(Registry& registry) {
  LS_TRY(LoadMpiUnstarted(registry));
  return LibraryOf(registry, kMpi);
}

// The probe runs in a forked process, so that no library can start in this one or crash it.
Strings RowOf(Registry& registry, const std::string& name, Probe probe) {
  const auto ask = [&] {
    const absl::StatusOr<std::string> found = probe(registry);
    return EncodeMessage(
        ProbeResult{found.ok(), found.value_or(std::string(found.status().message()))});
  };
  const absl::StatusOr<std::string> answer = AskForkedProcess(ask, kProbeTimeout);
  const absl::StatusOr<ProbeResult> result =
      answer.ok() ? DecodeMessage<ProbeResult>(*answer) : answer.status();
  if (!result.ok())
    return {name, "unavailable", absl::StrCat("loading it: ", result.status().message())};
  return {name, result->is_available ? "ok" : "unavailable", result->detail};
}

}  // namespace

ExitCode SchemaCommand(Registry& registry, const Strings& plugins) {
  for (const std::string& plugin : plugins) {
    // A bare name would be looked for among the system's libraries.
    const absl::Status loaded = LoadPlugin(std::filesystem::path(".") / plugin, registry);
    if (!loaded.ok()) return PrintSetupError(At("--plugin", loaded));
  }
  std::cout << JobSchema(registry, ChoicesWithBundled(registry));
  return ExitCode::kDone;
}

ExitCode VersionCommand(Registry& registry, std::string_view commit) {
  std::cout << "lockstep " << commit << " (plugin version " << LOCKSTEP_PLUGIN_VERSION << ")\n"
            << std::flush;
  PrintTable(std::cout, {RowOf(registry, "cpu", ProbeCpu), RowOf(registry, "host", ProbeHost),
                         RowOf(registry, "tcp", ProbeTcp), RowOf(registry, "cuda", ProbeCuda),
                         RowOf(registry, "nccl", ProbeNccl), RowOf(registry, "mpi", ProbeMpi)});
  return ExitCode::kDone;
}

}  // namespace lockstep
