#include "launcher/commands/training_run.h"

#include <sstream>

#include "absl/time/clock.h"
#include "core/base/text.h"
#include "launcher/profile/summary.h"
#include "launcher/profile/trace.h"
#include "launcher/run/export.h"
#include "launcher/supervisor/trials.h"

namespace lockstep {
namespace {

// A run may replace the file of its own from which it has taken its frozen weights.
Strings InputPaths(const CheckedJob& checked) {
  Strings paths;
  for (const auto& [path, file] : checked.files.descriptors()) {
    if (path != checked.file.job.frozen_source) paths.push_back(path);
  }
  return paths;
}

EndStatus EndStatusOf(ExitCode code) {
  if (code == ExitCode::kDone) return EndStatus::kDone;
  return code == ExitCode::kStopped ? EndStatus::kStopped : EndStatus::kFailed;
}

}  // namespace

TrainingRun::TrainingRun(const CheckedJob& checked, RunFolder& folder, const WorkerSpec& spec,
                         std::optional<int64_t> saved_step,
                         std::vector<CheckpointDirectory::Damage> damaged)
    : checked_(checked),
      folder_(folder),
      spec_(spec),
      console_(checked.plan->total_steps(), checked.placement.is_quiet()),
      log_(folder, console_),
      keeper_(*checked.plan, folder, log_, console_,
              {checked.placement.is_cluster(), spec.worker.job_text, InputPaths(checked),
               saved_step, std::move(damaged), checked.file.import_record}),
      last_step_(checked.plan->job().start.steps) {}

// In a cluster, each machine has its own folder of logs, which are never removed.
Strings TrainingRun::LogPaths() const {
  const bool is_cluster = checked_.placement.is_cluster();
  const std::filesystem::path own = folder_.path() / run_file::kLogs / HostName();
  std::error_code ignored;
  if (is_cluster) std::filesystem::create_directories(own, ignored);
  Strings paths;
  for (int i = 0; i < spec_.ranks; ++i) {
    const int local_rank = spec_.worker.first_local_rank + i;
    paths.push_back(is_cluster ? (own / absl::StrCat("rank-", local_rank, ".log")).string()
                               : folder_.LogPath(i));
  }
  return paths;
}

ExitCode TrainingRun::Run(Machine& machine) {
  spec_.worker.folder = folder_.path();
  spec_.log_paths = LogPaths();
  keeper_.SetAsideDamaged();
  absl::StatusOr<Outcome> outcome = SuperviseAfterTrials(spec_, machine, *this);
  if (!outcome.ok()) outcome = folder_.output().Show(outcome.status());
  const bool is_over = outcome.ok() && outcome->is_over();
  keeper_.LookAgain(/*has_finished=*/is_over && outcome->ending->finished);
  const FolderState state = keeper_.state();
  const Explanation ending =
      ExplainEnding(outcome, last_step_, state,
                    {checked_.outlives_ranks, checked_.file.min_ranks, checked_.placement.min_nodes,
                     spec_.round.min_ranks.value_or(1), spec_.round.is_sharded});
  if (ending.failure) log_.Add(FaultEvent(*ending.failure, "stop", absl::Now(), outcome->during));
  keeper_.Close(last_step_, EndStatusOf(ending.code), is_over);
  if (ending.code != ExitCode::kDone && !state.is_kept_here) machine.LetOthersExitFirst();

  if (!state.best.ok()) {
    console_.Warn(
        absl::StrCat(run_file::kBest, " is not the best evaluation's, which could not be saved"));
  }
  if (spec_.worker.profiles && profile_.empty() && state.other_keeper.empty())
    console_.Warn("there is no profile, as the run ended before its steps were timed");
  console_.Close();
  std::cout << profile_;
  return ending.code == ExitCode::kDone
             ? PrintResult(state)
             : PrintError(ending.code, absl::AbortedError(ending.message));
}

// It also exports the model, if this machine has saved it.
ExitCode TrainingRun::PrintResult(const FolderState& state) const {
  // A machine whose ranks left the job early has not seen the last evaluation.
  if (last_eval_ &&
      (last_eval_->step == checked_.plan->total_steps() || !last_eval_->early_stop.empty()))
    std::cout << "Final evaluation: " << FormatEval(*last_eval_) << "\n";
  if (!state.model) {
    std::cout << "The job has finished, and "
              << (state.other_keeper.empty() ? "another machine" : state.other_keeper)
              << " has saved its model\n";
    return ExitCode::kDone;
  }
  std::cout << "Saved " << (folder_.name() / run_file::kModel).string() << "\n";
  if (last_eval_ && !last_eval_->early_stop.empty() && state.best.ok()) {
    std::cout << "The run's result is " << (folder_.name() / run_file::kBest).string()
              << ", from its best evaluation\n";
  }
  const absl::Status exported = ExportResult(*checked_.plan, folder_.output());
  if (!exported.ok()) return PrintError(ExitCode::kFailed, exported);
  if (!state.is_rescued) return ExitCode::kDone;
  // What comes next in a script must not look for the model where it was meant to be.
  return PrintError(ExitCode::kFailed, absl::AbortedError(absl::StrCat(
                                           "the run has finished, but it is in ", state.new_name,
                                           " rather than ", folder_.output().given_name().string(),
                                           "; move that folder to where you want it")));
}

absl::Status TrainingRun::OnRecord(const Record& record) {
  if (const auto* connected = std::get_if<Connected>(&record)) {
    log_.Add(MembershipEvent(group_, formed_at_, connected->communicator));
    return absl::OkStatus();
  }
  const auto& event = std::get<RunEvent>(record);
  if (const auto* step = event.As<RunEvent::Step>()) {
    LS_TRY(keeper_.OnStep(step->report.step));
    last_step_ = step->report.step;
  }
  // Each new group reports its fall-backs again.
  if (const auto* fallback = event.As<Fallback>();
      fallback && !known_fallbacks_.insert(fallback->message).second)
    return absl::OkStatus();
  if (const auto* eval = event.As<EvalReport>()) last_eval_ = *eval;
  if (const auto* fault = event.As<RunEvent::Fault>(); fault && fault->action == "roll_back")
    last_eval_.reset();
  console_.Show(event);
  log_.Add(event);
  return absl::OkStatus();
}

void TrainingRun::OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) {
  console_.Announce(WarningOf(fault));
  log_.Add(FaultEvent(fault.failure, fault.must_stop ? "stop" : "reform", time, during));
}

void TrainingRun::OnStall(absl::Time time, const Failure& stall) {
  console_.Announce(absl::StrCat("Warning: ", stall.status.message()));
  log_.Add(FaultEvent(stall, "warn", time, {}));
}

absl::Status TrainingRun::OnAssignment(const Machine& machine) {
  came_late_ = machine.missed_round().has_value();
  const Placement& placement = machine.placement();
  return keeper_.OnAssignment(
      machine.assignment(), came_late_,
      {machine.address(), placement.is_cluster() ? "" : placement.access.token});
}

absl::Status TrainingRun::OnGroup(absl::Time time, const decision::Formed& group) {
  if (group.generation > 1 &&
      !std::ranges::equal(group.members, group_.members, {}, &Member::pid, &Member::pid)) {
    console_.Announce("Now on " + Plural(std::ssize(group.members), "rank"));
  }
  group_ = group;
  formed_at_ = time;
  return keeper_.OnGroup(group);
}

absl::Status TrainingRun::OnNotice(const Notice& notice) {
  if (const auto* written = std::get_if<notice::Written>(&notice)) {
    keeper_.OnWritten(*written);
  } else if (const auto* damaged = std::get_if<notice::Damaged>(&notice)) {
    keeper_.SetAside({damaged->step, damaged->message});
  } else if (const auto* loaded = std::get_if<notice::Loaded>(&notice)) {
    if (group_.generation > 1 && (came_late_ || last_step_ > checked_.plan->job().start.steps)) {
      console_.Print(
          absl::StrCat("No rank has kept the state; going on from step ", loaded->step + 1));
    }
    last_step_ = loaded->step;
    keeper_.OnLoaded(loaded->step);
  } else if (const auto* note = std::get_if<notice::Note>(&notice)) {
    console_.Note(note->text);
  } else if (const auto* profiles = std::get_if<notice::Profiles>(&notice)) {
    if (const absl::Status kept = KeepProfile(*profiles); !kept.ok())
      console_.Warn(absl::StrCat("--profile: ", folder_.output().Show(kept.message())));
  } else if (const auto* finding = std::get_if<notice::Finding>(&notice)) {
    return OnRecord(FindingEvent(finding->fault, finding->step, "warn", ""));
  }
  return absl::OkStatus();
}

absl::Status TrainingRun::KeepProfile(const notice::Profiles& profiles) {
  LS_TRY_ASSIGN(const Profile profile, CombineProfiles(profiles.ranks));
  // Each group sends a profile, and the longest is kept.
  if (profile.steps < profiled_steps_) return absl::OkStatus();
  profiled_steps_ = profile.steps;
  std::ostringstream table;
  PrintProfile(table, profile);
  profile_ = table.str();
  if (!keeper_.keeps()) return absl::OkStatus();
  LS_TRY(folder_.output().CheckIsHeld());
  LS_TRY(ReplaceFile(folder_.path() / run_file::kTrace, FormatTrace(profile), kUnfinished));
  absl::StrAppend(&profile_, "\nSaved ", (folder_.name() / run_file::kTrace).string(),
                  ", which ui.perfetto.dev opens\n");
  return absl::OkStatus();
}

void TrainingRun::OnStopping(const std::string& signal, bool others_go_on) {
  keeper_.OnStopping();
  console_.Announce(
      absl::StrCat("Got ", signal, ": saving, then ",
                   others_go_on ? "leaving the job to the other machines" : "stopping",
                   signal == "SIGINT" ? " (Ctrl-C again stops at once)" : ""));
}

void TrainingRun::OnWorkerGone(int pid) {
  if (keeper_.keeps()) folder_.RemoveDrafts(run_file::DraftSuffix(pid));
}

}  // namespace lockstep
