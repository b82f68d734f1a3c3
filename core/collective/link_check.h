// Finds links that deliver wrong data while every call reports success.

#ifndef LOCKSTEP_CORE_COLLECTIVE_LINK_CHECK_H_
#define LOCKSTEP_CORE_COLLECTIVE_LINK_CHECK_H_

#include <memory>
#include <string>
#include <vector>

#include "core/collective/communicator.h"

namespace lockstep {

struct BadLink {
  int from;
  int to;
  std::string what;  // "arrived as zeros"
};

// The outcome of a link check. It is the same on every rank.
struct LinkVerdict {
  std::vector<std::string> devices;  // Their labels, by rank.
  std::vector<BadLink> bad_links;
  // A failure that no one link explains. UNIMPLEMENTED: the communicator does not exist here.
  absl::Status trouble;
  bool is_complete = true;  // The communicator lasted through the check, and still works.

  // A bad_link fault that names the pairs, the directions and what arrived.
  absl::Status ToStatus() const;
};

// How long a link may move nothing before it counts as hung: LOCKSTEP_LINK_TIMEOUT seconds, or 60.
absl::Duration LinkTimeout();

// A collective call. It takes the result of connecting, even if that is an error. Every rank sends
// every other patterns that depend on both ranks and the position, in small and bucket sizes, into
// buffers that hold a sentinel. Then all run each collective on known answers. The verdict travels
// over the rendezvous, never over the link in doubt; an error means that the group has ended, or
// that this rank's device is full or lost. A communicator that hangs is aborted at the timeout, and
// fails.
absl::StatusOr<LinkVerdict> CheckLinks(
    const absl::StatusOr<std::unique_ptr<Communicator>>& communicator, Rendezvous& rendezvous,
    Device& device, absl::Duration timeout = LinkTimeout());

// Checks the paths under a communicator, before that is connected. This call may hang.
absl::StatusOr<LinkVerdict> CheckPaths(const CommunicatorDef& def, Rendezvous& rendezvous,
                                       Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LINK_CHECK_H_
