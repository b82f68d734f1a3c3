#include "backends/cpu/elementwise.h"

#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elementwise.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// This namespace compiles the formulas again for several vectors at once. With a single vector,
// each operation would wait for the previous one.
namespace wide {

constexpr int kVectors = kLanes >= 16 ? 4 : 2;
using Real = Reals<kVectors>;

template <typename Formula>
HWY_INLINE Real Each(const Formula& formula) {
  Real result;
  Unroll<kVectors>([&](int i) HWY_ATTR { result[i] = formula(i); });
  return result;
}

#define LOCKSTEP_EACH(expression) Each([&]([[maybe_unused]] int i) HWY_ATTR { return expression; })
HWY_INLINE Real Splat(float x) { return LOCKSTEP_EACH(hn::Set(kReals, x)); }
HWY_INLINE Real operator+(Real a, Real b) { return LOCKSTEP_EACH(a[i] + b[i]); }
HWY_INLINE Real operator-(Real a, Real b) { return LOCKSTEP_EACH(a[i] - b[i]); }
HWY_INLINE Real operator*(Real a, Real b) { return LOCKSTEP_EACH(a[i] * b[i]); }
HWY_INLINE Real operator/(Real a, Real b) { return LOCKSTEP_EACH(a[i] / b[i]); }
HWY_INLINE Real Abs(Real x) { return LOCKSTEP_EACH(hn::Abs(x[i])); }
HWY_INLINE Real Sqrt(Real x) { return LOCKSTEP_EACH(hn::Sqrt(x[i])); }
HWY_INLINE Real Exp(Real x) { return LOCKSTEP_EACH(HWY_NAMESPACE::Exp(x[i])); }
HWY_INLINE Real Tanh(Real x) { return LOCKSTEP_EACH(HWY_NAMESPACE::Tanh(x[i])); }

template <bool kOrEqual>
struct Less {
  Real a, b;
};
HWY_INLINE Less<false> operator<(Real a, Real b) { return {a, b}; }
HWY_INLINE Less<true> operator<=(Real a, Real b) { return {a, b}; }
template <bool kOrEqual>
HWY_INLINE Real IfThenElse(Less<kOrEqual> is, Real yes, Real no) {
  return LOCKSTEP_EACH(
      hn::IfThenElse(kOrEqual ? is.a[i] <= is.b[i] : is.a[i] < is.b[i], yes[i], no[i]));
}
HWY_INLINE Real Quotient(Real a, Real b) { return a / b; }

#include "ops/elementwise_math.inc"

HWY_INLINE Real Same(Real x) { return x; }
HWY_INLINE Real Sum(Real a, Real b) { return a + b; }
HWY_INLINE Real Product(Real a, Real b) { return a * b; }

template <Real (*kFormula)(Real, Real)>
HWY_NOINLINE HWY_FLATTEN void Run(ConstFloatPtr a, ConstFloatPtr b, FloatPtr c, int64_t count) {
  constexpr int64_t kStep = kVectors * kLanes;
  int64_t at = 0;
  for (; at + kStep <= count; at += kStep) {
    const auto part = [at](int i) { return Lanes<true>{at + i * kLanes, kLanes}; };
    const Real result = kFormula(LOCKSTEP_EACH(part(i).Load(a)), LOCKSTEP_EACH(part(i).Load(b)));
    Unroll<kVectors>([&](int i) HWY_ATTR { part(i).Store(result[i], c); });
  }
  ForEachVector({at, count}, [&](auto lanes) HWY_ATTR {
    lanes.Store(kFormula(LOCKSTEP_EACH(lanes.Load(a)), LOCKSTEP_EACH(lanes.Load(b)))[0], c);
  });
}
#undef LOCKSTEP_EACH

template <Real (*kFormula)(Real)>
HWY_INLINE Real OfFirst(Real x, Real) {
  return kFormula(x);
}

template <Real (*kFormula)(Real)>
constexpr ElementwiseLoop kUnary = {1, Run<OfFirst<kFormula>>};
template <Real (*kFormula)(Real, Real)>
constexpr ElementwiseLoop kBinary = {2, Run<kFormula>};

std::map<std::string, ElementwiseLoop> Loops() {
  return {{"add", kBinary<Sum>},           {"mul", kBinary<Product>},
          {"relu", kUnary<Relu>},          {"relu_grad", kBinary<ReluGrad>},
          {"gelu", kUnary<Gelu>},          {"gelu_grad", kBinary<GeluGrad>},
          {"gelu_tanh", kUnary<GeluTanh>}, {"gelu_tanh_grad", kBinary<GeluTanhGrad>},
          {"silu", kUnary<Silu>},          {"silu_grad", kBinary<SiluGrad>},
          {"tanh", kUnary<Tanh>},          {"tanh_grad", kBinary<TanhGrad>},
          {"sigmoid", kUnary<Sigmoid>},    {"sigmoid_grad", kBinary<SigmoidGrad>}};
}

}  // namespace wide

using wide::Loops;

int64_t CountLanes() { return kLanes; }

void CastLoop(ConstFloatPtr from, FloatPtr to, int64_t count) {
  wide::kUnary<wide::Same>.run(from, from, to, count);
}

void AddLoop(ConstFloatPtr a, ConstFloatPtr b, FloatPtr sum, int64_t count) {
  wide::kBinary<wide::Sum>.run(a, b, sum, count);
}

HWY_FLATTEN void AffineLoop(ConstFloatPtr x, float factor, float offset, FloatPtr y, Range range) {
  ForEachVector(range, [&](auto lanes) HWY_ATTR {
    lanes.Store(hn::MulAdd(lanes.Load(x), Splat(factor), Splat(offset)), y);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(Loops);
HWY_EXPORT(CountLanes);
HWY_EXPORT(CastLoop);
HWY_EXPORT(AddLoop);
HWY_EXPORT(AffineLoop);

KernelOrError PrepareAffine(const KernelSetup& setup) {
  const auto factor = static_cast<float>(setup.attrs.GetFloat("factor"));
  const auto offset = static_cast<float>(setup.attrs.GetFloat("offset"));
  return ParallelKernel(setup, {setup.outputs[0].elements()},
                        [=](const KernelArgs& args, Range own) {
                          HWY_DYNAMIC_DISPATCH(AffineLoop)(args.floats_in(0), factor, offset,
                                                           args.floats_out(0), own);
                        });
}

void AddDoubles(const KernelArgs& args, Range range) {
  const auto* a = args.in<double>(0);
  std::transform(a + range.begin, a + range.end, args.in<double>(1) + range.begin,
                 args.out<double>(0) + range.begin, std::plus<>());
}

// Registers the fused op. The values between the two loops stay in the level 1 cache.
void AddChain(Registry& registry, const std::string& first_op, const std::string& second_op) {
  const auto prepare = [=](const KernelSetup& setup) {
    const std::map<std::string, ElementwiseLoop> loops = ElementwiseLoops();
    const ElementwiseLoop first = loops.at(first_op);
    const ElementwiseLoop second = loops.at(second_op);
    return ParallelKernel(setup, {setup.outputs[0].elements()},
                          [=](const KernelArgs& args, Range own) {
                            constexpr int64_t kRun = 256;
                            alignas(64) std::array<float, kRun> between;
                            const ConstFloatPtr a = args.floats_in(0);
                            const ConstFloatPtr b = args.floats_in(first.operands - 1);
                            const ConstFloatPtr c = args.floats_in(args.inputs.size() - 1);
                            const FloatPtr out = args.floats_out(0);
                            for (int64_t at = own.begin; at < own.end; at += kRun) {
                              const int64_t count = std::min(kRun, own.end - at);
                              first.run(a + at, b + at, between.data(), count);
                              second.run(between.data(), c + at, out + at, count);
                            }
                          });
  };
  AddKernel(registry, FusedOp(first_op, second_op), prepare, KernelTypes::kMixed);
}

}  // namespace

std::map<std::string, ElementwiseLoop> ElementwiseLoops() { return HWY_DYNAMIC_DISPATCH(Loops)(); }

int64_t FloatsInVector() { return HWY_DYNAMIC_DISPATCH(CountLanes)(); }

void CastFloats(ConstFloatPtr from, FloatPtr to, int64_t count) {
  HWY_DYNAMIC_DISPATCH(CastLoop)(from, to, count);
}

void AddFloats(ConstFloatPtr a, ConstFloatPtr b, FloatPtr sum, int64_t count) {
  HWY_DYNAMIC_DISPATCH(AddLoop)(a, b, sum, count);
}

void RegisterElementwise(Registry& registry) {
  for (const auto& entry : ElementwiseLoops()) {
    const auto prepare = [op = entry.first](const KernelSetup& setup) {
      const Work work = {setup.outputs[0].elements()};
      if (setup.outputs[0].dtype == DType::kF64) return ParallelKernel(setup, work, AddDoubles);
      return ParallelKernel(
          setup, work, [loop = ElementwiseLoops().at(op)](const KernelArgs& args, Range own) {
            loop.run(args.floats_in(0) + own.begin, args.floats_in(loop.operands - 1) + own.begin,
                     args.floats_out(0) + own.begin, own.size());
          });
    };
    AddKernel(registry, entry.first, prepare, KernelTypes::kMixed);
  }
  // These make a gated linear unit, such as SwiGLU, and its two gradients.
  for (const std::string activation : {"gelu", "gelu_tanh", "silu"}) {
    AddChain(registry, activation, "mul");
    AddChain(registry, "mul", activation + "_grad");
  }
  AddKernel(registry, "affine", PrepareAffine, KernelTypes::kMixed);
  AddKernel(
      registry, "cast",
      [](const KernelSetup& setup) {
        return ParallelKernel(
            setup, {setup.outputs[0].elements()}, [](const KernelArgs& args, Range own) {
              CastFloats(args.floats_in(0) + own.begin, args.floats_out(0) + own.begin, own.size());
            });
      },
      KernelTypes::kMixed);
}

}  // namespace lockstep::cpu
#endif
