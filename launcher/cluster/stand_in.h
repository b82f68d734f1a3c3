#ifndef LOCKSTEP_LAUNCHER_CLUSTER_STAND_IN_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_STAND_IN_H_

#include "absl/status/status.h"

namespace lockstep {

// Forks, and returns in the child, which is in a session of its own. The parent stays behind as a
// stand-in: it passes its signals on to the child, and ends as the child does. If the stand-in is
// killed, the child gets SIGTERM.
//
// mpirun sends SIGKILL to a task's process group 250 ms after SIGTERM, which is too soon for a
// save. This leaves only the stand-in in that group. Call it before there are other threads.
absl::Status LeaveStandIn();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_STAND_IN_H_
