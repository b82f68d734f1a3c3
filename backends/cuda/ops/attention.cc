#include "ops/attention.h"

#include "backends/cuda/ops/cudnn_attention.h"
#include "backends/cuda/ops/tiled_attention.h"

namespace lockstep::cuda {
namespace {

using PrepareAttention = KernelOrError (*)(const KernelSetup&, const Attention&);

auto CudnnOrOwn(PrepareAttention cudnn, PrepareAttention own) {
  return [=](const KernelSetup& setup) {
    const Attention a = DescribeAttention(setup.inputs, setup.attrs);
    KernelOrError fused = cudnn(setup, a);
    if (!absl::IsUnimplemented(fused.status()))
      return WithNotes(std::move(fused), {.draws_own_masks = a.drops});
    return WithNotes(own(setup, a),
                     {.fallback = absl::StrCat("attention runs in Lockstep's own, slower kernel: ",
                                               fused.status().message())});
  };
}

}  // namespace

void RegisterAttention(Registry& registry) {
  AddKernel(registry, "attention", CudnnOrOwn(PrepareCudnnAttention, PrepareTiledAttention),
            Library::kCudnn);
  AddKernel(registry, "attention_grad",
            CudnnOrOwn(PrepareCudnnAttentionGradient, PrepareTiledAttentionGradient),
            Library::kCudnn);
}

}  // namespace lockstep::cuda
