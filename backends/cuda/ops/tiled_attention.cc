#include "backends/cuda/ops/tiled_attention.h"

#include "backends/cuda/kernels/attention.h"

namespace lockstep::cuda {
namespace {

template <typename T>
AttentionInputs<T> InputsOf(const Attention& a, const KernelRun& run) {
  return {a, a.Locate<const T>(run.inputs.data()),
          a.drops ? run.in<DrawPosition>(run.inputs.size() - 1) : nullptr};
}

int64_t CountThreads(const Attention& a, int64_t heads) {
  return CountSlices(a) * a.samples * heads * a.length;
}

template <typename T>
KernelOrError OwnAttention(const KernelSetup& setup, const Attention& a) {
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Each(CountThreads(a, a.heads),
             AttendToKeys<T>{InputsOf<T>(a, run), run.floats_out(0), run.out(1)});
  });
}

template <typename T>
KernelOrError OwnAttentionGradient(const KernelSetup& setup, const Attention& a) {
  const int64_t queries = a.samples * a.heads * a.length;
  Scratch scratch;
  const auto means = scratch.Add(queries);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const AttentionInputs<T> in = InputsOf<T>(a, run);
    const Upstream<T> up = {run.in<T>(a.operands()), run.in(a.operands() + 2), run.at(means)};
    const FloatPtr dq = run.floats_out(0);
    const FloatPtr dk = a.packed ? dq + (in.qkv.k - in.qkv.q) : run.floats_out(1);
    const FloatPtr dv = a.packed ? dq + (in.qkv.v - in.qkv.q) : run.floats_out(2);
    run.Each(queries,
             MeanWeightGradients<T>{in, up.dy, run.in<T>(a.operands() + 1), run.at(means)});
    run.Each(CountThreads(a, a.heads), QueryGradient<T>{in, up, dq});
    run.Each(CountThreads(a, a.kv_heads), KeyValueGradient<T, true>{in, up, dk});
    run.Each(CountThreads(a, a.kv_heads), KeyValueGradient<T, false>{in, up, dv});
  });
}

}  // namespace

KernelOrError PrepareTiledAttention(const KernelSetup& setup, const Attention& a) {
  if (a.windowed() || a.segmented) return Invalid("our kernel has no windows or segments");
  return IsBf16(setup.inputs[0]) ? OwnAttention<BFloat16>(setup, a) : OwnAttention<float>(setup, a);
}

KernelOrError PrepareTiledAttentionGradient(const KernelSetup& setup, const Attention& a) {
  if (a.windowed() || a.segmented) return Invalid("our kernel has no windows or segments");
  return IsBf16(setup.inputs[0]) ? OwnAttentionGradient<BFloat16>(setup, a)
                                 : OwnAttentionGradient<float>(setup, a);
}

}  // namespace lockstep::cuda
