#include "backends/host/mesh.h"

#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "core/base/hash.h"

namespace lockstep::host {
namespace {

constexpr int kSendFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
constexpr pollfd kUnwatched = {.fd = -1};

absl::Status Lost(int peer) {
  return absl::UnavailableError(absl::StrCat("lost the connection to rank ", peer));
}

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

Mesh::Mesh(Rendezvous& rendezvous, std::vector<Fd> sockets, LinkTap* tap)
    : rendezvous_(rendezvous),
      rank_(rendezvous.rank()),
      sockets_(std::move(sockets)),
      tap_(tap),
      out_(sockets_.size()),
      in_(sockets_.size()),
      watched_(sockets_.size(), kUnwatched) {}

absl::Status Mesh::Fail(const absl::Status& error) {
  if (error.ok()) return status();
  const std::lock_guard lock(mutex_);
  if (!failed_) {
    error_ = error;
    failed_ = true;
    for (const Fd& socket : sockets_) {
      if (socket.valid()) shutdown(socket.get(), SHUT_RDWR);
    }
  }
  return error_;
}

absl::Status Mesh::status() const { return failed_ ? error_ : absl::OkStatus(); }

absl::Status Mesh::Probe(int peer) const {
  pollfd socket = {sockets_[peer].get(), POLLRDHUP};
  return poll(&socket, 1, 0) > 0 ? Lost(peer) : rendezvous_.health();
}

std::array<iovec, 2> Mesh::Transfer::Rest() {
  const size_t of_data = std::min(moved, bytes);
  const size_t of_hash = moved - of_data;
  return {{{data + of_data, bytes - of_data},
           {reinterpret_cast<char*>(&hash) + of_hash, sizeof(hash) - of_hash}}};
}

void Mesh::Send(int peer, const void* data, size_t bytes) {
  const auto* first = static_cast<const char*>(data);
  out_[peer] = {const_cast<char*>(first), bytes, HashBytes({first, bytes})};
}

void Mesh::Receive(int peer, void* data, size_t bytes) {
  in_[peer] = {static_cast<char*>(data), bytes};
}

absl::Status Mesh::Flush() {
  const auto may_sleep_at = std::chrono::steady_clock::now() + kYieldingTime;
  while (true) {
    LS_TRY(status());
    for (int peer = 0; peer < size(); ++peer) LS_TRY(Advance(peer));
    if (std::ranges::all_of(watched_, [](const pollfd& w) { return w.fd < 0; })) break;
    if (std::chrono::steady_clock::now() < may_sleep_at) {
      sched_yield();
    } else {
      LS_TRY(AwaitWatched());
    }
  }
  return absl::OkStatus();
}

// Moves what it can without blocking, and notes what is left to wait for.
absl::Status Mesh::Advance(int peer) {
  Transfer& out = out_[peer];
  Transfer& in = in_[peer];
  const int socket = sockets_[peer].get();
  std::array<iovec, 2> rest;
  msghdr message = {.msg_iov = rest.data(), .msg_iovlen = rest.size()};
  if (out.is_pending()) {
    // A peer that has shut its socket with our data unread may never make `send` fail.
    if ((watched_[peer].revents & POLLRDHUP) != 0) return Fail(Lost(peer));
    rest = out.Rest();
    const ssize_t sent = sendmsg(socket, &message, kSendFlags);
    if (sent < 0 && !WouldBlock()) return Fail(Lost(peer));
    if (sent > 0) out.moved += sent;
  }
  if (in.is_pending()) {
    rest = in.Rest();
    const ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT);
    if (received == 0 || (received < 0 && !WouldBlock())) return Fail(Lost(peer));
    if (received > 0) in.moved += received;
    if (!in.is_pending()) LS_TRY(CheckArrival(peer));
  }
  const auto events = static_cast<int16_t>((out.is_pending() ? POLLOUT | POLLRDHUP : 0) |
                                           (in.is_pending() ? POLLIN : 0));
  watched_[peer] = events == 0 ? kUnwatched : pollfd{socket, events};
  return absl::OkStatus();
}

absl::Status Mesh::CheckArrival(int peer) {
  const Transfer& in = in_[peer];
  if (tap_ != nullptr && tap_->Taps(peer)) {
    const std::vector<char> sent(in.data, in.data + in.bytes);
    std::fill_n(in.data, in.bytes, '\x55');  // For a link that drops it.
    tap_->Deliver(peer, sent.data(), in.data, in.bytes);
  }
  if (HashBytes({in.data, in.bytes}) == in.hash) return absl::OkStatus();
  return Fail(ChecksumMismatch(peer, rank_));
}

absl::Status Mesh::AwaitWatched() {
  while (poll(watched_.data(), watched_.size(), kPatienceMilliseconds) <= 0) {
    LS_TRY(Fail(rendezvous_.health()));
  }
  return absl::OkStatus();
}

absl::Status Mesh::AwaitRetry(int peer, int16_t events) {
  // The system limits descriptors in flight; the peers will soon have taken theirs.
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
