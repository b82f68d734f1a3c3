#include "launcher/run/folder_keeper.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "launcher/run/generation_config.h"

namespace lockstep {

FolderKeeper::FolderKeeper(const JobPlan& plan, RunFolder& folder, RunLog& log, Console& console,
                           Options options)
    : plan_(plan),
      folder_(folder),
      log_(log),
      console_(console),
      options_(std::move(options)),
      state_{.is_in_cluster = options_.is_in_cluster, .saved_step = options_.saved_step} {
  if (options_.is_in_cluster) share_.emplace(folder.path());
  // The export warns of settings that cannot be read.
  const auto generation = ReadGenerationConfig(plan.job(), plan.data().record.tokenizer);
  if (generation.ok() && !generation->path.empty()) generation_ = generation->Format();
}

FolderState FolderKeeper::state() const {
  FolderState state = state_;
  state.is_as_found = folder_.is_as_found();
  if (state.saved_step) state.saved_path = folder_.directory().PathOf(*state.saved_step).string();
  return state;
}

absl::Status FolderKeeper::Begin() {
  if (absl::Status begun = folder_.Begin(options_.job_text, options_.inputs); !begun.ok()) {
    if (!share_) folder_.RemoveUnfinishedFiles();
    return begun;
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
    console_.Note(absl::StrCat(keeper->id.host, " keeps ", folder_.path().string(),
                               ", which this machine shares"));
  }
  return absl::OkStatus();
}

absl::Status FolderKeeper::BecomeKeeper() {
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

void FolderKeeper::NoteNewestStep() {
  if (const std::vector<int64_t> steps = OwnSteps(); !steps.empty())
    state_.saved_step = std::ranges::max(steps);
}

absl::Status FolderKeeper::OnStep(int64_t step) {
  LS_TRY(folder_.TakeOver());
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
        !share_->IsClaimedBy(keeper_node_) || !folder_.TryLock() || !BecomeKeeper().ok();
    if (state_.is_guest) NoteNewestStep();
  }
  return step > state_.saved_step.value_or(0);
}

void FolderKeeper::OnWritten(const notice::Written& written) {
  SetAsideAbandoned(written.step);
  if (keeps()) Publish(written);
  if (state_.is_guest) PublishAsGuest(written);
}

// A checkpoint has a name of its own, so it replaces nothing that the keeper writes.
void FolderKeeper::PublishAsGuest(const notice::Written& written) {
  if (written.file != notice::Written::File::kCheckpoint) return;
  const CheckpointDirectory directory = folder_.directory();
  absl::Status status = written.error;
  if (status.ok()) status = WriteDataRecord();
  if (status.ok()) status = directory.Publish(directory.folder() / written.draft, written.step);
  NoteNewestStep();
  if (state_.saved_step < written.step)
    console_.Warn(absl::StrCat("the checkpoint was not saved: ", status.message()));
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

// data.json comes before any weights, which are of no use without it.
absl::Status FolderKeeper::WriteDataRecord() {
  if (has_data_record_) return absl::OkStatus();
  LS_TRY(folder_.TakeOver());
  LS_TRY(ReplaceFile(folder_.path() / run_file::kData, FormatDataRecord(plan_.data().record),
                     kUnfinished));
  if (!generation_.empty()) {
    LS_TRY(ReplaceFile(folder_.path() / run_file::kGeneration, generation_, kUnfinished));
  }
  has_data_record_ = true;
  return absl::OkStatus();
}

void FolderKeeper::Publish(const notice::Written& written) {
  absl::Status status = written.error;
  if (status.ok()) status = WriteDataRecord();
  if (written.file == notice::Written::File::kModel) {
    if (status.ok()) status = folder_.PublishModel(written.draft);
    if (!state_.model || !state_.model->ok()) state_.model = status;
    return;
  }
  const bool is_best = written.file == notice::Written::File::kBest;
  if (status.ok())
    status = is_best ? folder_.PublishBest(written.draft)
                     : folder_.PublishCheckpoint(written.draft, written.step);
  (is_best ? state_.best : state_.checkpoint) = status;
  if (status.ok() && !is_best) {
    state_.saved_step = std::max(state_.saved_step.value_or(0), written.step);
    const absl::Status pruned = folder_.directory().Prune(plan_.job().checkpoint.keep);
    if (!pruned.ok()) WarnOfFile(written.step, std::string(pruned.message()));
  }
  if (status.ok()) return;
  WarnOfFile(written.step,
             absl::StrCat("at step ", written.step, ", the ",
                          is_best ? "best weights were" : "checkpoint was",
                          " not saved: ", status.message(), "; what was saved before is kept"));
}

void FolderKeeper::WarnOfFile(int64_t step, const std::string& message) {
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
  if (share_ && !share_->holds_claim()) Release();
  if (has_finished && !state_.other_keeper.empty() && !SeesModel())
    state_.model = absl::NotFoundError(state_.other_keeper + " says why");
}

void FolderKeeper::Close(int64_t last_step, EndStatus status, bool is_over) {
  // If the job goes on, another machine that sees the folder will write the last event there.
  if (share_ && (!share_->holds_claim() || (!is_over && share_->is_shared()))) Release();
  if (!keeps()) return;
  log_.Close(last_step, status);
  folder_.RemoveUnfinishedFiles();
  if (share_) share_->RemoveAllMarks();
}

}  // namespace lockstep
