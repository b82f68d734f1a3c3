#include "core/train/trainer.h"

#include <gnu/libc-version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/base/fault.h"
#include "core/base/text.h"
#include "core/train/changed_data.h"
#include "core/train/metrics.h"

namespace lockstep {
namespace {

absl::Status CheckSamePlatform(const RankContext& rank) {
  LS_TRY_ASSIGN(const auto platforms,
                rank.rendezvous.Exchange("platform", DescribePlatform(rank.device), kSetupTimeout));
  for (size_t other = 1; other < platforms.size(); ++other) {
    if (platforms[other] == platforms.front()) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "train.reproducible needs all ranks alike, but rank 0 has ", platforms.front(),
        " and rank ", other, " has ", platforms[other], "; use one kind, or turn it off"));
  }
  return absl::OkStatus();
}

// Whether all ranks must compute the same bits. Processors of one name can have different caches,
// by which oneDNN blocks its sums, and the C library's functions can round differently.
absl::StatusOr<bool> AreRanksAlike(const RankContext& rank) {
  const std::string own =
      absl::StrCat(DescribePlatform(rank.device), " ", gnu_get_libc_version(), " ",
                   sysconf(_SC_LEVEL1_DCACHE_SIZE), " ", sysconf(_SC_LEVEL2_CACHE_SIZE), " ",
                   sysconf(_SC_LEVEL3_CACHE_SIZE));
  LS_TRY_ASSIGN(const Strings all, rank.rendezvous.Exchange("alike", own, kSetupTimeout));
  return std::ranges::count(all, own) == std::ssize(all);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(const JobPlan& plan, Replica& replica,
                                                         const RankContext& rank,
                                                         const TrainerOptions& options) {
  if (plan.job().train.reproducible) LS_TRY(CheckSamePlatform(rank));
  std::unique_ptr<Trainer> trainer(new Trainer(plan, replica, rank));
  const bool trains = plan.mode() == Mode::kTraining && !options.only_audits;
  const bool overlaps =
      options.overlaps.value_or(!rank.device.info().runs_inline && rank.communicator.size() > 1);
  if (plan.layout().is_sharded()) {
    LS_TRY_ASSIGN(trainer->weights_,
                  GatheredWeights::Create(plan.model(), replica, rank, trains, overlaps));
  }
  if (trains) LS_TRY(trainer->PrepareTraining(options, overlaps));
  if (plan.mode() == Mode::kTraining && HasAudits(plan, rank)) {
    LS_TRY_ASSIGN(const bool are_alike, AreRanksAlike(rank));
    LS_TRY_ASSIGN(trainer->auditor_,
                  Auditor::Create(plan, replica, rank, are_alike, trainer->training_.get(),
                                  trainer->weights_.get()));
  }
  if (plan.data(Mode::kEvaluation) != nullptr && !options.only_audits) {
    LS_TRY_ASSIGN(trainer->evaluation_,
                  BatchRunner::Create(plan, Mode::kEvaluation, rank, replica.stream(),
                                      trainer->weights_.get(), /*overlaps=*/false));
  }
  LS_TRY(trainer->AllocateWorkspace());
  return trainer;
}

// Queued work may still use the memory that is about to be freed.
Trainer::~Trainer() { stream_.Synchronize().IgnoreError(); }

absl::Status Trainer::PrepareTraining(const TrainerOptions& options, bool overlaps) {
  LS_TRY_ASSIGN(training_, BatchRunner::Create(plan_, Mode::kTraining, rank_, stream_,
                                               weights_.get(), overlaps, options.tap));
  LS_TRY(training_->Prefetch({replica_.position().steps + 1, plan_.total_steps() + 1}));
  Reducer& reducer = training_->reducer();
  std::vector<Region*> sums(reducer.num_buckets());
  for (int bucket = 0; bucket < reducer.num_buckets(); ++bucket)
    sums[bucket] = &reducer.sum(bucket);
  LS_TRY_ASSIGN(committer_, Committer::Create(plan_, replica_, rank_.device, sums, rank_.timeline));
  return absl::OkStatus();
}

absl::Status Trainer::AllocateWorkspace() {
  size_t bytes = committer_ ? committer_->program().workspace_bytes() : 0;
  for (const BatchRunner* runner : {training_.get(), evaluation_.get()}) {
    if (runner != nullptr) bytes = std::max(bytes, runner->workspace_bytes());
  }
  if (auditor_) bytes = std::max(bytes, auditor_->workspace_bytes());
  LS_TRY_ASSIGN(workspace_, rank_.device.Allocate(bytes));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Fallback>> Trainer::FindFallbacks() {
  Strings own = committer_ ? committer_->program().fallbacks() : Strings();
  for (const BatchRunner* runner : {training_.get(), evaluation_.get()}) {
    if (runner != nullptr) std::ranges::move(runner->fallbacks(), std::back_inserter(own));
  }
  return GatherFallbacks(rank_.rendezvous, own);
}

absl::StatusOr<StepReport> Trainer::Step(Votes* votes) {
  RunPosition& position = replica_.position();
  CHECK(training_ != nullptr && position.steps < plan_.total_steps());
  const int64_t step = position.steps + 1;
  LS_TRY_ASSIGN(const BatchSums sums, training_->Run(step, replica_, workspace_));
  LS_TRY(replica_.Judge());  // Of the previous commit, which the device has finished by now.
  const LossTotals& totals = sums.totals;
  const Job& job = plan_.job();
  StepReport report = {.step = step,
                       .epoch = plan_.sampler(Mode::kTraining).BatchAt(step).epoch,
                       .loss = totals.WeightedMean(totals.loss),
                       .lr = job.schedule.RateAt(step, plan_.commit().lr, plan_.total_steps()),
                       .grad_norm = totals.WeightedMean(std::sqrt(sums.verdict.squared_norm)),
                       .samples = static_cast<int64_t>(totals.samples)};
  double scale = totals.WeightedMean(1);
  if (job.train.clip_grad_norm) {  // As torch.nn.utils.clip_grad_norm_.
    scale *= std::min(1.0, *job.train.clip_grad_norm / (report.grad_norm + 1e-6));
  }
  const StepScalars scalars = {report.lr, scale, static_cast<double>(step - position.skipped)};
  Votes none;
  absl::Status confirmed =
      Confirm(sums.verdict, votes != nullptr ? *votes : none,
              job.checks.skips_nonfinite
                  ? ""
                  : "; lower optimizer.lr, normalize the data, or set checks.on_nonfinite: skip");
  if (job.checks.skips_nonfinite && FaultKindOf(confirmed) == fault::kNonFinite) {
    report.skipped = confirmed;
    ++position.skipped;
  } else if (confirmed.ok()) {
    LS_TRY(committer_->Run(step, scalars, workspace_));
  } else {
    // A peer may have come through the ballot, and this rank's shards must then follow it.
    if (weights_ && !sums.verdict.is_incomplete)
      replica_.shards()->KeepUnconfirmed(committer_->Postpone(step, scalars));
    return confirmed;
  }
  position.CountStep();
  return report;
}

absl::Status Trainer::Confirm(const SumVerdict& verdict, Votes& votes, std::string_view advice) {
  votes.nonfinite = verdict.own_nonfinite != nullptr || verdict.overflowed != nullptr ? 1 : 0;
  const absl::Status unchanged = plan_.data(plan_.mode())->CheckUnchanged();
  votes.changed_data = unchanged.ok() ? 0 : 1;
  LS_TRY_ASSIGN(votes, ballot_.Hold(votes));
  if (votes.changed_data > 0) return ShareChangedData(rank_.rendezvous, unchanged);
  if (votes.nonfinite > 0) return ExplainNonFinite(verdict, advice);
  if (!verdict.is_incomplete) return absl::OkStatus();
  const int rank = rank_.communicator.rank();
  return AsFault(fault::kBadReduction,
                 absl::DataLossError(
                     absl::StrCat("sums that were finite on every rank are not on rank ", rank)),
                 std::array{rank});
}

absl::Status Trainer::ExplainNonFinite(const SumVerdict& verdict, std::string_view advice) {
  // Faulty hardware would explain values that are not finite, so that is ruled out first.
  LS_TRY(replica_.CompareWithPeers(rank_.rendezvous).status());
  if (!replica_.position().audited) LS_TRY(Audit());
  const auto exchange = [&](const std::string* tensor) {
    return rank_.rendezvous.Exchange("not finite", tensor != nullptr ? *tensor : "", kSetupTimeout);
  };
  LS_TRY_ASSIGN(const Strings own, exchange(verdict.own_nonfinite));
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(own); ++rank) {
    if (!own[rank].empty()) ranks.push_back(rank);
  }
  if (!ranks.empty()) {
    return AsFault(fault::kNonFinite,
                   NonFinite(own[ranks.front()], " is not finite on ", NameRanks(ranks), advice),
                   ranks);
  }
  LS_TRY_ASSIGN(const Strings summed, exchange(verdict.overflowed));
  return NonFinite(std::ranges::max(summed), " is not finite", advice);
}

absl::Status Trainer::Audit() { return auditor_ ? auditor_->Run(workspace_) : absl::OkStatus(); }

absl::StatusOr<EvalReport> Trainer::Evaluate() {
  CHECK(evaluation_ != nullptr);
  LS_TRY(evaluation_->Prefetch({1, 2}));
  std::optional<Scorer> scorer(ScorerOptionsOf(plan_));
  LS_TRY_ASSIGN(const BatchSums sums,
                evaluation_->Run(1, replica_, workspace_, scorer ? &*scorer : nullptr));
  LS_TRY(replica_.Verify());
  Votes none;
  LS_TRY(Confirm(sums.verdict, none,
                 " in evaluation; the weights or the evaluation inputs are too large"));
  EvalReport report =
      SummarizeEvaluation(plan_, replica_.position().steps, sums.totals, sums.tallies);
  if (scorer) LS_TRY(std::move(*scorer).Finish(CheckedCommunicator(rank_.communicator), report));
  return report;
}

}  // namespace lockstep
