#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_PEER_PATHS_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_PEER_PATHS_H_

#include "backends/cuda/device/gpu.h"

namespace lockstep::cuda {

// In this collective call, each rank writes into every GPU of this machine that its own GPU can
// reach. It writes with a copy engine and from a kernel, since either may fail alone. Returns the
// data that arrived wrong at this rank.
absl::StatusOr<BadArrivals> TryPeerPaths(Gpu& gpu, Rendezvous& rendezvous);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_PEER_PATHS_H_
