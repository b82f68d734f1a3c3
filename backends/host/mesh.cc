#include "backends/host/mesh.h"

#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <optional>

#include "backends/host/tcp_path.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/collective/link_tap.h"

namespace lockstep::host {
namespace {

constexpr int kSendFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
constexpr pollfd kUnwatched = {.fd = -1};

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

// A message of one byte with room for one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

}  // namespace

Mesh::Mesh(Rendezvous& rendezvous, const std::vector<int>& ranks, std::vector<PeerSocket> sockets,
           LinkTap* tap)
    : rendezvous_(rendezvous),
      ranks_(ranks),
      rank_(static_cast<int>(std::ranges::find(ranks, rendezvous.rank()) - ranks.begin())),
      sockets_(std::move(sockets)),
      tap_(tap),
      path_timeout_(rendezvous.location().path_timeout),
      links_(sockets_.size()),
      watched_(sockets_.size(), kUnwatched) {}

absl::Status Mesh::CheckPathTo(int peer) const {
  return CheckPath(sockets_[peer].get(), InGroup(rank_), InGroup(peer), path_timeout_);
}

absl::Status Mesh::Lost(int peer) const {
  LS_TRY(CheckPathTo(peer));
  return absl::UnavailableError(absl::StrCat("lost the connection to rank ", InGroup(peer)));
}

absl::Status Mesh::Fail(const absl::Status& error) {
  return error_.Keep(error, [this] {
    for (const PeerSocket& socket : sockets_) {
      if (socket.valid()) shutdown(socket.get(), SHUT_RDWR);
    }
  });
}

absl::Status Mesh::status() const { return error_.status(); }

absl::Status Mesh::Probe(int peer) const {
  LS_TRY(CheckPathTo(peer));
  pollfd socket = {sockets_[peer].get(), POLLRDHUP};
  return poll(&socket, 1, 0) > 0 ? Lost(peer) : rendezvous_.health();
}

absl::Status Mesh::ProbeAll() const {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) LS_TRY(Probe(peer));
  }
  return absl::OkStatus();
}

void Mesh::Transfer::AddRest(msghdr& message) {
  if (!is_pending()) return;
  const size_t of_data = std::min(moved, bytes);
  const size_t of_hash = moved - of_data;
  message.msg_iov[message.msg_iovlen++] = {data + of_data, bytes - of_data};
  message.msg_iov[message.msg_iovlen++] = {reinterpret_cast<char*>(&hash) + of_hash,
                                           sizeof(hash) - of_hash};
}

size_t Mesh::Transfer::Take(size_t count) {
  const size_t taken = is_pending() ? std::min(count, bytes + sizeof(hash) - moved) : 0;
  moved += taken;
  return count - taken;
}

void Mesh::Send(int peer, const void* data, size_t bytes) {
  const auto* first = static_cast<const char*>(data);
  if (first != last_planned_.data || bytes != last_planned_.bytes)
    last_planned_ = {const_cast<char*>(first), bytes, HashBytes({first, bytes})};
  links_[peer].out = last_planned_;
}

void Mesh::Receive(int peer, void* data, size_t bytes) {
  links_[peer].in = {static_cast<char*>(data), bytes};
}

void Mesh::Announce(int peer, const Signature& own, const Signature& expected) {
  Link& link = links_[peer];
  link.own = own;
  link.expected = expected;
  char* const bytes = reinterpret_cast<char*>(&link.own);
  link.out_header = {bytes, sizeof(own), HashBytes({bytes, sizeof(own)})};
  link.in_header = {reinterpret_cast<char*>(&link.theirs), sizeof(own)};
}

absl::Status Mesh::Flush() { return Move(/*until_all_end=*/true); }

absl::Status Mesh::MoveUntilOneEnds() { return Move(/*until_all_end=*/false); }

absl::Status Mesh::Move(bool until_all_end) {
  last_planned_ = {};
  one_has_ended_ = false;
  const auto may_sleep_at = std::chrono::steady_clock::now() + kYieldingTime;
  while (true) {
    LS_TRY(status());
    // Read before failing on a lost peer, since its header may show a mismatched call as the cause.
    std::optional<int> gone;
    for (int peer = 0; peer < size(); ++peer) {
      if (!Write(peer)) gone = peer;
    }
    for (int peer = 0; peer < size(); ++peer) LS_TRY(Read(peer));
    if (gone) return Fail(Lost(*gone));
    const bool all_have_ended =
        std::ranges::all_of(watched_, [](const pollfd& w) { return w.fd < 0; });
    if (all_have_ended || (one_has_ended_ && !until_all_end)) return absl::OkStatus();
    if (std::chrono::steady_clock::now() < may_sleep_at) {
      sched_yield();
    } else {
      LS_TRY(AwaitWatched());
    }
  }
}

// Sends what it can without blocking. Returns false if the peer has gone.
bool Mesh::Write(int peer) {
  Link& link = links_[peer];
  std::array<iovec, 4> rest;
  msghdr message = {.msg_iov = rest.data()};
  link.out_header.AddRest(message);
  link.out.AddRest(message);
  if (message.msg_iovlen == 0) return true;
  // A peer that has shut its socket with our data unread may never make `send` fail.
  if ((watched_[peer].revents & POLLRDHUP) != 0) return false;
  const ssize_t sent = sockets_[peer].Send(message);
  if (sent < 0) return WouldBlock();
  link.out.Take(link.out_header.Take(sent));
  one_has_ended_ |= !link.out.is_pending();
  return true;
}

// Receives what it can without blocking, and notes what is left to wait for.
absl::Status Mesh::Read(int peer) {
  Link& link = links_[peer];
  const int socket = sockets_[peer].get();
  const bool awaits_header = link.in_header.is_pending();
  const bool awaits_data = link.in.is_pending();
  if (awaits_header || awaits_data) {
    std::array<iovec, 4> rest;
    msghdr message = {.msg_iov = rest.data()};
    link.in_header.AddRest(message);
    link.in.AddRest(message);
    const ssize_t received = sockets_[peer].Receive(message);
    if (received == 0 || (received < 0 && !WouldBlock())) return Fail(Lost(peer));
    if (received > 0) link.in.Take(link.in_header.Take(received));
  }
  if (awaits_header && !link.in_header.is_pending()) {
    LS_TRY(CheckArrival(peer, link.in_header));
    LS_TRY(Fail(CheckSameCall(InGroup(rank_), link.expected, InGroup(peer), link.theirs)));
  }
  if (sockets_[peer].is_damaged()) return Fail(ChecksumMismatch(InGroup(peer), InGroup(rank_)));
  if (awaits_data && !link.in.is_pending()) {
    LS_TRY(CheckArrival(peer, link.in));
    one_has_ended_ = true;
  }
  const bool writes = link.out_header.is_pending() || link.out.is_pending();
  const bool reads = link.in_header.is_pending() || link.in.is_pending();
  const auto events =
      static_cast<int16_t>((writes ? POLLOUT | POLLRDHUP : 0) | (reads ? POLLIN : 0));
  watched_[peer] = events == 0 ? kUnwatched : pollfd{socket, events};
  return absl::OkStatus();
}

absl::Status Mesh::CheckArrival(int peer, const Transfer& in) {
  TapArrival(tap_, InGroup(peer), in.data, in.bytes);
  if (HashBytes({in.data, in.bytes}) == in.hash) return absl::OkStatus();
  return Fail(ChecksumMismatch(InGroup(peer), InGroup(rank_)));
}

// It checks every path in turn, since the awaited peer may itself wait for data from this rank.
absl::Status Mesh::AwaitWatched() {
  constexpr int kPollsForAllPaths = 10;
  for (int polls = 0; poll(watched_.data(), watched_.size(), kHealthPollMilliseconds) <= 0;
       ++polls) {
    for (int peer = polls % kPollsForAllPaths; peer < size(); peer += kPollsForAllPaths)
      LS_TRY(Fail(CheckPathTo(peer)));
    LS_TRY(Fail(NameAwaited(rendezvous_.health())));
  }
  return absl::OkStatus();
}

absl::Status Mesh::NameAwaited(const absl::Status& health) const {
  if (!absl::IsDeadlineExceeded(health)) return health;
  std::vector<int> silent;
  for (int peer = 0; peer < size(); ++peer) {
    if (watched_[peer].fd >= 0) silent.push_back(InGroup(peer));
  }
  return absl::DeadlineExceededError(
      absl::StrCat(health.message(), ", with no answer from ", NameRanks(silent)));
}

absl::Status Mesh::AwaitRetry(int peer, int16_t events) {
  // ETOOMANYREFS means too many descriptors in flight, and ends once the peers receive theirs.
  if (!WouldBlock() && errno != ETOOMANYREFS) return Fail(Lost(peer));
  watched_[peer] = {sockets_[peer].get(), events};
  LS_TRY(AwaitWatched());
  watched_[peer] = kUnwatched;
  return Fail(rendezvous_.health());
}

absl::Status Mesh::SendDescriptor(int peer, const Fd& file) {
  DescriptorMessage message;
  cmsghdr* attachment = CMSG_FIRSTHDR(&message.header);
  const int descriptor = file.get();
  attachment->cmsg_len = CMSG_LEN(sizeof(descriptor));
  attachment->cmsg_level = SOL_SOCKET;
  attachment->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(attachment), &descriptor, sizeof(descriptor));
  while (sendmsg(sockets_[peer].get(), &message.header, kSendFlags) < 0) {
    LS_TRY(AwaitRetry(peer, POLLOUT));
  }
  return absl::OkStatus();
}

absl::StatusOr<Fd> Mesh::ReceiveDescriptor(int peer) {
  DescriptorMessage message;
  ssize_t count = 0;
  while ((count = recvmsg(sockets_[peer].get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC)) <
         0) {
    LS_TRY(AwaitRetry(peer, POLLIN));
  }
  if (count == 0) return Fail(Lost(peer));
  const cmsghdr* attachment = CMSG_FIRSTHDR(&message.header);
  if (attachment == nullptr || attachment->cmsg_len != CMSG_LEN(sizeof(int))) {
    return Fail(absl::ResourceExhaustedError("too many open files; raise `ulimit -n`"));
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(attachment), sizeof(descriptor));
  return Fd(descriptor);
}

}  // namespace lockstep::host
