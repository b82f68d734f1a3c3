// Lists the machine's GPUs. None of these functions creates a CUDA context.

#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_INVENTORY_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_INVENTORY_H_

#include "core/device/device.h"

namespace lockstep::cuda {

// Returns at least 1. The error is NOT_FOUND if the driver works but shows this process no GPU. It
// is UNAVAILABLE, with the reason and the fix, if the driver is absent or unusable.
absl::StatusOr<int> CountGpus();

struct GpuFacts {
  DeviceInfo info;
  uint64_t memory_bytes;
};

// Returns UNAVAILABLE if the GPU is too old for our kernels.
absl::StatusOr<GpuFacts> DescribeGpu(int ordinal);

absl::StatusOr<Inventory> ListGpus();

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_INVENTORY_H_
