// Public: a group whose ranks are threads of this process. It needs no coordinator and no port.

#ifndef LOCKSTEP_LOCKSTEP_THREAD_GROUP_H_
#define LOCKSTEP_LOCKSTEP_THREAD_GROUP_H_

#include <functional>
#include <memory>

#include "core/collective/rendezvous.h"  // IWYU pragma: export
#include "lockstep/compiler.h"

namespace lockstep {

// Calls `body` once for each rank, each on a new thread, and returns when all calls have returned.
//
// A rank that returns an error or throws ends the group, which ends its peers' waits. The result is
// the first error, as "rank 2: ...". A barrier also fails if a rank returns without reaching it.
absl::Status RunThreadGroup(int ranks, const std::function<absl::Status(Rendezvous&)>& body);

// Gives a rank of a thread group a second rendezvous, with barriers of its own, for a background
// thread. It must not outlive `body`.
std::shared_ptr<Rendezvous> BackgroundChannelOf(Rendezvous& group);

}  // namespace lockstep

#endif  // LOCKSTEP_LOCKSTEP_THREAD_GROUP_H_
