#include "core/collective/ladder.h"

#include <algorithm>

#include "core/collective/host_staging.h"

namespace lockstep {
namespace {

bool IsStaged(const CommunicatorDef& def, const Device& device) {
  return def.device_kind.empty() && !device.info().has_host_memory;
}

}  // namespace

std::vector<std::string> CommunicatorLadder(const Registry& registry,
                                            std::string_view device_kind) {
  const auto def = [&](const std::string& name) { return *registry.Find<CommunicatorDef>(name); };
  std::vector<std::string> names = registry.Names<CommunicatorDef>();
  std::erase_if(names, [&](const std::string& name) {
    return !def(name)->device_kind.empty() && def(name)->device_kind != device_kind;
  });
  std::ranges::stable_sort(names, std::greater<>(), [&](const std::string& name) {
    return std::pair(!def(name)->device_kind.empty(), def(name)->priority);
  });
  return names;
}

absl::StatusOr<std::unique_ptr<Communicator>> ConnectCommunicator(const Registry& registry,
                                                                  std::string_view name,
                                                                  Rendezvous& rendezvous,
                                                                  Device& device, LinkTap* tap,
                                                                  const std::string& algorithm) {
  LS_TRY_ASSIGN(const CommunicatorDef* def, registry.Find<CommunicatorDef>(name));
  const auto& connect =
      def->algorithms.contains(algorithm) ? def->algorithms.at(algorithm) : def->connect;
  LS_TRY_ASSIGN(std::unique_ptr<Communicator> communicator, connect(rendezvous, device, tap));
  if (!IsStaged(*def, device)) return communicator;
  return StageThroughHost(std::move(communicator), device);
}

std::string DescribeCommunicator(const Registry& registry, std::string_view name,
                                 const Device& device) {
  const bool is_staged = IsStaged(**registry.Find<CommunicatorDef>(name), device);
  return absl::StrCat(name, is_staged ? " (staged through host memory)" : "");
}

}  // namespace lockstep
