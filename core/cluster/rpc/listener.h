// The coordinator's port. Only this folder's sources may include it.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_LISTENER_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_LISTENER_H_

#include <grpcpp/passive_listener.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "core/base/file.h"
#include "core/cluster/access.h"

namespace lockstep {

// Gives a gRPC server connections both with and without TLS, which gRPC cannot take on one port by
// itself. A job's processes use TLS. Health probes, such as Kubernetes', have none.
class Listener {
 public:
  // Takes the port of `address`, which is HOST:PORT, for the server that `builder` will start.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address,
                                                        const Access& access,
                                                        grpc::ServerBuilder& builder);
  // It must end before the server shuts down.
  ~Listener();

  // Call this once the server has started.
  void Start();

  // HOST:PORT, with the port that was taken.
  const std::string& address() const { return address_; }
  // What the job's own processes present, in PEM. It is empty if the job has no token.
  const std::string& job_certificate() const { return job_certificate_; }

 private:
  Listener() = default;
  void Run();
  // Passes a connection to gRPC if its first byte has come. Returns false while it has not.
  bool HandOver(const Fd& connection);

  std::string address_;
  std::string job_certificate_;
  std::vector<Fd> sockets_;
  Fd stop_;  // An eventfd.
  std::unique_ptr<grpc::experimental::PassiveListener> with_tls_;
  std::unique_ptr<grpc::experimental::PassiveListener> without_tls_;
  std::thread thread_;
};

// Returns the certificate in PEM, or an empty string if the caller presented none.
std::string CertificateOfCaller(const grpc::ServerContext& context);

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_LISTENER_H_
