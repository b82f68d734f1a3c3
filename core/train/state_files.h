#ifndef LOCKSTEP_CORE_TRAIN_STATE_FILES_H_
#define LOCKSTEP_CORE_TRAIN_STATE_FILES_H_

#include <atomic>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/state/checkpoint_directory.h"
#include "core/state/frozen_file.h"
#include "core/train/session.h"

namespace lockstep {

// Gives settings as text, for saved files to compare. How they are spelt must never change.
std::string SpellAttrs(const Attrs& attrs);

namespace run_file {

inline constexpr const char* kBest = "best.safetensors";
inline constexpr const char* kJob = "job.yaml";
inline constexpr const char* kModel = "model.safetensors";
// A finished run's model, while that run is being made longer.
inline constexpr const char* kPreviousModel = "model.previous.safetensors";

// The end of the name of each draft that the process `pid` writes.
inline std::string DraftSuffix(int pid) { return absl::StrCat("-", pid, kUnfinished); }

}  // namespace run_file

// A file or folder that has been written under a temporary name.
struct Draft {
  enum class Kind { kCheckpoint, kBest, kModel };

  Kind kind;
  int64_t step;
  std::filesystem::path place;  // Its final name.
  std::filesystem::path path;
  absl::Status error;      // If it could not be written. Nothing is then left at `path`.
  absl::Duration writing;  // How long the write took.
  absl::Duration pause;    // How long training paused for the snapshot.
};

// A writer asks the folder's owner what to do before and after each attempt to save a snapshot.
struct SaveRequest {
  enum class Occasion { kPeriodic, kStop, kFinish };

  bool is_periodic() const { return occasion == Occasion::kPeriodic; }

  Occasion occasion = Occasion::kPeriodic;
  bool is_first = true;  // No attempt has been made yet.
};

enum class SaveStep {
  kWrite,    // Write all of the snapshot's files, and ask again.
  kWait,     // Ask again shortly.
  kSaved,    // They have all been published.
  kUnsaved,  // Go on without them.
};

// A session's state in a run folder. It writes drafts only, and the folder's owner publishes them,
// so a rank that has been evicted can spoil nothing.
class StateFiles : public StateStore {
 public:
  // The folder's owner. Its errors end the group.
  class Owner {
   public:
    virtual ~Owner() = default;

    // These two run on the saver's thread.
    virtual absl::StatusOr<SaveStep> PlanSave(const SaveRequest& request) = 0;
    virtual absl::Status Publish(const Draft& draft) = 0;
    virtual absl::Status OnDamage(const CheckpointDirectory::Damage& damage) = 0;
    // The group starts from the state after `step`.
    virtual absl::Status OnLoad(int64_t step) = 0;
    virtual absl::Status OnNote(const std::string& note) = 0;
  };

  // The plan and the owner must outlive it.
  StateFiles(const JobPlan& plan, std::filesystem::path folder, Provenance provenance,
             Owner& owner);

  // Says, for the next Load, whether this rank is the one that reads this folder, and whether its
  // machine joined a job that was already running.
  void SetRole(bool reads, bool came_late) {
    reads_ = reads;
    came_late_ = came_late;
  }

  // Takes the run's newest whole checkpoint in any rank's folder, or else the initial state.
  absl::StatusOr<std::optional<StoredState>> Load(Rendezvous& rendezvous) override;
  absl::Status Write(const Snapshot& snapshot) override;
  absl::StatusOr<WrittenFile> WriteShard(const std::string& draft, const ShardMap& map, int shard,
                                         const ArenaSource& arena) override;
  bool TakeUnsavedBest() override { return best_is_unsaved_.exchange(false); }
  std::optional<double> ReadBestValue() const override;

  // A collective call, made while no best weights are being saved. It gives the job's best weights
  // to each rank that reads a folder which lacks them, and that rank writes them with its next
  // files. It returns their value. `connect` is called only if they have to be sent, and must
  // give a communicator of host memory.
  using Connect = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Communicator>>()>;
  absl::StatusOr<std::optional<double>> ShareBest(Rendezvous& rendezvous, Connect connect);

 private:
  absl::StatusOr<std::optional<StoredState>> LoadNewest(Rendezvous& rendezvous);
  absl::Status ShowFolder(const absl::Status& status) const;
  absl::Status WriteDrafts(const Snapshot& snapshot);
  void HoldBest(const Snapshot& snapshot);
  absl::StatusOr<StoredState> Read(const std::optional<Checkpoint>& checkpoint) const;
  absl::StatusOr<StoredState> StateOf(const Checkpoint& checkpoint) const;
  absl::Status WriteDraft(Draft::Kind kind, const std::filesystem::path& place,
                          const Snapshot& snapshot);
  absl::Status WriteAt(const std::filesystem::path& path, Draft::Kind kind,
                       const Snapshot& snapshot);
  absl::Status ProvideFrozenFile(const std::filesystem::path& draft);
  void EndAttempt();
  Metadata BestLabel() const;
  Metadata LabelOfBest(const RunPosition& position) const;
  // Gives nothing unless the file is whole, and its value is comparable with this run's.
  std::optional<double> ValueOfBest(const absl::StatusOr<WeightsFile>& file) const;
  absl::StatusOr<WeightsFile> OpenBest() const;

  const JobPlan& plan_;
  const std::filesystem::path folder_;
  const CheckpointDirectory directory_;
  const Provenance provenance_;
  Owner& owner_;
  bool reads_ = false;
  bool came_late_ = false;
  int64_t attempts_ = 0;
  // The frozen file that this attempt to save has written, if any, and how that went.
  std::filesystem::path frozen_draft_;
  absl::Status frozen_status_;
  std::atomic<bool> best_is_unsaved_ = false;
  // The bytes of a best.safetensors that the folder lacks, without the frozen tensors. Every save
  // tries to write them.
  std::string held_best_;
  mutable std::mutex held_best_mutex_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_STATE_FILES_H_
