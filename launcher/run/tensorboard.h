#ifndef LOCKSTEP_LAUNCHER_RUN_TENSORBOARD_H_
#define LOCKSTEP_LAUNCHER_RUN_TENSORBOARD_H_

#include <filesystem>
#include <optional>

#include "launcher/protocol/events.h"
#include "launcher/run/event_file.h"

namespace lockstep {

// The metrics as TensorBoard shows them. When a run goes back, TensorBoard forgets all that it
// has from that step on. The faults, which say why, are therefore a run of their own, in faults/.
class TensorBoardLog {
 public:
  // Leaves what others have put there.
  static absl::Status Remove(const std::filesystem::path& folder);

  explicit TensorBoardLog(const std::filesystem::path& folder);

  void Add(const RunEvent& event);
  // As GrowingFile's.
  absl::Status Flush();
  absl::Status Sync();

 private:
  void AddStep(const RunEvent::Step& step, double time);
  void AddFault(const RunEvent::Fault& fault, double time);

  EventFile scalars_;
  EventFile faults_;
  std::optional<int64_t> last_step_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_TENSORBOARD_H_
