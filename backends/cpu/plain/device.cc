#include "backends/cpu/plain/device.h"

#include <cstring>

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

class CpuDevice : public Device {
 public:
  CpuDevice(int threads, std::string processor)
      : info_{.kind = kDeviceKind,
              .name = kDeviceKind,
              .runs_inline = true,
              .threads = threads,
              .processor = std::move(processor),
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

}  // namespace

std::unique_ptr<Device> NewDevice(int threads, std::string processor) {
  return std::make_unique<CpuDevice>(threads, std::move(processor));
}

}  // namespace lockstep::cpu
