#ifndef LOCKSTEP_CORE_CLUSTER_RPC_COORDINATOR_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_COORDINATOR_H_

#include <functional>
#include <memory>
#include <string>

#include "core/cluster/access.h"
#include "core/cluster/membership.h"

namespace lockstep {

struct CoordinatorOptions {
  std::string listen = "127.0.0.1:0";  // Port 0 takes a free one.
  Access access;
  // If a launcher serves the coordinator, these are the host and the nonce of its MachineLink.
  std::string server_host;
  uint64_t server_nonce = 0;
  std::function<void(const std::string&)> log;  // Hears of machines that come and go. May be null.
};

// Serves proto/coordinator.proto over gRPC, on one thread for any number of ranks. It only
// translates: Roster and Membership make the decisions. Thread-safe.
class Coordinator {
 public:
  // Starts a coordinator for launchers, which tell it what the job is. It serves one job after
  // another.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Serve(const CoordinatorOptions& options);
  // Starts a coordinator for workers that have no launcher, such as threads.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(const MembershipOptions& membership,
                                                            const CoordinatorOptions& options = {});

  // Ends the calls that are waiting.
  virtual ~Coordinator() = default;

  // HOST:PORT, with the port that was taken.
  virtual const std::string& address() const = 0;
  // Whether a launcher other than the serving one still needs the coordinator.
  virtual bool has_other_machines() const = 0;
  // Tells a coordinator from Start of a worker's exit, as a launcher would. See Membership::Exited.
  virtual void NoteExit(const Member& member, const std::string& how, bool would_repeat) = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_COORDINATOR_H_
