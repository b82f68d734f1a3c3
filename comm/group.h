// The ranks of another framework's job, whose collectives are to come out right or to fail by name.
//
// A call consists of *transactions*. In each, a rank moves data without touching its inputs, checks
// what it got, and then holds a ballot. A rank that comes through the ballot knows that all have a
// right result. After a fault, the ranks meet on a separate channel, connect anew, perhaps lower on
// the ladder, and repeat the transaction unless one of them had come through.

#ifndef LOCKSTEP_COMM_GROUP_H_
#define LOCKSTEP_COMM_GROUP_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>

#include "comm/call_times.h"
#include "comm/store_rendezvous.h"
#include "core/collective/drills.h"
#include "core/collective/ladder.h"
#include "core/collective/peer_rendezvous.h"
#include "core/reduce/checked_communicator.h"

namespace lockstep::comm {

struct GroupOptions {
  int rank = 0;
  int size = 1;
  NetworkLocation location;
  std::string token;
  absl::Duration timeout = absl::Minutes(30);  // For one transaction, or for repairing one.
  std::vector<Drill> drills;                   // Their steps are the group's calls.
  StoreRendezvous::Share share;
  std::function<void(std::string_view line)> report;
};

// One thread at a time may use it; only Abort may come from another. After an error, every later
// call fails too.
class Group {
 public:
  // What an attempt works with. It lasts until the ranks connect anew.
  struct Connection {
    std::unique_ptr<Communicator> communicator;
    CheckedCommunicator checked{*communicator};
    Buffer window;  // For the attempts to allocate and keep.
  };
  using Attempt = absl::FunctionRef<absl::Status(Connection&)>;

  // The registry must outlive the group.
  Group(const Registry& registry, GroupOptions options);

  // This is a collective call, and the first.
  absl::Status Connect();

  // Starts a collective. `call` has a line that describes it, and may have another such as " at
  // train.py:7". Ranks whose first lines differ get a collective_mismatch fault.
  void Begin(std::string_view call);
  // Calls `attempt` until it has given all ranks a right result. It must leave its inputs alone.
  absl::Status Transact(Attempt attempt);
  // A transaction that moves nothing.
  absl::Status Barrier() {
    return Transact([](Connection&) { return absl::OkStatus(); });
  }

  // Call this now and then between collectives. It joins the peers if they are repairing a fault,
  // or asking what keeps this rank. An error is kept for the next call.
  void Tend(std::string_view site);
  void Abort() { is_aborted_ = true; }
  // Reports where the time went, on rank 0, unless it was little.
  void Summarize() const;

  // Counts a fault against a ladder's present rung, and reports what follows from it.
  absl::Status NoteFault(Ladder& ladder, const absl::Status& finding, int64_t call) const;
  // Only rank 0 reports, as all ranks know of every fault.
  void ReportFault(const absl::Status& finding, std::string_view remedy) const;

  const GroupOptions& options() const { return options_; }
  int64_t calls() const { return calls_; }
  Device& device() const { return *device_; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Testimony;

  absl::Status Health();
  void SetDeadline(absl::Duration timeout);
  absl::Status Reconnect();
  absl::Status Announce();
  absl::Status HoldBallot();
  // Gives whether some rank has come through this rank's transaction.
  absl::StatusOr<bool> Recover(const absl::Status& failure);
  absl::StatusOr<std::vector<Testimony>> Meet(const absl::Status& failure);
  absl::Status Explain(const absl::Status& finding, std::span<const Testimony> testimonies) const;

  const Registry& registry_;
  const GroupOptions options_;
  const std::unique_ptr<Device> device_;
  Ladder ladder_;
  Drills drills_;
  PeerChannel channel_;
  std::optional<Connection> connection_;
  absl::Status error_;
  std::atomic<bool> is_aborted_ = false;

  std::string whereabouts_ = "is joining the group";  // It follows the rank's name.
  int64_t calls_ = 0;
  int64_t transactions_ = 0;             // Those that have ended well.
  std::optional<uint64_t> unannounced_;  // The hash of a call, until its first transaction ends.

  Clock::time_point since_;  // When the present wait began.
  absl::Duration patience_;
  bool has_noted_wait_ = false;
  Clock::time_point timed_until_;
  int64_t waited_ = 0;  // Nanoseconds since `timed_until_`.
  CallTimes times_;
};

}  // namespace lockstep::comm

#endif  // LOCKSTEP_COMM_GROUP_H_
