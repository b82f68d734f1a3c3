#include "launcher/run/training_run.h"

#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "launcher/events.h"
#include "launcher/run/data_record.h"
#include "launcher/run/export.h"
#include "launcher/trials.h"

namespace lockstep {

TrainingRun::TrainingRun(const CheckedJob& checked, RunFolder& folder)
    : checked_(checked), folder_(folder), last_step_(checked.plan->job().start.steps) {
  progress_.emplace(std::cerr, StandardErrorColumns, checked.plan->total_steps());
  if (last_step_ > 0) saved_step_ = last_step_;
}

void TrainingRun::SetAside(const CheckpointShelf::Damage& damage) {
  if (folder_.keeps_other_run()) return;
  const absl::Status moved = folder_.shelf().SetAside(damage.step);
  WarnOfFile(damage.step, absl::StrCat(damage.message, "; ",
                                       moved.ok() ? "it has been set aside" : moved.message()));
}

ExitCode TrainingRun::Run(Launch launch, SignalWatch& signals) {
  launch.worker.folder = folder_.path();
  for (int slot = 0; slot < launch.membership.ranks; ++slot) {
    launch.log_paths.push_back(folder_.LogPath(slot));
  }
  const absl::StatusOr<Outcome> outcome = SuperviseAfterTrials(launch, signals, *this);
  const bool is_done = model_ && model_->ok();
  const auto [code, message] =
      is_done ? std::pair(ExitCode::kDone, std::string()) : Explain(outcome);
  const bool is_stopped = code == ExitCode::kStopped;
  Record(EndEvent(last_step_, is_done      ? EndStatus::kDone
                              : is_stopped ? EndStatus::kStopped
                                           : EndStatus::kFailed));
  if (const int64_t lost = folder_.metrics().Close(); lost > 0) {
    progress_->PrintLine(absl::StrCat("Warning: the last ", Plural(lost, "line"), " of ",
                                      run_file::kMetrics, " did not fit on the disk"));
  }
  folder_.RemoveUnfinishedFiles();
  if (!last_best_.ok()) {
    progress_->PrintLine(absl::StrCat("Warning: ", run_file::kBest,
                                      " is not the best evaluation's, which could not be saved"));
  }
  progress_.reset();
  if (!is_done) return Complain(code, absl::AbortedError(message));
  if (last_eval_) std::cout << "Final evaluation: " << FormatEval(*last_eval_) << "\n";
  std::cout << "Saved " << (folder_.path() / run_file::kModel).string() << "\n";
  const absl::Status exported = ExportModel(*checked_.plan, folder_.path());
  return exported.ok() ? code : Complain(ExitCode::kFailed, exported);
}

std::pair<ExitCode, std::string> TrainingRun::Explain(const absl::StatusOr<Outcome>& outcome) {
  const auto failed = [&](std::string_view why) {
    return std::pair(ExitCode::kFailed, absl::StrCat(why, DescribeSaved()));
  };
  if (!outcome.ok()) return failed(outcome.status().message());
  if (!outcome->ending) {
    return failed(
        absl::StrCat("stopped by a second SIGINT after step ", last_step_, ", without saving"));
  }
  std::optional<Failure> failure = outcome->ending->failure;
  if (!failure && model_) {
    const std::string kind = FaultKindOf(*model_);
    failure = {.kind = kind.empty() ? fault::kBadCheckpoint : kind,
               .step = last_step_,
               .status = At("the final model was not saved", *model_)};
  }
  if (failure) {
    Record(FaultEvent(*failure, "stop", absl::Now(), outcome->during));
    return failed(failure->status.message());
  }
  const std::optional<int> left = outcome->ending->too_few_ranks;
  const std::string why =
      left && !outcome->stop_signal
          ? absl::StrCat("stopped with ", Plural(*left, "rank"),
                         " left, fewer than cluster.min_ranks (", checked_.file.min_ranks, ")")
          : "stopped by " + outcome->stop_signal.value_or("a signal");
  if (!last_save_.ok())
    return failed(absl::StrCat(why, ", but could not save: ", last_save_.message()));
  if (folder_.is_as_found()) {
    return {ExitCode::kStopped,
            why + " before its first step" + DescribeSaved() + ", so repeat this command"};
  }
  return {ExitCode::kStopped,
          why + (saved_step_ ? "" : " before the first step") + DescribeSaved()};
}

std::string TrainingRun::DescribeSaved() const {
  if (folder_.is_as_found()) return "; the earlier run is unchanged";
  if (!saved_step_) return "";
  return absl::StrCat("; step ", *saved_step_, " is saved in ",
                      folder_.shelf().PathOf(*saved_step_).string(),
                      ", and --resume goes on from there");
}

absl::Status TrainingRun::OnRecord(const std::string& line) {
  const ParsedEvent event = ParseEvent(line);
  if (event.communicator) {
    Record(MembershipEvent(group_, formed_at_, *event.communicator));
    return absl::OkStatus();
  }
  if (event.fault) progress_->PrintLine("Warning: " + *event.fault);
  if (event.step) {
    LS_TRY(folder_.TakeOver());
    last_step_ = event.step->step;
    progress_->AddStep(*event.step, event.seconds);
  }
  if (event.eval) {
    last_eval_ = event.eval;
    progress_->PrintLine(
        absl::StrCat("eval at step ", event.eval->step, ": ", FormatEval(*event.eval)));
  }
  Record(line);
  return absl::OkStatus();
}

void TrainingRun::OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) {
  progress_->PrintLine(WarningOf(fault));
  Record(FaultEvent(fault.failure, fault.must_stop ? "stop" : "reform", time, during));
}

void TrainingRun::OnStall(absl::Time time, const Failure& stall) {
  progress_->PrintLine(absl::StrCat("Warning: ", stall.status.message()));
  Record(FaultEvent(stall, "warn", time, {}));
}

void TrainingRun::OnCoordinator(const std::string& address) { folder_.NoteCoordinator(address); }

void TrainingRun::OnGroup(absl::Time time, const decision::Formed& group) {
  if (group.generation > 1 &&
      !std::ranges::equal(group.members, group_.members, {}, &Member::pid, &Member::pid)) {
    progress_->PrintLine("Now on " + Plural(std::ssize(group.members), "rank"));
  }
  group_ = group;
  formed_at_ = time;
}

absl::Status TrainingRun::OnReport(const Report& report) {
  switch (report.kind) {
    case Report::Kind::kCheckpoint:
    case Report::Kind::kBest:
    case Report::Kind::kModel:
      Publish(report);
      break;
    case Report::Kind::kDamaged:
      SetAside({report.step, report.text});
      break;
    case Report::Kind::kLoaded:
      if (group_.generation > 1 && last_step_ > checked_.plan->job().start.steps) {
        progress_->PrintLine(
            absl::StrCat("No rank has kept the state; going on from step ", report.step + 1));
      }
      last_step_ = report.step;
      saved_step_ = report.step > 0 ? std::optional(report.step) : std::nullopt;
      break;
    case Report::Kind::kNote:
      progress_->PrintLine("Note: " + report.text);
      break;
    case Report::Kind::kFinding:
      return OnRecord(FindingEvent(report.error, report.step, "warn", ""));
    case Report::Kind::kStopAsked:
      break;
  }
  return absl::OkStatus();
}

// Before any weights, which are of no use without it.
absl::Status TrainingRun::RecordData() {
  if (has_recorded_data_) return absl::OkStatus();
  LS_TRY(folder_.TakeOver());
  LS_TRY(WriteDataRecord(*checked_.plan, folder_.path()));
  has_recorded_data_ = true;
  return absl::OkStatus();
}

void TrainingRun::Publish(const Report& report) {
  absl::Status status = report.error;
  if (status.ok()) status = RecordData();
  if (report.kind == Report::Kind::kModel) {
    if (status.ok()) status = folder_.PublishModel(report.text);
    if (!model_ || !model_->ok()) model_ = status;
    return;
  }
  const bool is_best = report.kind == Report::Kind::kBest;
  if (status.ok())
    status = is_best ? folder_.PublishBest(report.text)
                     : folder_.PublishCheckpoint(report.text, report.step);
  (is_best ? last_best_ : last_save_) = status;
  if (status.ok() && !is_best) {
    saved_step_ = std::max(saved_step_.value_or(0), report.step);
    const absl::Status pruned = folder_.shelf().Prune(checked_.file.job.checkpoint.keep);
    if (!pruned.ok()) WarnOfFile(report.step, std::string(pruned.message()));
  }
  if (status.ok()) return;
  WarnOfFile(report.step,
             absl::StrCat("at step ", report.step, ", the ",
                          is_best ? "best weights were" : "checkpoint was",
                          " not saved: ", status.message(), "; what was saved before is kept"));
}

void TrainingRun::OnStopping(const std::string& signal) {
  progress_->PrintLine(absl::StrCat("Got ", signal, ": saving, then stopping",
                                    signal == "SIGINT" ? " (Ctrl-C again stops at once)" : ""));
}

void TrainingRun::OnWorkerGone(int pid) { folder_.RemoveDrafts(run_file::DraftSuffix(pid)); }

void TrainingRun::Record(const std::string& line) {
  const absl::Status status = folder_.metrics().Append(line);
  if (std::exchange(metrics_lag_, !status.ok()) || status.ok()) return;
  progress_->PrintLine(absl::StrCat("Warning: ", (folder_.path() / run_file::kMetrics).string(),
                                    ": ", status.message(),
                                    "; its lines are held until there is room"));
}

void TrainingRun::WarnOfFile(int64_t step, const std::string& message) {
  progress_->PrintLine("Warning: " + message);
  Record(FaultEvent(
      {.kind = fault::kBadCheckpoint, .step = step, .status = absl::DataLossError(message)}, "warn",
      absl::Now(), {}));
}

}  // namespace lockstep
