#ifndef LOCKSTEP_CORE_CLUSTER_COORDINATOR_H_
#define LOCKSTEP_CORE_CLUSTER_COORDINATOR_H_

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/cluster/membership.h"

namespace lockstep {

// Something for the launcher to record or to do.
struct News {
  struct Record {  // A group's records come in order, each once.
    std::string text;
  };
  struct Report {
    std::string text;
  };

  struct Stall {
    Failure failure;
  };

  absl::Time time;
  std::variant<Record, Report, Stall, Decision::What> what;
};

// Serves proto/coordinator.proto over gRPC, on one thread for any number of ranks. It only
// translates: Membership makes the decisions. Thread-safe.
class Coordinator {
 public:
  // Port 0 takes a free one.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(
      const MembershipOptions& options, const std::string& listen = "127.0.0.1:0");

  // Ends the calls that are waiting.
  virtual ~Coordinator() = default;

  // HOST:PORT, with the port that was taken.
  virtual const std::string& address() const = 0;

  // These four are Membership's. The launcher learns of a death long before the heartbeats do.
  virtual void ReportExit(const Member& member, const std::string& how, bool would_repeat) = 0;
  virtual void ReportSuspension(const Member& member) = 0;
  virtual void StopReplacing() = 0;
  virtual std::optional<Ending> ending() const = 0;

  // All that has happened since the last call, in order.
  virtual std::vector<News> TakeNews() = 0;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_COORDINATOR_H_
