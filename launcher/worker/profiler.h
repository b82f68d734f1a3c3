#ifndef LOCKSTEP_LAUNCHER_WORKER_PROFILER_H_
#define LOCKSTEP_LAUNCHER_WORKER_PROFILER_H_

#include <optional>
#include <vector>

#include "core/base/timeline.h"
#include "core/collective/rank_context.h"
#include "launcher/profile/rank_profile.h"

namespace lockstep {

// Records a window of one group's steps, and collects it from all the ranks.
class Profiler {
 public:
  Timeline& timeline() { return timeline_; }

  // The group will take the steps after `steps_done`, up to `total_steps`.
  void Plan(int64_t steps_done, int64_t total_steps, int ranks);

  // Starts the span of that step, which ends when `scope` is reset.
  void TimeStep(int64_t step, std::optional<Timeline::Scope>& scope);

  // Whether Collect should follow that step.
  bool IsDue(int64_t step, bool is_stopping) const {
    return is_open_ && (is_stopping || step == last_step_);
  }

  // A collective call, which closes the window. Gives every rank's profile, or none if one came
  // damaged.
  absl::StatusOr<std::vector<RankProfile>> Collect(const RankContext& rank, Stream& stream);

 private:
  Timeline timeline_;
  int step_label_ = timeline_.Name({Timeline::Kind::kStep, "step"});
  int64_t first_step_ = 0;
  int64_t last_step_ = 0;
  size_t capacity_ = 0;
  bool is_open_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_WORKER_PROFILER_H_
