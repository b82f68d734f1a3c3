// The calling end of proto/coordinator.proto. Only this folder's sources may include it.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_CALLER_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_CALLER_H_

#include <grpcpp/grpcpp.h>

#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "core/cluster/access.h"
#include "core/cluster/rpc/wire.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {

// The timeout of calls that the coordinator answers at once. It is also added to a barrier's
// timeout, so that the coordinator, which can name the missing ranks, times out first.
inline constexpr absl::Duration kCallTimeout = absl::Seconds(5);

// Makes calls to the coordinator. With a token, it sends nothing until TLS has shown that the
// coordinator is the job's. Thread-safe.
class Caller {
 public:
  using Stub = v1::Coordinator::Stub;
  template <typename Request, typename Reply>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Reply*);

  Caller(const std::string& address, const Access& access);

  // Makes one attempt, which fails at once while there is no connection.
  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Try(Method<Request, Reply> method, const Request& request,
                            absl::Duration timeout) {
    return Attempt(method, request, absl::Now() + timeout, /*waits_for_connection=*/false);
  }

  // Tries again until the timeout while the coordinator is away or is not ready.
  template <typename Request, typename Reply>
  absl::StatusOr<Reply> CallWithRetry(Method<Request, Reply> method, const Request& request,
                                      absl::Duration timeout) {
    absl::Time deadline = absl::Now() + timeout;
    while (true) {
      absl::StatusOr<Reply> reply =
          Attempt(method, request, deadline, /*waits_for_connection=*/true);
      const bool is_away = absl::IsUnavailable(reply.status());
      if (!is_away && !absl::IsDeadlineExceeded(reply.status())) return reply;
      if (absl::Now() > deadline + kLongestOverrun) {
        deadline = absl::Now() + timeout;
      } else if (!is_away || absl::Now() + kRetryPause > deadline) {
        return reply;
      }
      absl::SleepFor(kRetryPause);
    }
  }

  // Ends the calls that are under way, and all later ones.
  void Cancel();

  // The IP address that last answered.
  std::string peer() const;

 private:
  static constexpr absl::Duration kRetryPause = absl::Milliseconds(100);
  // A call that ends later than this after its deadline was suspended, and gets its time again.
  static constexpr absl::Duration kLongestOverrun = absl::Seconds(1);

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Attempt(Method<Request, Reply> method, const Request& request,
                                absl::Time deadline, bool waits_for_connection) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(deadline));
    context.set_wait_for_ready(waits_for_connection);
    Reply reply;
    Begin(context);
    LS_TRY(End(context, wire::FromGrpc(((*stub_).*method)(&context, request, &reply))));
    return reply;
  }

  void Begin(grpc::ClientContext& context);
  absl::Status End(grpc::ClientContext& context, const absl::Status& status);

  const std::string address_;
  const Access access_;
  const std::unique_ptr<Stub> stub_;
  mutable std::mutex mutex_;
  std::set<grpc::ClientContext*> under_way_;
  bool is_cancelled_ = false;
  std::string peer_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_CALLER_H_
