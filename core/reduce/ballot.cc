#include "core/reduce/ballot.h"

#include <array>
#include <cstring>

#include "core/base/fault.h"
#include "core/base/random.h"

namespace lockstep {
namespace {

// Linear in the counts and the voters, so the seal of a sum is the sum of the seals.
uint64_t SealOf(std::span<const uint64_t> counts, uint64_t sequence, uint64_t voters) {
  uint64_t seal = voters * Derive(1, sequence);
  for (size_t i = 0; i < counts.size(); ++i) seal += counts[i] * (Derive(2, i) | 1);
  return seal;
}

}  // namespace

absl::Status SumChecked(Communicator& communicator, std::span<uint64_t> words, uint64_t sequence,
                        std::string_view what) {
  if (communicator.size() == 1) return absl::OkStatus();
  const std::span<const uint64_t> counts = words.first(words.size() - 1);
  words.back() = SealOf(counts, sequence, 1);
  LS_TRY(communicator.AllReduceHost(words.data(), std::ssize(words), DType::kI64));
  if (words.back() == SealOf(counts, sequence, communicator.size())) return absl::OkStatus();
  const int rank = communicator.rank();
  return AsFault(
      fault::kBadReduction,
      absl::DataLossError(absl::StrCat("the sum of ", what, " came out wrong on rank ", rank)),
      std::array{rank});
}

absl::StatusOr<Votes> Ballot::Hold(const Votes& own) {
  std::array<uint64_t, sizeof(Votes) / sizeof(uint64_t) + 1> words = {};
  std::memcpy(words.data(), &own, sizeof(own));
  LS_TRY(SumChecked(*communicator_, words, ++sequence_, "the ranks' votes"));
  Votes sum;
  std::memcpy(static_cast<void*>(&sum), words.data(), sizeof(sum));
  return sum;
}

}  // namespace lockstep
