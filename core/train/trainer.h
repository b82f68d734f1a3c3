// One rank's part in training or evaluating a model.

#ifndef LOCKSTEP_CORE_TRAIN_TRAINER_H_
#define LOCKSTEP_CORE_TRAIN_TRAINER_H_

#include <memory>
#include <optional>
#include <string>

#include "core/reduce/ballot.h"
#include "core/state/replica.h"
#include "core/train/auditor.h"
#include "core/train/committer.h"
#include "core/train/evaluation.h"
#include "core/train/fallbacks.h"

namespace lockstep {

struct StepReport {
  int64_t step;
  int64_t epoch;
  double loss;  // Before the step's update.
  double lr;
  double grad_norm;  // Before clipping.
  int64_t samples;
  absl::Status skipped;  // The nonfinite fault for which the step changed nothing, if any.
};

struct TrainerOptions {
  // Whether buckets are reduced, and weights gathered, while computing goes on. By default they are
  // on devices that compute apart from the host's cores, if there are peers.
  std::optional<bool> overlaps;
  GradientTap tap;
  bool only_audits = false;  // For a group that neither steps nor evaluates.
};

// Works on a replica within one group. Every call is collective, and gives the same answer on every
// rank. After an error the trainer can only be destroyed; a step that failed has not touched the
// replica. No rank commits a step until every rank has checked its sums.
class Trainer {
 public:
  // Prepares every kernel and allocates all memory. The replica must be synchronized, and it, the
  // plan and the context's parts must outlive the trainer.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(const JobPlan& plan, Replica& replica,
                                                         const RankContext& rank,
                                                         const TrainerOptions& options = {});
  ~Trainer();

  // Allocates nothing. If the loss or the gradient is not finite, it fails or skips the step, as
  // the job says. `votes` goes in as this rank's and comes back as the sum.
  absl::StatusOr<StepReport> Step(Votes* votes = nullptr);

  absl::StatusOr<EvalReport> Evaluate();

  // Lists the kernels that run in place of faster ones, on any rank.
  absl::StatusOr<std::vector<Fallback>> FindFallbacks();

  // See Auditor. It does nothing on a lone rank, or if the job has no audits.
  absl::Status Audit();

  // For votes between steps.
  Ballot& ballot() { return ballot_; }

 private:
  Trainer(const JobPlan& plan, Replica& replica, const RankContext& rank)
      : plan_(plan),
        replica_(replica),
        stream_(replica.stream()),
        rank_(rank),
        ballot_(rank.communicator) {}
  absl::Status PrepareTraining(const TrainerOptions& options, bool overlaps);
  absl::Status AllocateWorkspace();
  // Gives a nonfinite fault on every rank or on none.
  absl::Status Confirm(const SumVerdict& verdict, Votes& votes, std::string_view advice);
  absl::Status ExplainNonFinite(const SumVerdict& verdict, std::string_view advice);

  const JobPlan& plan_;
  Replica& replica_;
  Stream& stream_;
  const RankContext rank_;
  Ballot ballot_;
  Buffer workspace_;
  std::unique_ptr<GatheredWeights> weights_;  // Null unless the job is sharded.
  std::unique_ptr<BatchRunner> training_;
  std::unique_ptr<BatchRunner> evaluation_;
  std::unique_ptr<Auditor> auditor_;
  std::unique_ptr<Committer> committer_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_TRAINER_H_
