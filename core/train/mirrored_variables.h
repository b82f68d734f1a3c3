#ifndef LOCKSTEP_CORE_TRAIN_MIRRORED_VARIABLES_H_
#define LOCKSTEP_CORE_TRAIN_MIRRORED_VARIABLES_H_

#include "core/device/region.h"
#include "core/train/rank_context.h"
#include "core/train/weights.h"

namespace lockstep {

// An arena of which every rank holds an equal copy on its device. Both calls are collective. They
// compare hashes of the copies over the rendezvous, never over the link that made them, and
// fail on every rank with DATA_LOSS if one differs.
class MirroredVariables {
 public:
  // Broadcasts rank 0's `initial`, which the others may leave empty, and reads every copy back.
  static absl::StatusOr<MirroredVariables> Mirror(const RankContext& rank, Stream& stream,
                                                  size_t bytes, const HostWeights& initial);

  MirroredVariables() = default;

  // Reads this rank's copy back.
  absl::StatusOr<HostWeights> ReadAgreed(Rendezvous& rendezvous, Stream& stream);

  Region& region() { return region_; }

 private:
  absl::StatusOr<HostWeights> Read(Stream& stream);

  Region region_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_MIRRORED_VARIABLES_H_
