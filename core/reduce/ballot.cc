#include "core/reduce/ballot.h"

#include <array>
#include <bit>

#include "core/base/fault.h"
#include "core/base/random.h"

namespace lockstep {
namespace {

constexpr size_t kCounts = sizeof(Votes) / sizeof(int64_t);

struct SealedVotes {
  std::array<uint64_t, kCounts> counts;
  uint64_t seal;
};

// Linear in the counts and the voters, so the seal of a sum is the sum of the seals.
uint64_t SealOf(const SealedVotes& sealed, uint64_t sequence, uint64_t voters) {
  uint64_t seal = voters * Derive(1, sequence);
  for (size_t i = 0; i < kCounts; ++i) seal += sealed.counts[i] * (Derive(2, i) | 1);
  return seal;
}

}  // namespace

absl::StatusOr<Votes> Ballot::Hold(const Votes& own) {
  if (communicator_->size() == 1) return own;
  SealedVotes sealed = {std::bit_cast<decltype(SealedVotes::counts)>(own)};
  sealed.seal = SealOf(sealed, ++sequence_, 1);
  LS_TRY(communicator_->AllReduceHost(&sealed, kCounts + 1, DType::kI64));
  if (sealed.seal == SealOf(sealed, sequence_, communicator_->size()))
    return std::bit_cast<Votes>(sealed.counts);
  const int rank = communicator_->rank();
  return AsFault(fault::kBadReduction,
                 absl::DataLossError(
                     absl::StrCat("the sum of the ranks' votes came out wrong on rank ", rank)),
                 std::array{rank});
}

}  // namespace lockstep
