#include "launcher/protocol/channel.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "launcher/system/signals.h"

namespace lockstep {
namespace {

using Kind = ChannelMessage::Kind;

struct Header {
  Kind kind;
  uint32_t bytes;
  int64_t generation;
  int64_t number;
};

constexpr Range kUnknownGroup = {-1, -1};

absl::Status Gone() { return absl::InternalError("the launcher has stopped listening"); }

}  // namespace

absl::StatusOr<Range> LauncherChannel::Enter(int64_t generation) {
  {
    const std::lock_guard lock(mutex_);
    generation_ = generation;
    records_ = 0;
  }
  LS_TRY_ASSIGN(const Range writers, Ask(Kind::kEntry, ""));
  if (writers.begin == kUnknownGroup.begin)
    return absl::AbortedError("the launcher has not heard of the group");
  return writers;
}

void LauncherChannel::AddRecord(std::string_view record) {
  Post(Kind::kRecord, record);
  SendSome().IgnoreError();
}

absl::Status LauncherChannel::Flush() {
  while (true) {
    LS_TRY_ASSIGN(const bool is_done, SendSome());
    if (is_done) return absl::OkStatus();
    SignalWatch::Wake(getppid());
    pollfd room = {socket_.get(), POLLOUT};
    poll(&room, 1, -1);
  }
}

absl::Status LauncherChannel::Tell(const Report& report) {
  return Ask(Kind::kReport, EncodeReport(report)).status();
}

absl::Status LauncherChannel::SayGoodbye(ExitReason exit_reason) {
  Post(Kind::kExitReason, "", static_cast<int64_t>(exit_reason));
  return Flush();
}

void LauncherChannel::Post(Kind kind, std::string_view text, int64_t number) {
  const std::lock_guard lock(mutex_);
  const Header header = {kind, static_cast<uint32_t>(text.size()), generation_,
                         kind == Kind::kRecord ? records_++ : number};
  unsent_.append(reinterpret_cast<const char*>(&header), sizeof(header)).append(text);
}

// True if nothing is left.
absl::StatusOr<bool> LauncherChannel::SendSome() {
  const std::lock_guard lock(mutex_);
  if (unsent_.empty()) return true;
  const ssize_t sent =
      send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN && errno != EINTR) return Gone();
  if (sent > 0) unsent_.erase(0, sent);
  return unsent_.empty();
}

absl::StatusOr<Range> LauncherChannel::Ask(Kind kind, std::string_view text) {
  const std::lock_guard lock(asking_);
  Post(kind, text);
  LS_TRY(Flush());
  SignalWatch::Wake(getppid());
  Range answer;
  ssize_t count = 0;
  do {
    count = read(socket_.get(), &answer, sizeof(answer));
  } while (count < 0 && errno == EINTR);
  if (count != sizeof(answer)) return Gone();
  return answer;
}

absl::StatusOr<WorkerChannel> WorkerChannel::Create(Fd& theirs) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return SystemError("cannot open a socket");
  WorkerChannel line;
  line.socket_ = Fd(ends[0]);
  theirs = Fd(ends[1]);
  return line;
}

std::vector<ChannelMessage> WorkerChannel::Read() {
  // One read takes all that the socket holds, and a busy worker cannot keep the launcher here.
  int waiting = 0;
  if (ioctl(socket_.get(), FIONREAD, &waiting) != 0 || waiting == 0) return {};
  const size_t old_size = unread_.size();
  unread_.resize(old_size + waiting);
  const ssize_t count = recv(socket_.get(), unread_.data() + old_size, waiting, MSG_DONTWAIT);
  unread_.resize(old_size + std::max<ssize_t>(count, 0));

  std::vector<ChannelMessage> messages;
  std::string_view rest = unread_;
  for (Header header{}; rest.size() >= sizeof(header);
       rest.remove_prefix(sizeof(header) + header.bytes)) {
    std::memcpy(&header, rest.data(), sizeof(header));
    if (rest.size() < sizeof(header) + header.bytes) break;
    messages.push_back({header.kind, header.generation, header.number,
                        std::string(rest.substr(sizeof(header), header.bytes))});
  }
  unread_.erase(0, unread_.size() - rest.size());
  return messages;
}

void WorkerChannel::Answer(std::optional<Range> writers) const {
  const Range answer = writers.value_or(kUnknownGroup);
  send(socket_.get(), &answer, sizeof(answer), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace lockstep
