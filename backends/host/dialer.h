#ifndef LOCKSTEP_BACKENDS_HOST_DIALER_H_
#define LOCKSTEP_BACKENDS_HOST_DIALER_H_

#include <span>
#include <vector>

#include "core/base/file.h"
#include "core/collective/rendezvous.h"

namespace lockstep::host {

enum class Transport {
  kUnix,  // Abstract sockets, which leave nothing in the file system.
  kTcp,   // Listens on the local address of the connection to the coordinator.
};

// This collective call returns a connected socket for each of `ranks`, which must be ascending.
// This rank's own entry is invalid. A connecting peer must sign the listener's nonce with the job's
// token, or it is dropped.
absl::StatusOr<std::vector<Fd>> DialPeers(Rendezvous& rendezvous, Transport transport,
                                          std::span<const int> ranks);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_DIALER_H_
