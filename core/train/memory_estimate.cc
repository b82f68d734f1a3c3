#include "core/train/memory_estimate.h"

#include "core/graph/memory_plan.h"
#include "core/state/saver.h"

namespace lockstep {

MemoryEstimate EstimateMemory(const JobPlan& plan) {
  const StateLayout& layout = plan.layout();
  const size_t batches =
      2 * BatchLoader::kSlots * BatchLayoutOf(plan.model()).Bytes(plan.micro_batch_size());
  return {.weights = layout.weights_bytes(),
          .gradients = layout.trained_bytes() * plan.SumSlots(plan.mode()),
          .optimizer = layout.bytes() - layout.weights_bytes(),
          .activations = PlanMemory(plan.model().graph).workspace_bytes + batches,
          .snapshot = plan.mode() == Mode::kTraining
                          ? Saver::CopiesFor(plan.max_ranks()) * layout.bytes()
                          : 0};
}

}  // namespace lockstep
