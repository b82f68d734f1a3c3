#include "core/reduce/checked_communicator.h"

#include <array>
#include <cfloat>
#include <cmath>

#include "core/base/fault.h"
#include "core/base/random.h"

namespace lockstep {
namespace {

// Linear in the counts and the voters, so the seal of a sum is the sum of the seals.
uint64_t SealOf(std::span<const uint64_t> counts, uint64_t call, uint64_t voters) {
  uint64_t seal = voters * Derive(1, call);
  for (size_t i = 0; i < counts.size(); ++i) seal += counts[i] * (Derive(2, i) | 1);
  return seal;
}

}  // namespace

absl::Status CheckedCommunicator::SumExactly(std::span<uint64_t> words, std::string_view what) {
  if (size() == 1) return absl::OkStatus();
  const std::span<const uint64_t> counts = words.first(words.size() - 1);
  words.back() = SealOf(counts, ++calls_, 1);
  LS_TRY(communicator_->AllReduceHost(words.data(), std::ssize(words), DType::kI64));
  if (words.back() == SealOf(counts, calls_, size())) return absl::OkStatus();
  return Wrong(absl::StrCat("the sum of ", what, " came out wrong"));
}

absl::Status CheckedCommunicator::AddUp(std::span<Claim> claims) {
  canary_ = static_cast<double>(1 + ++calls_ % 1'000'003);
  for (Claim& claim : claims) claim.canary = canary_;
  return communicator_->AllReduceHost(
      claims.data(), static_cast<int64_t>(claims.size_bytes() / sizeof(double)), DType::kF64);
}

absl::StatusOr<PieceVerdict> CheckedCommunicator::Judge(const Claim& total, double signed_sum,
                                                        const Summation& how,
                                                        std::string_view what) const {
  const bool is_narrow = how.dtype == DType::kF32;
  const auto elements = static_cast<double>(how.elements);
  // Each addition between ranks rounds an element once, or flushes it to zero. Then there is the
  // rounding of the float64 sums that are being compared. The factor covers terms of higher order.
  const double between_ranks = how.depth * (is_narrow ? FLT_EPSILON : DBL_EPSILON) / 2;
  const double in_sums = (elements + how.parts + size()) * DBL_EPSILON;
  const double bound = 1.01 * (between_ranks + in_sums) * total.l1_norm +
                       elements * 2 * how.parts * size() * (is_narrow ? FLT_MIN : DBL_MIN);

  if (total.canary == canary_ * size()) {
    // Only in float64 can finite values have an infinite norm, and so a finite sum.
    if (!std::isfinite(total.l1_norm)) {
      if (!is_narrow || !std::isfinite(signed_sum)) return PieceVerdict::kUnchecked;
    } else if (!std::isfinite(signed_sum) &&
               total.l1_norm + bound > (is_narrow ? FLT_MAX : DBL_MAX)) {
      return PieceVerdict::kOverflowed;
    } else if (std::abs(signed_sum - total.signed_sum) <= bound) {
      return PieceVerdict::kRight;
    }
  }
  return Wrong(absl::StrCat("the sum over the ranks of ", what, " came out wrong"));
}

absl::Status CheckedCommunicator::Wrong(std::string_view text) const {
  return AsFault(fault::kBadReduction, absl::DataLossError(absl::StrCat(text, " on rank ", rank())),
                 std::array{rank()});
}

}  // namespace lockstep
