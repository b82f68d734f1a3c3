#include "backends/cuda/kernels/attention.h"

#include "backends/cuda/ops/cudnn_attention.h"
#include "ops/attention.h"

namespace lockstep::cuda {
namespace {

AttentionInputs InputsOf(const Attention& a, const KernelRun& run) {
  return {a, a.Locate<const float>(run.inputs.data()),
          a.drops ? run.in<DrawPosition>(run.inputs.size() - 1) : nullptr};
}

int64_t CountThreads(const Attention& a, int64_t heads) {
  return CountSlices(a) * a.samples * heads * a.length;
}

KernelOrError PrepareAttention(const KernelSetup& setup) {
  const Attention a = DescribeAttention(setup.inputs, setup.attrs);
  LS_TRY_ASSIGN(auto fused, PrepareCudnnAttention(setup, a));
  if (fused) return fused;
  return MakeKernel(setup, {}, [=](KernelRun& run) {
    run.Each(CountThreads(a, a.heads), AttendToKeys{InputsOf(a, run), run.out(0), run.out(1)});
  });
}

KernelOrError PrepareAttentionGradient(const KernelSetup& setup) {
  const Attention a = DescribeAttention(setup.inputs, setup.attrs);
  LS_TRY_ASSIGN(auto fused, PrepareCudnnAttentionGradient(setup, a));
  if (fused) return fused;
  const int64_t queries = a.samples * a.heads * a.length;
  Scratch scratch;
  const auto means = scratch.Add(queries);
  return MakeKernel(setup, scratch, [=](KernelRun& run) {
    const AttentionInputs in = InputsOf(a, run);
    const Upstream up = {run.in(a.operands()), run.in(a.operands() + 2), run.at(means)};
    const Qkv<float> out = a.Locate<float>(run.outputs.data());
    run.Each(queries, MeanWeightGradients{in, up.dy, run.in(a.operands() + 1), run.at(means)});
    run.Each(CountThreads(a, a.heads), QueryGradient{in, up, out.q});
    run.Each(CountThreads(a, a.kv_heads), KeyValueGradient<true>{in, up, out.k});
    run.Each(CountThreads(a, a.kv_heads), KeyValueGradient<false>{in, up, out.v});
  });
}

}  // namespace

void RegisterAttention(Registry& registry) {
  AddKernel(registry, "attention", PrepareAttention, Library::kCudnn);
  AddKernel(registry, "attention_grad", PrepareAttentionGradient, Library::kCudnn);
}

}  // namespace lockstep::cuda
