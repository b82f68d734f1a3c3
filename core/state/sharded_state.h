// A rank's shards from group to group. A new group goes through these parts, and may end in any:
//
//   1. Agree. The ranks exchange offers and choose a source (shard_deal.h). A rank that is a step
//      behind it rolls forward. Each drops whatever is not part of it.
//   2. Deal. Each rank receives its shards of a new deal into new memory. After a barrier at which
//      the checksums balance, it holds both deals. After a second, it drops the old one.
//
// So at any moment one of the deals has all its copies, and shards of different steps never mix.

#ifndef LOCKSTEP_CORE_STATE_SHARDED_STATE_H_
#define LOCKSTEP_CORE_STATE_SHARDED_STATE_H_

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/state/mover.h"
#include "core/state/shard_deal.h"
#include "core/state/shard_set.h"
#include "core/state/state_versions.h"
#include "core/state/weights.h"

namespace lockstep {

class ShardedState {
 public:
  // All three must outlive it.
  ShardedState(const StateLayout& layout, Device& device, Stream& stream)
      : layout_(layout), device_(device), stream_(stream) {}

  enum class Found { kWholeState, kPartOfOne, kNothing };
  // A collective call. It moves `position` on if the rank rolls forward, and clears it if the rank
  // has no part in a whole state. With fewer than `fewest` shards, two would not fit on this rank.
  absl::StatusOr<Found> Agree(Rendezvous& rendezvous, std::optional<RunPosition>& position,
                              int fewest);

  // These two are collective calls that follow Agree. Deal takes the whole state that it found.
  // Load takes one from the first rank that has a reader, and gives `mirrored` the rest of it
  // there. It returns whether this is that rank.
  absl::Status Deal(const RankContext& rank);
  absl::StatusOr<bool> Load(const RankContext& rank, const ArenaReader* read, ArenaSink mirrored);

  // Keeps the commit of a step whose ballot this rank has entered, but not come through. The next
  // Agree makes it, if another rank has.
  void KeepUnconfirmed(std::function<absl::Status()> commit) { unconfirmed_ = std::move(commit); }
  // Replaces all that the rank holds.
  void Hold(uint64_t deal, std::shared_ptr<ShardSet> set);
  void Forget();

  absl::Status Judge(int rank);
  absl::Status Verify(int rank);

  // These three describe the rank's first deal, which is its only one after Agree or Deal.
  ShardSet& set() { return *deals_.front().set; }
  ShardClaim claim() const { return deals_.front().Claim(); }
  const ShardOwners& owners() const { return owners_; }

 private:
  struct Dealt {
    ShardClaim Claim() const;

    uint64_t deal;
    std::shared_ptr<ShardSet> set;
  };

  std::vector<int> NextShardsOf(int rank) const;
  absl::Status Confirm(Rendezvous& rendezvous, Mover& mover, std::shared_ptr<ShardSet> set);

  const StateLayout& layout_;
  Device& device_;
  Stream& stream_;
  std::vector<Dealt> deals_;
  ShardOwners owners_;
  std::function<absl::Status()> unconfirmed_;
  // The deal that Agree has planned for the present group.
  uint64_t next_deal_ = 0;
  ShardOwners next_owners_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SHARDED_STATE_H_
