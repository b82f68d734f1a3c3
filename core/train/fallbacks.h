#ifndef LOCKSTEP_CORE_TRAIN_FALLBACKS_H_
#define LOCKSTEP_CORE_TRAIN_FALLBACKS_H_

#include <string>
#include <vector>

#include "core/collective/rendezvous.h"

namespace lockstep {

// One sentence of Kernel::fallbacks, and the ranks that gave it.
struct Fallback {
  std::string message;
  std::vector<int> ranks;
};

// A collective call, which gives every rank the same list. `own` may repeat a sentence.
absl::StatusOr<std::vector<Fallback>> GatherFallbacks(Rendezvous& rendezvous,
                                                      const std::vector<std::string>& own);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_TRAIN_FALLBACKS_H_
