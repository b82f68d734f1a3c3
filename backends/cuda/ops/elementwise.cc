#include "backends/cuda/ops/elementwise.h"

#include "backends/cuda/kernels/layout.h"

namespace lockstep::cuda {
namespace {

const std::map<std::string, Formula>& FormulasByOp() {
  using enum Formula;
  static const auto* const formulas =
      new std::map<std::string, Formula>{{"add", kAdd},
                                         {"mul", kMul},
                                         {"relu", kRelu},
                                         {"relu_grad", kReluGrad},
                                         {"gelu", kGelu},
                                         {"gelu_grad", kGeluGrad},
                                         {"gelu_tanh", kGeluTanh},
                                         {"gelu_tanh_grad", kGeluTanhGrad},
                                         {"silu", kSilu},
                                         {"silu_grad", kSiluGrad},
                                         {"tanh", kTanh},
                                         {"tanh_grad", kTanhGrad},
                                         {"sigmoid", kSigmoid},
                                         {"sigmoid_grad", kSigmoidGrad}};
  return *formulas;
}

bool IsBinary(std::string_view op) { return op == "add" || op == "mul" || op.ends_with("_grad"); }

KernelOrError PrepareFormulas(const KernelSetup& setup, std::string_view op) {
  const int64_t count = setup.outputs[0].elements();
  if (setup.outputs[0].dtype == DType::kF64) {
    return MakeKernel(setup, {}, [=](KernelRun& run) {
      run.Each(count, AddDoubles{run.in<double>(0), run.in<double>(1), run.out<double>(0)});
    });
  }
  return MakeKernel(setup, {}, [count, formulas = Formulas(op)](KernelRun& run) {
    run.Packs(count, count, formulas.Bind(run));
  });
}

KernelOrError PrepareCast(const KernelSetup& setup) {
  return MakeKernel(setup, {}, [count = setup.outputs[0].elements()](KernelRun& run) {
    run.Packs(count, count, Cast{run.floats_in(0), run.floats_out(0)});
  });
}

KernelOrError PrepareAffine(const KernelSetup& setup) {
  const auto factor = static_cast<float>(setup.attrs.GetFloat("factor"));
  const auto offset = static_cast<float>(setup.attrs.GetFloat("offset"));
  return MakeKernel(setup, {}, [=, count = setup.outputs[0].elements()](KernelRun& run) {
    run.Packs(count, count, Affine{run.floats_in(0), run.floats_out(0), factor, offset});
  });
}

KernelOrError PrepareDropout(const KernelSetup& setup, std::string_view) {
  const int64_t count = setup.outputs[0].elements();
  return MakeKernel(setup, {},
                    [count, mask = MaskOf(setup.attrs, setup.outputs[0])](KernelRun& run) {
                      run.Packs(count, mask.sample_elements,
                                Dropout{mask.At(run.in<DrawPosition>(1)), run.floats_in(0),
                                        run.floats_in_if_any(2), run.floats_out(0)});
                    });
}

}  // namespace

Formulas::Formulas(std::string_view op) {
  const Strings parts = PartsOf(op);
  if (!FormulasByOp().contains(parts[0])) return;
  first_ = FormulasByOp().at(parts[0]);
  takes_b_ = IsBinary(parts[0]);
  if (parts.size() == 1 || !FormulasByOp().contains(parts[1])) return;
  second_ = FormulasByOp().at(parts[1]);
  takes_c_ = IsBinary(parts[1]);
}

Elementwise Formulas::Bind(const KernelRun& run) const {
  return {first_,
          second_,
          run.floats_in(0),
          takes_b_ ? run.floats_in(1) : ConstFloatPtr(),
          takes_c_ ? run.floats_in(inputs() - 1) : ConstFloatPtr(),
          run.floats_out(0)};
}

DropoutMask MaskOf(const Attrs& attrs, const TensorSpec& output) {
  const double p = attrs.GetFloat("p");
  return {nullptr, NumElements(SampleOf(output.shape)), attrs.GetInt("layer"), DropoutThreshold(p),
          DropoutScale(p)};
}

void RegisterElementwise(Registry& registry) {
  const GpuKernels kernels;
  for (const auto& entry : FormulasByOp()) AddKernels(registry, {entry.first}, PrepareFormulas);
  AddKernels(registry, kernels.elementwise_pairs, PrepareFormulas);
  AddKernel(registry, "affine", PrepareAffine);
  AddKernel(registry, "cast", PrepareCast);
  AddKernels(registry, kernels.dropouts, PrepareDropout);
}

}  // namespace lockstep::cuda
