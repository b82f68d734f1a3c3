// A kernel computes one op on one kind of device.

#ifndef LOCKSTEP_CORE_GRAPH_KERNEL_H_
#define LOCKSTEP_CORE_GRAPH_KERNEL_H_

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/device/device.h"
#include "core/graph/graph.h"

namespace lockstep {

// What a kernel is prepared for. Valid only during KernelDef::prepare.
struct KernelSetup {
  Device& device;
  const Specs& inputs;
  const Specs& outputs;
  const Attrs& attrs;
};

// Addresses on the device, which may change from run to run. Valid only during Kernel::Run.
struct KernelArgs {
  Stream& stream;
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  void* scratch;

  template <typename T = float>
  const T* in(size_t index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <typename T = float>
  T* out(size_t index) const {
    return static_cast<T*>(outputs[index]);
  }
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  // The size of KernelArgs::scratch, which Run may use freely. Its contents are lost between runs.
  virtual size_t scratch_bytes() const { return 0; }

  // Queues the op on the stream, to write every element of every output. Allocates nothing.
  virtual absl::Status Run(const KernelArgs& args) = 0;
};

using KernelOrError = absl::StatusOr<std::unique_ptr<Kernel>>;

// The registry's entry for a kernel, under KernelName.
struct KernelDef {
  static constexpr std::string_view kKind = "kernel";

  // Does all the work that depends only on shapes and attributes.
  std::function<KernelOrError(const KernelSetup&)> prepare;
  // True if equal inputs always give equal bits, on one kind of device with one number of threads.
  // Audits then compare its results exactly, and otherwise within rounding.
  bool repeats_bits = false;
};

inline std::string KernelName(std::string_view op, std::string_view device_kind) {
  return absl::StrCat(op, "/", device_kind);
}

// Returns the name of a fused op, which applies `first` and then the elementwise op `second` to its
// output 0. A device may register a kernel under this name. That kernel gets the first op's setup,
// with the second op's other inputs appended. The first op's `may_overwrite` and `flops` apply to
// it. `first` may itself be a fused op.
inline std::string FusedOp(std::string_view first, std::string_view second) {
  return absl::StrCat(first, "+", second);
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_GRAPH_KERNEL_H_
