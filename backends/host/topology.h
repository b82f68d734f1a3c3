#ifndef LOCKSTEP_BACKENDS_HOST_TOPOLOGY_H_
#define LOCKSTEP_BACKENDS_HOST_TOPOLOGY_H_

#include <vector>

#include "core/collective/rendezvous.h"

namespace lockstep::host {

// Which ranks share a machine. Every list is rising.
struct Topology {
  // A collective call.
  static absl::StatusOr<Topology> Find(Rendezvous& rendezvous);

  bool is_one_machine() const { return leaders.size() == 1; }

  std::vector<int> all;
  std::vector<int> local;    // Those of this rank's machine.
  std::vector<int> leaders;  // The first of each machine.
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_TOPOLOGY_H_
