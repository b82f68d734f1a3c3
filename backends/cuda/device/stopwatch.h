#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_STOPWATCH_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_STOPWATCH_H_

#include <vector>

#include "backends/cuda/device/device.h"

namespace lockstep::cuda {

// Implements Stream::Time with events, so that the host keeps running ahead of the GPU.
class Stopwatch {
 public:
  Stopwatch(const CudaDevice& device, cudaStream_t stream) : device_(device), stream_(stream) {}
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch();

  absl::Status Time(absl::FunctionRef<absl::Status()> enqueue, Stream::TimeNote note);

  // If any notes are due, this waits for the stream and calls them. An error drops them.
  absl::Status Deliver();

 private:
  absl::Status Record(size_t index);

  const CudaDevice& device_;
  cudaStream_t stream_;
  std::vector<Stream::TimeNote> notes_;
  std::vector<cudaEvent_t> events_;  // Note i has events 2i and 2i + 1. They are used again.
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_STOPWATCH_H_
