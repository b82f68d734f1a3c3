// A kernel computes one op on one kind of device.

#ifndef LOCKSTEP_CORE_GRAPH_KERNEL_H_
#define LOCKSTEP_CORE_GRAPH_KERNEL_H_

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/device/device.h"
#include "core/graph/graph.h"
#include "core/tensor/float_ptr.h"

namespace lockstep {

// What a kernel is prepared for. Valid only during KernelDef::prepare.
struct KernelSetup {
  Device& device;
  const Specs& inputs;
  const Specs& outputs;
  const Attrs& attrs;
  const Registry* registry = nullptr;  // For a kernel that is made of the device's other kernels.
};

// Addresses on the device, which may change from run to run. Valid only during Kernel::Run.
struct KernelArgs {
  Stream& stream;
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  void* scratch;
  std::span<const DType> dtypes;  // The inputs', then the outputs'. If empty, nothing is checked.

  // These stop the process if T is a floating type, but not the operand's.
  template <typename T = float>
  const T* in(size_t index) const {
    CheckType<T>(index);
    return static_cast<const T*>(inputs[index]);
  }
  template <typename T = float>
  T* out(size_t index) const {
    CheckType<T>(inputs.size() + index);
    return static_cast<T*>(outputs[index]);
  }

  // These are for an operand that may be float32 or bf16.
  ConstFloatPtr floats_in(size_t index) const {
    return IsBf16(index) ? ConstFloatPtr(in<BFloat16>(index)) : ConstFloatPtr(in(index));
  }
  FloatPtr floats_out(size_t index) const {
    return IsBf16(inputs.size() + index) ? FloatPtr(out<BFloat16>(index)) : FloatPtr(out(index));
  }

 private:
  bool IsBf16(size_t operand) const { return !dtypes.empty() && dtypes[operand] == DType::kBF16; }

  template <typename T>
  void CheckType(size_t operand) const {
    if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, BFloat16>) {
      constexpr DType kRead = sizeof(T) == 8   ? DType::kF64
                              : sizeof(T) == 4 ? DType::kF32
                                               : DType::kBF16;
      if (!dtypes.empty() && dtypes[operand] != kRead) FailToRead(operand, kRead);
    }
  }
  [[noreturn]] void FailToRead(size_t operand, DType as) const;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  // The size of KernelArgs::scratch, which Run may use freely. Its contents are lost between runs.
  virtual size_t scratch_bytes() const { return 0; }

  // If this kernel runs in place of a faster one, says so and why, in sentences for the user. A job
  // reports each distinct sentence once.
  virtual std::vector<std::string> fallbacks() const { return {}; }

  // True if its dropout masks are a library's rather than those of ops/dropout.h. Ranks with other
  // hardware or libraries may then draw other masks, which audits allow for.
  virtual bool draws_own_masks() const { return false; }

  // Queues the op on the stream, to write every element of every output. Allocates nothing.
  virtual absl::Status Run(const KernelArgs& args) = 0;
};

using KernelOrError = absl::StatusOr<std::unique_ptr<Kernel>>;

// The floating types that a kernel takes for the operands that its op's Autocast names.
enum class KernelTypes {
  kFloat32,  // The graph keeps those operands float32, and a product does not round them.
  // Any mix of float32 and bf16, except that a product which is to round gets only bf16 inputs.
  kMixed,
  // The same, but a product rounds the graph's own inputs, such as weights, as it reads them. They
  // then need no bf16 copy.
  kMixedAndRoundsInputs,
};

// The registry's entry for a kernel, under KernelName.
struct KernelDef {
  static constexpr std::string_view kKind = "kernel";

  // Does all the work that depends only on shapes and attributes.
  std::function<KernelOrError(const KernelSetup&)> prepare;
  // True if equal inputs always give equal bits, on one kind of device with one number of threads.
  // Audits then compare its results exactly, and otherwise within rounding.
  bool repeats_bits = false;
  KernelTypes dtypes = KernelTypes::kFloat32;
};

inline std::string KernelName(std::string_view op, std::string_view device_kind) {
  return absl::StrCat(op, "/", device_kind);
}

// Returns the name of a fused op, which applies `first` and then the elementwise op `second` to its
// output 0. A device may register a kernel under this name. That kernel gets the first op's setup,
// with the second op's other inputs appended and with the type of the second op's output. It need
// not round the value between the two. The first op's `may_overwrite` and `flops` apply to it.
// `first` may itself be a fused op. If the first op `adds_in_place` and `second` is the addition,
// output 0 may be the same memory as the last input.
inline std::string FusedOp(std::string_view first, std::string_view second) {
  return absl::StrCat(first, "+", second);
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_KERNEL_H_
