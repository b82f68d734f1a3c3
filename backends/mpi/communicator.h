#ifndef LOCKSTEP_BACKENDS_MPI_COMMUNICATOR_H_
#define LOCKSTEP_BACKENDS_MPI_COMMUNICATOR_H_

#include <memory>

#include "core/collective/communicator.h"

namespace lockstep::mpi {

// This is a collective call. It returns UNIMPLEMENTED unless the group is exactly mpirun's
// processes and no MPI call has failed in them. `monitor` connects the same ranks, and detects
// those that die or abort.
absl::StatusOr<std::unique_ptr<Communicator>> Connect(std::unique_ptr<Communicator> monitor,
                                                      Rendezvous& rendezvous, LinkTap* tap);

}  // namespace lockstep::mpi

#endif  // LOCKSTEP_BACKENDS_MPI_COMMUNICATOR_H_
