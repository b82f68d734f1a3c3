// What a general op's kernel does, on any device. A back end only has to run bodies on walks.

#ifndef LOCKSTEP_OPS_GENERAL_KERNEL_PLAN_H_
#define LOCKSTEP_OPS_GENERAL_KERNEL_PLAN_H_

#include <functional>
#include <map>

#include "core/graph/kernel.h"
#include "ops/general/bodies.h"

namespace lockstep::general {

// A body on each item of a walk. The items are independent.
struct Pass {
  Walk walk;
  std::function<Body(const KernelArgs&)> body;
  int64_t terms = 1;  // About how many elements each lane reads.
  bool is_needless_in_place = false;

  // Returns whether this run of the kernel needs the pass.
  bool IsNeeded(const KernelArgs& args) const {
    return !is_needless_in_place || args.inputs.back() != args.outputs.front();
  }
};

struct KernelPlan {
  std::vector<Pass> passes;  // Each reads what the earlier ones wrote.
  size_t scratch_bytes = 0;
};

// `width` is that of the back end's runs. It divides kWidestRun.
using KernelPlanner = absl::StatusOr<KernelPlan> (*)(const KernelSetup& setup, int64_t width);
inline constexpr int64_t kWidestRun = 32;

// Returns the planner of each kernel, by its op. All of them take any mix of float32 and bf16.
std::map<std::string, KernelPlanner> KernelPlanners();

}  // namespace lockstep::general

#endif  // LOCKSTEP_OPS_GENERAL_KERNEL_PLAN_H_
