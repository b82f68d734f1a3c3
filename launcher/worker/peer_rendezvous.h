#ifndef LOCKSTEP_LAUNCHER_WORKER_PEER_RENDEZVOUS_H_
#define LOCKSTEP_LAUNCHER_WORKER_PEER_RENDEZVOUS_H_

#include <memory>

#include "core/collective/rendezvous.h"
#include "core/device/device.h"
#include "core/plugin/registry.h"
#include "core/state/saver.h"

namespace lockstep {

// A collective call. Gives a channel that goes from rank to rank, over checksummed sockets of its
// own, and so needs no coordinator. Its waits end only with the group.
absl::StatusOr<Saver::Channel> ConnectPeerChannel(const Registry& registry,
                                                  const std::shared_ptr<Rendezvous>& group,
                                                  Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_PEER_RENDEZVOUS_H_
