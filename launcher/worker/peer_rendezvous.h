#ifndef LOCKSTEP_LAUNCHER_WORKER_PEER_RENDEZVOUS_H_
#define LOCKSTEP_LAUNCHER_WORKER_PEER_RENDEZVOUS_H_

#include <memory>

#include "core/collective/rendezvous.h"
#include "core/device/device.h"
#include "core/plugin/registry.h"

namespace lockstep {

// A collective call. Gives a rendezvous whose exchanges go from rank to rank, over checksummed
// sockets of their own, and so need no coordinator. Its waits end only with the group.
absl::StatusOr<std::shared_ptr<Rendezvous>> ConnectPeerRendezvous(const Registry& registry,
                                                                  std::shared_ptr<Rendezvous> group,
                                                                  Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_PEER_RENDEZVOUS_H_
