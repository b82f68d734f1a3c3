// The socket between a worker and its launcher. What the ranks produce goes this way rather than
// through the coordinator, so metrics and checkpoints go on while the coordinator is away.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_CHANNEL_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_CHANNEL_H_

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "launcher/protocol/messages.h"

namespace lockstep {

// A worker with no group enters this generation to offer the state after its Activity's step. It is
// the one writer if the launcher wants that state saved.
inline constexpr int64_t kNoGroup = 0;

// The worker's end. It is thread-safe. Its waits need no deadline, since a worker dies with its
// launcher.
class LauncherChannel {
 public:
  explicit LauncherChannel(Fd socket);

  // This is the first call in each group. It gives the ranks that may write to this machine's run
  // folder, or ABORTED if the launcher has not heard of the group.
  absl::StatusOr<Range> Enter(int64_t generation);

  // Waits only when the launcher is thousands of records behind, which keeps memory bounded. A
  // group's ranks must all add the same records, so that none is lost with a rank.
  void AddRecord(Record record);
  // Returns once the launcher can read all the records.
  absl::Status Flush();

  // Returns once the launcher has dealt with the notice, and with the records before it.
  absl::Status Notify(Notice notice);

  absl::StatusOr<SaveStep> PlanSave(const SaveRequest& request);

  absl::Status SendExitReason(ExitReason reason);

  // Any thread may call this as the process dies, even from within another call. It allocates
  // nothing, and gives up after a few seconds.
  void SendFatalReason(FatalReason reason);

 private:
  void Post(const WorkerMessage& message);
  absl::StatusOr<LauncherReply> Call(const WorkerMessage& message);

  const Fd socket_;
  std::mutex call_mutex_;       // Only one reply is awaited at a time.
  std::recursive_mutex mutex_;  // Guards the rest. Only a dying thread waits while it holds this.
  std::string unsent_;
  std::array<std::string, 3> fatal_frames_;  // By FatalReason. Each is sent at most once.
  int64_t generation_ = 0;
  int64_t records_ = 0;
};

// The launcher's end. It never blocks.
class WorkerChannel {
 public:
  // Sets `theirs` to the worker's end.
  static absl::StatusOr<WorkerChannel> Create(Fd& theirs);

  // Gives the whole messages that have come since the last call.
  absl::StatusOr<std::vector<WorkerMessage>> Receive();
  void Reply(const LauncherReply& reply) const;

 private:
  Fd socket_;
  std::string unread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_CHANNEL_H_
