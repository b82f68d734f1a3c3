// The socket between a worker and its launcher. What the ranks produce goes this way rather than
// through the coordinator, so metrics and checkpoints go on while that is away.

#ifndef LOCKSTEP_LAUNCHER_PROTOCOL_CHANNEL_H_
#define LOCKSTEP_LAUNCHER_PROTOCOL_CHANNEL_H_

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/base/arithmetic.h"
#include "core/base/file.h"
#include "core/cluster/member.h"
#include "launcher/protocol/report.h"

namespace lockstep {

struct ChannelMessage {
  enum class Kind : int32_t {
    kRecord,  // `number` is its position among the generation's.
    kReport,  // These two wait for an answer.
    kEntry,
    kExitReason,  // `number` is the ExitReason.
  };

  Kind kind;
  int64_t generation = 0;
  int64_t number = 0;
  std::string text;
};

// The worker's end. Thread-safe. Its waits end with the launcher, which takes the worker with it.
class LauncherChannel {
 public:
  explicit LauncherChannel(Fd socket) : socket_(std::move(socket)) {}

  // The first call in each group. Gives the ranks that may write to this machine's run folder.
  // ABORTED if the launcher has not heard of the group.
  absl::StatusOr<Range> Enter(int64_t generation);

  // Never blocks. A group's ranks must all add the same records, so that none is lost with a rank.
  void AddRecord(std::string_view record);
  // Returns once the launcher can read them all.
  absl::Status Flush();

  // Returns once the launcher has dealt with it, and with the records before it.
  absl::Status Tell(const Report& report);

  absl::Status SayGoodbye(ExitReason exit_reason);

 private:
  void Post(ChannelMessage::Kind kind, std::string_view text, int64_t number = 0);
  absl::StatusOr<bool> SendSome();
  absl::StatusOr<Range> Ask(ChannelMessage::Kind kind, std::string_view text);

  const Fd socket_;
  std::mutex asking_;
  std::mutex mutex_;
  std::string unsent_;
  int64_t generation_ = 0;
  int64_t records_ = 0;
};

// The launcher's end. It never blocks.
class WorkerChannel {
 public:
  // Sets `theirs` to the worker's end.
  static absl::StatusOr<WorkerChannel> Create(Fd& theirs);

  std::vector<ChannelMessage> Read();
  // An entry gets the writers, or nothing if its group is unknown.
  void Answer(std::optional<Range> writers) const;

 private:
  Fd socket_;
  std::string unread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PROTOCOL_CHANNEL_H_
