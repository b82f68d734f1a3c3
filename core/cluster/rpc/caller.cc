#include "core/cluster/rpc/caller.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

std::shared_ptr<grpc::ChannelCredentials> CallerTlsOf(const Access& access) {
  if (access.token.empty() && access.authority.empty()) return grpc::InsecureChannelCredentials();
  const TlsIdentity job = access.token.empty() ? TlsIdentity() : IdentityOf(access.token);
  return grpc::SslCredentials(
      {.pem_root_certs = access.authority.empty() ? job.certificate : access.authority,
       .pem_private_key = job.key,
       .pem_cert_chain = job.certificate});
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Access& access) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // http_proxy is meant for the internet.
  arguments.SetMaxReceiveMessageSize(1 << 30);      // A barrier's reply holds every rank's value.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Shares no connection.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);  // gRPC's connect timeout.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // A machine that loses its power closes no connection.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (access.authority.empty()) arguments.SetSslTargetNameOverride(TlsIdentity::kName);
  // The scheme is spelled out, since a host may be called "unix" or "dns".
  return grpc::CreateCustomChannel("dns:///" + address, CallerTlsOf(access), arguments);
}

// gRPC reports any failed handshake as UNAVAILABLE, and only OpenSSL's words tell the cause.
bool HasAnotherToken(const absl::Status& status, const Access& access) {
  return absl::IsUnavailable(status) && access.authority.empty() &&
         absl::StrContains(status.message(), "certificate verify failed");
}

}  // namespace

Caller::Caller(const std::string& address, const Access& access)
    : address_(address),
      access_(access),
      stub_(v1::Coordinator::NewStub(OpenChannel(address, access))) {}

void Caller::Cancel() {
  const std::lock_guard lock(mutex_);
  is_cancelled_ = true;
  for (grpc::ClientContext* context : under_way_) context->TryCancel();
}

// gRPC gives the peer as "ipv4:10.0.0.1:80" or "ipv6:%5B::1%5D:80".
std::string Caller::peer() const {
  const std::lock_guard lock(mutex_);
  const size_t begin = peer_.find(':') + 1;
  return absl::StrReplaceAll(peer_.substr(begin, peer_.rfind(':') - begin),
                             {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}, {"%25", "%"}});
}

void Caller::Begin(grpc::ClientContext& context) {
  const std::lock_guard lock(mutex_);
  under_way_.insert(&context);
  if (is_cancelled_) context.TryCancel();
}

absl::Status Caller::End(grpc::ClientContext& context, const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  under_way_.erase(&context);
  if (absl::IsAborted(status)) return status;
  const std::string place = "the coordinator at " + address_;
  // A server that is shut down cancels what it has not answered.
  if (absl::IsCancelled(status) && !is_cancelled_)
    return At(place, absl::UnavailableError("it has stopped"));
  if (HasAnotherToken(status, access_) || absl::IsUnauthenticated(status)) {
    const std::string source = access_.token_source.empty()
                                   ? ""
                                   : absl::StrCat(" (it is from ", access_.token_source, ")");
    return At(place, absl::UnauthenticatedError(
                         access_.token.empty()
                             ? "the job has a token, so leave out --insecure"
                             : absl::StrCat("the token is not this job's", source,
                                            ", or the coordinator has --insecure or --tls-cert, or "
                                            "another job has the port")));
  }
  LS_TRY(At(place, status));
  peer_ = context.peer();
  return status;
}

}  // namespace lockstep
