#ifndef LOCKSTEP_BACKENDS_NCCL_COMMUNICATOR_H_
#define LOCKSTEP_BACKENDS_NCCL_COMMUNICATOR_H_

#include <memory>

#include "backends/cuda/device/gpu.h"

namespace lockstep::nccl {

// Whether LOCKSTEP_NCCL_SHARE_GPU asks for ranks on one GPU to pose as separate machines.
bool SharesGpus();

// This is a collective call. `host` is a communicator of host memory among the same ranks. The
// other arguments are as for CommunicatorDef::connect.
absl::StatusOr<std::unique_ptr<Communicator>> Connect(std::unique_ptr<Communicator> host,
                                                      Rendezvous& rendezvous, cuda::Gpu& gpu,
                                                      LinkTap* tap);

}  // namespace lockstep::nccl

#endif  // LOCKSTEP_BACKENDS_NCCL_COMMUNICATOR_H_
