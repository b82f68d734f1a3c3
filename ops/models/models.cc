#include "ops/models/models.h"

namespace lockstep {

void RegisterModels(Registry& registry) {
  RegisterGpt2(registry);
  RegisterLlama(registry);
  RegisterResNet(registry);
}

}  // namespace lockstep
