#ifndef LOCKSTEP_CORE_TRAIN_BATCH_RUNNER_H_
#define LOCKSTEP_CORE_TRAIN_BATCH_RUNNER_H_

#include <functional>
#include <map>
#include <memory>

#include "core/data/batch_loader.h"
#include "core/reduce/exchanger.h"
#include "core/reduce/reducer.h"
#include "core/train/batch_programs.h"
#include "core/train/gathered_weights.h"

namespace lockstep {

class Scorer;

struct BatchSums {
  LossTotals totals;
  SumVerdict verdict;
  std::span<const Tally> tallies;  // Only in evaluation. They are valid until the next Run.
};

// For drills. It sees the first bucket of each micro-batch's gradient before any check does.
using GradientTap = std::function<absl::Status(Stream&, Region& gradient)>;

// Takes global batches through the model, in training or in evaluation: this rank's micro-batches
// one by one, and then the sum over all ranks. It changes no lasting state.
class BatchRunner {
 public:
  // A collective call. It prepares a program for each micro-batch size. `overlaps` has no effect
  // if the programs have exchange steps, which need the communicator during the backward pass.
  // `weights` is null unless the job is sharded, and must outlive the runner.
  static absl::StatusOr<std::unique_ptr<BatchRunner>> Create(
      const JobPlan& plan, Mode mode, const RankContext& rank, Stream& stream,
      GatheredWeights* weights, bool overlaps, GradientTap tap = nullptr);

  size_t workspace_bytes() const;
  Strings fallbacks() const;  // Those of all the programs.

  // Starts to load the batches of `steps`, which Run must then take in order.
  absl::Status Prefetch(Range steps);

  // A collective call. The gradient's sums are then in the reducer. Allocates nothing. An
  // evaluation gives the scorer, if the plan has one, this rank's scores and targets.
  absl::StatusOr<BatchSums> Run(int64_t step, Replica& replica, const Buffer& workspace,
                                Scorer* scorer = nullptr);

  Reducer& reducer() { return *reducer_; }
  // Gives the program that overwrites the buckets, or null if this rank needs none of that size.
  Program* FindProgram(int64_t micro_batch_size);

 private:
  BatchRunner(const JobPlan& plan, Mode mode, const RankContext& rank, Stream& stream);
  absl::Status PreparePrograms(const JobPlan& plan);
  absl::Status AllocateScores(const JobPlan& plan);
  absl::StatusOr<Region*> NextMicroBatch();
  absl::Status Score(int64_t samples, Scorer& scorer);

  Mode mode_;
  const Registry& registry_;
  Device& device_;
  Rendezvous& rendezvous_;
  Timeline* timeline_;
  int data_label_;
  Stream& stream_;
  BatchLoader::Source source_;
  std::map<BatchProgram, Program> programs_;
  GradientTap tap_;
  GatheredWeights* weights_ = nullptr;
  bool overlaps_ = false;
  std::vector<Region*> ports_;
  Region totals_;                   // The start of bucket 0, pinned.
  std::span<const Tally> tallies_;  // In `totals_`.
  // A micro-batch's scores on the device, and then its scores and its targets in host memory.
  Region scores_;
  Region host_scores_;
  Region host_targets_;
  int64_t scored_samples_ = 0;  // The most that those hold.
  std::unique_ptr<Exchanger> exchanger_;
  std::unique_ptr<Reducer> reducer_;
  std::unique_ptr<BatchLoader> loader_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_BATCH_RUNNER_H_
