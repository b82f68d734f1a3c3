#ifndef LOCKSTEP_BACKENDS_HOST_TCP_COMMUNICATOR_H_
#define LOCKSTEP_BACKENDS_HOST_TCP_COMMUNICATOR_H_

#include <memory>

#include "backends/host/algorithm.h"
#include "backends/host/topology.h"
#include "core/collective/communicator.h"

namespace lockstep::host {

// `local` connects the ranks of this machine, for the first and last part of a hierarchical sum. If
// it is null, those parts use TCP too.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectTcp(Rendezvous& rendezvous,
                                                         const Topology& topology,
                                                         Algorithm algorithm,
                                                         std::unique_ptr<Communicator> local,
                                                         LinkTap* tap);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_TCP_COMMUNICATOR_H_
