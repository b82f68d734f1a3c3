#include "backends/cpu/cpu_backend.h"

#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"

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
  absl::Status Record(Event&) override { return absl::OkStatus(); }
  absl::Status Wait(Event&) override { return absl::OkStatus(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads)
      : info_{.kind = kDeviceKind, .name = kDeviceKind, .runs_inline = true, .threads = threads} {}

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return AllocatePages(bytes); }
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override { return AllocatePages(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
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
  registry.Add(cpu::kDeviceKind, DeviceDef{.open = cpu::Open});
  cpu::RegisterConvolution(registry);
  cpu::RegisterDropout(registry);
  cpu::RegisterElementwise(registry);
  cpu::RegisterEmbedding(registry);
  cpu::RegisterLayout(registry);
  cpu::RegisterLinear(registry);
  cpu::RegisterLosses(registry);
  cpu::RegisterNormalization(registry);
  cpu::RegisterOptimizers(registry);
  cpu::RegisterPooling(registry);
  cpu::RegisterSums(registry);
}

}  // namespace lockstep
