#ifndef LOCKSTEP_BACKENDS_HOST_TOPOLOGY_H_
#define LOCKSTEP_BACKENDS_HOST_TOPOLOGY_H_

#include <vector>

#include "core/collective/rendezvous.h"

namespace lockstep::host {

// Which ranks share a machine. Every list is ascending.
struct Topology {
  // This is a collective call.
  static absl::StatusOr<Topology> Find(Rendezvous& rendezvous);

  bool is_one_machine() const { return leaders.size() == 1; }

  std::vector<int> all;
  std::vector<int> local;    // The ranks on this rank's machine.
  std::vector<int> leaders;  // The first rank of each machine.
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_TOPOLOGY_H_
