#ifndef LOCKSTEP_LAUNCHER_WORKER_FAULT_INJECTOR_H_
#define LOCKSTEP_LAUNCHER_WORKER_FAULT_INJECTOR_H_

#include <string>
#include <vector>

#include "core/collective/drills.h"
#include "core/device/region.h"
#include "core/plugin/registry.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

// Carries out a worker's drills, also those on its device. Each logs a line when it first takes
// effect.
class FaultInjector : private Drills {
 public:
  FaultInjector(const std::vector<Drill>& drills, const std::string& direct_path);

  using Drills::TapFor;

  // If a drill needs it, replaces the kernels of the ops that have products with ones that it can
  // spoil. The injector must outlive the registry's use.
  void TapProducts(Registry& registry, const std::string& device_kind);

  // Call it before each attempt at a step. A drill may flip a bit of `state`, whose parts count
  // as one array. It may be empty.
  absl::Status BeforeStep(int64_t step, Stream& stream, std::span<const Buffer> state);
  absl::Status OnGradient(Stream& stream, Region& gradient);

 private:
  absl::Status OnProduct(Stream& stream, void* values, const TensorSpec& spec);
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_FAULT_INJECTOR_H_
