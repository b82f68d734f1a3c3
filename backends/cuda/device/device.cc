#include "backends/cuda/device/device.h"

#include <algorithm>

#include "backends/cuda/device/inventory.h"
#include "backends/cuda/device/peer_paths.h"
#include "backends/cuda/device/stopwatch.h"
#include "backends/cuda/kernels/sums.h"
#include "core/base/text.h"

namespace lockstep::cuda {
namespace {

class CudaEvent : public Event {
 public:
  CudaEvent(const CudaDevice& device, cudaEvent_t event) : device_(device), event_(event) {}
  ~CudaEvent() override {
    device_.Do([&] { return cudaEventDestroy(event_); }).IgnoreError();
  }

  absl::Status Synchronize() override {
    return device_.Do([&] { return cudaEventSynchronize(event_); });
  }

  static cudaEvent_t Of(Event& event) { return static_cast<CudaEvent&>(event).event_; }

 private:
  const CudaDevice& device_;
  cudaEvent_t event_;
};

class CudaStream : public GpuStream {
 public:
  CudaStream(CudaDevice& device, cudaStream_t stream)
      : device_(device), stream_(stream), stopwatch_(device, stream) {}
  ~CudaStream() override {
    device_.Do([&] { return cudaStreamDestroy(stream_); }).IgnoreError();
  }

  cudaStream_t native() const override { return stream_; }

  absl::Status Copy(void* target, const void* source, size_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return device_.Do(
        [&] { return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_); });
  }

  absl::Status Zero(void* target, size_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return device_.Do([&] { return cudaMemsetAsync(target, 0, bytes, stream_); });
  }

  // The last kernel stores straight into the pinned memory. The checksum thus bypasses the copy
  // engines, whose work it is meant to check.
  absl::Status Checksum(const void* data, size_t bytes, uint64_t* result) override {
    constexpr int64_t kMostParts = 2048;
    constexpr int64_t kPartWords = 1024;
    if (checksum_parts_.data() == nullptr) {
      LS_TRY_ASSIGN(checksum_parts_, device_.Allocate(kMostParts * sizeof(uint64_t)));
    }
    auto* parts = checksum_parts_.as<uint64_t>();
    const auto size = static_cast<int64_t>(bytes);
    const int64_t count = std::clamp<int64_t>(size / 4 / kPartWords, 1, kMostParts);
    LS_TRY(device_.Do([&] {
      return LaunchTeams(stream_, count, size / 4 / count,
                         ChecksumParts{static_cast<const uint8_t*>(data), size, count, parts});
    }));
    return device_.Do(
        [&] { return LaunchTeams(stream_, 1, count, SumParts<uint64_t>{parts, count, result}); });
  }

  absl::Status Record(Event& event) override {
    return device_.Do([&] { return cudaEventRecord(CudaEvent::Of(event), stream_); });
  }

  absl::Status Wait(Event& event) override {
    return device_.Do([&] { return cudaStreamWaitEvent(stream_, CudaEvent::Of(event), 0); });
  }

  absl::Status Synchronize() override {
    LS_TRY(stopwatch_.Deliver());
    return device_.Do([&] { return cudaStreamSynchronize(stream_); });
  }

  absl::Status Time(absl::FunctionRef<absl::Status()> enqueue, TimeNote note) override {
    return stopwatch_.Time(enqueue, std::move(note));
  }

 private:
  CudaDevice& device_;
  cudaStream_t stream_;
  Stopwatch stopwatch_;
  Buffer checksum_parts_;
};

// The deleter synchronizes the device first. Queued work may still use the memory, and CUDA does
// not guarantee that freeing waits for it.
Buffer Owning(const CudaDevice& device, void* data, size_t bytes, cudaError_t (*release)(void*)) {
  const auto deleter = [&device, release](char* memory) {
    device.Do(cudaDeviceSynchronize).IgnoreError();
    device.Do([&] { return release(memory); }).IgnoreError();
  };
  return {std::shared_ptr<char>(static_cast<char*>(data), deleter), bytes};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> CudaDevice::Open(const DeviceOptions& options) {
  LS_TRY_ASSIGN(const int count, CountGpus());
  const int ordinal = options.local_rank % count;
  LS_TRY_ASSIGN(GpuFacts gpu, DescribeGpu(ordinal));
  gpu.info.threads = options.threads;
  absl::StrAppend(&gpu.info.processor, " in ", PrecisionName(options.precision));
  std::unique_ptr<CudaDevice> device(new CudaDevice(ordinal, std::move(gpu.info), options));
  LS_TRY(device->Select());
  return device;
}

absl::StatusOr<Buffer> CudaDevice::Allocate(size_t bytes) {
  if (bytes == 0) return Buffer();
  void* data = nullptr;
  absl::Status status = Do([&] { return cudaMalloc(&data, bytes); });
  if (status.ok()) return Owning(*this, data, bytes, cudaFree);
  size_t free = 0;
  size_t total = 0;
  if (!absl::IsResourceExhausted(status) || !Do([&] { return cudaMemGetInfo(&free, &total); }).ok())
    return status;
  return OutOfDeviceMemory(absl::StrCat("out of memory on ", label_, ": ", FormatBytes(bytes),
                                        " more are needed, and ", FormatBytes(free), " of ",
                                        FormatBytes(total), " are free"));
}

absl::StatusOr<Buffer> CudaDevice::AllocatePinned(size_t bytes) {
  if (bytes == 0) return Buffer();
  void* data = nullptr;
  absl::Status status = Do([&] { return cudaHostAlloc(&data, bytes, cudaHostAllocMapped); });
  status.ErasePayload(kDeviceMemoryMark);
  LS_TRY(At(absl::StrCat("cannot pin ", FormatBytes(bytes), " of host memory"), status));
  return Owning(*this, data, bytes, cudaFreeHost);
}

// Some systems limit pinned memory. Copies then still work, through the driver's own buffers.
Buffer CudaDevice::Pin(std::span<char> memory) {
  const absl::Status status =
      Do([&] { return cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault); });
  return status.ok() ? Owning(*this, memory.data(), memory.size(), cudaHostUnregister) : Buffer();
}

absl::StatusOr<std::unique_ptr<Stream>> CudaDevice::NewStream(std::string_view) {
  cudaStream_t stream = nullptr;
  LS_TRY(Do([&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); }));
  return std::make_unique<CudaStream>(*this, stream);
}

absl::StatusOr<std::unique_ptr<Event>> CudaDevice::NewEvent() {
  cudaEvent_t event = nullptr;
  LS_TRY(Do([&] { return cudaEventCreateWithFlags(&event, cudaEventDisableTiming); }));
  return std::make_unique<CudaEvent>(*this, event);
}

// After a sticky error, every call fails until the process ends. Failing hardware gives many such
// errors, among them those of a faulty kernel, so none is singled out.
bool CudaDevice::IsLost() {
  size_t free = 0;
  size_t total = 0;
  const absl::Status status = Do([&] { return cudaMemGetInfo(&free, &total); });
  return !status.ok() && !IsOutOfDeviceMemory(status);
}

absl::StatusOr<BadArrivals> CudaDevice::CheckPeerPaths(Rendezvous& rendezvous) {
  return TryPeerPaths(*this, rendezvous);
}

}  // namespace lockstep::cuda
