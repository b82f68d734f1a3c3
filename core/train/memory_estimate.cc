#include "core/train/memory_estimate.h"

#include <algorithm>

#include "core/graph/memory_plan.h"
#include "core/state/saver.h"

namespace lockstep {
namespace {

// A run's evaluations share the workspace with its steps. They need more of it only if they take
// more samples at once, which a layer that mixes samples in evaluation may ask for.
size_t EstimateActivations(const JobPlan& plan) {
  int64_t samples = plan.micro_batch_size();
  size_t workspace = PlanMemory(plan.model().graph).workspace_bytes;
  const int64_t evaluated = plan.split(Mode::kEvaluation).MicroBatchSize(plan.ranks());
  if (plan.data(Mode::kEvaluation) != nullptr && evaluated > samples) {
    samples = evaluated;
    // The ranks report a graph that cannot be built.
    if (const auto graph = plan.BuildGraph(evaluated, Mode::kEvaluation, plan.ranks()); graph.ok())
      workspace = std::max(workspace, PlanMemory(*graph).workspace_bytes);
  }
  // Each slot is on the host and on the device, and an audit has one of its own.
  return workspace + 2 * (BatchLoader::kSlots + 1) * BatchLayoutOf(plan.model()).Bytes(samples);
}

}  // namespace

MemoryEstimate EstimateMemory(const JobPlan& plan) {
  const StateLayout& layout = plan.layout();
  return {.weights = layout.weights_bytes(),
          .gradients = layout.trained_bytes() * plan.SumSlots(plan.mode()),
          .optimizer = layout.bytes() - layout.weights_bytes(),
          .activations = EstimateActivations(plan),
          .snapshot = plan.mode() == Mode::kTraining
                          ? Saver::CopiesFor(plan.max_ranks()) * layout.bytes()
                          : 0};
}

}  // namespace lockstep
