#include <algorithm>
#include <map>
#include <string>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elementwise.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

template <Real (*kFormula)(Real)>
void Unary(const KernelArgs& args, Range range) {
  const float* x = args.in(0);
  float* y = args.out(0);
  ForEachVector(range, [=](auto lanes) HWY_ATTR { lanes.Store(kFormula(lanes.Load(x)), y); });
}

template <Real (*kFormula)(Real, Real)>
void Binary(const KernelArgs& args, Range range) {
  const float* a = args.in(0);
  const float* b = args.in(1);
  float* c = args.out(0);
  ForEachVector(
      range, [=](auto lanes) HWY_ATTR { lanes.Store(kFormula(lanes.Load(a), lanes.Load(b)), c); });
}

HWY_INLINE Real Sum(Real a, Real b) { return a + b; }
HWY_INLINE Real Product(Real a, Real b) { return a * b; }

std::map<std::string, void (*)(const KernelArgs&, Range)> Loops() {
  return {{"add", Binary<Sum>},           {"mul", Binary<Product>},
          {"relu", Unary<Relu>},          {"relu_grad", Binary<ReluGrad>},
          {"gelu", Unary<Gelu>},          {"gelu_grad", Binary<GeluGrad>},
          {"gelu_tanh", Unary<GeluTanh>}, {"gelu_tanh_grad", Binary<GeluTanhGrad>},
          {"silu", Unary<Silu>},          {"silu_grad", Binary<SiluGrad>},
          {"tanh", Unary<Tanh>},          {"tanh_grad", Binary<TanhGrad>},
          {"sigmoid", Unary<Sigmoid>},    {"sigmoid_grad", Binary<SigmoidGrad>}};
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(Loops);

void AddDoubles(const KernelArgs& args, Range range) {
  for (int64_t i = range.begin; i < range.end; ++i) {
    args.out<double>(0)[i] = args.in<double>(0)[i] + args.in<double>(1)[i];
  }
}

}  // namespace

void RegisterElementwise(Registry& registry) {
  for (const auto& entry : HWY_DYNAMIC_DISPATCH(Loops)()) {
    AddKernel(registry, entry.first, [op = entry.first](const KernelSetup& setup) {
      const TensorSpec& output = setup.outputs[0];
      return ParallelKernel(
          setup, {output.elements()},
          output.dtype == DType::kF64 ? AddDoubles : HWY_DYNAMIC_DISPATCH(Loops)().at(op));
    });
  }
}

}  // namespace lockstep::cpu
#endif
