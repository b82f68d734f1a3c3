#include "backends/host/dialer.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>

#include "backends/host/tcp_path.h"
#include "core/base/pausable_timer.h"
#include "core/base/random.h"

namespace lockstep::host {
namespace {

constexpr int kPollMilliseconds = 50;
constexpr size_t kMaxUnauthenticated = 64;
// The kernel repeats a lost request for a connection after a second.
constexpr absl::Duration kShortestConnectTimeout = absl::Seconds(2);

struct Endpoint {
  uint64_t nonce;
  // Nonzero if the rank runs on the coordinator's machine, which it may know only by an address
  // that others cannot reach. Each peer then uses the address at which it reaches the coordinator.
  uint32_t is_at_coordinator;
  socklen_t length;
  sockaddr_storage storage;

  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage); }
  // The port has the same offset in IPv4 and IPv6 addresses.
  in_port_t& port() { return reinterpret_cast<sockaddr_in*>(&storage)->sin_port; }

  absl::Status SetIp(const std::string& ip) {
    const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(ip.c_str(), nullptr, &hints, &found) != 0)
      return absl::InternalError("'" + ip + "' is not an IP address");
    const in_port_t kept = port();
    length = found->ai_addrlen;
    std::memcpy(&storage, found->ai_addr, length);
    port() = kept;
    freeaddrinfo(found);
    return absl::OkStatus();
  }

  // Returns text such as " at 10.0.0.2 port 40123", or an empty string for a Unix socket.
  std::string Describe() {
    std::array<char, NI_MAXHOST> ip{};
    if (storage.ss_family == AF_UNIX ||
        getnameinfo(address(), length, ip.data(), ip.size(), nullptr, 0, NI_NUMERICHOST) != 0)
      return "";
    return absl::StrCat(" at ", ip.data(), " port ", ntohs(port()));
  }
};

struct Hello {
  int64_t rank;
  std::array<char, 32> proof;
};

Hello HelloFrom(int64_t rank, uint64_t nonce, const Rendezvous& rendezvous) {
  Hello hello = {rank};
  rendezvous.Sign(absl::StrCat("rank ", rank, " calls ", nonce))
      .copy(hello.proof.data(), hello.proof.size());
  return hello;
}

void SetOption(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

absl::StatusOr<Fd> OpenSocket(int domain) {
  Fd socket(::socket(domain, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket.valid()) return SystemError("cannot open a socket");
  return socket;
}

// Lets the system choose the name or port.
absl::StatusOr<Fd> Listen(Transport transport, const NetworkLocation& where, Endpoint& endpoint) {
  endpoint = {.nonce = FreshNonce(), .length = sizeof(sa_family_t)};
  endpoint.storage.ss_family = AF_UNIX;
  if (transport == Transport::kTcp) {
    const bool is_at_coordinator =
        where.has_remote_peers && (where.own == where.coordinator || where.own.starts_with("127."));
    endpoint.is_at_coordinator = is_at_coordinator ? 1 : 0;
    LS_TRY(endpoint.SetIp(!is_at_coordinator          ? where.own
                          : OpenSocket(AF_INET6).ok() ? "::"
                                                      : "0.0.0.0"));
  }
  LS_TRY_ASSIGN(Fd listener, OpenSocket(endpoint.storage.ss_family));
  if (endpoint.storage.ss_family == AF_INET6) SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const socklen_t length = std::exchange(endpoint.length, sizeof(endpoint.storage));
  if (bind(listener.get(), endpoint.address(), length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), endpoint.address(), &endpoint.length) != 0) {
    return SystemError("cannot listen for peers");
  }
  return listener;
}

// Returns 0 once the socket is connected, and otherwise the errno of the failure.
absl::StatusOr<int> Connect(const Fd& socket, Endpoint& endpoint, const Rendezvous& rendezvous) {
  const absl::Duration timeout =
      std::max(rendezvous.location().path_timeout, kShortestConnectTimeout);
  for (PausableTimer timer; timer.Elapsed() < timeout;) {
    if (connect(socket.get(), endpoint.address(), endpoint.length) == 0 || errno == EISCONN)
      return 0;
    if (errno != EINPROGRESS && errno != EALREADY && errno != EAGAIN && errno != EINTR)
      return errno;
    pollfd watched = {socket.get(), POLLOUT};
    poll(&watched, 1, kPollMilliseconds);
    LS_TRY(rendezvous.health());
  }
  return ETIMEDOUT;
}

absl::StatusOr<Fd> Dial(std::string_view published, int peer, const Rendezvous& rendezvous) {
  Endpoint endpoint;
  if (published.size() != sizeof(endpoint))
    return absl::FailedPreconditionError(absl::StrCat("rank ", peer, " gave a bad address"));
  std::memcpy(&endpoint, published.data(), sizeof(endpoint));
  if (endpoint.is_at_coordinator != 0) LS_TRY(endpoint.SetIp(rendezvous.location().coordinator));
  LS_TRY_ASSIGN(Fd socket, OpenSocket(endpoint.storage.ss_family));
  LS_TRY_ASSIGN(int error, Connect(socket, endpoint, rendezvous));
  const Hello hello = HelloFrom(rendezvous.rank(), endpoint.nonce, rendezvous);
  if (error == 0 && send(socket.get(), &hello, sizeof(hello), MSG_NOSIGNAL) != sizeof(hello))
    error = errno;
  if (error == 0) return socket;
  return CannotConnect(rendezvous.rank(), peer, endpoint.Describe(), error);
}

// Accepts the connections of all higher ranks. It never blocks on one connection, so an unrelated
// client that connects and sends nothing delays nobody.
class Acceptor {
 public:
  Acceptor(const Fd& listener, uint64_t nonce, Rendezvous& rendezvous, std::span<const int> ranks,
           std::vector<Fd>& sockets)
      : listener_(listener),
        nonce_(nonce),
        rendezvous_(rendezvous),
        ranks_(ranks),
        sockets_(sockets),
        missing_(ranks.end() - std::ranges::upper_bound(ranks, rendezvous.rank())) {}

  absl::Status AcceptAll() {
    const absl::Time deadline = absl::Now() + kSetupTimeout;
    while (missing_ > 0) {
      LS_TRY(rendezvous_.health());
      if (absl::Now() > deadline)
        return absl::DeadlineExceededError(absl::StrCat(missing_, " peers did not connect"));
      std::vector<pollfd> watched = {{listener_.get(), POLLIN}};
      for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN});
      poll(watched.data(), watched.size(), kPollMilliseconds);
      if (Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)); socket.valid()) {
        callers_.push_back({std::move(socket)});
      } else if (errno == EMFILE || errno == ENFILE) {
        return SystemError("cannot accept a peer");
      }
      for (Caller& caller : callers_) ReadHello(caller);
      std::erase_if(callers_, [](const Caller& caller) { return !caller.socket.valid(); });
      if (callers_.size() > missing_ + kMaxUnauthenticated) callers_.pop_front();
    }
    return absl::OkStatus();
  }

 private:
  struct Caller {
    Fd socket;
    Hello hello{};
    size_t received = 0;
  };

  // Reads more of the caller's Hello. Once that is complete or the connection has closed, a peer's
  // socket moves to `sockets_` and any other is closed.
  void ReadHello(Caller& caller) {
    const ssize_t count =
        recv(caller.socket.get(), reinterpret_cast<char*>(&caller.hello) + caller.received,
             sizeof(Hello) - caller.received, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count > 0) caller.received += count;
    if (count > 0 && caller.received < sizeof(Hello)) return;
    Fd socket = std::move(caller.socket);
    const auto peer = std::ranges::find(ranks_, caller.hello.rank);
    if (count <= 0 || peer == ranks_.end() || *peer <= rendezvous_.rank() ||
        !IsProven(caller.hello))
      return;
    Fd& place = sockets_[peer - ranks_.begin()];
    if (place.valid()) return;
    place = std::move(socket);
    --missing_;
  }

  // Compares in constant time, so that timing does not reveal where a wrong proof differs.
  bool IsProven(const Hello& hello) const {
    const Hello right = HelloFrom(hello.rank, nonce_, rendezvous_);
    int difference = 0;
    for (size_t i = 0; i < right.proof.size(); ++i) difference |= right.proof[i] ^ hello.proof[i];
    return difference == 0;
  }

  const Fd& listener_;
  uint64_t nonce_;
  Rendezvous& rendezvous_;
  std::span<const int> ranks_;
  std::vector<Fd>& sockets_;
  size_t missing_;
  std::deque<Caller> callers_;
};

void TuneTcp(const Fd& socket, const Rendezvous& rendezvous) {
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  ProbePath(socket.get(), rendezvous.location().path_timeout);
}

}  // namespace

absl::StatusOr<std::vector<Fd>> DialPeers(Rendezvous& rendezvous, Transport transport,
                                          std::span<const int> ranks) {
  Endpoint own;
  LS_TRY_ASSIGN(const Fd listener, Listen(transport, rendezvous.location(), own));
  LS_TRY_ASSIGN(
      const auto endpoints,
      rendezvous.Exchange(transport == Transport::kTcp ? "tcp addresses" : "unix addresses",
                          {reinterpret_cast<const char*>(&own), sizeof(own)}, kSetupTimeout));
  std::vector<Fd> sockets(ranks.size());
  for (size_t i = 0; ranks[i] < rendezvous.rank(); ++i) {
    LS_TRY_ASSIGN(sockets[i], Dial(endpoints[ranks[i]], ranks[i], rendezvous));
  }
  LS_TRY(Acceptor(listener, own.nonce, rendezvous, ranks, sockets).AcceptAll());
  for (const Fd& socket : sockets) {
    if (transport == Transport::kTcp && socket.valid()) TuneTcp(socket, rendezvous);
  }
  return sockets;
}

}  // namespace lockstep::host
