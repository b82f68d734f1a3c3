#ifndef LOCKSTEP_BACKENDS_HOST_SHARED_MEMORY_COMMUNICATOR_H_
#define LOCKSTEP_BACKENDS_HOST_SHARED_MEMORY_COMMUNICATOR_H_

#include <memory>

#include "backends/host/algorithm.h"
#include "core/collective/communicator.h"

namespace lockstep::host {

// Connects `ranks`, which are the ranks of this machine in ascending order, and renumbers them from
// 0. This is a collective call of the whole group.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectSharedMemory(Rendezvous& rendezvous,
                                                                  const std::vector<int>& ranks,
                                                                  Algorithm algorithm,
                                                                  LinkTap* tap);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_SHARED_MEMORY_COMMUNICATOR_H_
