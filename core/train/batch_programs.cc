#include "core/train/batch_programs.h"

#include "core/graph/accumulation.h"

namespace lockstep {

// An evaluation's bucket is small, so zeroing it costs less than preparing one more program.
BatchProgram BatchProgram::For(Mode mode, const Share& share, int64_t batch_size, int64_t index) {
  return {share.MicroBatch(batch_size, index).size(),
          !share.reproducible && (index > 0 || mode == Mode::kEvaluation)};
}

std::set<BatchProgram> BatchProgramsOf(const Sampler& sampler, Mode mode, const Share& share) {
  std::set<BatchProgram> programs;
  for (const int64_t batch_size : sampler.BatchSizes()) {
    // The micro-batches between the second and the last are like the second.
    const int64_t count = share.CountMicroBatches(batch_size);
    for (const int64_t index : {int64_t{0}, int64_t{1}, count - 1}) {
      if (index >= 0 && index < count)
        programs.insert(BatchProgram::For(mode, share, batch_size, index));
    }
  }
  return programs;
}

absl::StatusOr<Graph> BuildGraph(const JobPlan& plan, Mode mode, int ranks, BatchProgram program) {
  LS_TRY_ASSIGN(Graph graph, plan.BuildGraph(program.size, mode, ranks));
  if (program.adds) graph = Accumulating(std::move(graph), kFirstBucketPort);
  return graph;
}

}  // namespace lockstep
