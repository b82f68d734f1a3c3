// Which GPUs there are. None of this makes a CUDA context.

#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_INVENTORY_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_INVENTORY_H_

#include "core/device/device.h"

namespace lockstep::cuda {

// At least 1. NOT_FOUND if the driver works but shows this process no GPU; UNAVAILABLE, with the
// reason and the fix, if the driver is absent or unfit.
absl::StatusOr<int> CountGpus();

struct GpuFacts {
  DeviceInfo info;
  uint64_t memory_bytes;
};

// UNAVAILABLE if it is too old for our kernels.
absl::StatusOr<GpuFacts> DescribeGpu(int ordinal);

absl::StatusOr<Inventory> ListGpus();

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_INVENTORY_H_
