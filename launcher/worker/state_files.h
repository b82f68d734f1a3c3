#ifndef LOCKSTEP_LAUNCHER_WORKER_STATE_FILES_H_
#define LOCKSTEP_LAUNCHER_WORKER_STATE_FILES_H_

#include <atomic>
#include <filesystem>

#include "core/state/checkpoint_directory.h"
#include "core/state/saver.h"
#include "launcher/protocol/channel.h"
#include "launcher/protocol/messages.h"

namespace lockstep {

// A worker's dealings with the run folder. It writes under temporary names only, and the launcher
// publishes what it reports, so a worker that has been evicted can spoil nothing.
class StateFiles {
 public:
  StateFiles(const JobPlan& plan, std::filesystem::path folder, Provenance provenance,
             LauncherChannel& launcher);

  // A collective call. One rank gets the state: from the run's newest whole checkpoint on any
  // machine, or the initial one if there is none. `writers` are the ranks that keep this machine's
  // folder.
  absl::StatusOr<std::optional<HostState>> Load(Rendezvous& rendezvous, Range writers,
                                                bool came_late) const;

  // Fails only if the launcher cannot be told how it went.
  absl::Status Write(const Snapshot& snapshot);

  // That of the weights on the disk.
  std::optional<double> ReadBestValue() const;
  // Whether the latest best weights could not be written. It says so once.
  bool TakeUnsavedBest() { return best_is_unsaved_.exchange(false); }

 private:
  absl::StatusOr<HostState> Read(const std::optional<Checkpoint>& checkpoint) const;
  absl::Status WriteAndNotify(notice::Written::File kind, const std::filesystem::path& place,
                              const Snapshot& snapshot);
  absl::Status WriteWeights(const std::string& path, std::span<const char> arena,
                            Metadata metadata) const;
  Metadata BestLabel() const;

  const JobPlan& plan_;
  const std::filesystem::path folder_;
  const CheckpointDirectory directory_;
  const Provenance provenance_;
  LauncherChannel& launcher_;
  int64_t writes_ = 0;
  std::atomic<bool> best_is_unsaved_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_STATE_FILES_H_
