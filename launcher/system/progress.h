#ifndef LOCKSTEP_LAUNCHER_SYSTEM_PROGRESS_H_
#define LOCKSTEP_LAUNCHER_SYSTEM_PROGRESS_H_

#include <ostream>
#include <string>

#include "core/train/trainer.h"

namespace lockstep {

// Shows how training is going: as one bar that is redrawn on a terminal, and elsewhere as a plain
// line every few seconds.
class Progress {
 public:
  // `columns` returns the terminal's width, or 0 if `out` is not a terminal.
  Progress(std::ostream& out, int (*columns)(), int64_t total_steps)
      : out_(out), columns_(columns), total_steps_(total_steps) {}
  // Leaves the cursor on a fresh line.
  ~Progress();

  void AddStep(const StepReport& report, double seconds);
  void PrintLine(const std::string& line);

 private:
  std::string Figures(size_t room) const;
  void DrawBar();

  std::ostream& out_;
  int (*columns_)();
  int64_t total_steps_;
  StepReport latest_{};
  // These sums decay exponentially with each step.
  double recent_steps_ = 0;
  double recent_loss_ = 0;
  double recent_samples_ = 0;
  double recent_seconds_ = 0;
  double seconds_since_shown_ = 0;
  int64_t widest_figures_ = 0;
  bool bar_is_drawn_ = false;
};

int StandardErrorColumns();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_SYSTEM_PROGRESS_H_
