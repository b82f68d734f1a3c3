#include "ops/models/models.h"

namespace lockstep {

void RegisterModels(Registry& registry) {
  RegisterGpt2(registry);
  RegisterDecoders(registry);
  RegisterResNet(registry);
}

}  // namespace lockstep
