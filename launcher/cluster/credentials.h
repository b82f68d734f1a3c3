// Finds a job's token and TLS files.

#ifndef LOCKSTEP_LAUNCHER_CLUSTER_CREDENTIALS_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_CREDENTIALS_H_

#include "core/base/status.h"
#include "core/cluster/access.h"
#include "launcher/cluster/placement.h"

namespace lockstep {

// If no token is given, it takes the user's own, which is kept in a private file and made on first
// use. It removes the token from the environment, so that no child process inherits it. Call it
// before there are other threads.
absl::StatusOr<Access> ReadAccess(const ClusterFlags& flags);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_CREDENTIALS_H_
