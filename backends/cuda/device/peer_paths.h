#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_PEER_PATHS_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_PEER_PATHS_H_

#include "backends/cuda/device/gpu.h"

namespace lockstep::cuda {

// A collective call. Each rank writes into every GPU of this machine that its own can reach, once
// with a copy engine and once from a kernel, since either may fail alone. Gives what came wrong.
absl::StatusOr<BadArrivals> TryPeerPaths(Gpu& gpu, Rendezvous& rendezvous);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_PEER_PATHS_H_
