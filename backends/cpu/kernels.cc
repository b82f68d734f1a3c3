#include "backends/cpu/kernels.h"

#include <algorithm>

namespace lockstep::cpu {
namespace {

constexpr int64_t kMinElementsPerThread = 8192;

class RangeKernel : public Kernel {
 public:
  RangeKernel(int threads, Work work, std::function<void(const KernelArgs&, Range)> body,
              std::function<void(const KernelArgs&)> finish)
      : threads_(threads),
        parts_(static_cast<int>(std::min<int64_t>(
            {threads, work.items, work.items * work.elements_per_item / kMinElementsPerThread}))),
        work_(work),
        body_(std::move(body)),
        finish_(std::move(finish)) {}

  size_t scratch_bytes() const override { return work_.scratch_bytes; }

  absl::Status Run(const KernelArgs& args) override {
    if (parts_ <= 1) {
      body_(args, {0, work_.items});
    } else {
      // Always the whole team: OpenMP ends and restarts threads when a team changes size.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
      for (int part = 0; part < parts_; ++part) body_(args, EvenShare(work_.items, parts_, part));
    }
    if (finish_) finish_(args);
    return absl::OkStatus();
  }

 private:
  [[maybe_unused]] int threads_;  // Only the pragma reads it.
  int parts_;
  Work work_;
  std::function<void(const KernelArgs&, Range)> body_;
  std::function<void(const KernelArgs&)> finish_;
};

}  // namespace

void AddKernel(Registry& registry, std::string_view op,
               std::function<KernelOrError(const KernelSetup&)> prepare) {
  registry.Add(KernelName(op, kDeviceKind), KernelDef{std::move(prepare)});
}

std::unique_ptr<Kernel> ParallelKernel(const KernelSetup& setup, Work work,
                                       std::function<void(const KernelArgs&, Range)> body,
                                       std::function<void(const KernelArgs&)> finish) {
  return std::make_unique<RangeKernel>(setup.device.info().threads, work, std::move(body),
                                       std::move(finish));
}

}  // namespace lockstep::cpu
