#include "ops/dropout.h"

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/dropout.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

void DropFromSample(const float* x, float* y, int64_t count, uint64_t key, double p) {
  const Word threshold = SplatWord(DropoutThreshold(p));
  const Real scale = Splat(DropoutScale(p));
  ForEachVector({0, count}, [&](auto lanes) HWY_ATTR {
    const Word bits = RandomWord(key, hn::Iota(kWords, static_cast<uint32_t>(lanes.at)));
    const auto dropped = hn::RebindMask(kReals, ShiftRight<1>(bits) < threshold);
    lanes.Store(lanes.Load(x) * hn::IfThenZeroElse(dropped, scale), y);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

HWY_EXPORT(DropFromSample);

KernelOrError PrepareDropout(const KernelSetup& setup) {
  const Shape& shape = setup.inputs[0].shape;
  const int64_t count = NumElements(SampleOf(shape));
  const int64_t layer = setup.attrs.GetInt("layer");
  const double p = setup.attrs.GetFloat("p");
  return ParallelKernel(setup, {shape[0], count}, [=](const KernelArgs& args, Range samples) {
    for (int64_t i = samples.begin; i < samples.end; ++i) {
      HWY_DYNAMIC_DISPATCH(DropFromSample)(args.in(0) + i * count, args.out(0) + i * count, count,
                                           DropoutKey(*args.in<DrawPosition>(1), layer, i), p);
    }
  });
}

}  // namespace

void RegisterDropout(Registry& registry) { AddKernel(registry, "dropout", PrepareDropout); }

}  // namespace lockstep::cpu
#endif
