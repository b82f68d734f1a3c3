#ifndef LOCKSTEP_CORE_STATE_REPLICA_H_
#define LOCKSTEP_CORE_STATE_REPLICA_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/state/frozen_arena.h"
#include "core/state/mirrored_variables.h"
#include "core/state/running_checksum.h"
#include "core/state/sharded_state.h"
#include "core/state/state_versions.h"
#include "core/state/weights.h"

namespace lockstep {

// All that training needs to go on, before it has been read.
struct StoredState {
  RunPosition position;
  ArenaReader read;  // The state arena; see StateLayout.
};

// What a reproducible result depends on beside the job: the build, the processor and the threads.
std::string DescribePlatform(const Device& device);

// How Replica::Synchronize treats a sharded state.
struct ShardOptions {
  int fewest = 1;  // See ShardedState::Agree.
  // If false, the shards stay where they are and none are loaded, so no rank needs more memory. All
  // ranks may then be left with no state.
  bool deals = true;
  // Every rank calls this, if it is set, once some shard is found to be lost. It may restore a
  // state.
  std::function<absl::Status()> on_loss;
};

// One rank's copy of the training state, or of its mirrored part and some shards. It outlives the
// groups that the rank is in.
class Replica {
 public:
  // All three must outlive the replica. It loads the frozen weights now, and holds no state until
  // Synchronize.
  static absl::StatusOr<std::unique_ptr<Replica>> Create(const StateLayout& layout,
                                                         FrozenWeights& frozen, Device& device);
  ~Replica();

  // A collective call, the first in each group. Afterwards every rank holds the state of the one
  // that had come furthest. If none had any, all call `load`, which must give a state on at least
  // one. An error costs no rank the state that it had. A rank that has no state, or has just
  // restored one, also repairs its frozen arena.
  absl::Status Synchronize(const RankContext& rank,
                           absl::FunctionRef<absl::StatusOr<std::optional<StoredState>>()> load,
                           const ShardOptions& options = {});

  // A collective call. A replica_mismatch fault if this rank's state fails Verify, or if ranks at
  // the latest step hold different states.
  absl::StatusOr<StateVersions> CompareWithPeers(Rendezvous& rendezvous);

  // Takes the mirrored part.
  absl::Status Restore(const RunPosition& position, std::span<const char> arena);
  // Gives up the state, so that Synchronize takes a peer's or loads one.
  void Forget();

  // See RunningChecksum. Verify also checks the frozen arena, and is OK if the replica holds no
  // state.
  absl::Status Judge();
  absl::Status Verify();
  RunningChecksum& checksum() { return *checksum_; }

  Stream& stream() { return *stream_; }
  MirroredVariables& variables() { return variables_; }
  // Null unless the state is sharded.
  ShardedState* shards() { return shards_.get(); }
  const StateLayout& layout() const { return layout_; }
  Region& frozen() { return frozen_->region(); }
  const std::optional<RunPosition>& position_if_any() const { return position_; }
  RunPosition& position() { return position_.value(); }

 private:
  Replica(const StateLayout& layout, Device& device, std::unique_ptr<Stream> stream)
      : layout_(layout),
        stream_(std::move(stream)),
        variables_(device, *stream_, layout.mirrored_bytes()) {}
  absl::Status Load(const RankContext& rank, const std::optional<StoredState>& state);
  absl::Status AgreeOnShards(Rendezvous& rendezvous, const ShardOptions& options);
  // Whether damage to the frozen arena could have spoiled the state.
  bool DependsOnFrozen() const { return position_ && position_->steps != restored_step_; }
  absl::Status SynchronizeFrozen(Rendezvous& rendezvous);

  const StateLayout& layout_;
  std::unique_ptr<Stream> stream_;
  MirroredVariables variables_;
  std::unique_ptr<RunningChecksum> checksum_;
  std::unique_ptr<ShardedState> shards_;
  std::unique_ptr<FrozenArena> frozen_;
  std::optional<RunPosition> position_;
  std::optional<int64_t> restored_step_;  // Set from Restore until the next Synchronize.
  int rank_ = 0;                          // In the latest group.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_REPLICA_H_
