#include "backends/cuda/kernels/general.h"

#include "backends/cuda/ops/kernel.h"
#include "ops/general/kernel_plan.h"

namespace lockstep::cuda {

void RegisterGeneral(Registry& registry) {
  for (const auto& [op, planner] : general::KernelPlanners()) {
    AddKernel(registry, op, [planner](const KernelSetup& setup) -> KernelOrError {
      LS_TRY_ASSIGN(const general::KernelPlan plan, planner(setup, /*width=*/1));
      Scratch scratch;
      scratch.Add<char>(static_cast<int64_t>(plan.scratch_bytes));
      return MakeKernel(setup, scratch, [plan](KernelRun& run) {
        for (const general::Pass& pass : plan.passes) {
          const auto launch = [&]<typename Body>(const Body& body) {
            run.Each(pass.walk.items, one_lane::OnWalk<Body>{pass.walk, body});
          };
          if (pass.IsNeeded(run)) std::visit(launch, pass.body(run));
        }
      });
    });
  }
}

}  // namespace lockstep::cuda
