// Calls to the PMIx server, which is the daemon that mpirun runs on each host.

#ifndef LOCKSTEP_BACKENDS_MPI_PMIX_H_
#define LOCKSTEP_BACKENDS_MPI_PMIX_H_

namespace lockstep::mpi {

// Open MPI aborts a process whose daemon has gone, as it has soon after a signal to mpirun. After
// this call the process gets SIGTERM instead, and its connections to the other ranks still work, so
// it can finish its step and save. MPI must have started.
void OutliveDaemon();
bool HasLostDaemon();

}  // namespace lockstep::mpi

#endif  // LOCKSTEP_BACKENDS_MPI_PMIX_H_
