#include "launcher/preflight/planned_gpu.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/graph/kernel.h"
#include "ops/chunked_head.h"
#include "ops/gpu_kernels.h"

namespace lockstep {
namespace {

constexpr int kGpusInMachine = 8;
constexpr size_t kLibraryWorkspaceBytes = 32 << 20;

absl::Status OnlyPlanned() { return absl::UnimplementedError("this GPU is only planned"); }

class PlannedGpu : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Buffer> Allocate(size_t) override { return OnlyPlanned(); }
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override { return AllocatePages(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(std::string_view) override {
    return OnlyPlanned();
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override { return OnlyPlanned(); }

 private:
  DeviceInfo info_ = {.kind = kPlannedGpu, .name = kPlannedGpu};
};

// Its scratch memory is an allowance. cuBLASLt keeps to a fixed workspace, and cuDNN may also take
// a float32 copy of an operand.
class PlannedKernel : public Kernel {
 public:
  PlannedKernel(std::string_view op, const KernelSetup& setup) {
    const bool is_cudnn = op.starts_with("conv2d") || op.starts_with("attention");
    const bool is_cublas =
        op.starts_with("matmul") || op == "batched_matmul" || op.starts_with("recurrent");
    if (is_cudnn || is_cublas) scratch_bytes_ = kLibraryWorkspaceBytes;
    if (is_cudnn) scratch_bytes_ += setup.inputs.front().elements() * sizeof(float);
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }
  absl::Status Run(const KernelArgs&) override { return OnlyPlanned(); }

 private:
  size_t scratch_bytes_ = 0;
};

// CUDA has every op that the CPU has, but other fused ones.
std::set<std::string> OpsOfCuda(const Registry& registry) {
  const Strings fused = GpuKernels().All();
  std::set<std::string> ops(fused.begin(), fused.end());
  for (const std::string& name : registry.Names<KernelDef>()) {
    std::string_view op = name;
    if (absl::ConsumeSuffix(&op, KernelName("", "cpu")) && !absl::StrContains(op, '+') &&
        op != kChunkedHeadOp) {
      ops.emplace(op);
    }
  }
  return ops;
}

}  // namespace

std::optional<uint64_t> ParseDeviceMemory(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(text);
  std::string_view number = lower;
  if (!absl::ConsumeSuffix(&number, "ib")) absl::ConsumeSuffix(&number, "b");
  for (const auto& [letter, unit] : {std::pair{"m", 0x1p20}, {"g", 0x1p30}, {"t", 0x1p40}}) {
    double count = 0;
    if (!number.ends_with(letter) || !absl::SimpleAtod(absl::StripSuffix(number, letter), &count))
      continue;
    const double bytes = count * unit;
    if (bytes > MemoryRoom::kDriverBytes && bytes < 0x1p60) return static_cast<uint64_t>(bytes);
  }
  return std::nullopt;
}

absl::Status AddPlannedGpu(Registry& registry, uint64_t memory_bytes) {
  registry.Add(
      kPlannedGpu,
      DeviceDef{
          .open = [](const DeviceOptions&) { return std::make_unique<PlannedGpu>(); },
          .list = [=] { return Inventory{.devices = {"a GPU"}, .memory_bytes = {memory_bytes}}; },
          .precisions = {Precision::kFp32, Precision::kTf32, Precision::kBf16}});
  for (const std::string& op : OpsOfCuda(registry)) {
    const auto prepare = [op](const KernelSetup& setup) {
      return std::make_unique<PlannedKernel>(op, setup);
    };
    registry.Add(KernelName(op, kPlannedGpu),
                 KernelDef{.prepare = prepare, .dtypes = KernelTypes::kMixed});
  }
  RegisterChunkedHead(registry, kPlannedGpu, kGpuHeadChunks);
  return registry.status();
}

MemoryRoom RoomOnPlannedGpus(const Inventory& inventory, int ranks) {
  const int local = std::min(ranks, kGpusInMachine);
  return {local, UINT64_MAX,
          std::vector(local, inventory.memory_bytes.front() - MemoryRoom::kDriverBytes)};
}

}  // namespace lockstep
