#ifndef LOCKSTEP_BACKENDS_NCCL_SESSION_H_
#define LOCKSTEP_BACKENDS_NCCL_SESSION_H_

#include <nccl.h>

#include <functional>

#include "absl/functional/function_ref.h"
#include "backends/cuda/device/gpu.h"
#include "core/collective/link_check.h"

namespace lockstep::nccl {

// One NCCL communicator in non-blocking mode, which is the only mode that can be aborted. A failed
// operation usually never ends, so every wait here polls NCCL's errors, `interruption`, the peers
// and a deadline. After an error the session is aborted, and can only be destroyed.
//
// A failure that is not a lost peer is a bad_link fault. One thread at a time may use it.
class Session {
 public:
  // `host` connects the same ranks. It and the GPU must outlive the session.
  Session(const cuda::Gpu& gpu, const Communicator& host,
          std::function<absl::Status()> interruption)
      : gpu_(gpu), host_(host), interruption_(std::move(interruption)) {}
  Session(const Session&) = delete;
  ~Session();

  // This is a collective call. NCCL's unique id is sent over the rendezvous.
  absl::Status Connect(Rendezvous& rendezvous);

  // Calls `enqueue`, and waits until `stream` has done that work. `bytes` is roughly how much data
  // the work moves, and extends the deadline.
  absl::Status Run(std::string_view what, size_t bytes, cudaStream_t stream,
                   absl::FunctionRef<ncclResult_t(ncclComm_t)> enqueue);

 private:
  // If `stream` is null, this waits only for NCCL to finish the call that returned `result`.
  absl::Status Await(std::string_view what, ncclResult_t result, cudaStream_t stream,
                     absl::Duration timeout);
  absl::Status Poll(ncclResult_t result, cudaStream_t stream, absl::Duration timeout) const;
  void Release(ncclResult_t (*release)(ncclComm_t), absl::Duration timeout);

  const cuda::Gpu& gpu_;
  const Communicator& host_;
  const std::function<absl::Status()> interruption_;
  const absl::Duration link_timeout_ = LinkTimeout();
  ncclComm_t comm_ = nullptr;
};

}  // namespace lockstep::nccl

#endif  // LOCKSTEP_BACKENDS_NCCL_SESSION_H_
