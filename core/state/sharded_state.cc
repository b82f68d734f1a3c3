#include "core/state/sharded_state.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "core/base/fault.h"
#include "core/base/hash.h"
#include "core/reduce/checked_communicator.h"

namespace lockstep {

ShardClaim ShardedState::Dealt::Claim() const {
  ShardClaim claim = {deal, set->map().count()};
  for (const int shard : set->shards()) claim.shards.set(shard);
  return claim;
}

absl::StatusOr<ShardedState::Found> ShardedState::Agree(Rendezvous& rendezvous,
                                                        std::optional<RunPosition>& position,
                                                        int fewest) {
  struct Message {
    ShardOffer offer;
    uint64_t machine;
    int64_t fewest;
    uint64_t nonce;
  };
  std::random_device entropy;
  Message own = {.machine = HashBytes(rendezvous.location().machine),
                 .fewest = fewest,
                 .nonce = std::uniform_int_distribution<uint64_t>()(entropy)};
  if (position) {
    own.offer = {position->steps, position->skipped, unconfirmed_ ? 1 : 0};
    std::ranges::transform(deals_, own.offer.claims.begin(), &Dealt::Claim);
  }
  LS_TRY_ASSIGN(const std::vector<Message> messages,
                ExchangeValues(rendezvous, "shards held", own));
  std::vector<ShardOffer> offers;
  std::vector<uint64_t> machines;
  bool has_any = false;
  for (const Message& message : messages) {
    offers.push_back(message.offer);
    machines.push_back(message.machine);
    fewest = std::max(fewest, static_cast<int>(message.fewest));
    has_any |= message.offer.steps > 0;
  }
  next_deal_ = messages.front().nonce | 1;
  next_owners_ = DealShards(machines, fewest);

  const std::optional<ShardSource> source = ChooseSource(offers);
  if (!source || source->ClaimIn(own.offer) == nullptr) {
    position.reset();
    Forget();
  }
  if (!source) return has_any ? Found::kPartOfOne : Found::kNothing;
  owners_ = source->owners;
  if (!position) {
    LS_TRY_ASSIGN(auto none, ShardSet::OnDevice({layout_, static_cast<int>(owners_.size())}, {},
                                                device_, stream_));
    Hold(source->deal, std::move(none));
    return Found::kWholeState;
  }
  std::erase_if(deals_, [&](const Dealt& dealt) { return dealt.deal != source->deal; });
  const std::function<absl::Status()> commit = std::exchange(unconfirmed_, nullptr);
  if (position->steps == source->steps) return Found::kWholeState;
  if (position->skipped == source->skipped) LS_TRY(commit());
  position->skipped = source->skipped;
  position->CountStep();
  return Found::kWholeState;
}

std::vector<int> ShardedState::NextShardsOf(int rank) const {
  std::vector<int> shards;
  for (int shard = 0; shard < std::ssize(next_owners_); ++shard) {
    if (std::ranges::count(next_owners_[shard], rank) > 0) shards.push_back(shard);
  }
  return shards;
}

absl::Status ShardedState::Deal(const RankContext& rank) {
  const int self = rank.rendezvous.rank();
  const std::shared_ptr<ShardSet> old = deals_.front().set;
  const ShardMap map(layout_, static_cast<int>(next_owners_.size()));
  const bool keeps = old->is_on_device() && old->map().count() == map.count() &&
                     old->shards() == NextShardsOf(self);
  std::shared_ptr<ShardSet> fresh = old;
  if (!keeps) {
    LS_TRY_ASSIGN(fresh, ShardSet::OnDevice(map, NextShardsOf(self), device_, stream_));
  }
  LS_TRY_ASSIGN(const std::vector<int> all_keep,
                ExchangeValues<int>(rank.rendezvous, "shards kept", keeps));
  LS_TRY_ASSIGN(Mover mover, Mover::Create(rank, stream_, !old->is_on_device(), layout_.bytes()));
  for (const ShardMap::Extent& wanted :
       map.Cut(layout_.ArrayOffset(0), layout_.bytes() - layout_.ArrayOffset(0))) {
    for (const ShardMap::Extent& part : old->map().Cut(wanted.in_arena, wanted.bytes)) {
      const std::vector<int>& holders = owners_[part.shard];
      const std::vector<int>& receivers = next_owners_[wanted.shard];
      for (size_t turn = 0; turn < receivers.size(); ++turn) {
        const int to = receivers[turn];
        if (all_keep[to]) continue;
        const int from = std::ranges::count(holders, to) > 0
                             ? to
                             : holders[(part.shard + turn) % holders.size()];
        const size_t in_shard = wanted.in_shard + (part.in_arena - wanted.in_arena);
        mover.Plan(from, from == self ? old->DataOf(part.shard) + part.in_shard : nullptr, to,
                   to == self ? fresh->DataOf(wanted.shard) + in_shard : nullptr, part.bytes);
      }
    }
  }
  LS_TRY(mover.Flush());
  if (!keeps) LS_TRY(fresh->checksum().Adopt(fresh->region()));
  return Confirm(rank.rendezvous, mover, std::move(fresh));
}

// The reader announces each piece that it reads, and an empty one at the end.
absl::StatusOr<bool> ShardedState::Load(const RankContext& rank, const ArenaReader* read,
                                        ArenaSink mirrored) {
  const int self = rank.rendezvous.rank();
  LS_TRY_ASSIGN(const std::vector<int> readers,
                ExchangeValues<int>(rank.rendezvous, "readers", read != nullptr));
  const int reader = static_cast<int>(std::ranges::max_element(readers) - readers.begin());
  CHECK(readers[reader]);
  const ShardMap map(layout_, static_cast<int>(next_owners_.size()));
  LS_TRY_ASSIGN(auto fresh, ShardSet::OnDevice(map, NextShardsOf(self), device_, stream_));
  LS_TRY_ASSIGN(Mover mover,
                Mover::Create(rank, stream_, /*sources_are_on_host=*/true, layout_.bytes()));
  CheckedCommunicator checked(rank.communicator);
  // Gives the piece's size.
  const auto spread = [&](size_t offset, std::string_view bytes) -> absl::StatusOr<size_t> {
    std::array<uint64_t, 3> piece = {offset, bytes.size()};
    LS_TRY(checked.SumExactly(piece, "a piece's place"));
    for (const ShardMap::Extent& part : map.Cut(piece[0], piece[1])) {
      for (const int to : next_owners_[part.shard]) {
        mover.Plan(reader, self == reader ? bytes.data() + (part.in_arena - offset) : nullptr, to,
                   to == self ? fresh->DataOf(part.shard) + part.in_shard : nullptr, part.bytes);
      }
    }
    LS_TRY(mover.Flush());
    return piece[1];
  };
  if (self == reader) {
    LS_TRY((*read)([&](size_t offset, std::string_view bytes) {
      return offset < layout_.mirrored_bytes() ? mirrored(offset, bytes)
                                               : spread(offset, bytes).status();
    }));
  }
  for (size_t bytes = 1; bytes > 0;) {
    LS_TRY_ASSIGN(bytes, spread(0, {}));
  }
  LS_TRY(fresh->checksum().Adopt(fresh->region()));
  LS_TRY(Confirm(rank.rendezvous, mover, std::move(fresh)));
  return self == reader;
}

// The balance is taken after the new shards' running checksum has begun, and before the old shards'
// is verified, so no flipped bit falls between the checks.
absl::Status ShardedState::Confirm(Rendezvous& rendezvous, Mover& mover,
                                   std::shared_ptr<ShardSet> set) {
  LS_TRY_ASSIGN(const uint64_t own, mover.Balance());
  LS_TRY(Verify(rendezvous.rank()));
  LS_TRY_ASSIGN(const std::vector<uint64_t> balances,
                ExchangeValues(rendezvous, "shards received", own));
  if (std::reduce(balances.begin(), balances.end()) != 0)
    return AsFault(fault::kBadLink,
                   absl::DataLossError("the shards did not arrive as they were sent"));
  deals_.push_back({next_deal_, std::move(set)});
  LS_TRY(rendezvous.Exchange("shards dealt", "", kSetupTimeout).status());
  deals_.erase(deals_.begin(), deals_.end() - 1);
  owners_ = next_owners_;
  return absl::OkStatus();
}

void ShardedState::Hold(uint64_t deal, std::shared_ptr<ShardSet> set) {
  Forget();
  deals_ = {{deal, std::move(set)}};
}

void ShardedState::Forget() {
  deals_.clear();
  unconfirmed_ = nullptr;
}

absl::Status ShardedState::Judge(int rank) {
  return set().is_on_device() ? set().checksum().Judge(rank) : absl::OkStatus();
}

absl::Status ShardedState::Verify(int rank) {
  for (const Dealt& dealt : deals_) LS_TRY(dealt.set->Verify(rank));
  return absl::OkStatus();
}

}  // namespace lockstep
