#include "core/state/replica.h"

#include <algorithm>

#include "core/base/file.h"
#include "core/base/hash.h"
#include "core/base/text.h"

namespace lockstep {
namespace {

std::string HashThisProgram() {
  const auto program = MapForReading("/proc/self/exe");
  return program.ok() ? FormatHash(HashBytes((*program)->bytes())) : "unknown";
}

}  // namespace

std::string DescribePlatform(const Device& device) {
  static const std::string kBuild = HashThisProgram();
  const DeviceInfo& info = device.info();
  return absl::StrCat("build ", kBuild, " on ", info.processor, " with ",
                      Plural(info.threads, "thread"));
}

absl::StatusOr<std::unique_ptr<Replica>> Replica::Create(const StateLayout& layout,
                                                         FrozenWeights& frozen, Device& device) {
  LS_TRY_ASSIGN(std::unique_ptr<Stream> stream, device.NewStream("compute"));
  std::unique_ptr<Replica> replica(new Replica(layout, device, std::move(stream)));
  LS_TRY_ASSIGN(replica->checksum_, RunningChecksum::Create(layout, MirroredArraysOf(layout),
                                                            device, replica->stream()));
  if (layout.is_sharded())
    replica->shards_ = std::make_unique<ShardedState>(layout, device, replica->stream());
  LS_TRY_ASSIGN(replica->frozen_, FrozenArena::Create(frozen, device, replica->stream()));
  return replica;
}

// Queued work may still use the memory that is about to be freed.
Replica::~Replica() { stream_->Synchronize().IgnoreError(); }

absl::Status Replica::Synchronize(
    const RankContext& rank, absl::FunctionRef<absl::StatusOr<std::optional<StoredState>>()> load,
    const ShardOptions& options) {
  rank_ = rank.rendezvous.rank();
  if (shards_) LS_TRY(AgreeOnShards(rank.rendezvous, options));
  LS_TRY_ASSIGN(StateVersions versions, CompareWithPeers(rank.rendezvous));
  LS_TRY(SynchronizeFrozen(rank.rendezvous));
  if (!position_) LS_TRY(variables_.Release());  // A peer's state arrives in new memory.
  const bool loads = !versions.leader;
  if (loads && shards_ && !options.deals) return absl::OkStatus();
  if (loads) {
    LS_TRY_ASSIGN(const std::optional<StoredState> state, load());
    LS_TRY(Load(rank, state));
    LS_TRY_ASSIGN(versions, CompareWithPeers(rank.rendezvous));
  }
  bool any_lags = false;
  for (int r = 0; r < rank.rendezvous.size(); ++r) any_lags |= versions.Lags(r);
  if (any_lags) {
    LS_TRY(variables_.Mirror(rank, *versions.leader, versions.latest().hash, versions.Lags(rank_)));
  }
  if (versions.Lags(rank_)) checksum_->Expect(versions.latest().checksums);
  position_ = versions.latest().position;
  restored_step_.reset();
  return shards_ && options.deals && !loads ? shards_->Deal(rank) : absl::OkStatus();
}

absl::Status Replica::AgreeOnShards(Rendezvous& rendezvous, const ShardOptions& options) {
  LS_TRY_ASSIGN(const ShardedState::Found found,
                shards_->Agree(rendezvous, position_, options.fewest));
  if (found != ShardedState::Found::kPartOfOne || !options.on_loss) return absl::OkStatus();
  LS_TRY(options.on_loss());
  return shards_->Agree(rendezvous, position_, options.fewest).status();
}

// Every rank whose state depends on the arena has verified it by now, so a repair hides nothing.
absl::Status Replica::SynchronizeFrozen(Rendezvous& rendezvous) {
  if (frozen_->weights().empty()) return absl::OkStatus();
  if (!DependsOnFrozen()) LS_TRY(frozen_->Repair());
  LS_TRY_ASSIGN(const Strings seals,
                rendezvous.Exchange("frozen weights", frozen_->weights().seal(), kSetupTimeout));
  const auto other = std::ranges::adjacent_find(seals, std::not_equal_to<>());
  if (other == seals.end()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("rank ", other - seals.begin() + 1, " has other frozen weights than rank 0; ",
                   "give all machines the same first weights, or the same checkpoints"));
}

// The checksums come from the pieces as they were read, so they also cover the way to the device.
absl::Status Replica::Load(const RankContext& rank, const std::optional<StoredState>& state) {
  StateChecksums checksums;
  const auto upload = [&](size_t offset, std::string_view bytes) {
    AddToChecksums(layout_, offset, bytes, checksums);
    return UploadPiece(*stream_, variables_.region(), offset, bytes);
  };
  bool has_read = state.has_value();
  if (state) LS_TRY(variables_.Clear());
  if (shards_) {
    LS_TRY_ASSIGN(has_read, shards_->Load(rank, state ? &state->read : nullptr, upload));
  } else if (state) {
    LS_TRY(state->read(upload));
  }
  if (!has_read) return absl::OkStatus();
  checksum_->Expect(checksums);
  position_ = state->position;
  return absl::OkStatus();
}

void Replica::Forget() {
  position_.reset();
  if (shards_) shards_->Forget();
}

absl::Status Replica::Restore(const RunPosition& position, std::span<const char> arena) {
  const StateChecksums checksums = ChecksumState(layout_, arena);
  LS_TRY(variables_.Assign(arena));
  checksum_->Expect(checksums);
  position_ = position;
  restored_step_ = position.steps;
  return absl::OkStatus();
}

absl::Status Replica::Judge() {
  if (shards_) LS_TRY(shards_->Judge(rank_));
  return checksum_->Judge(rank_);
}

absl::Status Replica::Verify() {
  if (position_ && shards_) LS_TRY(shards_->Verify(rank_));
  if (position_) LS_TRY(checksum_->Verify(variables_.region(), rank_));
  if (!DependsOnFrozen()) return absl::OkStatus();
  LS_TRY_ASSIGN(const bool is_whole, frozen_->IsWhole());
  return is_whole ? absl::OkStatus() : DamageFault("weights that are not trained", rank_);
}

absl::StatusOr<StateVersions> Replica::CompareWithPeers(Rendezvous& rendezvous) {
  std::optional<StateVersion> own;
  if (position_) {
    LS_TRY_ASSIGN(const uint64_t hash, variables_.Hash());
    LS_TRY(Verify());
    own = {*position_, hash, checksum_->expected()};
  }
  return CompareVersions(rendezvous, "state held", own, kSetupTimeout);
}

}  // namespace lockstep
