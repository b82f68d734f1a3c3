#ifndef LOCKSTEP_LAUNCHER_RUN_RUN_LOG_H_
#define LOCKSTEP_LAUNCHER_RUN_RUN_LOG_H_

#include <deque>

#include "launcher/protocol/events.h"
#include "launcher/run/console.h"
#include "launcher/run/run_folder.h"

namespace lockstep {

// Writes a run's events to metrics.jsonl and to TensorBoard's files. While this machine does not
// keep the folder, it holds the latest events, since the keeper may be lost before it has written
// them.
class RunLog {
 public:
  // Both must outlive the log. It begins by holding events.
  RunLog(RunFolder& folder, Console& console) : folder_(folder), console_(console) {}

  void Add(const RunEvent& event);

  void StartWriting() { is_writing_ = true; }
  void StopWriting() { is_writing_ = false; }
  // Writes the held events that an earlier keeper has not written, or all if there was none.
  void WriteHeldEvents(bool is_first_keeper);

  // Writes the last event and closes metrics.jsonl.
  void Close(int64_t step, EndStatus status);

 private:
  int64_t LastWrittenStep() const;

  RunFolder& folder_;
  Console& console_;
  bool is_writing_ = false;
  std::deque<RunEvent> held_;
  // Whether the latest write failed. The user is warned only when that begins.
  bool metrics_lag_ = false;
  bool tensorboard_lags_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_RUN_RUN_LOG_H_
