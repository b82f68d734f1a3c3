#include "launcher/job_file/devices.h"

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>

#include "absl/strings/match.h"
#include "core/base/resources.h"
#include "core/collective/communicator.h"
#include "core/device/pci.h"
#include "core/plugin/plugin.h"
#include "launcher/system/process.h"
#include "nlohmann/json.hpp"

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inventory, devices, topology, facts, advice_for_bad_links,
                                   memory_bytes, details)

namespace {

namespace fs = std::filesystem;

constexpr const char* kCuda = "cuda";
constexpr const char* kAllHidden = "CUDA_VISIBLE_DEVICES hides every GPU";
constexpr const char* kNoGpu = "this machine has no NVIDIA GPU";
constexpr absl::Duration kListTimeout = absl::Minutes(2);

bool HasNvidiaGpu() {
  return Exists(SystemRoot() + "/dev/nvidiactl") ||
         Exists(SystemRoot() + "/usr/lib/wsl/lib/libcuda.so.1") || HasPciGpu("0x10de");
}

bool GpusAreHidden() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || *visible == '-');
}

template <typename Def>
Strings AutoOr(const Registry& registry, const Strings& bundled) {
  Strings names = registry.Names<Def>();
  names.insert(names.begin(), "auto");
  for (const std::string& name : bundled) {
    if (!registry.Find<Def>(name).ok()) names.push_back(name);
  }
  return names;
}

// The registry changes only if there is a GPU to use.
absl::Status AddGpus(Registry& registry) {
  Registry with_gpus = registry;
  LS_TRY(LoadBundled("cuda.so", with_gpus));
  LS_TRY_ASSIGN(const Inventory gpus, ListDevices(with_gpus, kCuda));
  registry = std::move(with_gpus);
  if (const absl::Status nccl = LoadBundled("nccl.so", registry);
      !nccl.ok() && gpus.devices.size() > 1) {
    std::cerr << "Warning: without NCCL, data goes between GPUs through host memory: "
              << nccl.message() << "\n";
  }
  return absl::OkStatus();
}

}  // namespace

fs::path PluginFolder() {
  if (const char* given = std::getenv("LOCKSTEP_PLUGIN_DIR")) return given;
  std::error_code ignored;
  const fs::path bin = fs::read_symlink("/proc/self/exe", ignored).parent_path();
  return Exists(bin / "plugins") ? bin / "plugins" : bin.parent_path() / "lib/lockstep/plugins";
}

BackEndChoices ChoicesWithBundled(const Registry& registry) {
  return {AutoOr<DeviceDef>(registry, {kCuda}),
          AutoOr<CommunicatorDef>(registry, {"mpi", "nccl", "nccl_no_p2p"})};
}

absl::Status LoadBundled(const std::string& file, Registry& registry) {
  const fs::path path = PluginFolder() / file;
  if (Exists(path)) return LoadPlugin(path, registry);
  return Invalid(path.string(),
                 " is missing; build Lockstep with a CUDA toolkit, as in `LOCKSTEP_CUDA=12 ./dev "
                 "install PREFIX`");
}

absl::StatusOr<Inventory> ListGpus(const Registry& registry) {
  if (GpusAreHidden()) return absl::NotFoundError(kAllHidden);
  absl::StatusOr<Inventory> gpus = ListDevices(registry, kCuda);
  return gpus.ok() || HasNvidiaGpu() ? gpus : absl::NotFoundError(kNoGpu);
}

absl::Status LoadDeviceOf(const YamlNode& job, Registry& registry) {
  const YamlNode* node = job.Find("device");
  const bool is_named = node != nullptr && node->text == kCuda;
  const bool is_auto = node == nullptr || node->is(YamlNode::Kind::kNull) || node->text == "auto";
  if (node != nullptr &&
      (absl::EqualsIgnoreCase(node->text, "gpu") || node->text.starts_with("cuda:")) &&
      !registry.Find<DeviceDef>(node->text).ok()) {
    return At(node->origin,
              Invalid("unknown device '", node->text,
                      "'; write cuda or auto, and choose among GPUs with CUDA_VISIBLE_DEVICES"));
  }
  // One of the job's own plugins provides the device.
  if (registry.Find<DeviceDef>(kCuda).ok()) return absl::OkStatus();
  if (!is_named && (!is_auto || GpusAreHidden() || !HasNvidiaGpu())) return absl::OkStatus();

  absl::Status status = GpusAreHidden() ? absl::NotFoundError(kAllHidden) : AddGpus(registry);
  if (status.ok()) return status;
  const bool has_none = absl::IsNotFound(status) || !HasNvidiaGpu();
  if (!has_none) {
    return absl::UnavailableError(
        absl::StrCat("this machine has an NVIDIA GPU that cannot be used: ", status.message(),
                     "; or pass --device cpu"));
  }
  if (is_named) {
    return At(node->origin,
              Invalid("device cuda: ", absl::IsNotFound(status) ? status.message() : kNoGpu,
                      "; use auto or cpu"));
  }
  std::cerr << "Note: " << status.message() << ", so device auto is the CPU\n";
  return absl::OkStatus();
}

absl::Status CheckNcclIsLoaded(const YamlNode& job, const Registry& registry) {
  const YamlNode* cluster = job.Find("cluster");
  const YamlNode* name = cluster != nullptr ? cluster->Find("communicator") : nullptr;
  if (name == nullptr || !name->text.starts_with("nccl") ||
      registry.Find<CommunicatorDef>("nccl").ok())
    return absl::OkStatus();
  return At(
      name->origin,
      Invalid("communicator ", name->text,
              " needs device cuda and the NCCL plugin; pass --set cluster.communicator=auto"));
}

absl::Status LoadChosenDevice(const std::string& kind, Registry& registry) {
  if (kind != kCuda || registry.Find<DeviceDef>(kCuda).ok()) return absl::OkStatus();
  LS_TRY(LoadBundled("cuda.so", registry));
  LoadBundled("nccl.so", registry).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<Inventory> ListDevices(const Registry& registry, const std::string& kind) {
  static auto& known =
      *new std::map<std::string, Inventory>;  // A driver can take seconds to start.
  if (known.contains(kind)) return known.at(kind);
  LS_TRY_ASSIGN(const DeviceDef* def, registry.Find<DeviceDef>(kind));
  if (!def->list) return Inventory();
  const auto list = [&] {
    const absl::StatusOr<Inventory> inventory = def->list();
    const nlohmann::json answer = {{"code", inventory.status().raw_code()},
                                   {"message", inventory.status().message()},
                                   {"inventory", inventory.value_or(Inventory())}};
    return answer.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
  };
  LS_TRY_ASSIGN(const std::string text,
                At("listing the devices of kind " + kind, AskForkedProcess(list, kListTimeout)));
  const nlohmann::json answer = nlohmann::json::parse(text);
  LS_TRY(absl::Status(answer.at("code").get<absl::StatusCode>(),
                      answer.at("message").get<std::string>()));
  return known[kind] = answer.at("inventory").get<Inventory>();
}

}  // namespace lockstep
