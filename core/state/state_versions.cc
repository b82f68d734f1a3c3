#include "core/state/state_versions.h"

#include <cstring>

#include "core/state/mirrored_variables.h"

namespace lockstep {
namespace {

// A StateVersion with no padding.
struct Packed {
  int64_t steps;
  int64_t skipped;
  uint64_t hash;
  double best;
  int64_t has_best;
  int32_t settled;
  int32_t audited;
  StateChecksums checksums;
  Plateau plateau;
};

std::string Pack(const StateVersion& version) {
  const RunPosition& at = version.position;
  const Packed packed = {
      at.steps,        at.skipped,         version.hash,       at.best.value_or(0),
      at.best ? 1 : 0, at.settled ? 1 : 0, at.audited ? 1 : 0, version.checksums,
      at.plateau};
  return {reinterpret_cast<const char*>(&packed), sizeof(packed)};
}

std::optional<StateVersion> Unpack(const std::string& bytes) {
  Packed packed;
  if (bytes.size() != sizeof(packed)) return std::nullopt;
  std::memcpy(&packed, bytes.data(), sizeof(packed));
  StateVersion version = {{packed.steps, packed.settled != 0, std::nullopt, packed.skipped,
                           packed.audited != 0, packed.plateau},
                          packed.hash,
                          packed.checksums};
  if (packed.has_best != 0) version.position.best = packed.best;
  return version;
}

}  // namespace

absl::StatusOr<StateVersions> CompareVersions(Rendezvous& rendezvous, std::string_view name,
                                              const std::optional<StateVersion>& own,
                                              absl::Duration timeout) {
  LS_TRY_ASSIGN(const auto values, rendezvous.Exchange(name, own ? Pack(*own) : "", timeout));
  const auto progress = [](const StateVersion& version) {
    return std::pair(version.position.steps, version.position.settled);
  };
  StateVersions versions;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    const std::optional<StateVersion>& version =
        versions.by_rank.emplace_back(Unpack(values[rank]));
    if (version && (!versions.leader || progress(*version) > progress(versions.latest()))) {
      versions.leader = rank;
    }
  }
  if (!versions.leader) return versions;
  std::vector<std::optional<uint64_t>> hashes(values.size());
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    if (!versions.Lags(rank)) hashes[rank] = versions.by_rank[rank]->hash;
  }
  LS_TRY(CheckCopiesAgree(hashes));
  return versions;
}

}  // namespace lockstep
