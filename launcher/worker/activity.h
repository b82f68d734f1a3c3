#ifndef LOCKSTEP_LAUNCHER_WORKER_ACTIVITY_H_
#define LOCKSTEP_LAUNCHER_WORKER_ACTIVITY_H_

#include <atomic>
#include <memory>

#include "core/base/attrs.h"
#include "core/base/file.h"
#include "core/collective/communicator.h"

namespace lockstep {

// What a worker is doing, in memory that its launcher can still read once the worker is dead or
// frozen. Copies share that memory.
class Activity {
 public:
  enum class Phase { kStart, kRecovery, kStep, kEvaluation, kSave };

  // `file` is a memory file. It may be empty.
  static absl::StatusOr<Activity> In(const Fd& file);

  void Enter(Phase phase) const { board().phase.store(phase, std::memory_order_relaxed); }
  void SetWriting(bool writing) const { board().writing = writing; }
  // Passes every call on, and notes while one is under way.
  std::unique_ptr<Communicator> Watch(std::unique_ptr<Communicator> inner) const;

  // The phase, then "collective" if it is in one, then "save" if it is writing in the background.
  Strings Describe() const;

 private:
  struct Board {
    std::atomic<Phase> phase;
    std::atomic<bool> in_collective;
    std::atomic<bool> writing;
  };

  Board& board() const { return *reinterpret_cast<Board*>(memory_->data()); }

  std::shared_ptr<Mapping> memory_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_ACTIVITY_H_
