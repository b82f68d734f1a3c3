#include "lockstep/builtins.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/host/host_backend.h"
#include "ops/general/general.h"
#include "ops/generation/generation.h"
#include "ops/imported/imported.h"
#include "ops/layers/layers.h"
#include "ops/models/models.h"
#include "ops/ops.h"

namespace lockstep {

Registry BuiltinRegistry() {
  Registry registry;
  RegisterOps(registry);
  RegisterGeneralOps(registry);
  RegisterLayers(registry);
  RegisterGraphLowering(registry);
  RegisterModels(registry);
  RegisterGenerationPass(registry);
  RegisterCpuBackend(registry);
  RegisterHostBackend(registry);
  CHECK_OK(registry.status());
  return registry;
}

}  // namespace lockstep
