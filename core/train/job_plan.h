// All that follows from a job and a rank count before any device is touched.

#ifndef LOCKSTEP_CORE_TRAIN_JOB_PLAN_H_
#define LOCKSTEP_CORE_TRAIN_JOB_PLAN_H_

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "core/state/replica.h"
#include "core/state/stored_weights.h"
#include "core/train/batch_split.h"
#include "core/train/commit.h"

namespace lockstep {

struct PlanOptions {
  int ranks = 1;
  Mode mode = Mode::kTraining;  // kEvaluation needs neither training data nor an optimizer.
  size_t bucket_bytes = 4 << 20;
  // The fewest ranks that the job may go on with. Each rank reserves what it would need then, so
  // that going on with fewer cannot run out of memory. Default: `ranks`.
  std::optional<int> min_ranks;
  std::optional<int> max_ranks;  // The most ranks, if machines may join. Default: `ranks`.
  std::string device_kind;       // See StateLayout.
  int fewest_shards = 1;         // See ShardedState::Agree.
};

// A job's data, model, state layout and steps. It is the same on every rank, and thread-safe. Every
// error here is the user's to fix.
class JobPlan {
 public:
  // Checks everything but the values in the files. The registry must outlive the plan.
  static absl::StatusOr<std::unique_ptr<JobPlan>> Create(const Registry& registry, Job job,
                                                         PlanOptions options, InputFiles& files);

  // Reads all the data and the weights. Once per machine is enough, but it must come before
  // training: kernels rely on ids and labels being in range.
  absl::Status CheckValues() const;
  // Reads all the data, and gives its hashes by the job file's keys, such as "data.train.inputs".
  std::map<std::string, std::string> FingerprintData() const { return data_.Fingerprints(); }

  const Job& job() const { return job_; }
  Mode mode() const { return options_.mode; }
  // At the start; a later group may have another number.
  int ranks() const { return options_.ranks; }
  int max_ranks() const { return options_.max_ranks.value_or(ranks()); }
  int fewest_shards() const { return options_.fewest_shards; }
  int64_t micro_batch_size() const { return split(mode()).MicroBatchSize(ranks()); }
  int64_t total_steps() const { return total_steps_; }
  int64_t schedule_steps() const { return job_.schedule.total_steps.value_or(total_steps_); }
  const BatchSplit& split(Mode mode) const { return splits_.at(mode); }
  // How many partial sums of each bucket a rank may have to hold at once; see SumPlan.
  int SumSlots(Mode mode) const;

  const JobData& data() const { return data_; }
  // Gives null if the job has no such data.
  const Dataset* data(Mode mode) const;
  // An evaluation is one step whose batch is the whole data set.
  Sampler sampler(Mode mode) const;
  bool EvaluatesAfter(int64_t step) const;
  // The same, but without the one that follows the last step only because it is the last.
  bool HasPeriodicEvaluationAfter(int64_t step) const;
  // Whether a run has made its last step, or early stopping has run out of patience.
  bool EndsAt(const RunPosition& position) const;

  // The model as built for a full micro-batch.
  const Model& model() const { return *model_; }
  const StateLayout& layout() const { return *layout_; }
  // The layout that the job has or would have with train.shard.
  StateLayout ShardedLayout() const;
  const CommitGraph& commit() const { return *commit_; }

  absl::StatusOr<Graph> BuildGraph(int64_t micro_batch_size, Mode mode, int ranks) const;

  FrozenWeights& frozen() const { return *frozen_; }
  // The state before step 1: the first weights, and zeros for the optimizer. The job must start
  // there.
  StoredState InitialState() const;
  // For Replica::Synchronize: the initial state on rank 0, and nothing on the others.
  absl::StatusOr<std::optional<StoredState>> InitialStateOn(int rank) const;
  // Reads all the first weights, and gives their hash.
  absl::StatusOr<std::string> FingerprintWeights() const;
  // What a file that holds only a state's weights must say of the rest of the model.
  Metadata LabelOfTrainedWeights() const;
  // Gives a sealed file with all the model's tensors: those of a state, and the frozen ones.
  absl::StatusOr<WeightsFile> WholeWeights(TensorSources state, Metadata metadata = {}) const;

  // Refuses a job that would end before the place from which it is resumed.
  absl::Status CheckEndsAfterStart() const;

 private:
  JobPlan(const Registry& registry, Job job, PlanOptions options)
      : registry_(registry), job_(std::move(job)), options_(std::move(options)) {}
  absl::StatusOr<Model> Build(int64_t micro_batch_size, Mode mode, int ranks) const;
  absl::Status OpenFiles(InputFiles& files);
  absl::Status PlanBatches();
  absl::Status PlanLossAndBatches(InputFiles& files);
  absl::Status PlanModel();
  absl::Status PlanTraining();
  absl::Status OpenWeights(InputFiles& files);
  absl::Status CheckLoneSamples();
  absl::Status CheckSchedule() const;

  const Registry& registry_;
  const Job job_;
  const PlanOptions options_;
  JobData data_;
  Component loss_;  // The job's, with all that it takes from the data.
  std::optional<StoredWeights> stored_weights_;
  std::map<Mode, BatchSplit> splits_;
  int64_t total_steps_ = 0;
  std::optional<Model> model_;
  std::optional<StateLayout> layout_;
  std::optional<CommitGraph> commit_;
  TensorSources first_weights_;  // Empty unless the job starts at step 0.
  std::unique_ptr<FrozenWeights> frozen_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_JOB_PLAN_H_
