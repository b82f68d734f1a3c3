#include "ops/ops.h"

#include "ops/family.h"

namespace lockstep {

void RegisterOps(Registry& registry) {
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
  RegisterSums(registry);
}

}  // namespace lockstep
