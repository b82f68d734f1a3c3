#ifndef LOCKSTEP_COMM_CARRIER_H_
#define LOCKSTEP_COMM_CARRIER_H_

#include "comm/group.h"

namespace lockstep::comm {

// A library of the caller's, such as NCCL, that moves a device's tensors. The group checks its
// links and its results, and gives it up for the host's communicators as it gives up any other.
class Carrier {
 public:
  // Has the library run a collective on copies of host memory, for the link check. An all-reduce
  // is of int32, a root is 0, and `bytes` is what one rank sends to one other.
  using Run =
      std::function<absl::Status(Signature::Kind, const void* source, void* target, size_t bytes)>;

  // What one rank has seen of one of the library's collectives.
  struct Evidence {
    std::string failure;  // The library's own error, if it gave one.
    // The checksums of what this rank sent, less those of what it got. They add up to 0.
    uint64_t balance = 0;
    // For a sum: all of this rank's pieces, and the projections of the result from `first_result`.
    std::vector<Claim> claims;
    std::span<const double> results;
    size_t first_result = 0;
    DType dtype = DType::kF32;
  };

  Carrier(Group& group, const std::string& name, Run run);

  // Starts the group's next call, and returns once all ranks have made it. The first also checks
  // the links. It gives false if the carrier has been given up.
  absl::StatusOr<bool> Begin(std::string_view call);
  // A collective call, which gives whether the result is right on all ranks.
  absl::StatusOr<bool> Judge(const Evidence& evidence);

  // Passes a host copy of what has arrived from a rank through the drills.
  void Tap(int from, char* data, size_t bytes) { TapArrival(tap_, from, data, bytes); }

 private:
  absl::Status Check();
  // Sets `finding` to the same fault on all ranks, or to OK.
  absl::Status Weigh(Group::Connection& connection, const Evidence& evidence,
                     absl::Status& finding) const;

  Group& group_;
  const Run run_;
  Ladder ladder_;
  Drills drills_;
  LinkTap* tap_ = nullptr;
  bool is_checked_ = false;
};

}  // namespace lockstep::comm

#endif  // LOCKSTEP_COMM_CARRIER_H_
