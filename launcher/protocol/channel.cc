#include "launcher/protocol/channel.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "absl/time/clock.h"
#include "launcher/protocol/encoding.h"
#include "launcher/system/signals.h"

namespace lockstep {
namespace {

// Quick steps make records faster than the launcher takes them at its own pace.
constexpr size_t kMostUnsentBytes = 1 << 20;

// How long a dying worker tries to say why, and how often.
constexpr absl::Duration kFatalReasonTimeout = absl::Seconds(2);
constexpr absl::Duration kFatalReasonRetryPeriod = absl::Milliseconds(1);

absl::Status LauncherIsGone() { return absl::InternalError("the launcher has stopped listening"); }

// Removes from `bytes` what the socket takes without blocking. Gives false if the socket is broken.
bool SendWhatFits(const Fd& socket, std::string& bytes) {
  if (bytes.empty()) return true;
  const ssize_t sent = send(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) bytes.erase(0, sent);
  return sent >= 0 || errno == EAGAIN || errno == EINTR;
}

}  // namespace

LauncherChannel::LauncherChannel(Fd socket) : socket_(std::move(socket)) {
  for (size_t i = 0; i < fatal_frames_.size(); ++i)
    fatal_frames_[i] = Frame(EncodeMessage<WorkerMessage>(static_cast<FatalReason>(i)));
}

absl::StatusOr<Range> LauncherChannel::Enter(int64_t generation) {
  {
    const std::lock_guard lock(mutex_);
    generation_ = generation;
    records_ = 0;
  }
  LS_TRY_ASSIGN(const LauncherReply reply, Call(EnterGroup{generation}));
  if (!reply.writers) return absl::AbortedError("the launcher has not heard of the group");
  return *reply.writers;
}

void LauncherChannel::AddRecord(Record record) {
  {
    const std::lock_guard lock(mutex_);
    Post(NumberedRecord{generation_, records_++, std::move(record)});
    SendWhatFits(socket_, unsent_);
    if (unsent_.size() <= kMostUnsentBytes) return;
  }
  Flush().IgnoreError();  // A worker whose launcher has gone dies with it.
}

absl::Status LauncherChannel::Flush() {
  while (true) {
    {
      const std::lock_guard lock(mutex_);
      if (!SendWhatFits(socket_, unsent_)) return LauncherIsGone();
      if (unsent_.empty()) return absl::OkStatus();
    }
    SignalWatch::Wake(getppid());
    pollfd room = {socket_.get(), POLLOUT};
    poll(&room, 1, -1);
  }
}

absl::Status LauncherChannel::Notify(Notice notice) { return Call(std::move(notice)).status(); }

absl::StatusOr<SaveStep> LauncherChannel::PlanSave(const SaveRequest& request) {
  LS_TRY_ASSIGN(const LauncherReply reply, Call(request));
  return reply.save_step;
}

absl::Status LauncherChannel::SendExitReason(ExitReason reason) {
  Post(reason);
  return Flush();
}

void LauncherChannel::SendFatalReason(FatalReason reason) {
  const absl::Time deadline = absl::Now() + kFatalReasonTimeout;
  std::string& frame = fatal_frames_.at(static_cast<size_t>(reason));
  std::unique_lock lock(mutex_, std::defer_lock);
  for (; absl::Now() < deadline; absl::SleepFor(kFatalReasonRetryPeriod)) {
    if (!lock.owns_lock() && !lock.try_lock()) continue;
    // The unsent bytes go first, since they may begin in the middle of a frame.
    if (!SendWhatFits(socket_, unsent_)) return;
    if (unsent_.empty() && (!SendWhatFits(socket_, frame) || frame.empty())) return;
  }
}

void LauncherChannel::Post(const WorkerMessage& message) {
  const std::string frame = Frame(EncodeMessage(message));
  const std::lock_guard lock(mutex_);
  unsent_.append(frame);
}

absl::StatusOr<LauncherReply> LauncherChannel::Call(const WorkerMessage& message) {
  const std::lock_guard lock(call_mutex_);
  Post(message);
  LS_TRY(Flush());
  SignalWatch::Wake(getppid());
  for (std::string received;;) {
    std::array<char, 64> bytes{};
    const ssize_t count = TEMP_FAILURE_RETRY(read(socket_.get(), bytes.data(), bytes.size()));
    if (count <= 0) return LauncherIsGone();
    std::string_view stream = received.append(bytes.data(), count);
    if (const auto reply = TakeFrame(stream)) return DecodeMessage<LauncherReply>(*reply);
  }
}

absl::StatusOr<WorkerChannel> WorkerChannel::Create(Fd& theirs) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return SystemError("cannot open a socket");
  WorkerChannel channel;
  channel.socket_ = Fd(ends[0]);
  theirs = Fd(ends[1]);
  return channel;
}

absl::StatusOr<std::vector<WorkerMessage>> WorkerChannel::Receive() {
  std::vector<WorkerMessage> messages;
  // One read takes all that the socket holds, so a busy worker cannot keep the launcher here.
  int waiting = 0;
  if (ioctl(socket_.get(), FIONREAD, &waiting) != 0 || waiting == 0) return messages;
  const size_t old_size = unread_.size();
  unread_.resize(old_size + waiting);
  const ssize_t count = recv(socket_.get(), unread_.data() + old_size, waiting, MSG_DONTWAIT);
  unread_.resize(old_size + std::max<ssize_t>(count, 0));

  std::string_view rest = unread_;
  while (const std::optional<std::string_view> encoded = TakeFrame(rest)) {
    LS_TRY_ASSIGN(WorkerMessage message, DecodeMessage<WorkerMessage>(*encoded));
    messages.push_back(std::move(message));
  }
  unread_.erase(0, unread_.size() - rest.size());
  return messages;
}

void WorkerChannel::Reply(const LauncherReply& reply) const {
  std::string frame = Frame(EncodeMessage(reply));
  SendWhatFits(socket_, frame);  // There is room, since the worker awaits only this one.
}

}  // namespace lockstep
