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
#include <map>

#include "backends/host/tcp_path.h"
#include "core/base/hash.h"
#include "core/base/pausable_timer.h"

namespace lockstep::host {
namespace {

constexpr int kPollMilliseconds = 50;
constexpr size_t kMaxUnauthenticated = 64;
// The kernel repeats a lost request for a connection after a second.
constexpr absl::Duration kShortestConnectTimeout = absl::Seconds(2);

struct Endpoint {
  SocketKey key;
  uint64_t machine;  // A hash of NetworkLocation::machine.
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

void SetOption(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

void TuneTcp(const Fd& socket, const Rendezvous& rendezvous) {
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  ProbePath(socket.get(), rendezvous.location().path_timeout);
}

absl::StatusOr<Fd> OpenSocket(int domain) {
  Fd socket(::socket(domain, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket.valid()) return SystemError("cannot open a socket");
  return socket;
}

// Lets the system choose the name or port.
absl::StatusOr<Fd> Listen(Transport transport, const NetworkLocation& where, Endpoint& endpoint) {
  endpoint = {
      .key = FreshSocketKey(), .machine = HashBytes(where.machine), .length = sizeof(sa_family_t)};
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

absl::StatusOr<Endpoint> ParseEndpoint(std::string_view published, int peer,
                                       const NetworkLocation& where) {
  Endpoint endpoint;
  if (published.size() != sizeof(endpoint))
    return absl::FailedPreconditionError(absl::StrCat("rank ", peer, " gave a bad address"));
  std::memcpy(&endpoint, published.data(), sizeof(endpoint));
  if (endpoint.is_at_coordinator != 0) LS_TRY(endpoint.SetIp(where.coordinator));
  return endpoint;
}

// Calls all lower ranks and accepts all higher ones. It never waits on one handshake, so an
// unrelated client that connects and sends nothing delays nobody.
class Dialer {
 public:
  // `endpoints` has an entry for each of `ranks`.
  Dialer(const Fd& listener, Rendezvous& rendezvous, std::span<const int> ranks,
         std::vector<Endpoint> endpoints)
      : listener_(listener),
        rendezvous_(rendezvous),
        ranks_(ranks),
        own_(IndexOf(rendezvous.rank())),
        endpoints_(std::move(endpoints)),
        sockets_(ranks.size()),
        missing_(ranks.size() - 1) {}

  absl::StatusOr<std::vector<PeerSocket>> ConnectAll() {
    for (size_t peer = 0; peer < own_; ++peer) LS_TRY(Call(peer));
    for (PausableTimer timer; missing_ > 0;) {
      LS_TRY(rendezvous_.health());
      if (timer.Elapsed() > kSetupTimeout)
        return absl::DeadlineExceededError(absl::StrCat(missing_, " peers did not connect"));
      std::vector<pollfd> watched = {{listener_.get(), POLLIN}};
      for (const auto& [peer, socket] : called_) watched.push_back({socket.get(), POLLIN});
      for (const PeerSocket& socket : accepted_) watched.push_back({socket.get(), POLLIN});
      poll(watched.data(), watched.size(), kPollMilliseconds);
      LS_TRY(Accept());
      for (auto& [peer, socket] : called_) LS_TRY(ContinueCall(peer, socket));
      for (PeerSocket& socket : accepted_) ContinueAnswer(socket);
      std::erase_if(called_, [](const auto& call) { return !call.second.valid(); });
      std::erase_if(accepted_, [](const PeerSocket& socket) { return !socket.valid(); });
      if (accepted_.size() > missing_ + kMaxUnauthenticated) accepted_.pop_front();
    }
    return std::move(sockets_);
  }

 private:
  size_t IndexOf(int rank) const { return std::ranges::find(ranks_, rank) - ranks_.begin(); }

  absl::Status CallFailed(size_t peer, int error) {
    return CannotConnect(rendezvous_.rank(), ranks_[peer], endpoints_[peer].Describe(), error);
  }

  absl::Status Call(size_t peer) {
    Endpoint& endpoint = endpoints_[peer];
    LS_TRY_ASSIGN(Fd socket, OpenSocket(endpoint.storage.ss_family));
    LS_TRY_ASSIGN(const int error, Connect(socket, endpoint, rendezvous_));
    if (error != 0) return CallFailed(peer, error);
    if (is_tcp()) TuneTcp(socket, rendezvous_);
    called_[peer] = PeerSocket(std::move(socket), endpoint.key, rendezvous_.rank());
    return ContinueCall(peer, called_[peer]);
  }

  absl::Status Accept() {
    Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket.valid())
      return errno == EMFILE || errno == ENFILE ? SystemError("cannot accept a peer")
                                                : absl::OkStatus();
    if (is_tcp()) TuneTcp(socket, rendezvous_);
    accepted_.emplace_back(std::move(socket), endpoints_[own_].key, std::nullopt);
    return absl::OkStatus();
  }

  absl::Status ContinueCall(size_t peer, PeerSocket& socket) {
    if (!socket.valid()) return absl::OkStatus();
    const PeerSocket::Handshake state = socket.ContinueHandshake();
    if (state == PeerSocket::Handshake::kFailed) return CallFailed(peer, ECONNRESET);
    if (state == PeerSocket::Handshake::kUnderWay)
      return CheckPath(socket.get(), rendezvous_.rank(), ranks_[peer],
                       rendezvous_.location().path_timeout);
    Keep(peer, std::move(socket));
    return absl::OkStatus();
  }

  // Once the handshake has ended, a peer's socket is kept and any other is closed.
  void ContinueAnswer(PeerSocket& socket) {
    const PeerSocket::Handshake state = socket.ContinueHandshake();
    if (state == PeerSocket::Handshake::kUnderWay) return;
    PeerSocket ended = std::move(socket);
    const size_t peer = IndexOf(ended.caller());
    if (state == PeerSocket::Handshake::kDone && peer > own_ && peer < ranks_.size() &&
        !sockets_[peer].valid())
      Keep(peer, std::move(ended));
  }

  void Keep(size_t peer, PeerSocket socket) {
    socket.Begin(/*encrypts=*/is_tcp() && endpoints_[peer].machine != endpoints_[own_].machine &&
                 !rendezvous_.location().is_insecure);
    sockets_[peer] = std::move(socket);
    --missing_;
  }

  bool is_tcp() const { return endpoints_[own_].storage.ss_family != AF_UNIX; }

  const Fd& listener_;
  Rendezvous& rendezvous_;
  // A peer is an index into `ranks_`, `endpoints_` and `sockets_`.
  const std::span<const int> ranks_;
  const size_t own_;
  std::vector<Endpoint> endpoints_;
  std::vector<PeerSocket> sockets_;
  size_t missing_;
  // The sockets whose handshakes are under way.
  std::map<size_t, PeerSocket> called_;
  std::deque<PeerSocket> accepted_;
};

}  // namespace

absl::StatusOr<std::vector<PeerSocket>> DialPeers(Rendezvous& rendezvous, Transport transport,
                                                  std::span<const int> ranks) {
  Endpoint own;
  LS_TRY_ASSIGN(const Fd listener, Listen(transport, rendezvous.location(), own));
  LS_TRY_ASSIGN(
      const auto published,
      rendezvous.Exchange(transport == Transport::kTcp ? "tcp addresses" : "unix addresses",
                          {reinterpret_cast<const char*>(&own), sizeof(own)}, kSetupTimeout));
  std::vector<Endpoint> endpoints(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    LS_TRY_ASSIGN(endpoints[i],
                  ParseEndpoint(published[ranks[i]], ranks[i], rendezvous.location()));
  }
  return Dialer(listener, rendezvous, ranks, std::move(endpoints)).ConnectAll();
}

}  // namespace lockstep::host
