#include "backends/cuda/ops/kernel.h"

#include "absl/strings/str_split.h"

namespace lockstep::cuda {
namespace {

class CudaKernel : public Kernel {
 public:
  CudaKernel(const CudaDevice& device, size_t scratch_bytes, std::function<void(KernelRun&)> launch)
      : device_(device), scratch_bytes_(scratch_bytes), launch_(std::move(launch)) {}
  ~CudaKernel() override { device_.Select().IgnoreError(); }

  size_t scratch_bytes() const override { return scratch_bytes_; }
  std::vector<std::string> fallbacks() const override {
    return notes_.fallback.empty() ? std::vector<std::string>() : std::vector{notes_.fallback};
  }
  bool draws_own_masks() const override { return notes_.draws_own_masks; }
  void set_notes(KernelNotes notes) { notes_ = std::move(notes); }

  absl::Status Run(const KernelArgs& args) override {
    LS_TRY(device_.Select());
    KernelRun run(args);
    launch_(run);
    return run.status();
  }

 private:
  const CudaDevice& device_;
  size_t scratch_bytes_;
  std::function<void(KernelRun&)> launch_;
  KernelNotes notes_;
};

}  // namespace

void AddKernel(Registry& registry, std::string_view op,
               std::function<KernelOrError(const KernelSetup&)> prepare, Library library) {
  registry.Add(KernelName(op, kDeviceKind),
               KernelDef{[prepare = std::move(prepare)](const KernelSetup& setup) -> KernelOrError {
                           LS_TRY(DeviceOf(setup).Select());
                           return prepare(setup);
                         },
                         /*repeats_bits=*/library != Library::kCudnn, KernelTypes::kMixed});
}

void AddKernels(Registry& registry, const Strings& ops,
                KernelOrError (*prepare)(const KernelSetup&, std::string_view op)) {
  for (const std::string& op : ops)
    AddKernel(registry, op, [=](const KernelSetup& setup) { return prepare(setup, op); });
}

Strings PartsOf(std::string_view op) { return absl::StrSplit(op, absl::ByAnyChar("+&")); }

bool Includes(std::string_view op, std::string_view part) {
  return std::ranges::count(PartsOf(op), part) > 0;
}

absl::StatusOr<int> AttributeOf(const CudaDevice& device, cudaDeviceAttr attribute) {
  int value = 0;
  LS_TRY(device.Do([&] { return cudaDeviceGetAttribute(&value, attribute, device.ordinal()); }));
  return value;
}

std::unique_ptr<Kernel> MakeKernel(const KernelSetup& setup, const Scratch& scratch,
                                   std::function<void(KernelRun&)> launch) {
  return std::make_unique<CudaKernel>(DeviceOf(setup), scratch.bytes(), std::move(launch));
}

KernelOrError WithNotes(KernelOrError kernel, KernelNotes notes) {
  if (kernel.ok()) dynamic_cast<CudaKernel&>(**kernel).set_notes(std::move(notes));
  return kernel;
}

}  // namespace lockstep::cuda
