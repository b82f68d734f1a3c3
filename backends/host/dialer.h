#ifndef LOCKSTEP_BACKENDS_HOST_DIALER_H_
#define LOCKSTEP_BACKENDS_HOST_DIALER_H_

#include <span>
#include <vector>

#include "core/base/file.h"
#include "core/collective/rendezvous.h"

namespace lockstep::host {

enum class Family {
  kUnix,  // Abstract sockets, which leave nothing in the file system.
  kTcp,   // At the address that leads to the coordinator.
};

// A collective call that gives a connected socket to each of `ranks` but this one, in their order,
// which is rising. A caller must sign the listener's nonce with the job's token, or is dropped.
absl::StatusOr<std::vector<Fd>> DialPeers(Rendezvous& rendezvous, Family family,
                                          std::span<const int> ranks);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_DIALER_H_
