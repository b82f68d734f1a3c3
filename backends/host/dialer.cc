#include "backends/host/dialer.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <deque>

#include "absl/time/clock.h"
#include "core/base/random.h"

namespace lockstep::host {
namespace {

constexpr int kPollMilliseconds = 50;
constexpr size_t kMaxStrangers = 64;

struct Endpoint {
  uint64_t nonce;
  uint64_t length;
  sockaddr_storage storage;

  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage); }
};

struct Hello {
  uint64_t nonce;
  int64_t rank;
};

absl::StatusOr<Fd> OpenSocket(int domain, int flags) {
  Fd socket(::socket(domain, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (!socket.valid()) return SystemError("cannot open a socket");
  return socket;
}

// Lets the system choose the name or port.
absl::StatusOr<Fd> Listen(Family family, Endpoint& endpoint) {
  endpoint = {.nonce = FreshNonce()};
  socklen_t length = sizeof(sa_family_t);
  endpoint.storage.ss_family = AF_UNIX;
  if (family == Family::kTcp) {
    const sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    length = sizeof(loopback);
    std::memcpy(&endpoint.storage, &loopback, length);
  }
  LS_TRY_ASSIGN(Fd listener, OpenSocket(endpoint.storage.ss_family, SOCK_NONBLOCK));
  socklen_t bound_length = sizeof(endpoint.storage);
  if (bind(listener.get(), endpoint.address(), length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), endpoint.address(), &bound_length) != 0) {
    return SystemError("cannot listen for peers");
  }
  endpoint.length = bound_length;
  return listener;
}

absl::StatusOr<Fd> Dial(std::string_view published, int rank, int peer) {
  Endpoint endpoint;
  if (published.size() != sizeof(endpoint)) {
    return absl::FailedPreconditionError(absl::StrCat("rank ", peer, " gave a bad address"));
  }
  std::memcpy(&endpoint, published.data(), sizeof(endpoint));
  LS_TRY_ASSIGN(Fd socket, OpenSocket(endpoint.storage.ss_family, 0));
  const timeval timeout = absl::ToTimeval(absl::Seconds(30));
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
  int result = 0;
  do {
    result = connect(socket.get(), endpoint.address(), static_cast<socklen_t>(endpoint.length));
  } while (result != 0 && errno == EINTR);
  const Hello hello = {endpoint.nonce, rank};
  if (result != 0 || send(socket.get(), &hello, sizeof(hello), MSG_NOSIGNAL) != sizeof(hello)) {
    return absl::UnavailableError(SystemError("cannot connect to rank ", peer).message());
  }
  return socket;
}

// Takes the connections of all higher ranks. It never waits on any one of them, so a stranger who
// connects and says nothing delays nobody.
class Greeter {
 public:
  Greeter(const Fd& listener, uint64_t nonce, Rendezvous& rendezvous, std::vector<Fd>& sockets)
      : listener_(listener),
        nonce_(nonce),
        rendezvous_(rendezvous),
        sockets_(sockets),
        missing_(rendezvous.size() - rendezvous.rank() - 1) {}

  absl::Status AcceptAll() {
    const absl::Time deadline = absl::Now() + kSetupTimeout;
    while (missing_ > 0) {
      LS_TRY(rendezvous_.health());
      if (absl::Now() > deadline) {
        return absl::DeadlineExceededError(absl::StrCat(missing_, " peers did not connect"));
      }
      std::vector<pollfd> watched = {{listener_.get(), POLLIN}};
      for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN});
      poll(watched.data(), watched.size(), kPollMilliseconds);
      if (Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)); socket.valid()) {
        callers_.push_back({std::move(socket)});
      } else if (errno == EMFILE || errno == ENFILE) {
        return SystemError("cannot accept a peer");
      }
      for (Caller& caller : callers_) Hear(caller);
      std::erase_if(callers_, [](const Caller& caller) { return !caller.socket.valid(); });
      if (callers_.size() > missing_ + kMaxStrangers) callers_.pop_front();
    }
    return absl::OkStatus();
  }

 private:
  struct Caller {
    Fd socket;
    Hello hello{};
    size_t heard = 0;
  };

  // Takes the socket from the caller once it is known to be a peer or a stranger.
  void Hear(Caller& caller) {
    const ssize_t count =
        recv(caller.socket.get(), reinterpret_cast<char*>(&caller.hello) + caller.heard,
             sizeof(Hello) - caller.heard, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count > 0) caller.heard += count;
    if (count > 0 && caller.heard < sizeof(Hello)) return;
    Fd socket = std::move(caller.socket);
    const int64_t peer = caller.hello.rank;
    if (count > 0 && caller.hello.nonce == nonce_ && peer > rendezvous_.rank() &&
        peer < rendezvous_.size() && !sockets_[peer].valid()) {
      sockets_[peer] = std::move(socket);
      --missing_;
    }
  }

  const Fd& listener_;
  uint64_t nonce_;
  Rendezvous& rendezvous_;
  std::vector<Fd>& sockets_;
  size_t missing_;
  std::deque<Caller> callers_;
};

}  // namespace

absl::StatusOr<std::vector<Fd>> DialAllPeers(Rendezvous& rendezvous, Family family) {
  Endpoint own;
  LS_TRY_ASSIGN(const Fd listener, Listen(family, own));
  LS_TRY_ASSIGN(
      const auto endpoints,
      rendezvous.Exchange(family == Family::kTcp ? "tcp addresses" : "unix addresses",
                          {reinterpret_cast<const char*>(&own), sizeof(own)}, kSetupTimeout));
  std::vector<Fd> sockets(rendezvous.size());
  for (int peer = 0; peer < rendezvous.rank(); ++peer) {
    LS_TRY_ASSIGN(sockets[peer], Dial(endpoints[peer], rendezvous.rank(), peer));
  }
  LS_TRY(Greeter(listener, own.nonce, rendezvous, sockets).AcceptAll());
  const int on = 1;
  for (const Fd& socket : sockets) {
    if (family == Family::kTcp && socket.valid()) {
      setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    }
  }
  return sockets;
}

}  // namespace lockstep::host
