#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_ACTIVITY_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_ACTIVITY_H_

#include <atomic>
#include <memory>

#include "core/base/attrs.h"
#include "core/base/file.h"
#include "core/cluster/member.h"
#include "core/collective/traced_communicator.h"

namespace lockstep {

// What a worker is doing, in memory that its launcher can still read once the worker is dead or
// frozen. Copies share that memory, and any thread may use them.
class Activity {
 public:
  enum class Phase { kStart, kRecovery, kStep, kEvaluation, kSave };

  // `file` is a memory file, which may be empty.
  static absl::StatusOr<Activity> In(const Fd& file);

  void Enter(Phase phase) const { shared().phase.store(phase, std::memory_order_relaxed); }
  void SetStep(int64_t step) const { shared().step.store(step, std::memory_order_relaxed); }
  // Whether a save is being written in the background.
  void SetWriting(bool writing) const { shared().writing = writing; }
  // The launcher's order to stop waiting for peers and for the coordinator.
  void OrderToGiveUp() const { shared().must_give_up = true; }
  std::shared_ptr<CollectiveTrace> trace() const { return {memory_, &shared().trace}; }

  Phase phase() const { return shared().phase; }
  bool must_give_up() const { return shared().must_give_up; }
  int64_t step() const { return shared().step; }
  absl::Duration time_in_collectives() const {
    return absl::Nanoseconds(shared().trace.nanoseconds_inside.load());
  }
  RankStatus ToStatus() const;
  // Whether the worker is getting on with a step, an evaluation or a save, rather than waiting.
  bool IsComputing() const;
  // For a fault event: the phase, then "collective" if it is in one, then "save" if it is writing
  // in the background.
  Strings Describe() const;

 private:
  struct Shared {
    std::atomic<Phase> phase;
    std::atomic<int64_t> step;
    std::atomic<bool> writing;
    std::atomic<bool> must_give_up;
    CollectiveTrace trace;
  };

  bool is_in_collective() const { return shared().trace.calls > 0 && shared().trace.is_inside; }
  Shared& shared() const { return *reinterpret_cast<Shared*>(memory_->data()); }

  std::shared_ptr<Mapping> memory_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_ACTIVITY_H_
