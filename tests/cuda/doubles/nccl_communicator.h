// One rank's non-blocking communicator in NCCL's double, and the process's settings and last error.

#ifndef LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_COMMUNICATOR_H_
#define LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_COMMUNICATOR_H_

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tests/cuda/doubles/handles.h"
#include "tests/cuda/doubles/nccl_operation.h"
#include "tests/cuda/doubles/runtime.h"

namespace lockstep::doubles::nccl {

// Keeps `why` for LastError, and returns `error`.
ncclResult_t Warn(ncclResult_t error, std::string why);
std::string LastError();

bool IsOn(const char* variable);
bool UsesP2p();  // NCCL_P2P_DISABLE is read only at the first call.

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const std::string& name, int size, int rank)
      : size_(size),
        rank_(rank),
        gpu_(CurrentGpu()),
        world_(name, size, rank, gpu_),
        to_write_(size),
        to_read_(size) {}

  // Calls `body` with the handle's communicator. No other thread may be using that communicator.
  template <typename Body>
  static ncclResult_t Enter(ncclComm_t handle, const Body& body) {
    const std::shared_ptr<Communicator> self =
        *Handles<std::shared_ptr<Communicator>>::Find(handle);
    if (self->is_entered_.exchange(true)) Breach("two threads are inside one NCCL communicator");
    const ncclResult_t result = body(*self);
    self->is_entered_ = false;
    return result;
  }

  // Adds to the operation that Submit starts. The buffers of `request` have no sizes yet.
  ncclResult_t Gather(Request request, cudaStream_t stream);
  ncclResult_t Submit() { return Begin(State::kLaunching); }

  ncclResult_t Finalize();
  ncclResult_t Poll();
  ncclResult_t Destroy();
  ncclResult_t Abort();

 private:
  enum class State { kJoining, kReady, kLaunching, kFinalizing, kFinalized };

  bool InProgress() const { return state_ != State::kReady && state_ != State::kFinalized; }

  ncclResult_t ExpectReady() const;
  ncclResult_t Begin(State state);
  void Fail(ncclResult_t error, std::string why);
  bool Clash(const Request& writer, const Request& other) const;
  void Proceed();
  void CheckPeers();
  Message Outgoing(const Request& request, int to);
  Message Incoming(const Request& request, int from, char* data);
  std::shared_ptr<Operation> Plan(std::vector<Request> requests);
  void Launch();

  const int size_, rank_, gpu_;
  World world_;
  std::atomic<bool> is_entered_ = false, is_aborted_ = false;
  std::atomic<ncclResult_t> error_ = ncclSuccess;
  State state_ = State::kJoining;
  int64_t polls_ = 0, polls_since_fault_ = 0, launches_ = 0;
  std::chrono::steady_clock::time_point next_peer_check_;
  // For each peer, the channel position at which all launched operations end.
  std::vector<uint64_t> to_write_, to_read_;
  std::vector<Request> gathered_;
  std::shared_ptr<Queue> queue_;  // The queue on which `gathered_` will run.
  Point last_;
};

}  // namespace lockstep::doubles::nccl

#endif  // LOCKSTEP_TESTS_CUDA_DOUBLES_NCCL_COMMUNICATOR_H_
