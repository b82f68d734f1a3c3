#ifndef LOCKSTEP_CORE_COLLECTIVE_HOST_STAGING_H_
#define LOCKSTEP_CORE_COLLECTIVE_HOST_STAGING_H_

#include <memory>

#include "core/collective/communicator.h"

namespace lockstep {

// Adapts a communicator of host memory to device memory. Data passes through pinned buffers in
// chunks, so that downloads, the exchange between hosts and uploads overlap. Each copy is compared
// with a checksum that the device computes, and a difference is DATA_LOSS.
absl::StatusOr<std::unique_ptr<Communicator>> StageThroughHost(std::unique_ptr<Communicator> host,
                                                               Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_HOST_STAGING_H_
