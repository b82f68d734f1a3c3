// Serves gRPC calls that may wait for a long time, with no thread for each.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_CALL_QUEUE_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_CALL_QUEUE_H_

#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_unary_call.h>

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "core/cluster/rpc/listener.h"
#include "core/cluster/rpc/wire.h"

namespace lockstep {

// Await may run at any time, on one thread. The owner's lock must cover everything else.
class CallQueue {
 public:
  // Returns a call's status, or nothing while the call has to wait. It fills in the reply before it
  // returns OK.
  using Answer = std::function<std::optional<absl::Status>()>;

  struct Event {
    void* call = nullptr;  // Null if the time ran out.
    bool ok = false;
  };

  // A call reaches its handler only if its caller has presented exactly `certificate`, in PEM, or
  // none if that is empty. TLS has then shown that the caller holds the certificate's key.
  CallQueue(std::unique_ptr<grpc::ServerCompletionQueue> queue, std::string certificate)
      : queue_(std::move(queue)), certificate_(std::move(certificate)) {}

  // `accept` is a generated RequestX method of `service`. The request and the reply that `handle`
  // gets last until the call is answered.
  template <typename Service, typename Base, typename Request, typename Reply>
  void Serve(Service& service,
             void (Base::*accept)(grpc::ServerContext*, Request*,
                                  grpc::ServerAsyncResponseWriter<Reply>*, grpc::CompletionQueue*,
                                  grpc::ServerCompletionQueue*, void*),
             const std::type_identity_t<std::function<Answer(const Request&, Reply&)>>& handle) {
    auto* call = new Unary<Request, Reply>();  // The queue hands it back.
    call->begin = [=, this, &service]() -> Answer {
      Serve(service, accept, handle);
      if (CertificateOfCaller(call->context) != certificate_)
        return [] { return absl::UnauthenticatedError("this call needs the job's token"); };
      return handle(call->request, call->reply);
    };
    (service.*accept)(&call->context, &call->request, &call->writer, queue_.get(), queue_.get(),
                      static_cast<Call*>(call));
  }

  // Returns nothing once the queue is closed and drained.
  std::optional<Event> Await(absl::Duration timeout);
  void Handle(const Event& event);

  // Asks every waiting call for its answer again.
  void AnswerWaiting();

  // Refuse comes before the server's shutdown, and fails the calls that wait. Close comes after it.
  void Refuse(const absl::Status& why);
  void Close() { queue_->Shutdown(); }

 private:
  struct Call {
    virtual ~Call() = default;
    virtual void Finish(const absl::Status& status) = 0;

    grpc::ServerContext context;
    std::function<Answer()> begin;  // Null once the call has begun.
    Answer answer;
  };

  template <typename Request, typename Reply>
  struct Unary : Call {
    void Finish(const absl::Status& status) override {
      writer.Finish(reply, wire::ToGrpc(status), static_cast<Call*>(this));
    }

    Request request;
    Reply reply;
    grpc::ServerAsyncResponseWriter<Reply> writer{&context};
  };

  static bool TryToFinish(Call* call);

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const std::string certificate_;
  std::list<Call*> waiting_;
  bool refuses_ = false;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_CALL_QUEUE_H_
