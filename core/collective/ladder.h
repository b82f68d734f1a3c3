// Which communicators can serve a device, and connecting one of them.

#ifndef LOCKSTEP_CORE_COLLECTIVE_LADDER_H_
#define LOCKSTEP_CORE_COLLECTIVE_LADDER_H_

#include <memory>
#include <string>
#include <vector>

#include "core/collective/communicator.h"
#include "core/plugin/registry.h"

namespace lockstep {

// The names of those that serve this kind of device, best first: its own, then the host's.
std::vector<std::string> CommunicatorLadder(const Registry& registry, std::string_view device_kind);

// A collective call. A communicator of host memory is staged if the device needs that. One that
// lacks the algorithm chooses for itself.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectCommunicator(
    const Registry& registry, std::string_view name, Rendezvous& rendezvous, Device& device,
    LinkTap* tap = nullptr, const std::string& algorithm = "auto");

// For messages: "tcp", or "host (staged through host memory)".
std::string DescribeCommunicator(const Registry& registry, std::string_view name,
                                 const Device& device);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_LADDER_H_
