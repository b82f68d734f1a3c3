#include "core/plugin/plugin.h"

#include "backends/cuda/device/inventory.h"
#include "backends/cuda/ops/kernel.h"

LOCKSTEP_PLUGIN(registry) {
  using namespace lockstep::cuda;  // NOLINT(google-build-using-namespace)
  using enum lockstep::Precision;
  registry.Add(kDeviceKind,
               lockstep::DeviceDef{1, CudaDevice::Open, ListGpus, {kFp32, kTf32, kBf16}});
  RegisterAttention(registry);
  RegisterBatchNorm(registry);
  RegisterCachedAttention(registry);
  RegisterConvolution(registry);
  RegisterElementwise(registry);
  RegisterEmbedding(registry);
  RegisterGeneral(registry);
  RegisterLayout(registry);
  RegisterLevels(registry);
  RegisterLinear(registry);
  RegisterLosses(registry);
  RegisterOptimizers(registry);
  RegisterPooling(registry);
  RegisterPositions(registry);
  RegisterRowNorms(registry);
  RegisterSums(registry);
  return absl::OkStatus();
}
