#ifndef LOCKSTEP_BACKENDS_CUDA_DEVICE_DEVICE_H_
#define LOCKSTEP_BACKENDS_CUDA_DEVICE_DEVICE_H_

#include <memory>
#include <mutex>

#include "backends/cuda/device/gpu.h"

struct cublasLtContext;  // cuBLASLt's handle points to this.

namespace lockstep::cuda {

class CudnnPlans;

class CudaDevice : public Gpu {
 public:
  // The first kernel that needs a library creates its handle, since each costs time and memory.
  struct Libraries {
    std::mutex mutex;  // Held while a handle is created.
    std::shared_ptr<cublasLtContext> lt;
    std::shared_ptr<CudnnPlans> cudnn;
  };

  static absl::StatusOr<std::unique_ptr<Device>> Open(const DeviceOptions& options);
  ~CudaDevice() override { Select().IgnoreError(); }

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override;
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override;
  Buffer Pin(std::span<char> memory) override;
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(std::string_view purpose) override;
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override;
  bool IsLost() override;

  int ordinal() const override { return ordinal_; }
  absl::Status Select() const final { return Check(cudaSetDevice(ordinal_), label_); }
  absl::StatusOr<BadArrivals> CheckPeerPaths(Rendezvous& rendezvous) override;

  // Selects this GPU and makes a CUDA runtime call. An error names the GPU.
  template <typename Call>
  absl::Status Do(Call call) const {
    LS_TRY(Select());
    return Check(call(), label_);
  }

  const DeviceOptions& options() const { return options_; }
  Libraries& libraries() { return libraries_; }

 private:
  CudaDevice(int ordinal, DeviceInfo info, const DeviceOptions& options)
      : ordinal_(ordinal), info_(std::move(info)), label_(info_.Label()), options_(options) {}

  const int ordinal_;
  const DeviceInfo info_;
  const std::string label_;
  const DeviceOptions options_;
  Libraries libraries_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_DEVICE_DEVICE_H_
