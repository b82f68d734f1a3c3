#include "ops/ops.h"

#include "ops/family.h"
#include "ops/models/models.h"

namespace lockstep {

void RegisterOps(Registry& registry) {
  RegisterAttention(registry);
  RegisterConvolution(registry);
  RegisterDropout(registry);
  RegisterElementwise(registry);
  RegisterEmbedding(registry);
  RegisterLayout(registry);
  RegisterLinear(registry);
  RegisterLosses(registry);
  RegisterNormalization(registry);
  RegisterOptimizers(registry);
  RegisterPooling(registry);
  RegisterPositions(registry);
  RegisterRmsNorm(registry);
  RegisterSums(registry);

  registry.Add("repeat", LayerDef{.params = {Required("count", ParamType::kInt, kSize)},
                                  .repeats_layers = true});
  RegisterGpt2(registry);
  RegisterLlama(registry);
  RegisterResNet(registry);
}

}  // namespace lockstep
