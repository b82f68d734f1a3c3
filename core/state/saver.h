#ifndef LOCKSTEP_CORE_STATE_SAVER_H_
#define LOCKSTEP_CORE_STATE_SAVER_H_

#include <climits>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/collective/peer_rendezvous.h"
#include "core/state/replica.h"
#include "core/state/shard_service.h"
#include "core/state/shard_snapshots.h"
#include "core/state/snapshot.h"

namespace lockstep {

// Compares and saves the training state. The ranks compare checksums of their states, and only if
// those agree does each copy a slice into its machine's snapshot. Then, while training goes on, one
// rank for each disk writes the files. The next group finishes a save whose writer was lost. The
// ranks can roll back to a snapshot that was audited. A state that fails its running checksum is
// never copied.
//
// A shard is compared between its owners, and copied into the snapshots of their machines. All
// ranks then serve the writers through a ShardService.
class Saver {
 public:
  // Runs on the saver's thread. An error from it ends the group, so it should deal itself with a
  // file that cannot be written.
  using Write = std::function<absl::Status(const Snapshot&)>;

  // `memory` is for the layout, which must outlive the saver.
  static absl::StatusOr<std::unique_ptr<Saver>> Create(
      const StateLayout& layout, SnapshotMemory memory, Device& device, Write write,
      ShardService::WriteShard write_shard = nullptr);
  // The group must have ended, or the save be done.
  ~Saver();

  // Finds out what earlier groups, which this rank may not have been in, left in the snapshot. It
  // reads the mirrored part, and shards that have yet to be saved. Call it between groups, when no
  // rank can be copying.
  void Inspect();
  // Puts an audited snapshot back. If there is none, or it has been damaged, the replica forgets
  // its state. Call it after Inspect and before Attach.
  absl::Status RollBack(Replica& replica);

  // Makes a checkpoint due of a snapshot that is whole, audited, and of one of those steps, unless
  // it has had one. Call it after Inspect and before Attach.
  void OrderCheckpoint(Range steps);

  // These four are collective calls. Attach comes first in each group. `writers` are the ranks that
  // can write to this rank's disk; the first that has the snapshot does. `peers` is null for a rank
  // that has no group.
  void Attach(PeerChannel channel, Range writers = {0, INT_MAX});
  // Takes a snapshot on each machine that has none to roll back to, if the state is audited. Shards
  // are copied on all machines, since only together can those have a whole snapshot.
  absl::Status KeepFirstCopy(Replica& replica, Communicator* peers);
  // First waits for the previous save. It gives a replica_mismatch fault if the states differ. A
  // state that is neither audited nor due to be written is only compared. Once any rank gets OK,
  // all machines have their copy. After an error a machine may have none.
  // A rank with no group adds its shards to those that others have copied at the same step, and
  // the files are written once all are there.
  absl::Status Save(Replica& replica, const SaveOrder& order, Communicator* peers);
  absl::Status Wait();

  // These never block. The status is an error if a save has failed in this group, and a
  // DamageFault if the snapshot was not what had been copied.
  absl::Status status() const;
  bool is_busy() const;
  bool holds_unsaved_best() const;
  // Of the snapshot that RollBack would put back.
  std::optional<int64_t> agreed_step() const;
  // Whether a checkpoint was given up, as the machines that are left lack some of its shards, and
  // none has been taken since.
  bool owes_checkpoint() const;

 private:
  // What this rank knows of its machine's snapshot.
  struct Held {
    SnapshotLabel label;
    bool is_unsaved = false;
    absl::Duration pause;
    SnapshotSlice own;  // These two are what this rank has copied.
    std::vector<int> own_shards;
  };

  Saver(const StateLayout& layout, SnapshotMemory memory, Device& device, Write write,
        ShardService::WriteShard write_shard)
      : layout_(layout),
        memory_(std::move(memory)),
        device_(device),
        write_(std::move(write)),
        write_shard_(std::move(write_shard)) {}
  std::optional<Held> held() const;
  void Hold(const std::optional<Held>& held);
  absl::StatusOr<std::span<const uint64_t>> ChecksumPieces(Replica& replica);
  absl::StatusOr<std::optional<Held>> Take(Replica& replica, const SaveOrder& order,
                                           Communicator* peers, bool replaces);
  absl::StatusOr<ShardCopies> CompareShards(const ShardChecksums& own, int64_t step,
                                            Communicator* peers) const;
  absl::Status CopySlice(Replica& replica, Range pieces);
  absl::Status Check(const SnapshotSlice& slice, int rank) const;
  absl::Status CheckOwnCopies(const Held& held, int rank) const;
  void Serve();
  absl::Status SaveWithPeers(const PeerChannel& channel, Range writers,
                             const std::optional<Held>& held);
  // Leaves `service` empty unless the ranks' `unsaved` snapshots make a whole state.
  absl::Status OpenShardService(const PeerChannel& channel, const SnapshotLabel* unsaved,
                                std::optional<ShardService>& service);

  const StateLayout& layout_;
  const SnapshotMemory memory_;
  Device& device_;
  const Write write_;
  const ShardService::WriteShard write_shard_;
  Region checksums_;                   // Pinned, with one for each piece.
  Buffer pinned_slice_;                // The part of the snapshot that this rank last copied to.
  std::vector<Buffer> pinned_shards_;  // The same for shards, in the present group.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Held> held_;
  PeerChannel channel_;
  Range writers_;
  // What the thread has yet to begin: to check the slice of a new snapshot, and to meet the other
  // ranks' threads and write what is unsaved.
  bool must_check_ = false;
  bool must_save_ = false;
  bool owes_checkpoint_ = false;
  bool busy_ = false;
  bool stopping_ = false;
  absl::Status status_;
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SAVER_H_
