#ifndef LOCKSTEP_LAUNCHER_RUN_CONSOLE_H_
#define LOCKSTEP_LAUNCHER_RUN_CONSOLE_H_

#include <optional>
#include <string>
#include <string_view>

#include "launcher/protocol/events.h"
#include "launcher/system/progress.h"

namespace lockstep {

// What a training run shows on standard error while it lasts.
class Console {
 public:
  // A quiet launcher leaves what concerns the whole job to another; see Placement::is_quiet.
  Console(int64_t total_steps, bool is_quiet);

  // These concern this machine, so even a quiet launcher prints them.
  void Print(const std::string& line) { progress_->PrintLine(line); }
  void Warn(std::string_view message) { Print(absl::StrCat("Warning: ", message)); }

  // These concern the whole job.
  void Announce(const std::string& line);
  void Note(std::string_view text) { Announce(absl::StrCat("Note: ", text)); }
  // Shows a step, an evaluation, a fault or a fall-back.
  void Show(const RunEvent& event);

  // Leaves the cursor on a fresh line. No other call may follow.
  void Close() { progress_.reset(); }

 private:
  std::optional<Progress> progress_;
  const bool is_quiet_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_CONSOLE_H_
