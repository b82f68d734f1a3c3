#include "backends/cpu/cpu_backend.h"

#include <cpuid.h>
#include <hwy/timer.h>
#include <oneapi/dnnl/dnnl.h>

#include <array>

#include "absl/strings/ascii.h"
#include "backends/cpu/general.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/plain/device.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tile_product.h"

namespace lockstep::cpu {
namespace {

// Virtual machines give several generations of processor one name, but not one signature.
unsigned ProcessorSignature() {
  std::array<unsigned, 4> registers{};
  __cpuid(1, registers[0], registers[1], registers[2], registers[3]);
  return registers[0];
}

// Names all that chooses the kernels, and so the order of their sums. oneDNN goes by the
// processor's model, and by the instruction sets that its environment variables allow.
std::string DescribeProcessor() {
  std::array<char, 100> model{};
  hwy::platform::GetCpuString(model.data());
  const dnnl_version_t& version = *dnnl_version();
  return absl::StrCat(absl::StripAsciiWhitespace(model.data()), " (CPUID ",
                      absl::Hex(ProcessorSignature()), ", oneDNN ", version.major, ".",
                      version.minor, ".", version.patch, ", instruction set ",
                      absl::Hex(static_cast<unsigned>(dnnl_get_effective_cpu_isa())),
                      dnnl_get_cpu_isa_hints() == dnnl_cpu_isa_no_hints ? "" : " with hints",
                      HasBf16Instructions() ? ", native bf16)" : ", emulated bf16)");
}

absl::StatusOr<std::unique_ptr<Device>> Open(const DeviceOptions& options) {
  LS_TRY(CheckThreadsAreGranted(options.threads));
  return NewDevice(options.threads, DescribeProcessor());
}

}  // namespace
}  // namespace lockstep::cpu

namespace lockstep {

void RegisterCpuBackend(Registry& registry) {
  // A value that is computed just before it is read stays in the cache, so this costs about 1%.
  DeviceDef device = {.open = cpu::Open, .spare_bytes_per_flop = 1e-3};
  if (cpu::HasBf16Instructions()) device.precisions.push_back(Precision::kBf16);
  registry.Add(cpu::kDeviceKind, std::move(device));
  cpu::RegisterAttention(registry);
  cpu::RegisterBatchNorm(registry);
  cpu::RegisterCachedAttention(registry);
  cpu::RegisterConvolution(registry);
  cpu::RegisterDropout(registry);
  cpu::RegisterElementwise(registry);
  cpu::RegisterEmbedding(registry);
  cpu::RegisterGeneral(registry);
  cpu::RegisterLayerNorm(registry);
  cpu::RegisterLayout(registry);
  cpu::RegisterLinear(registry);
  cpu::RegisterLosses(registry);
  cpu::RegisterOptimizers(registry);
  cpu::RegisterPooling(registry);
  cpu::RegisterPositions(registry);
  cpu::RegisterRmsNorm(registry);
  cpu::RegisterSums(registry);
}

}  // namespace lockstep
