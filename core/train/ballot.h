#ifndef LOCKSTEP_CORE_TRAIN_BALLOT_H_
#define LOCKSTEP_CORE_TRAIN_BALLOT_H_

#include <memory>

#include "core/device/region.h"
#include "core/train/rank_context.h"

namespace lockstep {

// What a rank would like all ranks to do before the next step.
struct Wishes {
  bool stop = false;
  bool save = false;
  bool regroup = false;
};

// Lets ranks that hear of something at different moments act on it at the same step, with no call
// to the coordinator.
class Ballot {
 public:
  static absl::StatusOr<Ballot> Create(const RankContext& rank);

  // A collective call. Gives all that any rank wishes.
  absl::StatusOr<Wishes> Hold(Wishes own);

 private:
  explicit Ballot(Communicator& communicator) : communicator_(communicator) {}

  Communicator& communicator_;
  std::unique_ptr<Stream>
      stream_;  // Its own, so that it does not wait for the step's last kernels.
  Region votes_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_BALLOT_H_
