#include "core/collective/signature.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/base/fault.h"
#include "core/base/random.h"

namespace lockstep {

Signature Signature::ReduceScatter(int64_t count, DType dtype,
                                   std::span<const TwinnedSlice> slices) {
  uint64_t hash = 0;
  for (const auto& [elements, twin] : slices)
    hash = Derive(Derive(Derive(hash, elements.begin), elements.end), twin);
  return {Kind::kReduceScatter, dtype, static_cast<uint16_t>(hash), 0, count};
}

Signature Signature::AllGatherSlices(std::span<const Range> slices) {
  uint64_t hash = 0;
  int64_t bytes = 0;
  for (const Range& slice : slices) {
    hash = Derive(Derive(hash, slice.begin), slice.end);
    bytes += slice.size();
  }
  return {Kind::kAllGatherSlices, DType::kU8, static_cast<uint16_t>(hash), 0, bytes};
}

bool CanSum(DType dtype) {
  using enum DType;
  return dtype == kF32 || dtype == kF64 || dtype == kI32 || dtype == kI64;
}

std::string Describe(const Signature& call) {
  switch (call.kind) {
    using enum Signature::Kind;
    case kAllocate:
      return absl::StrCat("allocate of ", call.count, " bytes");
    case kAllReduce:
      return absl::StrCat("all_reduce of ", call.count, " ", DTypeName(call.dtype));
    case kBroadcast:
      return absl::StrCat("broadcast of ", call.count, " bytes from rank ", call.root);
    case kAllGather:
      return absl::StrCat("all_gather of ", call.count, " bytes");
    case kAllToAll:
      return absl::StrCat("all_to_all of ", call.count, " bytes");
    case kReduceScatter:
      return absl::StrCat("reduce_scatter of ", call.count, " ", DTypeName(call.dtype));
    case kAllGatherSlices:
      return absl::StrCat("all_gather of ", call.count, " bytes in slices");
  }
  return "an unknown collective";
}

absl::Status CheckCall(const Signature& call, int ranks) {
  const bool sums =
      call.kind == Signature::Kind::kAllReduce || call.kind == Signature::Kind::kReduceScatter;
  if (call.count >= 0 && call.root >= 0 && call.root < ranks && (!sums || CanSum(call.dtype))) {
    return absl::OkStatus();
  }
  return Invalid(Describe(call), " is not possible among ", ranks, " ranks");
}

absl::Status CheckSameCall(int rank, const Signature& call, int peer, const Signature& peer_call) {
  if (call == peer_call) return absl::OkStatus();
  const std::string own = Describe(call);
  const std::string theirs = Describe(peer_call);
  return AsFault(fault::kCollectiveMismatch,
                 absl::FailedPreconditionError(
                     absl::StrCat("rank ", rank, " is in ", own, " but rank ", peer, " is in ",
                                  theirs, own == theirs ? ", divided in another way" : "")),
                 std::array{std::min(rank, peer), std::max(rank, peer)});
}

absl::Status ChecksumMismatch(int from, int to) {
  return AsFault(fault::kBadLink,
                 absl::DataLossError(absl::StrCat("data sent from rank ", from, " to rank ", to,
                                                  " did not match its checksum")),
                 std::array{from, to});
}

}  // namespace lockstep
