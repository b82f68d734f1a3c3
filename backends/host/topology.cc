#include "backends/host/topology.h"

#include <set>

namespace lockstep::host {

absl::StatusOr<Topology> Topology::Find(Rendezvous& rendezvous) {
  LS_TRY_ASSIGN(const auto machines,
                rendezvous.Exchange("machines", rendezvous.location().machine, kSetupTimeout));
  Topology topology;
  std::set<std::string_view> seen;
  for (int rank = 0; rank < rendezvous.size(); ++rank) {
    topology.all.push_back(rank);
    if (machines[rank] == machines[rendezvous.rank()]) topology.local.push_back(rank);
    if (seen.insert(machines[rank]).second) topology.leaders.push_back(rank);
  }
  return topology;
}

}  // namespace lockstep::host
