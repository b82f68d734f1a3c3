#ifndef LOCKSTEP_LAUNCHER_RUN_TENSORBOARD_H_
#define LOCKSTEP_LAUNCHER_RUN_TENSORBOARD_H_

#include <filesystem>
#include <optional>

#include "launcher/protocol/events.h"
#include "launcher/run/metrics_file.h"

namespace lockstep {

namespace tensorboard {
class Event;
}

// A new file in TensorBoard's format, which it reads after the earlier ones in the same folder.
// So one that a killed run left torn needs no repair. Nothing is created until there is an event
// to flush.
class EventFile {
 public:
  // Removes the files that this class has written there, and the folder if that empties it.
  static absl::Status RemoveAllIn(const std::filesystem::path& folder);

  explicit EventFile(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // Drops the event if very many are being held.
  void Add(const tensorboard::Event& event);
  // These behave as GrowingFile's do.
  absl::Status Flush();
  absl::Status Sync();

 private:
  absl::Status Create();

  std::filesystem::path folder_;
  GrowingFile file_;
};

// The metrics as TensorBoard shows them. When a run goes back, TensorBoard forgets all that it
// has from that step on. The faults, which say why, are therefore a run of their own, in faults/.
class TensorBoardLog {
 public:
  // Removes only the files that this class writes.
  static absl::Status Remove(const std::filesystem::path& folder);

  explicit TensorBoardLog(const std::filesystem::path& folder);

  void Add(const RunEvent& event);
  // These behave as GrowingFile's do.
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
