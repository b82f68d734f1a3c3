// Names and addresses in the network.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_ADDRESS_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_ADDRESS_H_

#include <string>
#include <string_view>
#include <vector>

#include "core/base/file.h"
#include "core/base/status.h"

namespace lockstep {

struct HostPort {
  // Takes "node1:29500", "10.0.0.1:29500" and "[fd00::1]:29500".
  static absl::StatusOr<HostPort> Parse(std::string_view text);
  std::string ToString() const;

  bool is_numeric() const;
  // Judges by the spelling alone. A machine's own name is not loopback, even if /etc/hosts gives it
  // 127.0.1.1.
  bool is_loopback() const;

  std::string host;
  int port = 0;
};

// Whether the name resolves to an address of this computer. UNAVAILABLE if it does not resolve.
absl::StatusOr<bool> IsThisMachine(const std::string& host);

// Returns a listening socket, which does not block, for each of the host's addresses that is this
// computer's. 0.0.0.0 and :: stand for all addresses of both kinds. Port 0 becomes a free one.
absl::StatusOr<std::vector<Fd>> ListenAt(HostPort& place);

// Returns the IP address from which this computer would reach `ip`.
absl::StatusOr<std::string> OwnAddressTowards(const std::string& ip);

// Returns the name with its domain, or unchanged if it has none.
std::string FullNameOf(const std::string& host);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_ADDRESS_H_
