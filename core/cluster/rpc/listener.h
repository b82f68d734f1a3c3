// The coordinator's port. Only this folder's sources may include it.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_LISTENER_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_LISTENER_H_

#include <grpcpp/passive_listener.h>
#include <grpcpp/server_builder.h>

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

 private:
  Listener() = default;
  void Run();
  // Passes a connection to gRPC if its first byte has come. Returns false while it has not.
  bool HandOver(const Fd& connection);

  std::string address_;
  std::vector<Fd> sockets_;
  Fd stop_;  // An eventfd.
  std::unique_ptr<grpc::experimental::PassiveListener> with_tls_;
  std::unique_ptr<grpc::experimental::PassiveListener> without_tls_;
  std::thread thread_;
};

}  // namespace lockstep

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_LISTENER_H_
