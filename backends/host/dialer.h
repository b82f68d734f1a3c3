#ifndef LOCKSTEP_BACKENDS_HOST_DIALER_H_
#define LOCKSTEP_BACKENDS_HOST_DIALER_H_

#include <vector>

#include "core/base/file.h"
#include "core/collective/rendezvous.h"

namespace lockstep::host {

enum class Family {
  kUnix,  // Abstract sockets, which leave nothing in the file system.
  kTcp,   // On loopback.
};

// A collective call that gives a connected socket to every other rank, by rank. A connection that
// does not present the listener's nonce, which travels over the rendezvous, is dropped.
absl::StatusOr<std::vector<Fd>> DialAllPeers(Rendezvous& rendezvous, Family family);

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_DIALER_H_
