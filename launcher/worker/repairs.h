#ifndef LOCKSTEP_LAUNCHER_WORKER_REPAIRS_H_
#define LOCKSTEP_LAUNCHER_WORKER_REPAIRS_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/cluster/rpc/coordinator_client.h"
#include "core/collective/ladder.h"
#include "core/plugin/registry.h"
#include "core/state/state_versions.h"
#include "launcher/job_file/job_file.h"
#include "launcher/protocol/channel.h"
#include "launcher/worker/fault_injector.h"

namespace lockstep {

// What the ranks do about their checks' findings. A finding needs no protocol of its own: it ends
// the group, and the next begins by agreeing on what to do. Every decision is the same on all
// ranks, and is recorded as a fault event. An error other than a loss of the group is beyond
// repair.
class Repairs {
 public:
  // What a rank brings to a new group.
  struct Holdings {
    std::optional<int64_t> agreed_step;  // Of the snapshot that it can roll back to.
    bool unsaved_best = false;
    std::optional<RunPosition> position;
  };
  struct Agreement {
    bool unsaved_best = false;   // On any rank.
    bool is_state_lost = false;  // No rank came with a state.
  };

  // All four must outlive it.
  Repairs(const Registry& registry, const JobFile& file, const Device& device,
          LauncherChannel& launcher)
      : registry_(registry),
        file_(file),
        device_(device),
        launcher_(launcher),
        ladder_(file.communicators, file.communicator_is_named) {}

  // Whether the error is a finding that the next group can repair.
  static bool CanTry(const absl::Status& error);
  // Keeps the gravest finding, for the next call of Agree.
  void Note(const absl::Status& finding, int64_t step);
  bool has_finding() const { return !finding_.ok(); }

  // What Agree has decided, after the ranks have rolled back. A rank whose device is faulty must
  // leave the job. If a fault is incurable, the ranks must save their state and fail with it.
  bool is_device_faulty() const { return is_suspect_ && !is_incurable_; }
  absl::Status incurable() const { return is_incurable_ ? finding_ : absl::OkStatus(); }

  // Collective calls, in this order, at the start of each group. Agree calls `roll_back` on every
  // rank or on none, after a finding or if only a snapshot is left of the state. Connect takes the
  // best communicator that passes the link check.
  absl::StatusOr<Agreement> Agree(Rendezvous& rendezvous, const Holdings& own,
                                  absl::FunctionRef<absl::Status()> roll_back);
  absl::StatusOr<std::unique_ptr<Communicator>> Connect(Rendezvous& rendezvous, Device& device,
                                                        FaultInjector& fault_injector, int64_t step,
                                                        bool only_saves);

 private:
  Ladder LadderForSaving() const;
  absl::Status RepairLink(const absl::Status& finding, int64_t step, std::string_view from_where);
  absl::Status RepairState(const Findings& gravest, int64_t step, int64_t agreed_step);

  void RecordFault(const absl::Status& finding, int64_t step, std::string_view action,
                   std::string_view remedy);

  const Registry& registry_;
  const JobFile& file_;
  const Device& device_;
  LauncherChannel& launcher_;
  int rank_ = 0;  // These two are of the latest group.
  int size_ = 1;
  absl::Status finding_;  // Not yet repaired.
  int64_t finding_step_ = 0;
  bool is_suspect_ = false;  // An audit has named this rank.
  bool is_incurable_ = false;
  // The ladder's record and the two below only grow, so the ranks merge them by taking the largest.
  Ladder ladder_;
  int64_t last_roll_back_ = -1;  // The step that the ranks went back to, after they differed.
  Findings::RollBacks damage_roll_backs_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_REPAIRS_H_
