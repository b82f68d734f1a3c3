#include "core/state/offers.h"

#include <cstring>

#include "core/state/mirrored_variables.h"

namespace lockstep {
namespace {

// An Offer with no padding.
struct Packed {
  int64_t steps;
  int64_t skipped;
  uint64_t hash;
  double best;
  int32_t has_best;
  int32_t settled;
};

std::string Pack(const Offer& offer) {
  const RunPosition& at = offer.position;
  const Packed packed = {at.steps,        at.skipped,        offer.hash, at.best.value_or(0),
                         at.best ? 1 : 0, at.settled ? 1 : 0};
  return {reinterpret_cast<const char*>(&packed), sizeof(packed)};
}

std::optional<Offer> Unpack(const std::string& bytes) {
  Packed packed;
  if (bytes.size() != sizeof(packed)) return std::nullopt;
  std::memcpy(&packed, bytes.data(), sizeof(packed));
  Offer offer = {{packed.steps, packed.settled != 0, std::nullopt, packed.skipped}, packed.hash};
  if (packed.has_best != 0) offer.position.best = packed.best;
  return offer;
}

}  // namespace

absl::StatusOr<Offers> CompareOffers(Rendezvous& rendezvous, std::string_view name,
                                     const std::optional<Offer>& own, absl::Duration timeout) {
  LS_TRY_ASSIGN(const auto values, rendezvous.Exchange(name, own ? Pack(*own) : "", timeout));
  const auto progress = [](const Offer& offer) {
    return std::pair(offer.position.steps, offer.position.settled);
  };
  Offers offers;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    const std::optional<Offer>& offer = offers.by_rank.emplace_back(Unpack(values[rank]));
    if (offer && (!offers.leader || progress(*offer) > progress(offers.latest()))) {
      offers.leader = rank;
    }
  }
  if (!offers.leader) return offers;
  std::vector<std::optional<uint64_t>> hashes(values.size());
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    if (!offers.Lags(rank)) hashes[rank] = offers.by_rank[rank]->hash;
  }
  LS_TRY(CheckCopiesAgree(hashes));
  return offers;
}

}  // namespace lockstep
