#include "backends/nccl/session.h"

#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "core/base/fault.h"
#include "core/base/pausable_timer.h"

namespace lockstep::nccl {
namespace {

// The peers have already entered the call, so most waits are shorter than a sleep would be.
constexpr absl::Duration kSpinTime = absl::Milliseconds(2);
// A peer that has finished may exit this long before this rank's side of the last operation ends.
constexpr absl::Duration kPeerLead = absl::Milliseconds(200);
// The other ranks may be waiting to go on without the lost one.
constexpr absl::Duration kAbortTimeout = absl::Seconds(2);
// A healthy teardown waits for the peers, which do not come if this rank leaves alone. It can
// report its reason only afterwards.
constexpr absl::Duration kTeardownTimeout = absl::Seconds(10);
constexpr double kSlowestBytesPerSecond = 1e7;

absl::Status Check(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string_view detail = ncclGetLastError(nullptr);
  const std::string text =
      absl::StrCat(ncclGetErrorString(result), detail.empty() ? "" : ": ", detail);
  return result == ncclRemoteError
             ? absl::UnavailableError("lost the connection to a peer: " + text)
             : absl::InternalError(text);
}

// CUDA's exit handlers would unload it under a thread that is still inside NCCL. Handlers run in
// reverse order, so this one comes before them.
void SkipExitHandlersUntil(std::shared_ptr<absl::Notification> done) {
  const auto leave = [](int status, void* argument) {
    const std::unique_ptr<decltype(done)> kept(static_cast<decltype(done)*>(argument));
    if ((*kept)->HasBeenNotified()) return;
    std::fflush(nullptr);
    _exit(status);
  };
  on_exit(leave, new std::shared_ptr(std::move(done)));
}

}  // namespace

Session::~Session() {
  if (comm_ == nullptr) return;
  gpu_.Select().IgnoreError();
  const absl::Duration timeout = std::min(link_timeout_, kTeardownTimeout);
  if (!interruption_().ok() || !host_.ProbePeers().ok()) {
    Release(ncclCommAbort, kAbortTimeout);
  } else if (Await("end", ncclCommFinalize(comm_), nullptr, timeout).ok()) {
    Release(ncclCommDestroy, timeout);
  }
}

// ncclCommAbort and ncclCommDestroy can wait for ever for a frozen peer, so they run on a thread
// that can be abandoned. Both stop this rank's kernels before they wait. An interruption cuts a
// long `timeout` short.
void Session::Release(ncclResult_t (*release)(ncclComm_t), absl::Duration timeout) {
  const auto done = std::make_shared<absl::Notification>();
  std::thread thread(
      [release, done, device = gpu_.ordinal(), comm = std::exchange(comm_, nullptr)] {
        cudaSetDevice(device);
        release(comm);
        done->Notify();
      });
  PausableTimer timer;
  while (!done->WaitForNotificationWithTimeout(absl::Milliseconds(20))) {
    if (timer.Elapsed() > (interruption_().ok() ? timeout : kAbortTimeout)) {
      thread.detach();
      return SkipExitHandlersUntil(done);
    }
  }
  thread.join();
}

absl::Status Session::Connect(Rendezvous& rendezvous) {
  LS_TRY(gpu_.Select());
  ncclUniqueId id{};
  const ncclResult_t made = host_.rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
  const std::string own_id =
      made == ncclSuccess ? std::string(id.internal, sizeof(id.internal)) : "";
  LS_TRY_ASSIGN(const auto ids, rendezvous.Exchange("nccl id", own_id, kSetupTimeout));
  if (made != ncclSuccess) return Await("start", made, nullptr, absl::ZeroDuration());
  if (ids.front().empty()) return absl::UnavailableError("rank 0 could not start NCCL");
  std::memcpy(id.internal, ids.front().data(), sizeof(id.internal));

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return Await("start",
               ncclCommInitRankConfig(&comm_, rendezvous.size(), id, host_.rank(), &config),
               nullptr, 2 * link_timeout_);
}

absl::Status Session::Run(std::string_view what, size_t bytes, cudaStream_t stream,
                          absl::FunctionRef<ncclResult_t(ncclComm_t)> enqueue) {
  CHECK(comm_ != nullptr);
  LS_TRY(gpu_.Select());
  return Await(what, enqueue(comm_), stream,
               link_timeout_ + absl::Seconds(std::floor(bytes / kSlowestBytesPerSecond)));
}

absl::Status Session::Await(std::string_view what, ncclResult_t result, cudaStream_t stream,
                            absl::Duration timeout) {
  absl::Status status = Poll(result, stream, timeout);
  if (status.ok()) return status;
  // Look for the cause before aborting, because the abort makes the peers fail too.
  absl::Status interruption = interruption_();
  interruption.Update(host_.ProbePeers());
  if (comm_ != nullptr) Release(ncclCommAbort, kAbortTimeout);
  LS_TRY(interruption);
  if (absl::IsUnavailable(status)) return At("NCCL", status);
  return AsFault(
      fault::kBadLink,
      absl::DataLossError(absl::StrCat("NCCL's ", what, " failed on rank ", host_.rank(), " (",
                                       gpu_.info().Label(), "): ", status.message())),
      std::array{host_.rank()});
}

absl::Status Session::Poll(ncclResult_t result, cudaStream_t stream, absl::Duration timeout) const {
  LS_TRY(Check(result));
  PausableTimer timer;
  absl::Duration peers_last_seen = kSpinTime;
  while (true) {
    // While the result is ncclInProgress, the work is not yet on the stream.
    LS_TRY(Check(ncclCommGetAsyncError(comm_, &result)));
    LS_TRY(Check(result));
    if (result == ncclSuccess) {
      const cudaError_t state = stream != nullptr ? cudaStreamQuery(stream) : cudaSuccess;
      if (state != cudaErrorNotReady) {
        LS_TRY(cuda::Check(state, "its stream"));
        // The stream is also empty after a kernel has given up, so check NCCL's error again.
        LS_TRY(Check(ncclCommGetAsyncError(comm_, &result)));
        return Check(result);
      }
      cudaGetLastError();  // Clear the error, or a library would mistake it for its own.
    }
    LS_TRY(interruption_());
    const absl::Duration waited = timer.Elapsed();
    if (waited > kSpinTime) {
      absl::Status peers = host_.ProbePeers();
      if (peers.ok()) peers_last_seen = waited;
      if (waited - peers_last_seen > kPeerLead) return peers;
    }
    if (waited > timeout)
      return absl::DeadlineExceededError("it hung for " + absl::FormatDuration(timeout));
    if (waited < kSpinTime) {
      std::this_thread::yield();
    } else {
      absl::SleepFor(std::min(waited / 50, absl::Milliseconds(5)));
    }
  }
}

}  // namespace lockstep::nccl
