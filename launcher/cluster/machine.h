#ifndef LOCKSTEP_LAUNCHER_CLUSTER_MACHINE_H_
#define LOCKSTEP_LAUNCHER_CLUSTER_MACHINE_H_

#include <memory>
#include <optional>
#include <string>

#include "core/cluster/rpc/coordinator.h"
#include "core/cluster/rpc/machine_link.h"
#include "launcher/cluster/placement.h"
#include "launcher/system/signals.h"

namespace lockstep {

// This launcher as one of a job's machines, from when it joins until it leaves. It also serves the
// coordinator if the coordinator's address is this machine's and no other process serves it.
class Machine {
 public:
  // Blocks until the job has started, and meanwhile prints what it is waiting for. Call it from the
  // main thread, before there are other threads. Returns INVALID_ARGUMENT if the coordinator
  // refuses this machine, and CANCELLED on a stop signal.
  static absl::StatusOr<std::unique_ptr<Machine>> Join(const Placement& placement,
                                                       const JoinRequest& join_request,
                                                       absl::Duration join_timeout);

  // If this machine serves the coordinator, it keeps serving for up to a few seconds, since the
  // other machines may not yet know how the job ended.
  ~Machine();

  // mpirun kills all tasks as soon as one exits with an error, and another may still be saving.
  // After this call, a task of mpirun waits in the destructor for mpirun's signal, or for a few
  // seconds.
  void LetOthersExitFirst() { exits_last_ = placement_.task && placement_.task->is_mpi(); }

  // Joins the same job as a new machine, after the coordinator has dropped this one.
  absl::Status JoinAgain();

  const Placement& placement() const { return placement_; }
  const NodeAssignment& assignment() const { return assignment_; }
  // If this machine joined late, returns the plan of the round that was already running.
  const std::optional<std::string>& missed_round() const { return missed_round_; }
  const std::string& address() const { return address_; }  // The coordinator's address.
  bool serves_coordinator() const { return coordinator_ != nullptr; }
  absl::Duration join_timeout() const { return join_timeout_; }

  MachineLink& link() { return *link_; }
  SignalWatch& signals() { return signals_; }

 private:
  Machine(Placement placement, JoinRequest join_request, absl::Duration join_timeout,
          SignalWatch signals)
      : placement_(std::move(placement)),
        join_request_(std::move(join_request)),
        join_timeout_(join_timeout),
        signals_(std::move(signals)) {}

  absl::Status Serve(const std::string& listen);
  absl::Status TryToServe();
  absl::Status AwaitAssignment();

  const Placement placement_;
  JoinRequest join_request_;
  const absl::Duration join_timeout_;
  SignalWatch signals_;
  uint64_t nonce_ = 0;
  bool exits_last_ = false;
  std::string address_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<MachineLink> link_;
  NodeAssignment assignment_;
  std::optional<std::string> missed_round_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_CLUSTER_MACHINE_H_
