#include "backends/cuda/ops/cudnn_plans.h"

namespace lockstep::cuda {

absl::StatusOr<CudnnPlans*> CudnnPlans::Of(CudaDevice& device) {
  CudaDevice::Libraries& libraries = device.libraries();
  const std::lock_guard lock(libraries.mutex);
  if (libraries.cudnn == nullptr) {
    LS_TRY_ASSIGN(std::unique_ptr<Cudnn> cudnn, Cudnn::Open());
    libraries.cudnn = std::make_shared<CudnnPlans>(std::move(cudnn));
  }
  return libraries.cudnn.get();
}

absl::StatusOr<Cudnn::Plan*> CudnnPlans::Find(const CudnnProblem& problem) {
  const std::lock_guard lock(mutex_);
  auto found = plans_.find(problem);
  if (found == plans_.end()) {
    auto made = cudnn_->MakePlan(problem);
    // Other errors, such as a lack of memory, may pass.
    if (!absl::IsUnimplemented(made.status())) LS_TRY(made.status());
    found = plans_.emplace(problem, std::move(made)).first;
  }
  LS_TRY(found->second.status());
  return found->second->get();
}

void CudnnPlans::Run(Cudnn::Plan& plan, KernelRun& run, std::span<const void* const> addresses,
                     Temporary<char> workspace) {
  run.Try([&] {
    const std::lock_guard lock(mutex_);
    return plan.Run(Native(run.stream), addresses, run.at(workspace));
  });
}

}  // namespace lockstep::cuda
