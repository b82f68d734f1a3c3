#include "core/cluster/rpc/listener.h"

#include <fcntl.h>
#include <grpcpp/security/server_credentials.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <deque>

#include "absl/time/clock.h"
#include "core/base/pausable_timer.h"
#include "core/cluster/rpc/address.h"

namespace lockstep {
namespace {

constexpr char kTlsHandshakeByte = 22;
// A job's own processes speak at once, so this closes only strangers' connections.
constexpr absl::Duration kLongestSilence = absl::Seconds(20);

// Any caller gets through the handshake, for the health check. CallQueue then compares its
// certificate with the job's, and so can tell it why it is refused.
std::shared_ptr<grpc::ServerCredentials> ServerTlsOf(const Access& access, const TlsIdentity& job) {
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_BUT_DONT_VERIFY);
  tls.pem_key_cert_pairs = {{job.key, job.certificate}};
  if (!access.certificate.empty()) tls.pem_key_cert_pairs = {{access.key, access.certificate}};
  return grpc::SslServerCredentials(tls);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address,
                                                         const Access& access,
                                                         grpc::ServerBuilder& builder) {
  LS_TRY_ASSIGN(HostPort place, HostPort::Parse(address));
  std::unique_ptr<Listener> listener(new Listener());
  absl::StatusOr<std::vector<Fd>> sockets = ListenAt(place);
  if (!sockets.ok()) {
    return absl::UnavailableError(absl::StrCat("the coordinator cannot listen on ", address, ": ",
                                               sockets.status().message()));
  }
  listener->sockets_ = *std::move(sockets);
  listener->address_ = place.ToString();
  listener->stop_ = Fd(eventfd(0, EFD_CLOEXEC));
  if (!listener->stop_.valid()) return SystemError("cannot start the coordinator");
  // A job with no token answers as if it had an unknown one, so that a caller with one learns why.
  const TlsIdentity job = IdentityOf(access.token.empty() ? FreshToken() : access.token);
  if (!access.token.empty()) listener->job_certificate_ = job.certificate;
  builder.experimental().AddPassiveListener(ServerTlsOf(access, job), listener->with_tls_);
  builder.experimental().AddPassiveListener(grpc::InsecureServerCredentials(),
                                            listener->without_tls_);
  return listener;
}

Listener::~Listener() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Listener::Start() {
  thread_ = std::thread([this] { Run(); });
}

void Listener::Run() {
  struct Silent {
    Fd connection;
    PausableTimer timer;
  };
  std::deque<Silent> silent;
  while (true) {
    std::vector<pollfd> watched = {{stop_.get(), POLLIN}};
    for (const Fd& socket : sockets_) watched.push_back({socket.get(), POLLIN});
    for (const Silent& caller : silent) watched.push_back({caller.connection.get(), POLLIN});
    poll(watched.data(), watched.size(), silent.empty() ? -1 : 200);
    if (watched.front().revents != 0) return;
    size_t index = 1 + sockets_.size();
    for (Silent& caller : silent) {
      if ((watched[index++].revents != 0 && HandOver(caller.connection)) ||
          caller.timer.Elapsed() > kLongestSilence)
        caller.connection = Fd();
    }
    std::erase_if(silent, [](const Silent& caller) { return !caller.connection.valid(); });
    for (const Fd& socket : sockets_) {
      Fd connection(accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (connection.valid()) {
        silent.push_back({std::move(connection)});
      } else if (errno == EMFILE || errno == ENFILE) {
        absl::SleepFor(absl::Milliseconds(50));  // The socket stays readable, so this would spin.
      }
    }
  }
}

bool Listener::HandOver(const Fd& connection) {
  char first = 0;
  const ssize_t count = recv(connection.get(), &first, 1, MSG_PEEK);
  if (count <= 0) return count == 0 || errno != EAGAIN;
  const int on = 1;
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // gRPC closes its own copy.
  if (const int copy = fcntl(connection.get(), F_DUPFD_CLOEXEC, 0); copy >= 0)
    (first == kTlsHandshakeByte ? with_tls_ : without_tls_)->AcceptConnectedFd(copy).IgnoreError();
  return true;
}

std::string CertificateOfCaller(const grpc::ServerContext& context) {
  const auto caller = context.auth_context();
  if (caller == nullptr) return "";
  const auto found = caller->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME);
  return found.empty() ? "" : std::string(found.front().begin(), found.front().end());
}

}  // namespace lockstep
