#include "core/train/trainer.h"

#include <cmath>

#include "core/base/fault.h"

namespace lockstep {

std::optional<double> EvalReport::Metric(std::string_view name) const {
  if (name == "accuracy") return accuracy;
  if (name == "mae") return mae;
  if (name == "rmse") return rmse;
  return name == "loss" ? std::optional(loss) : std::nullopt;
}

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(Replica& replica, const RankContext& rank,
                                                         TrainerOptions options) {
  const JobPlan& plan = replica.plan();
  std::unique_ptr<Trainer> trainer(new Trainer(replica, rank));
  if (plan.mode() == Mode::kTraining) {
    LS_TRY(trainer->PrepareTraining(options.overlaps.value_or(!rank.device.info().runs_inline)));
  }
  if (plan.data(Mode::kEvaluation) != nullptr) {
    LS_TRY_ASSIGN(trainer->evaluation_, BatchRunner::Create(plan, Mode::kEvaluation, rank,
                                                            replica.stream(), /*overlaps=*/false));
  }
  LS_TRY(trainer->AllocateWorkspace());
  return trainer;
}

// Queued work may still use the memory that is about to be freed.
Trainer::~Trainer() { stream_.Synchronize().IgnoreError(); }

absl::Status Trainer::PrepareTraining(bool overlaps) {
  Device& device = rank_.device;
  LS_TRY_ASSIGN(training_, BatchRunner::Create(plan_, Mode::kTraining, rank_, stream_, overlaps));
  LS_TRY(training_->Prefetch({replica_.position().steps + 1, plan_.total_steps() + 1}));
  LS_TRY_ASSIGN(norm_, Program::Compile(plan_.commit().norm, device));
  LS_TRY_ASSIGN(commit_, Program::Compile(plan_.commit().commit, device));
  LS_TRY_ASSIGN(squared_norm_, Region::OnDevice(device, sizeof(double)));
  LS_TRY_ASSIGN(scalars_, Region::OnDevice(device, sizeof(StepScalars)));

  commit_ports_.resize(kFirstBucketPort);
  commit_ports_[kStatePort] = &state();
  Reducer& reducer = training_->reducer();
  for (int bucket = 0; bucket < reducer.num_buckets(); ++bucket) {
    commit_ports_.push_back(&reducer.sum(bucket));
  }
  return absl::OkStatus();
}

absl::Status Trainer::AllocateWorkspace() {
  size_t bytes = std::max(norm_.workspace_bytes(), commit_.workspace_bytes());
  for (const BatchRunner* runner : {training_.get(), evaluation_.get()}) {
    if (runner != nullptr) bytes = std::max(bytes, runner->workspace_bytes());
  }
  LS_TRY_ASSIGN(workspace_, rank_.device.Allocate(bytes));
  return absl::OkStatus();
}

absl::StatusOr<StepReport> Trainer::Step() {
  RunPosition& position = replica_.position();
  CHECK(training_ != nullptr && position.steps < plan_.total_steps());
  const int64_t step = position.steps + 1;
  LS_TRY_ASSIGN(const LossTotals totals, training_->Run(step, state(), workspace_));
  LS_TRY_ASSIGN(const double summed_norm, SummedGradientNorm());
  const Job& job = plan_.job();
  const StepReport report = {
      .step = step,
      .epoch = plan_.sampler(Mode::kTraining).BatchAt(step).epoch,
      .loss = totals.Mean(totals.loss),
      .lr = job.schedule.RateAt(step, plan_.commit().lr, plan_.total_steps()),
      .grad_norm = totals.Mean(summed_norm),
      .samples = static_cast<int64_t>(totals.samples)};
  if (!std::isfinite(totals.loss) || !std::isfinite(summed_norm)) {
    return NonFinite("the ", std::isfinite(totals.loss) ? "gradient" : "loss",
                     " is not finite; lower optimizer.lr, set train.clip_grad_norm or normalize "
                     "the data");
  }
  double scale = totals.Mean(1);
  if (job.train.clip_grad_norm) {  // As torch.nn.utils.clip_grad_norm_.
    scale *= std::min(1.0, *job.train.clip_grad_norm / (report.grad_norm + 1e-6));
  }
  LS_TRY(Commit({report.lr, scale, static_cast<double>(step)}));
  position.steps = step;
  position.settled = false;
  return report;
}

absl::StatusOr<double> Trainer::SummedGradientNorm() {
  commit_ports_[kScalarsPort] = &squared_norm_;
  LS_TRY(norm_.Run(stream_, workspace_, commit_ports_));
  double squared = 0;
  LS_TRY(Download(stream_, &squared, squared_norm_));
  return std::sqrt(squared);
}

absl::Status Trainer::Commit(const StepScalars& scalars) {
  LS_TRY(Upload(stream_, scalars_, &scalars));
  commit_ports_[kScalarsPort] = &scalars_;
  return commit_.Run(stream_, workspace_, commit_ports_);
}

absl::StatusOr<EvalReport> Trainer::Evaluate() {
  CHECK(evaluation_ != nullptr);
  LS_TRY(evaluation_->Prefetch({1, 2}));
  LS_TRY_ASSIGN(const LossTotals totals, evaluation_->Run(1, state(), workspace_));
  if (!std::isfinite(totals.loss)) {
    return NonFinite(
        "the evaluation loss is not finite; the weights or the evaluation inputs are too large");
  }
  EvalReport report = {replica_.position().steps, totals.Mean(totals.loss),
                       static_cast<int64_t>(totals.samples)};
  if (plan_.model().task == Task::kClassification) {
    report.accuracy = totals.Mean(totals.correct);
  } else {
    report.mae = totals.Mean(totals.absolute_error);
    report.rmse = std::sqrt(report.loss);
  }
  return report;
}

}  // namespace lockstep
