#include "core/cluster/rpc/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <set>

#include "absl/strings/numbers.h"
#include "core/base/file.h"

namespace lockstep {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, int flags, const char* port = nullptr) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port, &hints, &found); error != 0) {
    return absl::UnavailableError(
        absl::StrCat("the name ", host, " does not resolve: ", gai_strerror(error)));
  }
  return Addresses(found, freeaddrinfo);
}

// This socket sends nothing. It only serves to ask the system about its addresses and routes.
Fd SocketFor(const addrinfo& address) {
  return Fd(socket(address.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
}

}  // namespace

absl::StatusOr<HostPort> HostPort::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  int port = 0;
  if (colon == std::string_view::npos || host.empty() ||
      host.find_first_of(has_brackets ? "/ []" : ":/ []") != std::string_view::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return Invalid("'", text, "' is not HOST:PORT, as in node1:29500 or [fd00::1]:29500");
  }
  return HostPort{std::string(host), port};
}

std::string HostPort::ToString() const {
  return host.find(':') == std::string::npos ? absl::StrCat(host, ":", port)
                                             : absl::StrCat("[", host, "]:", port);
}

bool HostPort::is_numeric() const { return Resolve(host, AI_NUMERICHOST).ok(); }

bool HostPort::is_loopback() const {
  return host == "localhost" || host == "::1" || (host.starts_with("127.") && is_numeric());
}

absl::StatusOr<bool> IsThisMachine(const std::string& host) {
  LS_TRY_ASSIGN(const Addresses addresses, Resolve(host, 0));
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    if (bind(SocketFor(*address).get(), address->ai_addr, address->ai_addrlen) == 0) return true;
  }
  return false;
}

absl::StatusOr<std::vector<Fd>> ListenAt(HostPort& place) {
  std::string host = place.host;
  if (host == "0.0.0.0" || host == "::")
    host = Fd(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)).valid() ? "::" : "0.0.0.0";
  LS_TRY_ASSIGN(const Addresses addresses, Resolve(host, 0));
  std::vector<Fd> sockets;
  std::set<std::string> seen;  // /etc/hosts may give an address twice.
  for (const addrinfo* entry = addresses.get(); entry != nullptr; entry = entry->ai_next) {
    sockaddr* address = entry->ai_addr;
    socklen_t length = entry->ai_addrlen;
    if (!seen.emplace(reinterpret_cast<const char*>(address), length).second) continue;
    // The port has the same offset in IPv4 and IPv6 addresses.
    in_port_t& port = reinterpret_cast<sockaddr_in*>(address)->sin_port;
    port = htons(place.port);
    Fd listener(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int on = 1;
    const int off = 0;
    if (listener.valid()) {
      setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
      setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    }
    // The system lowers the backlog to its own limit.
    if (listener.valid() && bind(listener.get(), address, length) == 0 &&
        listen(listener.get(), 1 << 16) == 0 &&
        getsockname(listener.get(), address, &length) == 0) {
      place.port = ntohs(port);
      sockets.push_back(std::move(listener));
    } else if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) {
      return SystemError("the port may be taken");
    }
  }
  if (sockets.empty()) return absl::UnavailableError("the address is another machine's");
  return sockets;
}

absl::StatusOr<std::string> OwnAddressTowards(const std::string& ip) {
  LS_TRY_ASSIGN(const Addresses target, Resolve(ip, AI_NUMERICHOST, "9"));
  const Fd probe = SocketFor(*target);
  sockaddr_storage storage{};
  auto* own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  std::array<char, NI_MAXHOST> text{};
  if (connect(probe.get(), target->ai_addr, target->ai_addrlen) != 0 ||
      getsockname(probe.get(), own, &length) != 0 ||
      getnameinfo(own, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return absl::UnavailableError(SystemError("no route to ", ip).message());
  }
  return text.data();
}

std::string FullNameOf(const std::string& host) {
  const absl::StatusOr<Addresses> found = Resolve(host, AI_CANONNAME);
  return found.ok() && (*found)->ai_canonname != nullptr ? (*found)->ai_canonname : host;
}

}  // namespace lockstep
