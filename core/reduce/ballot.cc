#include "core/reduce/ballot.h"

#include <array>
#include <cstring>

namespace lockstep {

absl::StatusOr<Votes> Ballot::Hold(const Votes& own) {
  std::array<uint64_t, sizeof(Votes) / sizeof(uint64_t) + 1> words = {};
  std::memcpy(words.data(), &own, sizeof(own));
  LS_TRY(checked_.SumExactly(words, "the ranks' votes"));
  Votes sum;
  std::memcpy(static_cast<void*>(&sum), words.data(), sizeof(sum));
  return sum;
}

}  // namespace lockstep
