#include "backends/host/host_backend.h"

#include "backends/host/shared_memory_communicator.h"
#include "backends/host/tcp_communicator.h"

namespace lockstep {
namespace {

using host::Algorithm;
using Connected = absl::StatusOr<std::unique_ptr<Communicator>>;

Connected ConnectHost(Rendezvous& rendezvous, const host::Topology& topology, Algorithm algorithm,
                      LinkTap* tap) {
  if (topology.is_one_machine())
    return host::ConnectSharedMemory(rendezvous, topology.all, algorithm, tap);
  std::unique_ptr<Communicator> local;
  if (algorithm == Algorithm::kAuto || algorithm == Algorithm::kHierarchical) {
    LS_TRY_ASSIGN(local,
                  host::ConnectSharedMemory(rendezvous, topology.local, Algorithm::kAuto, tap));
  }
  return host::ConnectTcp(rendezvous, topology, algorithm, std::move(local), tap);
}

CommunicatorDef Define(int priority, bool shares_memory) {
  const auto with = [&](Algorithm algorithm) -> CommunicatorDef::Connect {
    return [=](Rendezvous& rendezvous, Device&, LinkTap* tap) -> Connected {
      LS_TRY_ASSIGN(const host::Topology topology, host::Topology::Find(rendezvous));
      return shares_memory ? ConnectHost(rendezvous, topology, algorithm, tap)
                           : host::ConnectTcp(rendezvous, topology, algorithm, nullptr, tap);
    };
  };
  return {.priority = priority,
          .connect = with(Algorithm::kAuto),
          .algorithms = {{"hierarchical", with(Algorithm::kHierarchical)},
                         {"one_device", with(Algorithm::kOneDevice)},
                         {"ring", with(Algorithm::kRing)}}};
}

}  // namespace

void RegisterHostBackend(Registry& registry) {
  registry.Add("host", Define(20, /*shares_memory=*/true));
  registry.Add("tcp", Define(10, /*shares_memory=*/false));
}

}  // namespace lockstep
