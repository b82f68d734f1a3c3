// Elementwise ops, also for the kernels that are fused or joined with them.

#ifndef LOCKSTEP_BACKENDS_CUDA_OPS_ELEMENTWISE_H_
#define LOCKSTEP_BACKENDS_CUDA_OPS_ELEMENTWISE_H_

#include "backends/cuda/kernels/dropout.h"
#include "backends/cuda/kernels/elementwise.h"
#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {

// The formulas that a kernel's name starts with, if any. They take its first inputs and give its
// output 0.
class Formulas {
 public:
  explicit Formulas(std::string_view op);

  // The number of inputs that give the value, and of outputs that hold it.
  size_t inputs() const { return 1 + takes_b_ + takes_c_; }
  size_t outputs() const { return first_ == Formula::kNone ? 0 : 1; }

  Elementwise Bind(const KernelRun& run) const;
  // Calls use(source), with the Elementwise, or with input 0 as it is stored if there is none.
  template <typename Use>
  void WithSource(const KernelRun& run, Use use) const {
    if (outputs() > 0) return use(Bind(run));
    use(Stored{run.floats_in(0)});
  }

 private:
  Formula first_ = Formula::kNone;
  Formula second_ = Formula::kNone;
  bool takes_b_ = false;
  bool takes_c_ = false;
};

// The mask of a dropout whose output is `output`. Its position is set at each run.
DropoutMask MaskOf(const Attrs& attrs, const TensorSpec& output);

}  // namespace lockstep::cuda

#endif  // LOCKSTEP_BACKENDS_CUDA_OPS_ELEMENTWISE_H_
