#ifndef LOCKSTEP_CORE_TRAIN_SAVER_H_
#define LOCKSTEP_CORE_TRAIN_SAVER_H_

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/train/replica.h"

namespace lockstep {

// The files to make from one snapshot.
struct SaveOrder {
  RunPosition position;
  bool checkpoint = false;
  bool best = false;
  bool model = false;
};

struct Snapshot {
  SaveOrder order;
  std::span<const char> arena;  // As in HostState.
  absl::Duration pause;         // How long training waited for it.
};

// Saves the training state while training goes on. Every rank copies its state to host memory.
// Then, in the background, they compare hashes and one of them writes. All keep their copies until
// that is done, so the next group finishes a save whose writer was lost.
class Saver {
 public:
  // Runs on the saver's thread. A file that cannot be written is its own matter: an error from it
  // ends the group.
  using Write = std::function<absl::Status(const Snapshot&)>;

  // Takes all its memory now, so that a save is only a copy.
  static absl::StatusOr<std::unique_ptr<Saver>> Create(Device& device, size_t bytes, Write write);
  // The group must have ended, or the save be done.
  ~Saver();

  // Collective calls, all three. Attach comes first in each group, with a channel that nothing else
  // uses. Save waits for the previous save to finish, if it has not.
  void Attach(std::shared_ptr<Rendezvous> channel);
  absl::Status Save(Replica& replica, const SaveOrder& order);
  absl::Status Wait();

  // An error if a save has failed in this group. Never blocks.
  absl::Status status() const;

 private:
  Saver(Buffer memory, Write write) : memory_(std::move(memory)), write_(std::move(write)) {}
  void Serve();
  absl::Status SaveWithPeers(Rendezvous& channel);

  const Buffer memory_;
  const Write write_;
  std::optional<Snapshot> unsaved_;  // Belongs to the thread while it is asked or busy.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Rendezvous> channel_;
  bool asked_ = false;
  bool busy_ = false;
  bool stopping_ = false;
  absl::Status status_;
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_SAVER_H_
