#include "core/cluster/barrier.h"

#include "core/base/fault.h"
#include "core/base/text.h"

namespace lockstep {

std::optional<BarrierSequence::Trouble> BarrierSequence::Arrive(int rank, const Arrival& arrival,
                                                                Instant now) {
  if (arrival.sequence != done_ + 1) return std::nullopt;
  if (!open_) open_ = {arrival.name, rank, arrival.timeout, now + arrival.timeout};
  if (open_->name != arrival.name) {
    return Trouble{fault::kCollectiveMismatch,
                   {open_->first_rank, rank},
                   absl::FailedPreconditionError(
                       absl::StrCat("rank ", open_->first_rank, " is in barrier '", open_->name,
                                    "' but rank ", rank, " is in barrier '", arrival.name, "'"))};
  }
  if (!std::exchange(arrivals_[rank], arrival.value)) ++open_->arrived;
  if (open_->arrived < arrivals_.size()) return std::nullopt;
  last_values_.clear();
  for (auto& value : arrivals_) last_values_.push_back(*std::exchange(value, std::nullopt));
  open_.reset();
  ++done_;
  return std::nullopt;
}

std::optional<BarrierSequence::Trouble> BarrierSequence::CheckDeadline(Instant now) const {
  if (!open_ || now < open_->deadline) return std::nullopt;
  return Trouble{fault::kStall, Missing(),
                 absl::DeadlineExceededError(
                     absl::StrCat(NameRanks(Missing()), " did not reach barrier '", open_->name,
                                  "' in ", absl::FormatDuration(open_->timeout)))};
}

void BarrierSequence::Postpone(absl::Duration delay) {
  if (open_) open_->deadline += delay;
}

const std::vector<std::string>* BarrierSequence::Values(int64_t sequence) const {
  return sequence == done_ && done_ > 0 ? &last_values_ : nullptr;
}

std::vector<int> BarrierSequence::Missing() const {
  std::vector<int> missing;
  for (int rank = 0; rank < std::ssize(arrivals_); ++rank) {
    if (!arrivals_[rank]) missing.push_back(rank);
  }
  return missing;
}

}  // namespace lockstep
