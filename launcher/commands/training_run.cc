#include "launcher/commands/training_run.h"

#include <sstream>

#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "launcher/profile/summary.h"
#include "launcher/profile/trace.h"
#include "launcher/protocol/events.h"
#include "launcher/run/export.h"
#include "launcher/supervisor/trials.h"

namespace lockstep {

constexpr size_t kMostHeldLines = 10'000;

TrainingRun::TrainingRun(const CheckedJob& checked, RunFolder& folder, const WorkerSpec& spec,
                         std::optional<int64_t> saved_step,
                         std::vector<CheckpointDirectory::Damage> damaged)
    : checked_(checked),
      folder_(folder),
      spec_(spec),
      damaged_(std::move(damaged)),
      last_step_(checked.plan->job().start.steps),
      saved_step_(saved_step) {
  progress_.emplace(std::cerr, StandardErrorColumns, checked.plan->total_steps());
  if (checked.placement.is_cluster()) share_.emplace(folder.path());
}

absl::Status TrainingRun::BeginFolder() {
  Strings inputs;
  for (const auto& [path, file] : checked_.files.descriptors()) inputs.push_back(path);
  if (absl::Status begun = folder_.Begin(spec_.worker.job_text, inputs); !begun.ok()) {
    if (!share_) folder_.RemoveUnfinishedFiles();
    return begun;
  }
  keeps_ = true;
  return absl::OkStatus();
}

// In a cluster each machine has a folder of logs, which only ever grow.
Strings TrainingRun::LogPaths() const {
  const std::filesystem::path own = folder_.path() / run_file::kLogs / HostName();
  std::error_code ignored;
  if (share_) std::filesystem::create_directories(own, ignored);
  Strings paths;
  for (int slot = 0; slot < spec_.ranks; ++slot) {
    const int local_rank = checked_.placement.first_local_rank() + slot;
    paths.push_back(share_ ? (own / absl::StrCat("rank-", local_rank, ".log")).string()
                           : folder_.LogPath(slot));
  }
  return paths;
}

absl::Status TrainingRun::ChooseKeeper(const decision::Formed& group) {
  const Member* keeper = share_->KeeperIn(group);
  if (keeper == nullptr) return absl::OkStatus();
  if (keeper->id.node != share_->node()) {
    ReleaseFolder();
    if (std::exchange(keeper_, keeper->id.host) != keeper_)
      OnNote(
          absl::StrCat(keeper_, " keeps ", folder_.path().string(), ", which this machine shares"));
    return absl::OkStatus();
  }
  if (keeps_) return absl::OkStatus();
  const bool is_first = !share_->was_claimed();
  if (!is_first) {
    damaged_.clear();
    LS_TRY(folder_.Adopt());
    const std::vector<int64_t> steps =
        folder_.keeps_other_run() ? std::vector<int64_t>() : folder_.directory().Steps();
    if (!steps.empty()) saved_step_ = std::ranges::max(steps);
  } else {
    LS_TRY(BeginFolder());
    may_be_ahead_ = came_late_;
  }
  LS_TRY(share_->Claim());
  keeps_ = true;
  keeper_.clear();
  folder_.NoteCoordinator(contact_);
  for (const auto& damage : std::exchange(damaged_, {})) SetAside(damage);
  WriteHeldLines(is_first);
  return absl::OkStatus();
}

void TrainingRun::WriteHeldLines(bool is_first_keeper) {
  const auto step_of = [](const std::string& line) -> std::optional<int64_t> {
    const std::optional<RunEvent> event = ParseEvent(line);
    const auto* step = event ? event->As<RunEvent::Step>() : nullptr;
    return step != nullptr ? std::optional(step->report.step) : std::nullopt;
  };
  const int64_t written = step_of(folder_.metrics().FindLast([&](const std::string& line) {
                            return step_of(line).has_value();
                          })).value_or(0);
  bool is_new = is_first_keeper;
  for (const RunEvent& event : std::exchange(held_lines_, {})) {
    const auto* step = event.As<RunEvent::Step>();
    const auto* eval = event.As<EvalReport>();
    is_new |= (step != nullptr && step->report.step > written) ||
              (eval != nullptr && eval->step >= written);
    if (is_new) AddEvent(event);
  }
}

// They would push this job's checkpoints off the shelf, and win the next --resume.
void TrainingRun::SetAsideAbandoned(int64_t step) {
  if (!std::exchange(may_be_ahead_, false)) return;
  saved_step_.reset();
  for (const int64_t saved :
       folder_.keeps_other_run() ? std::vector<int64_t>() : folder_.directory().Steps()) {
    if (saved <= step) {
      saved_step_ = std::max(saved_step_.value_or(0), saved);
    } else {
      SetAside({saved, absl::StrCat(folder_.directory().PathOf(saved).string(),
                                    " is ahead of the job, which went on from an earlier "
                                    "checkpoint without this machine")});
    }
  }
}

// By listing the folder, which makes a network file system look again.
bool TrainingRun::SeesModel() const {
  std::error_code ignored;
  for (const std::filesystem::directory_entry& entry :
       std::filesystem::directory_iterator(folder_.path(), ignored)) {
    if (entry.path().filename() == run_file::kModel) return entry.is_regular_file(ignored);
  }
  return false;
}

void TrainingRun::ReleaseFolder() {
  if (std::exchange(keeps_, false)) folder_.Release();
}

// If the job goes on, another machine that sees the folder has the last word there.
void TrainingRun::CloseFolder(EndStatus status, bool is_over) {
  if (share_ && (!share_->holds_claim() || (!is_over && share_->is_shared()))) ReleaseFolder();
  if (!keeps_) return;
  AddEvent(EndEvent(last_step_, status));
  if (const int64_t lost = folder_.metrics().Close(); lost > 0) {
    progress_->PrintLine(absl::StrCat("Warning: the last ", Plural(lost, "line"), " of ",
                                      run_file::kMetrics, " did not fit on the disk"));
  }
  folder_.RemoveUnfinishedFiles();
  if (share_) share_->RemoveAllMarks();
}

void TrainingRun::SetAside(const CheckpointDirectory::Damage& damage) {
  if (!keeps_ || folder_.keeps_other_run()) return;
  const absl::Status moved = folder_.directory().SetAside(damage.step);
  WarnOfFile(damage.step, absl::StrCat(damage.message, "; ",
                                       moved.ok() ? "it has been set aside" : moved.message()));
}

ExitCode TrainingRun::Run(Machine& machine) {
  spec_.worker.folder = folder_.path();
  spec_.log_paths = LogPaths();
  for (const auto& damage :
       keeps_ ? std::exchange(damaged_, {}) : std::vector<CheckpointDirectory::Damage>())
    SetAside(damage);
  const absl::StatusOr<Outcome> outcome = SuperviseAfterTrials(spec_, machine, *this);
  const bool is_over =
      outcome.ok() && outcome->ending && (!outcome->has_departed || outcome->ending->finished);
  if (share_ && !share_->holds_claim()) ReleaseFolder();
  if (is_over && outcome->ending->finished && !keeper_.empty() && !SeesModel())
    model_ = absl::NotFoundError(keeper_ + " says why");
  const bool is_done = model_ ? model_->ok() : is_over && outcome->ending->finished;
  const auto [code, message] =
      is_done ? std::pair(ExitCode::kDone, std::string()) : Explain(outcome);
  CloseFolder(is_done                      ? EndStatus::kDone
              : code == ExitCode::kStopped ? EndStatus::kStopped
                                           : EndStatus::kFailed,
              is_over);
  if (!last_best_.ok()) {
    progress_->PrintLine(absl::StrCat("Warning: ", run_file::kBest,
                                      " is not the best evaluation's, which could not be saved"));
  }
  if (spec_.worker.profiles && profile_.empty() && keeper_.empty()) {
    progress_->PrintLine(
        "Warning: there is no profile, as the run ended before its steps were timed");
  }
  progress_.reset();
  std::cout << profile_;
  if (!is_done) return PrintError(code, absl::AbortedError(message));
  if (last_eval_) std::cout << "Final evaluation: " << FormatEval(*last_eval_) << "\n";
  if (!model_) {
    std::cout << "The job has finished, and " << (keeper_.empty() ? "another machine" : keeper_)
              << " has saved its model\n";
    return code;
  }
  std::cout << "Saved " << (folder_.path() / run_file::kModel).string() << "\n";
  const absl::Status exported = ExportModel(*checked_.plan, folder_.path());
  return exported.ok() ? code : PrintError(ExitCode::kFailed, exported);
}

std::pair<ExitCode, std::string> TrainingRun::Explain(const absl::StatusOr<Outcome>& outcome) {
  const auto failed = [&](std::string_view why) {
    return std::pair(ExitCode::kFailed, absl::StrCat(why, DescribeSaved()));
  };
  if (absl::IsCancelled(outcome.status()))
    return {ExitCode::kStopped, absl::StrCat(outcome.status().message(), DescribeSaved())};
  if (share_ && !keeps_ && absl::IsInvalidArgument(outcome.status()))
    return {ExitCode::kBadInput, std::string(outcome.status().message())};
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
    AddEvent(FaultEvent(*failure, "stop", absl::Now(), outcome->during));
    return failed(failure->status.message());
  }
  const std::string why = DescribeStop(*outcome);
  if (!keeps_) return {ExitCode::kStopped, why + DescribeSaved()};
  if (!last_save_.ok())
    return failed(absl::StrCat(why, ", but could not save: ", last_save_.message()));
  if (folder_.is_as_found()) {
    return {ExitCode::kStopped,
            why + " before its first step" + DescribeSaved() + ", so repeat this command"};
  }
  return {ExitCode::kStopped,
          why + (saved_step_ ? "" : " before the first step") + DescribeSaved()};
}

std::string TrainingRun::DescribeStop(const Outcome& outcome) const {
  if (outcome.has_departed) return "left the job on " + *outcome.stop_signal;
  const std::optional<int> left = outcome.ending->too_few_ranks;
  if (!left || outcome.stop_signal) return "stopped by " + outcome.stop_signal.value_or("a signal");
  const std::string start = absl::StrCat("stopped with ", Plural(*left, "rank"), " left, ");
  if (!checked_.outlives_ranks) return start + "as MPI cannot go on without the others";
  if (*left < checked_.file.min_ranks)
    return absl::StrCat(start, "fewer than cluster.min_ranks (", checked_.file.min_ranks, ")");
  return absl::StrCat(start, "on fewer machines than the ", checked_.placement.min_nodes,
                      " of --nodes");
}

std::string TrainingRun::DescribeSaved() const {
  if (!keeps_) return keeper_.empty() ? "" : "; " + keeper_ + " keeps the run folder";
  if (folder_.is_as_found()) return "; the earlier run is unchanged";
  if (!saved_step_) return "";
  return absl::StrCat("; step ", *saved_step_, " is saved in ",
                      folder_.directory().PathOf(*saved_step_).string(),
                      ", and --resume goes on from there");
}

absl::Status TrainingRun::OnRecord(const Record& record) {
  if (const auto* connected = std::get_if<Connected>(&record)) {
    AddEvent(MembershipEvent(group_, formed_at_, connected->communicator));
    return absl::OkStatus();
  }
  const auto& event = std::get<RunEvent>(record);
  const bool speaks = !checked_.placement.is_quiet();
  if (const auto* fault = event.As<RunEvent::Fault>(); fault && speaks)
    progress_->PrintLine("Warning: " + fault->message);
  if (const auto* step = event.As<RunEvent::Step>()) {
    LS_TRY(folder_.TakeOver());
    SetAsideAbandoned(step->report.step - 1);
    last_step_ = step->report.step;
    if (speaks) progress_->AddStep(step->report, step->seconds);
  }
  if (const auto* eval = event.As<EvalReport>()) {
    last_eval_ = *eval;
    if (speaks)
      progress_->PrintLine(absl::StrCat("eval at step ", eval->step, ": ", FormatEval(*eval)));
  }
  AddEvent(event);
  return absl::OkStatus();
}

void TrainingRun::OnFault(absl::Time time, const decision::Survived& fault, const Strings& during) {
  if (!checked_.placement.is_quiet()) progress_->PrintLine(WarningOf(fault));
  AddEvent(FaultEvent(fault.failure, fault.must_stop ? "stop" : "reform", time, during));
}

void TrainingRun::OnStall(absl::Time time, const Failure& stall) {
  if (!checked_.placement.is_quiet())
    progress_->PrintLine(absl::StrCat("Warning: ", stall.status.message()));
  AddEvent(FaultEvent(stall, "warn", time, {}));
}

absl::Status TrainingRun::OnAssignment(const Machine& machine) {
  contact_ = {machine.address(), share_ ? "" : machine.placement().access.token};
  if (!share_) {
    folder_.NoteCoordinator(contact_);
    return absl::OkStatus();
  }
  if (machine.assignment().node == share_->node()) return absl::OkStatus();
  came_late_ = machine.missed_round().has_value();
  ReleaseFolder();
  return share_->Mark(machine.assignment());
}

void TrainingRun::OnNote(const std::string& text) {
  if (!checked_.placement.is_quiet()) progress_->PrintLine("Note: " + text);
}

absl::Status TrainingRun::OnGroup(absl::Time time, const decision::Formed& group) {
  if (group.generation > 1 && !checked_.placement.is_quiet() &&
      !std::ranges::equal(group.members, group_.members, {}, &Member::pid, &Member::pid)) {
    progress_->PrintLine("Now on " + Plural(std::ssize(group.members), "rank"));
  }
  group_ = group;
  formed_at_ = time;
  return share_ ? ChooseKeeper(group) : absl::OkStatus();
}

absl::Status TrainingRun::OnNotice(const Notice& notice) {
  if (const auto* written = std::get_if<notice::Written>(&notice)) {
    SetAsideAbandoned(written->step);
    if (keeps_) Publish(*written);
  } else if (const auto* damaged = std::get_if<notice::Damaged>(&notice)) {
    SetAside({damaged->step, damaged->message});
  } else if (const auto* loaded = std::get_if<notice::Loaded>(&notice)) {
    if (group_.generation > 1 && (came_late_ || last_step_ > checked_.plan->job().start.steps)) {
      progress_->PrintLine(
          absl::StrCat("No rank has kept the state; going on from step ", loaded->step + 1));
    }
    last_step_ = loaded->step;
    saved_step_ = loaded->step > 0 ? std::optional(loaded->step) : std::nullopt;
  } else if (const auto* note = std::get_if<notice::Note>(&notice)) {
    OnNote(note->text);
  } else if (const auto* profiles = std::get_if<notice::Profiles>(&notice)) {
    if (const absl::Status kept = KeepProfile(*profiles); !kept.ok())
      progress_->PrintLine(absl::StrCat("Warning: --profile: ", kept.message()));
  } else if (const auto* finding = std::get_if<notice::Finding>(&notice)) {
    return OnRecord(FindingEvent(finding->fault, finding->step, "warn", ""));
  }
  return absl::OkStatus();
}

absl::Status TrainingRun::KeepProfile(const notice::Profiles& profiles) {
  LS_TRY_ASSIGN(const Profile profile, CombineProfiles(profiles.ranks));
  if (profile.steps < profiled_steps_) return absl::OkStatus();  // Each group sends one.
  profiled_steps_ = profile.steps;
  std::ostringstream table;
  PrintProfile(table, profile);
  profile_ = table.str();
  if (!keeps_) return absl::OkStatus();
  const std::string path = folder_.path() / run_file::kTrace;
  LS_TRY(ReplaceFile(path, FormatTrace(profile), kUnfinished));
  absl::StrAppend(&profile_, "\nSaved ", path, ", which ui.perfetto.dev opens\n");
  return absl::OkStatus();
}

// Before any weights, which are of no use without it.
absl::Status TrainingRun::RecordData() {
  if (has_recorded_data_) return absl::OkStatus();
  LS_TRY(folder_.TakeOver());
  LS_TRY(ReplaceFile(folder_.path() / run_file::kData,
                     FormatDataRecord(checked_.plan->data().record), kUnfinished));
  has_recorded_data_ = true;
  return absl::OkStatus();
}

void TrainingRun::Publish(const notice::Written& written) {
  absl::Status status = written.error;
  if (status.ok()) status = RecordData();
  if (written.file == notice::Written::File::kModel) {
    if (status.ok()) status = folder_.PublishModel(written.draft);
    if (!model_ || !model_->ok()) model_ = status;
    return;
  }
  const bool is_best = written.file == notice::Written::File::kBest;
  if (status.ok())
    status = is_best ? folder_.PublishBest(written.draft)
                     : folder_.PublishCheckpoint(written.draft, written.step);
  (is_best ? last_best_ : last_save_) = status;
  if (status.ok() && !is_best) {
    saved_step_ = std::max(saved_step_.value_or(0), written.step);
    const absl::Status pruned = folder_.directory().Prune(checked_.file.job.checkpoint.keep);
    if (!pruned.ok()) WarnOfFile(written.step, std::string(pruned.message()));
  }
  if (status.ok()) return;
  WarnOfFile(written.step,
             absl::StrCat("at step ", written.step, ", the ",
                          is_best ? "best weights were" : "checkpoint was",
                          " not saved: ", status.message(), "; what was saved before is kept"));
}

void TrainingRun::OnStopping(const std::string& signal, bool others_go_on) {
  if (checked_.placement.is_quiet()) return;
  progress_->PrintLine(
      absl::StrCat("Got ", signal, ": saving, then ",
                   others_go_on ? "leaving the job to the other machines" : "stopping",
                   signal == "SIGINT" ? " (Ctrl-C again stops at once)" : ""));
}

void TrainingRun::OnWorkerGone(int pid) {
  if (keeps_) folder_.RemoveDrafts(run_file::DraftSuffix(pid));
}

void TrainingRun::AddEvent(const RunEvent& event) {
  if (!keeps_) {
    held_lines_.push_back(event);
    if (held_lines_.size() > kMostHeldLines) held_lines_.pop_front();
    return;
  }
  const auto warn_once = [&](const absl::Status& status, bool& lags, const char* name,
                             const char* outlook) {
    if (std::exchange(lags, !status.ok()) || status.ok()) return;
    progress_->PrintLine(absl::StrCat("Warning: ", (folder_.path() / name).string(), ": ",
                                      status.message(), outlook));
  };
  warn_once(folder_.metrics().Append(FormatEvent(event)), metrics_lag_, run_file::kMetrics,
            "; its lines are held until there is room");
  warn_once(folder_.ShowInTensorBoard(event), tensorboard_lags_, run_file::kTensorBoard,
            "; training goes on, and its events are held until they can be written");
}

void TrainingRun::WarnOfFile(int64_t step, const std::string& message) {
  progress_->PrintLine("Warning: " + message);
  AddEvent(FaultEvent(
      {.kind = fault::kBadCheckpoint, .step = step, .status = absl::DataLossError(message)}, "warn",
      absl::Now(), {}));
}

}  // namespace lockstep
