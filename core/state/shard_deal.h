// Who owns which shards of the state, and which copies a new group goes on from. These are the
// decisions of the protocol in sharded_state.h. They are pure, and run under a seeded simulator.

#ifndef LOCKSTEP_CORE_STATE_SHARD_DEAL_H_
#define LOCKSTEP_CORE_STATE_SHARD_DEAL_H_

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace lockstep {

// With this many, a rank's share of the state is below 2%. Further ranks own none.
inline constexpr int kMostShards = 128;

// Each shard's owners. In a new deal there are two, unless the group has one rank. The first sums
// the shard's gradient and sends its weights, and no rank is the first of two shards.
using ShardOwners = std::vector<std::vector<int>>;

// Gives one shard to each of as many ranks as can have their twin on another machine. So if one
// machine has most of the ranks, some of its ranks own none. There are at least `fewest` shards if
// there are as many ranks, even if twins must then share a machine. `machines` has each rank's id.
ShardOwners DealShards(std::span<const uint64_t> machines, int fewest);

// The shards of one deal that a rank, or a machine's snapshot, holds.
struct ShardClaim {
  bool is_whole() const { return std::cmp_equal(shards.count(), count); }

  uint64_t deal = 0;  // Differs for every deal. It is 0 if there is no claim.
  int64_t count = 0;  // Of all the deal's shards.
  std::bitset<kMostShards> shards;
};

// What a rank brings to a group.
struct ShardOffer {
  int64_t steps = 0;
  int64_t skipped = 0;
  // 1 if it entered the next step's ballot, and so can make that step without its peers.
  int64_t can_roll_forward = 0;
  std::array<ShardClaim, 2> claims;  // The second is a new deal that is not confirmed.
};

// A whole state: copies of all the shards of one deal, after one step.
struct ShardSource {
  // Gives the claim with which the offer takes part, if it does, perhaps after it rolls forward.
  const ShardClaim* ClaimIn(const ShardOffer& offer) const;

  uint64_t deal = 0;
  int64_t steps = 0;
  int64_t skipped = 0;
  ShardOwners owners;
};

// Takes the furthest whole state, in the deal that can best survive a further loss. It gives
// nothing if no state is whole.
std::optional<ShardSource> ChooseSource(std::span<const ShardOffer> offers);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_STATE_SHARD_DEAL_H_
