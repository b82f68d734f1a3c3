#include "ops/cached_attention.h"

#include "backends/cuda/kernels/cached_attention.h"
#include "backends/cuda/ops/kernel.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareExtendCache(const KernelSetup& setup) {
  const CachedAttention a = DescribeCachedAttention(setup.inputs, setup.attrs);
  return MakeKernel(setup, {}, [=, bytes = setup.inputs[0].bytes()](KernelRun& run) {
    if (run.out(0) != run.in(0))
      run.Try([&] { return run.stream.Copy(run.out(0), run.in(0), bytes); });
    run.Each(a.length * a.kv_heads * a.head_dim,
             ExtendCache{a, run.in<int32_t>(1), run.in(2) + a.k_offset(),
                         run.in(run.inputs.size() - 1) + a.v_offset(), run.out(0)});
  });
}

KernelOrError PrepareCachedAttention(const KernelSetup& setup) {
  constexpr int64_t kEnoughTeams = 1024;
  const CachedAttention a = DescribeCachedAttention(setup.inputs, setup.attrs);
  const int64_t strips = a.kv_heads * DivideRoundingUp(a.queries(), AttendToPages::kStrip);
  const int64_t parts =
      std::min(DivideRoundingUp(kEnoughTeams, strips), a.capacity / CachedAttention::kPage);
  const PartialResults sizes = {nullptr, parts, a.head_dim};
  Scratch scratch;
  const auto results = scratch.Add(a.length * a.heads * parts * sizes.floats_each());
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    PartialResults partial = sizes;
    partial.data = run.at(results);
    run.Teams(strips * parts, AttendToPages::kPage,
              AttendToPages{a, run.in<int32_t>(1), run.in(2), run.in(0), partial});
    run.Each(a.length * a.heads * a.head_dim, MergeParts{partial, run.out(0)});
  });
}

}  // namespace

void RegisterCachedAttention(Registry& registry) {
  AddKernel(registry, "extend_cache", PrepareExtendCache);
  AddKernel(registry, "cached_attention", PrepareCachedAttention);
}

}  // namespace lockstep::cuda
