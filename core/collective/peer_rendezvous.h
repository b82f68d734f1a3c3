#ifndef LOCKSTEP_CORE_COLLECTIVE_PEER_RENDEZVOUS_H_
#define LOCKSTEP_CORE_COLLECTIVE_PEER_RENDEZVOUS_H_

#include <memory>

#include "core/collective/communicator.h"
#include "core/plugin/registry.h"

namespace lockstep {

// Rendezvous::Exchange, over a communicator of host memory.
absl::StatusOr<std::vector<std::string>> ExchangeOver(Communicator& peers, std::string_view name,
                                                      std::string_view value);

// Goes from rank to rank, over checksummed sockets of its own, and so needs no coordinator. Its
// waits end only with the group.
struct PeerChannel {
  std::shared_ptr<Rendezvous> rendezvous;
  std::shared_ptr<Communicator> peers;  // Moves host memory, over the same sockets.
};

// This is a collective call.
absl::StatusOr<PeerChannel> ConnectPeerChannel(const Registry& registry,
                                               const std::shared_ptr<Rendezvous>& group,
                                               Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_PEER_RENDEZVOUS_H_
