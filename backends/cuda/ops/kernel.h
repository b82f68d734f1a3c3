// Helpers shared by the host side of the CUDA kernels. Each op file here has the kernels for the
// file of the same name in ops/, which documents their operands.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_KERNEL_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_KERNEL_H_

#include <functional>

#include "backends/cuda/device/device.h"
#include "backends/cuda/kernels/sums.h"
#include "core/base/arithmetic.h"
#include "core/graph/kernel.h"

namespace lockstep::cuda {

void RegisterAttention(Registry& registry);
void RegisterConvolution(Registry& registry);
void RegisterElementwise(Registry& registry);  // This also registers dropout.
void RegisterEmbedding(Registry& registry);
void RegisterLayout(Registry& registry);
void RegisterLevels(Registry& registry);
void RegisterLinear(Registry& registry);
void RegisterLosses(Registry& registry);
void RegisterNormalization(Registry& registry);
void RegisterOptimizers(Registry& registry);
void RegisterPooling(Registry& registry);
void RegisterPositions(Registry& registry);
void RegisterRmsNorm(Registry& registry);
void RegisterSums(Registry& registry);

// Our kernels and cuBLASLt's repeat their bits. Outside reproducible mode, cuDNN's may not.
enum class Library { kOther, kCudnn };
// Every kernel is KernelTypes::kMixed.
void AddKernel(Registry& registry, std::string_view op,
               std::function<KernelOrError(const KernelSetup&)> prepare,
               Library library = Library::kOther);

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

  template <typename Call>
  void Try(Call call) {
    if (status_.ok()) status_ = call();
  }
  template <typename Body>
  void Each(int64_t count, const Body& body) {
    Try([&] { return Check(LaunchEach(Native(stream), count, body), "a kernel's launch"); });
  }
  template <typename Body>
  void Teams(int64_t count, int64_t width, const Body& body) {
    Try([&] {
      return Check(LaunchTeams(Native(stream), count, width, body), "a kernel's launch");
    });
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

// Sums term(i) over each column of a matrix, where i indexes the matrix's elements.
class ColumnSums {
 public:
  ColumnSums(const Shape& matrix, Scratch& scratch)
      : rows_(matrix[0]),
        columns_(matrix[1]),
        count_(DivideRoundingUp(rows_, kRowsPerPart)),
        parts_(scratch.Add(count_ * columns_)) {}

  template <typename Term>
  void Run(KernelRun& run, const Term& term, float* sums, double scale = 1) const {
    run.Each(count_ * columns_, SumColumnParts<Term>{term, rows_, columns_, run.at(parts_)});
    run.Teams(columns_, count_, FinishColumns{run.at(parts_), count_, columns_, scale, sums});
  }

 private:
  int64_t rows_;
  int64_t columns_;
  int64_t count_;
  Temporary<float> parts_;
};

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_KERNEL_H_
