#ifndef LOCKSTEP_BACKENDS_HOST_MESH_H_
#define LOCKSTEP_BACKENDS_HOST_MESH_H_

#include <poll.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <vector>

#include "core/base/file.h"
#include "core/collective/link_tap.h"
#include "core/collective/rendezvous.h"

namespace lockstep::host {

// A socket to every peer, and a communicator's first error. Failing shuts all the sockets, which
// ends this rank's waits and tells the peers, just as this process's death would.
//
// Only Fail and status may come from another thread. Every error that is returned has failed it.
class Mesh {
 public:
  // Waits look at the rendezvous's health this often.
  static constexpr int kPatienceMilliseconds = 20;
  // Waits yield this long before they sleep: longer than ranks usually differ within a step, since
  // waking is slow.
  static constexpr std::chrono::microseconds kYieldingTime{2000};

  Mesh(Rendezvous& rendezvous, std::vector<Fd> sockets, LinkTap* tap = nullptr);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(sockets_.size()); }

  // Gives the first error, which may be an earlier one. An OK `error` changes nothing.
  absl::Status Fail(const absl::Status& error);
  absl::Status status() const;

  // For waits that are not on a socket: an error if the group has failed or `peer` has gone.
  absl::Status Probe(int peer) const;

  // Plan at most one of each per peer. Flush then moves them all at once, so no order deadlocks.
  // Each transfer ends with a hash of its bytes, since TCP's own checksum lets errors through.
  void Send(int peer, const void* data, size_t bytes);
  void Receive(int peer, void* data, size_t bytes);
  absl::Status Flush();

  // Over Unix sockets only.
  absl::Status SendDescriptor(int peer, const Fd& file);
  absl::StatusOr<Fd> ReceiveDescriptor(int peer);

 private:
  struct Transfer {
    char* data = nullptr;
    size_t bytes = 0;
    uint64_t hash = 0;
    size_t moved = 0;  // Of the bytes and then the hash.

    bool is_pending() const { return bytes > 0 && moved < bytes + sizeof(hash); }
    std::array<iovec, 2> Rest();
  };

  absl::Status Advance(int peer);
  absl::Status CheckArrival(int peer);
  absl::Status AwaitWatched();
  // Waits, if the call that just failed on `peer`'s socket can be tried again.
  absl::Status AwaitRetry(int peer, int16_t events);

  Rendezvous& rendezvous_;
  const int rank_;
  const std::vector<Fd> sockets_;
  LinkTap* const tap_;
  std::vector<Transfer> out_;  // These three are by peer.
  std::vector<Transfer> in_;
  std::vector<pollfd> watched_;

  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  absl::Status error_;  // Written once, before failed_.
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_MESH_H_
