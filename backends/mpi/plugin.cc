#include "core/plugin/plugin.h"

#include <mpi.h>

#include "backends/mpi/communicator.h"

namespace lockstep::mpi {
namespace {

// Returns text such as "Open MPI v5.0.11".
std::string Version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view all = text.data();
  return std::string(all.substr(0, all.find(',')));
}

absl::Status Register(Registry& registry) {
  LS_TRY_ASSIGN(const CommunicatorDef* tcp, registry.Find<CommunicatorDef>("tcp"));
  const auto connect = [connect_tcp = tcp->connect](
                           Rendezvous& rendezvous, Device& device,
                           LinkTap* tap) -> absl::StatusOr<std::unique_ptr<Communicator>> {
    LS_TRY_ASSIGN(auto monitor, connect_tcp(rendezvous, device, nullptr));
    return Connect(std::move(monitor), rendezvous, tap);
  };
  registry.Add(
      "mpi",
      CommunicatorDef{
          .priority = 30, .connect = connect, .library = Version(), .outlives_peers = false});
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::mpi

LOCKSTEP_PLUGIN(registry) { return lockstep::mpi::Register(registry); }
