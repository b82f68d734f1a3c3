#ifndef LOCKSTEP_BACKENDS_HOST_MESH_H_
#define LOCKSTEP_BACKENDS_HOST_MESH_H_

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <vector>

#include "backends/host/peer_socket.h"
#include "core/base/file.h"
#include "core/collective/first_error.h"
#include "core/collective/link_tap.h"
#include "core/collective/rendezvous.h"
#include "core/collective/signature.h"

namespace lockstep::host {

// Holds a socket to every peer, and a communicator's first error. Fail shuts down all the sockets,
// which ends this rank's waits and tells the peers, just as this process's death would.
//
// Only Fail and status may be called from another thread. An error from a transfer has already been
// passed to Fail.
class Mesh {
 public:
  // Waits check the rendezvous's health this often.
  static constexpr int kHealthPollMilliseconds = 20;
  // Waits yield for this long before they sleep. Waking is slow, so this is longer than the usual
  // skew between ranks within a step.
  static constexpr std::chrono::microseconds kYieldingTime{2000};

  // The mesh connects `ranks` of the group, and numbers them from 0.
  Mesh(Rendezvous& rendezvous, const std::vector<int>& ranks, std::vector<PeerSocket> sockets,
       LinkTap* tap = nullptr);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(sockets_.size()); }

  int InGroup(int peer) const { return ranks_[peer]; }

  // Returns the first error, which may be an earlier one. An OK `error` changes nothing.
  absl::Status Fail(const absl::Status& error);
  absl::Status status() const;

  // Returns an error if the group has failed or `peer` has gone or is cut off. Waits that are not
  // on a socket poll this.
  absl::Status Probe(int peer) const;
  absl::Status ProbeAll() const;

  // Send and Receive only plan a transfer, and at most one of each per peer. Flush then moves them
  // all at once, so their order cannot cause a deadlock. Each transfer ends with a hash of its
  // bytes, since TCP's own checksum lets errors through.
  void Send(int peer, const void* data, size_t bytes);
  void Receive(int peer, void* data, size_t bytes);
  absl::Status Flush();

  // Puts a call's signature ahead of the next transfers, and compares the peer's as it arrives. So
  // ranks agree on a call without a round trip for it.
  void Announce(int peer, const Signature& own, const Signature& expected);

  // Like Flush, but returns as soon as one transfer ends. A pipeline can then plan its next
  // transfer while the others are under way.
  absl::Status MoveUntilOneEnds();
  bool is_sending(int peer) const { return links_[peer].out.is_pending(); }
  bool is_receiving(int peer) const { return links_[peer].in.is_pending(); }

  // Descriptors can be passed only over Unix sockets.
  absl::Status SendDescriptor(int peer, const Fd& file);
  absl::StatusOr<Fd> ReceiveDescriptor(int peer);

 private:
  struct Transfer {
    char* data = nullptr;
    size_t bytes = 0;
    uint64_t hash = 0;
    size_t moved = 0;  // The bytes moved so far, counting the data and then the hash.

    bool is_pending() const { return bytes > 0 && moved < bytes + sizeof(hash); }
    // Appends the parts that are still to be moved to `message`.
    void AddRest(msghdr& message);
    // Counts up to `count` bytes as moved, and returns how many are left over.
    size_t Take(size_t count);
  };

  // In each direction, a header with the call's signature goes before the data.
  struct Link {
    Transfer out_header;
    Transfer out;
    Transfer in_header;
    Transfer in;
    Signature own;
    Signature expected;
    Signature theirs;
  };

  absl::Status Lost(int peer) const;
  absl::Status CheckPathTo(int peer) const;
  absl::Status Move(bool until_all_end);
  bool Write(int peer);
  absl::Status Read(int peer);
  absl::Status CheckArrival(int peer, const Transfer& in);
  absl::Status AwaitWatched();
  // Adds the watched peers to the message of a timeout.
  absl::Status NameAwaited(const absl::Status& health) const;
  // Waits until the call that just failed on `peer`'s socket can be retried, or fails the mesh.
  absl::Status AwaitRetry(int peer, int16_t events);

  Rendezvous& rendezvous_;
  const std::vector<int> ranks_;
  const int rank_;
  std::vector<PeerSocket> sockets_;
  LinkTap* const tap_;
  const absl::Duration path_timeout_;
  std::vector<Link> links_;  // `links_` and `watched_` are indexed by peer.
  std::vector<pollfd> watched_;
  Transfer last_planned_;  // Its hash is reused if the same data goes to several peers.
  bool one_has_ended_ = false;

  FirstError error_;
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_MESH_H_
