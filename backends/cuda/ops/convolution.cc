// Filters are stored as in PyTorch, and cuDNN wants them channels-last like the images, so each run
// transposes them or their gradient. cuDNN's engines take three tensors of one type, so a float32
// result of bf16 operands is rounded to bf16 first, as under PyTorch's autocast.

#include "backends/cuda/kernels/layout.h"
#include "backends/cuda/kernels/windows.h"
#include "backends/cuda/ops/cudnn_plans.h"
#include "ops/window.h"

namespace lockstep::cuda {
namespace {

using Role = CudnnConvolution::Role;
using enum CudnnConvolution::Role;

// Each of the three ops computes one role from the other two.
struct Direction {
  std::array<Role, 2> given;
  Role result;
};

constexpr Direction kForward = {{kInput, kFilters}, kOutput};
constexpr Direction kInputGradient = {{kOutput, kFilters}, kInput};
constexpr Direction kFilterGradient = {{kOutput, kInput}, kFilters};

struct Convolution {
  Direction direction;
  ConvolutionShape s;
  bool applies_relu;

  // All three shapes are channels-last.
  Shape ShapeOf(Role role) const {
    if (role == kFilters) return {s.outputs, s.w.rows.kernel, s.w.columns.kernel, s.group_inputs};
    return role == kInput ? InputShape(s.w) : OutputShape(s.w, s.outputs);
  }

  CudnnConvolution Problem(const KernelSetup& setup) const {
    using enum CudnnConvolution::Math;
    const DeviceOptions& options = DeviceOf(setup).options();
    const auto& [images, channels, rows, columns] = s.w;
    CudnnConvolution problem = {.result = direction.result,
                                .math = options.precision == Precision::kTf32 ? kTf32 : kFp32,
                                .deterministic = options.deterministic,
                                .pad_begin = {rows.pad_begin, columns.pad_begin},
                                .pad_end = {rows.pad_end, columns.pad_end},
                                .stride = {rows.stride, columns.stride},
                                .dilation = {rows.dilation, columns.dilation}};
    if (IsBf16(setup.inputs[0])) problem.math = kBf16;
    for (const Role role : {kInput, kFilters, kOutput})
      std::ranges::copy(ShapeOf(role), problem.shapes[role].begin());
    return problem;
  }
};

template <typename T>
KernelOrError WithCudnn(const KernelSetup& setup, const Convolution& c, CudnnPlans* plans,
                        Cudnn::Plan* plan) {
  Scratch scratch;
  const auto workspace = scratch.Add<char>(plan->workspace_bytes());
  std::array<int64_t, 3> counts{};
  // Tensors that cuDNN cannot take as they are get a converted copy. T is the operands' type.
  std::array<std::optional<Temporary<T>>, 3> copies;
  for (const Role role : {kInput, kFilters, kOutput}) {
    counts[role] = NumElements(c.ShapeOf(role));
    const bool changes_type =
        role == c.direction.result && setup.outputs[0].dtype != setup.inputs[0].dtype;
    if (changes_type || (role == kFilters && c.s.taps > 1 && c.s.group_inputs > 1))
      copies[role] = scratch.Add<T>(counts[role]);
  }
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    std::array<const void*, 3> addresses{};
    for (size_t i = 0; i < 2; ++i) {
      const Role role = c.direction.given[i];
      addresses[role] = run.in<T>(i);
      if (!copies[role]) continue;
      addresses[role] = run.at(*copies[role]);
      run.Each(counts[role],
               Transpose{run.in<T>(i), run.at(*copies[role]), c.s.group_inputs, c.s.taps});
    }
    const Role role = c.direction.result;
    const T* result = copies[role] ? run.at(*copies[role]) : run.out<T>(0);
    addresses[role] = result;
    plans->Run(*plan, run, addresses, workspace);
    if (run.in_if_any(2) != nullptr || c.applies_relu) {
      run.Packs(counts[role], c.s.outputs,
                Epilogue{result, run.in_if_any(2), run.floats_out(0), c.s.outputs, c.applies_relu});
    } else if (copies[role]) {
      run.Each(counts[role], Transpose{result, run.floats_out(0), role == kFilters ? c.s.taps : 1,
                                       c.s.group_inputs});
    }
  });
}

KernelOrError WithOwnKernels(const KernelSetup& setup, const Convolution& c) {
  return MakeKernel(setup, {}, [c, count = setup.outputs[0].elements()](KernelRun& run) {
    const Window& w = c.s.w;
    const ConstFloatPtr a = run.floats_in(0);
    const ConstFloatPtr b = run.floats_in(1);
    const FloatPtr out = run.floats_out(0);
    switch (c.direction.result) {
      case kInput:
        return run.Each(count, ConvolveInputGradient{c.s, a, b, out});
      case kFilters:
        return run.Teams(count, w.images * w.rows.output * w.columns.output,
                         ConvolveFilterGradient{c.s, a, b, out});
      case kOutput:
        run.Each(count, Convolve{c.s, a, b, out});
        return run.Packs(count, c.s.outputs,
                         Epilogue{out, run.in_if_any(2), out, c.s.outputs, c.applies_relu});
    }
  });
}

KernelOrError Prepare(const KernelSetup& setup, const Direction& direction, bool applies_relu) {
  const bool is_forward = direction.result == kOutput;
  LS_TRY_ASSIGN(const Window w,
                MakeWindow(is_forward ? setup.inputs[0].shape : setup.attrs.GetInts("input_shape"),
                           setup.attrs));
  const int64_t outputs = (is_forward ? setup.outputs : setup.inputs)[0].shape[3];
  const int64_t groups = setup.attrs.GetInt("groups");
  const Convolution c = {
      direction,
      {w, outputs, w.channels / groups, outputs / groups, w.rows.kernel * w.columns.kernel},
      applies_relu};

  LS_TRY_ASSIGN(CudnnPlans* const plans, CudnnPlans::Of(DeviceOf(setup)));
  const absl::StatusOr<Cudnn::Plan*> plan = plans->Find(c.Problem(setup));
  if (absl::IsUnimplemented(plan.status())) {
    return WithNotes(
        WithOwnKernels(setup, c),
        {.fallback = absl::StrCat(
             "convolution with filters ",
             FormatShape({outputs, c.s.group_inputs, w.rows.kernel, w.columns.kernel}),
             " runs in Lockstep's own, much slower kernel: ", plan.status().message())});
  }
  LS_TRY(plan.status());
  return IsBf16(setup.inputs[0]) ? WithCudnn<BFloat16>(setup, c, plans, *plan)
                                 : WithCudnn<float>(setup, c, plans, *plan);
}

KernelOrError PrepareZeros(const KernelSetup& setup) {
  return MakeKernel(setup, {}, [bytes = setup.outputs[0].bytes()](KernelRun& run) {
    run.Try([&] { return run.stream.Zero(run.outputs[0], bytes); });
  });
}

}  // namespace

void RegisterConvolution(Registry& registry) {
  const auto add = [&](const std::string& op, const Direction& direction,
                       bool applies_relu = false) {
    AddKernel(
        registry, op,
        [=](const KernelSetup& setup) { return Prepare(setup, direction, applies_relu); },
        Library::kCudnn);
  };
  add("conv2d", kForward);
  add(FusedOp("conv2d", "relu"), kForward, /*applies_relu=*/true);
  add("conv2d_grad_input", kInputGradient);
  add("conv2d_grad_filter", kFilterGradient);
  AddKernel(registry, "zeros", PrepareZeros);
}

}  // namespace lockstep::cuda
