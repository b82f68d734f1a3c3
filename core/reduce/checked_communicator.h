// Checks the results of collectives from above, so that it trusts no communicator.
//
// Whole numbers travel with a seal. A sum of floats is checked by projecting each *piece* of it
// onto a fixed vector of +1 and -1. The projection is linear, so that of the result must equal the
// sum of the ranks' own projections, up to a rounding error that their L1 norms bound. This detects
// a lost contribution that reaches all ranks alike, which comparing their results cannot.

#ifndef LOCKSTEP_CORE_REDUCE_CHECKED_COMMUNICATOR_H_
#define LOCKSTEP_CORE_REDUCE_CHECKED_COMMUNICATOR_H_

#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/base/hash.h"
#include "core/collective/communicator.h"

namespace lockstep {

// Over a longer piece, the bound would be large enough to hide a missing rank.
inline constexpr int64_t kPieceElements = 1 << 16;

// The projection of a piece, in float64.
struct Claim {
  double signed_sum = 0;
  double l1_norm = 0;
  double canary = 0;  // AddUp sets it, so that neither zeros nor stale claims pass.
};

// How the sum of a piece was made, which bounds its rounding.
struct Summation {
  DType dtype;  // float32 or float64.
  int64_t elements;
  int depth;      // The most additions that an element goes through on its way between ranks.
  int parts = 1;  // The most partial sums that one rank contributes.
};

enum class PieceVerdict {
  kRight,
  kUnchecked,   // Some rank's own values are not finite.
  kOverflowed,  // The result is not finite, and the ranks' values are large enough for that.
};

// All ranks make the same calls on it in the same order. It counts them, so that an earlier result
// cannot pass for a later one. A wrong result is a bad_reduction fault that names `what`, and only
// the ranks that got it know of it.
class CheckedCommunicator {
 public:
  explicit CheckedCommunicator(Communicator& communicator) : communicator_(&communicator) {}

  int rank() const { return communicator_->rank(); }
  int size() const { return communicator_->size(); }

  // Adds up whole numbers in place. The last word is room for the seal.
  absl::Status SumExactly(std::span<uint64_t> words, std::string_view what);

  // Gives every rank's small value, in rank order.
  template <typename T>
  absl::StatusOr<std::vector<T>> Gather(const T& own, std::string_view what);

  // Adds up the ranks' claims in place. Judge then compares each total with the projection of that
  // piece's sum, without a further collective.
  absl::Status AddUp(std::span<Claim> claims);
  absl::StatusOr<PieceVerdict> Judge(const Claim& total, double signed_sum, const Summation& how,
                                     std::string_view what) const;

 private:
  absl::Status Wrong(std::string_view text) const;

  Communicator* communicator_;
  uint64_t calls_ = 0;
  double canary_ = 0;  // Of the latest claims.
};

template <typename T>
absl::StatusOr<std::vector<T>> CheckedCommunicator::Gather(const T& own, std::string_view what) {
  struct Sealed {
    T value;
    uint64_t seal;
  };
  static_assert(std::is_trivially_copyable_v<T> && sizeof(Sealed) == sizeof(T) + sizeof(uint64_t));
  const auto seal_of = [offset = ++calls_ * size()](const T& value, int from) {
    return HashBytes({reinterpret_cast<const char*>(&value), sizeof(T)}) + offset + from;
  };
  std::vector<Sealed> all(size());
  all[rank()] = {own, seal_of(own, rank())};
  LS_TRY(communicator_->AllReduceHost(
      all.data(), static_cast<int64_t>(all.size() * sizeof(Sealed) / sizeof(int64_t)),
      DType::kI64));
  std::vector<T> values;
  values.reserve(all.size());
  for (int from = 0; from < size(); ++from) {
    if (all[from].seal != seal_of(all[from].value, from))
      return Wrong(absl::StrCat(what, " arrived wrong"));
    values.push_back(all[from].value);
  }
  return values;
}

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_CHECKED_COMMUNICATOR_H_
