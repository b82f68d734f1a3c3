#ifndef LOCKSTEP_CORE_STATE_SAVER_H_
#define LOCKSTEP_CORE_STATE_SAVER_H_

#include <array>
#include <climits>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/base/arithmetic.h"
#include "core/state/replica.h"

namespace lockstep {

// The files to make from one snapshot. With none, the replicas are only compared.
struct SaveOrder {
  RunPosition position;
  bool checkpoint = false;
  bool best = false;
  bool model = false;
  bool is_last = false;  // The ranks end after it, and so the state is lost unless it is saved.
};

struct Snapshot {
  SaveOrder order;
  std::span<const char> arena;  // As in HostState.
  absl::Duration pause;         // How long training waited for it.
};

// Compares and saves the training state while training goes on. Every rank copies its state to host
// memory. Then, in the background, they compare hashes and one rank for each disk writes the files.
// The next group finishes a save whose writer was lost. All keep the last audited copy that they
// agreed on, and can roll back to it. A state that fails its running checksum is never copied.
class Saver {
 public:
  // Runs on the saver's thread. An error from it ends the group, so it should deal itself with a
  // file that cannot be written.
  using Write = std::function<absl::Status(const Snapshot&)>;

  // How many copies of the state a saver holds in host memory. A rank that is always alone has
  // nobody to disagree with, so each new copy may overwrite the agreed one.
  static int CopiesFor(int max_ranks) { return max_ranks > 1 ? 2 : 1; }

  // Takes the memory for its 1 or 2 copies now, so that a save only has to copy. With one, RollBack
  // is safe only for a rank that is alone.
  static absl::StatusOr<std::unique_ptr<Saver>> Create(const StateLayout& layout, int copies,
                                                       Device& device, Write write);
  // The group must have ended, or the save be done.
  ~Saver();

  // These three are collective calls. Attach comes first in each group, with a channel that nothing
  // else uses. Save first waits for the previous save to finish.
  //
  // `writers` are the ranks that can write to this rank's disk; the first that has a snapshot does.
  void Attach(std::shared_ptr<Rendezvous> channel, Range writers = {0, INT_MAX});
  absl::Status Save(Replica& replica, const SaveOrder& order);
  absl::Status Wait();

  // These never block. The status is an error if a save has failed in this group, and a
  // replica_mismatch fault if the hashes differed.
  absl::Status status() const;
  bool is_busy() const;
  bool holds_unsaved_best() const;
  std::optional<int64_t> agreed_step() const;

  // If there is no agreed copy yet, makes one from a replica that has just been synchronized and
  // whose state is audited.
  absl::Status KeepFirstCopy(Replica& replica);
  // Puts the agreed copy back. If there is none, or it has been damaged, the replica forgets its
  // state. Call it before Attach.
  absl::Status RollBack(Replica& replica);

 private:
  struct Slot {
    Buffer memory;
    Snapshot snapshot;
    StateChecksums checksums;
  };

  Saver(const StateLayout& layout, Write write) : layout_(layout), write_(std::move(write)) {}
  absl::Status Fill(Slot& slot, Replica& replica, const SaveOrder& order);
  bool IsIntact(const Slot& slot) const;
  void Serve();
  absl::Status SaveWithPeers(Rendezvous& channel, Range writers, Slot* own);

  const StateLayout& layout_;
  const Write write_;
  std::array<Slot, 2> slots_;  // The second may have no memory.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Slot* agreed_ = nullptr;
  Slot* unsaved_ = nullptr;  // The snapshot that is yet to be written. It may be the agreed one.
  std::shared_ptr<Rendezvous> channel_;
  Range writers_;
  bool asked_ = false;
  bool busy_ = false;
  bool stopping_ = false;
  absl::Status status_;
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SAVER_H_
