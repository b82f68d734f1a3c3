// The recurrent kernels alternate a device's product with its kernel for the cell, so they have no
// code of any one device. A product's operands must be aligned, which a step's slice of a tensor is
// not. The cell therefore leaves the next product's left operand in scratch memory.

#include <algorithm>
#include <optional>

#include "core/base/arithmetic.h"
#include "ops/op_helpers.h"
#include "ops/recurrent.h"

namespace lockstep {
namespace {

// One of the device's kernels, with one output.
class InnerKernel {
 public:
  absl::Status Prepare(const KernelSetup& outer, std::string_view op, const Specs& inputs,
                       const TensorSpec& output, const Attrs& attrs = {}) {
    LS_TRY_ASSIGN(const KernelDef* def,
                  outer.registry->Find<KernelDef>(KernelName(op, outer.device.info().kind)));
    LS_TRY_ASSIGN(kernel_, def->prepare({outer.device, inputs, {output}, attrs, outer.registry}));
    for (const TensorSpec& operand : Join({inputs, {output}})) dtypes_.push_back(operand.dtype);
    return absl::OkStatus();
  }

  const Kernel& kernel() const { return *kernel_; }

  // It uses the start of the outer kernel's scratch memory.
  absl::Status Run(const KernelArgs& outer, std::initializer_list<void*> inputs, void* output) {
    return kernel_->Run({outer.stream, inputs, {&output, 1}, outer.scratch, dtypes_});
  }

 private:
  std::unique_ptr<Kernel> kernel_;
  std::vector<DType> dtypes_;
};

class RecurrentKernel : public Kernel {
 public:
  RecurrentKernel(const KernelSetup& setup, bool is_backward)
      : weight_(setup.inputs[is_backward ? 0 : 1]),
        steps_(setup.inputs[is_backward ? 2 : 0].shape[0]),
        ascends_(setup.attrs.GetBool("reverse") == is_backward),
        step_{*CellOf(setup.attrs), is_backward, setup.outputs[0].shape[1], weight_.shape[1]},
        state_(step_.samples * step_.units),
        gates_(state_ * GatesOf(step_.cell)),
        kept_(state_ * KeptBy(step_.cell)) {}

  absl::Status Prepare(const KernelSetup& setup, PrepareCell prepare_cell) {
    const TensorSpec state = F32({step_.samples, step_.units});
    const TensorSpec gates = F32({step_.samples, weight_.shape[0]});
    const TensorSpec operand = {weight_.dtype, (step_.is_backward ? gates : state).shape};
    Attrs attrs = {{"transpose_a", false}, {"transpose_b", !step_.is_backward}};
    if (setup.attrs.Has(Autocast::kRounds)) attrs.Set(Autocast::kRounds, true);
    if (step_.is_backward) {
      LS_TRY(product_.Prepare(setup, FusedOp("matmul", "add"), {operand, weight_, state}, state,
                              attrs));
    } else {
      LS_TRY(product_.Prepare(setup, "matmul", {operand, weight_, setup.inputs[2]}, gates, attrs));
    }
    size_t inner_bytes = product_.kernel().scratch_bytes();
    if (!step_.is_backward && operand != state) {
      LS_TRY(cast_.emplace().Prepare(setup, "cast", {state}, operand));
      inner_bytes = std::max(inner_bytes, cast_->kernel().scratch_bytes());
    }
    LS_TRY_ASSIGN(cell_, prepare_cell(setup, &step_));
    operand_at_ = AlignUp(inner_bytes);
    product_at_ = operand_at_ + AlignUp(operand.bytes());
    scratch_bytes_ = product_at_ + (step_.is_backward ? 0 : AlignUp(gates.bytes()));
    return absl::OkStatus();
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }
  std::vector<std::string> fallbacks() const override { return product_.kernel().fallbacks(); }

  absl::Status Run(const KernelArgs& args) override {
    void* const operand = static_cast<char*>(args.scratch) + operand_at_;
    step_.operand = weight_.dtype == DType::kBF16 ? FloatPtr(static_cast<BFloat16*>(operand))
                                                  : FloatPtr(static_cast<float*>(operand));
    return step_.is_backward ? RunBackward(args) : RunForward(args);
  }

 private:
  int64_t TimeOf(int64_t step) const { return ascends_ ? step : steps_ - 1 - step; }
  bool has_c() const { return step_.cell == Cell::kLstm; }
  size_t state_bytes() const { return state_ * sizeof(float); }

  absl::Status RunForward(const KernelArgs& args) {
    void* const operand = step_.operand.data();
    void* const product = static_cast<char*>(args.scratch) + product_at_;
    LS_TRY(cast_ ? cast_->Run(args, {args.inputs[3]}, operand)
                 : args.stream.Copy(operand, args.inputs[3], state_bytes()));
    CellStep::Forward& f = step_.forward;
    f = {.product = static_cast<float*>(product),
         .previous_h = args.in(3),
         .previous_c = has_c() ? args.in(4) : nullptr,
         .c = args.out(0) + steps_ * state_};
    for (int64_t step = 0; step < steps_; ++step) {
      const int64_t time = TimeOf(step);
      LS_TRY(product_.Run(args, {operand, args.inputs[1], args.inputs[2]}, product));
      f.gates = args.floats_in(0) + time * gates_;
      f.h = args.out(0) + time * state_;
      f.saved_h = args.out(1) + time * state_;
      f.kept = args.out(2) + time * kept_;
      LS_TRY(cell_->Run({args.stream}));
      f.previous_h = f.h;
      f.previous_c = f.c;
    }
    return absl::OkStatus();
  }

  // The outputs dh0 and dc0 carry the state's gradient from step to step.
  absl::Status RunBackward(const KernelArgs& args) {
    const size_t products = step_.cell == Cell::kGru ? 1 : 0;
    CellStep::Backward& b = step_.backward;
    b = {.dh = args.out(products + 1), .dc = has_c() ? args.out(2) : nullptr};
    LS_TRY(args.stream.Zero(b.dh, state_bytes()));
    if (has_c()) LS_TRY(args.stream.Copy(b.dc, args.in(1) + steps_ * state_, state_bytes()));
    for (int64_t step = 0; step < steps_; ++step) {
      const int64_t time = TimeOf(step);
      b.dy = args.in(1) + time * state_;
      b.kept = args.in(2) + time * kept_;
      b.gates_gradient = args.floats_out(0) + time * gates_;
      b.product_gradient = args.floats_out(products) + time * gates_;
      LS_TRY(cell_->Run({args.stream}));
      LS_TRY(product_.Run(args, {step_.operand.data(), args.inputs[0], b.dh}, b.dh));
    }
    return absl::OkStatus();
  }

  TensorSpec weight_;
  int64_t steps_;
  bool ascends_;  // Whether this kernel goes forward in time.
  CellStep step_;
  // These three count the elements of one step.
  int64_t state_;
  int64_t gates_;
  int64_t kept_;
  InnerKernel product_;
  std::optional<InnerKernel> cast_;  // It rounds h0.
  std::unique_ptr<Kernel> cell_;
  // Offsets into the scratch memory.
  size_t operand_at_ = 0;
  size_t product_at_ = 0;
  size_t scratch_bytes_ = 0;
};

}  // namespace

void AddRecurrentKernels(Registry& registry, std::string_view device_kind, PrepareCell prepare) {
  for (const bool is_backward : {false, true}) {
    const auto prepare_op = [=](const KernelSetup& setup) -> KernelOrError {
      auto kernel = std::make_unique<RecurrentKernel>(setup, is_backward);
      LS_TRY(kernel->Prepare(setup, prepare));
      return kernel;
    };
    registry.Add(KernelName(is_backward ? "recurrent_grad" : "recurrent", device_kind),
                 KernelDef{prepare_op, /*repeats_bits=*/true, KernelTypes::kMixed});
  }
}

}  // namespace lockstep
