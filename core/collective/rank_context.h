#ifndef LOCKSTEP_CORE_COLLECTIVE_RANK_CONTEXT_H_
#define LOCKSTEP_CORE_COLLECTIVE_RANK_CONTEXT_H_

#include "core/base/timeline.h"
#include "core/collective/communicator.h"
#include "core/device/device.h"

namespace lockstep {

// What one rank works with. There is no global rank state, so ranks can be threads too.
struct RankContext {
  Device& device;
  Communicator& communicator;
  Rendezvous& rendezvous;
  Timeline* timeline = nullptr;  // If not null, this records the rank's ops and its waits for data.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_RANK_CONTEXT_H_
