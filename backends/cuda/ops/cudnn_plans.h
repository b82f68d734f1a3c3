// Finding cuDNN's plan for a kernel, and running it.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_PLANS_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_PLANS_H_

#include <map>
#include <mutex>

#include "backends/cuda/ops/cudnn_library.h"
#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {

// A device's plans. cuDNN takes up to a second to compile one, so equal layers share it. The class
// is thread-safe.
class CudnnPlans {
 public:
  // Opens cuDNN on the first call for a device.
  static absl::StatusOr<CudnnPlans*> Of(CudaDevice& device);

  explicit CudnnPlans(std::unique_ptr<Cudnn> cudnn) : cudnn_(std::move(cudnn)) {}

  // The error is UNIMPLEMENTED, with the reason, if the caller should fall back to our own kernel.
  absl::StatusOr<Cudnn::Plan*> Find(const CudnnProblem& problem);

  void Run(Cudnn::Plan& plan, KernelRun& run, std::span<const void* const> addresses,
           Temporary<char> workspace);

 private:
  std::mutex mutex_;
  std::unique_ptr<Cudnn> cudnn_;
  std::map<CudnnProblem, absl::StatusOr<std::unique_ptr<Cudnn::Plan>>> plans_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_CUDNN_PLANS_H_
