// A rank of `lockstep train`. Its session, and so its state, lasts from group to group.

#include "core/base/text.h"
#include "core/train/state_files.h"
#include "launcher/system/log.h"
#include "launcher/worker/model_task.h"
#include "launcher/worker/training_observer.h"

namespace lockstep {
namespace {

// The launcher owns the run folder, so a worker tells it of all that happens there.
class LauncherAsOwner : public StateFiles::Owner {
 public:
  explicit LauncherAsOwner(LauncherChannel& launcher) : launcher_(launcher) {}

  absl::StatusOr<SaveStep> PlanSave(const SaveRequest& request) override {
    return launcher_.PlanSave(request);
  }
  absl::Status Publish(const Draft& draft) override {
    if (draft.error.ok()) {
      Log("wrote ", draft.place.filename().string(), " in ",
          absl::ToDoubleMilliseconds(draft.writing), " ms; training paused for ",
          absl::ToDoubleMilliseconds(draft.pause), " ms");
    }
    return launcher_.Notify(
        notice::Written{draft.kind, draft.step, draft.path.filename(), draft.error});
  }
  absl::Status OnDamage(const CheckpointDirectory::Damage& damage) override {
    return launcher_.Notify(notice::Damaged{damage.step, damage.message});
  }
  absl::Status OnLoad(int64_t step) override { return launcher_.Notify(notice::Loaded{step}); }
  absl::Status OnNote(const std::string& note) override {
    return launcher_.Notify(notice::Note{note});
  }

 private:
  LauncherChannel& launcher_;
};

// Shows in the worker's activity when it is writing, for the message if it is lost meanwhile.
class WatchedStateFiles : public StateFiles {
 public:
  WatchedStateFiles(const WorkerParts& parts, const JobPlan& plan, Owner& owner)
      : StateFiles(plan, parts.config.folder,
                   {parts.config.run, parts.config.job_text, parts.config.fingerprints,
                    DescribePlatform(parts.device)},
                   owner),
        activity_(parts.activity) {}

  absl::Status Write(const Snapshot& snapshot) override {
    activity_.SetWriting(true);
    absl::Status status = StateFiles::Write(snapshot);
    activity_.SetWriting(false);
    return status;
  }

 private:
  const Activity& activity_;
};

class TrainingTask : public ModelTask {
 public:
  explicit TrainingTask(const WorkerParts& parts) : ModelTask(parts), owner_(parts.launcher) {}

  absl::Status Prepare() {
    LS_TRY(Plan(Mode::kTraining));
    files_.emplace(parts_, *plan_, owner_);
    LS_TRY_ASSIGN(SnapshotMemory snapshot,
                  SnapshotMemory::In(Fd(parts_.config.snapshot_descriptor), plan_->layout()));
    LS_TRY_ASSIGN(session_, Session::Create(*plan_, parts_.device, *files_, std::move(snapshot)));
    observer_.emplace(parts_, *plan_, session_->replica());
    return absl::OkStatus();
  }

  // A save that is under way holds a state from before any error, so it is worth finishing.
  void Finish() override { session_->saver().Wait().IgnoreError(); }

  absl::Status SaveAlone() override {
    const std::optional<RunPosition>& position = session_->replica().position_if_any();
    if (!position) return absl::OkStatus();
    parts_.activity.SetStep(position->steps);
    LS_TRY_ASSIGN(const Range writers, parts_.launcher.Enter(kNoGroup));
    if (writers.size() == 0) return absl::OkStatus();
    parts_.activity.Enter(Activity::Phase::kSave);
    return session_->SaveAlone(repairs_.has_finding());
  }

 private:
  absl::Status BeginGroup(const Group& group, Range writers) override {
    Saver& saver = session_->saver();
    Replica& replica = session_->replica();
    saver.Inspect();
    LS_TRY_ASSIGN(
        const Repairs::Agreement agreement,
        repairs_.Agree(*group.rendezvous,
                       {saver.agreed_step(), saver.holds_unsaved_best(), replica.position_if_any()},
                       [&] { return saver.RollBack(replica); }));
    if (repairs_.is_device_faulty()) return absl::OkStatus();
    // Best weights that only some machines hold must be on disk before the others count on them,
    // and so must a checkpoint before the ranks look for the newest.
    awaits_save_ = agreement.unsaved_best || agreement.is_state_lost;
    // Saves must go on while the coordinator is away, and shards are too large for it.
    PeerChannel channel = {group.background};
    if (parts_.config.is_in_cluster || plan_->layout().is_sharded()) {
      LS_TRY_ASSIGN(channel, ConnectPeerChannel(parts_.registry, group.rendezvous, parts_.device));
    }
    must_wait_ = group.assignment.must_wait;
    saver.Attach(channel, writers);
    is_first_writer_ = writers.size() > 0 && writers.begin == group.rendezvous->rank();
    files_->SetRole(is_first_writer_, parts_.config.came_late);
    if (parts_.config.profiles) profiler_.emplace();
    if (!agreement.is_state_lost || !replica.position_if_any() || !is_first_writer_)
      return absl::OkStatus();
    return owner_.OnNote(absl::StrCat("no rank has kept the state; going on from step ",
                                      replica.position().steps + 1, " with the last snapshot"));
  }

  Timeline* timeline() override { return profiler_ ? &profiler_->timeline() : nullptr; }

  absl::StatusOr<Next> Work(const RankContext& rank, bool must_stop) override {
    observer_->BeginGroup(rank, profiler_ ? &*profiler_ : nullptr, is_first_writer_);
    absl::StatusOr<Next> next = Train(rank, must_stop);
    observer_->EndGroup();
    repairs_.Note(session_->saver().status(), parts_.activity.step());
    // A damaged weight can make a sum look wrong, and the link must not take the blame.
    if (Repairs::CanTry(next.status()))
      repairs_.Note(session_->replica().Verify(), parts_.activity.step());
    return next;
  }

  absl::StatusOr<Next> Train(const RankContext& rank, bool must_stop) {
    if (awaits_save_) LS_TRY(session_->saver().Wait());
    if (plan_->job().checkpoint.best && !must_stop) LS_TRY(ShareBest(rank.rendezvous));
    if (must_stop) return session_->Run(rank, *observer_, Next::kStop);
    if (!must_wait_) return session_->Run(rank, *observer_);
    if (is_first_writer_) {
      LS_TRY(
          owner_.OnNote(absl::StrCat("with only ", Plural(rank.rendezvous.size(), "rank"),
                                     " left, the job saves its state and waits for replacements")));
    }
    return session_->Run(rank, *observer_, Next::kRegroup);
  }

  // Later evaluations must beat the best weights that the group has, and no others.
  absl::Status ShareBest(Rendezvous& rendezvous) {
    LS_TRY_ASSIGN(const CommunicatorDef* tcp, parts_.registry.Find<CommunicatorDef>("tcp"));
    const auto connect = [&] { return tcp->connect(rendezvous, parts_.device, nullptr); };
    LS_TRY_ASSIGN(const std::optional<double> value, files_->ShareBest(rendezvous, connect));
    if (!session_->replica().position_if_any()) return absl::OkStatus();
    const std::optional<double> known = std::exchange(session_->replica().position().best, value);
    const bool is_lost =
        known &&
        (!value || (plan_->job().checkpoint.best->maximize ? value < known : value > known));
    return is_lost && is_first_writer_
               ? owner_.OnNote(
                     "no machine that is left has the best weights so far, so later "
                     "evaluations need not beat them")
               : absl::OkStatus();
  }

  LauncherAsOwner owner_;
  std::optional<WatchedStateFiles> files_;
  std::unique_ptr<Session> session_;
  std::optional<TrainingObserver> observer_;

  // These belong to the present group.
  std::optional<Profiler> profiler_;
  bool is_first_writer_ = false;  // Of the ranks that may write to this machine's run folder.
  bool awaits_save_ = false;      // For the one that an earlier group left unfinished.
  bool must_wait_ = false;        // As in Assignment.
};

}  // namespace

TaskOrError CreateTrainingTask(const WorkerParts& parts) {
  auto task = std::make_unique<TrainingTask>(parts);
  LS_TRY(task->Prepare());
  return task;
}

}  // namespace lockstep
