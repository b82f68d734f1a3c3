#include "launcher/run/folder_keeper.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "core/base/text.h"
#include "launcher/run/adapter_export.h"
#include "launcher/run/generation_config.h"

namespace lockstep {

FolderKeeper::FolderKeeper(const JobPlan& plan, RunFolder& folder, RunLog& log, Console& console,
                           Options options)
    : plan_(plan),
      folder_(folder),
      log_(log),
      console_(console),
      options_(std::move(options)),
      state_{.is_in_cluster = options_.is_in_cluster, .saved_step = options_.saved_step},
      retries_(folder.output(), [this](const std::string& text) { WarnOfFile(step_, text); }) {
  if (options_.is_in_cluster) share_.emplace(folder.path());
  // The export warns of settings that cannot be read.
  const auto generation = ReadGenerationConfig(plan.job(), plan.data().record.tokenizer);
  std::map<std::string, std::string> records = {
      {run_file::kData, FormatDataRecord(plan.data().record)}};
  if (generation.ok() && !generation->path.empty())
    records[run_file::kGeneration] = generation->Format();
  if (plan.job().model.lora)
    records[run_file::kBaseModel] = FormatBaseModel(plan.job(), folder.path());
  if (const auto& graph = plan.job().model.graph_file) records[run_file::kGraph] = graph->text;
  if (!options_.import_record.empty()) records[run_file::kImport] = options_.import_record;
  folder.SetTexts(options_.job_text, std::move(records));
}

FolderState FolderKeeper::state() const {
  FolderState state = state_;
  state.is_as_found = folder_.is_as_found();
  const OutputFolder& output = folder_.output();
  if (state.saved_step)
    state.saved_path = output.Show(folder_.directory().PathOf(*state.saved_step).string());
  if (output.name() != output.given_name()) state.new_name = output.name();
  state.is_rescued = output.is_rescued();
  return state;
}

absl::Status FolderKeeper::Begin() {
  if (absl::Status begun = folder_.Begin(options_.inputs); !begun.ok()) {
    if (!share_ && folder_.is_as_found()) folder_.RemoveUnfinishedFiles();
    return folder_.output().Show(begun);
  }
  SetKeeping(true);
  return absl::OkStatus();
}

void FolderKeeper::SetKeeping(bool keeps) {
  state_.is_kept_here = keeps;
  keeps ? log_.StartWriting() : log_.StopWriting();
}

void FolderKeeper::Release() {
  if (!keeps()) return;
  SetKeeping(false);
  folder_.Release();
}

absl::Status FolderKeeper::OnAssignment(const NodeAssignment& assignment, bool came_late,
                                        RunFolder::Contact contact) {
  contact_ = std::move(contact);
  if (!share_) {
    folder_.NoteCoordinator(contact_);
    return absl::OkStatus();
  }
  if (assignment.node == share_->node()) return absl::OkStatus();
  came_late_ = came_late;
  Release();
  return share_->Mark(assignment);
}

absl::Status FolderKeeper::OnGroup(const decision::Formed& group) {
  const Member* keeper = share_ ? share_->KeeperIn(group) : nullptr;
  if (keeper == nullptr) return absl::OkStatus();
  keeper_node_ = keeper->id.node;
  if (keeper->id.node == share_->node()) return keeps() ? absl::OkStatus() : BecomeKeeper();
  Release();
  if (std::exchange(state_.other_keeper, keeper->id.host) != keeper->id.host) {
    console_.Note(absl::StrCat(keeper->id.host, " keeps ", folder_.name().string(),
                               ", which this machine shares"));
  }
  return absl::OkStatus();
}

absl::Status FolderKeeper::BecomeKeeper() {
  if (!folder_.output().CheckIsHeld().ok()) {  // The next save goes to a rescue folder.
    SetKeeping(true);
    state_.other_keeper.clear();
    return absl::OkStatus();
  }
  const bool is_first = !share_->was_claimed();
  if (is_first) {
    LS_TRY(Begin());
    may_be_ahead_ = came_late_;
  } else {
    options_.damaged.clear();  // The first keeper has set them aside.
    LS_TRY(folder_.Adopt());
    NoteNewestStep();
  }
  LS_TRY(share_->Claim());
  SetKeeping(true);
  state_.other_keeper.clear();
  folder_.NoteCoordinator(contact_);
  SetAsideDamaged();
  log_.WriteHeldEvents(is_first);
  return absl::OkStatus();
}

std::vector<int64_t> FolderKeeper::OwnSteps() const {
  return folder_.keeps_other_run() ? std::vector<int64_t>() : folder_.directory().Steps();
}

absl::Status FolderKeeper::OnStep(int64_t step) {
  step_ = step;
  if (folder_.is_as_found() && folder_.output().CheckIsHeld().ok()) LS_TRY(folder_.TakeOver());
  SetAsideAbandoned(step - 1);
  return absl::OkStatus();
}

void FolderKeeper::OnLoaded(int64_t step) {
  state_.saved_step = step > 0 ? std::optional(step) : std::nullopt;
}

bool FolderKeeper::WantsState(int64_t step) {
  if (step <= plan_.job().start.steps) return false;
  if (share_ && !share_->holds_claim()) {
    Release();
    state_.is_guest =
        !share_->IsClaimedBy(keeper_node_) || folder_.has_keeper() || !BecomeKeeper().ok();
    if (state_.is_guest) NoteNewestStep();
  }
  return step > state_.saved_step.value_or(0);
}

void FolderKeeper::OnWritten(const notice::Written& written) {
  SetAsideAbandoned(written.step);
  // A checkpoint has a name of its own, so a guest's replaces nothing that the keeper writes.
  if (!keeps() && !(state_.is_guest && written.file == notice::Written::File::kCheckpoint)) return;
  step_ = written.step;
  notice::Written& fate = attempt_.emplace_back(written);
  fate.error = folder_.output().Show(Publish(written));
  if (!fate.error.ok() && !written.draft.empty()) folder_.RemoveDrafts(written.draft);
  retries_.Note(fate.error);
  // What is in a rescue folder counts only once all of it is.
  if (!folder_.output().is_on_trial()) NoteFate(fate);
}

void FolderKeeper::SetAsideDamaged() {
  if (!keeps()) return;
  for (const auto& damage : std::exchange(options_.damaged, {})) SetAside(damage);
}

void FolderKeeper::SetAside(const CheckpointDirectory::Damage& damage) {
  if (!keeps() || folder_.keeps_other_run()) return;
  const absl::Status moved = folder_.directory().SetAside(damage.step);
  WarnOfFile(damage.step, absl::StrCat(damage.message, "; ",
                                       moved.ok() ? "it has been set aside" : moved.message()));
}

// Checkpoints that are ahead of the job would count as the newest. Pruning would then remove the
// job's own, and the next --resume would take the wrong one.
void FolderKeeper::SetAsideAbandoned(int64_t step) {
  if (!std::exchange(may_be_ahead_, false)) return;
  state_.saved_step.reset();
  for (const int64_t saved : OwnSteps()) {
    if (saved <= step) {
      state_.saved_step = std::max(state_.saved_step.value_or(0), saved);
    } else {
      SetAside({saved, absl::StrCat(folder_.directory().PathOf(saved).string(),
                                    " is ahead of the job, which went on from an earlier "
                                    "checkpoint without this machine")});
    }
  }
}

// Brings back the files by which others find this job, in a folder that lacks them.
void FolderKeeper::Reclaim() {
  if (!Exists(folder_.path() / run_file::kCoordinator)) folder_.NoteCoordinator(contact_);
  if (share_ && !share_->was_claimed()) share_->MarkAndClaim().IgnoreError();
}

absl::Status FolderKeeper::Publish(const notice::Written& written) {
  LS_TRY(written.error);
  LS_TRY(folder_.output().CheckIsHeld());
  const absl::Status complete = folder_.Complete();
  if (!absl::IsDataLoss(complete)) LS_TRY(complete);
  if (!complete.ok()) WarnOfFile(written.step, std::string(complete.message()));
  if (keeps()) Reclaim();
  if (written.file == notice::Written::File::kModel) return folder_.PublishModel(written.draft);
  if (written.file == notice::Written::File::kBest) return folder_.PublishBest(written.draft);
  LS_TRY(folder_.PublishCheckpoint(written.draft, written.step));
  if (!keeps()) return absl::OkStatus();
  const absl::Status pruned = folder_.directory().Prune(plan_.job().checkpoint.keep);
  if (!pruned.ok()) WarnOfFile(written.step, std::string(pruned.message()));
  return absl::OkStatus();
}

SaveStep FolderKeeper::PlanSave(const SaveRequest& request) {
  if (!keeps() && !state_.is_guest) return SaveStep::kUnsaved;
  if (request.is_first) attempt_.clear();
  const SaveStep step = retries_.Next(request);
  if (step == SaveStep::kWrite) attempt_.clear();
  if (step == SaveStep::kSaved) {
    for (const notice::Written& written : attempt_) NoteFate(written);
    if (folder_.output().is_rescued()) NoteNewestStep();
  }
  if (step != SaveStep::kUnsaved) return step;
  const bool wrote_at_home = !retries_.is_retrying();
  const absl::Status& cause = retries_.cause();
  if (!request.is_periodic() && attempt_.empty()) state_.checkpoint = cause;
  const auto warn = [&](std::string_view what) {
    WarnOfFile(step_, absl::StrCat(AtStep(step_), what, " not saved: ", cause.message(),
                                   "; what was saved before is kept"));
  };
  if (!wrote_at_home) warn("the state was");
  for (const notice::Written& written : attempt_) {
    if (!wrote_at_home || written.error.ok() || written.file == notice::Written::File::kModel)
      continue;
    warn(written.file == notice::Written::File::kBest ? "the best weights were"
                                                      : "the checkpoint was");
  }
  return step;
}

void FolderKeeper::NoteFate(const notice::Written& written) {
  if (written.file == notice::Written::File::kModel) {
    if (!state_.model || !state_.model->ok()) state_.model = written.error;
  } else if (written.file == notice::Written::File::kBest) {
    state_.best = written.error;
  } else {
    state_.checkpoint = written.error;
    if (written.error.ok())
      state_.saved_step = std::max(state_.saved_step.value_or(0), written.step);
  }
}

void FolderKeeper::NoteNewestStep() {
  const std::vector<int64_t> steps = OwnSteps();
  state_.saved_step = steps.empty() ? std::nullopt : std::optional(steps.front());
}

void FolderKeeper::WarnOfFile(int64_t step, const std::string& text) {
  const std::string message = folder_.output().Show(text);
  console_.Warn(message);
  log_.Add(FaultEvent(
      {.kind = fault::kBadCheckpoint, .step = step, .status = absl::DataLossError(message)}, "warn",
      absl::Now(), {}));
}

// It lists the folder, because that makes a network file system refresh its cache.
bool FolderKeeper::SeesModel() const {
  std::error_code ignored;
  for (const std::filesystem::directory_entry& entry :
       std::filesystem::directory_iterator(folder_.path(), ignored)) {
    if (entry.path().filename() == run_file::kModel) return entry.is_regular_file(ignored);
  }
  return false;
}

void FolderKeeper::LookAgain(bool has_finished) {
  folder_.output().ForgetTrials(run_file::kModel);
  if (has_finished && !state_.model && !state_.checkpoint.ok()) state_.model = state_.checkpoint;
  if (keeps() && !folder_.output().CheckIsHeld().ok()) {
    state_.saved_step.reset();
    if (state_.checkpoint.ok()) state_.checkpoint = folder_.output().CheckIsHeld();
    if (state_.model && state_.model->ok()) state_.model = state_.checkpoint;
    return;
  }
  if (share_ && !share_->holds_claim()) Release();
  if (has_finished && !state_.other_keeper.empty() && !SeesModel())
    state_.model = absl::NotFoundError(state_.other_keeper + " says why");
}

void FolderKeeper::Close(int64_t last_step, EndStatus status, bool is_over) {
  // If the job goes on, another machine that sees the folder will write the last event there.
  if (share_ && (!share_->holds_claim() || (!is_over && share_->is_shared()))) Release();
  if (!keeps()) return;
  log_.Close(last_step, status);
  if (!folder_.output().CheckIsHeld().ok()) return;
  folder_.RemoveUnfinishedFiles();
  if (share_) share_->RemoveAllMarks();
}

}  // namespace lockstep
