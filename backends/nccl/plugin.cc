#include "core/plugin/plugin.h"

#include <nccl.h>
#include <unistd.h>

#include "backends/nccl/communicator.h"

namespace lockstep::nccl {
namespace {

// Since NCCL 2.9, a version number such as 22809 means 2.28.9.
std::string Version() {
  int number = 0;
  ncclGetVersion(&number);
  return absl::StrCat("NCCL ", number / 10000, ".", number / 100 % 100, ".", number % 100);
}

absl::Status Register(Registry& registry) {
  LS_TRY_ASSIGN(const CommunicatorDef* host, registry.Find<CommunicatorDef>("host"));
  const auto connect = [connect_host = host->connect](
                           Rendezvous& rendezvous, Device& device,
                           LinkTap* tap) -> absl::StatusOr<std::unique_ptr<Communicator>> {
    LS_TRY_ASSIGN(auto host_communicator, connect_host(rendezvous, device, nullptr));
    return Connect(std::move(host_communicator), rendezvous, static_cast<cuda::Gpu&>(device), tap);
  };
  CommunicatorDef def = {.priority = 1,
                         .connect = connect,
                         .device_kind = cuda::kDeviceKind,
                         .library = Version(),
                         .needs_own_process = true};
  // A user's value would override the non-blocking mode.
  def.environment["NCCL_COMM_BLOCKING"] = "0";
  if (SharesGpus()) {
    def.environment.insert({{"NCCL_HOSTID", absl::StrCat("lockstep-", getpid())},
                            {"NCCL_NET", "Socket"},
                            {"NCCL_SOCKET_IFNAME", "lo"}});
  }

  CommunicatorDef without_p2p = def;
  without_p2p.environment["NCCL_P2P_DISABLE"] = "1";
  registry.Add("nccl_no_p2p", without_p2p);

  def.priority = 2;
  def.check_paths = [](Rendezvous& rendezvous, Device& device) {
    return static_cast<cuda::Gpu&>(device).CheckPeerPaths(rendezvous);
  };
  registry.Add("nccl", def);
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::nccl

LOCKSTEP_PLUGIN(registry) { return lockstep::nccl::Register(registry); }
