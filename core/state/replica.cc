#include "core/state/replica.h"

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
                                                         Device& device) {
  LS_TRY_ASSIGN(std::unique_ptr<Stream> stream, device.NewStream("compute"));
  std::unique_ptr<Replica> replica(new Replica(layout, device, std::move(stream)));
  LS_TRY_ASSIGN(replica->checksum_, RunningChecksum::Create(layout, device, replica->stream()));
  return replica;
}

// Queued work may still use the memory that is about to be freed.
Replica::~Replica() { stream_->Synchronize().IgnoreError(); }

absl::Status Replica::Synchronize(
    const RankContext& rank, absl::FunctionRef<absl::StatusOr<std::optional<HostState>>()> load) {
  rank_ = rank.rendezvous.rank();
  LS_TRY_ASSIGN(StateVersions versions, CompareWithPeers(rank.rendezvous));
  if (!versions.leader) {
    LS_TRY_ASSIGN(const std::optional<HostState> state, load());
    if (state) LS_TRY(Restore(state->position, state->arena));
    LS_TRY_ASSIGN(versions, CompareWithPeers(rank.rendezvous));
  }
  bool any_lags = false;
  for (int r = 0; r < rank.rendezvous.size(); ++r) any_lags |= versions.Lags(r);
  if (any_lags) {
    LS_TRY(variables_.Mirror(rank, *versions.leader, versions.latest().hash, versions.Lags(rank_)));
  }
  if (versions.Lags(rank_)) checksum_->Expect(versions.latest().checksums);
  position_ = versions.latest().position;
  return absl::OkStatus();
}

absl::Status Replica::Restore(const RunPosition& position, std::span<const char> arena) {
  const StateChecksums checksums = ChecksumState(layout_, arena);
  LS_TRY(variables_.Assign(arena));
  checksum_->Expect(checksums);
  position_ = position;
  return absl::OkStatus();
}

absl::Status Replica::Verify() {
  return position_ ? checksum_->Verify(variables_.region(), rank_) : absl::OkStatus();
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
