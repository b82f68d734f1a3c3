// What other plugins, such as NCCL's, may know of the device "cuda". They need not link to it.

#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_GPU_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_GPU_H_

#include <cuda_runtime_api.h>

#include "core/collective/communicator.h"

namespace lockstep::cuda {

inline constexpr const char* kDeviceKind = "cuda";

// Converts a CUDA error to "<what>: <its text>". It may stem from any earlier work on that GPU.
inline absl::Status Check(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clear the error, or a library would mistake it for its own.
  const std::string message =
      absl::StrCat(what, ": ", cudaGetErrorString(error), " (CUDA error ", error, ")");
  return error == cudaErrorMemoryAllocation ? OutOfDeviceMemory(message)
                                            : absl::InternalError(message);
}

class GpuStream : public Stream {
 public:
  virtual cudaStream_t native() const = 0;
};

inline cudaStream_t Native(Stream& stream) { return static_cast<GpuStream&>(stream).native(); }

class Gpu : public Device {
 public:
  virtual int ordinal() const = 0;  // The GPU's index among the visible GPUs.

  // Makes this GPU current. Each thread must call this before it calls CUDA or one of its
  // libraries.
  virtual absl::Status Select() const = 0;

  // Implements CommunicatorDef::check_paths. It tests peer copies and kernel stores into this GPU.
  virtual absl::StatusOr<BadArrivals> CheckPeerPaths(Rendezvous& rendezvous) = 0;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_GPU_H_
