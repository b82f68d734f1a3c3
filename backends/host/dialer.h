#ifndef LOCKSTEP_BACKENDS_HOST_DIALER_H_
#define LOCKSTEP_BACKENDS_HOST_DIALER_H_

#include <span>
#include <vector>

#include "backends/host/peer_socket.h"
#include "core/collective/rendezvous.h"

namespace lockstep::host {

enum class Transport {
  kUnix,  // Abstract sockets, which leave nothing in the file system.
  kTcp,   // Listens on the local address of the connection to the coordinator.
};

// This collective call returns a connected socket for each of `ranks`, which must be ascending.
// This rank's own entry is invalid. Each rank publishes a fresh key through the rendezvous, and
// both ends of a connection to it must hold that key. Sockets between machines stay encrypted,
// unless the job is insecure.
absl::StatusOr<std::vector<PeerSocket>> DialPeers(Rendezvous& rendezvous, Transport transport,
                                                  std::span<const int> ranks);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_DIALER_H_
