#include "backends/cpu/cpu_backend.h"

#include <cpuid.h>
#include <hwy/timer.h>
#include <oneapi/dnnl/dnnl.h>

#include <array>
#include <cstring>

#include "absl/strings/ascii.h"
#include "backends/cpu/general.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tile_product.h"
#include "core/device/checksum.h"

namespace lockstep::cpu {
namespace {

// Work is done by the time its call returns, so there is never anything to wait for.
class CpuEvent : public Event {
 public:
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

class CpuStream : public Stream {
 public:
  absl::Status Copy(void* target, const void* source, size_t bytes) override {
    if (bytes > 0) std::memcpy(target, source, bytes);
    return absl::OkStatus();
  }
  absl::Status Zero(void* target, size_t bytes) override {
    if (bytes > 0) std::memset(target, 0, bytes);
    return absl::OkStatus();
  }
  absl::Status Checksum(const void* data, size_t bytes, uint64_t* result) override {
    *result = lockstep::Checksum(data, bytes);
    return absl::OkStatus();
  }
  absl::Status Record(Event&) override { return absl::OkStatus(); }
  absl::Status Wait(Event&) override { return absl::OkStatus(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

// Virtual machines give several generations of processor one name, but not one signature.
unsigned ProcessorSignature() {
  std::array<unsigned, 4> registers{};
  __cpuid(1, registers[0], registers[1], registers[2], registers[3]);
  return registers[0];
}

// Names all that chooses the kernels, and so the order of their sums. oneDNN goes by the
// processor's model, and by the instruction sets that its environment variables allow.
std::string DescribeProcessor() {
  std::array<char, 100> model{};
  hwy::platform::GetCpuString(model.data());
  const dnnl_version_t& version = *dnnl_version();
  return absl::StrCat(absl::StripAsciiWhitespace(model.data()), " (CPUID ",
                      absl::Hex(ProcessorSignature()), ", oneDNN ", version.major, ".",
                      version.minor, ".", version.patch, ", instruction set ",
                      absl::Hex(static_cast<unsigned>(dnnl_get_effective_cpu_isa())),
                      dnnl_get_cpu_isa_hints() == dnnl_cpu_isa_no_hints ? "" : " with hints",
                      HasBf16Instructions() ? ", native bf16)" : ", emulated bf16)");
}

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads)
      : info_{.kind = kDeviceKind,
              .name = kDeviceKind,
              .runs_inline = true,
              .threads = threads,
              .processor = DescribeProcessor(),
              .has_host_memory = true} {}

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return AllocatePages(bytes); }
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override { return AllocatePages(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(std::string_view) override {
    return std::make_unique<CpuStream>();
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    return std::make_unique<CpuEvent>();
  }

 private:
  DeviceInfo info_;
};

absl::StatusOr<std::unique_ptr<Device>> Open(const DeviceOptions& options) {
  LS_TRY(CheckThreadsAreGranted(options.threads));
  return std::make_unique<CpuDevice>(options.threads);
}

}  // namespace
}  // namespace lockstep::cpu

namespace lockstep {

void RegisterCpuBackend(Registry& registry) {
  // A value that is computed just before it is read stays in the cache, so this costs about 1%.
  DeviceDef device = {.open = cpu::Open, .spare_bytes_per_flop = 1e-3};
  if (cpu::HasBf16Instructions()) device.precisions.push_back(Precision::kBf16);
  registry.Add(cpu::kDeviceKind, std::move(device));
  cpu::RegisterAttention(registry);
  cpu::RegisterBatchNorm(registry);
  cpu::RegisterCachedAttention(registry);
  cpu::RegisterConvolution(registry);
  cpu::RegisterDropout(registry);
  cpu::RegisterElementwise(registry);
  cpu::RegisterEmbedding(registry);
  cpu::RegisterGeneral(registry);
  cpu::RegisterLayerNorm(registry);
  cpu::RegisterLayout(registry);
  cpu::RegisterLinear(registry);
  cpu::RegisterLosses(registry);
  cpu::RegisterOptimizers(registry);
  cpu::RegisterPooling(registry);
  cpu::RegisterPositions(registry);
  cpu::RegisterRmsNorm(registry);
  cpu::RegisterSums(registry);
}

}  // namespace lockstep
