#include "core/train/trainer.h"

#include <cmath>

#include "core/base/fault.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(const JobPlan& plan,
                                                         const RankContext& rank,
                                                         TrainerOptions options) {
  CHECK_EQ(plan.ranks(), rank.communicator.size());
  std::unique_ptr<Trainer> trainer(new Trainer(plan, rank));
  LS_TRY_ASSIGN(trainer->stream_, rank.device.NewStream());
  Stream& stream = *trainer->stream_;
  if (plan.mode() == Mode::kTraining) {
    LS_TRY(trainer->PrepareTraining(options.overlaps.value_or(!rank.device.info().runs_inline)));
  }
  if (plan.data(Mode::kEvaluation) != nullptr) {
    LS_TRY_ASSIGN(trainer->evaluation_,
                  BatchRunner::Create(plan, Mode::kEvaluation, rank, stream, /*overlaps=*/false));
  }
  LS_TRY(trainer->AllocateWorkspace());
  HostWeights initial;
  if (rank.communicator.rank() == 0) {
    LS_TRY_ASSIGN(initial, plan.InitialWeights());
  }
  LS_TRY_ASSIGN(trainer->variables_,
                MirroredVariables::Mirror(rank, stream, plan.layout().weights_bytes(), initial));
  return trainer;
}

// Queued work may still use the memory that is about to be freed.
Trainer::~Trainer() {
  if (stream_) stream_->Synchronize().IgnoreError();
}

absl::Status Trainer::PrepareTraining(bool overlaps) {
  Device& device = rank_.device;
  LS_TRY_ASSIGN(training_, BatchRunner::Create(plan_, Mode::kTraining, rank_, *stream_, overlaps));
  LS_TRY(training_->Prefetch({1, plan_.total_steps() + 1}));
  LS_TRY_ASSIGN(norm_, Program::Compile(plan_.commit().norm, device));
  LS_TRY_ASSIGN(commit_, Program::Compile(plan_.commit().commit, device));
  LS_TRY_ASSIGN(optimizer_state_, Region::OnDevice(device, plan_.commit().state_bytes));
  LS_TRY(Zero(*stream_, optimizer_state_));
  LS_TRY_ASSIGN(squared_norm_, Region::OnDevice(device, sizeof(double)));
  LS_TRY_ASSIGN(scalars_, Region::OnDevice(device, sizeof(StepScalars)));

  commit_ports_.resize(kFirstBucketPort);
  commit_ports_[kWeightsPort] = &variables_.region();
  commit_ports_[kOptimizerStatePort] = &optimizer_state_;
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
  CHECK(training_ != nullptr && steps_done_ < plan_.total_steps());
  const int64_t step = steps_done_ + 1;
  LS_TRY_ASSIGN(const LossTotals totals, training_->Run(step, variables_.region(), workspace_));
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
  steps_done_ = step;
  return report;
}

absl::StatusOr<double> Trainer::SummedGradientNorm() {
  commit_ports_[kScalarsPort] = &squared_norm_;
  LS_TRY(norm_.Run(*stream_, workspace_, commit_ports_));
  double squared = 0;
  LS_TRY(Download(*stream_, &squared, squared_norm_));
  return std::sqrt(squared);
}

absl::Status Trainer::Commit(const StepScalars& scalars) {
  LS_TRY(Upload(*stream_, scalars_, &scalars));
  commit_ports_[kScalarsPort] = &scalars_;
  return commit_.Run(*stream_, workspace_, commit_ports_);
}

absl::StatusOr<EvalReport> Trainer::Evaluate() {
  CHECK(evaluation_ != nullptr);
  LS_TRY(evaluation_->Prefetch({1, 2}));
  LS_TRY_ASSIGN(const LossTotals totals, evaluation_->Run(1, variables_.region(), workspace_));
  if (!std::isfinite(totals.loss)) {
    return NonFinite(
        "the evaluation loss is not finite; the weights or the evaluation inputs are too large");
  }
  EvalReport report = {steps_done_, totals.Mean(totals.loss), static_cast<int64_t>(totals.samples)};
  if (plan_.model().task == Task::kClassification) {
    report.accuracy = totals.Mean(totals.correct);
  } else {
    report.mae = totals.Mean(totals.absolute_error);
    report.rmse = std::sqrt(report.loss);
  }
  return report;
}

absl::StatusOr<HostWeights> Trainer::ReadWeights() {
  return variables_.ReadAgreed(rank_.rendezvous, *stream_);
}

}  // namespace lockstep
