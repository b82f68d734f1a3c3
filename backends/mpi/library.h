// The MPI library's state in this process, which starts once and cannot start again.

#ifndef LOCKSTEP_BACKENDS_MPI_LIBRARY_H_
#define LOCKSTEP_BACKENDS_MPI_LIBRARY_H_

#include "core/base/status.h"

namespace lockstep::mpi {

// Returns UNAVAILABLE with MPI's text for `code`, unless that is MPI_SUCCESS.
absl::Status Check(int code, const char* what);

// Starts MPI. Later calls return the first call's result.
absl::Status InitializeOnce();

// An MPI collective cannot be cancelled. Once one has been abandoned, any MPI call might write to
// its buffers. The library is then marked as poisoned, and this process makes no more MPI calls,
// not even MPI_Finalize.
void MarkPoisoned();
bool IsPoisoned();

}  // namespace lockstep::mpi

#endif  // LOCKSTEP_BACKENDS_MPI_LIBRARY_H_
