#include "comm/sum.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/plain/projection.h"
#include "comm/convert.h"

namespace lockstep::comm {
namespace {

// On one machine, a window stays in the cache through all its passes. Between machines, it must be
// long beside the round trips of its checks.
constexpr int64_t kLocalWindowBytes = 1 << 20;
constexpr int64_t kRemoteWindowBytes = 16 << 20;

class Windows {
 public:
  Windows(const Group& group, const Sum& sum)
      : sum_(sum),
        ranks_(group.options().size),
        slices_(sum.scatters ? ranks_ : 1),
        own_(sum.scatters ? group.options().rank : 0),
        dtype_(SummedType(sum.dtype)),
        bytes_(group.options().location.has_remote_peers ? kRemoteWindowBytes : kLocalWindowBytes) {
  }

  // The most elements of each slice that a window holds.
  int64_t length() const { return bytes_ / static_cast<int64_t>(SizeOf(dtype_)) / slices_; }

  // Sums the elements `range` of each slice, and checks this rank's.
  absl::Status Attempt(Group::Connection& connection, Range range) {
    if (connection.window.size() == 0) {
      LS_TRY_ASSIGN(connection.window, connection.communicator->Allocate(bytes_));
    }
    window_ = connection.window;
    length_ = range.size();
    claims_.clear();
    for (int slice = 0; slice < slices_; ++slice) Load(slice, range.begin);
    LS_TRY(connection.checked.AddUp(claims_));
    LS_TRY(Reduce(*connection.communicator));
    const int64_t pieces = std::ssize(claims_) / slices_;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const int64_t first = piece * kPieceElements;
      const int64_t count = std::min(kPieceElements, length_ - first);
      LS_TRY(connection.checked
                 .Judge(claims_[own_ * pieces + piece], Project(At(own_, first), count).signed_sum,
                        {dtype_, count, ranks_ - 1}, "a tensor")
                 .status());
    }
    return absl::OkStatus();
  }

  void Store(Range range) const {
    Narrow(sum_.dtype, At(own_, 0), range.size(), sum_.divisor,
           sum_.target + range.begin * SizeOf(sum_.dtype));
  }

 private:
  char* At(int slice, int64_t element) const {
    return window_.data() + (slice * length_ + element) * SizeOf(dtype_);
  }

  cpu::Projection Project(const void* values, int64_t count) const {
    const auto of = [&](const auto* typed) {
      return cpu::Project(typed, count, /*uses_signs=*/true, /*squares=*/false);
    };
    return dtype_ == DType::kF32 ? of(static_cast<const float*>(values))
                                 : of(static_cast<const double*>(values));
  }

  // Projecting the source hides the wait for its memory, and so the copy finds it in the cache.
  void Load(int slice, int64_t begin) {
    for (int64_t first = 0; first < length_; first += kPieceElements) {
      const int64_t count = std::min(kPieceElements, length_ - first);
      const char* source = sum_.source + (slice * sum_.count + begin + first) * SizeOf(sum_.dtype);
      char* const addends = At(slice, first);
      const bool is_narrow = sum_.dtype != dtype_;
      if (is_narrow) Widen(sum_.dtype, source, count, addends);
      const auto [signed_sum, l1_norm] = Project(is_narrow ? addends : source, count);
      if (!is_narrow) std::memcpy(addends, source, count * SizeOf(dtype_));
      claims_.push_back({signed_sum, l1_norm});
    }
  }

  absl::Status Reduce(Communicator& communicator) const {
    if (!sum_.scatters) return communicator.AllReduce(window_.data(), length_, dtype_);
    std::vector<TwinnedSlice> slices(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      slices[rank] = {{rank * length_, (rank + 1) * length_}, rank};
    return communicator.ReduceScatter(window_.data(), ranks_ * length_, dtype_, slices);
  }

  const Sum& sum_;
  const int ranks_;
  const int slices_;
  const int own_;
  const DType dtype_;
  const int64_t bytes_;
  Buffer window_;  // It outlives its connection, which a failed ballot ends before Store.
  int64_t length_ = 0;
  std::vector<Claim> claims_;
};

}  // namespace

absl::Status Run(Group& group, const Sum& sum) {
  if (sum.count == 0) return group.Barrier();
  Windows windows(group, sum);
  for (int64_t first = 0; first < sum.count; first += windows.length()) {
    const Range range = {first, std::min(first + windows.length(), sum.count)};
    LS_TRY(group.Transact(
        [&](Group::Connection& connection) { return windows.Attempt(connection, range); }));
    windows.Store(range);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::comm
