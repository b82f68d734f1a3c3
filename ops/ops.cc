#include "ops/ops.h"

#include "ops/op_helpers.h"

namespace lockstep {

void RegisterOps(Registry& registry) {
  RegisterAttentionOps(registry);
  RegisterCachedAttentionOps(registry);
  RegisterConvolutionOps(registry);
  RegisterDropoutOps(registry);
  RegisterElementwiseOps(registry);
  RegisterEmbeddingOps(registry);
  RegisterLayoutOps(registry);
  RegisterLinearOps(registry);
  RegisterLossOps(registry);
  RegisterNormalizationOps(registry);
  RegisterOptimizers(registry);
  RegisterPoolingOps(registry);
  RegisterPositionOps(registry);
  RegisterRecurrentOps(registry);
  RegisterRmsNormOps(registry);
  RegisterSumOps(registry);
}

}  // namespace lockstep
