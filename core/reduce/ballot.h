#ifndef LOCKSTEP_CORE_REDUCE_BALLOT_H_
#define LOCKSTEP_CORE_REDUCE_BALLOT_H_

#include "core/reduce/checked_communicator.h"

namespace lockstep {

// What a rank has to say between two steps. A ballot adds each up over the ranks.
struct Votes {
  int64_t stop = 0;
  int64_t save = 0;
  int64_t regroup = 0;
  int64_t depart = 0;  // The rank is about to leave a job that goes on.
  int64_t compare_replicas = 0;
  int64_t audit = 0;
  int64_t still_saving = 0;
  int64_t best_unsaved = 0;
  int64_t nonfinite = 0;
  int64_t changed_data = 0;
  // Of the previous step: how long the rank worked rather than waited, and on how many samples.
  int64_t microseconds = 0;
  int64_t samples = 0;
};

// Lets ranks that hear of something at different moments act on it at the same step, with no call
// to the coordinator. A rank that has come through one also knows that every rank has reached it.
class Ballot {
 public:
  explicit Ballot(Communicator& communicator) : checked_(communicator) {}

  // A collective call. It checks the sum exactly, and a wrong one is a bad_reduction fault.
  absl::StatusOr<Votes> Hold(const Votes& own);

 private:
  CheckedCommunicator checked_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_REDUCE_BALLOT_H_
