// Helpers shared by the host side of the CUDA kernels. The files in ops/ document the ops'
// operands.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_KERNEL_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_KERNEL_H_

#include <functional>

#include "backends/cuda/device/device.h"
#include "backends/cuda/kernels/sums.h"
#include "core/base/arithmetic.h"
#include "core/graph/kernel.h"
#include "ops/gpu_kernels.h"

namespace lockstep::cuda {

void RegisterAttention(Registry& registry);
void RegisterBatchNorm(Registry& registry);
void RegisterCachedAttention(Registry& registry);
void RegisterConvolution(Registry& registry);
void RegisterElementwise(Registry& registry);  // This also registers dropout.
void RegisterEmbedding(Registry& registry);
void RegisterGeneral(Registry& registry);
void RegisterLayout(Registry& registry);
void RegisterLevels(Registry& registry);
void RegisterLinear(Registry& registry);
void RegisterLosses(Registry& registry);
void RegisterOptimizers(Registry& registry);
void RegisterPooling(Registry& registry);
void RegisterPositions(Registry& registry);
void RegisterRowNorms(Registry& registry);
void RegisterSums(Registry& registry);

// Our kernels and cuBLASLt's repeat their bits. Outside reproducible mode, cuDNN's may not.
enum class Library { kOther, kCudnn };
// Every kernel is KernelTypes::kMixed.
void AddKernel(Registry& registry, std::string_view op,
               std::function<KernelOrError(const KernelSetup&)> prepare,
               Library library = Library::kOther);

// Adds a kernel for each of these ops, which may be fused or joined.
void AddKernels(Registry& registry, const Strings& ops,
                KernelOrError (*prepare)(const KernelSetup&, std::string_view op));

// Returns the plain ops that a fused or joined op is made of.
Strings PartsOf(std::string_view op);
bool Includes(std::string_view op, std::string_view part);

absl::StatusOr<int> AttributeOf(const CudaDevice& device, cudaDeviceAttr attribute);

inline CudaDevice& DeviceOf(const KernelSetup& setup) {
  return static_cast<CudaDevice&>(setup.device);
}

inline bool IsBf16(const TensorSpec& spec) { return spec.dtype == DType::kBF16; }

// An array in a kernel's scratch memory.
template <typename T>
struct Temporary {
  size_t offset = 0;
};

class Scratch {
 public:
  template <typename T = float>
  Temporary<T> Add(int64_t count) {
    return {std::exchange(bytes_, bytes_ + AlignUp(count * sizeof(T)))};
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// One run of a kernel. After an error nothing more is queued, and the run ends with that error.
class KernelRun : public KernelArgs {
 public:
  explicit KernelRun(const KernelArgs& args) : KernelArgs(args) {}

  template <typename T>
  T* at(Temporary<T> temporary) const {
    return reinterpret_cast<T*>(static_cast<char*>(scratch) + temporary.offset);
  }
  // These return null for an index past the last input or output.
  const float* in_if_any(size_t index) const { return index < inputs.size() ? in(index) : nullptr; }
  float* out_if_any(size_t index) const { return index < outputs.size() ? out(index) : nullptr; }
  ConstFloatPtr floats_in_if_any(size_t index) const {
    return index < inputs.size() ? floats_in(index) : ConstFloatPtr();
  }

  template <typename Call>
  void Try(Call call) {
    if (status_.ok()) status_ = call();
  }
  // Calls launch(stream, arguments...), which queues one of our kernels.
  template <typename Function, typename... Arguments>
  void Launch(Function launch, const Arguments&... arguments) {
    Try([&] { return Check(launch(Native(stream), arguments...), "a kernel's launch"); });
  }
  // These are the launches of kernels/launch.h.
  template <typename Body>
  void Each(int64_t count, const Body& body) {
    Launch(LaunchEach<Body>, count, body);
  }
  template <typename Body>
  void Teams(int64_t count, int64_t width, const Body& body) {
    Launch(LaunchTeams<Body>, count, width, body);
  }
  template <typename Body>
  void Packs(int64_t count, int64_t run, const Body& body) {
    Launch(LaunchPacks<Body>, count, run, body);
  }
  template <typename Body>
  void PackTeams(int64_t count, int64_t run, const Body& body) {
    Launch(LaunchPackTeams<Body>, count, run, body);
  }
  template <typename Body>
  void Strips(const Tiling& tiling, const Body& body) {
    Launch(LaunchStrips<Body>, tiling, body);
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

std::unique_ptr<Kernel> MakeKernel(const KernelSetup& setup, const Scratch& scratch,
                                   std::function<void(KernelRun&)> launch);

// What Kernel::fallbacks and Kernel::draws_own_masks are to say.
struct KernelNotes {
  std::string fallback;
  bool draws_own_masks = false;
};
// `kernel` must come from MakeKernel, or be an error.
KernelOrError WithNotes(KernelOrError kernel, KernelNotes notes);

inline Tiling TilingOf(const TensorSpec& matrix) {
  return Tiling::Of(matrix.shape[0], matrix.shape[1]);
}

// The second half of up to three kinds of sums over a matrix's rows. Another kernel writes the
// parts, as [count, kinds, columns].
class ColumnSums {
 public:
  ColumnSums(int64_t count, size_t kinds, int64_t columns, Scratch& scratch)
      : tiling_(Tiling::Whole(count, static_cast<int64_t>(kinds) * columns)),
        columns_(columns),
        parts_(scratch.Add(count * tiling_.columns)) {}

  float* parts(const KernelRun& run, size_t kind = 0) const {
    return run.at(parts_) + kind * columns_;
  }
  int64_t part_size() const { return tiling_.columns; }

  // Columns from `kept` on are padding, and have no sums.
  void Finish(KernelRun& run, const std::array<float*, 3>& sums, int64_t kept = INT64_MAX) const {
    run.Strips(tiling_, FinishColumns{parts(run), columns_, kept, sums});
  }

 private:
  Tiling tiling_;
  int64_t columns_;
  Temporary<float> parts_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_KERNEL_H_
