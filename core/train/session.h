// The training loop, for the program and for the C++ API.

#ifndef LOCKSTEP_CORE_TRAIN_SESSION_H_
#define LOCKSTEP_CORE_TRAIN_SESSION_H_

#include <chrono>
#include <memory>
#include <optional>

#include "core/state/saver.h"
#include "core/train/trainer.h"

namespace lockstep {

// Where a session's state comes from, and where it is saved.
class StateStore {
 public:
  virtual ~StateStore() = default;

  // A collective call, made when no rank of a group holds a state. It gives one to at least one
  // rank.
  virtual absl::StatusOr<std::optional<StoredState>> Load(Rendezvous& rendezvous) = 0;
  // Runs on the saver's thread, on one rank for each disk.
  virtual absl::Status Write(const Snapshot& snapshot) = 0;
  // Runs on the saver's thread of any rank; see ShardService::WriteShard.
  virtual absl::StatusOr<WrittenFile> WriteShard(const std::string& draft, const ShardMap& map,
                                                 int shard, const ArenaSource& arena) = 0;

  // True, once, after best weights could not be written.
  virtual bool TakeUnsavedBest() = 0;
  // The metric of the best weights that are on the disk.
  virtual std::optional<double> ReadBestValue() const = 0;
};

// Follows one rank's training in one group, on that rank's thread. An error ends the loop.
class SessionObserver {
 public:
  virtual ~SessionObserver() = default;

  // Both owners of a shard were lost, and the group has gone back to the snapshot or has loaded a
  // state. OnSynchronized follows.
  virtual absl::Status OnShardLost(bool /*has_loaded*/) { return absl::OkStatus(); }
  // The replica holds the group's state.
  virtual void OnSynchronized() {}
  // Comes for each kernel that runs in place of a faster one, alike on all ranks.
  virtual void OnFallback(const Fallback& /*fallback*/) {}
  // Every kernel is prepared, and the first ballot comes next.
  virtual void OnReady() {}

  // Gives this rank's part of the next ballot: `stop`, `depart`, `regroup`, and its work in the
  // previous step. The session fills in the rest.
  virtual absl::StatusOr<Votes> Vote() { return Votes{}; }
  // Comes after each ballot, before the session acts on it. It may make collective calls.
  virtual absl::Status OnBallot(const Votes& /*sum*/) { return absl::OkStatus(); }

  virtual absl::Status BeforeStep(int64_t /*step*/) { return absl::OkStatus(); }
  // Sees the gradient as a GradientTap does.
  virtual absl::Status OnGradient(Stream& /*stream*/, Region& /*gradient*/) {
    return absl::OkStatus();
  }
  // The step has been committed or skipped.
  virtual void OnStep(const StepReport& /*report*/) {}
  // Follows OnStep unless the run ends for too many skipped steps. It may make collective calls.
  virtual absl::Status AfterStep(const StepReport& /*report*/, const Votes& /*own*/,
                                 const Votes& /*sum*/) {
    return absl::OkStatus();
  }

  virtual void BeforeEvaluation() {}
  virtual void OnEvaluation(const EvalReport& /*report*/) {}
  virtual void BeforeSave() {}
};

// One rank's training, from the first step to the last: it steps, evaluates and saves as the job
// and the ranks' votes say. It keeps the state from one group to the next.
class Session {
 public:
  // Why Run has returned. The state has been saved, except for kRegroup.
  enum class Outcome {
    kFinish,
    kStop,     // All ranks stop before the last step.
    kDepart,   // This rank leaves a job that goes on.
    kRegroup,  // The rank goes on in the next group.
  };

  // The plan, the device and the store must outlive the session. A machine's ranks share
  // `snapshot`.
  static absl::StatusOr<std::unique_ptr<Session>> Create(const JobPlan& plan, Device& device,
                                                         StateStore& store,
                                                         SnapshotMemory snapshot);

  // A collective call, which trains in one group. Attach the saver to that group first. With
  // `at_once`, the ranks only agree on the state, save it, and end with that outcome. After an
  // error the session can run in another group.
  absl::StatusOr<Outcome> Run(const RankContext& rank, SessionObserver& observer,
                              std::optional<Outcome> at_once = std::nullopt);

  // Saves a checkpoint with no group, for a rank that holds a state and is about to exit. Its last
  // group must have ended. With `has_finding`, or if the state fails its running checksum, it saves
  // the audited snapshot. A sharded state is saved by the rank that adds the last shard to the
  // snapshot.
  absl::Status SaveAlone(bool has_finding);

  Replica& replica() { return *replica_; }
  Saver& saver() { return *saver_; }

 private:
  using Clock = std::chrono::steady_clock;

  Session(const JobPlan& plan, StateStore& store) : plan_(plan), store_(store) {}

  absl::Status Synchronize(const RankContext& rank, SessionObserver& observer, bool trains);
  absl::StatusOr<Outcome> Train(Trainer& trainer, Rendezvous& rendezvous,
                                SessionObserver& observer);
  absl::StatusOr<Votes> VoteAfter(int64_t step, SessionObserver& observer);
  absl::Status CountSkips(const StepReport& report);
  absl::Status ForgetUnsavedBest(Rendezvous& rendezvous);
  absl::Status Evaluate(Trainer& trainer, SessionObserver& observer, SaveOrder& order);
  absl::Status Settle(Trainer& trainer, const Votes& votes, SessionObserver& observer);
  absl::Status AuditWithoutTraining(const RankContext& rank);
  absl::Status Audit(Trainer& trainer);
  absl::Status Save(const SaveOrder& order, SessionObserver& observer);
  absl::StatusOr<Outcome> SaveAndEnd(Outcome outcome, SessionObserver& observer);
  absl::StatusOr<Outcome> AuditSaveAndEnd(Trainer& trainer, Outcome outcome,
                                          SessionObserver& observer);
  RunPosition& position() { return replica_->position(); }

  const JobPlan& plan_;
  StateStore& store_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Saver> saver_;
  // Each was due while a save was under way.
  bool comparison_is_owed_ = false;
  bool audit_is_owed_ = false;
  // These two belong to the present group.
  bool has_audits_ = false;
  Communicator* peers_ = nullptr;
  int skips_in_a_row_ = 0;
  Clock::time_point last_checkpoint_ = Clock::now();
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_SESSION_H_
