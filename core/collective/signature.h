#ifndef LOCKSTEP_CORE_COLLECTIVE_SIGNATURE_H_
#define LOCKSTEP_CORE_COLLECTIVE_SIGNATURE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/base/arithmetic.h"
#include "core/tensor/tensor_spec.h"

namespace lockstep {

// The elements whose sum one rank gets from a reduce-scatter.
struct TwinnedSlice {
  Range elements;
  int twin;  // Another rank that gets them too, or the same rank.
};

// Describes the collective that a rank is calling. Ranks compare signatures before any data moves.
struct Signature {
  enum class Kind : uint8_t {
    kAllocate,
    kAllReduce,
    kBroadcast,
    kAllGather,
    kAllToAll,
    kReduceScatter,
    kAllGatherSlices
  };

  static Signature Allocate(size_t bytes) { return OfBytes(Kind::kAllocate, bytes); }
  static Signature AllReduce(int64_t count, DType dtype) {
    return {.kind = Kind::kAllReduce, .dtype = dtype, .count = count};
  }
  static Signature Broadcast(size_t bytes, int root) {
    return {.kind = Kind::kBroadcast, .root = root, .count = static_cast<int64_t>(bytes)};
  }
  static Signature AllGather(size_t bytes) { return OfBytes(Kind::kAllGather, bytes); }
  static Signature AllToAll(size_t bytes) { return OfBytes(Kind::kAllToAll, bytes); }
  static Signature ReduceScatter(int64_t count, DType dtype, std::span<const TwinnedSlice> slices);
  static Signature AllGatherSlices(std::span<const Range> slices);

  Kind kind;
  DType dtype = DType::kU8;
  uint16_t slices = 0;  // A hash of how the data is divided among the ranks.
  int32_t root = 0;
  int64_t count = 0;  // For all_to_all, the bytes that go from one of two ranks to the other.

  bool operator==(const Signature&) const = default;

 private:
  static Signature OfBytes(Kind kind, size_t bytes) {
    return {.kind = kind, .count = static_cast<int64_t>(bytes)};
  }
};

bool CanSum(DType dtype);

// Returns text such as "all_reduce of 8 float32".
std::string Describe(const Signature& call);

// Checks that this rank's own call is valid among `ranks` ranks.
absl::Status CheckCall(const Signature& call, int ranks);

// Returns a collective_mismatch fault that names both calls if they differ.
absl::Status CheckSameCall(int rank, const Signature& call, int peer, const Signature& peer_call);

// Returns the bad_link fault for a signature or data that does not match its checksum.
absl::Status ChecksumMismatch(int from, int to);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_SIGNATURE_H_
