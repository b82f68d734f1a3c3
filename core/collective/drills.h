#ifndef LOCKSTEP_CORE_COLLECTIVE_DRILLS_H_
#define LOCKSTEP_CORE_COLLECTIVE_DRILLS_H_

#include <atomic>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/collective/drill.h"

namespace lockstep {

// Keeps track of which of a rank's drills are on, and carries out those that need no device.
class Drills : private LinkTap {
 public:
  // `direct_path` names the communicator that link drills break by default. `on_fire` is called
  // for each drill when it first takes effect.
  Drills(const std::vector<Drill>& drills, const std::string& direct_path,
         std::function<void(const Drill&)> on_fire);

  // Call it for each communicator that is about to be connected. It gives null if no drill concerns
  // it.
  LinkTap* TapFor(const std::string& communicator, int rank);

  // Call it before each attempt at a step.
  void BeginStep(int64_t step);

  bool Includes(Drill::Kind kind) const;
  // Has `act` carry out each drill of that kind that is on for this rank.
  absl::Status Fire(Drill::Kind kind, absl::FunctionRef<absl::Status(const Drill&)> act);

 private:
  struct Armed {
    Drill drill;
    LinkFault fault;
    int64_t steps_begun = 0;  // Since the drill became due.
    int64_t transfers = 0;    // While the drill was on.
    std::atomic<bool> is_on = false;
    std::atomic<bool> has_fired = false;
  };

  bool Taps(int from) const override;
  void Deliver(int from, const char* source, char* target, size_t bytes) override;
  bool Breaks(const Armed& armed, int from) const;
  void NoteFired(Armed& armed) const;

  std::deque<Armed> drills_;
  std::function<void(const Drill&)> on_fire_;
  std::string communicator_;
  int rank_ = 0;
  std::optional<int> first_rank_;  // A faulty device stays faulty when the ranks are renumbered.
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_COLLECTIVE_DRILLS_H_
