#include "core/state/shard_deal.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

namespace lockstep {

// Owners are taken from the machines in turn, and are then listed machine by machine. A twin is
// half of that list away, and so on another machine, unless one machine has more than half of the
// list.
ShardOwners DealShards(std::span<const uint64_t> machines, int fewest) {
  struct Place {
    int turn;   // Among its machine's ranks.
    int first;  // Its machine's first rank.
    int rank;
  };
  const int ranks = static_cast<int>(machines.size());
  std::map<uint64_t, std::vector<int>> by_machine;
  std::vector<Place> places;
  int largest = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<int>& local = by_machine[machines[rank]];
    local.push_back(rank);
    places.push_back({static_cast<int>(local.size()) - 1, local.front(), rank});
    largest = std::max(largest, places.back().turn + 1);
  }
  const int apart = largest == ranks ? ranks : 2 * (ranks - largest);
  const int count = std::min({std::max(apart, fewest), ranks, kMostShards});
  std::ranges::stable_sort(places, {}, &Place::turn);
  places.resize(count);
  std::ranges::stable_sort(places, {}, &Place::first);

  ShardOwners owners(count);
  for (int shard = 0; shard < count; ++shard) {
    owners[shard] = {places[shard].rank};
    if (count > 1) owners[shard].push_back(places[(shard + count / 2) % count].rank);
  }
  return owners;
}

const ShardClaim* ShardSource::ClaimIn(const ShardOffer& offer) const {
  if (offer.steps != steps && offer.steps + offer.can_roll_forward != steps) return nullptr;
  const auto* const claim = std::ranges::find(offer.claims, deal, &ShardClaim::deal);
  return claim == offer.claims.end() ? nullptr : claim;
}

// A step counts only if some rank has made it. That rank has come through the ballot, so all others
// of its deal had entered it with the same gradient. Likewise, a deal is some rank's first claim
// only once all ranks have received it. One that may have reached only some is the last resort.
std::optional<ShardSource> ChooseSource(std::span<const ShardOffer> offers) {
  std::set<uint64_t> confirmed;
  std::set<uint64_t> newer;
  for (const ShardOffer& offer : offers) {
    confirmed.insert(offer.claims[0].deal);
    newer.insert(offer.claims[1].deal);
  }
  const auto merit = [&](const ShardSource& source) {
    const bool has_all_copies =
        std::ranges::all_of(source.owners, [](const auto& ranks) { return ranks.size() > 1; });
    return std::tuple(source.steps, has_all_copies, confirmed.contains(source.deal),
                      newer.contains(source.deal));
  };
  std::optional<ShardSource> best;
  std::set<std::pair<uint64_t, int64_t>> tried;
  for (const ShardOffer& witness : offers) {
    for (const ShardClaim& claim : witness.claims) {
      ShardSource source = {claim.deal, witness.steps, witness.skipped};
      if (claim.deal == 0 || !tried.emplace(claim.deal, witness.steps).second) continue;
      source.owners.resize(claim.count);
      for (int rank = 0; rank < std::ssize(offers); ++rank) {
        const ShardClaim* theirs = source.ClaimIn(offers[rank]);
        for (int shard = 0; theirs != nullptr && shard < claim.count; ++shard) {
          if (theirs->shards[shard]) source.owners[shard].push_back(rank);
        }
      }
      if (std::ranges::any_of(source.owners, std::ranges::empty)) continue;
      if (!best || merit(source) > merit(*best)) best = std::move(source);
    }
  }
  return best;
}

}  // namespace lockstep
