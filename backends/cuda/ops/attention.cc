#include "ops/attention.h"

#include "backends/cuda/ops/cudnn_attention.h"
#include "backends/cuda/ops/tiled_attention.h"

namespace lockstep::cuda {
namespace {

KernelOrError PrepareAttention(const KernelSetup& setup) {
  const Attention a = DescribeAttention(setup.inputs, setup.attrs);
  if (!IsBf16(setup.inputs[0])) return PrepareTiledAttention(setup, a);
  LS_TRY_ASSIGN(auto fused, PrepareCudnnAttention(setup, a));
  if (fused) return fused;
  return PrepareTiledAttention(setup, a);
}

KernelOrError PrepareAttentionGradient(const KernelSetup& setup) {
  const Attention a = DescribeAttention(setup.inputs, setup.attrs);
  if (!IsBf16(setup.inputs[0])) return PrepareTiledAttentionGradient(setup, a);
  LS_TRY_ASSIGN(auto fused, PrepareCudnnAttentionGradient(setup, a));
  if (fused) return fused;
  return PrepareTiledAttentionGradient(setup, a);
}

}  // namespace

void RegisterAttention(Registry& registry) {
  AddKernel(registry, "attention", PrepareAttention, Library::kCudnn);
  AddKernel(registry, "attention_grad", PrepareAttentionGradient, Library::kCudnn);
}

}  // namespace lockstep::cuda
